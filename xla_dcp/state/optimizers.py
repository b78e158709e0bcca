"""Optimizers' parameters by name, so that each gets its own state back wherever it has moved."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

import msgspec
import torch

from xla_dcp.state.walking import Part, join, parameters_of
from xla_dcp.tensors.adapters import data_identity
from xla_dcp.tensors.windows import state_dict_with_boxes

NOTES_KEY = "optimizers"


class Named(msgspec.Struct):
    """What the header's notes say of one optimizer."""

    kind: str
    parameters: dict[str, tuple[int, list[str]]]
    """By a parameter's number in the state dict: the place of its group, and its keys."""


class ParameterNames:
    def __init__(self, root: Part) -> None:
        self._root = root

    def places(self, parameter: torch.Tensor) -> list[tuple[Part, str]]:
        """Its modules in the state, or else the state dicts that hold it, with its name in each."""
        return self._held.get(id(parameter)) or self._detached.get(data_identity(parameter), [])

    def keys(self, parameter: torch.Tensor) -> list[str]:
        return [full_name(*place) for place in self.places(parameter)]

    @cached_property
    def _held(self) -> dict[int, list[tuple[Part, str]]]:
        places: dict[int, list[tuple[Part, str]]] = {}
        for part in self._root.parts():
            if isinstance(part.owner, torch.nn.Module):
                for name, parameter in part.owner.named_parameters(remove_duplicate=False):
                    places.setdefault(id(parameter), []).append((part, name))
            elif isinstance(part.value, torch.Tensor) and part.value.requires_grad:
                places.setdefault(id(part.value), []).append((part, ""))
        return places

    @cached_property
    def _detached(self) -> dict[Hashable, list[tuple[Part, str]]]:
        places, parts = dict[Hashable, list[tuple[Part, str]]](), [self._root]
        for part in parts:
            for step, child in (part.children or {}).items():
                if isinstance(child.value, torch.Tensor):
                    places.setdefault(data_identity(child.value), []).append((part, str(step)))
                elif part.optimizer is None or step != "state":
                    parts.append(child)
        return places


def full_name(part: Part, name: str) -> str:
    return join(part.key if part.path else None, name) if name else part.key


def sharded_moments(parts: Iterable[Part]) -> Iterator[str]:
    """The keys of what optimizers keep for FSDP's shards."""
    for part in parts:
        if part.optimizer is not None and "state" in (children := part.children or {}):
            state = children["state"].children or {}
            for number, parameter in enumerate(parameters_of(part.optimizer)):
                if getattr(parameter, "_is_sharded", False) and number in state:
                    yield from (moment.key for moment in state[number].parts())


def local_optimizer(optimizer: Any) -> Any:
    """What holds this rank's state. torch's ZeRO keeps that in an optimizer inside it."""
    is_zero = hasattr(optimizer, "consolidate_state_dict")
    inner = getattr(optimizer, "optim", None) if is_zero else None
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def state_dict_of(owner: Any) -> Any:
    """For ZeRO, this rank's part of what `consolidate_state_dict` would gather."""
    if not isinstance(owner, torch.optim.Optimizer) or (inner := local_optimizer(owner)) is owner:
        return state_dict_with_boxes(owner)
    whole = torch.optim.Optimizer.state_dict(owner)
    parameters = enumerate(parameters_of(owner))
    return whole | {"state": {n: inner.state[p] for n, p in parameters if p in inner.state}}
