"""The storage writer, which is also the stager of `dcp.async_save`, and the save planner."""

import threading
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from xla_dcp import torch_private
from xla_dcp.errors import CheckpointError, name_some, warn
from xla_dcp.format.checkpoint import checkpoint_store
from xla_dcp.format.commit import Commit
from xla_dcp.format.tree import is_stock_path
from xla_dcp.integrations.dcp import callers
from xla_dcp.integrations.dcp.read_items import stock_descriptions
from xla_dcp.integrations.dcp.staged import StagedState, staged_flat
from xla_dcp.integrations.dcp.write_items import PlannedItems
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, Staging, WriteOptions, bytes_of
from xla_dcp.ranks.calls import Ranks, has_process_group
from xla_dcp.ranks.save_queue import SAVES, PendingSave
from xla_dcp.saving.assigning import Assignment, assign
from xla_dcp.saving.capturing import FlatState, capture, opens, require_one_host, walk_to_save
from xla_dcp.saving.committing import commit
from xla_dcp.saving.describing import describe
from xla_dcp.saving.frozen import fingerprint_frozen
from xla_dcp.saving.save import capture_together, last_name
from xla_dcp.saving.snapshot import snapshot
from xla_dcp.saving.writing import write
from xla_dcp.state.walking import frozen_parts
from xla_dcp.stores.uris import StorageOptions, Uri

_OTHER_WRITER = "XLASavePlanner works only with storage_writer=XLAWriter(uri)"
_CACHED_PLANS = (
    "XLAWriter cannot serve a planner with enable_plan_caching=True: DCP's cache overlooks a "
    "changed dtype, and replays an earlier save's file names. XLASavePlanner caches safely"
)


@dataclass(frozen=True)
class _WholeState:
    """Handed to the writer inside the local plan. It never leaves the process."""

    state: Any

    def __reduce__(self) -> NoReturn:
        raise CheckpointError(_OTHER_WRITER)


