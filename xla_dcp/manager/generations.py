"""Telling the local steps that a run may resume from those that are stale.

Local folders come and go, so the run's own folder is the judge. Each job that saves locally leaves
a mark there, which voids the local steps of all earlier jobs but the one that it resumed.
"""

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import xxhash

from xla_dcp.errors import CheckpointError
from xla_dcp.manager.history import History
from xla_dcp.manager.marks import FOLDER, last_rollback
from xla_dcp.manager.notes import Identity, Notes, Stamp
from xla_dcp.manager.pruner import Pruner
from xla_dcp.manager.steps import StepInfo, Survey
from xla_dcp.stores.base import Store

_LOG = logging.getLogger("xla_dcp")
_NAME = re.compile(r"local-([0-9]{12})-([0-9a-f]{24})-([0-9a-f]{16}|none)-([0-9]{1,18})")


class JobMark(NamedTuple):
    generation: int = 0
    job: str = ""
    base: str = "none"
    """The attempt of the local step that the job resumed."""
    sequence: int = 0
    """Of the newest durable step, so that its deletion shows."""

    @property
    def name(self) -> str:
        return f"local-{self.generation:012}-{self.job}-{self.base}-{self.sequence}"


class LocalStep(NamedTuple):
    attempt: str
    notes: Notes
    stamp: Stamp


def job_marks(run: Store) -> list[JobMark]:
    """Oldest first, after one that stands for none."""
    matches = filter(None, map(_NAME.fullmatch, run.child(FOLDER).listing().files))
    return [JobMark(), *sorted(JobMark(int(m[1]), m[2], m[3], int(m[4])) for m in matches)]


def run_digest(run: Store) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(run.uri).encode())


def why_stale(local: LocalStep, run: str, mark: JobMark, seen: Survey) -> str | None:
    """`run` is the digest of the run's URI, and `mark` its last."""
    stamp, saved = local.stamp, [info for info in seen.steps if info.state != "incomplete"]
    if stamp.run != run:
        return "it is another run's"
    if not mark.job:
        return "the run has no record of the job that saved it, so it has been emptied or is new"
    if mark.job not in (stamp.job, stamp.after) and mark.base != local.attempt:
        return "a later job has gone on without it"
    if local.notes.rollback != last_rollback(seen.marks).rollback:
        return "the run has been rolled back"
    for info in saved_since(stamp, saved):
        is_later = info.notes.local is None or info.notes.local.order > stamp.order
        if (info.is_good and is_later) or info.state == "unreadable":
            return f"step {info.step} has been saved since"
    # A step that has lost its index may be that newest one.
    is_unsure = any(info.problem and not info.sequence for info in seen.steps[-1:])
    if mark.sequence > max((info.sequence for info in saved), default=0) and not is_unsure:
        return "the run's newest step has been deleted"
    return None


def saved_since(stamp: Stamp, steps: Sequence[StepInfo]) -> list[StepInfo]:
    """A step that no manager saved has only its number to go by."""
    return [
        i for i in steps if (i.sequence > stamp.sequence if i.sequence else i.step > stamp.step)
    ]


def owed_uploads(
    base: LocalStep, steps: Sequence[StepInfo], local: Sequence[LocalStep]
) -> list[Identity]:
    """What the job of `base` did not get into the run."""
    uploaded = [info.notes.local for info in steps if info.is_good]
    present = {one.attempt for one in local if one.stamp not in uploaded}
    done = max((i.step for i in saved_since(base.stamp, steps) if i.is_good), default=-1)
    owed = [one for one in base.stamp.waiting if one[0] > done and one[1] in present]
    is_due = base.stamp.due > max([done, *(step for step, _ in owed)])
    return owed + [(base.stamp.step, base.attempt)] * is_due


