"""The save planner that sees the state itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

from xla_dcp.engine.leaves import Leaf
from xla_dcp.errors import CheckpointError
from xla_dcp.format.header import Node
from xla_dcp.state.flatten import flatten

_OTHER_WRITER = "XLASavePlanner works only with storage_writer=XLAWriter(uri)"


@dataclass(frozen=True)
class LocalState:
    """Handed to the writer inside the local plan. It never leaves the process."""

    leaves: list[Leaf]
    nodes: list[Node]
    warnings: list[str]

    def __reduce__(self) -> NoReturn:
        raise CheckpointError(_OTHER_WRITER)


class XLASavePlanner(SavePlanner):
    """Keeps what DCP's default planner loses or cannot handle.

    That is the types of containers and keys, empty containers, nested modules and optimizers, and
    `XLAShardedTensor`. Its plans hold no object for each tensor, so they stay small on a pod.
    """

    def set_up_planner(
        self,
        state_dict: Any,
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        self._state = state_dict

    def create_local_plan(self) -> SavePlan:
        flat, self._state = flatten(self._state), None
        return SavePlan([], planner_data=LocalState(flat.leaves(), flat.nodes, flat.warnings))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        if any(plan.planner_data is not None for plan in all_plans):
            raise CheckpointError(_OTHER_WRITER)
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> NoReturn:
        raise CheckpointError(_OTHER_WRITER)
