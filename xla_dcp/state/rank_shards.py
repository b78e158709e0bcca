"""Plain tensors that are each rank's own shard, as in torch_xla's older FSDP and its ZeRO-1.

They are stored end to end along their first dimension, under a label that counts the ranks.
"""

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from xla_dcp.format.header import Entry
from xla_dcp.tensors.base import Source, whole_boxes
from xla_dcp.tensors.pieces import PiecesSource

_LABEL = re.compile(r"a shard for each of ([1-9][0-9]{0,8}) ranks")


def named_as_shards(keys: Collection[str]) -> Iterator[str]:
    for owner in (key.removesuffix("shape_info.0") for key in keys if key.endswith("shape_info.0")):
        prefixes = (f"{owner}base_state.", f"{owner}sharded_master_weights.")
        yield from (key for key in keys if key.startswith(prefixes))
    yield from (key for key in keys if "_fsdp_shard_FSDP_SHARD_SEPARATOR_" in key)


def as_rank_shard(source: Source, rank: int, world_size: int) -> Source:
    shape = source.shape
    is_plain = not source.sharding and source.boxes and source.boxes == whole_boxes(shape)
    if world_size == 1 or not shape or not is_plain:
        return source
    whole = (shape[0] * world_size, *shape[1:])
    shard = PiecesSource(whole, source.dtype, [shard_origin(shape, rank)], [source])
    shard.requires_grad, shard.parameter = source.requires_grad, source.parameter
    shard.sharding, shard.distinct_over = f"a shard for each of {world_size} ranks", world_size
    shard.identity = source.identity
    return shard


def shard_origin(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (rank * shape[0], *[0] * (len(shape) - 1))


def shard_count(entry: Entry) -> int | None:
    """How many ranks' shards the entry holds, if it is of that kind."""
    count = int(match[1]) if (match := _LABEL.fullmatch(entry.sharding)) else None
    return count if count and entry.shape and entry.shape[0] % count == 0 else None


def as_rank_sees(entries: dict[str, Entry], world_size: int) -> dict[str, Entry]:
    return entries | {
        key: replace(entry, shape=(entry.shape[0] // world_size, *entry.shape[1:]))
        for key, entry in entries.items()
        if shard_count(entry) == world_size
    }
