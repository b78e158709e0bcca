"""The tensors that rules work on, by name. Finding some costs no more than there are candidates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from xla_dcp import limits
from xla_dcp.geometry.mosaics import Mosaic
from xla_dcp.layout.patterns import Match, Pattern
from xla_dcp.state.names import unwrapped


class MisfitError(Exception):
    """Its text finishes the sentence "RULE does not fit the checkpoint: ..."."""


@dataclass(eq=False, slots=True)
class Item:
    name: str
    mosaic: Mosaic
    kind: str
    """Only those of one kind can be joined."""
    place: tuple[int, ...]
    """Orders the items as a module with such a layout would."""
    first: str
    """The saved key of the first tensor that it was made from."""
    obstacle: str = ""
    """Why no rule can take it."""

    def __str__(self) -> str:
        return f"{self.name!r} of {list(self.mosaic.shape)}"


class Table:
    def __init__(self, saved: Mapping[str, Item], ties: Mapping[str, list[str]]) -> None:
        """Both go by saved key, and `ties` has all the keys that share one's data."""
        self.items: dict[Item, None] = {}
        self._saved, self._ties = saved, ties
        self._by_name: dict[str, Item] = {}
        self._by_word = defaultdict[str, dict[Item, None]](dict)
        self._made = 0
        for item in saved.values():
            self._add(item)

    def matching(self, pattern: Pattern) -> Iterator[tuple[Item, Match]]:
        candidates = min((self._by_word[x] for x in pattern.words), key=len, default=self.items)
        for item in list(candidates):
            if (match := pattern.match(item.name)) is not None:
                if item.obstacle:
                    raise MisfitError(f"{item.name!r} {item.obstacle}")
                yield item, match

    def twins(self, item: Item) -> list[Item]:
        """Those that it was tied to, as long as no rule has changed either."""
        keys = self._ties[item.first] if self._saved[item.first] is item else []
        return [x for x in map(self._saved.get, keys) if x in self.items and x and x is not item]

    def reserve(self, count: int) -> None:
        """Call it before so many tiles are made."""
        self._made += count
        if self._made > limits.MAX_LAYOUT_TILES:
            raise MisfitError(f"it makes more pieces than the limit, {limits.MAX_LAYOUT_TILES}")

    def replace(self, old: Iterable[Item], new: Iterable[Item]) -> None:
        for item in old:
            if item not in self.items:
                raise MisfitError(f"it takes {item.name!r} twice")
            del self.items[item]
            self._by_name.pop(unwrapped(item.name), None)
            for word in item.name.split("."):
                self._by_word[word].pop(item, None)
        for item in new:
            if other := self._by_name.get(unwrapped(item.name)):
                raise MisfitError(
                    f"{item.name!r} would be fed twice, from the saved {other.first!r} and "
                    f"{item.first!r}"
                )
            self.reserve(len(item.mosaic.tiles))
            self._add(item)

    def _add(self, item: Item) -> None:
        self.items[item], self._by_name[unwrapped(item.name)] = None, item
        for word in item.name.split("."):
            self._by_word[word][item] = None
