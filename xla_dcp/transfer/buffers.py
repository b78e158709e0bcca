"""A pool of reused buffers. Page faults on fresh memory cost more than the copies do."""

import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

Buffer = NDArray[np.uint8]
Allocate = Callable[[int], Buffer]
_MADV_WIPEONFORK = 18  # Linux's, which the mmap module lacks.


def allocate_pages(size: int, *, inherited: bool = True) -> Buffer:
    """Memory that goes back to the system when dropped, which malloc's per-thread arenas do not.

    While a forked child, such as a loader's worker, has `inherited` pages, a write doubles them.
    """
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    if not inherited and sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(_MADV_WIPEONFORK)
    return np.frombuffer(pages, np.uint8)


class BufferPool:
    """Holds at most `budget` bytes, except that one larger buffer may be out alone."""

    def __init__(self, budget: int, allocate: Allocate = allocate_pages) -> None:
        self._budget, self._allocate = budget, allocate
        self._free: list[Buffer] = []
        self._lent = 0
        self._returned = threading.Condition()

    @contextmanager
    def lend(self, size: int, usual_size: int = 1) -> Iterator[Buffer]:
        """`size` bytes. They are cut from a buffer of the usual size, which others can reuse."""
        buffer = self.take(max(size, usual_size))
        try:
            yield buffer[:size]
        finally:
            self.give_back(buffer)

    def take(self, size: int) -> Buffer:
        with self._returned:
            while (buffer := self.try_take(size)) is None:
                self._returned.wait()
            return buffer

    def try_take(self, size: int) -> Buffer | None:
        with self._returned:
            # The buffer returned last is the likeliest to be in the CPU's cache.
            for position in reversed(range(len(self._free))):
                if len(self._free[position]) >= size:
                    buffer = self._free.pop(position)
                    break
            else:
                if self._lent and self._lent + size > self._budget:
                    return None
                while self._free and self._lent + size + sum(map(len, self._free)) > self._budget:
                    self._free.pop(0)
                buffer = self._allocate(size)
            self._lent += len(buffer)
            return buffer

    def give_back(self, buffer: Buffer) -> None:
        with self._returned:
            self._lent -= len(buffer)
            self._free.append(buffer)
            self._returned.notify_all()
