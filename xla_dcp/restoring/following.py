"""Giving a saved optimizer the parameters that layout rules have made, each with its state."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import msgspec
from more_itertools import map_reduce, unique_everseen

from xla_dcp.errors import name_some
from xla_dcp.format.header import Step
from xla_dcp.format.tree import Tree
from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout.table import Item
from xla_dcp.restoring.doubts import Doubts
from xla_dcp.restoring.loader import ON_CPU, Loader
from xla_dcp.restoring.optimizers import is_saved_optimizer, named_optimizers
from xla_dcp.restoring.owners_of_state import keys_by_name, keys_by_shape
from xla_dcp.restoring.pairing import SavedParameter, saved_parameters
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.redrawing import Draft
from xla_dcp.state.names import WRAPPERS_AND_DDP, prefixes, unwrapped
from xla_dcp.state.optimizers import NOTES_KEY, Named

_SECTIONS = ("state", "param_groups")
_LISTS = ("params", "param_names")
# Only their names tell these from the moments of a parameter that has no dimensions.
_SCALARS = ("step", "mu_product", "eta", "mu")


@dataclass
class _Made:
    """A parameter that rules have made, and for each weight in it, the parameter that that was."""

    items: list[Item]
    """Several, if they are tied."""
    sources: dict[str, SavedParameter | None]

    @property
    def first(self) -> SavedParameter:
        return next(filter(None, self.sources.values()))


def belongs_to_optimizer(tree: Tree, step: Step) -> bool:
    """`get_state_dict` can flatten an optimizer, into keys such as "state.fc.weight.exp_avg"."""
    section, dot, _ = str(step).partition(".")
    if section not in _SECTIONS:
        return False
    return _is_flat(tree) if dot else is_saved_optimizer(tree)


def _is_flat(tree: Tree) -> bool:
    # Its groups come last, so this seldom looks far.
    return any(str(step).startswith("param_groups.") for step in reversed(tree.children))


class Follower:
    def __init__(
        self,
        reading: Reading,
        draft: Draft,
        doubts: Doubts,
        saved: Mapping[str, Item],
        keys: Mapping[Item, str],
    ) -> None:
        """`saved` has the weights by saved key, and `keys` the keys of those that there are now."""
        self._reading, self._draft, self._doubts = reading, draft, doubts
        self._saved, self._keys, self._entries = saved, keys, draft.stored.entries
        self._named = named_optimizers(draft.stored)
        self._unwrapped = {unwrapped(key, WRAPPERS_AND_DDP): key for key in saved}
        self._gone = {key for key, item in saved.items() if item not in keys}
        self._heirs = defaultdict[str, list[Item]](list)
        for item in keys:
            for key in _sources(item) if item is not saved[item.first] else ():
                self._heirs[key].append(item)

    def follow_all(self) -> None:
        for tree in self._draft.stored.tree.walk() if self._gone else ():
            if is_saved_optimizer(tree):
                self._follow(tree)
            elif tree.is_dict and _is_flat(tree):
                self._follow_flat(tree)
        if self._named:
            self._draft.notes[NOTES_KEY] = msgspec.to_builtins(self._named)

    def _follow(self, tree: Tree) -> None:
        key, top = tree.node.key, tree.children["param_groups"]
        groups = self._read_groups(top)
        old = saved_parameters(tree, groups, self._named.get(key))
        is_noted = any(one.keys for one in old) or self._find_keys(tree, old)
        for one in old:
            one.keys = list(dict.fromkeys(map(self._saved_key, one.keys)))
        touched = [one for one in old if self._gone.intersection(one.keys)]
        if not touched:
            return
        self._refuse_what_spans(tree, old)
        kept = [one for one in old if not one.keys or not self._gone.issuperset(one.keys)]
        for one in set(touched).difference(kept):
            if one.state is not None:
                self._draft.remove(one.state)
        numbers = count(1 + max((x.number for x in old if type(x.number) is int), default=-1))
        free = {one.number for one in touched}.difference(one.number for one in kept)
        made = [self._add(tree, one, numbers, free) for one in self._made_from(old)]
        new = [replace(one, keys=[k for k in one.keys if k not in self._gone]) for one in kept]
        new = sorted(new + made, key=self._order)
        self._list(tree, groups, new)
        if is_noted or key in self._named:
            was = self._named.get(key, Named("", {}))
            noted = {str(one.number): (one.place, [*one.keys] * is_noted) for one in new}
            self._named[key] = Named(was.kind, noted)

    def _follow_flat(self, tree: Tree) -> None:
        steps = [step for step in tree.children if isinstance(step, str)]
        settings = (x.removeprefix("param_groups.") for x in steps if x.startswith("param_groups."))
        names = list(dict.fromkeys(setting.rpartition(".")[0] for setting in settings))
        old = {
            name: SavedParameter(name, {}, 0, keys, name, None)
            for name, keys in zip(names, keys_by_name(names, self._saved), strict=True)
        }
        parts = defaultdict[str, dict[tuple[str, str], Tree]](dict)
        for step in steps:
            section, _, rest = step.partition(".")
            name = next((x for x in prefixes(rest) if x in old), None)
            if section in _SECTIONS and name and self._gone.intersection(old[name].keys):
                parts[name][section, rest[len(name) :]] = tree.children[step]
                self._draft.remove(tree.children[step])
        for made in self._made_from(list(old.values())):
            own = {key: parts[one.number] if one else {} for key, one in made.sources.items()}
            for section, end in dict.fromkeys(slot for slots in own.values() for slot in slots):
                trees = {key: slots.get((section, end)) for key, slots in own.items()}
                step = f"{section}.{self._name(made)}{end}"
                self._graft(tree, step, made.items[0], trees, tree.node.key)

    def _made_from(self, old: Sequence[SavedParameter]) -> Iterator[_Made]:
        owners = {key: one for one in old for key in one.keys}
        items = dict.fromkeys(item for key in owners for item in self._heirs.get(key, ()))

        def identity(item: Item) -> Hashable:
            numbers = {key: str(id(owners.get(key))) for key in _sources(item)}
            return item.mosaic.of(numbers), *numbers.values()

        for tied in map_reduce(items, identity).values():
            yield _Made(tied, {key: owners.get(key) for key in _sources(tied[0])})

    def _add(
        self, tree: Tree, made: _Made, numbers: Iterator[int], free: set[Any]
    ) -> SavedParameter:
        first, item, name = made.first, made.items[0], self._name(made)
        if isinstance(number := first.number, str):
            number = name
        elif number in free and len(made.sources) == len(self._heirs[item.first]) == 1:
            free.remove(number)
        else:
            number = next(numbers)
        trees = {key: one.state if one else None for key, one in made.sources.items()}
        state = None
        if any(trees.values()):
            state = self._graft(tree.children["state"], number, item, trees)
        if state and len({id(one.group) for one in made.sources.values() if one}) > 1:
            self._doubts.caution(
                self._draft.leaves_under(state),
                f"layout rules join parameters from different groups of {tree.node.key!r}; each "
                "result is in the group of its first part, and has that group's settings",
            )
        keys = [self._keys[one] for one in made.items]
        return SavedParameter(number, first.group, first.place, keys, first.name and name, state)

    def _graft(
        self, parent: Tree, step: Step, item: Item, trees: Mapping[str, Tree | None], unit: str = ""
    ) -> Tree:
        """Make one part of a parameter's state, from that part of each weight's."""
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
                self._graft(new, inner, item, {k: own.get(k) for k in trees}, unit)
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
            self._draft.set_tensor(key, first, item.mosaic.of(olds))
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

    def _name(self, made: _Made) -> str:
        """Within its module, as the optimizer calls the first weight in it."""
        key, first = unwrapped(self._keys[made.items[0]], WRAPPERS_AND_DDP), made.first
        name = unwrapped(first.name or "", WRAPPERS_AND_DDP)
        olds = (unwrapped(old, WRAPPERS_AND_DDP) for old in first.keys)
        module = next((old[: -len(name)] for old in olds if name and old.endswith(name)), "")
        return key.removeprefix(module)

    def _order(self, one: SavedParameter) -> tuple[float, ...]:
        """That of the weights, which is the best guess at the new optimizer's."""
        return min((self._draft.place_of(key) for key in one.keys), default=(math.inf,))

    def _saved_key(self, key: str) -> str:
        """A module's state dict may leave out wrappers that its parameters' names have."""
        is_saved = key in self._saved
        return key if is_saved else self._unwrapped.get(unwrapped(key, WRAPPERS_AND_DDP), key)

    def _find_keys(self, tree: Tree, old: Sequence[SavedParameter]) -> bool:
        """Return whether they had to be inferred, since the optimizer has no names either."""
        if all(one.name is not None for one in old):
            names = [one.name or "" for one in old]
            for one, keys in zip(old, keys_by_name(names, self._saved), strict=True):
                one.keys = keys
            return False
        groups = list(map_reduce(old, lambda one: id(one.group), self._shape_of).values())
        shapes = {shape for group in groups for shape in group}
        if None not in shapes and shapes.isdisjoint(self._entries[k].shape for k in self._gone):
            return False
        fits = list(filter(None, (keys_by_shape(groups, one) for one in self._modules())))
        key = tree.node.key
        if len({self._gone.isdisjoint(keys) for keys in fits}) != 1:
            why = f"{key!r} was saved without names, and its shapes do not tell whose state it has"
            self._doubts.refuse(tree.leaf_keys(), key, why)
            return False
        for one, found in zip(old, fits[0], strict=True):
            one.keys = self._draft.ties[found]
        if not self._gone.isdisjoint(k for one in old for k in one.keys):
            self._doubts.caution(
                tree.children["param_groups"].leaf_keys(),
                f"{key!r} was saved without names, so layout rules take its parameters to be in "
                "the order of the saved weights, as parameters() gives them",
            )
        return True

    def _shape_of(self, one: SavedParameter) -> Shape | None:
        entries = map(self._entries.__getitem__, one.state.leaf_keys() if one.state else ())
        shapes = {entry.shape for entry in entries if entry.is_tensor and entry.shape}
        return shapes.pop() if len(shapes) == 1 else None

    def _modules(self) -> Iterator[dict[str, Shape]]:
        """The floating-point tensors of each saved dict, in order, with ties once."""
        draft = self._draft
        keys = sorted(self._saved.keys() & self._entries.keys(), key=lambda k: self._saved[k].place)
        for own in map_reduce(keys, lambda key: draft.parents[draft.saved[key]]).values():
            entries = map(
                self._entries.__getitem__, unique_everseen(own, lambda k: draft.ties[k][0])
            )
            yield {x.key: x.shape for x in entries if "float" in x.dtype or "complex" in x.dtype}

    def _refuse_what_spans(self, tree: Tree, old: Sequence[SavedParameter]) -> None:
        """State that is kept by position, for all parameters at once, as LBFGS's is."""
        own = {key for one in old if one.state for key in one.state.leaf_keys()}
        weights = (self._entries.get(one.keys[0]) for one in old if one.keys)
        total = sum(math.prod(entry.shape) for entry in weights if entry)
        for key in tree.leaf_keys():
            entry = self._entries[key]
            is_foreign = key in self._saved and (key in self._gone or not tree.node.path)
            is_flat = len(old) > 1 and entry.shape == (total,)
            is_loose = key not in own and not is_foreign and math.prod(entry.shape) > 1
            if entry.is_tensor and (is_flat or is_loose):
                why = f"{key!r} belongs to no one parameter, so it cannot follow the layout rules"
                self._doubts.refuse([key], tree.node.key, why)

    def _read_groups(self, top: Tree) -> list[dict[str, Any]]:
        """Only their members, since the settings may need trust that the state has yet to give."""
        lists = (
            x for group in top.children.values() for s, x in group.children.items() if s in _LISTS
        )
        chosen = {x.node.key for x in (*lists, *(x for x in top.children.values() if x.is_leaf))}
        later = (early := Loader(self._reading)).subtree(top, ON_CPU, selected=chosen)
        early.run(quietly=True)
        groups = later()
        fits = isinstance(groups, list | tuple) and all(
            isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
        )
        return list(groups) if fits else []

    def _list(self, tree: Tree, groups: list[dict[str, Any]], new: list[SavedParameter]) -> None:
        members, changed = map_reduce(new, lambda one: id(one.group)), []
        for group in groups:
            own = members.get(id(group), [])
            lists = {"params": [x.number for x in own], "param_names": [x.name for x in own]}
            changed.append(group | {name: lists[name] for name in _LISTS if name in group})
        top = tree.children["param_groups"]
        edits: list[tuple[Tree, Any]] = [(top, changed)] * top.is_leaf
        for position, group in enumerate(changed if top.children else ()):
            own_tree = top.children[position]
            edits += [(own_tree, group)] * own_tree.is_leaf
            edits += [(x, group[str(s)]) for s, x in own_tree.children.items() if s in _LISTS]
        for leaf, value in edits:
            self._draft.set_value(leaf, value)
            if changed != groups:
                self._doubts.reordered[leaf.node.key] = tree.node.key


def _sources(item: Item) -> list[str]:
    return item.mosaic.keys or [item.first]
