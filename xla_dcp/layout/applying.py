"""Running a list of rules over a table. Sizes come from the state, back through later rules."""

import difflib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

from xla_dcp import limits
from xla_dcp.errors import StateMismatchError
from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout.rules import Partial, Rule
from xla_dcp.layout.table import MisfitError, Table
from xla_dcp.state.names import WRAPPERS, WRAPPERS_AND_DDP, unwrapped

_MAX_CANDIDATES = 2000


def apply_rules(rules: Sequence[Rule], table: Table, shapes: Mapping[str, Shape], uri: str) -> None:
    """`shapes` are those of the state's tensors, by key."""
    targets = _Targets(rules, shapes)
    for position, rule in enumerate(rules):
        try:
            changes = list(rule._changes(table, partial(targets.wanted, position + 1, 0)))
            if not (changes or rule._may_idle):
                raise MisfitError(_describe_idle(rule, table, position))
            table.replace(*([item for one in changes for item in one[n]] for n in (0, 1)))
        except MisfitError as error:
            raise StateMismatchError(f"{rule!r} does not fit {uri}: {error}") from None


class _Targets:
    def __init__(self, rules: Sequence[Rule], shapes: Mapping[str, Shape]) -> None:
        self._rules, self._shapes, self.wanted = rules, shapes, cache(self._wanted)

    def _wanted(self, start: int, depth: int, name: str) -> Partial | None:
        """For a name as the rule at `start` finds it."""
        for position in range(start, len(self._rules) * (depth < limits.MAX_NESTING)):
            rule = self._rules[position]
            if match := next(filter(None, (one.match(name) for one in rule._sources)), None):
                shapes = [self.wanted(position + 1, depth + 1, x) for x in rule._names_after(match)]
                known = next((shape for shape in shapes if shape is not None), None)
                return None if known is None else rule._before(shapes, known)
        if name in self._shapes:
            return self._shapes[name]
        found = (index.get(unwrapped(name, wrappers)) for wrappers, index in self._unwrapped)
        return next((shape for shape in found if shape is not None), None)

    @cached_property
    def _unwrapped(self) -> list[tuple[frozenset[str], dict[str, Shape]]]:
        return [
            (wrappers, {unwrapped(key, wrappers): shape for key, shape in self._shapes.items()})
            for wrappers in (WRAPPERS, WRAPPERS_AND_DDP)
        ]


def _describe_idle(rule: Rule, table: Table, position: int) -> str:
    text = rule._sources[0].text
    if any(f".{text}." in f".{item.name}" for item in table.items):
        return f"it must match the end of a tensor's key, so write {text + '.{rest}'!r}"
    length = text.count(".") + 1
    ends = dict.fromkeys(".".join(item.name.split(".")[-length:]) for item in table.items)
    near = difflib.get_close_matches(text[:300], list(ends)[:_MAX_CANDIDATES], 1, cutoff=0.3)
    return (
        "it matches the end of no tensor's key"
        + " after the rules before it" * bool(position)
        + "".join(f"; the closest is {name!r}" for name in near)
    )
