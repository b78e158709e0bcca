"""transformers' Trainer, with its checkpoints made by a `CheckpointManager`."""

from __future__ import annotations

import json
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

from xla_dcp.errors import CheckpointError, warn
from xla_dcp.hf import trainer_checks as checks
from xla_dcp.hf import trainer_stock as stock
from xla_dcp.hf.adapters import resized_weights
from xla_dcp.hf.trainer_progress import Pace, Position, Progress, generators, set_generators
from xla_dcp.hf.trainer_run import FOLDER, TrainerRun
from xla_dcp.hf.trainer_weights import bare, gathered, keeping_ties, without_wrapper
from xla_dcp.manager.manager import CheckpointManager
from xla_dcp.ranks.calls import has_process_group, ranks_of
from xla_dcp.state.names import unwrapped
from xla_dcp.state.trainable import Trainable
from xla_dcp.stores.redaction import split_query
from xla_dcp.stores.uris import Uri, normalize
from xla_dcp.tensors.adapters import xla_runtime

# transformers' annotations do not cover what is overridden here.
_Base: Any = object
_Stock: Any = transformers.Trainer


class CheckpointMixin(_Base):  # type: ignore[misc]
    """Gives any subclass of transformers' Trainer the checkpoints of `xla_dcp.hf.Trainer`.

    class MyTrainer(xla_dcp.hf.CheckpointMixin, Seq2SeqTrainer): ...
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        checks.require_mixin_first(cls, CheckpointMixin)

    def __init__(
        self,
        *args: Any,
        checkpoint_uri: Uri | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        checks.require_known_methods(transformers.Trainer)
        checks.check_bases(type(self), CheckpointMixin)
        checks.check_options(checkpoint_options or {})
        self._checkpoint_uri = None if checkpoint_uri is None else normalize(checkpoint_uri)
        self._checkpoint_options = dict(checkpoint_options or {})
        self.checkpoint_manager: CheckpointManager | None = None
        """That of the running or the last `train`, for `last_save`, `preempted` and the like."""
        self._running: TrainerRun | None = None
        given = [*args, *kwargs.values()]
        arguments = next((x for x in given if isinstance(x, transformers.TrainingArguments)), None)
        if arguments is not None:
            checks.check_arguments(arguments)
        # transformers refuses to save the optimizer of a model that it sharded as it loaded it.
        is_refused = arguments is not None and any(map(_is_sharded_at_load, given))
        with _setting(arguments, "save_only_model", True) if is_refused else nullcontext():
            super().__init__(*args, **kwargs)
        checks.check_strategy(self)
        if self.args.enable_jit_checkpoint:
            # It saves in the middle of a step, and at another step on each rank.
            jit = self.pop_callback(transformers.trainer_jit_checkpoint.JITCheckpointCallback)
            jit.on_train_end(self.args, self.state, self.control)

    def checkpoint_state(self) -> dict[str, Any]:
        """What is saved and restored, beside the loop's own progress. Extend it to keep more.

        It is called at every step. A restore fills what you add in place, so add tensors, objects
        with a state dict, or dicts that the Trainer keeps.
        """
        model = without_wrapper(self.model)
        is_peft = hasattr(model, "peft_config")
        state = {
            "model": Trainable(model, keep=self._resized_weights) if is_peft else model,
            "optimizer": _innermost(self.optimizer),
            "scheduler": self.lr_scheduler,
        }
        scaler = getattr(self.accelerator, "scaler", None)
        return state if scaler is None else state | {"scaler": scaler}

    def train(
        self,
        resume_from_checkpoint: Uri | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As transformers' own. `resume_from_checkpoint="auto"` resumes if there is a checkpoint.

        Raises:
            SystemExit: With the code 143, once the step of a SIGTERM has been committed.
        """
        self._join_hosts()
        output_dir = self._get_output_dir(trial)
        run = TrainerRun(self, self._run_uri(output_dir), output_dir, self._checkpoint_options)
        self.checkpoint_manager = run.manager
        with run.manager, _setting(self, "_running", run):
            run.find(resume_from_checkpoint)
            if self.args.auto_find_batch_size and (size := run.peek().get("train_batch_size")):
                self._train_batch_size = size
            return super().train(None, trial, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that `from_pretrained` opens. Every rank must call this."""
        is_xla = self.args.device.type == "xla"
        if not (is_xla or self.is_fsdp_enabled):
            super().save_model(output_dir, _internal_call)
            return
        self._join_hosts()
        if is_xla:
            xla_runtime().sync()
        ranks = ranks_of(None, self._checkpoint_options.get("timeout"), alone=False)
        # Under SPMD, transformers takes every host for the first.
        writes = self.args.should_save and (ranks.is_first or self.args.save_on_each_node)
        weights = gathered(self.model, keep=writes)
        with ranks.call("save_model"), self._bare_model():
            if writes:
                self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    # Before the loop.

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        if self._running is not None:
            self._running.begin(dataloader)
        return super().set_initial_training_values(args, dataloader, *rest)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: None,
        trial: Any,
    ) -> tuple[int, int]:
        """Only a restore shows which step is sound, so the model is prepared and filled first."""
        run, counts = self._trainer_run, (max_steps, num_update_steps_per_epoch, num_train_epochs)
        has_length = transformers.trainer_utils.has_length(run.loader)
        samples = self.get_total_train_batch_size(self.args)
        run.steps_per_epoch = num_update_steps_per_epoch
        run.pace = Pace(samples, num_update_steps_per_epoch if has_length else None)
        folder, progress = run.source and run.source.stock, None
        epoch, batches = super()._init_training_state(*counts, folder, trial)
        if folder:
            self._resume_stock(folder, max_steps)
        elif run.source is not None:
            self._prepare_for_training(max_steps, run.loader, None)
            if (progress := run.resume()) is not None:
                with tempfile.TemporaryDirectory() as folder:
                    state = progress.state | {"best_model_checkpoint": None}
                    Path(folder, stock.STATE_FILE).write_text(json.dumps(state))
                    epoch, batches = super()._init_training_state(*counts, folder, trial)
                self.state.best_model_checkpoint = run.find_best(progress)
        accumulation = self.args.gradient_accumulation_steps
        by_step = Position(epoch, batches // accumulation, has_ended=True)
        run.position = self._saved_position(progress) or by_step
        has_stopped = self.state.global_step > 0 and self._has_stopped_early()
        run.is_over = has_stopped or self.state.global_step >= max_steps
        if not run.is_over:
            return run.position.epoch, run.position.steps * accumulation
        # transformers would train one step more. At most, the end of the last epoch is left.
        if run.position.has_ended:
            return num_train_epochs, 0
        return run.position.epoch, num_update_steps_per_epoch * accumulation

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        if (run := self._trainer_run).prepared is None:
            prepare = super()._prepare_for_training
            run.prepared = prepare(max_steps, train_dataloader, resume_from_checkpoint)
        return run.prepared

    def _wrap_model(self, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        if not (training and self.is_fsdp_xla_enabled):
            return super()._wrap_model(model, training, *args, **kwargs)
        if without_wrapper(model) is model:
            with keeping_ties(model):
                model = super()._wrap_model(model, training, *args, **kwargs)
        self.create_optimizer()  # transformers leaves it until the model is wrapped, and forgets.
        return model

    # The loop.

    def _run_epoch(self, **loop: Any) -> None:
        run = self._trainer_run
        is_first = loop["epoch"] == loop["epochs_trained"]
        if not is_first:
            run.position = Position(loop["epoch"])
        if is_first and (now := run.resumed_generators) is not None:
            loop["resume_from_checkpoint"] = FOLDER  # Any name makes transformers skip batches.
            batches = loop["steps_trained_in_current_epoch"]
            is_midway = 0 < batches < loop["steps_in_epoch"]
            if self.args.dataloader_persistent_workers and self.state.global_step:
                # Their first start draws a seed, which the run did long ago.
                iter(getattr(run.loader, "base_dataloader", ()))
            # XLA's generator moves on with each batch that is fetched, so it is set only here.
            xla = {"xla": now.pop("xla")} if "xla" in now else {}
            set_generators((run.epoch_generators if is_midway else now) | xla)
        elif is_first and run.source is not None:
            loop["resume_from_checkpoint"] = run.source.stock
        run.epoch_generators = generators()
        run.last_step = self.state.global_step
        if run.is_over:  # Only the epoch's end is left.
            self.control.should_training_stop = True
        super()._run_epoch(**loop)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (now := self._trainer_run.resumed_generators) is not None:
            set_generators(now)
            return
        try:
            super()._load_rng_state(checkpoint)
        except KeyError as error:
            if error.args != ("xla",):  # One from a CPU or a GPU has no such generator.
                raise

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """transformers calls this after each step, and again after each epoch."""
        run, step = self._trainer_run, self.state.global_step
        is_step, run.last_step = step > run.last_step, step
        if is_step:
            run.position = run.position.after_step()
        else:
            is_midway = run.position.steps < run.steps_per_epoch
            if is_midway and run.manager.preempted:
                return  # The epoch has not ended, so an evaluation now would change the run.
            run.position = run.position.after_end(is_midway and self.control.should_training_stop)
        if self.args.device.type == "xla":
            # The loader would do so next. A save before that would compile a second graph.
            xla_runtime().sync()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_step and run.last_offered != step:
            run.save(force=False)
        if run.manager.preempted:
            if not self.args.enable_jit_checkpoint:
                # If `train` returned, the script would publish a half-trained model.
                raise SystemExit(128 + signal.SIGTERM)
            self.control.should_training_stop = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._trainer_run.save(force=True)

    # After the loop.

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._trainer_run.manager.wait()
        # With a limit of 1, transformers would delete the stock Trainer's checkpoints.
        with _setting(self.args, "save_total_limit", None):
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if not (os.path.isdir(best) and stock.is_whole(best)):
            self._trainer_run.restore_model(best)
        elif stock.needs_own_loader(best, self):
            super()._load_best_model()
        elif stock.has_adapter(best):
            with self._bare_model():
                super()._load_best_model()
        else:
            stock.restore_weights(self.model, best)

    # None of the rest overrides anything.

    @property
    def _trainer_run(self) -> TrainerRun:
        if self._running is None:
            raise CheckpointError(
                "the Trainer saves and restores checkpoints only inside train(); outside it, use "
                "save_model or xla_dcp.restore"
            )
        return self._running

    @cached_property
    def _resized_weights(self) -> list[str]:
        """New rows of an embedding start at random, so no base has them."""
        model = without_wrapper(self.model)
        named = model.named_parameters(remove_duplicate=False)
        shapes = {unwrapped(key): tuple(x.shape) for key, x in named}
        return resized_weights(shapes, getattr(model, "name_or_path", None))

    @contextmanager
    def _bare_model(self) -> Iterator[None]:
        with bare(self.model) as model, _setting(self, "model", model):
            yield

    def _run_uri(self, output_dir: str) -> str:
        """Each trial of a search has a folder of its own."""
        if (uri := self._checkpoint_uri) is None:
            return os.path.join(output_dir, FOLDER)
        path, query = (uri, "") if os.path.isabs(uri) else split_query(uri)
        trial = os.path.relpath(output_dir, self.args.output_dir)
        return uri if trial == "." else f"{path}/{trial}{query}"

    def _join_hosts(self) -> None:
        """accelerate makes no process group on XLA."""
        is_xla = self.args.device.type == "xla"
        if is_xla and not has_process_group() and xla_runtime().host_count() > 1:
            xla_runtime().join_hosts()

    def _resume_stock(self, folder: str, max_steps: int) -> None:
        if stock.needs_own_loader(folder, self):
            self._prepare_for_training(max_steps, self._trainer_run.loader, folder)
            return
        if has_adapter := stock.has_adapter(folder):
            with self._bare_model():
                self._load_from_checkpoint(folder)
        self._prepare_for_training(max_steps, self._trainer_run.loader, None)
        if not has_adapter:
            stock.restore_weights(self.model, folder)
        optimizer = _innermost(self.optimizer)
        stock.restore_optimizer(
            optimizer, self.lr_scheduler, folder, trusted=self._trainer_run.trusted
        )
        self._load_scaler(folder)

    def _has_stopped_early(self) -> bool:
        """Other callbacks stop a run so that it can go on later, as at a job's time limit."""
        return self.args.restore_callback_states_from_checkpoint and any(
            one.early_stopping_patience_counter >= one.early_stopping_patience
            for one in self.callback_handler.callbacks
            if isinstance(one, transformers.EarlyStoppingCallback)
        )

    def _saved_position(self, progress: Progress | None) -> Position | None:
        if progress is None or self.args.ignore_data_skip:
            return None
        if (then := progress.pace) == (now := self._trainer_run.pace):
            return progress.position
        warn(
            f"a step had {then.samples_per_step} samples and an epoch {then.steps_per_epoch} "
            f"steps, and they now have {now.samples_per_step} and {now.steps_per_epoch}, so some "
            "samples are skipped or repeated. On other ranks, keep the global batch size the same"
        )
        return None


class Trainer(CheckpointMixin, _Stock):  # type: ignore[misc]
    """transformers' Trainer, with sharded, atomic checkpoints that are saved in the background.

        trainer = xla_dcp.hf.Trainer(model, args, train_dataset=data)
        trainer.train(resume_from_checkpoint="auto")

    It takes transformers' own arguments, and two more.

    Args:
        checkpoint_uri: The run's folder, on a bucket or a disk that all hosts share. By default,
            `_checkpoints` in `output_dir`.
        checkpoint_options: For the `CheckpointManager`, such as `local` and `storage_options`,
            and `trusted` and `exclude` for its restores.
    """


def _innermost(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _is_sharded_at_load(model: object) -> bool:
    is_module = isinstance(model, torch.nn.Module)
    return is_module and bool(getattr(model, "is_distributed_loading_by_transformers", False))


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)
