"""The rules that a checkpoint has been through, as its notes list them.

A square that is transposed twice still fits, so nothing else would show the mistake.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from xla_dcp.errors import name_some, warn
from xla_dcp.layout.rules import Resize, Rule

NOTES_KEY = "layout"


class _ResizeAgain(Resize):
    """The state may have grown once more, and the rules that made its names are not applied."""

    _may_idle = True


def text_of(rule: Any) -> str:
    """Without defaults, so that it stays the same when a rule gains an option."""
    given = (f"{x.name}={v!r}" for x in fields(rule) if (v := getattr(rule, x.name)) != x.default)
    return f"{'Resize' if isinstance(rule, Resize) else type(rule).__name__}({', '.join(given)})"


def noted_in(notes: Mapping[str, Any]) -> tuple[str, ...]:
    texts = notes.get(NOTES_KEY)
    return tuple(map(str, texts)) if isinstance(texts, list | tuple) else ()


def noted_after(noted: Iterable[str], rules: Iterable[Rule]) -> tuple[str, ...]:
    """A rule that takes another back leaves neither."""
    texts = dict.fromkeys(noted, True)
    for rule in rules:
        if isinstance(rule, Resize) or not texts.pop(text_of(rule._reversed()), False):
            texts[text_of(rule)] = True
    return tuple(texts)


def warn_of_repeats(noted: Sequence[str], rules: Sequence[Rule], uri: str) -> None:
    texts = {text_of(rule) for rule in rules if not isinstance(rule, Resize)}
    if again := [text for text in noted if text in texts]:
        warn(f"{uri} has been through {name_some(again)} already, and that is now applied again")


def still_to_apply(noted: Sequence[str], rules: Sequence[Rule], uri: str) -> list[Rule]:
    """For a job that restarts with the rules still in its script."""
    done, left = set(noted), list[Rule]()
    for rule in rules:
        if text_of(rule) not in done:
            left.append(rule)
        elif isinstance(rule, Resize) and rule.dim is None:
            left.append(_ResizeAgain(rule.name, shrink=rule.shrink))
    others = done.difference(map(text_of, rules))
    if others and not all(isinstance(rule, Resize) for rule in left):
        warn(
            f"{uri} has been through other layout rules, {name_some(sorted(others))}, and those "
            "that are given now are applied on top. If they mean the same, leave them out"
        )
    return left
