"""Capture: from a nested state to flat leaves, with all pending device work done."""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import torch

from xla_dcp import limits
from xla_dcp.errors import CheckpointError, LateFailure, is_text
from xla_dcp.format.frames import dtype_name
from xla_dcp.format.header import ITEMSIZES, Node, NodeKind, OddKey, Path, Step, require_header_room
from xla_dcp.format.values import SCALARS, encode_value, why_untrusted
from xla_dcp.per_rank import PerRank
from xla_dcp.pickles.allowed import supplying
from xla_dcp.state.composites import Recipe, is_config, is_large_array, is_object
from xla_dcp.state.optimizers import sharded_moments, state_dict_of
from xla_dcp.state.rank_shards import as_rank_shard, named_as_shards
from xla_dcp.state.walking import Part, holds, is_live, is_stateful, supplied_classes, walk
from xla_dcp.tensors.adapters import Adapters, running_xla
from xla_dcp.tensors.base import Source, UnsupportedError, refusing
from xla_dcp.tensors.dtensor import core_of
from xla_dcp.tensors.subclasses import SUBCLASS_NEEDS, flatten, is_subclass
from xla_dcp.tensors.windows import is_checkpointable

_SMALL_TENSOR_BYTES = 1 << 20


@dataclass(frozen=True)
class Leaf:
    key: str
    source: Source | None = None
    value: Any = None
    """A scalar, or the bytes of a record. Neither can change after the capture."""
    per_rank: bool = False
    likeness: bytes | None = None
    """What to compare between ranks, where equal values can have different records."""

    def record(self) -> bytes:
        return self.value if isinstance(self.value, bytes) else encode(self.key, self.value)


@dataclass
class FlatState:
    leaves: list[Leaf] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    classes: set[type] = field(default_factory=set)
    """Those that a state like this one will supply, so that they need no trust."""


def walk_to_save(state: Any, *, for_stock_planner: bool = False) -> Part:
    """A stock planner takes objects and arrays whole, and knows nothing of inner tensors."""

    def stock_opens(value: Any, key: str) -> bool:
        return isinstance(value, list | tuple) and opens(value, key)

    return walk(state, stock_opens if for_stock_planner else opens, lambda x, _: state_dict_of(x))


def capture(root: Part, rank: int, world_size: int) -> FlatState:
    """It may run a device program, so call it only once every rank has walked its state."""
    parts, flat = list(root.parts()), FlatState()
    items = [(part.key, part.value) for part in parts if part.children is None]
    flat.leaves = leaves_of(items, rank, world_size, sharded_moments(parts))
    flat.classes = set(classes := supplied_classes(parts))
    paths: dict[int, Path] = {id(root): ()}
    with supplying(flat.classes):
        for part in parts:
            if part.children is None:
                flat.nodes.append(Node(paths[id(part)], "leaf", part.key))
                continue
            shell = _shell_record(flat, part.value, part.key)
            flat.nodes.append(Node(paths[id(part)], _kind(part.value), part.key, shell))
            for step, child in part.children.items():
                paths[id(child)] = (*paths[id(part)], _step(flat, step, child.key))
    flat.warnings += _classes_that_may_be_absent(parts, [cls for cls in classes if classes[cls]])
    return flat


def _classes_that_may_be_absent(parts: list[Part], listed: list[type]) -> Iterator[str]:
    """The state that is restored into may have empty lists, and its optimizers have no state."""
    for cls in listed:
        with suppress(CheckpointError):  # What cannot be pickled has been warned of.
            if why_untrusted(encode("", cls)):
                yield (
                    f"the state has {cls.__name__} only in lists or sets. If those start empty, a "
                    "restore needs trusted=True, or torch.serialization.add_safe_globals"
                )
    for part in (part for part in parts if part.optimizer is not None):
        firsts = {type(core_of(x.value)): x for x in part.parts() if is_subclass(x.value)}
        for first in firsts.values():
            if reason := why_untrusted(_recipe(first.value, first.key).record):
                yield f"{first.key!r} and its like will load only with trusted=True: {reason}"


def leaves_of(
    items: list[tuple[str, Any]], rank: int, world_size: int, sharded: Iterable[str] = ()
) -> list[Leaf]:
    """`sharded` has keys that hold this rank's own shard, though their names do not show it."""
    adapters, late, sharded = Adapters(), LateFailure(), {*sharded, *named_as_shards(dict(items))}
    require_header_room(len(items), sum(2 * len(key) for key, _ in items))  # Entry and node.
    ordered = sorted(items, key=lambda item: item[0])
    adapters.settle(item for _, item in ordered if isinstance(item, torch.Tensor))
    leaves: dict[str, Leaf] = {}
    for key, item in ordered:
        with late:
            if key in leaves:
                raise CheckpointError(f"two entries of the state have the dotted name {key!r}")
            require_text(key)
            if not isinstance(item, torch.Tensor):
                leaves[key] = value_leaf(key, item)
                continue
            with refusing(key):
                if is_subclass(item):
                    raise UnsupportedError(SUBCLASS_NEEDS.format("XLASavePlanner", "save"))
                source = adapters.source(item, key)
            if key in sharded:
                source = as_rank_shard(source, rank, world_size)
            leaves[key] = tensor_leaf(key, source)
    late.raise_first()
    return [leaves[key] for key, _ in items]


