"""Which steps a run keeps, as pure functions. Nothing here imports torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xla_dcp.errors import CheckpointError
from xla_dcp.manager.notes import Mode, Rule
from xla_dcp.manager.steps import StepInfo
from xla_dcp.options import count_of

NEWEST = 3
"""So many of the newest steps are looked at again for each save, however many are kept."""


@dataclass(frozen=True)
class Retention:
    """A step stays if any rule keeps it."""

    last: int | None = None
    """How many of the newest steps to keep. None keeps every step."""
    rules: tuple[Rule, ...] = ()
    keeps_marked: bool = True
    """Whether the rules of earlier managers still hold, for the steps that they saw."""
    counts_best: bool = False
    """Whether the best steps are among the `last`. The newest is kept all the same."""

    @classmethod
    def of(
        cls,
        keep: int | None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: Mode = "min",
        keep_best_count: int = 1,
        keep_includes_best: bool = False,
    ) -> Retention:
        rules = [] if keep_every is None else [Rule(every=count_of("keep_every", keep_every))]
        if not isinstance(keep_best, str | None):
            raise CheckpointError(f"keep_best is the name of a metric, not {keep_best!r}")
        if best_mode not in ("min", "max"):
            raise CheckpointError(f"best_mode is 'min' or 'max', not {best_mode!r}")
        count = count_of("keep_best_count", keep_best_count)
        if keep_best is not None:
            rules.append(Rule(best=keep_best, mode=best_mode, count=count))
        elif count != 1:
            raise CheckpointError("keep_best_count needs keep_best, the name of a metric")
        last = None if keep is None else count_of("keep", keep)
        return cls(last, tuple(rules), counts_best=keep_includes_best)

    def expired(self, steps: Sequence[StepInfo]) -> list[StepInfo]:
        """The complete steps that no rule keeps. The newest good step is never among them."""
        complete = [info for info in steps if info.state == "complete"]
        good = sorted((info for info in complete if info.is_good), key=lambda info: info.step)
        if self.last is None or not good:
            return []
        # Abandoned steps age out as they would have, but take no good step's place meanwhile.
        by_age = sorted(complete, key=lambda info: (info.sequence, info.step))
        abandoned = {info.step for info in complete if info.abandoned}
        kept = self._kept(good, self.last) | (self._kept(by_age, self.last) & abandoned)
        kept |= last_finite(good) | (marked(steps).keys() if self.keeps_marked else set())
        return [info for info in complete if info.step not in kept]

    def at_stake(self, steps: Sequence[StepInfo]) -> set[int]:
        """The expired steps, and the few that are kept in their place."""
        if not (expired := self.expired(steps)):
            return set()
        good = [info for info in steps if info.is_good]
        best = {step for step, reasons in marked(steps).items() if "best" in reasons}
        return {info.step for info in (*expired, *good[-NEWEST:])} | best | last_finite(good)

    def _kept(self, oldest_first: Sequence[StepInfo], last: int) -> set[int]:
        counted = [rule for rule in self.rules if rule.best is not None and self.counts_best]
        best = {step for rule in counted for step in kept_by(rule, oldest_first)}
        others = [info.step for info in reversed(oldest_first) if info.step not in best]
        newest = {oldest_first[-1].step, *others[: max(last - len(best), 0)]}
        return newest.union(*(kept_by(rule, oldest_first) for rule in self.rules))


def kept_by(rule: Rule, steps: Sequence[StepInfo]) -> list[int]:
    """The best comes first, and the earlier of two that are as good."""
    if rule.best is None:
        return [info.step for info in steps if rule.every and info.step % rule.every == 0]
    sign = 1 if rule.mode == "min" else -1
    scores = {info.step: sign * info.metrics.get(rule.best, math.nan) for info in steps}
    scored = [step for step, score in scores.items() if not math.isnan(score)]
    return sorted(scored, key=scores.__getitem__)[: rule.count]


def last_finite(oldest_first: Sequence[StepInfo]) -> set[int]:
    """Where to go back to after a divergence, even if another metric has never been finite."""
    last: dict[str | None, int] = {}
    diverged: dict[str | None, bool] = {None: True}
    for info in oldest_first:
        finite = {name: math.isfinite(value) for name, value in info.metrics.items()}
        diverged.update((name, not is_finite) for name, is_finite in finite.items())
        last.update((name, info.step) for name, is_finite in finite.items() if is_finite)
        if finite and all(finite.values()):
            last[None] = info.step
    return {step for name, step in last.items() if diverged[name]}


def promises(lineage: Sequence[StepInfo]) -> dict[Rule, int]:
    """Each rule that these steps record, and the sequence of the last save made under it."""
    recorded = [promise for info in lineage for promise in info.notes.promises]
    if not any(info.notes.lineage for info in lineage):
        # The first release recorded no rules, but only a rule kept a step older than a pruned one.
        sequences = {info.sequence for info in lineage}
        before_gaps = sorted(number for number in sequences if number + 1 not in sequences)[:-1]
        recorded += [(Rule(every=1), number) for number in before_gaps]
    return dict(sorted(recorded, key=lambda promise: promise[1]))


def marked(steps: Sequence[StepInfo]) -> dict[int, set[str]]:
    """The steps that some manager has promised to keep, each with `milestone`, `best` or both."""
    lineages: dict[str, list[StepInfo]] = {}
    for info in steps:
        if info.sequence:
            lineages.setdefault(info.lineage, []).append(info)
    reasons: dict[int, set[str]] = {}
    for lineage in lineages.values():
        for rule, sequence in promises(lineage).items():
            seen = [i for i in lineage if i.state == "complete" and i.sequence <= sequence]
            for step in (*kept_by(rule, seen), *kept_by(rule, [i for i in seen if i.is_good])):
                reasons.setdefault(step, set()).add("milestone" if rule.best is None else "best")
    return reasons
