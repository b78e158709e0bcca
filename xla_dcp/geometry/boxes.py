"""Rectangular parts of an n-dimensional array."""

from __future__ import annotations

import math
from collections.abc import Iterable
from types import EllipsisType
from typing import NamedTuple

Shape = tuple[int, ...]
Slices = tuple[slice | EllipsisType, ...]


class Box(NamedTuple):
    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Iterable[int]) -> Box:
        size = tuple(shape)
        return cls((0,) * len(size), size)

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def intersect(self, other: Box) -> Box | None:
        start, size = [], []
        for a, a_size, b, b_size in zip(*self, *other, strict=True):
            low, high = max(a, b), min(a + a_size, b + b_size)
            if high <= low:
                return None
            start.append(low)
            size.append(high - low)
        return Box(tuple(start), tuple(size))

    def within(self, outer: Box) -> Slices:
        """The index of this box in an array that holds `outer`."""
        spans = zip(self.start, self.size, outer.start, strict=True)
        # The ellipsis makes a 0-dim array yield a view rather than a scalar.
        return (*(slice(at - base, at - base + n) for at, n, base in spans), ...)

    def narrow(self, dim: int, low: int, high: int) -> Box:
        """The part from `low` to `high` along `dim`, counted from the box's own start."""
        return Box(
            _replace(self.start, dim, self.start[dim] + low), _replace(self.size, dim, high - low)
        )


def merge_adjacent(boxes: Iterable[Box]) -> list[Box]:
    """Join disjoint boxes wherever two of them form a box."""
    merged = sorted(boxes)
    for dim in reversed(range(len(merged[0].size) if merged else 0)):
        runs: dict[tuple[Shape, Shape], list[Box]] = {}
        for box in merged:
            run = runs.setdefault((_replace(box.start, dim, 0), _replace(box.size, dim, 0)), [])
            if run and run[-1].start[dim] + run[-1].size[dim] == box.start[dim]:
                run[-1] = run[-1].narrow(dim, 0, run[-1].size[dim] + box.size[dim])
            else:
                run.append(box)
        merged = sorted(box for run in runs.values() for box in run)
    return merged


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _replace(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])
