"""The storage reader, and the load planner that sees the state itself."""

import io
import time
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from xla_dcp.errors import CheckpointError
from xla_dcp.foreign.stock_reader import StockCheckpoint
from xla_dcp.format.checkpoint import blaming
from xla_dcp.format.tree import stock_paths
from xla_dcp.integrations.dcp import callers
from xla_dcp.integrations.dcp.read_items import ItemReader, holders_in, stock_descriptions
from xla_dcp.layout.rules import Layout
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, ReadOptions, bytes_of
from xla_dcp.per_rank import PerRank
from xla_dcp.ranks.calls import Ranks
from xla_dcp.restoring.agreeing import Differences, Wanted, agree
from xla_dcp.restoring.choosing import Init, Matching
from xla_dcp.restoring.frozen import check_for_planner, frozen_in
from xla_dcp.restoring.loader import Loader
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.restore import open_reading, run_restore
from xla_dcp.state.names import Keys, Rename
from xla_dcp.state.rank_shards import as_rank_sees
from xla_dcp.state.trainable import Frozen
from xla_dcp.stats import RestoreReport
from xla_dcp.stores.uris import StorageOptions, Uri
from xla_dcp.tensors.adapters import Destination, Partition

_OTHER_READER = "XLALoadPlanner works only with storage_reader=XLAReader(uri)"


class XLALoadPlanner(LoadPlanner):
    """Fills the state in place, with the options of `xla_dcp.restore`. It leaves a `report`."""

    def __init__(
        self,
        *,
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
    ) -> None:
        self.report = RestoreReport()
        destination = Destination(device, mesh, partition)
        self._matching = Matching(
            strict, rename, destination, keys, exclude, optional, init, layout
        )
        self._state: Any = None

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self._state = state_dict

    def create_local_plan(self) -> LoadPlan:
        """The reader takes this planner out of the plan, and does the rest."""
        return LoadPlan([], planner_data=self)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        if any(plan.planner_data is not None for plan in global_plan):
            raise CheckpointError(_OTHER_READER)
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> NoReturn:
        raise CheckpointError(_OTHER_READER)

    def resolve_tensor(self, read_item: ReadItem) -> NoReturn:
        raise CheckpointError(_OTHER_READER)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> NoReturn:
        raise CheckpointError(_OTHER_READER)


class XLAReader(StorageReader):
    """Reads what this host needs of a checkpoint, ours or stock, onto any sharding.

        dcp.load(state, storage_reader=XLAReader("gs://bucket/run/100"))

    The options are those of `xla_dcp.restore`.
    """

    def __init__(
        self,
        uri: Uri | None = None,
        *,
        storage_options: StorageOptions = None,
        verify: bool = True,
        trusted: bool = False,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        threads: int | None = None,
        progress: Progress | None = None,
        read_once: bool | None = None,
    ) -> None:
        self._options = ReadOptions(
            storage_options, bytes_of(memory_limit), threads, progress, verify, trusted, read_once
        )
        self._location = callers.Location(uri)
        self._holders: dict[str, PerRank[Any]] = {}
        self._frozen: dict[str, Frozen] = {}
        self._opened: Reading | Exception | None = None

    def reset(self, checkpoint_id: Uri | None = None) -> None:
        self._location.move_to(checkpoint_id)
        self._opened = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Uri) -> bool:
        return callers.is_location(checkpoint_id)

    def read_metadata(self, *args: Any, **_: Any) -> Metadata:
        try:
            state = callers.variables_of("_load_state_dict").get("state_dict")
            self._holders, self._frozen = holders_in(state), frozen_in(state)
            reading = self._opened = open_reading(self._location.uri, self._options)
            return _metadata_of(reading, callers.ranks_of_call().size)
        except Exception as error:
            if not callers.variables_of("local_step"):
                raise
            # `dcp.load` would swallow this and raise an empty AssertionError. The next hook raises.
            self._opened = error
            return Metadata({}, {})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        opened, self._opened = self._opened, None
        if isinstance(opened, Exception):
            raise opened
        self._reading = opened or open_reading(self._location.uri, self._options)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        keys = {item.storage_index.fqn for item in plan.items}
        wanted = Wanted.pack(self._reading, keys, Differences(matched=True), ())
        if isinstance(plan.planner_data, XLALoadPlanner):
            plan = LoadPlan([])
        return replace(plan, storage_data=wanted)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if not all(isinstance(plan.storage_data, Wanted) for plan in plans):
            raise CheckpointError(
                "the planner's create_global_plan dropped the plans' storage_data"
            )
        agree([plan.storage_data for plan in plans], self._reading, strict=True)
        return [replace(plan, storage_data=len(plans)) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # DCP has no exchange between this and its end, so the ranks keep in step over their own.
        if (ranks := callers.ranks_of_call()).size != plan.storage_data:
            ranks = Ranks()  # The program calls the hooks itself, on some of its ranks.
        with ranks.call("dcp.load"):
            if isinstance(planner, XLALoadPlanner):
                state, planner._state = planner._state, None
                planner.report = run_restore(
                    state, self._reading, planner._matching, ranks, time.perf_counter()
                )
            else:
                if isinstance(plan.storage_data, int):
                    self._reading.skip_file_checks()
                check_for_planner(self._frozen, self._reading, ranks)
                ItemReader(Loader(self._reading, ranks.rank, ranks.size), planner, plan.items).run(
                    ranks, self._holders
                )
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _metadata_of(reading: Reading, world_size: int) -> Metadata:
    checkpoint = reading.checkpoint
    with blaming(checkpoint.uri):
        described = stock_descriptions(as_rank_sees(checkpoint.entries, world_size).values())
    planner_data: Any = stock_paths(tree.node for tree in checkpoint.tree.walk())
    if isinstance(checkpoint, StockCheckpoint):
        planner_data = checkpoint.metadata.planner_data
    elif checkpoint.header.planner_data is not None:
        planner_data = reading.decode(checkpoint.header.planner_data, "planner_data")
    return Metadata(described, planner_data, None, StorageMeta(save_id=checkpoint.header.attempt))
