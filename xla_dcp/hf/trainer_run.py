"""One call of `Trainer.train`: where it resumes from, and the steps that it saves."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch

from xla_dcp.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    StateMismatchError,
    name_some,
    warn,
)
from xla_dcp.hf import trainer_stock as stock
from xla_dcp.hf.trainer_progress import (
    Generators,
    Pace,
    Position,
    Progress,
    WhenSaved,
    generators,
    own_value,
    plain_state,
)
from xla_dcp.manager.manager import CheckpointManager
from xla_dcp.manager.steps import step_uri
from xla_dcp.per_rank import PerRank
from xla_dcp.ranks.calls import ranks_of
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.restoring.restore import restore
from xla_dcp.state.walking import is_live
from xla_dcp.stats import RestoreReport
from xla_dcp.stores.redaction import public_uri, split_query
from xla_dcp.stores.uris import Uri, normalize

T = TypeVar("T")
_BEST = "best_step"
"""The metric by which the manager keeps the Trainer's choice: the first step with its maximum."""
# push_to_hub leaves out what begins with "_", and the stock Trainer prunes only "checkpoint-*".
FOLDER = "_checkpoints"
_OWN_KEYS = ("trainer", "ranks")


class Source(NamedTuple):
    """With no field set, the run's newest step."""

    step: int | None = None
    elsewhere: str | None = None
    """A checkpoint of ours outside the run."""
    stock: str | None = None
    may_be_absent: bool = False