def tensor_leaf(key: str, source: Source) -> Leaf:
    if dtype_name(source.dtype) not in ITEMSIZES:
        fault = f"{source.dtype} is not a dtype that torch.save can store"
    elif len(source.shape) > limits.MAX_DIMENSIONS:
        fault = f"it has over {limits.MAX_DIMENSIONS} dimensions"
    elif (
        not source.is_meta and source.dtype.itemsize * prod(source.shape) > limits.MAX_TENSOR_BYTES
    ):
        fault = f"{list(source.shape)} is over the limit of {limits.MAX_TENSOR_BYTES} bytes"
    else:
        return Leaf(key, source)
    raise CheckpointError(f"{key!r} cannot be saved: {fault}")


def value_leaf(key: str, value: Any) -> Leaf:
    if per_rank := isinstance(value, PerRank):
        value = value.value.state_dict() if is_stateful(value.value) else value.value
    # Each process orders a set of strings in its own way.
    is_set = isinstance(value, set | frozenset)
    likeness = ascii(sorted(map(repr, value))).encode() if is_set else None
    stored = value if type(value) in SCALARS else encode(key, value)
    return Leaf(key, None, stored, per_rank, likeness)


def encode(key: str, value: Any) -> bytes:
    """The record of a value, with any tensors inside it on the CPU."""
    with refusing(key):
        try:
            return encode_value(value, Adapters().to_cpu)
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"{type(error).__name__}: {error}") from error


def require_one_host() -> None:
    """For a save with no process group."""
    if (runtime := running_xla()) is not None and runtime.host_count() > 1:
        raise CheckpointError(
            "this XLA program runs on several hosts, but the save was called with no process "
            "group, so each host would overwrite the others. Before saving, add:\n"
            "    import torch_xla.distributed.xla_backend\n"
            '    torch.distributed.init_process_group("gloo", init_method="xla://")'
        )


def require_text(key: str) -> None:
    if not is_text(key):
        raise CheckpointError(f"{key!r} cannot be saved: its name is not valid Unicode")


def opens(value: Any, key: str) -> bool:
    """Whether its items get keys of their own. Otherwise it is saved as one value."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    if isinstance(value, list) and holds(value, _opens_list, key, only_lists=True):
        return True
    # DCP keeps a tuple whole, so we do too unless that would cost memory or a gather.
    return holds(value, _opens_tuple, key)


def _opens_list(item: Any) -> bool:
    return isinstance(item, Mapping) or is_live(item)


def _opens_tuple(item: Any) -> bool:
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter)
    if is_plain and item.is_cpu and not is_checkpointable(item):
        return bool(item.numel() * item.element_size() > _SMALL_TENSOR_BYTES)
    return is_live(item) or is_large_array(item) or is_config(item)


def _kind(container: Any) -> NodeKind:
    if isinstance(container, Mapping):
        return "ordered_dict" if isinstance(container, OrderedDict) else "dict"
    if isinstance(container, list | tuple):
        return "list" if isinstance(container, list) else "tuple"
    if isinstance(container, torch.Tensor):
        return "subclass"
    return "array" if isinstance(container, np.ndarray) else "object"


def shell_of(container: Any) -> Any:
    """An empty dict like this one, the class of a named tuple or an object, or None."""
    if isinstance(container, tuple):
        return type(container) if hasattr(container, "_make") else None
    if is_object(container) and not isinstance(container, Mapping):
        return type(container)
    if type(container) is OrderedDict:
        shell: Any = OrderedDict()
        vars(shell).update(vars(container))
        return shell if vars(shell) else None
    # Clearing a copy of any other mapping might clear the original's data.
    if isinstance(container, dict) and type(container) is not dict:
        if getattr(container, "__dict__", None):
            return None
        try:
            (shell := copy.copy(container)).clear()
        except (TypeError, AttributeError, NotImplementedError):
            return None
        return shell
    return None


def _recipe(tensor: torch.Tensor, key: str) -> Recipe:
    inner, context = flatten(core := core_of(tensor))
    return Recipe(
        type(core).__name__,
        tensor.dtype,
        tuple(tensor.shape),
        tuple(core.shape),
        {name: tuple(part.shape) for name, part in inner.items()},
        tensor.requires_grad,
        isinstance(tensor, torch.nn.Parameter),
        encode(key, (type(core), context)),
    )


def _shell_record(flat: FlatState, container: Any, key: str) -> bytes | None:
    if isinstance(container, torch.Tensor):
        return encode(key, tuple(_recipe(container, key)))
    if (shell := shell_of(container)) is None:
        return None
    name = type(container).__name__
    try:
        record = encode(key, shell)
    except CheckpointError:
        flat.warnings.append(
            f"{key!r} will load as a plain container: its {name} cannot be pickled"
        )
        return None
    if type(container) is not OrderedDict and why_untrusted(record):
        flat.warnings.append(f"{key!r} will load as a {name} only with trusted=True")
    return record


def _step(flat: FlatState, step: Any, key: str) -> Step:
    require_text(key)
    if type(step) is str or (type(step) is int and abs(step) < 1 << 63):
        return step
    record = encode(key, step)
    if reason := why_untrusted(record):
        flat.warnings.append(f"the key {key!r} will load only with trusted=True: {reason}")
    return OddKey(str(step), record)
