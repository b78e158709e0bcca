"""A module without its frozen weights, as one entry of a state."""

from __future__ import annotations

import codecs
import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xla_dcp.errors import CheckpointError, StateMismatchError, name_some, warn
from xla_dcp.state.frozen import (
    FROZEN_KEY,
    Fingerprints,
    Scan,
    decode_record,
    encode_record,
    join_ranks,
    require_same_base,
    scan,
    shares_in,
)
from xla_dcp.state.names import KeyFinder, Keys, unwrapped
from xla_dcp.tensors.adapters import data_identity
from xla_dcp.tensors.windows import state_dict_with_boxes


@dataclass
class Memory:
    """What earlier saves and restores have learnt of a module, by the names in its state dict."""

    scans: dict[str, Scan] = field(default_factory=dict)
    fingerprints: dict[str, str] | None = None
    """Of those scans."""
    joined_by: int | None = None
    """The number of ranks, if `fingerprints` also has the weights that only the others hold."""
    base: dict[str, str] = field(default_factory=dict)
    """The fingerprints in the last checkpoint."""
    trained: set[str] = field(default_factory=set)
    """A checkpoint has held these, so they may no longer be the base's, even if they are frozen."""


# By module, since a program may make a new Trainable for each save.
_MEMORIES = WeakIdKeyDictionary()


class Trainable:
    """A module whose frozen weights are left out of checkpoints, and fingerprinted instead.

        state = {"model": xla_dcp.Trainable(model), "optimizer": optimizer}

    Load the base before a restore, which fails and changes nothing if the base is another.

    Args:
        module: Its parameters that do not require a gradient are frozen, unless they belong to a
            peft adapter. Buffers are saved.
        keep: Frozen weights to save all the same, such as a teacher that training updates: one or
            a list of dotted prefixes, shell patterns or compiled regular expressions, over the
            module's own keys.
    """

    def __init__(self, module: torch.nn.Module, *, keep: Keys = None) -> None:
        if not isinstance(module, torch.nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(module).__name__}")
        self.module = module
        self._keep = list(keep) if isinstance(keep, Iterator) else keep

    def state_dict(self) -> dict[str, Any]:
        """The module's, with one entry for the fingerprints in place of the frozen weights."""
        state: dict[str, Any] = state_dict_with_boxes(self.module)
        kept, idle = KeyFinder(state).find_all(self._keep)
        if idle:
            raise CheckpointError(f"keep= has {idle[0]}, which matches no key of the module")
        kept |= memory_of(self.module).trained
        parameters = _parameters_behind(state, self.module)
        adapters = set(map(id, _adapter_weights(self.module)))
        stored = {
            data_identity(x)
            for key, x in parameters.items()
            if x.requires_grad or key in kept or id(x) in adapters
        }
        left_out = [key for key, x in parameters.items() if data_identity(x) not in stored]
        weights = {key: _watchable(state.pop(key), parameters[key]) for key in left_out}
        state[FROZEN_KEY] = Frozen(self.module, weights, parameters.keys() - weights.keys())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what `state_dict` gave, once the base is checked, or a whole state dict."""
        memory = memory_of(self.module)
        if FROZEN_KEY not in state:
            self.module.load_state_dict(state)
            memory.base = {}
            return
        given: Any = copy.copy(state) if isinstance(state, dict) else dict(state)
        record, own = given.pop(FROZEN_KEY), state_dict_with_boxes(self.module)
        if unexpected := [key for key in given if key not in own]:
            raise StateMismatchError(f"the module has no {name_some(unexpected)}")
        if not (isinstance(record, Frozen) and record.module is self.module):
            behind = _parameters_behind(own, self.module)
            absent = {k: _watchable(x, behind.get(k)) for k, x in own.items() if k not in given}
            frozen = Frozen(self.module, absent, set(given))
            saved = frozen.saved_in(record.record() if isinstance(record, Frozen) else record)
            require_same_base(Fingerprints(frozen.fingerprints()), saved, "the state dict")
            memory.base = saved
            memory.trained |= frozen.stored
        self.module.load_state_dict(given, strict=False)


class Frozen:
    """Stands for the fingerprints in a state dict, since all ranks must compute them together."""

    def __init__(
        self, module: torch.nn.Module, weights: dict[str, torch.Tensor], stored: set[str]
    ) -> None:
        self.module, self.memory = module, memory_of(module)
        self.weights, self.stored = weights, stored

    def rescan(self, rank: int, world_size: int) -> None:
        """Read the weights that have changed, and forget the fingerprints if any has."""
        memory = self.memory
        scans = scan(self.weights, memory.scans, rank, world_size)
        if scans != memory.scans:
            memory.scans, memory.fingerprints, memory.joined_by = scans, None, None

    def fingerprints(self) -> dict[str, str]:
        """With no other rank to ask."""
        self.rescan(0, 1)
        known = self.memory.fingerprints or join_ranks([shares_in(self.memory.scans)]).weights
        return {name: known[name] for name in self.weights}

    def record(self) -> str:
        return encode_record(self.fingerprints())

    def saved_in(self, record: Any) -> dict[str, str]:
        """What the record says of each of these weights."""
        saved = decode_record(record, FROZEN_KEY)
        if lacking := [name for name in self.weights if name not in saved]:
            raise StateMismatchError(
                f"neither values nor fingerprints came for {name_some(lacking, 5)}. If they were "
                "frozen only after the save, use xla_dcp.restore"
            )
        return {name: saved[name] for name in self.weights}

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.load(weights_only=True)` allows this call, and none that gives a string.
        record = self.record()
        self.memory.trained |= self.stored
        return codecs.encode, (record,)


def memory_of(module: torch.nn.Module) -> Memory:
    memory: Memory = _MEMORIES.setdefault(module, Memory())
    return memory


def note_restore(
    module: torch.nn.Module,
    scans: dict[str, Scan],
    fingerprints: dict[str, str],
    stored: Collection[str],
) -> None:
    """So that later saves need not read the base again, and hold all that this checkpoint did."""
    memory = memory_of(module)
    memory.scans, memory.fingerprints, memory.joined_by = scans, fingerprints, None
    memory.base = fingerprints
    memory.trained.update(stored)


def _adapter_weights(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """peft freezes what no base holds: an inactive adapter, or a new head beside its copy."""
    for layer in module.modules():
        if names := getattr(layer, "adapter_layer_names", ()):
            if getattr(layer, "merged_adapters", None):
                warn("an adapter is merged into the base, so a restore would apply it twice")
            own = {*names, "original_module"} if "modules_to_save" in names else names
            for name, child in layer.named_children():
                yield from child.parameters() if name in own else ()


def _parameters_behind(
    state: Mapping[str, Any], module: torch.nn.Module
) -> dict[str, torch.Tensor]:
    """Some wrappers take their own names out of the keys."""
    named = {unwrapped(name): x for name, x in module.named_parameters(remove_duplicate=False)}
    tensors = (key for key, value in state.items() if isinstance(value, torch.Tensor))
    return {key: named[name] for key in tensors if (name := unwrapped(key)) in named}


def _watchable(value: Any, parameter: torch.Tensor | None) -> Any:
    """The parameter, unless a hook has made something else of it. Only it counts every write."""
    is_same = parameter is not None and data_identity(parameter) == data_identity(value)
    return parameter if is_same else value
