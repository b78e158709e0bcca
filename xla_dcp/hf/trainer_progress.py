"""The entries of a Trainer's checkpoint that say where its loop stands."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from xla_dcp.per_rank import PerRank
from xla_dcp.state.random_state import RandomState
from xla_dcp.stores.redaction import public_uri

Generators = dict[str, Any]


@dataclass(frozen=True)
class Position:
    """transformers works this out from the step, which is wrong once an epoch has ended early."""

    epoch: int = 0
    steps: int = 0
    """Of the optimizer, in this epoch."""
    has_ended: bool = False
    """Whether the end of an epoch, with its evaluation, has come since the last step."""

    def after_step(self) -> Position:
        return Position(self.epoch, self.steps + 1)

    def after_end(self, is_cut_short: bool) -> Position:
        """A run that was stopped in the middle of an epoch may be given more steps."""
        return replace(self, has_ended=True) if is_cut_short else Position(self.epoch + 1, 0, True)


@dataclass(frozen=True)
class Pace:
    """While this stays the same, a position means the same samples on any number of ranks."""

    samples_per_step: int
    steps_per_epoch: int | None
    """None for a stream of unknown length."""


@dataclass(frozen=True)
class Progress:
    state: dict[str, Any]
    """What transformers writes to trainer_state.json."""
    position: Position
    pace: Pace
    best_step: int | None
    """If the best checkpoint is a step of the same run, wherever that has been moved."""
    is_model_only: bool

    def encode(self) -> str:
        return json.dumps(vars(self), default=asdict)

    @classmethod
    def decode(cls, text: str) -> Progress:
        found = json.loads(text)
        known = {field.name for field in fields(TrainerState)}
        found["state"] = {name: value for name, value in found["state"].items() if name in known}
        parts = {"position": Position(**found["position"]), "pace": Pace(**found["pace"])}
        return cls(**found | parts)


def plain_state(trainer: Any) -> dict[str, Any]:
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable: list[Any] = [one for one in callbacks if isinstance(one, ExportableState)]
    state = {field.name: getattr(trainer.state, field.name) for field in fields(TrainerState)}
    state["stateful_callbacks"] = TrainerState(stateful_callbacks=exportable).stateful_callbacks
    if (best := state["best_model_checkpoint"]) is not None and "://" in best:
        state["best_model_checkpoint"] = public_uri(best)
    return state


class WhenSaved:
    """An entry that costs nothing at the steps that are not saved."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make

    def state_dict(self) -> dict[str, Any]:
        return self._make()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("a restore is given plain entries in its place")


def generators() -> Generators:
    state: Generators = RandomState().state_dict()["generators"].value.state_dict()
    return state


def set_generators(state: Generators) -> None:
    RandomState().load_state_dict({"generators": PerRank(state)})


def own_value(holder: PerRank[Any], rank: int) -> Any:
    """A new rank carries on an old one's streams, or it would repeat the run's first draws."""
    return holder.value if holder.values is None else holder.values[rank % len(holder.values)]
