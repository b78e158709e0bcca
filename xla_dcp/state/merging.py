"""Putting loaded values into the containers that the state already has."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from xla_dcp.engine.share import is_stateful
from xla_dcp.per_rank import PerRank
from xla_dcp.state.flatten import children
from xla_dcp.tensors.adapters import Adapters
from xla_dcp.tensors.base import UnsupportedError


def with_children(container: Any, changed: dict[Any, Any]) -> Any:
    """Change a dict or a list in place, and make anything else anew."""
    changed = {step: item for step, item in changed.items() if container[step] is not item}
    if isinstance(container, MutableMapping | list):
        for step, item in changed.items():
            container[step] = item
    elif changed:
        items = {step: changed.get(step, item) for step, item in children(container)}
        if isinstance(container, Mapping):
            return items
        return getattr(container, "_make", tuple)(items.values())
    return container


def adopt(current: Any, saved: Any) -> Any:
    """The saved value, kept in the current containers and tensors wherever they fit it."""
    if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
        return _fill(current, saved)
    if is_stateful(current) and not is_stateful(saved):
        current.load_state_dict(saved)
        return current
    if isinstance(current, MutableMapping) and isinstance(saved, Mapping):
        return _adopt_mapping(current, saved)
    if type(current) is type(saved) and type(saved) in (list, tuple):
        if len(current) == len(saved):
            return with_children(current, dict(enumerate(map(adopt, current, saved))))
        if isinstance(current, list):
            current[:] = saved
            return current
    return saved


def adopt_per_rank(holder: PerRank[Any], loaded: Any) -> PerRank[Any]:
    holder.values = loaded.values if isinstance(loaded, PerRank) else None
    if holder.values is None:
        own = loaded.value if isinstance(loaded, PerRank) else loaded
        holder.value = adopt(next(iter(holder._own), None), own)
    return holder


def _adopt_mapping(current: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> Any:
    if not current and type(current) is dict and type(saved) is not dict:
        return saved
    # DCP's default planner turns keys into text, and drops empty dicts.
    known = {str(key): key for key in current}
    numbered = bool(current) and all(type(key) is int for key in current)
    items = {}
    for key, item in saved.items():
        if isinstance(key, str) and key not in current:
            key = known.get(key, int(key) if numbered and key.isdecimal() else key)
        items[key] = adopt(current[key], item) if key in current else item
    for key in list(current):
        if key not in items and not (isinstance(current[key], Mapping) and not current[key]):
            del current[key]
    for key, item in items.items():
        current[key] = item
    return current


def _fill(current: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    fits = (current.shape, current.dtype, current.layout) == (
        saved.shape,
        saved.dtype,
        saved.layout,
    )
    if not fits or current.is_meta or saved.is_meta or saved.layout != torch.strided:
        return saved
    adapters = Adapters()
    adapters.settle([current])
    try:
        (local := adapters.local(current)).check_writable()
    except UnsupportedError:
        return saved
    local.fill(saved.cpu())
    return current
