"""Restoring a step of a run, and falling back from a damaged one without mixing the two."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from xla_dcp.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UntrustedError,
    name_some,
    warn,
)
from xla_dcp.format.checkpoint import ReplacedError
from xla_dcp.layout import noting
from xla_dcp.manager.history import History
from xla_dcp.manager.local_steps import LocalSteps
from xla_dcp.manager.local_tier import LocalTier
from xla_dcp.manager.marks import FOLDER as MARKS
from xla_dcp.manager.marks import read_marks
from xla_dcp.manager.notes import Identity
from xla_dcp.manager.steps import StepInfo, look_at, no_such_step, step_numbers, step_uri
from xla_dcp.manager.traces import AFRESH, require_fresh_run
from xla_dcp.options import ReadOptions
from xla_dcp.ranks.calls import Ranks
from xla_dcp.restoring.choosing import Matching
from xla_dcp.restoring.reading import Reading
from xla_dcp.restoring.restore import open_reading, run_restore
from xla_dcp.stats import RestoreReport
from xla_dcp.stores.base import StorageError
from xla_dcp.tier.copies import TIERS, Copies

_LOG = logging.getLogger("xla_dcp")
# A step that another job prunes or overwrites during the read fails in one of these ways too.
_DAMAGE = (CorruptCheckpointError, CheckpointNotFoundError, ReplacedError)
_MAX_VANISHED = 10


class _Choice(NamedTuple):
    step: int | None
    warning: str | None = None
    looks_damaged: bool = False


class Resumption:
    """One call of the manager's `restore`. The first rank chooses, so that all agree."""

    def __init__(
        self, uri: str, history: History, ranks: Ranks, wanted: int | None, tier: LocalTier | None
    ) -> None:
        self._local = None if tier is None else LocalSteps(tier, history, ranks, wanted)
        self._uri, self._history, self._ranks, self._wanted = uri, history, ranks, wanted
        self._where = history.store.uri
        self._chosen: Identity | None = None
        self._damaged: dict[Identity, str] = {}
        self._vanished = 0
        self.layout: tuple[str, ...] = ()
        """The rules that the state has been through, once it is restored."""
        self._on_success: Callable[[], None] = lambda: None

    def run(
        self, state: Any, options: ReadOptions, matching: Matching
    ) -> tuple[int, RestoreReport] | None:
        ranks, problem, earlier, changed = self._ranks, "", set[str](), set[str]()
        self.layout = noting.noted_after((), matching.rules)
        while True:
            began, earlier, changed = time.perf_counter(), earlier | changed, set()
            step, copies, looks_damaged = self._agree_on_step(problem)
            if step is None:
                break
            restore = partial(self._restore, state, matching, ranks, began, changed)
            try:
                with ranks.together():
                    report = self._read(restore, step, copies, options)
                    ranks.check()
                break
            except CheckpointError as error:
                # An index that is cut off inside a name seems to name a class that is not allowed.
                damage = (*_DAMAGE, UntrustedError) if looks_damaged else _DAMAGE
                # One rank may meet damage while another meets an outage.
                if not all(isinstance(failure, damage) for failure in ranks.failures):
                    raise
                ranks.failures = []
                if self._local is not None and copies is not None:
                    self._local.give_up(str(error))
                else:
                    problem = str(error)
                    if self._local is not None and self._chosen is not None:
                        self._history.failed.add(self._chosen)  # It supersedes no local step.
        if keys := earlier - changed:
            advice = "Build the state anew" + f", and restore it with step={step}" * (
                step is not None
            )
            lack = "no other step has data" if step is None else f"step {step} has no data"
            raise CorruptCheckpointError(
                f"a later step of {self._where} turned out damaged after it had changed the state, "
                f"and {lack} for {name_some(sorted(keys))}. {advice}"
            )
        ranks.check()
        if copies is None:
            self._on_success()
        if self._local is not None:
            self._local.settle(is_local=copies is not None)
        return None if step is None else (step, report)

    def _restore(
        self,
        state: Any,
        matching: Matching,
        ranks: Ranks,
        began: float,
        changed: set[str],
        reading: Reading,
    ) -> RestoreReport:
        noted = noting.noted_in(reading.checkpoint.header.notes)
        rules = noting.still_to_apply(noted, matching.rules, reading.checkpoint.uri)
        self.layout = noting.noted_after(noted, rules)
        return run_restore(state, reading, replace(matching, layout=rules), ranks, began, changed)

    def _agree_on_step(self, problem: str) -> tuple[int | None, Copies | None, bool]:
        """A local step comes with its copies. The flag says whether its index looks damaged."""
        ranks, warning, looks_damaged = self._ranks, None, False
        step, copies = (self._local and self._local.next_whole()) or (None, None)
        if copies is None:
            choice = self._choose(problem) if ranks.is_first else None
            step, warning, looks_damaged = ranks.broadcast(choice)
        if self._wanted not in (None, step):
            raise CheckpointError(
                f"the ranks must restore the same step of {self._where}, but rank {ranks.rank} "
                f"names step {self._wanted}, and rank 0 takes {step}"
            )
        if warning:
            warn(warning)
        return step, copies, looks_damaged

    def _read(
        self,
        restore: Callable[[Reading], RestoreReport],
        step: int,
        copies: Copies | None,
        options: ReadOptions,
    ) -> RestoreReport:
        if self._local is not None and copies is not None:
            return self._local.read(restore, copies, options)
        report = restore(open_reading(step_uri(self._uri, step), options))
        if self._local is None or report.stats is None:
            return report
        return replace(
            report, bytes_by_tier=dict.fromkeys(TIERS, 0) | {"durable": report.stats.nbytes}
        )

    def _choose(self, problem: str) -> _Choice:
        """`problem` is why the last choice failed."""
        self._history.pruner.wait()
        if self._wanted is None:
            chosen, warnings = self._newest(problem)
        else:
            chosen, warnings = self._named(self._wanted, problem), []
        if chosen is None:
            return _Choice(None)
        if chosen.state == "unreadable":
            raise StorageError(chosen.problem)
        self._chosen = chosen.identity
        looks_damaged = chosen.state == "damaged" and not chosen.attempt
        return _Choice(chosen.step, "; ".join(warnings), looks_damaged)

    def _newest(self, problem: str) -> tuple[StepInfo | None, list[str]]:
        found = self._history.look().steps
        steps = [info for info in found if info.state != "incomplete"]
        last, is_damaged = self._chosen, self._judge_last_choice(steps, problem)
        if not (usable := [info for info in steps if not info.abandoned]):
            self._require_none(steps)
            require_fresh_run(self._history.store, found)
            self._history.resumed(None)
            return None, []
        chosen, warnings = usable[-1], []
        self._on_success = partial(self._history.resumed, chosen)
        if last is not None and is_damaged:
            warnings.append(
                f"step {last[0]} is damaged, so step {chosen.step} is restored: {problem}"
            )
        for info in found if last is None else ():
            if info.state == "incomplete" and info.problem and info.step > chosen.step:
                warnings.append(f"step {chosen.step} is restored, since {info.problem}")
            elif info.state in ("damaged", "unreadable") and info.step < chosen.step:
                _LOG.warning(
                    "step %d is %s, and is never pruned: %s", info.step, info.state, info.problem
                )
        return chosen, warnings

    def _named(self, step: int, problem: str) -> StepInfo:
        """It looks at no other step."""
        store = self._history.store
        listing = store.listing()
        info, numbers = look_at(store, listing, step), step_numbers(listing)
        steps = [] if info is None or info.state == "incomplete" else [info]
        if self._judge_last_choice(steps, problem):
            raise CorruptCheckpointError(problem)
        if info is not None and not steps and info.problem:
            raise CheckpointNotFoundError(f"step {step} cannot be restored: {info.problem}")
        if not steps:
            raise no_such_step(store, step)
        marks = read_marks(store, {}, "rollback") if MARKS in listing.folders else {}
        self._on_success = partial(self._history.restored, steps[0], numbers, marks)
        return steps[0]

    def _judge_last_choice(self, steps: list[StepInfo], problem: str) -> bool:
        if self._chosen is None:
            return False
        for place, info in enumerate(steps):
            if info.identity == self._chosen:
                self._damaged[info.identity] = (
                    info.problem if info.is_link and info.problem else problem
                )
                self._history.failed.add(info.identity)
                steps[place] = replace(info, abandoned=True)
                return True
        self._vanished += 1
        if self._vanished == _MAX_VANISHED:
            raise CheckpointError(
                f"{_MAX_VANISHED} steps of {self._where} in a row were pruned or overwritten while "
                "they were being read; raise keep= in the job that saves them"
            )
        return False

    def _require_none(self, steps: list[StepInfo]) -> None:
        if steps:
            lines = [f"no step of {self._where} can be restored, and the state may be half set."]
            lines += [f"step {step}: {problem}" for (step, _), problem in self._damaged.items()]
            if others := [info.step for info in steps if info.identity not in self._damaged]:
                lines.append(f"the steps {others} were abandoned; step= restores one all the same.")
            lines.append(AFRESH)
            raise CorruptCheckpointError("\n  ".join(lines))
        if self._chosen is not None:
            raise CheckpointError(f"the run {self._where} was deleted while it was being read")