def ancestor(local: LocalStep, steps: Sequence[StepInfo]) -> StepInfo | None:
    """The durable step whose lineage a job carries on when it resumes `local`."""
    for info in reversed(steps):
        is_same_job = info.notes.local is not None and info.notes.local.job == local.stamp.job
        is_kin = is_same_job or info.lineage == local.notes.lineage
        if info.state in ("complete", "stock") and info.step <= local.stamp.step and is_kin:
            return info
    return None


class Generation:
    """This job's mark and stamps, on the first rank. The mark is written beside the saves."""

    def __init__(self, history: History) -> None:
        self._history, self._writer, self._lock = history, Pruner(), threading.Lock()
        self._mark, self._after = JobMark(0, _new_job()), ""
        self._has_begun = self._is_marked = self._has_warned = False
        self._serial, self._last_step, self._due = 0, -1, -1
        self._due_since = 0
        """The run's highest sequence when the step `_due` fell due."""

    def resumed(self, last: JobMark, base: LocalStep | None, due: int) -> None:
        """`last` is the run's last mark, and `base` the local step that was restored, if any."""
        self._last_step, self._due = -1, due
        self._due_since = self._history.footing().highest_sequence
        if self._serial and last.job == self._mark.job:
            return  # The job has only gone back in its own steps.
        generation = 1 + max(last.generation, base.stamp.generation if base else 0)
        self._mark = JobMark(generation, _new_job(), base.attempt if base else "none")
        self._after, self._serial, self._has_begun, self._is_marked = last.job, 0, False, False

    def stamp(
        self, step: int, is_durable: bool, waiting: Callable[[], list[Identity]], patience: float
    ) -> Notes:
        """Notes for the next save. It is durable too if its stamp says that it is `due`."""
        with self._lock:
            is_first, self._has_begun = not self._has_begun, True
            if is_first or (not self._is_marked and self._writer.wait(0)):
                self._writer.start(self._write_mark)
        if is_first:
            self._writer.wait(patience)
        with self._lock:
            footing = self._history.footing()
            # Asked second, so that no stamp both knows of a step and has it due.
            if self._history.highest_step_since(self._due_since) >= self._due:
                self._due = -1
            # Only a durable step can tell the run that those above it are abandoned.
            is_onward = 0 <= self._last_step <= step
            is_back = not is_onward and step < max(footing.newest_step, self._due)
            self._serial, self._last_step = self._serial + 1, step
            if is_durable or is_back:
                self._due, self._due_since = step, footing.highest_sequence
            order = self._mark.generation, self._mark.job, self._serial
            known = run_digest(self._history.store), footing.highest_sequence, self._due
            stamp = Stamp(step, *order, self._after, *known, tuple(waiting()))
        layout = self._history.layout or ()
        return Notes(lineage=footing.lineage, rollback=footing.rollback, local=stamp, layout=layout)

    def committed(self) -> None:
        """A step has become durable. The mark is renewed, which also replaces one that has gone."""
        with self._lock:
            self._is_marked = False
            self._writer.start(self._write_mark)

    def wait(self) -> None:
        self._writer.wait()

    def _write_mark(self) -> None:
        run = self._history.store
        try:
            marks = job_marks(run)
            if not self._mark.generation:  # The job has not called `restore`.
                self._history.heed_rollbacks()
                self._mark = self._mark._replace(generation=marks[-1].generation + 1)
            # A job that has only finished an upload must not void the steps of the last.
            mark = self._mark if (has_begun := self._has_begun) else marks[-1]
            mark = mark._replace(sequence=self._history.footing().newest_sequence)
            folder = run.child(FOLDER)
            if mark.job and mark not in marks:
                folder.write(mark.name, b"")
                folder.sync()
            self._is_marked = has_begun
            folder.delete_many(
                [one.name for one in marks[1:] if one != mark and one[:2] <= mark[:2]]
            )
        except CheckpointError as error:
            if not (self._after or self._has_warned or self._history.footing().newest_sequence):
                _LOG.warning("local steps cannot be resumed until the run is reached: %s", error)
                self._has_warned = True


def _new_job() -> str:
    """Of two jobs of one generation, the later sorts last."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"
