"""Reading byte ranges in parallel, and copying them into place or into nothing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from more_itertools import chunked, constrained_batches, flatten
from numpy.typing import NDArray

from xla_dcp.format.chunks import BITS, Chunks, aligned
from xla_dcp.format.header import ITEMSIZES, Entry
from xla_dcp.geometry.boxes import Box
from xla_dcp.geometry.ranges import Run, merge_ranges
from xla_dcp.parallel import Workers, can_start_threads
from xla_dcp.transfer.budget import ReadBudget
from xla_dcp.transfer.buffers import Allocate, Buffer, BufferPool, allocate_pages
from xla_dcp.transfer.feed import Feed, Sharing
from xla_dcp.transfer.parts import Extent, Part, Range, Writable, ranges_of
from xla_dcp.transfer.source import ByteSource, Damage

_MAX_PARTS_IN_BATCH = 20_000
_MAX_QUEUED_RUNS = 1024


class Destination(Protocol):
    """A target, without torch. Any thread may write between the caller's `open` and `close`."""

    boxes: tuple[Box, ...]
    staging_bytes: int

    @property
    def dtype(self) -> Any: ...
    def open(self, staging: Buffer, saved: Any) -> Sequence[Writable]: ...
    def close(self) -> None: ...


class Located(NamedTuple):
    """Where some boxes of a key are stored."""

    chunks: Chunks
    parts: list[Part]
    dtype: Any
    """That of the chunks, as `Destination.open` takes it."""
    nbytes: int
    kin: str | None = None
    """Neighbours with the same lie in the same bytes, so they are read together if they fit."""


Locations = Mapping[tuple[str, tuple[Box, ...]], Located]


_Work = tuple[str, Destination, Located | None, list[Writable]]
"""The list gets the target's buffers while it is open."""
_Group = tuple[int, Sequence[_Work]]


class _Batch(NamedTuple):
    work: list[_Work]
    weight: int
    staging: Buffer
    requests: list[Future[None]]


