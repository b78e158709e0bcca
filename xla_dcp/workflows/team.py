"""The ranks of a save or a restore, on a gloo group that training never uses."""

from __future__ import annotations

import pickle
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from xla_dcp import torch_private
from xla_dcp.errors import CheckpointError, printable

L = TypeVar("L")
R = TypeVar("R")
Timeout = float | timedelta | None

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_MAX_POLL_SECONDS = 0.05
_teams: dict[tuple[str, timedelta], dict[dist.ProcessGroup, Team]] = {}


class TeamError(CheckpointError):
    """A rank did not answer."""


class _Failure(NamedTuple):
    rank: int
    error: CheckpointError


class Team:
    """One thread at a time may use a team."""

    def __init__(self, backend: Any = None, timeout: timedelta = _DEFAULT_TIMEOUT) -> None:
        self._backend, self._timeout = backend, timeout
        self.rank: int = backend.rank() if backend else 0
        self.size: int = backend.size() if backend else 1
        self.is_broken = False

    def run(self, local: Callable[[], L], central: Callable[[list[L]], Sequence[R]]) -> R:
        """Run `local` on each rank and `central` on the first, and give each rank its answer.

        A failure anywhere is a `CheckpointError` everywhere.
        """
        own = self._attempt(local)
        results = self._gather(own)
        answers: Any = None
        if self.rank == 0:
            failure = next((result for result in results if isinstance(result, _Failure)), None)
            answers = failure or self._attempt(lambda: central(results))
            if isinstance(answers, _Failure):
                own = own if failure else answers
                answers = [answers] * self.size
        answer = self._scatter(answers)
        if isinstance(own, _Failure):
            raise own.error
        if isinstance(answer, _Failure):
            answer.error.args = (f"on rank {answer.rank}: {answer.error}",)
            raise answer.error
        return answer  # type: ignore[no-any-return]

    def from_first(self, work: Callable[[], R]) -> R:
        """Run `work` on the first rank, and give every rank its result."""
        return self.run(lambda: None, lambda _: [work()] * self.size)

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        """Each number's maximum over the ranks."""
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._wait(lambda: self._backend.allreduce([values], options))
        return values.tolist()

    def _attempt(self, work: Callable[[], R]) -> R | _Failure:
        try:
            return work()
        except CheckpointError as error:
            return _Failure(self.rank, error)
        except Exception as error:
            wrapped = CheckpointError(f"{type(error).__name__}: {error}")
            wrapped.__cause__ = error
            return _Failure(self.rank, wrapped)

    def _gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        (length,) = self.maximum([len(data)])
        room = [_padded(b"", length) for _ in range(self.size if self.rank == 0 else 0)]
        own, options = [_padded(data, length)], dist.GatherOptions()
        options.rootRank = 0
        self._wait(lambda: self._backend.gather([room] if room else [], own, options))
        return [value, *(pickle.loads(row.numpy().data) for row in room[1:])]

    def _scatter(self, values: Sequence[Any] | None) -> Any:
        if self.size == 1:
            return values and values[0]
        packed = [pickle.dumps(value) for value in values or ()]
        (length,) = self.maximum([max(map(len, packed), default=0)])
        rows, own = [_padded(data, length) for data in packed], _padded(b"", length)
        options = dist.ScatterOptions()
        options.rootRank = 0
        self._wait(lambda: self._backend.scatter([own], [rows] if rows else [], options))
        return pickle.loads(own.numpy().data)

    def _wait(self, start: Callable[[], Any]) -> None:
        if self.is_broken:
            raise TeamError(f"rank {self.rank} lost contact with another rank earlier")
        try:
            start().wait()
        except RuntimeError as error:
            # Closing the connections tells the ranks that wait for this one, not for the lost one.
            self.is_broken, self._backend = True, None
            raise _no_answer(self.rank, self.size, self._timeout, error) from None
        except BaseException:
            self.is_broken = True
            raise


