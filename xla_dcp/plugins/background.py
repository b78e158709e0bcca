"""The one save that may be running in the background, so that saves commit in order."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar, cast

from xla_dcp.errors import CheckpointError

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
        return None if self.was_seen or self.cancelled() else self.exception()


class Turn:
    def __init__(
        self, future: SaveFuture[Any] | None = None, release: Callable[[], None] = lambda: None
    ) -> None:
        global _latest
        _finish_at_exit()
        self.future, self.release = future, release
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
_closers: set[Callable[[], None]] = set()


def wait_for_earlier_save() -> None:
    """Raise its failure, unless the caller has had that from its future."""
    global _latest
    if (turn := _latest) is not None and turn.wait():
        if _latest is turn:
            _latest = None
        if turn.future is not None and (error := turn.future.unseen_failure()):
            if isinstance(error, Exception):
                raise error
            raise CheckpointError(f"the last background save failed: {_text(error)}") from error


def start(work: Callable[[], T]) -> SaveFuture[T]:
    future: SaveFuture[T] = SaveFuture()
    future.set_running_or_notify_cancel()
    pending = [work]

    def run() -> None:
        try:
            result = pending.pop()()
        except BaseException as error:
            _report(error)
            future.set_exception(error)
        else:
            future.set_result(result)

    thread = threading.Thread(target=run, name="xla_dcp-save")
    Turn(future).begin_on(thread)
    thread.start()
    return future


def adopt(candidates: Iterable[object]) -> None:
    """Watch the future among the variables of `dcp.async_save`, before its caller gets it."""
    turn = _latest
    future = next((own for own in candidates if type(own) is Future), None)
    if future is None or turn is None or turn.future is not None:
        return
    # Only this tells a failure that the caller has handled from one that nobody has looked at.
    future.__class__ = SaveFuture
    turn.future = cast("SaveFuture[Any]", future)

    def finished(done: Future[Any]) -> None:
        turn.release()
        turn._started.set()  # It may have been cancelled, or have failed before our first hook.
        if not done.cancelled() and (error := Future.exception(done)):
            _report(error)

    future.add_done_callback(finished)


def close_at_exit(close: Callable[[], None]) -> Callable[[], None]:
    """Call `close` after the last save, while threads still run. The result takes that back."""
    _finish_at_exit()
    _closers.add(close)
    return lambda: _closers.discard(close)


def _report(error: BaseException) -> None:
    _LOG.error("a background save failed: %s", _text(error))
    # The frames hold the staged copy of the state, which the next save needs room for.
    errors: list[BaseException | None] = [error, *_failures(error)]
    seen = set()
    while errors:
        if (one := errors.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            traceback.clear_frames(one.__traceback__)
            errors += [one.__cause__, one.__context__]


def _failures(error: BaseException) -> list[BaseException]:
    """What each rank raised, if this is DCP's `CheckpointException`."""
    return [failure for failure, _ in getattr(error, "failures", {}).values()]


def _text(error: BaseException) -> str:
    return str(next(iter(_failures(error)), error))


@cache
def _finish_at_exit() -> None:
    # By the time `atexit` runs, thread pools refuse work, and with them uploads and DNS look-ups.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget)


def _finish() -> None:
    try:
        wait_for_earlier_save()
    except Exception as error:
        print(f"xla_dcp: THE LAST CHECKPOINT WAS NOT SAVED: {error}", file=sys.stderr)
    for close in list(_closers):
        close()


def _forget() -> None:
    """A data loader's worker, forked during a save, would wait at its exit for ever."""
    global _latest
    _latest = None
    _closers.clear()
