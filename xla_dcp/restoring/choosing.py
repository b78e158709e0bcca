"""What a restore is asked to touch, and how to pair the state with the checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from xla_dcp.errors import CheckpointError
from xla_dcp.layout.rules import Layout, rules_of
from xla_dcp.state.names import KeyFinder, Keys, Rename, prefixes
from xla_dcp.tensors.adapters import Destination

Init = Callable[[str, torch.Tensor], torch.Tensor | None]


@dataclass
class Matching:
    strict: bool
    rename: Rename
    destination: Destination
    keys: Keys = None
    exclude: Keys = None
    optional: Keys = None
    init: Init | None = None
    layout: Layout = None

    def __post_init__(self) -> None:
        self.layout = self.rules = rules_of(self.layout)
        if self.init is not None and not callable(self.init):
            raise CheckpointError("init= takes a function of a key and a meta tensor")
        # A manager may try several steps.
        for name in ("keys", "exclude", "optional"):
            if isinstance(keys := getattr(self, name), Iterator):
                setattr(self, name, list(keys))


class Chosen:
    """`keys`, `exclude` and `optional`, over the names of one state and one checkpoint."""

    def __init__(self, matching: Matching, names: Iterable[str]) -> None:
        is_used = (matching.keys, matching.exclude, matching.optional) != (None, None, None)
        finder = KeyFinder(dict.fromkeys(names) if is_used else ())
        kept, idle = finder.find_all(matching.keys)
        self._kept = None if matching.keys is None else kept
        self._excluded, idle_too = finder.find_all(matching.exclude)
        self._optional, _ = finder.find_all(matching.optional)
        self.idle = [f"keys= has {x}" for x in idle] + [f"exclude= has {x}" for x in idle_too]
        self._above_kept, self._above_excluded = _above(kept), _above(self._excluded)

    def add(self, keys: set[str], *, excluded: bool, optional: bool) -> None:
        if excluded:
            self._excluded |= keys
            self._above_excluded |= _above(keys)
        if optional:
            self._optional |= keys

    def skips(self, key: str) -> bool:
        """Whether the key, and all that lies under it, keeps its value."""
        is_kept = self._kept is None or key in self._above_kept or _lies_in(key, self._kept)
        return not is_kept or self.excludes(key)

    def divides(self, key: str) -> bool:
        """Whether it may skip some of what lies under the key."""
        is_whole = self._kept is None or _lies_in(key, self._kept)
        return not is_whole or key in self._above_excluded

    def excludes(self, key: str) -> bool:
        return _lies_in(key, self._excluded)

    def is_optional(self, key: str) -> bool:
        return _lies_in(key, self._optional)


def _lies_in(key: str, names: set[str]) -> bool:
    return bool(names) and not names.isdisjoint(prefixes(key))


def _above(names: set[str]) -> set[str]:
    return {prefix for name in names for prefix in prefixes(name.rpartition(".")[0])}
