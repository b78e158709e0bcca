"""What every writer of a conversion takes: the selected keys, and their data after any cast."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from xla_dcp.errors import name_some, warn
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import ITEMSIZES, Entry
from xla_dcp.options import Meter
from xla_dcp.restoring.reading import Reading
from xla_dcp.tools.bands import SLICE_ELEMENTS, Bands
from xla_dcp.tools.selection import Selection
from xla_dcp.transfer.buffers import allocate_pages


class Export:
    # Narrower floats are quantised weights, which mean nothing without their scales.
    CAST = ("float32", "float16", "bfloat16", "float64")

    def __init__(
        self,
        reading: Reading,
        selection: Selection,
        dtype: str | None,
        sources: Sequence[Checkpoint],
        uncast: Collection[str] = (),
    ) -> None:
        self.reading, self.tree, self.entries = reading, selection.tree, selection.entries
        self._dtype, self._sources, self._uncast = dtype, sources, uncast
        self._overflowed: dict[str, None] = {}
        self._meter = Meter(None, 0)
        # One buffer for every cast, since malloc holds on to many freed ones.
        self._room = torch.from_numpy(allocate_pages(SLICE_ELEMENTS * ITEMSIZES["float64"]))

    def dtype_of(self, entry: Entry) -> str:
        # bfloat16 cannot count past 256.
        is_cast = entry.dtype in self.CAST and not (entry.is_counter or entry.key in self._uncast)
        return self._dtype if self._dtype and is_cast else entry.dtype

    def nbytes_of(self, entry: Entry) -> int:
        return math.prod(entry.shape) * ITEMSIZES[self.dtype_of(entry)]

    def expect(self, entries: Iterable[Entry]) -> None:
        """Start the progress count, for the tensors that will go through `data_of`."""
        self._meter = Meter(self.reading.options.progress, sum(e.nbytes for e in entries))

    def data_of(self, entry: Entry, bands: Bands) -> Iterator[torch.Tensor]:
        """Flat runs of the tensor. Each is valid until another is asked for."""
        for band in bands.of(entry):
            if self.dtype_of(entry) == entry.dtype:
                yield band
            else:
                yield from (self._cast(entry, part) for part in band.split(SLICE_ELEMENTS))
            self._meter.advance(band.nbytes)

    def confirm_reads(self) -> None:
        """A writer calls this after its last read, and before it publishes."""
        for source in self._sources:
            source.confirm_reads()

    def warn_of_overflow(self) -> None:
        if keys := self._overflowed:
            warn(f"values too large for {self._dtype} became infinite in {name_some(keys)}")

    def _cast(self, entry: Entry, saved: torch.Tensor) -> torch.Tensor:
        cast = self._room.view(torch_dtype(self.dtype_of(entry)))[: len(saved)].copy_(saved)
        # The extremes show that every element is finite, and take no temporary.
        suspect = not all(extreme.isfinite() for extreme in cast.aminmax())
        if suspect and (cast.isinf() & saved.isfinite()).any():
            self._overflowed[entry.key] = None
        return cast
