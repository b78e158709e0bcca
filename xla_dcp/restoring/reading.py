"""One rank's reads from one checkpoint: planned and checked first, then run."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from xla_dcp.errors import CorruptCheckpointError, StateMismatchError
from xla_dcp.format.checkpoint import Checkpoint, Region, blaming
from xla_dcp.format.chunks import Chunks, File
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import ITEMSIZES, Entry
from xla_dcp.format.values import decode_value
from xla_dcp.geometry.boxes import Box
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.options import Meter, ReadOptions
from xla_dcp.pickles.sizes import is_plausible
from xla_dcp.ranks.calls import Ranks, has_process_group
from xla_dcp.restoring.padding import Zeroed
from xla_dcp.restoring.sharing import sharing_reads
from xla_dcp.stores.base import StorageError, Store, Tuning
from xla_dcp.tensors.base import Target
from xla_dcp.tensors.cores import leaving_cores
from xla_dcp.tensors.cuda import allocate_pinned
from xla_dcp.tensors.pieces import PiecesTarget
from xla_dcp.tensors.plain import OnDevice
from xla_dcp.transfer.budget import ReadBudget
from xla_dcp.transfer.buffers import allocate_pages
from xla_dcp.transfer.feed import Sharing
from xla_dcp.transfer.parts import Part, plan_parts
from xla_dcp.transfer.reading import Located, Pipeline
from xla_dcp.transfer.source import ByteSource

_CPU = OnDevice(torch.device("cpu"))
_NO_FILES = Tuning(threads=1, request_bytes=1 << 20, gap_bytes=0, is_remote=False)
_FEW_FILES = 3


class Read(NamedTuple):
    entry: Entry
    target: Target
    keeps_padding: bool = False
    """Otherwise what a layout rule has added to the tensor becomes zero."""


class Reading:
    def __init__(
        self, checkpoint: Checkpoint, options: ReadOptions, source: ByteSource | None = None
    ) -> None:
        self._source = source or ByteSource(checkpoint.files)
        self.checkpoint, self.options, self.watching = checkpoint, options, checkpoint.watching
        tuning = checkpoint.files[0].store.tuning if checkpoint.files else _NO_FILES
        ranks = dist.get_world_size() if has_process_group() else 1
        self.budget = ReadBudget.divide(options.memory_limit, options.threads, tuning, ranks)
        self.meter = Meter(None, 0)
        self._located: dict[tuple[str, tuple[Box, ...]], Located] = {}
        self._parts: dict[Hashable, list[Part]] = {}
        self._checked: set[str] = set()
        self._order = {key: number for number, key in enumerate(checkpoint.entries)}

    def of(self, checkpoint: Checkpoint) -> "Reading":
        """For another view of the same files."""
        return Reading(checkpoint, self.options, self._source)

    def check_files(self, keys: Iterable[str]) -> None:
        """Raise unless every file that these keys need is there, and long enough."""
        checkpoint, keys = self.checkpoint.stored, self.checkpoint.stored_keys(keys)
        entries = [checkpoint.entries[key] for key in keys if key not in self._checked]
        stored = list(filter(checkpoint.has_chunks, entries))
        with self.watching():
            needs = {n: entry.key for entry in reversed(stored) for n in checkpoint.files_of(entry)}
            _require_files({checkpoint.files[number]: key for number, key in needs.items()})
        declared = sum({entry.tied_to or entry.key: entry.nbytes for entry in stored}.values())
        held = sum(checkpoint.files[number].size for number in needs)
        if not is_plausible(declared, held):
            raise CorruptCheckpointError(f"{checkpoint.uri} declares more data than it holds")
        self._checked.update(entry.key for entry in entries)

    def skip_file_checks(self) -> None:
        """The coordinator has made them for every rank."""
        self._checked.update(self.checkpoint.stored.entries)

    def plan(self, regions: Iterable[Region]) -> None:
        """Work out the reads, which finds any fault in the index before a target is changed."""
        new = [(e, boxes) for e, boxes in regions if boxes and (e.key, boxes) not in self._located]
        with self.watching(), blaming(self.checkpoint.uri):
            for (entry, boxes), chunks in zip(new, self.checkpoint.locate(new), strict=True):
                self._located[entry.key, boxes] = self._plan_region(entry, boxes, chunks)

    def read(
        self, requests: Sequence[Read], *, metered: bool = True, ranks: Ranks | None = None
    ) -> None:
        """With `ranks`, all of them must call this, and they may share their reads."""
        pinned = any(request.target.pinned for request in requests)
        uploads = any(request.target.staging_bytes for request in requests)
        self._prepare(requests)
        wanted = [self._located[e.key, t.boxes] for e, t, _ in requests if t.boxes]
        with (
            sharing_reads(ranks, self.checkpoint, wanted, self.budget, self.options) as sharing,
            self.pipeline(pinned) as pipeline,
            leaving_cores(self.budget.threads * uploads),
        ):
            self._run(pipeline, requests, metered, sharing)

    @contextmanager
    def pipeline(self, pinned: bool) -> Iterator[Pipeline]:
        allocate = allocate_pinned if pinned else allocate_pages
        pipeline = Pipeline(self._source, self.budget, allocate)
        with self.watching(), closing(pipeline), blaming(self.checkpoint.uri):
            yield pipeline

    def run(self, pipeline: Pipeline, requests: Sequence[Read]) -> None:
        self._prepare(requests)
        self._run(pipeline, requests, True, None)

    def _prepare(self, requests: Sequence[Read]) -> None:
        self.check_files(request.entry.key for request in requests)
        self.plan((entry, target.boxes) for entry, target, _ in requests)

    def _run(
        self, pipeline: Pipeline, requests: Sequence[Read], metered: bool, sharing: Sharing | None
    ) -> None:
        # In the order of saving, neighbours in a batch are neighbours in a file. Every rank has
        # that order too, and XLA hosts must make their tensors in one order to compile alike.
        reads = sorted(requests, key=lambda request: self._order[request.entry.key])
        advance = self.meter.advance if metered else lambda _: None
        pipeline.run([self._padded(*read) for read in reads], self._located, advance, sharing)

    def _padded(self, entry: Entry, target: Target, keeps: bool) -> tuple[Entry, Target]:
        mosaic = None if keeps else self.checkpoint.remade.get(entry.key)
        return entry, Zeroed(target, gaps) if mosaic and (gaps := mosaic.padding) else target

    def tensors(self, wanted: Sequence[tuple[Entry, Box]], *, metered: bool = False) -> list[Any]:
        """Boxes of entries, as CPU tensors."""
        with blaming(self.checkpoint.uri):
            pieces = [_CPU.target(box.size, torch_dtype(entry.dtype)) for entry, box in wanted]
        requests = [
            Read(entry, PiecesTarget(entry.shape, piece.dtype, [box.start], [piece]))
            for (entry, box), piece in zip(wanted, pieces, strict=True)
        ]
        self.read(requests, metered=metered)
        return [piece.tensor for piece in pieces]

    def record_box(self, entry: Entry, rank: int | None = None) -> Box:
        """Where a value's record lies in its entry. `rank` picks one of per-rank values."""
        whole = Box.whole(entry.shape)
        if rank is None:
            return whole
        with self.watching():
            return self.checkpoint.locate([(entry, (whole,))])[0].grid.box(entry.ranks.index(rank))

    def records(self, wanted: Sequence[tuple[Entry, Box]], *, metered: bool = False) -> list[bytes]:
        return [row.numpy().tobytes() for row in self.tensors(wanted, metered=metered)]

    def values(self, wanted: Sequence[tuple[Entry, Box]], *, metered: bool = False) -> list[Any]:
        ready = self.checkpoint.decoded
        stored = [(entry, box) for entry, box in wanted if entry.key not in ready]
        records = iter(self.records(stored, metered=metered) if stored else ())
        return [
            ready[entry.key] if entry.key in ready else self.decode(next(records), entry.key)
            for entry, _ in wanted
        ]

    def decode(self, record: bytes, key: str) -> Any:
        what = f"{key!r} in {self.checkpoint.uri}"
        return decode_value(record, what, trusted=self.options.trusted)

    def without_repeats(self, requests: Sequence[Read]) -> list[Read]:
        """Drop all but one request for each tied target, if the checkpoint agrees with the tie."""
        first: dict[Hashable, Read] = {}
        for request in requests:
            identity = request.target.identity
            kept = first.setdefault(id(request) if identity is None else identity, request)
            one, other = kept.entry, request.entry
            if not self.are_equal(one, other, request.target.boxes):
                raise StateMismatchError(
                    f"{one.key!r} and {other.key!r} are one tensor in the state, but hold "
                    f"different values in {self.checkpoint.uri}; untie them, or leave one out"
                )
            if request.keeps_padding > kept.keeps_padding:
                first[identity] = request
        return list(first.values())

    def are_equal(self, one: Entry, other: Entry, boxes: Sequence[Box]) -> bool:
        if (one.tied_to or one.key) == (other.tied_to or other.key):
            return True
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        for box in boxes:
            for band in cut_into_bands(box, self.budget.batch_bytes // ITEMSIZES[one.dtype]):
                pair = self.tensors([(one, band), (other, band)])
                if not torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in pair)):
                    return False
        return True

    def _plan_region(self, entry: Entry, boxes: tuple[Box, ...], chunks: Chunks) -> Located:
        if (use := (chunks.grid, boxes, chunks.dtype)) not in self._parts:
            itemsize, limit = ITEMSIZES[chunks.dtype], self.budget.request_bytes
            self._parts[use] = plan_parts(chunks.grid, boxes, itemsize, limit)
        if not self.options.verify:
            chunks = dataclasses.replace(chunks, checksums=None)
        dtype, nbytes = torch_dtype(chunks.dtype), region_bytes([(entry, boxes)])
        return Located(chunks, self._parts[use], dtype, nbytes, self.checkpoint.kin.get(entry.key))


def _require_files(needs: Mapping[File, str]) -> None:
    listings: dict[Store, dict[str, int]] = {}
    for file, key in needs.items():
        store, name, size = file
        if len(needs) > _FEW_FILES and store not in listings:
            try:
                listings[store] = store.listing().files
            except StorageError:  # It only spares requests, and may not be allowed.
                listings[store] = {}
        found = listings.get(store, {}).get(name)
        if found is None or found < size:
            found = store.size(name)
        if fault := file.size_fault(found):
            raise CorruptCheckpointError(f"{fault}; it holds {key!r}")


def region_bytes(regions: Sequence[Region]) -> int:
    return sum(ITEMSIZES[entry.dtype] * sum(b.volume for b in boxes) for entry, boxes in regions)
