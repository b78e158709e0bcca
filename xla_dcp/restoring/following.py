"""Giving a saved optimizer the parameters that layout rules have made, each with its state."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import msgspec
from more_itertools import flatten, is_sorted, map_reduce

from xla_dcp.format.header import Step
from xla_dcp.format.tree import Tree
from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout.table import Item
from xla_dcp.restoring.doubts import Doubts
from xla_dcp.restoring.grafting import Grafter
from xla_dcp.restoring.loader import ON_CPU, Loader
from xla_dcp.restoring.optimizers import is_saved_optimizer, named_optimizers
from xla_dcp.restoring.pairing import SavedParameter, saved_parameters
from xla_dcp.restoring.parameters import Groups, Weights, plain, sources_of
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.redrawing import Draft
from xla_dcp.state.names import SavedNames, prefixes
from xla_dcp.state.optimizers import NOTES_KEY, Named

_SECTIONS = ("state", "param_groups")
_LISTS = ("params", "param_names")


@dataclass(eq=False)
class _Parameter:
    """One in the new layout."""

    items: list[Item]
    """Several if they are tied, and none if its weight is not known."""
    first: SavedParameter
    sources: dict[str, SavedParameter | None]
    """For each weight that rules have put into it, the parameter that that was."""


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
    def __init__(self, reading: Reading, draft: Draft, doubts: Doubts, weights: Weights) -> None:
        self._reading, self._draft, self._doubts, self._weights = reading, draft, doubts, weights
        self._entries, self._named = draft.stored.entries, named_optimizers(draft.stored)
        self._graft, self._gone = Grafter(draft, doubts).graft, weights.gone

    def follow_all(self, names: SavedNames) -> None:
        for tree in self._draft.stored.tree.walk() if self._gone else ():
            if is_saved_optimizer(tree):
                key = tree.node.key
                self._follow(tree, self._weights.live_groups(key and names.new_name(key)))
            elif tree.is_dict and _is_flat(tree):
                self._follow_flat(tree)
        if self._named:
            self._draft.notes[NOTES_KEY] = msgspec.to_builtins(self._named)

    def _follow(self, tree: Tree, live: Groups | None) -> None:
        key, groups = tree.node.key, self._read_groups(tree.children["param_groups"])
        old = saved_parameters(tree, groups, self._named.get(key))
        is_unnamed = not any(one.keys or one.name is not None for one in old)
        if not any(one.keys for one in old):
            self._find_keys(tree, old, live)
        for one in old:
            one.keys = list(dict.fromkeys(map(self._weights.saved_key, one.keys)))
        if self._gone.isdisjoint(flatten(one.keys for one in old)):
            return
        self._refuse_what_spans(tree, old)
        new = [*self._kept(old), *self._made_from(old)]
        is_one_for_one = len({x.first for x in new}) == len(new) == len(old)
        new = self._in_order(old, new, live, is_one_for_one)
        for one in old:
            if one.state is not None:
                self._draft.remove(one.state)
        numbers = self._numbers(tree, old, new, is_one_for_one)
        listed = [self._add(tree, *pair) for pair in zip(new, numbers, strict=True)]
        lists = self._list(tree, groups, listed)
        noted = {str(one.number): (one.place, [*one.keys]) for one in listed}
        self._named[key] = Named(self._named[key].kind if key in self._named else "", noted)
        if is_unnamed and not (is_one_for_one and live):
            self._doubts.caution(
                lists,
                f"{key!r} was saved without names, so layout rules take it to have had its "
                f"parameters in the order of {'the state' if live else 'the saved weights'}",
            )
        if not (is_one_for_one or live or isinstance(old[0].number, str)):
            self._doubts.reordered |= dict.fromkeys(lists, key)

    def _follow_flat(self, tree: Tree) -> None:
        steps = [step for step in tree.children if isinstance(step, str)]
        settings = (x.removeprefix("param_groups.") for x in steps if x.startswith("param_groups."))
        names = list(dict.fromkeys(setting.rpartition(".")[0] for setting in settings))
        old = {name: SavedParameter(name, {}, 0, [], name, None) for name in names}
        self._find_keys(tree, list(old.values()), None)
        parts = defaultdict[str, dict[tuple[str, str], Tree]](dict)
        for step in steps:
            section, _, rest = step.partition(".")
            name = next((x for x in prefixes(rest) if x in old), None)
            if section in _SECTIONS and name and self._gone.intersection(old[name].keys):
                parts[name][section, rest[len(name) :]] = tree.children[step]
                self._draft.remove(tree.children[step])
        for made in self._made_from(list(old.values())):
            own = {key: parts[one.number] if one else {} for key, one in made.sources.items()}
            for section, end in dict.fromkeys(flatten(own.values())):
                trees = {key: slots.get((section, end)) for key, slots in own.items()}
                step = f"{section}.{self._name(made)}{end}"
                self._graft(tree, step, made.items[0], trees, tree.node.key)

    def _find_keys(self, tree: Tree, old: Sequence[SavedParameter], live: Groups | None) -> None:
        """For an optimizer of which the checkpoint has not noted them."""
        shapes, key = list(map(self._shape_of, old)), tree.node.key
        changed = {self._entries[weight].shape for weight in self._gone}
        if all(one.name is not None for one in old):
            keys = self._weights.by_name([one.name or "" for one in old], shapes, live)
            why = f"the names in {key!r} fit several modules, which the rules treat differently"
        elif None in shapes or not changed.isdisjoint(shapes):
            groups = map_reduce(old, lambda one: id(one.group), self._shape_of)
            keys = self._weights.by_position(list(groups.values()), live)
            why = f"{key!r} was saved without names, and its shapes do not tell whose state it has"
        else:
            return
        if keys is None:
            advice = "; the optimizer itself, and its module, in a restore's state may tell"
            self._doubts.refuse(tree.leaf_keys(), key, why + advice * (live is None))
        for one, found in zip(old, keys or (), strict=False):
            one.keys = self._draft.ties.get(found, [found]) if found else []

    def _shape_of(self, one: SavedParameter) -> Shape | None:
        entries = map(self._entries.__getitem__, one.state.leaf_keys() if one.state else ())
        shapes = {entry.shape for entry in entries if entry.is_tensor and entry.shape}
        # That of a low-rank or flat moment is no weight's.
        return shapes.pop() if len(shapes) == 1 and shapes <= self._weights.shapes else None

    def _kept(self, old: Sequence[SavedParameter]) -> Iterator[_Parameter]:
        for one in old:
            keys = [key for key in one.keys if key in self._weights.saved]
            if not keys or not self._gone.issuperset(keys):
                yield _Parameter(
                    [self._weights.saved[k] for k in keys if k not in self._gone], one, {}
                )

    def _made_from(self, old: Sequence[SavedParameter]) -> Iterator[_Parameter]:
        owners = {key: one for one in old for key in one.keys}
        items = dict.fromkeys(item for key in owners for item in self._weights.heirs.get(key, ()))

        def identity(item: Item) -> Hashable:
            numbers = {key: str(id(owners.get(key))) for key in sources_of(item)}
            return item.mosaic.of(numbers), *numbers.values()

        for tied in map_reduce(items, identity).values():
            sources = {key: owners.get(key) for key in sources_of(tied[0])}
            yield _Parameter(tied, next(filter(None, sources.values())), sources)

    def _in_order(
        self,
        old: Sequence[SavedParameter],
        new: list[_Parameter],
        live: Groups | None,
        is_one_for_one: bool,
    ) -> list[_Parameter]:
        """The order that the new optimizer has, or is likeliest to have."""
        was, saved = {one: n for n, one in enumerate(old)}, self._weights.saved
        new = sorted(new, key=lambda one: (was[one.first], [x.place for x in one.items]))
        if is_one_for_one:
            return new
        if live is not None:
            now = {item: n for n, item in enumerate(flatten(live))}
            return sorted(
                new, key=lambda one: min([len(now), *(now[x] for x in one.items if x in now)])
            )
        groups = {id(one.group): n for n, one in enumerate(old)}
        places = [
            (groups[id(x.group)], [saved[k].place for k in x.keys if k in saved]) for x in old
        ]
        if all(own for _, own in places) and is_sorted((n, min(own)) for n, own in places):
            position = self._weights.position
            new.sort(key=lambda one: (groups[id(one.first.group)], min(map(position, one.items))))
        return new

    def _numbers(
        self, tree: Tree, old: Sequence[SavedParameter], new: list[_Parameter], is_one_for_one: bool
    ) -> list[Any]:
        if isinstance(old[0].number, str):
            return [self._name(one) if one.sources else one.first.number for one in new]
        if is_one_for_one:
            return [one.first.number for one in new]
        state = tree.children.get("state")
        if tree.children.keys() <= {*_SECTIONS} and not (state and self._draft.children(state)):
            return list(range(len(new)))
        # What it keeps beside its parameters' state may refer to the saved numbers.
        unused = count(1 + max((x.number for x in old if type(x.number) is int), default=-1))
        return [next(unused) if one.sources else one.first.number for one in new]

    def _add(self, tree: Tree, new: _Parameter, number: Any) -> SavedParameter:
        first, keys = new.first, [self._weights.keys[item] for item in new.items]
        trees = {key: one.state if one else None for key, one in new.sources.items()}
        if not new.sources:
            if first.state is not None:
                self._draft.add_copy(tree.children["state"], number, first.state)
            return replace(first, number=number, keys=keys or first.keys)
        if any(trees.values()):
            state = self._graft(tree.children["state"], number, new.items[0], trees)
            if len({id(one.group) for one in new.sources.values() if one}) > 1:
                self._doubts.caution(
                    self._draft.leaves_under(state),
                    f"layout rules join parameters from different groups of {tree.node.key!r}; "
                    "each result is in the group of its first part, and has that group's settings",
                )
        return replace(first, number=number, keys=keys, name=first.name and self._name(new))

    def _name(self, made: _Parameter) -> str:
        """Within its module, as the optimizer calls the first weight in it."""
        name, olds = plain(made.first.name or ""), map(plain, made.first.keys)
        module = next((old[: -len(name)] for old in olds if name and old.endswith(name)), "")
        keys = [
            plain(self._weights.keys[item]) for item in sorted(made.items, key=lambda x: x.place)
        ]
        return next((key for key in keys if key.startswith(module)), keys[0]).removeprefix(module)

    def _refuse_what_spans(self, tree: Tree, old: Sequence[SavedParameter]) -> None:
        """State that is kept by position, for all parameters at once, as LBFGS's is."""
        own = {key for one in old if one.state for key in one.state.leaf_keys()}
        weights = (self._entries.get(one.keys[0]) for one in old if one.keys)
        total = sum(math.prod(entry.shape) for entry in weights if entry)
        for key in tree.leaf_keys():
            entry = self._entries[key]
            is_weight = key in self._weights.saved and (key in self._gone or not tree.node.path)
            is_flat = len(old) > 1 and entry.shape == (total,)
            is_loose = key not in own and not is_weight and math.prod(entry.shape) > 1
            if entry.is_tensor and (is_flat or is_loose):
                why = f"{key!r} belongs to no one parameter, so it cannot follow the layout rules"
                self._doubts.refuse(tree.children["param_groups"].leaf_keys(), tree.node.key, why)
                return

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

    def _list(
        self, tree: Tree, groups: list[dict[str, Any]], new: list[SavedParameter]
    ) -> list[str]:
        """Give the groups their new members, and return the keys that hold those."""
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
        return [leaf.node.key for leaf, _ in edits]
