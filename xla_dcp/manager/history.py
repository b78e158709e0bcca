"""What the first rank remembers of a run between saves: what is its own, and what is dead."""

import logging
import secrets
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from xla_dcp.errors import CheckpointError, CorruptCheckpointError, name_some
from xla_dcp.format.commit import set_aside
from xla_dcp.format.index import open_index
from xla_dcp.manager.marks import Marks, last_rollback
from xla_dcp.manager.notes import Identity, Notes, weights_digest
from xla_dcp.manager.pruner import Pruner
from xla_dcp.manager.pruning import (
    Pruned,
    leftovers,
    overtaken_attempts,
    remove,
    unfinished_attempts,
)
from xla_dcp.manager.retention import NEWEST, Retention, promises
from xla_dcp.manager.steps import StepInfo, Survey, left_behind, survey
from xla_dcp.stores.base import Store
from xla_dcp.stores.bucket import BucketStore
from xla_dcp.stores.local import LocalStore

_LOG = logging.getLogger("xla_dcp")
_ROOM_POLL_SECONDS = 0.05


class Footing(NamedTuple):
    """What the job knows of the run, with no request."""

    newest_step: int
    newest_sequence: int
    highest_sequence: int
    rollback: int
    lineage: str


class History:
    """A job abandons only steps that it began with or saved itself, and prunes only its lineage.

    So a zombie cannot disown what its replacement has committed since, nor clear its attempts.
    """

    def __init__(self, store: Store, policy: Retention) -> None:
        self.store, self.policy, self.pruner = store, policy, Pruner()
        self._lock, self._survey, self._changed = threading.Lock(), Survey(), list[int]()
        self._known: set[Identity] | None = None
        self._began_with: Collection[int] | None = None
        self._restored: list[StepInfo] = []
        self.failed: set[Identity] = set()
        self._dead: set[str] = set()
        self._lineage = ""
        self._last: Identity | None = None
        self._sequence = 0
        self._rollback: int | None = None
        self.layout: tuple[str, ...] | None = None
        """For the notes. None until the job's first restore or save."""
        self._said: set[object] = set()

    def look(self, recheck: Collection[int] | None = None) -> Survey:
        """With `recheck`, it lists only those steps, new ones and those that this job changed."""
        with self._lock:
            last, changed = self._survey, list(self._changed)
        seen = survey(self.store, None if recheck is None else last, {*(recheck or ()), *changed})
        with self._lock:  # Not held meanwhile, or a save would wait for the pruner's look.
            if self._survey is last:
                self._survey = seen
                del self._changed[: len(changed)]
        return replace(seen, failed=frozenset(self.failed))

    def resumed(self, base: StepInfo | None) -> None:
        """The job goes on from the newest step of the last look, or from nothing."""
        self._begin_with(self._survey.steps)
        self._rollback = last_rollback(self._survey.marks).rollback
        self._restored += [base] if base else []

    def restored(self, base: StepInfo, numbers: Collection[int], marks: Marks) -> None:
        """The job has read a step by name, to go on from or only to evaluate."""
        self.failed.discard(base.identity)
        self._restored.append(base)
        self._known, self._began_with = None, numbers
        rollback = last_rollback(marks)
        if self._last is None or rollback.target == base.identity:
            self._rollback = rollback.rollback

    def heed_rollbacks(self) -> None:
        """For a job that has not restored: those until now are no news to it."""
        rollback = last_rollback(self.look().marks).rollback
        self._rollback = rollback if self._rollback is None else self._rollback

    def footing(self) -> Footing:
        steps, restored = self._survey.steps, self._restored[:1]
        newest = [(-1, 0), *self._good_steps()][-1]
        highest = max([self._sequence, *(info.sequence for info in steps)])
        lineage = self._lineage or "".join(info.lineage for info in restored)
        return Footing(*newest, highest, self._rollback or 0, lineage)

    def highest_step_since(self, sequence: int) -> int:
        """Of those that the job knows of, or -1."""
        return max((step for step, saved in self._good_steps() if saved > sequence), default=-1)

    def prepare(self, step: int, metrics: dict[str, float]) -> tuple[Notes, list[str]]:
        """Make room for a save that has claimed its step, and return its notes and warnings."""
        steps = (seen := self.look({step})).steps
        if self._known is None:
            numbers = self._began_with
            self._begin_with([i for i in steps if numbers is None or i.step in numbers])
        rollback = last_rollback(seen.marks)
        if self._rollback is None:
            self._rollback = rollback.rollback
        warnings = [] if self._lineage else self._choose_lineage(steps, step)
        own = self._own(steps)
        sequence = 1 + max([self._sequence, rollback.sequence, *(i.sequence for i in steps)])
        promised = {**promises(own), **dict.fromkeys(self.policy.rules, sequence)}
        abandoned = self._abandoned_by(seen, step)
        notes = Notes(
            sequence, metrics, abandoned, self._lineage, tuple(promised.items()), self._rollback
        )
        notes = replace(notes, layout=self.layout or ())
        if self._rollback < rollback.rollback and self._is_news(rollback.rollback):
            warnings.append(
                f"{self.store.uri} has been rolled back to step {rollback.target[0]}, so this "
                "job's later steps are abandoned, and it prunes nothing. Restart it, or restore"
            )
        for info in own:
            notes = self._carrying(info, notes) if info.step == step else notes
        coming = StepInfo(step, "complete", notes=notes, added=notes.carried)
        warnings += self._check_metrics([*(i for i in own if i.step != step), coming], seen.marks)
        for info in steps:
            warnings += self._protect(info, rollback.rollback) if info.step == step else []
        self._make_room(steps)
        return notes, warnings

    def finished(self, step: int, attempt: str | None, notes: Notes) -> None:
        """`attempt` is None if the save failed, perhaps for want of space that pruning frees."""
        self._changed.append(step)
        if attempt is not None:
            self._last, self._sequence, self._restored = (step, attempt), notes.sequence, []
            self._known = {self._last, *(known for known in self._known or () if known[0] != step)}
        self.pruner.start(self._prune)

    def _good_steps(self) -> list[tuple[int, int]]:
        """Each with its sequence. The job's own last comes last."""
        own = [(self._last[0], self._sequence)] if self._sequence and self._last else []
        return [(info.step, info.sequence) for info in self._survey.steps if info.is_good] + own

    def _begin_with(self, steps: Sequence[StepInfo]) -> None:
        self._known, self._dead = {info.identity for info in steps}, unfinished_attempts(steps)

    def _own(self, steps: Sequence[StepInfo]) -> list[StepInfo]:
        return [info for info in steps if info.attempt and info.lineage == self._lineage]

    def _choose_lineage(self, steps: Sequence[StepInfo], step: int) -> list[str]:
        # A job that saves below the step that it read is not going on from there.
        if bases := [info for info in self._restored if info.step <= step]:
            self._lineage, self._last = bases[0].lineage, bases[0].identity
            return []
        self._lineage = secrets.token_hex(8)
        others = [info.step for info in steps if info.state != "incomplete" or info.problem]
        warning = (
            f"{self.store.uri} holds steps that this job has not resumed from, such as "
            f"{others[-5:]}. They stay, but the run now goes on from step {step}. To go back, use "
            "`xla-dcp rollback`, and call restore before the first save; to delete them, use "
            "`xla-dcp prune`. A step whose number this job reuses keeps its data, and its index "
            "as replaced-*.metadata; rename that to .metadata to get it back"
        )
        return [warning] if others else []

    def _abandoned_by(self, seen: Survey, step: int) -> frozenset[Identity]:
        saved = [info for info in seen.steps if info.state != "incomplete" and info.step != step]
        present = {info.identity for info in saved}
        unread = {info.step for info in saved if info.state == "unreadable"}
        abandoned = {one for one in seen.abandoned if one in present or one[0] in unread}
        last_read = [info.identity for info in self._restored[-1:]]
        for base in saved:
            if base.identity in last_read and base.abandoned and base.step < step:
                abandoned &= left_behind(seen.steps, base)
        abandoned |= present & seen.failed
        abandoned |= {one for one in present.intersection(self._known or ()) if one[0] > step}
        if new := [info.step for info in saved if info.is_good and info.identity in abandoned]:
            _LOG.warning("step %d of %s abandons the steps %s", step, self.store.uri, new)
        return frozenset(abandoned)

    def _carrying(self, replaced: StepInfo, notes: Notes) -> Notes:
        """The same step again, as after a preemption, must not lose its claim to be the best."""
        carried = {name: one for name, one in replaced.metrics.items() if name not in notes.metrics}
        with suppress(CorruptCheckpointError):
            checkpoint = open_index(self.store.child(str(replaced.step))) if carried else None
            if checkpoint is not None and checkpoint.header.attempt == replaced.attempt:
                return replace(notes, carried=carried, weights=weights_digest(checkpoint))
        return notes

    def _check_metrics(self, own: Sequence[StepInfo], marks: Marks) -> list[str]:
        for name in [rule.best for rule in self.policy.rules if rule.best is not None]:
            is_added = any(name in mark.metrics for mark in marks.values())
            lacking = [i.step for i in self.policy.expired(own) if name not in i.metrics]
            if lacking and not is_added and self._is_news("metric"):
                given = name_some(sorted({given for info in own for given in info.metrics}))
                return [
                    f"step {lacking[0]} of {self.store.uri} has no metric {name!r}, so it is "
                    f"pruned though it may be the best. The steps have {given or 'no metrics'}. "
                    "Pass metrics= at the steps that are saved, or force=True with the metrics"
                ]
        return []

    def _protect(self, info: StepInfo, rollback: int) -> list[str]:
        """Keep the save from destroying what another job has left under the same number."""
        if info.is_link and info.state != "incomplete" and isinstance(self.store, LocalStore):
            self.store.rename(str(info.step), name := f"{info.step}.replaced")
            return [f"step {info.step} was a link, which is now {self.store.where(name)}"]
        is_foreign = info.lineage != self._lineage or (info.is_good and self._rollback != rollback)
        is_foreign &= info.state in ("complete", "stock")
        attempts = [info.attempt] if is_foreign else sorted(info.unindexed - self._dead)
        folder = self.store.child(str(info.step))
        names = [set_aside(folder, attempt) for attempt in attempts]
        warning = (
            f"{folder.uri} holds a checkpoint that this job has not resumed from. Its files stay, "
            f"and its index, if it has one, is now {name_some(names)}; rename that to .metadata "
            "to get it back"
        )
        return [warning] if names and self._is_news("set aside") else []

    def _make_room(self, steps: Sequence[StepInfo]) -> None:
        """Only a save that may lack the space waits for any deletion."""
        if not (isinstance(store := self.store, BucketStore) or self._sequence):
            dead = {step: files for step, files in leftovers(steps, self._dead).items() if files}
            self._remove(Pruned(leftovers=dead), {})
        needed = 1.1 * max((info.nbytes for info in steps[-NEWEST:]), default=0)
        if isinstance(store, LocalStore) and store.free_bytes() < needed:
            self.pruner.start(self._prune)
            while not self.pruner.wait(_ROOM_POLL_SECONDS) and store.free_bytes() < needed:
                pass

    def _prune(self) -> None:
        """A failure here only leaves work for the next time."""
        last = self._last  # A save that ends meanwhile may not show in this look.
        try:
            good = [info.step for info in self._survey.steps if info.is_good]
            seen = self.look(checked := {*good[-NEWEST:], *self._changed})
            # Nothing goes on the strength of a kept step that has been damaged since it was seen.
            while due := self.policy.at_stake(self._own(seen.steps)) - checked:
                seen, checked = survey(self.store, seen, due), checked | due
            steps = seen.steps
            if not any(info.identity == last and info.is_good for info in steps):
                return
            expired = [i for i in self.policy.expired(self._own(steps)) if i.identity != last]
            plan = Pruned.of(expired, leftovers(steps, self._dead))
            # One that began after this job did gets until the next save to finish.
            dead = overtaken_attempts(steps) | (self._dead & unfinished_attempts(steps))
            self._dead = dead | {info.attempt for info in expired}
            self._remove(plan, seen.marks)
        except CheckpointError as error:
            _LOG.warning("older steps stay until the next save: %s", error)

    def _remove(self, plan: Pruned, marks: Marks) -> None:
        try:
            failures = remove(self.store, plan, marks, self.pruner.claim).failures
        finally:
            self._changed += [*plan.leftovers, *(info.step for info in plan.steps)]
        for step, problem in failures.items():
            if self._is_news(("failure", step)):
                _LOG.warning("step %d stays until it can be pruned: %s", step, problem)

    def _is_news(self, topic: object) -> bool:
        is_news = topic not in self._said
        self._said.add(topic)
        return is_news
