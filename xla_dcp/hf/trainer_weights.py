"""A model's weights under the Trainer's wrappers."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from xla_dcp.state.names import WRAPPERS, unwrapped
from xla_dcp.tensors.adapters import data_identity


def without_wrapper(model: Any) -> Any:
    """XLA's FSDPv2 keeps the model as its only child."""
    return dict(model.named_children()).get("_orig_module", model)


@contextmanager
def bare(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """With no wrapper at any depth. peft finds weights by its modules' names, or finds none."""
    replaced = []
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if name not in WRAPPERS and (inner := _inside_wrappers(child)) is not child:
                replaced.append((parent, name, child))
                setattr(parent, name, inner)
    try:
        yield _inside_wrappers(model)
    finally:
        for parent, name, child in replaced:
            setattr(parent, name, child)


def _inside_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    inner = (child for name, child in module.named_children() if name in WRAPPERS)
    return next(map(_inside_wrappers, inner), module)


@contextmanager
def keeping_ties(model: torch.nn.Module) -> Iterator[None]:
    """A move to XLA gives each holder of a tied weight a copy of its own."""
    holders: dict[int, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(id(parameter), []).append((module, name))
    yield
    for first, *others in holders.values():
        for module, name in others:
            setattr(module, name, getattr(*first))


def gathered(model: torch.nn.Module, *, keep: bool) -> dict[str, Any]:
    """Whole and on the CPU, under the plain model's names. Every rank takes part."""
    copies: dict[Hashable, torch.Tensor] = {}
    state, sharded = {}, model.state_dict(keep_vars=True)
    for key, value in sharded.items():
        if isinstance(value, torch.Tensor):
            if (identity := data_identity(value)) not in copies:
                tensor = value.detach()
                whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()
                copies[identity] = whole if keep else torch.empty(0)
            value = copies[identity]
        state[unwrapped(key)] = value
    return state if keep else {}
