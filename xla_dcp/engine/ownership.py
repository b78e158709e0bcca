"""Who writes what. The coordinator only groups the ranks; each then works out its own share."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from xla_dcp.errors import StateMismatchError
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.geometry.sharing import portions

VALUE_BOX = Box((), ())


class Claim(NamedTuple):
    """What a rank holds under a key, as far as a planner can see."""

    key: str
    dtype: str | None
    """None for a value."""
    shape: Shape
    boxes: tuple[Box, ...]


class Manifest(NamedTuple):
    """A rank's claims. Ranks mostly differ only in `layouts`, which many tensors share."""

    structure: bytes
    layouts: tuple[tuple[Box, ...], ...]


class Seat(NamedTuple):
    """A rank's place among the ranks that hold the same box."""

    group: int
    position: int
    holders: int


class Seating(NamedTuple):
    classes: bytes
    """For each claim, the place of its seats in `seats`."""
    seats: dict[int, tuple[Seat, ...]]

    def of_claims(self) -> list[tuple[Seat, ...]]:
        classes = msgspec.msgpack.decode(zlib.decompress(self.classes))
        return [self.seats[number] for number in classes]


class Holding(NamedTuple):
    """A box that this rank holds, and could write."""

    key: str
    box: Box
    weight: int
    line: Hashable
    """Holdings on one line are shared out together. All of its holders have the same ones."""
    positions: tuple[int, ...]
    holders: int


_Row = tuple[str, str | None, Shape, int]


@lru_cache(maxsize=4)
def pack_claims(claims: tuple[Claim, ...]) -> Manifest:
    layouts: dict[tuple[Shape, tuple[Box, ...]], int] = {}
    rows = [(*claim[:3], layouts.setdefault(claim[2:], len(layouts))) for claim in claims]
    structure = zlib.compress(msgspec.msgpack.encode(rows), 1)
    return Manifest(structure, tuple(boxes for _, boxes in layouts))


# Keyed by content, so that a change on any one rank can never meet a stale plan.
@lru_cache(maxsize=2)
def seat_ranks(manifests: tuple[Manifest, ...]) -> tuple[list[Seating], frozenset[str]]:
    """Each rank's seats, and every key that some rank holds."""
    ranks_of: dict[bytes, list[int]] = {}
    for rank, manifest in enumerate(manifests):
        ranks_of.setdefault(manifest.structure, []).append(rank)
    rank_lists = list(ranks_of.values())
    tables = [msgspec.msgpack.decode(zlib.decompress(s), type=list[_Row]) for s in ranks_of]
    uses = _uses_by_key(tables, rank_lists)
    classes = {use: number for number, use in enumerate(dict.fromkeys(uses.values()))}
    seats: list[dict[int, tuple[Seat, ...]]] = [{} for _ in manifests]
    groups: dict[tuple[int, ...], int] = {}
    for use, number in classes.items():
        held = {r: manifests[r].layouts[layout] for table, layout in use for r in rank_lists[table]}
        for rank, own in _seat_holders(held, groups).items():
            seats[rank][number] = own
    packed = {
        structure: zlib.compress(msgspec.msgpack.encode([classes[uses[row[0]]] for row in table]))
        for structure, table in zip(ranks_of, tables, strict=True)
    }
    seatings = [Seating(packed[m.structure], own) for m, own in zip(manifests, seats, strict=True)]
    return seatings, frozenset(uses)


def _uses_by_key(
    tables: Sequence[list[_Row]], rank_lists: Sequence[list[int]]
) -> dict[str, tuple[tuple[int, int], ...]]:
    uses: dict[str, list[tuple[int, int]]] = {}
    first: dict[str, tuple[str | None, Shape]] = {}
    for number, table in enumerate(tables):
        for key, dtype, shape, layout in table:
            if first.setdefault(key, (dtype, shape)) != (dtype, shape):
                raise StateMismatchError(
                    f"{key!r} is {_describe(*first[key])} on rank {rank_lists[uses[key][0][0]][0]} "
                    f"and {_describe(dtype, shape)} on rank {rank_lists[number][0]}; wrap what "
                    "differs by rank in xla_dcp.PerRank"
                )
            uses.setdefault(key, []).append((number, layout))
    return {key: tuple(use) for key, use in uses.items()}


def _describe(dtype: str | None, shape: Shape) -> str:
    return "a plain value" if dtype is None else f"a {dtype} tensor {list(shape)}"


def _seat_holders(
    held: dict[int, tuple[Box, ...]], groups: dict[tuple[int, ...], int]
) -> dict[int, tuple[Seat, ...]]:
    holders: dict[Box, dict[int, int]] = {}
    for rank in sorted(held):
        for box in held[rank]:
            positions = holders.setdefault(box, {})
            positions[rank] = len(positions)
    group_of = {box: groups.setdefault(tuple(ranks), len(groups)) for box, ranks in holders.items()}
    return {
        rank: tuple(Seat(group_of[box], holders[box][rank], len(holders[box])) for box in boxes)
        for rank, boxes in held.items()
    }


@lru_cache(maxsize=4)
def own_share(holdings: tuple[Holding, ...]) -> dict[str, tuple[Box, ...]]:
    """The boxes that this rank writes, by key."""
    lines: dict[Hashable, list[Holding]] = {}
    share: dict[str, list[Box]] = {}
    for holding in holdings:
        if len(holding.positions) == holding.holders:
            share.setdefault(holding.key, []).append(holding.box)
        else:
            lines.setdefault(holding.line, []).append(holding)
    for line in lines.values():
        line.sort(key=lambda holding: holding[:2])
        weights, holders = [holding.weight for holding in line], line[0].holders
        for position in line[0].positions:
            for holding, portion in zip(line, portions(weights, position, holders), strict=True):
                if box := portion.of_box(holding.box, holders):
                    share.setdefault(holding.key, []).append(box)
    return {key: tuple(boxes) for key, boxes in share.items()}
