"""Restoring one tensor of the state: in place, or as a new one that then takes its place."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from xla_dcp.engine.casts import cast_fault
from xla_dcp.engine.leaves import refusing
from xla_dcp.format.header import Entry
from xla_dcp.state.findings import Findings
from xla_dcp.state.loader import Later, Loader
from xla_dcp.state.swapping import Swaps
from xla_dcp.tensors.adapters import Adapters, Destination
from xla_dcp.tensors.base import Local, Placement, Target


class TensorSlots:
    def __init__(self, loader: Loader, destination: Destination, findings: Findings) -> None:
        self.adapters, self.swaps = Adapters(), Swaps()
        self.filled: dict[Hashable, str] = {}
        """The key of each tensor that gets data, by its identity."""
        self.overwritten: set[str] = set()
        self._loader, self._destination, self._findings = loader, destination, findings
        self._new: dict[Hashable, tuple[Placement, Target]] = {}

    def local(self, key: str, tensor: torch.Tensor) -> Local:
        with refusing(key, "restored"):
            return self.adapters.local(tensor)

    def restore(self, key: str, local: Local, tensor: Any, entry: Entry, movable: bool) -> Later:
        if fault := _fault(key, local, entry):
            self._findings.faults.append(fault)
            return lambda: tensor
        self.filled[_identity(local)] = key
        with refusing(key, "restored"):
            if not self._must_be_replaced(local, movable):
                local.check_writable()
                self._loader.into(entry, local)
                self.overwritten.add(key)
                return lambda: tensor
            if self._destination.is_meta:
                return lambda: tensor
            self._loader.into(entry, self._new_target(key, local))
        return self.twin(local, tensor)

    def twin(self, local: Local, tensor: torch.Tensor) -> Later:
        """For a tensor whose data comes under this key, or under one that it is tied to."""
        if (new := self._new.get(_identity(local))) is None:
            return lambda: tensor
        return lambda: self.swaps.swap(tensor, new[1].tensor)

    def without_data(self, key: str, local: Local, tensor: torch.Tensor, *, zero: bool) -> Later:
        """For a module's tensor that the checkpoint has nothing for, but that must move."""
        if not self._must_be_replaced(local, True) or (local.is_meta and not zero):
            return lambda: tensor
        if self._destination.is_meta:
            return lambda: tensor
        with refusing(key, "restored"):
            target = self._new_target(key, local)

        def data() -> torch.Tensor:
            zeros = torch.zeros(local.shape, dtype=local.dtype, device="cpu")
            return target.fill(zeros if local.is_meta else local.whole())

        once = cache(data)
        return lambda: self.swaps.swap(tensor, once())

    def placement_of(self, parameter: torch.Tensor) -> Placement | None:
        """Where the parameter is or will be, or None if it stays on meta."""
        self.adapters.settle([parameter])
        local = self.adapters.local(parameter)
        if (new := self._new.get(_identity(local))) is not None:
            return new[0]
        return None if local.is_meta else local.placement()

    def is_same(self, one: Any, other: Any) -> bool:
        if not isinstance(other, torch.Tensor) or one.device != other.device:
            return False
        return self.adapters.identity(one) == self.adapters.identity(other)

    def _must_be_replaced(self, local: Local, movable: bool) -> bool:
        wanted = self._destination.device_type
        moves = movable and wanted not in (None, "meta") and not isinstance(local.tensor, DTensor)
        return local.is_meta or (moves and local.tensor.device.type != wanted)

    def _new_target(self, key: str, local: Local) -> Target:
        if (identity := _identity(local)) not in self._new:
            if isinstance(local.tensor, DTensor):
                placement = local.placement()
            else:
                placement = self._destination.placement(key, local.shape)
            self._new[identity] = (placement, placement.target(local.shape, local.dtype))
            self._new[identity][1].identity = ("new", identity)
        return self._new[identity][1]


def _identity(local: Local) -> Hashable:
    return id(local.tensor) if local.identity is None else local.identity


def _fault(key: str, local: Local, entry: Entry) -> str | None:
    if entry.shape != local.shape:
        return f"{key!r} was saved as {list(entry.shape)}, but is {list(local.shape)} in the state"
    return cast_fault(entry, local.dtype)
