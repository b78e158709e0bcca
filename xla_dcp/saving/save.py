"""`save` and `async_save`, and the one function that runs the phases for them and the manager."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch.distributed as dist

from xla_dcp.errors import warn
from xla_dcp.format.checkpoint import checkpoint_store
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, Staging, WriteOptions, bytes_of
from xla_dcp.ranks.calls import Ranks, Timeout, has_process_group, ranks_of
from xla_dcp.ranks.interrupts import uninterrupted
from xla_dcp.ranks.save_queue import SAVES
from xla_dcp.saving.assigning import Assignment, assign
from xla_dcp.saving.capturing import FlatState, capture, opens, require_one_host, walk_to_save
from xla_dcp.saving.committing import commit
from xla_dcp.saving.describing import describe
from xla_dcp.saving.frozen import fingerprint_frozen
from xla_dcp.saving.naming import name_optimizers
from xla_dcp.saving.snapshot import snapshot
from xla_dcp.saving.writing import write
from xla_dcp.state.walking import Part, values_in
from xla_dcp.stats import Stats, logged
from xla_dcp.stores.base import Store
from xla_dcp.stores.redaction import public_uri
from xla_dcp.stores.uris import StorageOptions, Uri
from xla_dcp.tensors.adapters import end_step_together


def save(
    state: Any,
    uri: Uri,
    *,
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
) -> Stats:
    """Save `state` at `uri`, and return once it is committed. Every rank must call this.

        xla_dcp.save({"model": model, "optimizer": optimizer, "step": 100}, "gs://bucket/run/100")

    Args:
        state: A nested dict of tensors, plain values and objects with `state_dict`, or one such
            object.
        uri: A folder: a local path, or any fsspec URI.
        process_group: Whose ranks take part. By default, all.
        timeout: Seconds, or a `timedelta`, to wait for the other ranks. By default, the group's.
        alone: This rank saves by itself.
        storage_options: For the file system, such as credentials.
        overwrite: False fails if `uri` holds a checkpoint. True replaces it atomically.
        memory_limit: Host memory to use beyond the state, in bytes or as text such as "2GB".
        threads: Requests in flight. By default, what suits the storage.
        staging: Where `async_save` keeps its copy, "host" or "device". `save` makes no copy.
        progress: Called with this rank's (bytes done, bytes in all).
        stock_metadata: False leaves out the part of the index that stock PyTorch reads.

    Raises:
        CheckpointError: On every rank, if any rank fails. What was at `uri` stays whole.
    """
    began, ranks = time.perf_counter(), ranks_of(process_group, timeout, alone=alone)
    with ranks.call(f"save to {last_name(uri)}", uri, state):
        ranks.raise_earlier_failure()
        options = WriteOptions(
            storage_options,
            bytes_of(memory_limit),
            threads,
            progress,
            overwrite,
            staging,
            stock_metadata,
        )
        store = checkpoint_store(uri, storage_options)
        flat, _ = capture_together(state, ranks, alone=alone)
        saved = run_save(flat, store, options, ranks)
    return saved.report(store, began)


def async_save(
    state: Any,
    uri: Uri,
    *,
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
) -> Future[Stats]:
    """Copy `state`, and save the copy in the background. Every rank must call this.

        future = xla_dcp.async_save(state, "gs://bucket/run/100")

    It waits for any earlier save, and returns once every rank has its copy. The arguments are
    those of `save`. `staging` says where the copy is kept: in host memory, or on the device.

    A later failure comes from the future or, if no rank looks there, from the next `save`,
    `async_save` or `restore`.
    """
    began, ranks = time.perf_counter(), ranks_of(process_group, timeout, alone=alone)

    def finish() -> Stats:
        return run_save(staged.pop(), store, options, ranks).report(store, began, pause)

    with ExitStack() as stack:
        with ranks.call(f"background save to {last_name(uri)}", uri, state):
            ranks.raise_earlier_failure()
            options = WriteOptions(
                storage_options,
                bytes_of(memory_limit),
                threads,
                progress,
                overwrite,
                staging,
                stock_metadata,
            )
            store = checkpoint_store(uri, storage_options)
            staged = [snapshot(capture_together(state, ranks, alone=alone)[0], staging)]
            # Once the call is over the others start the save, so Ctrl-C must not stop this rank.
            stack.enter_context(uninterrupted())
        pause = time.perf_counter() - began
        return SAVES.start(finish, ranks.size > 1, None)


class Saved(NamedTuple):
    attempt: str
    nbytes: int
    warnings: list[str]

    def stats(self, store: Store, began: float, pause: float | None = None) -> Stats:
        total = time.perf_counter() - began
        return logged(Stats("saved", store.uri, self.nbytes, pause or total, total))

    def warn(self) -> None:
        for text in self.warnings:
            warn(text)

    def report(self, store: Store, began: float, pause: float | None = None) -> Stats:
        stats = self.stats(store, began, pause)
        self.warn()
        return stats


def capture_together(
    state: Any, ranks: Ranks, *, alone: bool, for_stock_planner: bool = False, metrics: Any = None
) -> tuple[FlatState, Part]:
    """Each step may run a device program, so no rank begins one unless all have come to it."""
    if not (alone or has_process_group()):
        require_one_host()
    with uninterrupted():
        root = walk_to_save(state, for_stock_planner=for_stock_planner)
        if ranks.size > 1:
            beside = metrics.values() if isinstance(metrics, Mapping) else ()
            end_step_together(chain(values_in(root), beside), ranks.anyone)
        fingerprint_frozen(root, ranks, opens)
        notes = {} if for_stock_planner else name_optimizers(root, ranks, opens)
        flat = capture(root, ranks.rank, ranks.size)
        flat.notes = notes
        ranks.check()
    return flat, root


def run_save(
    flat: FlatState,
    store: Store,
    options: WriteOptions,
    ranks: Ranks,
    notes_of_run: Mapping[str, Any] | None = None,
) -> Saved:
    """The first rank gives `notes_of_run` for a manager's step."""
    attempt, assignments, saved = None, list[Assignment](), list[Saved]()
    try:
        with ranks.together():
            with uninterrupted():
                shards = ranks.gather(describe(flat, ranks.size, options.memory_limit))
            if ranks.is_first:
                notes, fenced = notes_of_run or {}, notes_of_run is not None
                attempt, assignments = assign(
                    shards, store, overwrite=options.overwrite, fenced=fenced
                )
            written = ranks.gather(write(flat, ranks.scatter(assignments), store, options))
            if attempt is not None:
                done = commit(
                    attempt, written, {**flat.notes, **notes}, stock_metadata=options.stock_metadata
                )
                saved = [Saved(attempt.attempt, done.nbytes, done.warnings)] * ranks.size
            return ranks.scatter(saved)
    except BaseException:
        # By now every rank has stopped writing.
        if attempt is not None:
            attempt.abandon()
        raise


def last_name(uri: object) -> str:
    """What the ranks' URIs must share. Each host may mount the storage elsewhere."""
    return repr(public_uri(str(uri)).partition("?")[0].rstrip("/").rpartition("/")[2])
