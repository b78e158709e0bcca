"""Finding a target's key among the saved ones, across wrappers and renames."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from xla_dcp.errors import CheckpointError, StateMismatchError
from xla_dcp.format.tree import Tree

Rename = Mapping[str, str] | Callable[[str], str] | None
Keys = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None

WRAPPERS = frozenset(
    {
        "_orig_module",
        "_orig_mod",
        "_fsdp_wrapped_module",
        "_fpw_module",
        "_checkpoint_wrapped_module",
    }
)
# DDP's is also an ordinary name for a submodule, so it is tried only after the others.
WRAPPERS_AND_DDP = WRAPPERS | {"module"}


def unwrapped(key: str, wrappers: frozenset[str] = WRAPPERS) -> str:
    *parents, last = key.split(".")
    return ".".join([*(part for part in parents if part not in wrappers), last])


def prefixes(key: str) -> Iterator[str]:
    """The key, and then each shorter one that it lies under, down to the empty one."""
    while key:
        yield key
        key = key.rpartition(".")[0]
    yield ""


class SavedNames:
    def __init__(self, root: Tree, rename: Rename, given: Mapping[str, str] | None = None) -> None:
        """`given` has the names of some keys, in place of what `rename` would make of them."""
        if isinstance(rename, Mapping):
            rename = {old.rstrip("."): new.rstrip(".") for old, new in rename.items()}
        elif not (rename is None or callable(rename)):
            raise CheckpointError("rename= takes a dict or a function, from saved key to new key")
        self.root, self._rename, self._given = root, rename, given or {}
        self.exact: dict[str, Tree] = {}
        for tree in root.walk():
            if tree is not root:
                self._add(tree)

    def find(self, key: str | None) -> Tree | None:
        if key is None:
            return self.root
        if key in self.exact:
            return self.exact[key]
        for wrappers, index in self._unwrapped:
            if len(candidates := index.get(unwrapped(key, wrappers), [])) == 1:
                return candidates[0]
        return None

    def new_name(self, key: str) -> str:
        if self._rename is None or key in self._given:
            return self._given.get(key, key)
        if callable(self._rename):
            return self._rename(key) or key
        for name in (key, unwrapped(key), unwrapped(key, WRAPPERS_AND_DDP)):
            for old in prefixes(name):
                if old in self._rename:
                    return ".".join(filter(None, (self._rename[old], name[len(old) :].lstrip("."))))
        return key

    def _add(self, tree: Tree) -> None:
        try:
            name = self.new_name(tree.node.key)
        except (LookupError, ValueError):
            # A user's function is written for the keys of leaves, not for their prefixes.
            if tree.is_leaf:
                raise
            name = tree.node.key
        other = self.exact.setdefault(name, tree)
        is_renamed, was_renamed = name != tree.node.key, name != other.node.key
        if other is not tree and tree.is_leaf and other.is_leaf and is_renamed and was_renamed:
            raise StateMismatchError(
                f"rename= turns both {other.node.key!r} and {tree.node.key!r} into {name!r}"
            )
        # What the user has given a name takes it from what was saved under that name.
        if (is_renamed, tree.is_leaf) > (was_renamed, other.is_leaf):
            self.exact[name] = tree

    @cached_property
    def _unwrapped(self) -> list[tuple[frozenset[str], dict[str, list[Tree]]]]:
        levels = []
        for wrappers in (WRAPPERS, WRAPPERS_AND_DDP):
            index: dict[str, list[Tree]] = {}
            for name, tree in self.exact.items():
                index.setdefault(unwrapped(name, wrappers), []).append(tree)
            levels.append((wrappers, index))
        return levels


class KeyFinder:
    """Finds what `keys=` and its kin mean among some dotted names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._under: dict[bool, dict[str, list[str]]] = {}

    def find_all(self, keys: Keys) -> tuple[set[str], list[str]]:
        """The names that `keys` picks, and its items that pick none."""
        chosen, idle = set[str](), []
        for wanted in [keys] if isinstance(keys, str | re.Pattern) else keys or ():
            chosen.update(found := self._find(wanted))
            idle += [] if found else [repr(wanted)]
        return chosen, idle

    def _find(self, wanted: str | re.Pattern[str]) -> list[str]:
        if isinstance(wanted, re.Pattern):
            return [name for name in self._names if wanted.search(name)]
        if not isinstance(wanted, str):
            raise CheckpointError(f"keys are strings or compiled patterns, not {wanted!r}")
        # Text that names a key is never taken for a pattern, whatever characters it has.
        for unwraps in (False, True):
            if found := self._index(unwraps).get(wanted.rstrip(".")):
                return found
        if not set("*?[").intersection(wanted):
            return []
        pattern = re.compile(fnmatch.translate(wanted))
        return [n for n in self._names if pattern.match(n) or pattern.match(unwrapped(n))]

    def _index(self, unwraps: bool) -> dict[str, list[str]]:
        if unwraps not in self._under:
            index = self._under[unwraps] = {}
            for name in self._names:
                for prefix in prefixes(unwrapped(name) if unwraps else name):
                    index.setdefault(prefix, []).append(name)
        return self._under[unwraps]


def select(root: Tree, keys: Keys, uri: str) -> set[str] | None:
    """The dotted names that `keys` picks, containers included, or None for all."""
    if keys is None:
        return None
    chosen, idle = KeyFinder(t.node.key for t in root.walk() if t is not root).find_all(keys)
    if idle:
        tops = ", ".join(repr(tree.node.key) for tree in list(root.children.values())[:20])
        raise StateMismatchError(f"no key in {uri} matches {idle[0]}; it holds {tops}")
    return chosen
