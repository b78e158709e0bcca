"""Tensors that are put together from boxes of others, without touching any data."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from xla_dcp.geometry.boxes import Box, Shape

T = TypeVar("T")


class Tile(NamedTuple):
    """A box of a mosaic, and where its elements were saved. None is empty."""

    box: Box
    key: str | None
    """None for padding."""
    origin: Shape
    """The saved index of the box's first element."""
    axes: tuple[int | None, ...]
    """The saved dimension that each of the box's runs along. One with none has a length of 1."""

    def saved_box(self, part: Box) -> Box:
        """Where a part of this tile lies in the saved tensor."""
        start, size = list(self.origin), [1] * len(self.origin)
        for axis, at, base, n in zip(self.axes, part.start, self.box.start, part.size, strict=True):
            if axis is not None:
                start[axis], size[axis] = start[axis] + at - base, n
        return Box(tuple(start), tuple(size))

    def clipped(self, box: Box) -> Tile | None:
        if (part := self.box.intersect(box)) is None:
            return None
        return Tile(part, self.key, self.saved_box(part).start, self.axes)

    def moved(self, dim: int, by: int) -> Tile:
        box = self.box.narrow(dim, by, by + self.box.size[dim])
        return Tile(box, self.key, self.origin, self.axes)


class Mosaic(NamedTuple):
    """Its tiles hold each element once."""

    shape: Shape
    tiles: tuple[Tile, ...]

    @classmethod
    def whole(cls, key: str, shape: Shape) -> Mosaic:
        box = Box.whole(shape)
        return cls(shape, (Tile(box, key, box.start, tuple(range(len(shape)))),) * all(shape))

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(tile.key for tile in self.tiles if tile.key is not None))

    @property
    def padding(self) -> list[Box]:
        return [tile.box for tile in self.tiles if tile.key is None]

    def of(self, others: Mapping[str, str]) -> Mosaic:
        """The same boxes of other tensors."""
        tiles = (
            Tile(box, None if key is None else others[key], origin, axes)
            for box, key, origin, axes in self.tiles
        )
        return Mosaic(self.shape, tuple(tiles))


def concat(parts: Sequence[Mosaic], dim: int) -> Mosaic:
    *starts, end = accumulate((part.shape[dim] for part in parts), initial=0)
    tiles = (t.moved(dim, at) for part, at in zip(parts, starts, strict=True) for t in part.tiles)
    return Mosaic(spliced(parts[0].shape, dim, 1, end), tuple(tiles))


def split(whole: Mosaic, sizes: Sequence[int], dim: int) -> list[Mosaic]:
    edges, everything = list(accumulate(sizes, initial=0)), Box.whole(whole.shape)
    parts: list[list[Tile]] = [[] for _ in sizes]
    for tile in whole.tiles:
        low, high = tile.box.start[dim], tile.box.start[dim] + tile.box.size[dim]
        for n in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            if part := tile.clipped(everything.narrow(dim, edges[n], edges[n + 1])):
                parts[n].append(part.moved(dim, -edges[n]))
    pairs = zip(sizes, parts, strict=True)
    return [Mosaic(spliced(whole.shape, dim, 1, size), tuple(tiles)) for size, tiles in pairs]


def stack(parts: Sequence[Mosaic], dim: int) -> Mosaic:
    def lifted(tile: Tile, position: int) -> Tile:
        box = Box(spliced(tile.box.start, dim, 0, position), spliced(tile.box.size, dim, 0, 1))
        return Tile(box, tile.key, tile.origin, spliced(tile.axes, dim, 0, None))

    tiles = (lifted(tile, n) for n, part in enumerate(parts) for tile in part.tiles)
    return Mosaic(spliced(parts[0].shape, dim, 0, len(parts)), tuple(tiles))


def unstack(whole: Mosaic, dim: int) -> list[Mosaic]:
    def flattened(tile: Tile) -> Tile:
        box = Box(spliced(tile.box.start, dim, 1), spliced(tile.box.size, dim, 1))
        return Tile(box, tile.key, tile.origin, spliced(tile.axes, dim, 1))

    shape, parts = spliced(whole.shape, dim, 1), split(whole, [1] * whole.shape[dim], dim)
    return [Mosaic(shape, tuple(map(flattened, part.tiles))) for part in parts]


def transpose(whole: Mosaic, one: int, other: int) -> Mosaic:
    tiles = (
        Tile(Box(*(swapped(x, one, other) for x in box)), key, origin, swapped(axes, one, other))
        for box, key, origin, axes in whole.tiles
    )
    return Mosaic(swapped(whole.shape, one, other), tuple(tiles))


def resize(whole: Mosaic, shape: Shape) -> Mosaic:
    """Each dimension is cut or padded at its end."""
    rest = Box.whole(shape)
    tiles = [part for tile in whole.tiles if (part := tile.clipped(rest))]
    for dim, (old, new) in enumerate(zip(whole.shape, shape, strict=True)):
        if new > old:
            gap, rest = rest.narrow(dim, old, new), rest.narrow(dim, 0, old)
            tiles += [Tile(gap, None, (), (None,) * len(shape))] * bool(gap.volume)
    return Mosaic(shape, tuple(tiles))


def spliced(values: tuple[T, ...], at: int, removed: int, *added: T) -> tuple[T, ...]:
    return (*values[:at], *added, *values[at + removed :])


def swapped(values: tuple[T, ...], one: int, other: int) -> tuple[T, ...]:
    items = list(values)
    items[one], items[other] = items[other], items[one]
    return tuple(items)