class XLASavePlanner(SavePlanner):
    """Keeps what DCP's default planner loses or cannot handle.

    That is the types of containers and keys, empty containers, nested modules and optimizers, and
    `XLAShardedTensor`. Its plans hold no object for each tensor, so they stay small on a pod.
    """

    def set_up_planner(
        self, state_dict: Any, storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        self._state = state_dict

    def create_local_plan(self) -> SavePlan:
        state, self._state = self._state, None
        return SavePlan([], planner_data=_WholeState(state))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        if any(plan.planner_data is not None for plan in all_plans):
            raise CheckpointError(_OTHER_WRITER)
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> NoReturn:
        raise CheckpointError(_OTHER_WRITER)


class XLAWriter(StorageWriter):
    """Writes each host's own shards to a folder or a bucket, and commits them atomically.

        dcp.save(state, storage_writer=XLAWriter("gs://bucket/run/100"))

    The options are those of `xla_dcp.save`.
    """

    # DCP takes a writer for its stager if it has these and the three staging methods.
    _synchronize_after_execute = True
    should_synchronize_after_execute = True

    def __init__(
        self,
        uri: Uri | None = None,
        *,
        storage_options: StorageOptions = None,
        overwrite: bool = True,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        threads: int | None = None,
        staging: Staging = "host",
        progress: Progress | None = None,
        stock_metadata: bool = True,
    ) -> None:
        self._options = WriteOptions(
            storage_options,
            bytes_of(memory_limit),
            threads,
            progress,
            overwrite,
            staging,
            stock_metadata,
        )
        self._location = callers.Location(uri)
        self._staged: tuple[StagedState, Ranks] | None = None
        self._staged_on: int | None = None
        self._ranks: Ranks | None = None
        self._attempt: Commit | None = None
        self._flat: FlatState | None = None
        self._items: PlannedItems | None = None

    def reset(self, checkpoint_id: Uri | None = None) -> None:
        self._location.move_to(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Uri) -> bool:
        return callers.is_location(checkpoint_id)

    def storage_meta(self) -> StorageMeta | None:
        # This is the first hook of a save, on the thread that runs it.
        if self._staged_on in (None, threading.get_ident()):
            SAVES.wait()
            self._ranks = None
        else:
            threading.current_thread().name = "xla_dcp-save"
        self._staged_on = None
        return StorageMeta()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise CheckpointError(
                "XLAWriter cannot serve use_collectives=False: with no coordinator to check every "
                "rank's files and commit them at once, a kill would leave half a checkpoint"
            )
        self._store = checkpoint_store(self._location.uri, self._options.storage_options)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        planner = callers.planner_of_call(SavePlanner)  # type: ignore[type-abstract]
        if not plan.usable or torch_private.caches_plans(planner):
            raise CheckpointError(_CACHED_PLANS)
        if type(planner).__name__ == "SPMDSavePlanner" and vars(planner).get("sharded_state_dict"):
            raise CheckpointError("XLAWriter shards XLA tensors itself; drop SPMDSavePlanner")
        if (ranks := self._ranks) is None:
            SAVES.raise_failure()
            if not has_process_group():
                require_one_host()
            ranks = callers.ranks_of_call()
        self._flat = self._items = None
        self._notes: dict[str, Any] = {}
        if isinstance(plan.planner_data, _WholeState):
            state, plan = plan.planner_data.state, SavePlan([])
            flat = self._flat = staged_flat(state) or _capture(state, ranks)
        else:
            self._items = PlannedItems(plan)
            if planner is None:
                return replace(plan, storage_data=self._items.shards())
            flat = self._flat = FlatState(self._items.leaves(planner, ranks))
        self._notes = flat.notes
        return replace(plan, storage_data=describe(flat, ranks.size, self._options.memory_limit))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if any(plan.storage_data is None for plan in plans):
            raise CheckpointError(
                "the planner's create_global_plan dropped the plans' storage_data; build the new "
                "plans with dataclasses.replace"
            )
        shards, overwrite = [plan.storage_data for plan in plans], self._options.overwrite
        kept = {item.index.fqn for plan in plans for item in plan.items} if self._items else None
        with self._abandoning():
            self._attempt, assignments = assign(shards, self._store, overwrite=overwrite, kept=kept)
        return [replace(plan, storage_data=x) for plan, x in zip(plans, assignments, strict=True)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        with self._abandoning():
            flat, items, self._flat, self._items = self._flat, self._items, None, None
            if not isinstance(assignment := plan.storage_data, Assignment) or not (flat or items):
                raise CheckpointError("the planner's finish_plan dropped the plan's storage_data")
            if items is not None:
                if added := {item.index.fqn for item in plan.items} - items.by_key.keys():
                    raise CheckpointError(
                        f"the planner added {name_some(added)} after its local plan"
                    )
                leaves = flat.leaves if flat else items.leaves(planner, Ranks())
                flat = FlatState(leaves, items.nodes(assignment.dropped))
            written = write(cast(FlatState, flat), assignment, self._store, self._options)
        size = sum(size for _, size in written.report.files)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), size, written)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._attempt is None:
            raise CheckpointError("finish() was called on a writer that is not the coordinator")
        data = metadata.planner_data
        is_usual = isinstance(data, Mapping) and all(map(is_stock_path, data.values()))
        with self._abandoning():
            header, _, warnings = commit(
                self._attempt,
                [result[0].storage_data for result in results],
                self._notes,
                stock_metadata=self._options.stock_metadata,
                planner_data=None if is_usual else data,
            )
        self._attempt, metadata.state_dict_metadata = None, stock_descriptions(header.entries)
        for text in warnings:
            warn(text)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        call = callers.variables_of("async_save")
        if getattr(call.get("async_checkpointer_type"), "name", None) == "PROCESS":
            raise CheckpointError(
                "XLAWriter does not serve DCP's process-based async save: device copies cannot "
                "cross to another process, and host copies would be made twice. Use the default, "
                "a thread; the writer's copies, checksums and I/O release the GIL"
            )
        # This runs outside DCP's collectives, so the ranks share a failure over their own.
        ranks = callers.ranks_of_call() if call else Ranks()
        uri = call.get("checkpoint_id") or self._location.given
        with ranks.call(f"background save to {last_name(uri)}", uri, state_dict):
            ranks.raise_earlier_failure()
            is_stock = not isinstance(call.get("planner"), XLASavePlanner)
            flat, root = capture_together(
                state_dict, ranks, alone=False, for_stock_planner=is_stock
            )
            staged = StagedState(root if is_stock else None, snapshot(flat, self._options.staging))
        if call:
            self._staged, self._ranks, self._staged_on = (
                (staged, ranks),
                ranks,
                threading.get_ident(),
            )
        return staged

    def synchronize_staging(self) -> None:
        """Staging is over when `stage` returns, but only now has DCP made its future."""
        staged, self._staged = self._staged, None
        for future in callers.variables_of("async_save").values():
            if staged is not None and type(future) is futures.Future:
                future.add_done_callback(lambda _, state=staged[0]: state.release())  # type: ignore[misc]
                # Only this tells a failure that was handled from one that nobody has looked at.
                future.__class__ = PendingSave
                SAVES.watch(cast(PendingSave[Any], future), staged[1].size > 1)

    def close(self) -> None:
        """Wait for the save that is running in the background, and raise its failure."""
        SAVES.raise_failure()

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            attempt, self._attempt, self._flat = self._attempt, None, None
            if attempt is not None:
                attempt.abandon()
            raise


def _capture(state: Any, ranks: Ranks) -> FlatState:
    """Between DCP's collectives, the ranks meet over their own only if they must."""
    root = walk_to_save(state)
    if any(frozen_parts(root)):
        with ranks.call("dcp.save of a Trainable"):
            fingerprint_frozen(root, ranks, opens)
    return capture(root, ranks.rank, ranks.size)
