"""The errors and the warning that the library raises."""

from __future__ import annotations

from collections.abc import Iterable

_MAX_NAMES_SHOWN = 20


class CheckpointError(Exception):
    """A checkpoint could not be saved or read."""


class CheckpointNotFoundError(CheckpointError):
    """The storage answered, and there is no checkpoint at the URI."""


class CorruptCheckpointError(CheckpointError):
    """The checkpoint is damaged: a file is missing, cut short, malformed or altered."""


class StateMismatchError(CheckpointError):
    """The state and the checkpoint do not fit each other."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but did something that its caller should know about."""


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def name_some(names: Iterable[str], limit: int = _MAX_NAMES_SHOWN) -> str:
    """Quote the first few names and count the rest."""
    listed = list(names)
    shown = ", ".join(map(repr, listed[:limit]))
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"
