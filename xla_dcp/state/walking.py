"""The walk over a nested state. Its keys are the ones that DCP's default planner would give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from xla_dcp import limits
from xla_dcp.errors import CheckpointError, LateFailure
from xla_dcp.format.values import SCALARS
from xla_dcp.per_rank import PerRank
from xla_dcp.state.composites import (
    array_as_tensor,
    attributes,
    classes_in,
    is_config,
    is_large_array,
    is_object,
    plain_config,
)
from xla_dcp.state.trainable import Frozen, Trainable
from xla_dcp.state.wrapped import Calls, members_of, optimizer_behind, watching_optimizers
from xla_dcp.tensors.base import refusing
from xla_dcp.tensors.subclasses import inner_tensors, is_subclass

_LEAVES = {*SCALARS, torch.Tensor, torch.nn.Parameter}


@dataclass(eq=False, slots=True)
class Part:
    key: str
    path: tuple[Any, ...]
    value: Any
    """For an object with a state dict, that dict."""
    owner: Any = None
    """That object."""
    children: dict[Any, Part] | None = None
    """None unless it is a container whose items have keys of their own."""
    config: Any = None
    """The OmegaConf that `value` is a plain copy of."""
    optimizer: Any = None
    """The one whose state dict `value` is: its owner, or one that an owner above has wrapped."""
    wrapped: Iterable[torch.optim.Optimizer] = ()
    """The optimizers whose state dicts its owner asked for, whatever it made of them."""
    trainable: Trainable | None = None
    """What the state holds in the place of its owner."""

    @property
    def is_module(self) -> bool:
        return isinstance(self.owner, torch.nn.Module)

    def new_child(self, step: Any, value: Any) -> Part:
        return Part(join(self.key if self.path else None, step), (*self.path, step), value)

    def parts(self) -> Iterator[Part]:
        """This one and all below it, parents first."""
        pending = [self]
        while pending:
            yield (part := pending.pop())
            pending.extend(reversed((part.children or {}).values()))


def walk(
    state: Any,
    opens: Callable[[Any, str], bool],
    state_of: Callable[[Any, str | None], Any] = lambda owner, _: owner.state_dict(),
    under: Part | None = None,
) -> Part:
    """`opens` is asked of all but dicts. The key of the root, for `state_of`, is None.

    Given `under`, the result is to take that part's place.
    """
    late = LateFailure()

    def visit(value: Any, path: tuple[Any, ...], key: str | None, calls: Calls) -> Part:
        _require_shallow(len(path), key)
        part = Part(key or "", path, value)
        if type(value) in _LEAVES:
            return part
        items = None
        with late, refusing(part.key, "saved or restored"):
            if is_stateful(value):
                part.owner, part.value = value, {}
                if isinstance(value, Trainable):
                    part.owner, part.trainable = value.module, value
                with watching_optimizers(value) as calls:
                    part.value, part.wrapped = state_of(value, key), calls
            elif is_config(value):
                part.config, part.value = value, plain_config(value)
            if isinstance(value, torch.optim.Optimizer):
                part.optimizer, calls = value, calls if members_of(part.value) is None else {}
            else:
                part.optimizer = optimizer_behind(part.value, calls)
            if isinstance(value := part.value, Mapping) or (
                _has_parts(value) and opens(value, part.key)
            ):
                items = dict(children(value))
        if items is not None:
            # Ranks may list their keys in any order, and a `state_dict` may hold a collective.
            steps = items if isinstance(value, list | tuple) else sorted(items, key=str)
            visited = {s: visit(items[s], (*path, s), join(key, s), calls) for s in steps}
            part.children = {step: visited[step] for step in items}
        return part

    path, key = (under.path, under.key) if under and under.path else ((), None)
    root = visit(state, path, key, {})
    late.raise_first()
    if under is None and not isinstance(root.value, Mapping):
        raise CheckpointError(
            f"the state must be a dict or have state_dict(), but is a {type(state).__name__}; "
            "the state comes first, and the URI second"
        )
    return root


def values_in(root: Part) -> Iterator[Any]:
    """The state's leaves, and what its modules, optimizers and `PerRank`s hold beside them."""
    for part in root.parts():
        yield from part.value._own if isinstance(part.value, PerRank) else [part.value]
        if isinstance(part.owner, torch.nn.Module):
            yield from part.owner.buffers()
        elif isinstance(part.value, Frozen):
            yield from part.value.weights.values()
        elif part.optimizer is not None:
            yield from parameters_of(part.optimizer)
            for state in part.optimizer.state.values():
                yield from state.values() if isinstance(state, Mapping) else ()


def frozen_parts(root: Part) -> Iterator[tuple[Part, Part]]:
    """Each state dict that a `Trainable` gave, and the entry for its frozen weights."""
    for parent in root.parts():
        for part in (parent.children or {}).values():
            if isinstance(part.value, Frozen):
                yield parent, part


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def supplied_classes(parts: list[Part]) -> dict[type, bool]:
    """Those that a restore into such a state allows, as `classes_in` gives them."""
    values = [part.value for part in parts if part.owner is not None or not part.path]
    optimizers = [part for part in parts if part.optimizer is not None]
    values += [group for part in optimizers for group in part.optimizer.param_groups]
    # A new optimizer has only its groups.
    kept = [x.value if x.owner is x.optimizer else x.value["state"] for x in optimizers]
    return classes_in(values, kept)


def join(prefix: str | None, step: object) -> str:
    return str(step) if prefix is None else f"{prefix}.{step}"


def children(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, list | tuple):
        return enumerate(container)
    if isinstance(container, torch.Tensor):
        container = inner_tensors(container)
    elif isinstance(container, np.ndarray):
        container = {"data": array_as_tensor(container)}
    return iter((container if isinstance(container, Mapping) else attributes(container)).items())


def _has_parts(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple)
    return is_sequence or is_object(value) or is_subclass(value) or is_large_array(value)


def is_stateful(value: object) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, torch.Tensor)


def is_live(value: Any) -> bool:
    """Whether a restore fills this in place."""
    return isinstance(value, torch.Tensor | PerRank | Frozen) or is_stateful(value)


def holds(
    container: Any, wanted: Callable[[Any], bool], key: str | None, only_lists: bool = False
) -> bool:
    """Whether `wanted` is true of anything inside the container."""
    level, seen = [container], {id(container)}
    for depth in range(limits.MAX_NESTING + 2):
        _require_shallow(depth, key)
        inner = []
        for item in _other_than_scalars(level):
            if wanted(item):
                return True
            descends = isinstance(item, list) if only_lists else is_container(item)
            if descends and id(item) not in seen:
                seen.add(id(item))
                inner.append(item)
        if not (level := inner):
            break
    return False


def is_container(item: Any) -> bool:
    return (isinstance(item, Mapping | list | tuple) and not is_config(item)) or is_object(item)


def _other_than_scalars(containers: Iterable[Any]) -> Iterator[Any]:
    for container in containers:
        if not isinstance(items := container, list | tuple):
            items = (items if isinstance(items, Mapping) else attributes(items)).values()
        if not set(map(type, items)).issubset(SCALARS):
            yield from items


def _require_shallow(depth: int, key: str | None) -> None:
    if depth > limits.MAX_NESTING:
        raise CheckpointError(
            f"the state is nested over {limits.MAX_NESTING} levels deep at {(key or '')[:60]!r}, "
            "or contains itself"
        )
