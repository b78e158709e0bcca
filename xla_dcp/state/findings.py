"""How a state and a checkpoint differ, on one rank and over all of them."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field

from xla_dcp.errors import StateMismatchError, name_some

_MAX_LISTED = 1000
_MAX_SUGGESTIONS, _MAX_CANDIDATES = 20, 500


@dataclass
class Findings:
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Saved keys that this rank has no place for."""
    left_out: list[str] = field(default_factory=list)
    """Those of them under a top-level entry that the state does not have at all."""
    faults: list[str] = field(default_factory=list)
    matched: bool = False


@dataclass(frozen=True)
class Verdict:
    missing: list[str]
    unexpected: list[str]
    skipped: list[str]


def judge(ranks: Sequence[Findings], uri: str, *, strict: bool) -> Verdict:
    """A key is unexpected only if no rank wants it, since pipeline stages each hold some."""
    missing = list(dict.fromkeys(key for own in ranks for key in own.missing))
    faults = list(dict.fromkeys(fault for own in ranks for fault in own.faults))
    unused = set(ranks[0].unused).intersection(*(own.unused for own in ranks))
    left_out = unused.intersection(*(own.left_out for own in ranks))
    unexpected = [key for key in ranks[0].unused if key in unused and key not in left_out]
    skipped = [key for key in ranks[0].unused if key in left_out]
    matched = any(own.matched for own in ranks)
    if faults or not matched or (strict and (missing or unexpected)):
        shown = unexpected if matched else unexpected + skipped
        error = StateMismatchError(_describe(uri, missing, shown, faults, matched))
        error.missing, error.unexpected = missing, shown
        raise error
    return Verdict(missing, unexpected, skipped)


def _describe(
    uri: str, missing: list[str], unexpected: list[str], faults: list[str], matched: bool
) -> str:
    problem = "does not fit" if matched or faults else "has nothing in common with"
    lines = [f"the state {problem} {uri}; nothing was changed.", *faults[:_MAX_LISTED]]
    if missing:
        lines.append(f"missing from the checkpoint: {name_some(missing, _MAX_LISTED)}")
    if unexpected:
        lines.append(f"unexpected in the checkpoint: {name_some(unexpected, _MAX_LISTED)}")
    for key in missing[:_MAX_SUGGESTIONS]:
        # Keys that end alike come first, since a changed prefix is the usual cause.
        last = key.rpartition(".")[2]
        candidates = sorted(unexpected, key=lambda other: not other.endswith(last))
        for near in difflib.get_close_matches(key[:300], candidates[:_MAX_CANDIDATES], 1):
            lines.append(f"{key!r} is close to the saved {near!r}")
    if missing or unexpected:
        lenient = ", or strict=False to restore the rest" if matched and not faults else ""
        lines.append(f"Use rename= to map saved keys to the state's{lenient}.")
    return "\n  ".join(lines)