class TrainerRun:
    def __init__(self, trainer: Any, uri: Uri, output_dir: str, options: Mapping[str, Any]) -> None:
        args, options = trainer.args, dict(options)
        self._trainer, self._uri, self._output_dir = trainer, normalize(uri), output_dir
        self.trusted = bool(options.pop("trusted", False))
        self._exclude = options.pop("exclude", None)
        self._reading = {n: options[n] for n in ("storage_options", "memory_limit") if n in options}
        options.setdefault(
            "handle_sigterm", args.save_strategy != "no" or args.enable_jit_checkpoint
        )
        self._has_best = args.metric_for_best_model is not None
        self.manager = CheckpointManager(
            uri,
            every=None,
            keep=limit if (limit := args.save_total_limit or 0) > 0 else None,
            keep_best=_BEST if self._has_best else None,
            keep_includes_best=True,
            best_mode="max",
            **options,
        )
        self._ranks = ranks_of(None, options.get("timeout"), alone=False)
        self._has_own_uri = self._uri != normalize(os.path.join(output_dir, FOLDER))
        self._has_checked_entries = False
        self.source: Source | None = None
        self.begin(None)

    def begin(self, loader: Any) -> None:
        """`auto_find_batch_size` may begin the loop several times."""
        self.loader = loader
        self.prepared: Any = None
        self.last_step = self.last_offered = -1
        """The step that `position` is at, and the last that the manager was given."""
        self.position, self.pace, self.steps_per_epoch = Position(), Pace(0, None), 0
        self.epoch_generators: Generators = {}
        """As they were when the epoch began, since a sampler may have drawn its order from them."""
        self.resumed_generators: Generators | None = None
        self._best_step: int | None = None
        self.is_over = False
        """Whether it resumes a run that had come to its end."""

    def find(self, wanted: Uri | bool | None) -> None:
        """`wanted` is `resume_from_checkpoint`."""
        if wanted is True or wanted == "auto":
            self.source = self._newest()._replace(may_be_absent=wanted is not True)
        elif wanted is not None and wanted is not False:
            steps = self.manager.steps()
            self.source = self._on_first_rank(lambda: self._named(normalize(wanted), steps))

    def peek(self) -> dict[str, Any]:
        """The saved `TrainerState`, with nothing restored."""
        if self.source is not None and self.source.stock is not None:
            return stock.saved_state(self.source.stock)
        state = {"trainer": {"progress": ""}}
        found = self._read(state, keys="trainer")
        return Progress.decode(state["trainer"]["progress"]).state if found else {}

    def resume(self) -> Progress | None:
        """Fill the Trainer's objects. None if there is nothing to resume from."""
        entries, holder = self._entries(), PerRank[Any](None, on_resize="all")
        state: dict[str, Any] = entries | {"trainer": {"progress": ""}, "ranks": {"own": holder}}
        # Whether the rest may be missing shows only once the progress has been read.
        rest = [key for key in {*entries, "scaler"} if key != "model"]
        if (report := self._read(state, optional=rest, exclude=self._exclude)) is None:
            return None
        progress = Progress.decode(state["trainer"]["progress"])
        where = report.stats.uri if report.stats else "the checkpoint"
        if progress.is_model_only:
            stock.warn_of_model_only(where)
        else:
            _require_fit(report, where)
        own = own_value(state["ranks"]["own"], self._ranks.rank)
        self.resumed_generators, self.epoch_generators = own["now"], own["epoch"]
        self._trainer.current_flos = own["flos"]
        return progress

    def find_best(self, progress: Progress) -> str | None:
        """Where the checkpoint that was the best is now."""
        best: str | None = progress.state["best_model_checkpoint"]
        is_own = self.source is not None and self.source.elsewhere is None
        if best is None:
            return None
        if is_own and progress.best_step is not None:
            if progress.best_step in self.manager.steps():
                self._best_step = progress.best_step
                return step_uri(self._uri, progress.best_step)
        elif self._on_first_rank(lambda: self._exists(best)):
            return best
        warn(f"the best checkpoint so far, {best}, is gone, so only a better one can be loaded")
        return None

    def save(self, *, force: bool) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if force and trainer.state.best_global_step == step:
            self._best_step, trainer.state.best_model_checkpoint = step, step_uri(self._uri, step)
        state = self._entries()
        if trainer.args.save_only_model:
            state = {"model": state["model"]}
        state["ranks"] = WhenSaved(self._of_this_rank)
        if self._ranks.is_first:  # Each rank's log has its own timings.
            state["trainer"] = WhenSaved(self._progress)
        self.last_offered = step
        self.manager.save(step, state, force=force, metrics=self._metrics())

    def restore_model(self, uri: str) -> None:
        state = {"model": self._entries()["model"]}
        restore(state, uri, keys="model", trusted=self.trusted, **self._reading)

    def _entries(self) -> dict[str, Any]:
        entries = dict(self._trainer.checkpoint_state())
        if "model" not in entries or any(key in entries for key in _OWN_KEYS):
            raise CheckpointError(
                f"checkpoint_state() must keep 'model', and leave {name_some(_OWN_KEYS)} free"
            )
        if not self._has_checked_entries:
            _require_fillable(entries, self._trainer.checkpoint_state())
            self._has_checked_entries = True
        return entries

    def _progress(self) -> dict[str, str]:
        trainer, position = self._trainer, self.position
        if trainer.state.global_step > self.last_step >= 0:  # A callback saves from on_step_end.
            position = position.after_step()
        if trainer.control.should_epoch_stop and not position.has_ended:
            position = Position(position.epoch, self.steps_per_epoch)
        state, is_model_only = plain_state(trainer), trainer.args.save_only_model
        progress = Progress(state, position, self.pace, self._best_step, is_model_only)
        return {"progress": progress.encode()}

    def _of_this_rank(self) -> dict[str, PerRank[Any]]:
        flos = self._trainer.current_flos
        return {"own": PerRank({"now": generators(), "epoch": self.epoch_generators, "flos": flos})}

    def _metrics(self) -> dict[str, float]:
        state = self._trainer.state
        # With one that every step has, the manager keeps no step for being the last with metrics.
        metrics = {"epoch": float(state.epoch or 0)}
        for entry in reversed(state.log_history):
            if entry.get("step") != state.global_step:
                break
            numbers = {name: float(x) for name, x in entry.items() if isinstance(x, Real)}
            metrics = numbers | metrics
        metrics.pop("step", None)
        if self._has_best:
            metrics[_BEST] = math.nan if self._best_step is None else self._best_step
        return metrics

    def _read(self, state: dict[str, Any], **choice: Any) -> RestoreReport | None:
        if (source := self.source) is None:
            return None
        if source.elsewhere is not None:
            return restore(state, source.elsewhere, trusted=self.trusted, **self._reading, **choice)
        step = self.manager.restore(state, step=source.step, trusted=self.trusted, **choice)
        if step is None and not source.may_be_absent:
            raise _NothingToResume(
                f"there is no checkpoint in {public_uri(self._uri)}, and no whole one of the "
                f"stock Trainer's in {self._output_dir}; resume_from_checkpoint='auto' starts "
                "afresh in that case"
            )
        return self.manager.last_restore

    def _newest(self) -> Source:
        if not (folders := self._on_first_rank(lambda: stock.folders_in(self._output_dir))):
            return Source()
        newest = max(self.manager.steps(), default=-1)
        for step, (folder, is_whole) in sorted(folders.items(), reverse=True):
            if step > newest and is_whole:
                if newest >= 0 or self._has_own_uri:
                    warn(
                        f"{folder} is resumed, since {public_uri(self._uri)} has no step that "
                        "high. If it is from another run, move it away"
                    )
                return Source(stock=folder)
            if step > newest:
                warn(f"{folder} is half written, so it is not resumed")
        return Source()

    def _named(self, uri: str, steps: list[int]) -> Source:
        path, run = (u if os.path.isabs(u) else split_query(u)[0] for u in (uri, self._uri))
        parent, _, name = path.rpartition("/")
        if path == run:
            return Source()
        if parent == run and name.isascii() and name.isdigit():
            return Source(int(name))
        if os.path.isabs(uri) and stock.is_whole(uri):
            return Source(stock=uri)
        if os.path.isabs(uri) and (step := stock.step_in_name(uri)) is not None:
            # Scripts spell out where the stock Trainer would have put it.
            if parent == normalize(self._output_dir):
                if step in steps or not stock.has_weights(uri):
                    return Source(step)
            elif os.path.isdir(other := os.path.join(parent, FOLDER, str(step))):
                return Source(elsewhere=other)
            if os.path.isdir(uri) and not os.path.exists(os.path.join(uri, ".metadata")):
                raise CheckpointError(f"{uri} is half written, so it cannot be resumed")
        return Source(elsewhere=uri)

    def _exists(self, uri: str) -> bool:
        try:
            if not os.path.isdir(uri):
                open_checkpoint(uri, self._reading.get("storage_options"), trusted=False)
        except CheckpointNotFoundError:
            return False
        return True

    def _on_first_rank(self, look: Callable[[], T]) -> T:
        with self._ranks.call("search for the Trainer's checkpoint"):
            return self._ranks.decide(None, lambda _: look())


