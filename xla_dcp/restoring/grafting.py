"""The optimizer state of a weight that rules have made, from that of the weights in it."""

import math
from collections.abc import Mapping

from xla_dcp.errors import name_some
from xla_dcp.format.header import Step
from xla_dcp.format.tree import Tree
from xla_dcp.layout.table import Item
from xla_dcp.restoring.doubts import Doubts
from xla_dcp.restoring.redrawing import Draft

# Only their names tell these from the moments of a parameter that has no dimensions.
_SCALARS = ("step", "mu_product", "eta", "mu")


class Grafter:
    def __init__(self, draft: Draft, doubts: Doubts) -> None:
        self._draft, self._doubts, self._entries = draft, doubts, draft.stored.entries

    def graft(
        self, parent: Tree, step: Step, item: Item, trees: Mapping[str, Tree | None], unit: str = ""
    ) -> Tree:
        """`trees` go by weight. `unit` is what to exclude, if that is not the result itself."""
        found = {key: tree for key, tree in trees.items() if tree is not None}
        first = next(iter(found.values()))
        new = self._draft.add(parent, step, first.node, item.place)
        key, unit = new.node.key, unit or new.node.key
        forms = {tree and (tree.node.kind, frozenset(tree.children)) for tree in trees.values()}
        why = ""
        if len(forms) > 1:
            why = f"the parts of {item.name!r} do not all have such state as {first.node.key!r}"
        elif first.node.kind in ("subclass", "array"):
            why = f"{first.node.key!r} is quantised or packed, so it cannot follow {item.name!r}"
        if not first.is_leaf:
            for inner in first.children:
                own = {k: x.children[inner] for k, x in found.items() if inner in x.children}
                self.graft(new, inner, item, {k: own.get(k) for k in trees}, unit)
        elif why:
            self._draft.set_copy(key, self._entries[first.node.key], may_tie=False)
        else:
            why = self._fill(key, item, {k: x.node.key for k, x in found.items()}, unit)
        if why:
            self._doubts.refuse(self._draft.leaves_under(new), unit, why)
        return new

    def _fill(self, key: str, item: Item, olds: Mapping[str, str], unit: str) -> str:
        """`olds` are the saved keys, by weight. Return why they cannot be mapped, if so."""
        entries = {weight: self._entries[old] for weight, old in olds.items()}
        first, *others = entries.values()
        is_alike = all((x.kind, x.dtype) == (first.kind, first.dtype) for x in others)
        fits = all(x.shape == self._entries[weight].shape for weight, x in entries.items())
        is_count = not first.shape and first.key.rpartition(".")[2] in _SCALARS
        if first.kind == "tensor" and is_alike and fits and not is_count:
            self._draft.set_tensor(key, first, item.mosaic.of(olds), is_moment=True)
            return ""
        self._draft.set_copy(key, first, may_tie=False)
        if not is_alike:
            return f"{name_some(olds.values(), 5)} differ in type, so cannot follow {item.name!r}"
        for weight, x in entries.items():
            if x.kind != "value" and (x.kind != "tensor" or math.prod(x.shape) != 1 or x.shape[1:]):
                return (
                    f"{x.key!r} is {list(x.shape)} for a parameter of "
                    f"{list(self._entries[weight].shape)}, so it cannot follow {item.name!r}"
                )
        if others:
            self._doubts.require_alike(key, unit, list(olds.values()))
        return ""
