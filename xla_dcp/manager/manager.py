"""`CheckpointManager`: when to save, what to keep, and where to resume."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from xla_dcp.errors import CheckpointError, warn
from xla_dcp.layout.rules import Layout
from xla_dcp.manager.history import History
from xla_dcp.manager.local_steps import LocalSteps
from xla_dcp.manager.local_tier import LocalTier, Reach
from xla_dcp.manager.notes import plain_metrics
from xla_dcp.manager.outages import Outages
from xla_dcp.manager.preemption import PreemptionSync
from xla_dcp.manager.resuming import Resumption
from xla_dcp.manager.retention import Retention
from xla_dcp.manager.steps import checked_step, resumable
from xla_dcp.manager.storing import save_step
from xla_dcp.manager.uploads import Uploader
from xla_dcp.options import (
    DEFAULT_MEMORY_LIMIT,
    Progress,
    ReadOptions,
    Staging,
    WriteOptions,
    bytes_of,
    count_of,
    seconds_of,
)
from xla_dcp.ranks.calls import Ranks, Timeout, ranks_of
from xla_dcp.ranks.interrupts import uninterrupted
from xla_dcp.ranks.save_queue import SAVES
from xla_dcp.restoring.choosing import Init, Matching
from xla_dcp.saving.host_copies import StagingMemory
from xla_dcp.saving.save import Saved, capture_together, last_name
from xla_dcp.saving.snapshot import snapshot
from xla_dcp.state.names import Keys, Rename
from xla_dcp.stats import RestoreReport, Stats
from xla_dcp.stores.base import Store
from xla_dcp.stores.uris import StorageOptions, Uri, normalize, open_store
from xla_dcp.tensors.adapters import Adapters, Destination, Partition
from xla_dcp.tier.folders import open_local

_LOG = logging.getLogger("xla_dcp")


class CheckpointManager:
    """Saves a run's steps at `<uri>/<step>`, prunes them, and resumes from the newest.

        with xla_dcp.CheckpointManager("gs://bucket/run", every=100) as manager:
            for step in range((manager.restore(state) or 0) + 1, 1001):
                ...
                manager.save(step, state)

    Every rank makes a manager and makes the same calls to it. Until it saves or finishes a
    killed upload, it changes nothing in the run, and it prunes only steps that it saved or whose
    run it resumed. The arguments from `process_group` on are those of `xla_dcp.save`.

    Args:
        uri: The run's folder: a local path, or any fsspec URI.
        every: Save the steps that are multiples of this. None: none.
        every_seconds: Also save when this long has passed since the last save.
        keep: Keep so many of the last steps. None keeps all.
        keep_every: Also keep the saved steps that are multiples of this.
        keep_best: Also keep the step with the best value of this metric.
        keep_best_count: Keep so many of the best steps.
        keep_includes_best: The best steps count towards `keep`. The last is kept all the same.
        best_mode: Whether the lowest or the highest value is best.
        blocking: Commit before `save` returns, which makes no copy of the state.
        handle_sigterm: Commit a last step on SIGTERM, and then set `preempted`.
        max_failures: So many background saves in a row may fail with only a logged error. The
            next is tried at the next step, then after 2 steps, after 4, and so on.
        local: A folder on each host, such as a RAM disk, for frequent saves that other hosts keep
            copies of. Durable steps go up from it, in the background even with `blocking`.
        local_every: Save the multiples of this to `local`. None: only the durable steps.
        local_copies: So many hosts keep each local file, if the job has that many.
    """

    def __init__(
        self,
        uri: Uri,
        *,
        every: int | None = 100,
        every_seconds: float | None = None,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: str | None = None,
        keep_best_count: int = 1,
        keep_includes_best: bool = False,
        best_mode: Literal["min", "max"] = "min",
        blocking: bool = False,
        handle_sigterm: bool = True,
        max_failures: int = 0,
        local: Uri | None = None,
        local_every: int | None = 10,
        local_copies: int = 2,
        process_group: dist.ProcessGroup | None = None,
        timeout: Timeout = None,
        alone: bool = False,
        storage_options: StorageOptions = None,
        overwrite: bool = True,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        threads: int | None = None,
        staging: Staging = "host",
        progress: Progress | None = None,
        stock_metadata: bool = True,
    ) -> None:
        self.last_save: Stats | None = None
        """The figures of the latest save that has been committed."""
        self.last_restore: RestoreReport | None = None
        self._blocking, self._alone = blocking, alone
        self._staging_memory = StagingMemory()
        self._tier: LocalTier | None = None
        self._local_every: int | None = None
        self._restored_step: int | None = None
        self._preempted = self._is_closed = False
        self._ranks = partial(ranks_of, process_group, timeout, alone=alone)
        # Once the ranks are connected, they notice at once if one of them dies.
        tier = "" if local is None else f" with {local_copies} local copies every {local_every}"
        with (ranks := self._ranks()).call(f"making of a manager for {last_name(uri)}{tier}", uri):
            self._every = None if every is None else count_of("every", every)
            seconds = None if every_seconds is None else seconds_of("every_seconds", every_seconds)
            max_failures = count_of("max_failures", max_failures, least=0)
            copies = count_of("local_copies", local_copies)
            if local is not None and local_every is not None:
                self._local_every = count_of("local_every", local_every)
            if blocking and max_failures and local is None:
                raise CheckpointError("max_failures is for background saves; leave out blocking")
            policy = Retention.of(
                keep, keep_every, keep_best, best_mode, keep_best_count, keep_includes_best
            )
            self._options = WriteOptions(
                storage_options,
                bytes_of(memory_limit),
                threads,
                progress,
                overwrite,
                staging,
                stock_metadata,
            )
            self._uri = normalize(uri)
            self._history = History(open_store(uri, storage_options), policy)
            folder = None if local is None else open_local(local, self._uri)
            is_quiet = blocking and not handle_sigterm and seconds is None and folder is None
            watches = ranks.anyone(not is_quiet)
            heartbeat = ranks.new_connection("heartbeat") if watches and ranks.size > 1 else None
            self._preemption = PreemptionSync(heartbeat, seconds, handle_sigterm)
            weakref.finalize(self, self._preemption.stop).atexit = False
            self._outages = Outages(max_failures, self._preemption)
            if folder is not None:
                uploader = Uploader(self._preemption.tell_of_failure)
                parts = self._history, self._options, self._outages, uploader, self._report
                self._tier = LocalTier(folder, copies, *parts, ranks)

    @property
    def preempted(self) -> bool:
        """Whether a rank got SIGTERM and the present step is committed: time to exit."""
        return self._preempted

    def save(
        self,
        step: int,
        state: Any,
        *,
        force: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> bool:
        """Call this at every step. It returns whether it saved.

        The save goes on in the background, and its failure is raised on all ranks within a few
        steps. `metrics` are numbers or tensors, read only if the step is saved.
        """
        self._require_open()
        step = checked_step(step)
        is_preempted, is_time, has_failed = self._preemption.at_step()
        if is_preempted and not self._preempted:
            self._save_for_preemption(step, state, metrics)
        elif force or is_time or (self._every is not None and step % self._every == 0):
            self._save(step, state, metrics, "forced" if force else "durable")
        elif self._local_every is not None and step % self._local_every == 0:
            self._save(step, state, metrics, "local")
        else:
            if has_failed:
                self._raise_earlier_failure(step)
            return False
        return True

    def save_if_preempted(self, step: int, state: Any) -> bool:
        """For a long stretch between steps, such as an evaluation. It returns `preempted`.

        A step that has just been restored is not saved again.
        """
        self._require_open()
        step = checked_step(step)
        if self._preemption.at_check() and not self._preempted:
            if step == self._restored_step:
                # It may have been read only in part, and a save would abandon the steps above it.
                if self._tier is not None:
                    with self._call(f"upload of step {step} of") as ranks:
                        self._tier.make_restored_durable(ranks)
                self._preempted = True
            else:
                self._save_for_preemption(step, state, None)
        return self._preempted

    def restore(
        self,
        state: Any,
        *,
        step: int | None = None,
        strict: bool = True,
        device: torch.device | str | int | None = None,
        mesh: Any = None,
        partition: Partition | None = None,
        rename: Rename = None,
        keys: Keys = None,
        exclude: Keys = None,
        optional: Keys = None,
        init: Init | None = None,
        layout: Layout = None,
        read_once: bool | None = None,
        storage_options: StorageOptions = None,
        verify: bool = True,
        trusted: bool = False,
        memory_limit: int | str | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> int | None:
        """Fill `state` from `step`, or from the newest step that is sound, and return the step.

        None means that the run has no checkpoints. The options are those of `xla_dcp.restore`.
        `storage_options`, `memory_limit` and `threads` are the manager's unless they are given.
        `layout` is not applied again to a step that was saved after a restore with those rules.
        """
        self._require_open()
        self._preemption.poll()
        self._staging_memory.release()
        with self._call("restore from") as ranks:
            options = ReadOptions(
                self._options.storage_options if storage_options is None else storage_options,
                self._options.memory_limit if memory_limit is None else bytes_of(memory_limit),
                self._options.threads if threads is None else threads,
                progress,
                verify,
                trusted,
                read_once,
            )
            destination = Destination(device, mesh, partition)
            matching = Matching(strict, rename, destination, keys, exclude, optional, init, layout)
            step = None if step is None else checked_step(step)
            resumption = Resumption(self._uri, self._history, ranks, step, self._tier)
            found = resumption.run(state, options, matching)
            # A step that is named in the middle of a job may be read only to be evaluated.
            if self._history.layout is None or (step is None and matching.rules):
                self._history.layout = tuple(
                    dict.fromkeys((*(self._history.layout or ()), *resumption.layout))
                )
        self._restored_step, self.last_restore = found or (None, None)
        self._preemption.restart_clock()
        self._preemption.poll()
        return self._restored_step

    def steps(self) -> list[int]:
        """The steps that the run can resume from, lowest first, once any running save is over."""
        with self._call("listing of") as ranks:
            local = self._tier and LocalSteps(self._tier, self._history, ranks, None).next_whole()
            self._history.pruner.wait()
            look = self._history.look
            steps = ranks.decide(None, lambda _: [info.step for info in resumable(look().steps)])
            return [*(step for step in steps if step < local[0]), local[0]] if local else steps

    def wait(self) -> None:
        """Wait for the running save and its pruning, and raise its failure if it is this run's."""
        SAVES.wait()
        if self._tier is not None:
            self._tier.wait()
        self._history.pruner.wait()
        self._preemption.has_failed = False
        SAVES.raise_failure(self._history)
        if self._tier is not None:
            self._tier.raise_failure()

    def close(self) -> None:
        """Wait, and give SIGTERM back. A failed last save is raised, despite `max_failures`."""
        if self._is_closed:
            return
        self._is_closed = True
        self._staging_memory.release()
        try:
            self.wait()
            self._outages.raise_borne()
        finally:
            self._preemption.close()
        if self._preemption.was_signalled and not self._preempted:
            _LOG.warning("SIGTERM came too late for another step of %s", self._history.store.uri)

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _call(self, description: str) -> Iterator[Ranks]:
        """All ranks meet, and raise the failure of an earlier save."""
        ranks, watch = self._ranks(), self._preemption.require_contact
        with ranks.call(f"{description} {last_name(self._uri)}", self._uri, watch=watch):
            self._preemption.has_failed = False
            ranks.raise_earlier_failure(self._history)
            if self._tier is not None:
                self._tier.uploader.raise_failure_together(ranks)
            yield ranks

    def _save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None,
        reach: Reach,
    ) -> None:
        began, history, self._restored_step = time.perf_counter(), self._history, None
        history.layout = history.layout or ()
        blocking, warnings = self._blocking or reach == "last", []

        def finish(pause: float | None = None) -> list[str]:
            if self._tier is not None:
                return self._tier.save(flats.pop(), step, numbers, reach, ranks, began, pause)
            with nullcontext() if blocking else self._outages.bearing(step):
                saved = save_step(flats.pop(), history, step, numbers, self._options, ranks)
                self._report(saved, history.store.child(str(step)), began, pause, True)
                return saved.warnings
            return []

        with ExitStack() as stack:
            with self._call(f"save of step {step} of") as ranks:
                if reach != "local":
                    self._preemption.retry_in(None)
                flats = [capture_together(state, ranks, alone=self._alone, metrics=metrics)[0]]
                numbers = _plain_metrics(metrics)
                ranks.check()
                if blocking:
                    warnings = finish()
                else:
                    flats.append(snapshot(flats.pop(), self._options.staging, self._staging_memory))
                    # Once the call is over the others go on, so Ctrl-C must not stop this rank.
                    stack.enter_context(uninterrupted())
            if not blocking:
                work = partial(finish, time.perf_counter() - began)
                SAVES.start(partial(self._in_background, work), ranks.size > 1, history)
        if reach != "local":
            self._preemption.restart_clock()
        for text in warnings:
            warn(text)

    def _in_background(self, finish: Callable[[], list[str]]) -> None:
        try:
            warnings = finish()
        except CheckpointError:
            self._preemption.tell_of_failure()
            raise
        for text in warnings:
            warn(text)

    def _report(
        self, saved: Saved, store: Store, began: float, pause: float | None, is_durable: bool
    ) -> None:
        self.last_save = saved.stats(store, began, pause)
        if is_durable:
            self._outages.end()

    def _raise_earlier_failure(self, step: int) -> None:
        with self._call(f"wait before step {step} of"):
            pass

    def _save_for_preemption(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None
    ) -> None:
        _LOG.warning("preempted: saving step %d of %s", step, self._history.store.uri)
        earlier = None
        try:
            self._raise_earlier_failure(step)
        except CheckpointError as error:
            earlier = error  # This is the last chance to save, so that failure must wait.
        self._save(step, state, metrics, "last")
        self._preempted = True
        if earlier is not None:
            raise earlier

    def _require_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"the manager of {self._history.store.uri} is closed")


def _plain_metrics(metrics: object) -> dict[str, float]:
    adapters, values = Adapters(), metrics.values() if isinstance(metrics, Mapping) else ()
    adapters.settle([one for one in values if isinstance(one, torch.Tensor)])

    def on_cpu(value: Any) -> Any:
        # `item` would compile a graph of its own for an XLA tensor that is still pending.
        return adapters.to_cpu(value) if isinstance(value, torch.Tensor) else value

    return plain_metrics({} if metrics is None else metrics, on_cpu)
