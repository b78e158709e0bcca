"""Checking a state's weights against the fingerprints that a `Trainable` saved in their place."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from more_itertools import map_reduce

from xla_dcp.format.tree import Tree
from xla_dcp.ranks.calls import Ranks
from xla_dcp.restoring.ledger import Ledger
from xla_dcp.restoring.loader import Loader
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.tensor_slots import TensorSlots
from xla_dcp.state.frozen import (
    FROZEN_KEY,
    Scan,
    decode_record,
    join_ranks,
    require_same_base,
    scan,
    shares_in,
)
from xla_dcp.state.names import WRAPPERS, WRAPPERS_AND_DDP, SavedNames, unwrapped
from xla_dcp.state.trainable import Frozen, note_restore
from xla_dcp.state.walking import Part, frozen_parts, walk
from xla_dcp.tensors.subclasses import is_subclass


class _Weight(NamedTuple):
    key: str
    """As it would have been saved."""
    fingerprint: str
    record: Tree


class SavedBase:
    """The weights of a checkpoint that have only a fingerprint, and the parts that stand for them.

    The checkpoint alone says which they are, so the state needs no `Trainable`, and may have frozen
    other weights.
    """

    def __init__(self, names: SavedNames, reading: Reading) -> None:
        self._names, self._uri = names, reading.checkpoint.uri
        self._records = [x for x in names.root.walk() if x.is_leaf and is_record(x.node.key)]
        self._weights: dict[str, _Weight] = {}
        for record in self._records:
            key = record.node.key
            for name, fingerprint in fingerprints_at(reading, key).items():
                saved = key.removesuffix(FROZEN_KEY) + name
                self._weights[names.new_name(saved)] = _Weight(saved, fingerprint, record)
        self._unwrapped = {
            wrappers: map_reduce(self._weights, partial(unwrapped, wrappers=wrappers))
            for wrappers in (WRAPPERS, WRAPPERS_AND_DDP)
        }
        self._claimed: dict[Part, _Weight] = {}
        self._checked: dict[Part, _Weight] = {}
        self._scans: dict[str, Scan] = {}

    def keys(self) -> Iterator[str]:
        return iter(self._weights)

    def claims(self, part: Part, tree: Tree | None) -> bool:
        """Whether the tensor is one of these weights. `tree` is what else it might be."""
        weight = None if part.key in self._names.exact else self._weights.get(part.key)
        for wrappers, index in self._unwrapped.items() if self._weights and not tree else ():
            if weight is None and len(keys := index.get(unwrapped(part.key, wrappers), [])) == 1:
                weight = self._weights[keys[0]]
        if weight is not None:
            self._claimed[part] = weight
        return weight is not None

    def account(self, ledger: Ledger, tensors: TensorSlots, *, checks: bool) -> None:
        """Once all tensors are planned, and before the ledger closes."""
        claimed = set(self._claimed.values())
        for record in self._records:
            key, prefix = record.node.key, record.node.key.removesuffix(FROZEN_KEY)
            is_wanted = any(weight.record is record for weight in claimed)
            is_wanted = is_wanted or any(used.startswith(prefix) for used in ledger.users)
            if key in ledger.users:
                continue  # The state holds it as a plain value, as the result of `load` does.
            if is_wanted and not ledger.skips_saved(key):
                ledger.use(record, key)
            is_left_out = not is_wanted or ledger.chosen.excludes(self._name_of(record))
            for name, weight in self._weights.items():
                if weight.record is record and weight not in claimed:
                    ledger.differences.unused.append(weight.key)
                    if is_left_out or ledger.chosen.skips(name):
                        ledger.differences.left_out.append(weight.key)
                    elif ledger.chosen.is_optional(name):
                        ledger.differences.optional.add(weight.key)
        for part, weight in self._claimed.items():
            if checks and not ledger.chosen.excludes(self._name_of(weight.record)):
                self._checked[part] = weight
            local = None if is_subclass(part.value) else tensors.local(part.key, part.value)
            if local and (tie := tensors.filled.get(local.identity)) in ledger.users:
                ledger.faults.append(
                    f"{part.key!r} was frozen when it was saved, but is now tied to {tie!r}"
                )

    def check(self, ranks: Ranks) -> None:
        """It reads every weight, whatever earlier saves have seen of them."""
        if not self._weights:
            return
        weights = {weight.key: part.value for part, weight in self._checked.items()}
        self._scans = scan(weights, {}, ranks.rank, ranks.size)
        saved = {weight.key: weight.fingerprint for weight in self._weights.values()}
        ranks.decide(
            shares_in(self._scans), lambda own: require_same_base(join_ranks(own), saved, self._uri)
        )

    def note(self, root: Part, ledger: Ledger) -> None:
        """Tell each module what its later saves need to know, once it is restored."""
        entries = [(x.owner, x.children or {}) for x in root.parts() if x.is_module]
        for parent, part in frozen_parts(root):
            entries.append(
                (part.value.module, {**(parent.children or {}), **(part.children or {})})
            )
        prefixes = tuple(record.node.key.removesuffix(FROZEN_KEY) for record in self._records)
        beside = {user for key, user in ledger.users.items() if key.startswith(prefixes)}
        for module, parts in entries:
            checked = {name: self._checked[x] for name, x in parts.items() if x in self._checked}
            note_restore(
                module,
                {name: self._scans[weight.key] for name, weight in checked.items()},
                {name: weight.fingerprint for name, weight in checked.items()},
                [name for name, x in parts.items() if any(y.key in beside for y in x.parts())]
                if beside
                else (),
            )

    def _name_of(self, record: Tree) -> str:
        return self._names.new_name(record.node.key)


def frozen_in(state: Any) -> dict[str, Frozen]:
    """Ask before DCP's planner is set up, as it puts None in the place of what it does not know."""
    root = walk(state if isinstance(state, Mapping) else {}, lambda *_: False, lambda *_: {})
    return {part.key: part.value for _, part in frozen_parts(root)}


def check_for_planner(frozen: Mapping[str, Frozen], reading: Reading, ranks: Ranks) -> None:
    """Under DCP's own planners, which fill just the keys of `Trainable.state_dict`."""
    for key, one in sorted(frozen.items()):
        if key not in reading.checkpoint.entries:
            continue
        saved, uri = one.saved_in(_read(reading, key)), reading.checkpoint.uri
        scans = scan(one.weights, {}, ranks.rank, ranks.size)
        ranks.decide((shares_in(scans), saved), partial(_judge, uri))
        note_restore(one.module, scans, saved, one.stored)


def _judge(uri: str, ranks: list[tuple[Any, dict[str, str]]]) -> None:
    saved = {name: fingerprint for _, own in ranks for name, fingerprint in own.items()}
    require_same_base(join_ranks(shares for shares, _ in ranks), saved, uri)


def is_record(key: str) -> bool:
    return key.rpartition(".")[2] == FROZEN_KEY


def fingerprints_at(reading: Reading, key: str) -> dict[str, str]:
    return decode_record(_read(reading, key), key)


def _read(reading: Reading, key: str) -> Any:
    if reading.checkpoint.entries[key].kind != "value":
        return None
    early = Loader(reading)
    value = early.value(reading.checkpoint.entries[key])
    early.run(quietly=True)
    return value()
