"""Where the chunks of a tensor lie, and the blocks that their checksums cover."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from xla_dcp.geometry.boxes import Box
from xla_dcp.stores.base import Store

ALIGNMENT = 64
ZIP_MAGIC = b"PK\x03\x04"
"""How a record starts, as does any zip member."""
Integers = NDArray[np.int64]
checksum = xxhash.xxh3_64_intdigest
# For each width, a numpy type that carries any bits of that width unchanged.
BITS: dict[int, np.dtype[Any]] = {
    size: np.dtype(code) for size, code in ((1, "i1"), (2, "i2"), (4, "i4"), (8, "i8"), (16, "c16"))
}


class File(NamedTuple):
    store: Store
    name: str
    size: int
    """The file is at least this long."""

    @property
    def where(self) -> str:
        return self.store.where(self.name)

    def read(self, offset: int, length: int) -> bytearray:
        return self.store.read(self.name, offset, length)

    def size_fault(self, found: int | None) -> str | None:
        """What is wrong, if the store gives `found` as the file's size."""
        if found is None:
            return f"{self.where} is missing"
        return f"{self.where} has {found} of its {self.size} bytes" if found < self.size else None


@dataclass(frozen=True, eq=False)
class Grid:
    """How a tensor is cut, with a row for each chunk. Tensors that are cut alike share one."""

    starts: Integers
    sizes: Integers
    blocks: Integers
    """Bytes of data to a checksum, or 0 where there are no checksums."""
    heads: Integers
    """Bytes of the record before its data."""
    tails: Integers
    strides: Integers | None = None
    """In elements. None means row-major."""
    skips: Integers | None = None
    """Where a chunk is only part of its record: the elements before its first."""
    volumes: Integers | None = None
    """And those of the whole record."""

    @classmethod
    def from_rows(cls, rows: Integers) -> Grid:
        dims = (rows.shape[1] - 3) // 2
        return cls(rows[:, :dims], rows[:, dims:-3], rows[:, -3], rows[:, -2], rows[:, -1])

    def __len__(self) -> int:
        return len(self.starts)

    def box(self, row: int) -> Box:
        return Box(tuple(self.starts[row].tolist()), tuple(self.sizes[row].tolist()))

    def touching(self, boxes: Iterable[Box]) -> list[int]:
        hit = np.zeros(len(self), bool)
        stops = self.starts + self.sizes
        for box in boxes:
            start = np.array(box.start, np.int64)
            hit |= ((self.starts < start + box.size) & (stops > start)).all(axis=1)
        return np.flatnonzero(hit).tolist()

    def data_bytes(self, itemsize: int) -> Integers:
        volumes: Integers = np.prod(self.sizes, axis=1) if self.volumes is None else self.volumes
        return volumes * itemsize

    def record_bytes(self, itemsize: int) -> Integers:
        return self.heads + self.data_bytes(itemsize) + self.tails

    def block_counts(self, itemsize: int) -> Integers:
        return -(-self.data_bytes(itemsize) // self.blocks)

    def checksum_counts(self, itemsize: int) -> Integers:
        return self.block_counts(itemsize) if self.blocks.any() else self.blocks


@dataclass(frozen=True)
class Chunks:
    """One tensor's chunks, in the order of its grid's rows."""

    grid: Grid
    dtype: str
    files: NDArray[np.integer]
    """Positions in the checkpoint's list of files."""
    offsets: NDArray[np.integer]
    """Where each record starts."""
    checksums: NDArray[np.uint64] | None = None


def aligned(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def block_edges(head: int, data: int, tail: int, block: int) -> list[int]:
    """Offsets in a record between its blocks, ends included.

    The first block takes in the head, and the last the tail and the padding, so that a checksum
    covers every byte of a data file.
    """
    return [0, *range(head + block, head + data, block), aligned(head + data + tail)]
