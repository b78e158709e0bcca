"""`save` and `async_save`: the plug-ins, driven over a process group of our own."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from xla_dcp.errors import CheckpointError, warn
from xla_dcp.plugins import background
from xla_dcp.plugins.save_planner import XLASavePlanner
from xla_dcp.plugins.writer import XLAWriter
from xla_dcp.stats import Stats, logged
from xla_dcp.stores.uris import Uri
from xla_dcp.workflows.team import Team, Timeout, team_for


def save(
    state: Any,
    uri: Uri,
    *,
    process_group: dist.ProcessGroup | None = None,
    timeout: Timeout = None,
    alone: bool = False,
    **options: Any,
) -> Stats:
    """Save `state` at `uri`. Every rank must call this. `options` are those of `XLAWriter`."""
    job = SaveJob(uri, options, alone=alone)
    background.wait_for_earlier_save()
    return job.run(state, team_for(process_group, timeout, alone=alone))


def async_save(
    state: Any,
    uri: Uri,
    *,
    process_group: dist.ProcessGroup | None = None,
    timeout: Timeout = None,
    alone: bool = False,
    **options: Any,
) -> Future[Stats]:
    """Copy `state`, and save the copy in the background, after any earlier save.

    A failure comes from the future or, if nobody looks there, from the next save or restore.
    """
    job = SaveJob(uri, options, alone=alone)
    background.wait_for_earlier_save()
    return job.start(state, team_for(process_group, timeout, alone=alone))


class SaveJob(XLAWriter):
    """One save. Its clock starts when it is made."""

    def __init__(
        self,
        uri: Uri,
        options: Mapping[str, Any],
        *,
        alone: bool = False,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self._began = time.perf_counter()
        self._pause: float | None = None
        super().__init__(uri, **options)
        self._notes = notes or {}
        # Asked now, since a script may destroy its process group while its last save is running.
        self._lacks_a_group = not alone and super()._may_have_peers()
        self._planner = XLASavePlanner()

    def run(self, state: Any, team: Team) -> Stats:
        return self._run(lambda: state, team)

    def start(
        self, state: Any, team: Team, after: Callable[[Stats], None] | None = None
    ) -> background.SaveFuture[Stats]:
        """`after` runs in the background too, once the save is committed."""
        try:
            staged = [self.stage(state)]
        except Exception as error:
            # The other ranks are on their way to the first exchange, and must hear of this there.
            failure = error
            background.start(lambda: self._run(lambda: _raise(failure), team)).was_seen = True
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"{type(error).__name__}: {error}") from error
        self._pause = time.perf_counter() - self._began

        def work() -> Stats:
            stats = self._run(staged.pop, team)
            if after is not None:
                after(stats)
            return stats

        return background.start(work)

    def _run(self, get_state: Callable[[], Any], team: Team) -> Stats:
        try:
            plan = team.run(lambda: self._plan(get_state(), team), self._plan_for_all)
            nbytes, warnings = team.run(
                lambda: self.write_data(plan, self._planner).value(), self._commit_for_all
            )
        except Exception:
            self._abandon()
            raise
        total = time.perf_counter() - self._began
        stats = logged(Stats("saved", self._store.uri, nbytes, self._pause or total, total))
        for text in warnings:
            warn(text)
        return stats

    def _plan(self, state: Any, team: Team) -> SavePlan:
        self._planner.set_up_planner(state)
        self.set_up_storage_writer(team.rank == 0)
        return self.prepare_local_plan(self._planner.create_local_plan())

    def _plan_for_all(self, plans: list[SavePlan]) -> list[SavePlan]:
        return self.prepare_global_plan(self._planner.create_global_plan(plans)[0])

    def _commit_for_all(self, results: list[list[WriteResult]]) -> list[tuple[int, list[str]]]:
        header, warnings = self._commit(Metadata({}), results, self._notes)
        return [(sum(entry.stored_bytes for entry in header.entries), warnings)] * len(results)

    def _may_have_peers(self) -> bool:
        return self._lacks_a_group


def _raise(error: Exception) -> None:
    raise error
