"""Filling the part of a target that a layout rule has added, and no saved box reaches."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from xla_dcp.format.chunks import BITS
from xla_dcp.geometry.boxes import Box, Slices
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.tensors.base import Source, Target, UnsupportedError
from xla_dcp.tensors.buffers import Array, ShardBuffer, as_tensor, own_array
from xla_dcp.tensors.pieces import PiecesTarget

_BAND_ELEMENTS = 1 << 18


class _Padded(PiecesTarget):
    def __init__(self, target: Target, gaps: Sequence[Box]) -> None:
        super().__init__(target.shape, target.dtype, [(0,) * len(target.shape)], [target])
        self._gaps, self.identity = gaps, target.identity

    def _bands(self) -> Iterator[tuple[int, Box]]:
        """The gaps on this host, each with the number of its box."""
        for number, box in enumerate(self.boxes):
            for gap in filter(None, map(box.intersect, self._gaps)):
                yield from ((number, band) for band in cut_into_bands(gap, _BAND_ELEMENTS))


class Zeroed(_Padded):
    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        buffers = super().open(staging, saved)
        for number, band in self._bands():
            zeros = np.zeros(band.size, BITS[saved.itemsize])
            buffers[number].write(band.within(self.boxes[number]), zeros)
        return buffers


class Kept(_Padded):
    """For a target that is written whole. `rest` has its dtype, and the values for the gaps."""

    def __init__(self, target: Target, gaps: Sequence[Box], rest: Source) -> None:
        super().__init__(target, gaps)
        self._rest = rest
        for _, band in self._bands():
            if sum(x.volume for x in filter(None, map(band.intersect, rest.boxes))) < band.volume:
                raise UnsupportedError("the values for its new part are on other ranks")

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        # Those values must not pass through the saved dtype, which may be narrower.
        buffers, bands = super().open(staging, self.dtype), list(self._bands())
        for box, held in zip(self._rest.boxes, self._rest.fetch(), strict=True) if bands else ():
            for number, band in bands:
                if (part := band.intersect(box)) is not None:
                    held.read(
                        part.within(box), data := np.empty(part.size, BITS[self.dtype.itemsize])
                    )
                    buffers[number].write(part.within(self.boxes[number]), data)
        return buffers if saved == self.dtype else [_Casting(x, saved, self.dtype) for x in buffers]


class _Casting:
    def __init__(self, buffer: ShardBuffer, saved: torch.dtype, dtype: torch.dtype) -> None:
        self._buffer, self._saved, self._dtype, self.read = buffer, saved, dtype, buffer.read

    def write(self, where: Slices, data: Array) -> None:
        values = as_tensor(np.require(data, None, "A"), self._saved)
        self._buffer.write(where, own_array(values.to(self._dtype)))
