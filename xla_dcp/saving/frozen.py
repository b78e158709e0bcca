"""Putting fingerprints in the place of the frozen weights that a `Trainable` leaves out."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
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

    def store(parent: Part, frozen: Frozen, names: Iterable[str]) -> None:
        children = parent.children or {}
        for name in [name for name in names if name in frozen.weights]:
            place = parent.new_child(name, frozen.weights.pop(name).detach())
            children[name] = walk(place.value, opens, under=place)
            frozen.stored.add(name)

    for parent, part in found:
        store(parent, part.value, (k for k, x in part.value.weights.items() if id(x) in trained))
    changed = _join({part.key: part.value for _, part in found}, ranks)
    if found and not any(part.value.stored for _, part in found):
        warn("every weight of the Trainable is frozen, so the checkpoint holds none of them")
    for parent, part in found:
        if names := changed.get(part.key, []):
            store(parent, part.value, names)
            warn(f"{_change(names)}, so their values are saved from now on")
        part.value = _record(part.value, names)


def records_of(frozen: Mapping[str, Frozen], ranks: Ranks) -> dict[str, str]:
    """For DCP's own planners, to whose plan no weight can be added."""
    for key, names in _join(frozen, ranks).items():
        if key in frozen and names:
            frozen[key].memory.trained.update(names)
            warn(
                f"{_change(names)}. Later checkpoints hold their values, but this one needs a base "
                "that has them as they are now"
            )
    return {key: _record(one, ()) for key, one in frozen.items()}


def _join(frozen: Mapping[str, Frozen], ranks: Ranks) -> dict[str, list[str]]:
    """Bring the fingerprints up to date, and return the weights that have changed, by key."""
    for key in sorted(frozen):
        frozen[key].rescan(ranks.rank, ranks.size)
    if not ranks.anyone(any(one.memory.joined_by != ranks.size for one in frozen.values())):
        return {}
    own = {key: (shares_in(one.memory.scans), one.memory.base) for key, one in frozen.items()}
    joined, changed = ranks.decide(own, _join_by_key)
    for key, one in frozen.items():
        one.memory.fingerprints, one.memory.joined_by = joined[key].weights, ranks.size
        if differing := joined[key].differing:
            warn(
                f"the ranks hold different values of the frozen {name_some(differing, 5)}. A "
                "restore will need the first rank's on all of them"
            )
    return changed


def _join_by_key(
    ranks: list[dict[str, tuple[dict[str, Shares], dict[str, str]]]],
) -> tuple[dict[str, Fingerprints], dict[str, list[str]]]:
    """Pipeline stages may share a key."""
    joined, changed = {}, {}
    for key in {key for one in ranks for key in one}:
        shares, bases = zip(*(one[key] for one in ranks if key in one), strict=True)
        joined[key], before = join_ranks(shares), ChainMap(*bases)
        changed[key] = [name for name, x in joined[key].weights.items() if before.get(name, x) != x]
    return joined, changed


def _change(names: list[str]) -> str:
    return f"the frozen {name_some(names, 5)} changed since the last save or restore"


def _record(frozen: Frozen, stored_now: Iterable[str]) -> str:
    memory = frozen.memory
    memory.base = dict(memory.fingerprints or {})
    for name in stored_now:
        del memory.base[name]
    memory.trained |= frozen.stored
    return encode_record(memory.base)
