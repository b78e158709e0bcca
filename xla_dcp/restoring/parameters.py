"""What became of each saved weight, and which of them a saved optimizer's state belongs to."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property

from more_itertools import flatten, is_sorted, map_reduce, unique_everseen

from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout.table import Item
from xla_dcp.restoring.outlines import Outline
from xla_dcp.restoring.redrawing import Draft
from xla_dcp.state.names import WRAPPERS_AND_DDP, unwrapped

Groups = list[list[Item]]
"""The parameters of an optimizer in the state."""
Shapes = Sequence[Shape | None]
"""Of saved parameters, as their state tells. None fits any weight."""


def sources_of(item: Item) -> list[str]:
    return item.mosaic.keys or [item.first]


def plain(key: str) -> str:
    return unwrapped(key, WRAPPERS_AND_DDP)


class Weights:
    def __init__(
        self, draft: Draft, saved: Mapping[str, Item], keys: Mapping[Item, str], outline: Outline
    ) -> None:
        """`saved` has the weights by saved key, and `keys` the keys of those that there are now."""
        self._draft, self._outline, self._entries = draft, outline, draft.stored.entries
        self.saved, self.keys, self._geometry = saved, keys, cache(_geometry)
        self.gone = {key for key, item in saved.items() if item not in keys}
        self.shapes = {item.mosaic.shape for item in saved.values()}
        self.heirs = defaultdict[str, list[Item]](list)
        """By saved key, what rules have made of it."""
        for item in keys:
            for key in sources_of(item) if item is not saved[item.first] else ():
                self.heirs[key].append(item)

    def saved_key(self, key: str) -> str:
        """A parameter's name may have more wrappers, or `rename=` may have given it to another."""
        return key if key in self.saved else self._by_plain_key.get(plain(key), key)

    def live_groups(self, optimizer: str) -> Groups | None:
        """Without the parameters that are new. None unless their module is in the state."""
        groups = self._outline.optimizers.get(optimizer, [])
        found = [[next(filter(None, map(self._item, keys)), None) for keys in x] for x in groups]
        return [list(filter(None, x)) for x in found] if any(flatten(found)) else None

    def position(self, item: Item) -> tuple[int, ...]:
        """In the state's order, where the state has it."""
        return self._positions.get(item, len(self._positions)), *item.place

    def by_name(
        self, names: Sequence[str], shapes: Shapes, live: Groups | None
    ) -> list[str] | None:
        """Names are within a module, so find the module. An unknown parameter has no key."""
        wanted = dict(zip(map(plain, names), shapes, strict=True))
        modules = defaultdict[str, dict[str, str]](dict)
        for key, item in self.saved.items():
            parts = plain(key).split(".")
            for cut in range(len(parts)):
                shape = wanted.get(name := ".".join(parts[cut:]), (-1,))
                if shape in (None, item.mosaic.shape) or (item.obstacle and name in wanted):
                    modules[".".join(parts[:cut])].setdefault(name, key)
        most = max(map(len, modules.values()), default=0)
        best = [found for found in modules.values() if len(found) == most] or [{}]
        return self._choose(
            [[found.get(plain(name), "") for name in names] for found in best], live
        )

    def by_position(self, groups: Sequence[Shapes], live: Groups | None) -> list[str] | None:
        """The saved optimizer is taken to have been built as the one in the state is."""
        if live is not None:
            then = [self._as_built_then(group) for group in live if group]
            if list(map(len, then)) == list(map(len, groups)):
                pairs = zip(flatten(groups), keys := list(flatten(then)), strict=True)
                if all(shape in (None, self.saved[key].mosaic.shape) for shape, key in pairs):
                    return keys
            return None
        fits = (_by_shape(groups, module) for module in self._modules())
        return self._choose(list(filter(None, fits)), None)

    def _as_built_then(self, group: list[Item]) -> list[str]:
        sources = flatten(map(sources_of, group))
        keys = list(unique_everseen(sources, lambda key: self._draft.ties.get(key, [key])[0]))
        is_as_in_module = is_sorted(group, key=self.position)
        return sorted(keys, key=self._first_place) if is_as_in_module else keys

    def _first_place(self, key: str) -> tuple[int, ...]:
        return min(self.saved[k].place for k in self._draft.ties.get(key, [key]) if k in self.saved)

    def _choose(self, options: list[list[str]], live: Groups | None) -> list[str] | None:
        """None if it matters which module it is, and nothing tells."""
        for items in (flatten(live or ()), self._positions) if options[1:] else ():
            used = set(flatten(map(sources_of, items)))
            options = [keys for keys in options if not used.isdisjoint(keys)] or options
        fates = {tuple(map(self._fate, keys)) for keys in options} if options[1:] else ()
        return options[0] if options and len(fates) < 2 else None

    def _fate(self, key: str) -> Hashable:
        return tuple(map(self._geometry, self.heirs.get(key, ())))

    def _item(self, key: str) -> Item | None:
        return self._by_name.get(key) or self._by_name.get(plain(key))

    @cached_property
    def _by_name(self) -> dict[str, Item]:
        return {plain(x.name): x for x in self.keys} | {x.name: x for x in self.keys}

    @cached_property
    def _by_plain_key(self) -> dict[str, str]:
        by_name = {plain(item.name): key for key, item in self.saved.items()}
        return by_name | {plain(key): key for key in self.saved}

    @cached_property
    def _positions(self) -> dict[Item, int]:
        items = dict.fromkeys(filter(None, map(self._item, self._outline.shapes)))
        return {item: position for position, item in enumerate(items)}

    def _modules(self) -> Iterator[dict[str, Shape]]:
        """The floating-point tensors of each saved dict, in order, with ties once."""
        draft = self._draft
        keys = sorted(self.saved.keys() & self._entries.keys(), key=lambda k: self.saved[k].place)
        for own in map_reduce(keys, lambda key: draft.parents[draft.saved[key]]).values():
            entries = (
                self._entries[key] for key in unique_everseen(own, lambda k: draft.ties[k][0])
            )
            yield {x.key: x.shape for x in entries if "float" in x.dtype or "complex" in x.dtype}


def _geometry(item: Item) -> int:
    return hash(tuple((box, origin, axes) for box, _, origin, axes in item.mosaic.tiles))


def _by_shape(groups: Sequence[Shapes], weights: Mapping[str, Shape]) -> list[str] | None:
    """For groups that list their parameters in a module's order. None unless just one way fits."""
    keys: list[str] = []
    for shapes in groups:
        earliest = _fit(shapes, weights.items())
        latest = _fit(shapes[::-1], reversed(list(weights.items())))
        if len(earliest) < len(shapes) or earliest != latest[::-1]:
            return None
        keys += earliest
    return keys if len(set(keys)) == len(keys) else None


def _fit(shapes: Shapes, weights: Iterable[tuple[str, Shape]]) -> list[str]:
    keys: list[str] = []
    for key, shape in weights:
        if len(keys) < len(shapes) and shapes[len(keys)] in (shape, None):
            keys.append(key)
    return keys
