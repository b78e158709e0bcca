"""A manager's saves when it has a local tier, and the uploads that follow them."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, cast

from xla_dcp.errors import CheckpointError, CorruptCheckpointError, LateFailure, warn
from xla_dcp.format.commit import new_attempt
from xla_dcp.manager.generations import Generation, JobMark, LocalStep
from xla_dcp.manager.history import History
from xla_dcp.manager.notes import Identity, Notes, Stamp, decode_notes, encode_notes
from xla_dcp.manager.outages import Outages
from xla_dcp.manager.steps import StepInfo
from xla_dcp.manager.storing import save_step, store_step
from xla_dcp.manager.uploads import Line, Upload, Uploader
from xla_dcp.options import WriteOptions
from xla_dcp.ranks.calls import Ranks, as_checkpoint_error
from xla_dcp.ranks.connection import LostContactError
from xla_dcp.saving.capturing import FlatState
from xla_dcp.saving.save import Saved
from xla_dcp.stores.base import OutageError, Store
from xla_dcp.tier.copies import locate
from xla_dcp.tier.folders import folder_name, remove, remove_all_but
from xla_dcp.tier.saving import FolderError, save_locally
from xla_dcp.tier.uploading import upload

Reach = Literal["local", "durable", "forced", "last"]
"""A later step may go up in place of a durable one, unless a rule keeps it. The last is in the run
before its call returns."""
Report = Callable[[Saved, Store, float, float | None, bool], None]
"""Takes a save, its folder, its start, its pause, and whether it is durable."""

_LOG = logging.getLogger("xla_dcp")
_PATIENCE_SECONDS = 2.0
"""The longest that any one write to the run holds up a local save."""


class _Plan(NamedTuple):
    attempt: str
    notes: Notes
    kept: set[str] | None
    """None until the job knows which local steps it needs."""


class LocalTier:
    def __init__(
        self,
        folder: Store,
        copies: int,
        history: History,
        options: WriteOptions,
        outages: Outages,
        uploader: Uploader,
        report: Report,
        ranks: Ranks,
    ) -> None:
        self.folder, self.uploader, self._copies, self._history = folder, uploader, copies, history
        self._options, self._outages, self._report = options, outages, report
        # The two run side by side, and each uses at most three quarters of its limit.
        limit = options.memory_limit
        self._local_options = replace(options, memory_limit=limit // 2, threads=None)
        self._upload_options = replace(options, memory_limit=limit * 3 // 4)
        self._generation, self._line = Generation(history), Line(history.policy.rules)
        self._knows_kept = self._has_warned = False
        self._skips_upload = False
        """The last upload lost its local files, so the next durable step is saved directly."""
        self._has_lost_promised = False
        self._last_durable: Stamp | None = None
        self._restored: Upload | None = None
        """On the first rank, the step that was restored, if the run lacks it."""
        self.damaged: set[str] = set()
        """On the first rank, the attempts that have failed a restore."""
        self._ranks = Ranks()
        if ranks.size > 1:
            connection = ranks.new_connection(f"uploads-{ranks.broadcast(secrets.token_hex(8))}")
            connection.connect()
            self._ranks = Ranks(connection)
            self._ranks.next_timeout = connection.timeout

    def save(
        self,
        flat: FlatState,
        step: int,
        metrics: dict[str, float],
        reach: Reach,
        ranks: Ranks,
        began: float,
        pause: float | None,
    ) -> list[str]:
        """It returns the warnings."""
        with ranks.together():
            plan = ranks.broadcast(self._plan(step, metrics, reach) if ranks.is_first else None)
            stamp, name = cast(Stamp, plan.notes.local), folder_name(step, plan.attempt)
            saved = self._save_locally(flat, name, plan, ranks)
            is_due = stamp.due == step
            coming = Upload(step, plan.attempt, is_due, is_due and reach != "durable", metrics)
            verdict = self._judge(coming, saved) if ranks.is_first else None
            is_direct, has_turn, kept = ranks.broadcast(verdict)
            if isinstance(saved, Saved):
                self._report(saved, self.folder.child(name), began, pause, False)
            remove_all_but(self.folder, kept)
            if has_turn:
                held_up = pause or time.perf_counter() - began
                self.uploader.start(partial(self._upload, began, held_up))
        warnings = saved.warnings if isinstance(saved, Saved) else self._first_warning(saved)
        if reach == "last" and not is_direct:
            self.uploader.wait()
            if not (is_direct := self._skips_upload):
                self._require_durable(stamp)
        if is_direct:
            self.uploader.wait()
            history, self._skips_upload = self._history, False
            with nullcontext() if reach == "last" else self._outages.bearing(step):
                direct = save_step(flat, history, step, metrics, self._options, ranks, stamp)
                self._committed(direct, stamp, began, pause)
                warnings = list(dict.fromkeys(warnings + direct.warnings))
                if not isinstance(saved, Saved):
                    self._line.newest = ""  # It is older, and its room may be what was lacking.
            ranks.failures = []  # One that was borne does not end a blocking call.
        return warnings

    def resumed(
        self,
        mark: JobMark,
        base: LocalStep | None,
        steps: Sequence[StepInfo],
        owed: list[Identity],
        ranks: Ranks,
    ) -> None:
        """All ranks call this, and the first gives the arguments. The `owed` steps go up now."""
        if ranks.is_first:
            self._generation.resumed(mark, base, owed[-1][0] if owed else -1)
            self._knows_kept, self._restored = True, None
        has_turn = self._take_up([Upload(*one, is_repeat=True) for one in owed])
        if base is not None:
            own = Upload(base.stamp.step, base.attempt, is_repeat=True)
            self._line.newest = own.name
            is_durable = any(info.is_good and info.notes.local == base.stamp for info in steps)
            self._restored = None if is_durable or own[:2] in owed else own
        self._start_if(has_turn, ranks)

    def make_restored_durable(self, ranks: Ranks) -> None:
        """From its files, since the state may hold only a part of it."""
        restored, self._restored = self._restored, None
        self._start_if(self._take_up([restored] if restored else []), ranks)
        self.uploader.raise_failure()
        self._outages.raise_borne()

    def wait(self) -> None:
        self.uploader.wait()
        self._generation.wait()

    def raise_failure(self) -> None:
        self.uploader.raise_failure()
        if self._has_lost_promised:
            self._outages.raise_borne()

    def _take_up(self, uploads: list[Upload]) -> bool:
        new = [one for one in uploads if one[:2] not in self._line.waiting()]
        return sum(map(self._line.add, new)) > 0

    def _start_if(self, has_turn: bool, ranks: Ranks) -> None:
        if ranks.broadcast(has_turn):
            self.uploader.start(partial(self._upload, time.perf_counter(), None))

    def _require_durable(self, stamp: Stamp) -> None:
        if self._last_durable != stamp:
            self.uploader.raise_failure()
            self._outages.raise_borne()
            raise CheckpointError(f"step {stamp.step} was saved locally, but could not be uploaded")

    def _plan(self, step: int, metrics: dict[str, float], reach: Reach) -> _Plan:
        if reach != "local":
            self._line.wait_for_quick_upload(_PATIENCE_SECONDS)
        notes = self._generation.stamp(
            step, reach != "local", self._line.waiting, _PATIENCE_SECONDS
        )
        kept = self._line.kept() if self._knows_kept else None
        return _Plan(new_attempt(), replace(notes, metrics=metrics), kept)

    def _judge(self, coming: Upload, saved: Saved | FolderError) -> tuple[bool, bool, set[str]]:
        """Whether to save it directly, whether to start an upload, and the folders that stay."""
        is_whole, self._knows_kept = isinstance(saved, Saved), True
        is_direct = coming.is_due and (self._skips_upload or not is_whole)
        coming = coming._replace(is_due=False, is_promised=False) if is_direct else coming
        has_turn = is_whole and self._line.add(coming)
        return is_direct, has_turn, self._line.kept()

    def _save_locally(
        self, flat: FlatState, name: str, plan: _Plan, ranks: Ranks
    ) -> Saved | FolderError:
        if plan.kept is not None:
            remove_all_but(self.folder, {name, *plan.kept})
        return save_locally(
            flat,
            self.folder.child(name),
            plan.attempt,
            encode_notes(plan.notes),
            self._local_options,
            ranks,
            copies=self._copies,
            files=self._options.threads or self._history.store.tuning.threads,
        )

    def _upload(self, began: float, pause: float | None) -> None:
        """One turn: until the line is empty, or the storage or a rank is out of reach."""
        ranks, late, is_cut_off = self._ranks, LateFailure(), False
        self._line.begin_turn()
        while not is_cut_off and (coming := ranks.broadcast(self._line.first())):
            warnings, failures = [], []
            try:
                with ranks.together():
                    try:
                        warnings = self._store(coming, began, pause)
                    finally:
                        failures = ranks.failures  # The same on every rank.
            except BaseException as raised:
                failures = failures or [as_checkpoint_error(raised)]
                if all(isinstance(one, CorruptCheckpointError) for one in failures):
                    warnings = self._bear_loss(coming, failures[0])
                else:
                    with late, self._outages.bearing(coming.step):
                        raise next(
                            x for x in failures if not isinstance(x, CorruptCheckpointError)
                        ) from raised
            is_cut_off = any(isinstance(one, OutageError | LostContactError) for one in failures)
            if ranks.is_first:
                self._line.finish(is_outage=is_cut_off)
            with late:
                if not is_cut_off and not ranks.broadcast(coming.name in self._line.kept()):
                    remove(self.folder, [coming.name])
                for text in warnings:
                    warn(text)
        late.raise_first()

    def _store(self, coming: Upload, began: float, pause: float | None) -> list[str]:
        with (ranks := self._ranks).together():
            attempt = ranks.broadcast(new_attempt()) if coming.is_repeat else coming.attempt
            (copies := locate(self.folder.child(coming.name), ranks)).require_whole()
            stamp = cast(Stamp, (notes := decode_notes(copies.checkpoint)).local)
            save = partial(upload, copies, attempt, self._upload_options, ranks)
            saved = store_step(
                save, self._history, coming.step, notes.metrics, ranks, stamp, notes.layout
            )
        self._committed(saved, stamp, began, pause)
        return saved.warnings

    def _committed(self, saved: Saved, stamp: Stamp, began: float, pause: float | None) -> None:
        self._last_durable, self._has_lost_promised = stamp, False
        self._report(saved, self._history.store.child(str(stamp.step)), began, pause, True)
        if self._ranks.is_first:
            self._generation.committed()

    def _bear_loss(self, coming: Upload, error: CheckpointError) -> list[str]:
        """A folder's fault does not stop training."""
        problem = f"step {coming.step} could not be uploaded: {error}"
        _LOG.error("%s; the next step will be saved in its place", problem)
        self._skips_upload, self._has_lost_promised = True, coming.is_promised
        self._outages.retry(problem)
        return self._first_warning(error)

    def _first_warning(self, error: Exception) -> list[str]:
        had_warned, self._has_warned = self._has_warned, True
        text = (
            "a local folder is full or failing, or another run uses it, so durable steps may "
            f"bypass the tier: {error}"
        )
        _LOG.info("%s", text)
        return [] if had_warned else [text]
