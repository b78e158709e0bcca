"""Running many small transfers on threads, with the results on the caller's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def run_each(
    work: Callable[[T], R], items: Iterable[T], threads: int, done: Callable[[T, R], object]
) -> None:
    """Call `done` for each item, in order. No thread is left running, whatever is raised."""
    pool = ThreadPoolExecutor(threads, "xla_dcp-tool")
    running: deque[tuple[T, Future[R]]] = deque()

    def retire() -> None:
        item, future = running.popleft()
        done(item, future.result())

    try:
        for item in items:
            running.append((item, pool.submit(work, item)))
            while running and (len(running) > 4 * threads or running[0][1].done()):
                retire()
        while running:
            retire()
    finally:
        pool.shutdown(cancel_futures=True)