class _NothingToResume(CheckpointNotFoundError, ValueError):
    """transformers raises ValueError, and scripts catch that to start afresh."""


def _require_fillable(entries: Mapping[Any, Any], again: Mapping[Any, Any]) -> None:
    """`again` comes from a second call, and so shows which dicts the Trainer keeps."""
    for key, value in entries.items():
        if isinstance(value, dict):
            if value is not again.get(key):
                _require_fillable(value, again.get(key, {}))
        elif not (is_live(value) or isinstance(value, torch.Generator)):
            raise CheckpointError(
                f"a restore cannot fill the {type(value).__name__} that checkpoint_state() has "
                f"under {key!r}. Keep it in a dict that is an attribute, and give that same dict"
            )


def _require_fit(report: RestoreReport, where: str) -> None:
    """A scaler may come and go with fp16."""
    missing, unexpected = (
        [key for key in keys if key.partition(".")[0] != "scaler"]
        for keys in (report.missing, report.unexpected)
    )
    if missing or unexpected:
        error = StateMismatchError(
            f"{where} does not fit this Trainer. Missing: {name_some(missing) or 'nothing'}. "
            f"Unexpected: {name_some(unexpected) or 'nothing'}"
        )
        error.missing, error.unexpected = missing, unexpected
        raise error
