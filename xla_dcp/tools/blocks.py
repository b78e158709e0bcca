"""The checksummed blocks of one of our checkpoints, by file. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xla_dcp.errors import CheckpointError
from xla_dcp.format.chunks import ALIGNMENT, Chunks, File, checksum
from xla_dcp.format.header import ITEMSIZES, Entry
from xla_dcp.format.index import NativeCheckpoint

_BLOCK = np.dtype([("file", "i8"), ("start", "i8"), ("stop", "i8"), ("sum", "u8"), ("entry", "i8")])
Blocks = np.ndarray[tuple[int, ...], np.dtype[np.void]]


class Span(NamedTuple):
    """Whole blocks of one file, which are read with one request."""

    file: File
    start: int
    stop: int
    blocks: Blocks

    def read_into(self, out: memoryview) -> set[int]:
        """Fill `out`, and return the numbers of the entries whose blocks fail their checksums."""
        # A faulty transfer looks like damage, but not twice.
        for _ in range(2):
            self.file.store.read_into(self.file.name, self.start, out)
            damaged = {
                entry
                for _, start, stop, expected, entry in self.blocks.tolist()
                if checksum(out[start - self.start : stop - self.start]) != expected
            }
            if not damaged:
                break
        return damaged


def stored_entries(checkpoint: NativeCheckpoint) -> list[tuple[int, Entry]]:
    return [(n, entry) for n, entry in enumerate(checkpoint.header.entries) if entry.stored_bytes]


def blocks_by_file(
    checkpoint: NativeCheckpoint, entries: Iterable[tuple[int, Entry]]
) -> list[Blocks]:
    """For each of the checkpoint's files, its blocks in order."""
    tables = [_blocks_of(number, checkpoint.chunks(entry)) for number, entry in entries]
    blocks = np.concatenate([np.empty(0, _BLOCK), *tables])
    blocks = blocks[np.lexsort((blocks["start"], blocks["file"]))]
    edges = np.searchsorted(blocks["file"], np.arange(len(checkpoint.files) + 1))
    return [blocks[edges[n] : edges[n + 1]] for n in range(len(checkpoint.files))]


def spans_of(file: File, blocks: Blocks, end: int, max_bytes: int) -> Iterator[Span]:
    """Cover the file up to `end`. Only a single block makes a span of over `max_bytes`."""
    reach = np.maximum.accumulate(blocks["stop"])
    first = at = 0
    while first < len(blocks):
        start = min(at, int(blocks["start"][first]))
        last = max(first + 1, int(np.searchsorted(reach, start + max_bytes, "right")))
        at = int(reach[last - 1])
        yield Span(file, start, at, blocks[first:last])
        first = last
    for start in range(at, end, max_bytes):
        yield Span(file, start, min(start + max_bytes, end), blocks[:0])


def require_not_replaced(checkpoint: NativeCheckpoint) -> None:
    """An overwrite deletes the files being read, which is not damage."""
    if checkpoint.was_replaced():
        raise CheckpointError(
            f"{checkpoint.uri} was overwritten while it was being read; run the command again"
        )


def _blocks_of(number: int, chunks: Chunks) -> Blocks:
    # `block_edges` for every chunk at once: a pod's checkpoint has millions.
    grid, itemsize = chunks.grid, ITEMSIZES[chunks.dtype]
    counts = grid.block_counts(itemsize)
    ends = counts.cumsum()
    rows = np.repeat(np.arange(len(grid)), counts)
    places = np.arange(len(rows)) - (ends - counts)[rows]
    blocks = np.empty(len(rows), _BLOCK)
    blocks["file"], blocks["sum"], blocks["entry"] = chunks.files[rows], chunks.checksums, number
    blocks["start"] = (chunks.offsets + grid.heads)[rows] + places * grid.blocks[rows]
    blocks["stop"] = blocks["start"] + grid.blocks[rows]
    blocks["start"][ends - counts] = chunks.offsets
    extents = -(-grid.record_bytes(itemsize) // ALIGNMENT) * ALIGNMENT
    blocks["stop"][ends - 1] = chunks.offsets + extents
    return blocks
