"""The checkpointer that `xla_dcp.torchtitan` exports."""

from __future__ import annotations

import copy
import signal
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from xla_dcp.errors import CheckpointError, CheckpointNotFoundError, StateMismatchError, warn
from xla_dcp.manager import manager
from xla_dcp.state.random_state import RandomState

try:
    from torchtitan.components.checkpointer import (  # type: ignore[import-not-found]
        DATALOADER,
        EMA,
        MODEL,
    )
    from torchtitan.components.checkpointer import CheckpointManager as StockManager
    from torchtitan.tools import filesystem  # type: ignore[import-not-found]
except ImportError as error:
    raise ImportError(
        f"xla_dcp.torchtitan needs torchtitan 0.4, and the torch that it is made for ({error})"
    ) from error

_RUN_FOLDER, _RANDOM = "xla_dcp", "random"
# After its first step torchtitan gives the default group 100 s, which a slow upload can exceed.
_TIMEOUT_SECONDS = 1800
_SET_BY_FIELDS = {"every": "interval", "keep": "keep_latest_k", "blocking": "async_mode"}


class CheckpointManager(StockManager):  # type: ignore[misc]
    """Saves and resumes torchtitan's training state with `xla_dcp.CheckpointManager`.

        config.checkpointer = CheckpointManager.Config(folder="gs://bucket/run", interval=500)

    The steps go to `<folder>/xla_dcp/<step>`. torchtitan's own checkpointer, which this extends,
    still starts a run that has none of those, and writes the exports in `<folder>/step-<step>`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(StockManager.Config):  # type: ignore[misc]
        """torchtitan's own fields, and these."""

        async_mode: str = "async"
        """Any mode but "disabled" saves in the background."""
        options: dict[str, Any] = field(default_factory=dict)
        """For `xla_dcp.CheckpointManager`, such as `local`, `every_seconds` or `keep_every`."""
        trusted: bool = False
        """Let the checkpoint's values run code as they are unpickled."""

        def __post_init__(self) -> None:
            StockManager.Config.__post_init__(self)
            if self.purge_exempt is not None:
                raise CheckpointError("in place of purge_exempt, give options={'keep_every': N}")
            for option in self.options.keys() & _SET_BY_FIELDS.keys():
                raise CheckpointError(
                    f"in place of the option {option}, set {_SET_BY_FIELDS[option]}"
                )

    def __init__(self, config: Config, *, base_folder: str = "", **parts: Any) -> None:
        if dist.is_initialized() and dist.get_backend() == "fake":
            raise CheckpointError(
                "the fake backend has no other ranks to save with; set config.checkpointer = None"
            )
        options: dict[str, Any] = {
            "timeout": _TIMEOUT_SECONDS,
            "handle_sigterm": not config.load_only,
        }
        self._config = config
        self.manager = manager.CheckpointManager(
            filesystem.join(filesystem.join(base_folder, config.folder), _RUN_FOLDER),
            every=config.interval,
            keep=config.keep_latest_k or None,
            blocking=config.async_mode == "disabled",
            **options | config.options,
        )
        # The base class neither saves in the background, nor deletes anything.
        stock = copy.copy(config)
        stock.async_mode, stock.keep_latest_k = "disabled", 0
        stock.exclude_from_loading = [key for key in config.exclude_from_loading if key != _RANDOM]
        super().__init__(stock, base_folder=base_folder, **parts)
        self._states = {_RANDOM: RandomState(), **self.states}

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Restore `step`, or the newest, and return whether anything was loaded."""
        excluded = self._config.exclude_from_loading
        if unknown := [key for key in excluded if key not in self._states]:
            raise CheckpointError(
                f"exclude_from_loading has {unknown}, but the state has {list(self._states)}"
            )
        states = {key: one for key, one in self._states.items() if key not in excluded}
        if (restored := self._restore(states, None if step == -1 else step)) is None:
            return bool(super().load(step))
        if step == -1 and (newest := self._find_load_step()) > restored:
            warn(
                f"step {restored} is resumed, though {self.folder} has step-{newest}. Unless that "
                f"is only an export, pass --resume-step {newest} once to resume it"
            )
        if EMA in excluded:
            self.states[EMA].load_state_dict({})  # It starts again from the weights.
        return True

    @torch.no_grad()
    def save(self, curr_step: int, last_step: bool = False) -> bool:
        """Called at every step. After a SIGTERM it commits this one, and ends the process."""
        config = self._config
        if config.load_only:
            return False
        if curr_step == 0:
            return bool(super().save(curr_step, last_step))  # A seed, with only the weights.
        if last_step and config.last_save_model_only:
            # The export comes first: once the last step is committed, no restart would write it.
            super().save(curr_step, last_step)
        is_first = curr_step == 1 and config.enable_first_step_checkpoint
        saved = self.manager.save(curr_step, _Flattened(self._states), force=is_first or last_step)
        if last_step:
            self.manager.wait()
        elif self.manager.preempted:
            # torchtitan's loop has no way to be told to stop.
            self.close()
            raise SystemExit(128 + signal.SIGTERM)
        return saved

    def maybe_wait_for_saving(self) -> None:
        self.manager.wait()

    def close(self) -> None:
        self.manager.close()
        super().close()

    def _restore(self, states: dict[str, Any], step: int | None) -> int | None:
        state = (flattened := _Flattened(states)).state_dict()
        if DATALOADER in states:
            # Each rank reads only its own entries, whatever has grown inside them.
            state[DATALOADER] = dict.fromkeys(states[DATALOADER].state_dict())
        try:
            restored = self.manager.restore(state, step=step, trusted=self._config.trusted)
        except CheckpointNotFoundError:
            if step is None or self._find_load_step(max_step=step) != step:
                raise
            return None
        except StateMismatchError as error:
            if any(key.startswith(f"{DATALOADER}.") for key in (*error.missing, *error.unexpected)):
                error.args = (
                    "the data loader does not fit the checkpoint, as after a change of the "
                    f"data-parallel degree. With exclude_from_loading=[{DATALOADER!r}] its data "
                    f"starts again from the beginning. In detail: {error}",
                )
            raise
        if restored is not None:
            flattened.load_state_dict(state)
            if DATALOADER in states:
                states[DATALOADER].load_state_dict(state[DATALOADER])
        return restored


class _Flattened:
    """With the weights at the top, as torchtitan's tools expect. It does no work until a save."""

    def __init__(self, states: dict[str, Any]) -> None:
        self._states = states

    def state_dict(self) -> dict[str, Any]:
        weights = self._states[MODEL].state_dict()
        others = {key: one for key, one in self._states.items() if key != MODEL}
        if shared := weights.keys() & others.keys():
            raise CheckpointError(f"the model and the training state both have {sorted(shared)}")
        return {**weights, **others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states[MODEL].load_state_dict(state)
