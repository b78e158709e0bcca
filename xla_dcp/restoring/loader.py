"""Collecting what a restore wants from a checkpoint, so that it is all read in one go."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch

from xla_dcp.errors import CorruptCheckpointError, StateMismatchError, UntrustedError, warn
from xla_dcp.foreign.stock_reader import PickledSubclassError
from xla_dcp.format.checkpoint import blaming
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import Entry, OddKey, Step
from xla_dcp.format.tree import Tree
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.options import Meter
from xla_dcp.per_rank import OnResize, PerRank, from_other_ranks
from xla_dcp.ranks.calls import Ranks
from xla_dcp.restoring.casts import (
    OverflowWatch,
    integer_fault,
    may_lose_integers,
    may_overflow,
    warn_of_casts,
    warn_of_overflow,
)
from xla_dcp.restoring.reading import Read, Reading, region_bytes
from xla_dcp.restoring.subclasses import made_real, new_from_pickles, recipe_of, saved_on_meta
from xla_dcp.state.composites import is_object_class
from xla_dcp.state.rank_shards import as_rank_sees, shard_origin
from xla_dcp.tensors.adapters import Adapters, Destination, dressed
from xla_dcp.tensors.base import Placement, Target, UnsupportedError, refusing
from xla_dcp.tensors.pieces import PiecesTarget
from xla_dcp.tensors.plain import NewTensor
from xla_dcp.tensors.subclasses import inner_tensors

ON_CPU = Destination(None)
_BAND_ELEMENTS = 1 << 18
Later = Callable[[], Any]
"""Gives its result once the loader has run."""


class Loader:
    """After all has been asked for, `prepare` changes nothing, and `read` fills the targets."""

    def __init__(self, reading: Reading, rank: int = 0, world_size: int = 1) -> None:
        self.reading, self.rank, self.world_size = reading, rank, world_size
        self.entries = as_rank_sees(reading.checkpoint.entries, world_size)
        self.keys: set[str] = set()
        """Everything asked for."""
        self._reads: list[Read] = []
        self._wanted_values: dict[str, OnResize] = {}
        self._values: dict[str, Any] = {}
        self._value_bytes = 0
        self._subclasses: dict[tuple[str, ...], torch.Tensor] = {}
        self._placements: dict[Target, Placement] = {}
        self._new: dict[str, dict[tuple[bool, bool], Later]] = {}

    def into(self, entry: Entry, target: Target, *, keeps_padding: bool = False) -> None:
        self.keys.add(entry.key)
        self._reads.append(self.read_of(entry, target)._replace(keeps_padding=keeps_padding))

    def read_of(self, entry: Entry, target: Target) -> Read:
        if (stored := self.reading.checkpoint.entries[entry.key]).shape != entry.shape:
            origin = shard_origin(entry.shape, self.rank)
            target = PiecesTarget(stored.shape, target.dtype, [origin], [target])
        return Read(stored, target)

    def new_tensor(
        self, entry: Entry, placement: Placement, dtype: torch.dtype, order: tuple[int, ...] = ()
    ) -> Later:
        with refusing(entry.key, "loaded"):
            target = placement.target(entry.shape, dtype)
        if isinstance(target, NewTensor) and sorted(order) == list(range(len(entry.shape))):
            target.order = order
        self._placements[target] = placement
        self.into(entry, target)
        return lambda: target.tensor

    def value(self, entry: Entry, on_resize: OnResize = "error") -> Later:
        """For per-rank values the result is a `PerRank`, or None if they were skipped."""
        self.keys.add(entry.key)
        self._wanted_values[entry.key] = on_resize
        return lambda: self._values.get(entry.key)

    def subtree(
        self,
        tree: Tree,
        destination: Destination,
        on_resize: OnResize = "error",
        selected: Collection[str] | None = None,
    ) -> Later:
        """Part of the state as it was saved, with new tensors."""
        if tree.is_leaf:
            entry = self.entries[tree.node.key]
            if entry.is_tensor:
                return self._tensor(entry, destination)
            return self.value(entry, on_resize)
        if tree.node.kind == "subclass" and selected is None:
            key, shape = tree.node.key, recipe_of(self.reading, tree).shape
            with refusing(key, "loaded"):
                placement = None if destination.is_meta else destination.placement(key, shape)
            return self.new_subclass(tree, placement)
        if tree.node.kind == "array":
            destination = ON_CPU
        parts = {}
        for step, child in tree.children.items():
            if selected is None or child.node.key in selected:
                parts[step] = self.subtree(child, destination, on_resize)
            elif any(inner.node.key in selected for inner in child.walk()):
                parts[step] = self.subtree(child, destination, on_resize, selected)
        return self.container(tree, parts)

    def new_subclass(self, tree: Tree, placement: Placement | None) -> Later:
        """With no placement, it is on meta."""
        recipe = recipe_of(self.reading, tree)
        leaves = [self.entries[key] for key in tree.leaf_keys()]
        identity = tuple(entry.tied_to or entry.key for entry in leaves)
        if identity not in self._subclasses:
            with refusing(tree.node.key, "loaded"):
                tensor = saved_on_meta(self.reading, tree, placement)
                if placement is not None and all(entry.kind == "tensor" for entry in leaves):
                    self._into_subclass(tree, tensor := made_real(tensor, recipe.shape, placement))
            self._subclasses[identity] = dressed(tensor, recipe.requires_grad, recipe.parameter)
        return lambda: self._subclasses[identity]

    def _into_subclass(self, tree: Tree, tensor: torch.Tensor) -> None:
        adapters = Adapters()
        for name, inner in inner_tensors(tensor).items():
            if not (child := tree.children[name]).is_leaf:
                self._into_subclass(child, inner)
                continue
            adapters.settle([inner])
            entry, local = self.entries[child.node.key], adapters.local(inner)
            if local.shape != entry.shape:
                raise UnsupportedError(
                    f"its {name!r} fits only the sharding that it was saved with"
                )
            self.into(entry, local)

    def container(self, tree: Tree, parts: dict[Step, Later]) -> Later:
        node, shell = tree.node, self._shell(tree)
        if node.kind == "array" and "data" in parts:
            return lambda: parts["data"]().numpy()
        if tree.is_sequence:
            length = 1 + max((step for step in parts if isinstance(step, int)), default=-1)
            named = shell is not None and len(shell._fields) == length
            make = shell._make if named else list if node.kind == "list" else tuple
            return lambda: make([parts[n]() if n in parts else None for n in range(length)])
        keyed = [(self._key(step, node.key), part) for step, part in parts.items()]

        def build() -> Any:
            if isinstance(shell, type):
                made: Any = object.__new__(shell) if is_dataclass(shell) else shell()
                for key, part in keyed:
                    object.__setattr__(made, key, part())
                return made
            plain = OrderedDict() if node.kind == "ordered_dict" else dict[Any, Any]()
            made = plain if shell is None else shell
            for key, part in keyed:
                made[key] = part()
            return made

        return build

    def prepare(self) -> None:
        """Decode the values, and find what can be wrong with the tensors' reads."""
        self._reads = self.reading.without_repeats(self._reads)
        try:
            self.reading.plan((entry, target.boxes) for entry, target, _ in self._reads)
        except PickledSubclassError:
            # Only the records tell, and looking at them one key at a time is slow.
            self._reads = [read for read in self._reads if not self._unpickle(*read[:2])]
            self.reading.plan((entry, target.boxes) for entry, target, _ in self._reads)
        for entry, target, _ in self._reads:
            if may_lose_integers(torch_dtype(entry.dtype), target):
                self._require_exact_integers(entry, target)
        wanted = [(key, rank) for key in self._wanted_values for rank in self._ranks_to_read(key)]
        records = [
            (self.entries[k], self.reading.record_box(self.entries[k], r)) for k, r in wanted
        ]
        self._value_bytes = sum(box.volume for _, box in records)
        others: dict[str, dict[int, Any]] = {}
        for (key, rank), value in zip(wanted, self.reading.values(records), strict=True):
            if rank is not None and not self._is_own(self.entries[key]):
                others.setdefault(key, {})[rank] = value
            else:
                self._values[key] = value if rank is None else PerRank(value)
        self._values.update({key: from_other_ranks(by_rank) for key, by_rank in others.items()})

    def read(self, *, quietly: bool = False, ranks: Ranks | None = None) -> int:
        """Return the bytes read, those of the values included."""
        warn_of_casts((read.entry, read.target.dtype) for read in self._reads)
        total = self._value_bytes + region_bytes([(r.entry, r.target.boxes) for r in self._reads])
        self.reading.meter = Meter(None if quietly else self.reading.options.progress, total)
        if self._value_bytes:
            self.reading.meter.advance(self._value_bytes)
        reads, lost = [], dict[str, list[float]]()
        for read in self._reads:
            entry, target = read.entry, read.target
            if may_overflow(torch_dtype(entry.dtype), target.dtype):
                read = read._replace(target=(watch := OverflowWatch(target)))
                watch.lost = lost.setdefault(entry.key, [])
            reads.append(read)
        self.reading.read(reads, ranks=ranks)
        self.reading.checkpoint.confirm_reads()
        warn_of_overflow(lost)
        return total

    def run(self, *, quietly: bool = False) -> int:
        """For a rank that has no others to agree with."""
        self.reading.check_files(self.keys)
        self.prepare()
        return self.read(quietly=quietly)

    def _unpickle(self, entry: Entry, target: Target) -> bool:
        """A subclass that stock DCP has pickled takes the place of a new tensor."""
        if target not in self._placements:
            return False
        with refusing(entry.key, "loaded"):
            tensor = new_from_pickles(self.reading, entry, self._placements[target])
        if tensor is not None:
            target.tensor = tensor
        return tensor is not None

    def _require_exact_integers(self, entry: Entry, target: Target) -> None:
        # Only the data can tell, and an error is due before anything changes.
        for box in target.boxes:
            for band in cut_into_bands(box, _BAND_ELEMENTS):
                (data,) = self.reading.tensors([(entry, band)])
                if fault := integer_fault(entry.key, data, target):
                    raise StateMismatchError(fault)

    def _is_own(self, entry: Entry) -> bool:
        saved_size = self.reading.checkpoint.header.world_size
        return saved_size == self.world_size and self.rank in entry.ranks

    def _ranks_to_read(self, key: str) -> Collection[int | None]:
        entry, on_resize = self.entries[key], self._wanted_values[key]
        if entry.kind != "per_rank":
            return [None]
        if self._is_own(entry):
            return [self.rank]
        if on_resize == "error":
            then, now = self.reading.checkpoint.header.world_size, self.world_size
            raise StateMismatchError(
                f"{key!r} was saved for each of some ranks, but not for rank {self.rank}"
                if then == now
                else f"{key!r} was saved for each of {then} ranks, and there are {now} now. Use "
                "PerRank(value, on_resize='skip') to keep the current value, or on_resize='all' "
                "to get every saved one in .values"
            )
        return entry.ranks if on_resize == "all" else []

    def _tensor(self, entry: Entry, destination: Destination) -> Later:
        # A parameter and its detached twin share their data, but are two objects.
        name, flags = entry.tied_to or entry.key, (entry.requires_grad, entry.parameter)
        if made := self._new.setdefault(name, {}):
            first = next(iter(made.values()))
            return made.setdefault(flags, cache(lambda: dressed(first().detach(), *flags)))
        with blaming(self.reading.checkpoint.uri):
            dtype = torch_dtype(entry.dtype)
        if entry.kind == "meta" or destination.is_meta:
            data: Later = lambda: torch.empty(entry.shape, dtype=dtype, device="meta")  # noqa: E731
        else:
            with refusing(entry.key, "loaded"):
                placement = destination.placement(entry.key, entry.shape)
            data = self.new_tensor(entry, placement, dtype)
        made[flags] = cache(lambda: dressed(data(), *flags))
        return made[flags]

    def _shell(self, tree: Tree) -> Any:
        if tree.node.shell is None or tree.node.kind == "subclass":
            return None
        try:
            shell = self.reading.decode(tree.node.shell, tree.node.key)
        except UntrustedError:
            warn(f"{tree.node.key!r} loads as a plain container; its own class needs trusted=True")
            return None
        is_tuple = isinstance(shell, type) and issubclass(shell, tuple)
        fits = isinstance(shell, dict) and not shell
        if tree.node.kind == "object":
            fits = isinstance(shell, type) and is_object_class(shell)
        if not (is_tuple and hasattr(shell, "_make") if tree.is_sequence else fits):
            raise CorruptCheckpointError(f"{tree.node.key!r} is not the container that it claims")
        return shell

    def _key(self, step: Step, parent: str) -> Any:
        if not isinstance(step, OddKey):
            return step
        key = self.reading.decode(step.record, f"{parent}.{step.text}")
        try:
            hash(key)
        except TypeError:
            fault = f"a key inside {parent!r} cannot be a dict's key"
            raise CorruptCheckpointError(fault) from None
        return key