class Pipeline:
    def __init__(
        self, source: ByteSource, budget: ReadBudget, allocate: Allocate = allocate_pages
    ) -> None:
        self._source, self._budget = source, budget
        self._buffers = BufferPool(budget.pool_bytes, allocate)
        # Its threads must never wait for each other's buffers, so their number is the bound.
        self._feed_buffers = BufferPool(1 << 62, allocate)
        self._staging = BufferPool(budget.staging_bytes)
        self._workers = Workers(budget.threads, "read")

    def close(self) -> None:
        """Stop, and wait until no thread writes to a target any more."""
        self._workers.shutdown(cancel_futures=True)
        self._buffers = self._feed_buffers = self._staging = BufferPool(0)

    def run(
        self,
        reads: Sequence[tuple[Entry, Destination]],
        locations: Locations,
        advance: Callable[[int], None],
        sharing: Sharing | None = None,
    ) -> None:
        """Targets are opened in the order of `reads`, and closed in it, with or without boxes."""
        work: list[_Work] = [
            (e.key, t, locations[e.key, t.boxes] if t.boxes else None, []) for e, t in reads
        ]
        batches = self._batches(work, sharing)
        ranges = {
            group: [
                one
                for key, _, located, buffers in members
                if located
                for one in ranges_of(key, located.chunks, located.parts, buffers)
            ]
            for batch in batches
            for group, members in batch
        }
        if not (sharing or (self._budget.is_remote and can_start_threads())):
            limit = self._budget.request_bytes_for(sum(x[2].nbytes for x in work if x[2]))
            self._fill(batches, lambda group: self._request(ranges.pop(group), limit), advance)
            return
        feed = Feed(self._source, self._budget, self._feed_buffers, self._deliver, sharing)
        with closing(feed):
            feed.start(ranges)
            self._fill(batches, feed.request, advance)
            feed.finish()

    def list_damage(
        self, runs: Iterable[Run[Extent]], advance: Callable[[int], None]
    ) -> Iterator[Damage]:
        """Read into nothing, and go on past what is damaged."""
        for queued in chunked(runs, _MAX_QUEUED_RUNS):
            for run, damage in zip(queued, self._workers.map(self._check, queued), strict=True):
                advance(run.stop - run.start)
                if damage:
                    yield damage

    def _batches(self, work: Sequence[_Work], sharing: Sharing | None) -> list[Sequence[_Group]]:
        """The groups of targets that are opened together. Without sharing, a batch has one."""
        cut = partial(constrained_batches, max_size=self._budget.batch_bytes, strict=False)
        if sharing is None:
            batches = cut(self._families(work), get_len=lambda own: sum(map(self._weight, own)))
            return [[(n, list(flatten(batch)))] for n, batch in enumerate(batches)]
        groups = [(n, list(own)) for n, own in groupby(work, lambda one: sharing.groups[one[0]])]
        return list(cut(groups, get_len=lambda group: sum(map(self._weight, group[1]))))

    def _families(self, work: Sequence[_Work]) -> Iterator[Sequence[_Work]]:
        room = self._budget.staging_bytes
        for kin, own in groupby(work, lambda one: one[2] and one[2].kin):
            if kin is None:
                yield from zip(own)
            else:
                yield from constrained_batches(own, room, get_len=self._weight, strict=False)

    def _weight(self, work: _Work) -> int:
        _, target, located, _ = work
        size = aligned(target.staging_bytes)
        if located is None:
            return size
        # Targets that are written in place cost no memory, but progress should show.
        by_parts = len(located.parts) * self._budget.batch_bytes // _MAX_PARTS_IN_BATCH
        return max(size or located.nbytes // 16, by_parts)

    def _fill(
        self,
        batches: Iterable[Sequence[_Group]],
        request: Callable[[int], list[Future[None]]],
        advance: Callable[[int], None],
    ) -> None:
        running, usual = deque[_Batch](), self._budget.batch_bytes
        for groups in batches:
            work = [one for _, members in groups for one in members]
            staging: Buffer | None = np.empty(0, np.uint8)
            if size := sum(aligned(target.staging_bytes) for _, target, _, _ in work):
                while (staging := self._staging.try_take(max(size, usual))) is None:
                    advance(self._retire(running.popleft()))
            memory = staging = cast(Buffer, staging)
            for _, target, located, buffers in work:
                buffers += target.open(memory[: target.staging_bytes], (located or target).dtype)
                memory = memory[aligned(target.staging_bytes) :]
            requests = [future for group, _ in groups for future in request(group)]
            running.append(_Batch(work, max(len(staging), usual), staging, requests))
            while running and self._is_due(*running):
                advance(self._retire(running.popleft()))
        while running:
            advance(self._retire(running.popleft()))

    def _is_due(self, oldest: _Batch, *later: _Batch) -> bool:
        is_far = sum(batch.weight for batch in later) >= self._budget.ahead_bytes
        return is_far or all(future.done() for future in oldest.requests)

    def _retire(self, batch: _Batch) -> int:
        for future in batch.requests:
            future.result()
        for _, target, _, buffers in batch.work:
            buffers.clear()
            target.close()
        if len(batch.staging):
            self._staging.give_back(batch.staging)
        return sum(located.nbytes for _, _, located, _ in batch.work if located)

    def _request(self, ranges: Iterable[Range], limit: int) -> list[Future[None]]:
        runs = merge_ranges(ranges, limit, self._budget.gap_bytes)
        return [self._workers.submit(self._serve, run) for run in runs]

    def _serve(self, run: Run[Extent]) -> None:
        with self._buffers.lend(run.stop - run.start, self._budget.request_bytes) as buffer:
            self._deliver(run, buffer, False)

    def _deliver(self, run: Run[Extent], buffer: Buffer, is_filled: bool) -> None:
        self._source.read(run, buffer.data, is_filled=is_filled)
        for _, chunks, part, record, buffers in run.members:
            bits, origin = BITS[ITEMSIZES[chunks.dtype]], record - run.start
            for start, _, shape, strides, box, into in part.copies:
                data: NDArray[Any] = np.ndarray(shape, bits, buffer, origin + start, strides)
                buffers[box].write(into, data)

    def _check(self, run: Run[Extent]) -> Damage | None:
        with self._buffers.lend(run.stop - run.start, self._budget.request_bytes) as buffer:
            return self._source.fetch(run, buffer.data)
