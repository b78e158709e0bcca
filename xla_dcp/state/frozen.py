"""The fingerprints of frozen weights: reading them once, joining the ranks', and their record."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from more_itertools import map_reduce

from xla_dcp import torch_private
from xla_dcp.errors import CheckpointError, StateMismatchError, name_some
from xla_dcp.state.rank_shards import as_rank_shard, named_as_shards
from xla_dcp.tensors.adapters import Adapters, is_meta
from xla_dcp.tensors.base import Source, refusing
from xla_dcp.tensors.fingerprints import Share, join_shares, shares_of
from xla_dcp.tensors.subclasses import inner_tensors, is_subclass

FROZEN_KEY = "_xla_dcp_frozen"
_SCHEME = 1

Shares = dict[str, Share]
"""A rank's part of one weight, by the path of each plain tensor that the weight is made of."""


class Scan(NamedTuple):
    stamp: Hashable
    """It changes when the weight is written."""
    shares: Shares


@dataclass
class Fingerprints:
    weights: dict[str, str] = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)
    """The weights of which the ranks hold unequal copies."""


class _Record(msgspec.Struct):
    scheme: int
    weights: dict[str, Any]


def scan(
    weights: Mapping[str, torch.Tensor], known: Mapping[str, Scan], rank: int, world_size: int
) -> dict[str, Scan]:
    """Read those that are not as `known` has them. It may run XLA's pending work."""
    if absent := [name for name, weight in weights.items() if is_meta(weight)]:
        raise StateMismatchError(
            f"the frozen weights {name_some(absent, 5)} are on meta, and a Trainable's checkpoint "
            "has only their fingerprints. Load the base model first"
        )
    adapters, plain, sharded = Adapters(), {}, set(named_as_shards(weights))
    for name in sorted(weights):
        with refusing(name, "fingerprinted"):
            plain[name] = dict(_plain_tensors(weights[name], ""))
    adapters.settle(tensor for inner in plain.values() for tensor in inner.values())
    stamps, sources = dict[str, Hashable](), dict[str, Source]()
    for name, inner in plain.items():
        with refusing(name, "fingerprinted"):
            own = {name + path: adapters.source(tensor, name) for path, tensor in inner.items()}
        if name in sharded:
            own = {key: as_rank_shard(source, rank, world_size) for key, source in own.items()}
        parts = [(source.shape, source.boxes, source.stamp()) for source in own.values()]
        stamps[name] = torch_private.write_count(weights[name]), *parts
        if name not in known or known[name].stamp != stamps[name]:
            sources |= own
    shares = shares_of(sources)
    return {
        name: known[name]
        if name in known and known[name].stamp == stamps[name]
        else Scan(stamps[name], {path: shares[name + path] for path in inner})
        for name, inner in plain.items()
    }


def _plain_tensors(tensor: torch.Tensor, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if not is_subclass(tensor):
        yield path, tensor
        return
    for name, inner in sorted(inner_tensors(tensor).items()):
        yield from _plain_tensors(inner, f"{path}.{name}")


def shares_in(scans: Mapping[str, Scan]) -> dict[str, Shares]:
    return {name: one.shares for name, one in scans.items()}


def join_ranks(ranks: Iterable[Mapping[str, Shares]]) -> Fingerprints:
    by_name = map_reduce((x for one in ranks for x in one.items()), lambda x: x[0], lambda x: x[1])
    found = Fingerprints()
    for name, held in by_name.items():
        joined = [join_shares(one[path] for one in held if path in one) for path in held[0]]
        parts = [one.fingerprint for one in joined if one.fingerprint]
        if len(parts) < len(joined):
            raise CheckpointError(
                f"the frozen weight {name!r} cannot be fingerprinted: the ranks of this call do "
                "not hold each part of it once. If it is sharded, call xla_dcp's functions, or "
                "DCP's with XLAWriter or XLAReader, on all of its ranks"
            )
        whole = xxhash.xxh3_64_hexdigest(" ".join(parts).encode())
        found.weights[name] = parts[0] if len(parts) == 1 else whole
        found.differing += [name] * any(one.copies_differ for one in joined)
    return found


def require_same_base(found: Fingerprints, saved: Mapping[str, str], origin: str) -> None:
    other = [key for key, own in found.weights.items() if own != saved.get(key)]
    if other := list(dict.fromkeys(other + found.differing)):
        where = " on some ranks" if set(other) <= set(found.differing) else ""
        raise StateMismatchError(
            f"{origin} was saved on another base; nothing was changed. {len(other)} of "
            f"{len(found.weights)} frozen weights have other values{where}: {name_some(other, 5)}. "
            "Load the base that was trained on, with the same rounding or quantisation, and the "
            "same seed for any part that starts at random. To skip this check, restore with "
            f"exclude='*{FROZEN_KEY}'"
        )


def encode_record(weights: Mapping[str, str]) -> str:
    return msgspec.json.encode(_Record(_SCHEME, dict(weights)), order="sorted").decode()


def decode_record(record: Any, key: str) -> dict[str, str]:
    try:
        decoded = msgspec.json.decode(record, type=_Record)
        if decoded.scheme == _SCHEME:
            return msgspec.convert(decoded.weights, dict[str, str])
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"{key!r} is not a record of fingerprints: {error}") from None
    raise CheckpointError(f"{key!r} has fingerprints from a newer release of xla_dcp; upgrade it")
