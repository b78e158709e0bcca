"""From the write items of DCP's own planners, or a user's, to flat leaves."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType

from xla_dcp.errors import CheckpointError, LateFailure, MalformedError
from xla_dcp.format.frames import dtype_name
from xla_dcp.format.header import Node
from xla_dcp.format.tree import nodes_from_paths
from xla_dcp.geometry.boxes import Box
from xla_dcp.per_rank import PerRank
from xla_dcp.ranks.calls import Ranks
from xla_dcp.saving.capturing import Leaf, leaves_of, require_text, tensor_leaf
from xla_dcp.saving.describing import VALUE_BOX, LocalShards, pack
from xla_dcp.saving.frozen import records_of
from xla_dcp.state.trainable import Frozen
from xla_dcp.tensors.adapters import Adapters
from xla_dcp.tensors.base import Source, UnsupportedError, refusing
from xla_dcp.tensors.buffers import ShardBuffer
from xla_dcp.tensors.pieces import PiecesSource
from xla_dcp.tensors.windows import require_planned

_DATA_HOOKS = ("resolve_data", "lookup_object", "transform_object")


def overrides(planner: object, default: type, hooks: Sequence[str]) -> bool:
    return not isinstance(planner, default) or any(
        getattr(getattr(planner, hook), "__func__", None) is not getattr(default, hook)
        for hook in hooks
    )


class PlannedItems:
    """A local plan, from before DCP's deduplication gives a whole SPMD tensor to one rank."""

    def __init__(self, plan: SavePlan) -> None:
        self.by_key: dict[str, list[WriteItem]] = {}
        self._paths = plan.planner_data
        for item in plan.items:
            require_text(key := item.index.fqn)
            self.by_key.setdefault(key, []).append(item)

    def nodes(self, dropped: frozenset[str]) -> list[Node]:
        try:
            return nodes_from_paths((key for key in self.by_key if key not in dropped), self._paths)
        except MalformedError as error:
            raise CheckpointError(f"the state cannot be saved: {error}") from None

    def shards(self) -> LocalShards:
        """For when the planner is not at hand. With no digests, no copy is divided among ranks."""
        return pack(tuple(_outline(key, items) for key, items in self.by_key.items()))

    def leaves(self, planner: SavePlanner, ranks: Ranks) -> list[Leaf]:
        originals = getattr(planner, "state_dict", None)
        originals = originals if isinstance(originals, Mapping) else {}
        frozen = {key: item for key, item in originals.items() if isinstance(item, Frozen)}
        records = {}
        if frozen:
            with ranks.call("dcp.save of a Trainable"):
                records = records_of(frozen, ranks)
        adapters, late = Adapters(), LateFailure()
        adapters.settle(item for item in originals.values() if isinstance(item, torch.Tensor))
        changes_data = overrides(planner, DefaultSavePlanner, _DATA_HOOKS)
        plain, leaves = [], {}
        for key, items in sorted(self.by_key.items()):
            original = originals.get(key)
            is_tensor = isinstance(original, torch.Tensor)
            as_it_is = key in originals and is_tensor == (items[0].tensor_data is not None)
            if isinstance(original, PerRank | Frozen) or (as_it_is and not changes_data):
                plain.append((key, records.get(key, original)))
                continue
            with late, refusing(key):
                # The original is adapted too, since only it shows a Partial DTensor for what it is.
                own = adapters.source(original, key) if isinstance(original, torch.Tensor) else None
                leaves[key] = _through_planner(key, items, own, planner, adapters)
        leaves |= {leaf.key: leaf for leaf in leaves_of(plain, ranks.rank, ranks.size)}
        late.raise_first()
        return [leaves[key] for key in self.by_key]


def _outline(key: str, items: Sequence[WriteItem]) -> tuple[Any, ...]:
    if (data := items[0].tensor_data) is None:
        return key, None, (), ((VALUE_BOX, 0),)
    layout = tuple(dict.fromkeys((box, 0) for box in map(_box, items) if box.volume))
    return key, dtype_name(data.properties.dtype), tuple(data.size), layout


def _through_planner(
    key: str, items: list[WriteItem], own: Source | None, planner: SavePlanner, adapters: Adapters
) -> Leaf:
    if (data := items[0].tensor_data) is None:
        record = planner.resolve_data(items[0])
        if not isinstance(record, io.BytesIO):
            raise UnsupportedError("its planner promised bytes, and gave something else")
        if not record.getvalue():
            raise UnsupportedError("its planner gave no bytes for it")
        return Leaf(key, value=record.getvalue())

    def resolve() -> Source:
        pieces = [_resolve_piece(item, planner, adapters) for item in items]
        if items[0].type is WriteItemType.TENSOR and len(items) == 1:
            return pieces[0]
        origins = [_box(item).start for item in items]
        return PiecesSource(tuple(data.size), pieces[0].dtype, origins, pieces)

    source = resolve()
    if own is not None and source.identity is not None and source.identity == own.identity:
        return tensor_leaf(key, own)
    if own is not None:
        require_planned(own, map(_box, items))
    if own is not None and own.boxes == source.boxes:
        source.distinct_over, source.copy_numbers = own.distinct_over, own.copy_numbers
    # A lazy tensor must be computed on every host at once, so it cannot be made again later.
    return tensor_leaf(key, source if source.lazy_tensors() else _Recomputed(source, resolve))


def _resolve_piece(item: WriteItem, planner: SavePlanner, adapters: Adapters) -> Source:
    tensor = planner.resolve_data(item)
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError("its planner promised a tensor, and gave something else")
    if tuple(tensor.shape) != (size := _box(item).size) and (tensor.numel() or all(size)):
        raise UnsupportedError(f"its planner promised {list(size)}, and gave {list(tensor.shape)}")
    adapters.settle([tensor])
    return adapters.source(tensor)


class _Recomputed(Source):
    """What a planner makes is made again when it is written, so that one is in memory at a time."""

    def __init__(self, like: Source, resolve: Callable[[], Source]) -> None:
        self.described_like(like)
        self.identity, self._resolve = None, resolve
        self.fetch_bytes = (
            like.fetch_bytes + 2 * sum(b.volume for b in self.boxes) * self.dtype.itemsize
        )

    def fetch(self) -> Sequence[ShardBuffer]:
        source = self._resolve()
        if (source.dtype, source.boxes) != (self.dtype, self.boxes):
            raise CheckpointError("the planner gave two different tensors for one write item")
        # A planner may hand out the same scratch tensor for every item.
        return source.on_host().fetch()


def _box(item: Any) -> Box:
    return Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))