def team_for(
    group: dist.ProcessGroup | None = None,
    timeout: Timeout = None,
    *,
    alone: bool = False,
    purpose: str = "checkpoints",
    shared: bool = True,
) -> Team:
    """The ranks of `group`, or of the default group. Each purpose gets a gloo group of its own.

    A team that is not `shared` is made for this caller, and ends with its last reference.
    """
    if alone or not (dist.is_available() and dist.is_initialized()):
        return Team()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise CheckpointError("process_group= takes a process group that this rank is in")
    if group.size() == 1:
        return Team()
    limit = _as_duration(timeout) or torch_private.group_timeout(group) or _DEFAULT_TIMEOUT
    if not shared:
        return Team(_connect(group, purpose, limit), limit)
    _forget_destroyed_groups()
    known = _teams.setdefault((purpose, limit), {})
    if group not in known or known[group].is_broken:
        known[group] = Team(_connect(group, purpose, limit), limit)
    return known[group]


def _forget_destroyed_groups() -> None:
    for known in _teams.values():
        for group in list(known):
            try:
                torch_private.group_store(group)
            except (KeyError, ValueError):
                del known[group]


def _connect(group: dist.ProcessGroup, purpose: str, timeout: timedelta) -> Any:
    # `new_group` would need every process of the job, and would renumber the user's later groups.
    store = _under(f"xla_dcp/{purpose}", torch_private.group_store(group))
    rank, size = group.rank(), group.size()
    try:
        place = _invite(store, size, timeout) if rank == 0 else _accept(store, rank, timeout)
        return dist.ProcessGroupGloo(_under(place, store), rank, size, timeout)
    except RuntimeError as error:
        raise _no_answer(rank, size, timeout, error) from None


def _under(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _invite(store: Any, size: int, timeout: timedelta) -> str:
    """Give the ranks a new place to meet in, and wait until all are there.

    torchrun keeps its store over a restart, so any key may be a dead process's. A living rank shows
    itself by answering the reply to its own random name.
    """
    place, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    callers, pause = [f"caller/{rank}" for rank in range(1, size)], 0.001
    answered: set[bytes] = set()
    store.wait(callers, timeout)
    while not store.check([f"{place}/here/{rank}" for rank in range(1, size)]):
        if time.monotonic() > deadline:
            raise RuntimeError("not every rank joined")
        for name in set(map(bytes, store.multi_get(callers))) - answered:
            store.set(f"reply/{name.decode()}", place)
            answered.add(name)
        time.sleep(pause := min(2 * pause, _MAX_POLL_SECONDS))
    store.set(f"{place}/ready", "")
    return place


def _accept(store: Any, rank: int, timeout: timedelta) -> str:
    name = secrets.token_hex(8)
    store.set(f"caller/{rank}", name)
    store.wait([f"reply/{name}"], timeout)
    place: str = store.get(f"reply/{name}").decode()
    store.set(f"{place}/here/{rank}", "")
    # Gloo would wait as long as the store does.
    store.wait([f"{place}/ready"], timeout)
    return place


def _no_answer(rank: int, size: int, timeout: timedelta, error: Exception) -> TeamError:
    return TeamError(
        f"rank {rank} lost contact with another rank, or timed out after "
        f"{timeout.total_seconds():g} s. Saving is collective, and so is restoring: all {size} "
        "ranks must make the same call, even if only one has something to add. Pass alone=True "
        f"for a call by one rank. ({printable(str(error).splitlines()[0][:200])})"
    )


def _as_duration(timeout: Timeout) -> timedelta | None:
    if timeout is None or isinstance(timeout, timedelta):
        return timeout
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
        raise CheckpointError(f"timeout= takes a positive number of seconds, not {timeout!r}")
    return timedelta(seconds=timeout)


def _padded(data: bytes, length: int) -> torch.Tensor:
    row = np.zeros(length, np.uint8)
    row.data[: len(data)] = data
    return torch.from_numpy(row)
