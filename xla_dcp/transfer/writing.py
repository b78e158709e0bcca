"""Packing records into buffers, each of which a worker checksums and stores as one file."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from types import TracebackType

from xla_dcp.errors import CheckpointError
from xla_dcp.format.assembly import WrittenChunk
from xla_dcp.format.chunks import block_edges, checksum
from xla_dcp.format.commit import delete_files
from xla_dcp.geometry.boxes import Box
from xla_dcp.stores.base import Store
from xla_dcp.transfer.budget import WriteBudget
from xla_dcp.transfer.buffers import Allocate, Buffer, BufferPool


class FileWriter:
    """Used from one thread, as a context manager. A failure removes the files written so far."""

    def __init__(
        self,
        store: Store,
        name_file: Callable[[int], str],
        budget: WriteBudget,
        allocate: Allocate,
        advance: Callable[[int], None],
    ) -> None:
        self.files: list[tuple[str, int]] = []
        self.chunks: list[WrittenChunk] = []
        self.checksums: list[int] = []
        self._store, self._name_file = store, name_file
        self._budget, self._advance = budget, advance
        self._pool = BufferPool(budget.pool_bytes, allocate)
        self._workers = ThreadPoolExecutor(budget.threads, "xla_dcp-write")
        self._running: dict[int, tuple[Future[list[int]], int]] = {}
        self._sums: dict[int, list[int]] = {}
        self._buffer: Buffer | None = None
        self._edges, self._data_bytes = [0], 0

    def add(self, entry: int, box: Box, head: bytes, size: int, tail: bytes, block: int) -> Buffer:
        """Frame a record, and return the room for its data, to be filled before the next call."""
        edges = block_edges(len(head), size, len(tail), block)
        buffer = self._room_for(edges[-1])
        start = self._edges[-1]
        data, end = start + len(head), start + edges[-1]
        view = buffer.data
        view[start:data] = head
        view[data + size : end] = tail.ljust(end - data - size, b"\0")
        self._edges += [start + edge for edge in edges[1:]]
        self._data_bytes += size
        self.chunks.append(
            WrittenChunk(
                entry, len(self.files), start, len(edges) - 1, block, len(head), len(tail), box
            )
        )
        return buffer[data : data + size]

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        finished = False
        try:
            if kind is None:
                self._finish()
                finished = True
        finally:
            self._workers.shutdown(cancel_futures=True)
            self._buffer, self._pool = None, BufferPool(0)
            if not finished:
                self._remove_files()

    def _finish(self) -> None:
        # A rank with nothing to store writes an empty file, to prove that the storage is shared.
        if self._buffer is not None or not self.files:
            self._close_file(self._room_for(0) if self._buffer is None else self._buffer)
        self._collect(wait=True)
        self._store.sync()
        self.checksums = [value for _, sums in sorted(self._sums.items()) for value in sums]

    def _remove_files(self) -> None:
        # In an outage each deletion would use up its retries, so one failure ends the effort.
        names = [name for name, _ in self.files]
        with suppress(CheckpointError):
            delete_files(self._store, names[:1])
            delete_files(self._store, names[1:])

    def _room_for(self, length: int) -> Buffer:
        if self._buffer is not None:
            used = self._edges[-1]
            if used < self._budget.file_bytes and used + length <= self._budget.buffer_bytes:
                return self._buffer
            self._close_file(self._buffer)
        self._buffer = self._pool.take(max(length, self._budget.buffer_bytes))
        self._collect(wait=False)
        return self._buffer

    def _close_file(self, buffer: Buffer) -> None:
        number = len(self.files)
        self.files.append((name := self._name_file(number), self._edges[-1]))
        future = self._workers.submit(self._store_file, name, buffer, self._edges)
        future.add_done_callback(lambda _, held=[buffer]: self._pool.give_back(held.pop()))  # type: ignore[misc]
        self._running[number] = (future, self._data_bytes)
        self._buffer, self._edges, self._data_bytes = None, [0], 0

    def _store_file(self, name: str, buffer: Buffer, edges: list[int]) -> list[int]:
        view = buffer.data
        sums = [checksum(view[start:stop]) for start, stop in pairwise(edges)]
        self._store.write(name, view[: edges[-1]])
        return sums

    def _collect(self, *, wait: bool) -> None:
        for number, (future, data_bytes) in list(self._running.items()):
            if wait or future.done():
                self._sums[number] = future.result()
                del self._running[number]
                self._advance(data_bytes)
