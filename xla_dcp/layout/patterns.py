"""The names in a rule: plain text with placeholders, matched against the end of a key."""

import re
from collections.abc import Mapping
from functools import cached_property
from string import Formatter
from typing import NamedTuple

from xla_dcp.errors import CheckpointError
from xla_dcp.state.names import WRAPPERS, unwrapped

_NUMBER = "0|[1-9][0-9]{0,17}"
# Each more in one dotted part multiplies the ways in which a long key might match.
_MOST_IN_A_PART = 3


class Match(NamedTuple):
    prefix: str
    """What stands before the match, with its dot and any wrappers."""
    fields: dict[str, str]


class Pattern:
    """A placeholder stays within one dotted part, unless it is all of the last one."""

    def __init__(self, text: str, number: str | None = None) -> None:
        """`number` is the placeholder that counts."""
        self.text, self._pieces = text, _parse(text)
        fields = [field for _, field in self._pieces if field is not None]
        self.fields = frozenset(fields)
        parts = "".join(literal + "\0" * bool(field) for literal, field in self._pieces).split(".")
        if "" in parts or len(fields) > len(self.fields):
            raise CheckpointError(f"{text!r} has an empty part, or a placeholder twice")
        if any("\0\0" in part or part.count("\0") > _MOST_IN_A_PART for part in parts):
            raise CheckpointError(f"the placeholders of {text!r} are too close to be told apart")
        self.words = [part for part in parts if "\0" not in part]
        """The dotted parts that every match has."""
        if WRAPPERS.intersection(parts[:-1]):
            raise CheckpointError(f"{text!r} names a wrapper; rules look past those, so drop it")
        kinds = dict.fromkeys(fields, "[^.]+")
        kinds.update({fields[-1]: ".+"} if parts[-1] == "\0" and fields else {})
        kinds.update({number: _NUMBER} if number else {})
        groups = (re.escape(x) + (f"(?P<{f}>{kinds[f]})" if f else "") for x, f in self._pieces)
        self._source = f"(?:^|(?<=\\.)){''.join(groups)}\\Z"

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self._source, re.DOTALL)

    def match(self, key: str) -> Match | None:
        """The longest, where there are several."""
        if (found := self._regex.search(plain := unwrapped(key))) is None:
            return None
        prefix = plain[: found.start()]
        if plain != key:
            parts = key.split(".")
            own = [n for n, part in enumerate(parts[:-1]) if part not in WRAPPERS]
            first = [*own, len(parts) - 1][prefix.count(".")]
            prefix = "".join(f"{part}." for part in parts[:first])
        return Match(prefix, found.groupdict())

    def fill(self, prefix: str, fields: Mapping[str, str]) -> str:
        return prefix + "".join(x + (fields[field] if field else "") for x, field in self._pieces)


def _parse(text: str) -> list[tuple[str, str | None]]:
    if not isinstance(text, str):
        raise CheckpointError(f"a rule's names are strings, not {text!r}")
    advice = "write placeholders as {i} or {rest}, and a plain brace twice"
    try:
        pieces = list(Formatter().parse(text))
    except ValueError as error:
        raise CheckpointError(f"{text!r} is malformed ({error}); {advice}") from None
    for _, field, spec, conversion in pieces:
        if field is not None and (spec or conversion or not field.isidentifier()):
            raise CheckpointError(f"{text!r} is malformed; {advice}")
    return [(literal, field) for literal, field, _, _ in pieces]
