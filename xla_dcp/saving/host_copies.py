"""Copies of tensors in host memory, made while training waits."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches

from xla_dcp.format.chunks import aligned
from xla_dcp.geometry.boxes import Box, Slices
from xla_dcp.geometry.cutting import cut_into_bands
from xla_dcp.parallel import map_on_threads
from xla_dcp.tensors.base import Held, Source, refusing
from xla_dcp.tensors.buffers import Array, HostBuffer, ShardBuffer, staged_array
from xla_dcp.transfer.buffers import Buffer, allocate_pages

_TASK_BYTES = 16 << 20
_MAX_THREADS = 8


class StagingMemory:
    """Kept from one save to the next, since first touching a page costs more than filling it."""

    def __init__(self) -> None:
        self._pages: Buffer | None = None
        self._lent: weakref.ref[Buffer] | None = None

    def take(self, size: int) -> Buffer:
        is_in_use = self._lent is not None and self._lent() is not None
        if self._pages is None or len(self._pages) < size or is_in_use:
            self._pages = allocate_pages(size, inherited=False)
        # Every view of this array keeps it alive, so a save that still reads is never overwritten.
        lent = np.frombuffer(self._pages.data, np.uint8, size)
        self._lent = weakref.ref(lent)
        return lent

    def release(self) -> None:
        self._pages = None


class _Copy(NamedTuple):
    buffer: ShardBuffer
    where: Slices
    out: Array


def copy_to_host(sources: Mapping[str, Source], memory: StagingMemory) -> dict[str, Source]:
    in_place = [source for source in sources.values() if not source.fetch_bytes]
    size = sum(aligned(box.volume * x.dtype.itemsize) for x in in_place for box in x.boxes)
    room = memory.take(size) if size else np.empty(0, np.uint8)
    held: dict[str, Source] = {}
    copies: list[_Copy] = []
    for key, source in sources.items():
        with refusing(key):
            # A download is a copy already, and a second would double the pause for XLA's shards.
            if source.fetch_bytes:
                held[key] = source.on_host()
                continue
            buffers = source.fetch()
        arrays = []
        for box, buffer in zip(source.boxes, buffers, strict=True):
            arrays.append(array := staged_array(room, box.size, source.dtype))
            room = room[aligned(array.nbytes) :]
            copies += _in_bands(buffer, array)
        held[key] = Held(source, [HostBuffer(array) for array in arrays])
    tasks = constrained_batches(copies, _TASK_BYTES, get_len=lambda x: x.out.nbytes, strict=False)
    if size > _TASK_BYTES:
        map_on_threads(_copy_all, tasks, min(os.cpu_count() or 1, _MAX_THREADS))
    else:
        _copy_all(copies)
    return held


def _in_bands(buffer: ShardBuffer, out: Array) -> Iterator[_Copy]:
    if out.nbytes <= _TASK_BYTES:
        yield _Copy(buffer, (...,), out)
        return
    whole = Box.whole(out.shape)
    for band in cut_into_bands(whole, _TASK_BYTES // out.itemsize):
        yield _Copy(buffer, where := band.within(whole), out[where])


def _copy_all(copies: Sequence[_Copy]) -> None:
    for buffer, where, out in copies:
        buffer.read(where, out)
