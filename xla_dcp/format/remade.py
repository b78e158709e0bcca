"""A checkpoint in another layout. Its chunks are the saved records, seen from the new tensors."""

from collections import UserDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xla_dcp.errors import StateMismatchError, name_some
from xla_dcp.format.checkpoint import Checkpoint, Region
from xla_dcp.format.chunks import Chunks, Grid, Integers
from xla_dcp.format.header import ITEMSIZES, Entry, Header
from xla_dcp.geometry.boxes import Box
from xla_dcp.geometry.mosaics import Mosaic, Tile


class _Seen(NamedTuple):
    """Some chunks of a saved tensor, as one tile shows them."""

    rows: Integers
    checksums: Integers
    """Positions in the saved tensor's."""
    table: Integers
    """Starts, sizes and strides, and then blocks, heads, tails, skips and volumes."""


class RemadeCheckpoint(Checkpoint):
    def __init__(
        self,
        stored: Checkpoint,
        header: Header,
        remade: Mapping[str, Mosaic],
        copies: Mapping[str, str],
        values: Mapping[str, Any],
    ) -> None:
        """`copies` are stored keys under other names. A key in none of the three is as stored."""
        super().__init__(stored.uri, header, stored.files)
        self._stored, self.store, self.origin = stored, stored.store, stored.origin
        self.remade, kept = remade, (k for k in self.entries if k not in remade and k not in values)
        self._whole = {key: copies.get(key, key) for key in kept}
        decoded = {key: old for key, old in self._whole.items() if old in stored.decoded}
        self.decoded = _Decoded(decoded | dict.fromkeys(values), stored.decoded, values)
        self.kin = {
            key: tile.key
            for key, mosaic in remade.items()
            for tile in mosaic.tiles[:1]
            if tile.key and tile.saved_box(tile.box).size[1:] != stored.entries[tile.key].shape[1:]
        }
        self._seen: dict[Hashable, _Seen] = {}
        self._grids: dict[Hashable, Grid] = {}

    @property
    def stored(self) -> Checkpoint:
        return self._stored

    def stored_keys(self, keys: Iterable[str]) -> Iterable[str]:
        for key in keys:
            if key in self._whole:
                yield self._whole[key]
            elif key in self.remade:
                yield from self.remade[key].keys

    def require_not_replaced(self) -> None:
        self._stored.require_not_replaced()

    def confirm_reads(self) -> None:
        self._stored.confirm_reads()

    def locate(self, regions: Sequence[Region]) -> list[Chunks]:
        wants = [self._wants(entry, boxes) for entry, boxes in regions]
        found = iter(self._stored.locate([region for own in wants for _, region in own]))
        return [
            next(found)
            if entry.key in self._whole
            else self._join(entry, [(tile, boxes, next(found)) for tile, (_, boxes) in own if tile])
            for (entry, _), own in zip(regions, wants, strict=True)
        ]

    def _wants(self, entry: Entry, boxes: tuple[Box, ...]) -> list[tuple[Tile | None, Region]]:
        entries = self._stored.entries
        if entry.key in self._whole:
            return [(None, (entries[self._whole[entry.key]], boxes))]
        return [
            (tile, (entries[tile.key], tuple(map(tile.saved_box, parts))))
            for tile in self.remade[entry.key].tiles
            if tile.key is not None
            and (parts := list(filter(None, map(tile.box.intersect, boxes))))
        ]

    def _join(self, entry: Entry, parts: list[tuple[Tile, tuple[Box, ...], Chunks]]) -> Chunks:
        dtype, *others = {chunks.dtype for _, _, chunks in parts} or [entry.dtype]
        if others:  # A planner of stock DCP may have stored another type than it declared.
            names = name_some(self.remade[entry.key].keys)
            raise StateMismatchError(
                f"{names} were stored in different dtypes, and cannot be joined"
            )
        uses = tuple((c.grid, dtype, boxes, t.box, t.origin, t.axes) for t, boxes, c in parts)
        pairs = []
        for use, (tile, boxes, chunks) in zip(uses, parts, strict=True):
            if use not in self._seen:
                self._seen[use] = _see(chunks.grid, ITEMSIZES[dtype], tile, boxes)
            pairs.append((chunks, self._seen[use]))
        dims = len(entry.shape)
        if (uses, dims) not in self._grids:
            none = np.empty((0, 3 * dims + 5), np.int64)
            table = np.concatenate([none, *(seen.table for _, seen in pairs)])
            starts, sizes, strides = (table[:, n * dims : (n + 1) * dims] for n in range(3))
            blocks, heads, tails, skips, volumes = table[:, 3 * dims :].T
            grid = Grid(starts, sizes, blocks, heads, tails, strides, skips, volumes)
            self._grids[uses, dims] = grid
        files = np.concatenate([np.empty(0, np.int64), *(c.files[x.rows] for c, x in pairs)])
        offsets = np.concatenate([np.empty(0, np.int64), *(c.offsets[x.rows] for c, x in pairs)])
        sums = [c.checksums[x.checksums] for c, x in pairs if c.checksums is not None]
        checksums = np.concatenate(sums) if sums else None
        return Chunks(self._grids[uses, dims], dtype, files, offsets, checksums)


def _see(grid: Grid, itemsize: int, tile: Tile, boxes: Sequence[Box]) -> _Seen:
    rows, window = np.array(grid.touching(boxes), np.int64), tile.saved_box(tile.box)
    starts, sizes = grid.starts[rows], grid.sizes[rows]
    volumes = sizes.prod(axis=1)
    strides = (
        volumes[:, None] // sizes.cumprod(axis=1) if grid.strides is None else grid.strides[rows]
    )
    origin = np.array(window.start, np.int64)
    lows = np.maximum(starts, origin)
    highs = np.minimum(starts + sizes, origin + np.array(window.size, np.int64))
    # A dimension with no saved axis takes a column that is added for it.
    axes = [-1 if axis is None else axis for axis in tile.axes]
    zeros = np.zeros((len(rows), 1), np.int64)
    columns = [
        np.hstack([lows - origin, zeros])[:, axes] + np.array(tile.box.start, np.int64),
        np.hstack([highs - lows, zeros + 1])[:, axes],
        np.hstack([strides, zeros])[:, axes],
    ]
    skips = ((lows - starts) * strides).sum(axis=1)
    frames = grid.blocks[rows], grid.heads[rows], grid.tails[rows], skips, volumes
    counts = grid.checksum_counts(itemsize)
    firsts, counts = (counts.cumsum() - counts)[rows], counts[rows]
    checksums = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return _Seen(rows, checksums, np.column_stack([*columns, *frames]))


class _Decoded(UserDict[str, Any]):
    """Looking up another program's value may read it, or raise."""

    def __init__(
        self, keys: Mapping[str, str | None], stored: Mapping[str, Any], new: Mapping[str, Any]
    ) -> None:
        super().__init__(keys)
        self._stored, self._new = stored, new

    def __getitem__(self, key: str) -> Any:
        return self._new[key] if key in self._new else self._stored[self.data[key]]
