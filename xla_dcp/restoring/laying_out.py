"""From a checkpoint and layout rules to one that seems to have been saved in the new layout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xla_dcp.format.header import Node, Step
from xla_dcp.format.tree import Tree
from xla_dcp.geometry.mosaics import Mosaic
from xla_dcp.layout import noting
from xla_dcp.layout.applying import apply_rules
from xla_dcp.layout.rules import Rule
from xla_dcp.layout.table import Item, Table
from xla_dcp.restoring.doubts import Doubts
from xla_dcp.restoring.following import Follower, belongs_to_optimizer
from xla_dcp.restoring.outlines import Outline
from xla_dcp.restoring.parameters import Weights
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.redrawing import Draft
from xla_dcp.state.names import Rename, SavedNames
from xla_dcp.state.rank_shards import shard_count


class LaidOut(NamedTuple):
    reading: Reading
    names: SavedNames
    doubts: Doubts


def lay_out(
    reading: Reading, rules: Sequence[Rule], outline: Outline, rename: Rename = None
) -> LaidOut:
    """Only optimizers' lists of parameters are read."""
    stored = reading.checkpoint
    draft, names, doubts = Draft(stored), SavedNames(stored.tree, rename), Doubts(reading)
    saved = {item.first: item for item in _items(draft, names)}
    table = Table(saved, draft.ties)
    apply_rules(rules, table, outline.shapes, stored.uri)
    noting.warn_of_repeats(noted := noting.noted_in(draft.notes), rules, stored.uri)
    draft.notes[noting.NOTES_KEY] = noting.noted_after(noted, rules)
    for key, item in saved.items():
        if item not in table.items:
            draft.remove(draft.saved[key])
    keys = {
        item: item.first if item is (old := saved[item.first]) else _add(draft, item, old)
        for item in table.items
    }
    Follower(reading, draft, doubts, Weights(draft, saved, keys, outline)).follow_all(names)
    view = draft.finish()
    given = {key: item.name for item, key in keys.items()}
    return LaidOut(reading.of(view), SavedNames(view.tree, rename, given), doubts)


def _items(draft: Draft, names: SavedNames) -> Iterator[Item]:
    """The saved tensors that are no optimizer's, under the names that `rename=` gives them."""
    name_of, pending = {tree: name for name, tree in names.exact.items()}, [draft.stored.tree]
    while pending:
        tree = pending.pop()
        key, place = tree.node.key, draft.places[tree]
        if tree.node.kind == "subclass" and tree in name_of:
            why = "is a tensor subclass, such as a quantised weight, whose parts no rule can map"
            yield Item(name_of[tree], Mosaic((), ()), "", place, key, why)
        elif not tree.is_leaf and tree.node.kind != "array":
            steps = reversed(tree.children)
            pending += (tree.children[s] for s in steps if not belongs_to_optimizer(tree, s))
        elif tree.is_leaf and tree in name_of and (entry := draft.stored.entries[key]).is_tensor:
            why = "was saved as each rank's own shard" if shard_count(entry) else ""
            kind = entry.dtype + " on meta" * (entry.kind == "meta")
            yield Item(name_of[tree], Mosaic.whole(key, entry.shape), kind, place, key, why)


def _add(draft: Draft, item: Item, first: Item) -> str:
    """Put it where it would have been saved, and return its key there."""
    source, entries = draft.saved[item.first], draft.stored.entries
    parent, steps = draft.parents[source], list[Step](source.node.path[-1:])
    if item.name != first.name or steps[0] in draft.children(parent):
        parent, steps = _place_for(draft, source, _before_rename(item.name, first))
    while len(steps) > 1:
        step = steps.pop(0)
        found = draft.children(parent).get(step)
        if found is not None and found.is_sequence and not draft.leaves_under(found):
            del draft.children(parent)[step]
            found = None
        if found is not None and not found.is_dict:
            steps = [".".join(map(str, [step, *steps]))]
        else:
            parent = found or draft.add(parent, step, Node((), "dict", ""), item.place)
    key = draft.add(parent, steps[0], source.node, item.place).node.key
    if item.mosaic == first.mosaic:
        draft.set_copy(key, entries[item.first], may_tie=True)
    else:
        draft.set_tensor(key, entries[item.first], item.mosaic)
    return key


def _before_rename(name: str, first: Item) -> str:
    """The tree keeps the saved keys, so take back what `rename=` did to the start of a name."""
    old, new = first.first.split("."), first.name.split(".")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    parts = name.split(".")
    return ".".join([*old, *parts[len(new) :]]) if parts[: len(new)] == new else name


def _place_for(draft: Draft, source: Tree, key: str) -> tuple[Tree, list[Step]]:
    """The nearest dict above the source that the key lies under, and the steps from there."""
    parent = draft.parents[source]
    while parent.node.path and not (parent.is_dict and key.startswith(f"{parent.node.key}.")):
        parent = draft.parents[parent]
    rest = key[len(parent.node.key) + 1 :] if parent.node.path else key
    # A module's state dict is flat, and a tree of parameters is not.
    steps = source.node.path[len(parent.node.path) :]
    is_nested = len(steps) > 1 and not any("." in str(step) for step in steps)
    return parent, [*rest.split(".")] if is_nested else [rest]
