"""The one save that may be running in the background, so that saves commit in order."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_LOG = logging.getLogger("xla_dcp")
# DCP starts its thread straight after staging, unless it fails in between.
_START_SECONDS = 30


class SaveFuture(Future[T]):
    """Knows whether anybody has seen its failure."""

    was_seen = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def unseen_failure(self) -> BaseException | None:
        return None if self.was_seen else self.exception()


class Turn:
    def __init__(self, future: SaveFuture[T] | None = None) -> None:
        global _latest
        _finish_at_exit()
        self.future = future
        self._thread: threading.Thread | None = None
        self._started = threading.Event()
        _latest = self

    def begin_on(self, thread: threading.Thread) -> None:
        self._thread = thread
        self._started.set()

    def wait(self) -> bool:
        """False if the caller is that save itself."""
        self._started.wait(_START_SECONDS)
        if self._thread is threading.current_thread():
            return False
        if self._thread is not None:
            self._thread.join()
        return True


_latest: Turn | None = None


def wait_for_earlier_save() -> None:
    """Raise its failure, unless the caller has had that from its future."""
    global _latest
    if (turn := _latest) is not None and turn.wait():
        if _latest is turn:
            _latest = None
        if turn.future is not None and (error := turn.future.unseen_failure()):
            raise error


def start(work: Callable[[], T]) -> SaveFuture[T]:
    future: SaveFuture[T] = SaveFuture()
    future.set_running_or_notify_cancel()
    pending = [work]

    def run() -> None:
        try:
            result = pending.pop()()
        except BaseException as error:
            _LOG.error("a background save failed: %s", error)
            # The frames hold the staged copy of the state, which the next save needs room for.
            traceback.clear_frames(error.__traceback__)
            future.set_exception(error)
        else:
            future.set_result(result)

    thread = threading.Thread(target=run, name="xla_dcp-save")
    Turn(future).begin_on(thread)
    thread.start()
    return future


@cache
def _finish_at_exit() -> None:
    # By the time `atexit` runs, thread pools refuse work, and with them uploads and DNS look-ups.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]


def _finish() -> None:
    try:
        wait_for_earlier_save()
    except Exception as error:
        print(f"xla_dcp: THE LAST CHECKPOINT WAS NOT SAVED: {error}", file=sys.stderr)
