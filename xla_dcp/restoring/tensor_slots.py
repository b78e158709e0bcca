"""Restoring one tensor of the state: in place, or as a new one that then takes its place."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from xla_dcp.errors import CheckpointError, warn
from xla_dcp.format.frames import dtype_name
from xla_dcp.format.header import Entry
from xla_dcp.format.index import NativeCheckpoint
from xla_dcp.format.tree import Tree
from xla_dcp.restoring.casts import (
    fit_fault,
    integer_fault,
    may_lose_integers,
    may_overflow,
    too_large,
    warn_of_casts,
    warn_of_overflow,
)
from xla_dcp.restoring.choosing import Matching
from xla_dcp.restoring.ledger import Ledger
from xla_dcp.restoring.loader import ON_CPU, Later, Loader
from xla_dcp.restoring.ownership import Ownership
from xla_dcp.restoring.padding import Kept
from xla_dcp.restoring.subclasses import made_real, part_on_meta, recipe_of
from xla_dcp.restoring.swapping import Swaps
from xla_dcp.state.walking import Part
from xla_dcp.tensors.adapters import Adapters, Destination, is_meta
from xla_dcp.tensors.base import Local, Placement, Target, refusing
from xla_dcp.tensors.dtensor import is_dtensor, mesh_of
from xla_dcp.tensors.plain import OnDevice
from xla_dcp.tensors.subclasses import is_subclass

_COUNTER = "num_batches_tracked"


@dataclass(eq=False)
class Slot:
    """A tensor of the state. Calling it gives what takes its place, once all is read."""

    key: str
    value: Any
    tree: Tree | None = None
    owner: Part | None = None
    """The nearest object above, whose state dict it is part of."""
    is_skipped: bool = False
    later: Later | None = None

    @property
    def in_module(self) -> bool:
        return self.owner is not None and isinstance(self.owner.owner, torch.nn.Module)

    @property
    def is_on_meta(self) -> bool:
        return isinstance(self.value, torch.Tensor) and is_meta(self.value)

    def __call__(self) -> Any:
        if self.later is not None:
            self.value, self.later = self.later(), None
        return self.value


class TensorSlots:
    def __init__(self, loader: Loader, ledger: Ledger, matching: Matching) -> None:
        self.adapters, self.swaps = Adapters(), Swaps()
        self.ownership = Ownership(self.adapters)
        self.slots: list[Slot] = []
        self.filled: dict[Hashable, str] = {}
        """The key under which each tensor's data is stored, by its identity."""
        self.overwritten: set[str] = set()
        self.saved_on_meta: set[str] = set()
        self._loader, self._ledger, self._faults = loader, ledger, ledger.faults
        self._in_modules: set[Hashable] = set()
        self._destination, self._init = matching.destination, matching.init
        self._new: dict[Hashable, tuple[Placement, Target]] = {}
        self._new_subclasses: dict[int, tuple[Placement, torch.Tensor]] = {}

    def add(self, slot: Slot) -> Slot:
        self.slots.append(slot)
        return slot

    def plan(self) -> None:
        """After the walk, since a tensor with no data of its own may be tied to one that has."""
        slots = sorted(self.slots, key=lambda slot: not slot.in_module)
        unsaved = [slot for slot in slots if slot.later is None and not self._from_saved(slot)]
        restored = dict(self.filled)
        for slot in unsaved:
            is_counter = slot.key.rpartition(".")[2] == _COUNTER
            is_plain = not (is_lazy(slot.value) or is_subclass(slot.value))
            local = self.local(slot.key, slot.value) if is_plain else None
            if local is not None and local.identity in self.filled:
                if (tie := restored.get(local.identity)) and self._ledger.chosen.skips(slot.key):
                    warn(f"{slot.key!r} is left out, but changes with {tie!r}, to which it is tied")
                slot.later = self.twin(local, slot.value)
                continue
            if not (is_counter or slot.is_skipped or slot.key in self.saved_on_meta):
                self._ledger.miss(slot.key)
            if local is not None and (slot.in_module or local.is_meta):
                slot.later = self._without_data(slot.key, local, slot.value, zero=is_counter)

    def _from_saved(self, slot: Slot) -> bool:
        key, tree, loader = slot.key, slot.tree, self._loader
        if tree is None:
            return False
        self._ledger.use(tree, key)
        if tree.node.kind == "subclass":
            tree = _wrapped(tree, loader) or tree
        entry = loader.entries[tree.node.key] if tree.is_leaf else None
        if entry is not None and entry.kind == "meta":
            self.saved_on_meta.update([key] if slot.is_on_meta else [])
            return False
        local = None if is_lazy(slot.value) else self.local(key, slot.value)
        owner = None if local and self._fits(local, entry) else slot.owner
        if local is None or (owner and self.ownership.decides(owner, slot.value)):
            slot.later = self.as_saved(tree, slot.value)
        elif fault := fit_fault(key, entry, local):
            self._faults.append(fault)
        elif entry is not None:
            slot.later = self._untied(slot, local, entry) or self._restore(slot, local, entry)
        return True

    def _fits(self, local: Local, entry: Entry | None) -> bool:
        wanted = "tensor", local.shape, dtype_name(local.dtype)
        if entry is None or (entry.kind, entry.shape, entry.dtype) != wanted:
            return False
        stored = entry.tied_to or entry.key
        return self.filled.get(local.identity, stored) == stored

    def _untied(self, slot: Slot, local: Local, entry: Entry) -> Later | None:
        """For one that is a module's only now, as after `best = model.state_dict()`."""
        if slot.owner or slot.value.requires_grad or local.identity not in self._in_modules:
            return None
        # Other programs' files may not record a tie.
        is_known = isinstance(self._loader.reading.checkpoint.stored, NativeCheckpoint)
        if not is_known or self.filled[local.identity] == (entry.tied_to or entry.key):
            return None
        with refusing(slot.key, "restored"):
            placement = self.placement_of(slot.value)
        return self._loader.new_tensor(entry, placement, local.dtype) if placement else None

    def as_saved(self, tree: Tree, like: torch.Tensor) -> Later:
        is_real = not like.is_meta and not is_lazy(like)
        return self._loader.subtree(tree, Destination(like.device) if is_real else ON_CPU)

    def real_subclass(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """The subclass itself or, if it is on meta, a blank one to take its place."""
        if not tensor.is_meta or self._destination.is_meta:
            return tensor
        if id(tensor) not in self._new_subclasses:
            shape = tuple(tensor.shape)
            with refusing(key, "restored"):
                placement = mesh_of(tensor) or self._destination.placement(key, shape)
                real = made_real(part_on_meta(tensor, placement), shape, placement)
            self._new_subclasses[id(tensor)] = (placement, real)
        return self._new_subclasses[id(tensor)][1]

    def local(self, key: str, tensor: torch.Tensor) -> Local:
        with refusing(key, "restored"):
            return self.adapters.local(tensor, key)

    def _restore(self, slot: Slot, local: Local, entry: Entry) -> Later:
        key, tensor = slot.key, slot.value
        self._in_modules.update([local.identity] if slot.in_module else [])
        self.filled[local.identity] = entry.tied_to or entry.key
        with refusing(key, "restored"):
            if not self._must_be_replaced(local, slot.in_module):
                local.check_writable()
                self._read(slot, local, entry, local)
                self.overwritten.add(key)
                return lambda: tensor
            if self._destination.is_meta:
                return lambda: tensor
            self._read(slot, local, entry, self._new_target(key, local))
        return self.twin(local, tensor)

    def _read(self, slot: Slot, local: Local, entry: Entry, target: Target) -> None:
        """What a layout rule has added to the tensor keeps its values, or gets those of `init`."""
        checkpoint, rest = self._loader.reading.checkpoint, None
        mosaic = None if entry.key in checkpoint.moments else checkpoint.remade.get(entry.key)
        if mosaic and (gaps := mosaic.padding):
            rest = local
            if local.is_meta:
                data = self._initial(slot.key, local, slot.value)
                rest = None if data is None else self.adapters.local(data)
            if rest is not None and (target is not rest or target.staging_bytes):
                target = Kept(target, gaps, rest)
        self._loader.into(entry, target, keeps_padding=rest is not None)

    def from_value(self, key: str, tensor: torch.Tensor, saved: Any) -> Later | None:
        """For a tensor whose data was saved inside a value. Only a parameter must fit it."""
        entry, is_parameter = None, isinstance(tensor, torch.nn.Parameter)
        if isinstance(saved, torch.Tensor) and saved.layout == torch.strided:
            entry = Entry(key, "tensor", dtype_name(saved.dtype), tuple(saved.shape))
        may_narrow = entry and tensor.device.type == "xla" and tensor.dtype == saved.dtype
        if not (is_parameter or may_narrow):
            return None
        self.adapters.settle([tensor])
        with refusing(key, "restored"):
            local = self.adapters.buffer(tensor, key)
        if is_parameter and (fault := fit_fault(key, entry, local)):
            self._faults.append(fault)
            return None
        if not saved.is_meta and may_lose_integers(saved.dtype, local):
            self._faults += filter(None, [integer_fault(key, saved, local)])
        if entry is None or not is_parameter:
            return None
        if saved.is_meta and not local.is_meta:
            self._faults.append(f"{key!r} was on meta when it was saved")
        if saved.is_meta or (local.is_meta and self._destination.is_meta):
            return lambda: tensor
        if local.identity in self.filled:
            return self.twin(local, tensor)
        warn_of_casts([(entry, local.dtype)])
        if may_overflow(saved.dtype, local.dtype):
            warn_of_overflow({key: too_large(saved.detach(), local.dtype)})
        with refusing(key, "restored"):
            if local.is_meta:
                target = self._new_target(key, local)
                return lambda: self.swaps.swap(tensor, target.fill(saved))
            local.check_writable()
        return lambda: (local.fill(saved), tensor)[1]

    def twin(self, local: Local, tensor: torch.Tensor) -> Later:
        """For a tensor whose data comes under this key, or under one that it is tied to."""
        if (new := self._new.get(local.identity)) is None:
            return lambda: tensor
        return lambda: self.swaps.swap(tensor, new[1].tensor)

    def _without_data(self, key: str, local: Local, tensor: torch.Tensor, *, zero: bool) -> Later:
        """For a tensor that gets nothing from the checkpoint, but is on meta or must move."""
        if not self._must_be_replaced(local, True) or self._destination.is_meta:
            return lambda: tensor
        data = self._initial(key, local, tensor) if local.is_meta else None
        if local.is_meta and data is None:
            if not zero:
                return lambda: tensor
            data = torch.zeros(local.shape, dtype=local.dtype, device="cpu")
        with refusing(key, "restored"):
            target = self._new_target(key, local)
        self.filled[local.identity] = key
        if is_dtensor(data):
            target.tensor = data  # type: ignore[assignment]
            return self.twin(local, tensor)
        return lambda: self.swaps.swap(tensor, target.fill(local.whole() if data is None else data))

    def _initial(self, key: str, local: Local, tensor: torch.Tensor) -> torch.Tensor | None:
        if self._init is None or (data := self._init(key, tensor.detach())) is None:
            return None
        if not isinstance(data, torch.Tensor) or data.is_meta or tuple(data.shape) != local.shape:
            raise CheckpointError(
                f"init= must give {key!r} a real tensor of {list(local.shape)}, or None"
            )
        data = data.detach().to(local.dtype)
        return data if is_dtensor(data) else self.adapters.to_cpu(data)

    def placement_of(self, parameter: torch.Tensor) -> Placement | None:
        """Where the parameter is or will be, or None if it stays on meta."""
        if id(parameter) in self._new_subclasses:
            return self._new_subclasses[id(parameter)][0]
        if is_subclass(parameter) or is_lazy(parameter):
            return None if parameter.is_meta else mesh_of(parameter) or OnDevice(parameter.device)
        local = self.adapters.local(parameter)
        if (new := self._new.get(local.identity)) is not None:
            return new[0]
        return None if local.is_meta else local.placement()

    def _must_be_replaced(self, local: Local, movable: bool) -> bool:
        wanted = self._destination.device_type
        moves = movable and wanted not in (None, "meta") and not is_dtensor(local.tensor)
        return local.is_meta or (moves and local.tensor.device.type != wanted)

    def _new_target(self, key: str, local: Local) -> Target:
        if (identity := local.identity) not in self._new:
            placement = self._destination.replacing(key, local)
            self._new[identity] = (placement, placement.target(local.shape, local.dtype))
            self._new[identity][1].identity = ("new", identity)
        return self._new[identity][1]


def _wrapped(tree: Tree, loader: Loader) -> Tree | None:
    """The one tensor inside a saved subclass that only wraps it."""
    recipe, (first, *others) = recipe_of(loader.reading, tree), tree.children.values()
    if others or not first.is_leaf:
        return None
    entry = loader.entries[first.node.key]
    return first if (entry.shape, entry.dtype) == (recipe.shape, dtype_name(recipe.dtype)) else None
