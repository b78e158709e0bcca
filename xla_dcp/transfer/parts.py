"""Which bytes of which records hold some boxes of a tensor, and where they are copied to."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from xla_dcp.format.chunks import Chunks, Grid, Integers, block_edges
from xla_dcp.format.header import ITEMSIZES
from xla_dcp.geometry.boxes import Box, Shape, Slices, row_major_strides
from xla_dcp.geometry.cutting import cut_into_slabs, span


class Copy(NamedTuple):
    """A strided array inside a record, and its place in one of the wanted boxes."""

    start: int
    stop: int
    shape: Shape
    strides: Shape
    box: int
    into: Slices


class Part(NamedTuple):
    """A byte range of one record. It is read once, however many boxes want some of it."""

    row: int
    edges: list[int]
    """Its ends and, between them, the edges of its checksum blocks."""
    first_checksum: int
    copies: list[Copy]


class Writable(Protocol):
    def write(self, where: Slices, data: NDArray[Any]) -> None: ...


class Extent(NamedTuple):
    """A part of one key's record, at its place in a file."""

    key: str
    chunks: Chunks
    part: Part
    record: int
    """Where the record starts."""
    buffers: Sequence[Writable]


Range = tuple[int, int, int, Extent]


def ranges_of(
    key: str, chunks: Chunks, parts: Iterable[Part], buffers: Sequence[Writable] = ()
) -> Iterator[Range]:
    """The file, start and stop of each part, as `merge_ranges` takes them."""
    for part in parts:
        file, at = chunks.files.item(part.row), chunks.offsets.item(part.row)
        yield file, at + part.edges[0], at + part.edges[-1], Extent(key, chunks, part, at, buffers)


class BlockMap:
    """Every checksummed block of some keys, by file. A pod has too many for an object each."""

    def __init__(self, chunks: Mapping[str, Chunks]) -> None:
        self._chunks = list(chunks.items())
        counts = [len(one.grid) for one in chunks.values()]
        files = np.concatenate([np.empty(0, np.uint32), *(one.files for one in chunks.values())])
        offsets = np.concatenate([np.empty(0, np.int64), *(one.offsets for one in chunks.values())])
        self._firsts, self._order = np.cumsum([0, *counts]), np.lexsort((offsets, files))
        self._files = files[self._order]
        self._first_checksums = cache(_first_checksums)

    def ranges(self, file: int) -> Iterator[Range]:
        """One for each block, from the start of the file to its end."""
        low, high = self._files.searchsorted(np.array([file, file + 1], self._files.dtype))
        places = self._order[low:high]
        owners = self._firsts.searchsorted(places, "right") - 1
        rows = places - self._firsts[owners]
        for owner, row in zip(owners.tolist(), rows.tolist(), strict=True):
            key, chunks = self._chunks[owner]
            grid, itemsize = chunks.grid, ITEMSIZES[chunks.dtype]
            edges, first = (
                _edges(grid, row, itemsize),
                self._first_checksums(grid, itemsize).item(row),
            )
            blocks = (Part(row, edges[n : n + 2], first + n, []) for n in range(len(edges) - 1))
            yield from ranges_of(key, chunks, blocks)


def plan_parts(grid: Grid, boxes: Sequence[Box], itemsize: int, max_bytes: int) -> list[Part]:
    rows = grid.touching(boxes)
    firsts = _first_checksums(grid, itemsize)[rows].tolist()
    return [
        part
        for row, first in zip(rows, firsts, strict=True)
        for part in _parts_of_chunk(grid, row, first, boxes, itemsize, max_bytes)
    ]


def _first_checksums(grid: Grid, itemsize: int) -> Integers:
    counts = grid.checksum_counts(itemsize)
    return np.cumsum(counts) - counts


def _edges(grid: Grid, row: int, itemsize: int) -> list[int]:
    volume = math.prod(grid.sizes[row].tolist()) if grid.volumes is None else grid.volumes.item(row)
    data = volume * itemsize
    return block_edges(grid.heads.item(row), data, grid.tails.item(row), grid.blocks.item(row))


def _parts_of_chunk(
    grid: Grid, row: int, first_checksum: int, boxes: Sequence[Box], itemsize: int, max_bytes: int
) -> list[Part]:
    chunk, head, block = grid.box(row), int(grid.heads[row]), int(grid.blocks[row])
    strides = row_major_strides(chunk.size)
    if grid.strides is not None:
        strides = tuple(grid.strides[row].tolist())
    if grid.skips is not None:
        head += grid.skips.item(row) * itemsize
    edges, parts = _edges(grid, row, itemsize) if block else [], []
    for slab in cut_into_slabs(chunk, strides, max(max_bytes, block) // itemsize):
        copies = [
            _copy(common, chunk, head, strides, itemsize, number, box)
            for number, box in enumerate(boxes)
            if (common := slab.intersect(box))
        ]
        for start, stop, group in _group_overlapping(copies, edges):
            low = bisect_left(edges, start)
            own = edges[low : bisect_right(edges, stop)] or [start, stop]
            parts.append(Part(row, own, first_checksum + low, group))
    return parts


def _copy(
    common: Box, chunk: Box, head: int, strides: Shape, itemsize: int, number: int, box: Box
) -> Copy:
    steps = zip(common.start, chunk.start, strides, strict=True)
    start = head + itemsize * sum((at - base) * stride for at, base, stride in steps)
    stop = start + itemsize * span(common.size, strides)
    byte_strides = tuple(stride * itemsize for stride in strides)
    return Copy(start, stop, common.size, byte_strides, number, common.within(box))


def _group_overlapping(copies: list[Copy], edges: list[int]) -> list[tuple[int, int, list[Copy]]]:
    groups: list[tuple[int, int, list[Copy]]] = []
    for copy in sorted(copies, key=lambda copy: copy.start):
        start, stop = copy.start, copy.stop
        if edges:
            start, stop = edges[bisect_right(edges, start) - 1], edges[bisect_left(edges, stop)]
        if groups and start <= groups[-1][1]:
            groups[-1][2].append(copy)
            groups[-1] = (groups[-1][0], max(stop, groups[-1][1]), groups[-1][2])
        else:
            groups.append((start, stop, [copy]))
    return groups
