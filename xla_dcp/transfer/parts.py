"""Which bytes of which records hold some boxes of a tensor, and where they are copied to."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from xla_dcp.format.chunks import Grid, block_edges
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


def plan_parts(grid: Grid, boxes: Sequence[Box], itemsize: int, max_bytes: int) -> list[Part]:
    rows = grid.touching(boxes)
    firsts = [0] * len(rows)
    if grid.blocks.any():
        counts = grid.block_counts(itemsize)
        firsts = (counts.cumsum() - counts)[rows].tolist()
    return [
        part
        for row, first in zip(rows, firsts, strict=True)
        for part in _parts_of_chunk(grid, row, first, boxes, itemsize, max_bytes)
    ]


def _parts_of_chunk(
    grid: Grid, row: int, first_checksum: int, boxes: Sequence[Box], itemsize: int, max_bytes: int
) -> list[Part]:
    chunk, head, block = grid.box(row), int(grid.heads[row]), int(grid.blocks[row])
    strides = row_major_strides(chunk.size)
    if grid.strides is not None:
        strides = tuple(grid.strides[row].tolist())
    edges = block_edges(head, chunk.volume * itemsize, int(grid.tails[row]), block) if block else []
    parts = []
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
