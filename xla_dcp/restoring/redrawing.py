"""Editing a copy of a checkpoint's header, while layout rules replace its tensors."""

from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from xla_dcp.foreign.stock_reader import StockCheckpoint
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.header import Entry, Node, Step
from xla_dcp.format.remade import RemadeCheckpoint
from xla_dcp.format.tree import Tree, step_text
from xla_dcp.geometry.mosaics import Mosaic

Place = tuple[int, ...]


class Draft:
    """What is taken out stays readable through `saved`, and `stored` never changes."""

    def __init__(self, stored: Checkpoint) -> None:
        self.stored, self.notes = stored, dict(stored.header.notes)
        self.saved = {tree.node.key: tree for tree in stored.tree.walk() if tree.is_leaf}
        self.parents = {x: tree for tree in stored.tree.walk() for x in tree.children.values()}
        self.places: dict[Tree, Place] = _places(stored)
        self.ties: dict[str, list[str]] = {}
        """For each saved key, all that share its data."""
        for key, entry in stored.entries.items():
            self.ties[key] = self.ties.setdefault(entry.tied_to or key, [])
            self.ties[key].append(key)
        self._children: dict[Tree, dict[Step, Tree]] = {}
        self._entries = dict(stored.entries)
        self._remade: dict[str, Mosaic] = {}
        self._copies: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._moments: set[str] = set()
        self._untied: set[str] = set()

    def children(self, tree: Tree) -> dict[Step, Tree]:
        if tree not in self._children:
            self._children[tree] = dict(tree.children)
        return self._children[tree]

    def leaves_under(self, tree: Tree) -> list[str]:
        return [node.key for node in self._nodes(tree) if node.kind == "leaf"]

    def remove(self, tree: Tree) -> None:
        self.children(self.parents[tree]).pop(tree.node.path[-1])
        for key in tree.leaf_keys():
            del self._entries[key]

    def add(self, parent: Tree, step: Step, like: Node, place: Place) -> Tree:
        """A container or a leaf of `like`'s kind. A leaf must be given its contents next."""
        key = f"{parent.node.key}.{step_text(step)}" if parent.node.path else step_text(step)
        # A saved key may still be there under this name, and go elsewhere by `rename=`.
        while step in self.children(parent) or key in self._entries:
            step, key = f"{step_text(step)}'", f"{key}'"
        tree = Tree(replace(like, path=(*parent.node.path, step), key=key))
        self.children(parent)[step], self.parents[tree], self.places[tree] = tree, parent, place
        return tree

    def add_copy(self, parent: Tree, step: Step, tree: Tree) -> None:
        new = self.add(parent, step, tree.node, self.places[tree])
        if tree.is_leaf:
            self.set_copy(new.node.key, self.stored.entries[tree.node.key], may_tie=True)
        for inner, child in tree.children.items():
            self.add_copy(new, inner, child)

    def set_tensor(self, key: str, like: Entry, mosaic: Mosaic, *, is_moment: bool = False) -> None:
        self._moments.update([key] * is_moment)
        shape = mosaic.shape
        self._entries[key] = replace(like, key=key, shape=shape, grid=None, at=0, order=())
        self._remade[key] = mosaic

    def set_copy(self, key: str, entry: Entry, *, may_tie: bool) -> None:
        self._entries[key], self._copies[key] = replace(entry, key=key), entry.key
        self._untied.update(() if may_tie else [key])

    def set_value(self, tree: Tree, value: Any) -> None:
        self.remove(tree)
        leaf = Node((), "leaf", "")
        key = self.add(self.parents[tree], tree.node.path[-1], leaf, self.places[tree]).node.key
        self._entries[key], self._values[key] = Entry(key, "value", shape=(0,)), value

    def finish(self) -> RemadeCheckpoint:
        entries = self._retied(sorted(self._entries.values(), key=self._reading_order()))
        nodes = self._nodes(self.stored.tree) or [self.stored.tree.node]
        header = replace(self.stored.header, entries=entries, nodes=nodes, notes=self.notes)
        view = RemadeCheckpoint(self.stored, header, self._remade, self._copies, self._values)
        view.moments = self._moments
        return view

    def _nodes(self, tree: Tree) -> list[Node]:
        """Empty for a container that has lost all that it held."""
        children = list(self._children.get(tree, tree.children).values())
        is_numbered = all(type(child.node.path[-1]) is int for child in children)
        if tree in self._children and tree.is_dict and not is_numbered:
            children.sort(key=self.places.__getitem__)
        below = [node for child in children for node in self._nodes(child)]
        return [tree.node, *below] if below or not tree.children else []

    def _reading_order(self) -> Any:
        """As saved, so that tensors which share records are read together."""
        order = {key: number for number, key in enumerate(self.stored.entries)}

        def position(entry: Entry) -> int:
            if (mosaic := self._remade.get(entry.key)) is None:
                return order.get(self._copies.get(entry.key, entry.key), -1)
            return min(map(order.__getitem__, mosaic.keys), default=-1)

        return position

    def _retied(self, entries: Sequence[Entry]) -> list[Entry]:
        """Keys are tied if they show the same boxes of tensors that were."""
        stored, firsts, result = self.stored.entries, dict[Hashable, str](), []
        for entry in entries:
            key = first = entry.key
            if entry.is_tensor and key not in self._untied:
                mosaic = self._remade.get(key)
                olds = [self._copies.get(key, key)] if mosaic is None else mosaic.keys
                roots = {old: stored[old].tied_to or old for old in olds}
                data = tuple(roots.values()) if mosaic is None else mosaic.of(roots)
                first = firsts.setdefault(data, key) if roots else key
            tied_to = None if first == key else first
            result.append(entry if entry.tied_to == tied_to else replace(entry, tied_to=tied_to))
        return result


def _places(checkpoint: Checkpoint) -> dict[Tree, Place]:
    """The order of the state that was saved. Stock DCP keeps it only in its planner's data."""
    paths = checkpoint.metadata.planner_data if isinstance(checkpoint, StockCheckpoint) else None
    listed = {key: n for n, key in enumerate(paths)} if isinstance(paths, dict) else {}
    trees = list(checkpoint.tree.walk())
    places = {x: (listed.get(x.node.key, len(listed) + n),) for n, x in enumerate(trees)}
    for tree in reversed(trees):
        places[tree] = min(map(places.__getitem__, tree.children.values()), default=places[tree])
    return dict(places)
