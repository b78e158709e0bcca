"""Putting fingerprints in the place of the frozen weights that a `Trainable` leaves out."""

from collections.abc import Callable, Mapping
from typing import Any

from xla_dcp.errors import name_some, warn
from xla_dcp.ranks.calls import Ranks
from xla_dcp.state.frozen import Fingerprints, Shares, encode_record, join_ranks, shares_in
from xla_dcp.state.trainable import Frozen
from xla_dcp.state.walking import Part, frozen_parts, walk


def fingerprint_frozen(root: Part, ranks: Ranks, opens: Callable[[Any, str], bool]) -> None:
    """Every rank calls this, whether or not its own state has a `Trainable`."""
    found = list(frozen_parts(root))
    parts = root.parts() if found else ()
    optimizers = [x for part in parts for x in (part.optimizer, *part.wrapped) if x is not None]
    states = (x for one in optimizers for x in getattr(one, "state", {}).items())
    # An optimizer that has state for a frozen weight has moved it away from the base.
    trained = {id(parameter) for parameter, state in states if state}
    for parent, part in found:
        frozen, children = part.value, parent.children or {}
        for name in [name for name, weight in frozen.weights.items() if id(weight) in trained]:
            place = parent.new_child(name, frozen.weights.pop(name).detach())
            children[name] = walk(place.value, opens, under=place)
            frozen.stored.add(name)
    records = records_of({part.key: part.value for _, part in found}, ranks)
    for _, part in found:
        part.value = records[part.key]


def records_of(frozen: Mapping[str, Frozen], ranks: Ranks) -> dict[str, str]:
    for key in sorted(frozen):
        frozen[key].rescan(ranks.rank, ranks.size)
    if ranks.anyone(any(one.memory.joined_by != ranks.size for one in frozen.values())):
        own = {key: shares_in(one.memory.scans) for key, one in frozen.items()}
        joined = ranks.decide(own, _join_by_key)
        for key, one in frozen.items():
            one.memory.fingerprints, one.memory.joined_by = joined[key].weights, ranks.size
            if differing := joined[key].differing:
                warn(
                    f"the ranks hold different values of the frozen {name_some(differing, 5)}. A "
                    "restore will need the first rank's on all of them"
                )
    return {key: _record(one) for key, one in frozen.items()}


def _join_by_key(ranks: list[dict[str, dict[str, Shares]]]) -> dict[str, Fingerprints]:
    """Pipeline stages may share a key."""
    keys = {key for one in ranks for key in one}
    return {key: join_ranks(one[key] for one in ranks if key in one) for key in keys}


def _record(frozen: Frozen) -> str:
    memory = frozen.memory
    before, memory.base = memory.base, memory.fingerprints or {}
    memory.trained |= frozen.stored
    if changed := [name for name, now in memory.base.items() if before.get(name, now) != now]:
        warn(
            f"the frozen {name_some(changed, 5)} changed since the last save or restore. Their "
            "values are not saved, so a restore will need a base that has them as they are now. "
            "If training changes them, name them in Trainable's keep="
        )
    return encode_record(memory.base)
