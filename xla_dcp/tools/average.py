"""The mean of several checkpoints, read as if it were one."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from more_itertools import constrained_batches
from msgspec.structs import replace

from xla_dcp.errors import CheckpointError, StateMismatchError, name_some
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.chunks import aligned
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import Entry
from xla_dcp.geometry.boxes import Box, Slices
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.restoring.frozen import fingerprints_at, is_record
from xla_dcp.restoring.reading import Read, Reading
from xla_dcp.tensors.buffers import ShardBuffer, as_array
from xla_dcp.tools.bands import SLICE_ELEMENTS, read_batch
from xla_dcp.tools.selection import Choice, Selection, choose
from xla_dcp.transfer.buffers import allocate_pages

_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 1 << 20, 32 << 20
_SUM_ITEMSIZE = 8
_NO_ARITHMETIC = ("float8_e8m0fnu", "float4_e2m1fn_x2")


class _Band(NamedTuple):
    entry: Entry
    box: Box
    buffer: ShardBuffer
    where: Slices


class Mean(Reading):
    """Counters, and all but floating-point and complex tensors, come from the last checkpoint."""

    def __init__(
        self, last: Reading, others: Sequence[Checkpoint], choice: Choice, selection: Selection
    ) -> None:
        super().__init__(last.checkpoint, last.options)
        limit = last.options.memory_limit
        # The checkpoints are read in turn, so each may have the same memory.
        options = dataclasses.replace(last.options, memory_limit=max(limit // 2, 1))
        self._terms = [
            (Reading(one, options), _counterparts(last.checkpoint, selection, one, choice))
            for one in (*others, last.checkpoint)
        ]
        for reading, entries in self._terms:
            reading.check_files(entry.key for entry in entries.values())
            _require_same_bases(reading, last, selection)
        self.selection = Selection(
            selection.tree, {key: self._untied(entry) for key, entry in selection.entries.items()}
        )
        self._batch_bytes = min(max(limit // 8, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
        self._sums, self._room = (allocate_pages(self._batch_bytes) for _ in range(2))
        self._wide = torch.from_numpy(allocate_pages(SLICE_ELEMENTS * _SUM_ITEMSIZE))

    def read(self, requests: Sequence[Read], *, metered: bool = True, ranks: object = None) -> None:
        if rest := [request for request in requests if not _is_averaged(request.entry)]:
            super().read(rest, metered=metered)
        averaged = [request for request in requests if _is_averaged(request.entry)]
        bands = (band for request in averaged for band in self._bands(request))
        for batch in constrained_batches(bands, self._batch_bytes, get_len=_bytes, strict=False):
            self._average(batch)
        for request in averaged:
            request.target.close()

    def _untied(self, entry: Entry) -> Entry:
        """A tie holds for the mean only if it holds for every term."""
        if entry.tied_to is None or not _is_averaged(entry):
            return entry
        for _, entries in self._terms:
            one, other = entries[entry.key], entries.get(entry.tied_to)
            if other is None or (one.tied_to or one.key) != (other.tied_to or other.key):
                return replace(entry, tied_to=None)
        return entry

    def _bands(self, request: Read) -> Iterator[_Band]:
        entry, target = request.entry, request.target
        buffers = target.open(np.empty(target.staging_bytes, np.uint8), torch_dtype(entry.dtype))
        for box, buffer in zip(target.boxes, buffers, strict=True):
            for band in cut_into_bands(box, self._batch_bytes // _sum_itemsize(entry)):
                yield _Band(entry, band, buffer, band.within(box))

    def _average(self, batch: Sequence[_Band]) -> None:
        sums, rest = [], self._sums
        for band in batch:
            length = band.box.volume * _sum_itemsize(band.entry)
            # Unlike 0.0, this leaves the sign of a zero as it is.
            sums.append(torch.from_numpy(rest[:length]).view(torch.float64).fill_(-0.0))
            rest = rest[aligned(length) :]
        for reading, entries in self._terms:
            wanted = [(entries[band.entry.key], band.box) for band in batch]
            terms = [term for _, term in read_batch(reading, wanted, self._room)]
            for total, term in zip(sums, terms, strict=True):
                parts = total.split(SLICE_ELEMENTS), _real(term).split(SLICE_ELEMENTS)
                for part, addend in zip(*parts, strict=True):
                    part.add_(self._wide.view(torch.float64)[: len(part)].copy_(addend))
        # The last checkpoint's bands have the dtypes of the result.
        for band, total, mean in zip(batch, sums, terms, strict=True):
            _real(mean).copy_(total.div_(len(self._terms)))
            band.buffer.write(band.where, as_array(mean.view(band.box.size)))


def _counterparts(
    last: Checkpoint, selection: Selection, other: Checkpoint, choice: Choice
) -> dict[str, Entry]:
    """By its key in `last`, each tensor of `other` that goes into the mean."""
    ours, theirs = (
        {key: entry for key, entry in one.entries.items() if _is_averaged(entry)}
        for one in (selection, choose(other, choice))
    )
    if odd := [key for key, one in (*ours.items(), *theirs.items()) if one.dtype in _NO_ARITHMETIC]:
        raise CheckpointError(f"the dtype of {name_some(set(odd))} has no mean; use --exclude")
    unlike = [key for key in ours | theirs if _form(ours.get(key)) != _form(theirs.get(key))]
    if unlike:
        raise StateMismatchError(
            f"{other.uri} and {last.uri} do not both have floating-point tensors of one shape "
            f"under {name_some(unlike)}; leave those out with --key or --exclude"
        )
    return {entry.key: theirs[key] for key, entry in ours.items()}


def _require_same_bases(other: Reading, last: Reading, selection: Selection) -> None:
    """The mean gets the last one's fingerprints of frozen weights."""
    for key in filter(is_record, (entry.key for entry in selection.entries.values())):
        if key in other.checkpoint.entries and (
            fingerprints_at(other, key) != fingerprints_at(last, key)
        ):
            raise StateMismatchError(
                f"{other.checkpoint.uri} and {last.checkpoint.uri} were saved on different bases; "
                f"to average them all the same, pass --exclude {key}"
            )


def _form(entry: Entry | None) -> object:
    return entry and (entry.shape, _sum_itemsize(entry))


def _is_averaged(entry: Entry) -> bool:
    is_float = entry.kind == "tensor" and entry.dtype.startswith(("float", "bfloat", "complex"))
    return is_float and not entry.is_counter


def _sum_itemsize(entry: Entry) -> int:
    return _SUM_ITEMSIZE * (2 if entry.dtype.startswith("complex") else 1)


def _bytes(band: _Band) -> int:
    return aligned(band.box.volume * _sum_itemsize(band.entry))


def _real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
