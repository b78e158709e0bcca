"""What a step records about its run, in its own index."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from xla_dcp.errors import CheckpointError, MalformedError
from xla_dcp.format.index import NativeCheckpoint
from xla_dcp.layout import noting

Identity = tuple[int, str]
"""A step and the attempt that saved it, since a step may be saved again."""
Mode = Literal["min", "max"]
_Positive = Annotated[int, msgspec.Meta(ge=1)]

_KEY = "run"


@dataclass(frozen=True)
class Rule:
    """Keeps the multiples of `every`, or the `count` steps with the best value of `best`."""

    every: _Positive | None = None
    best: str | None = None
    mode: Mode = "min"
    count: _Positive = 1


@dataclass(frozen=True)
class Stamp:
    """Where a save of a job with a local tier stands in its run."""

    step: int
    generation: int
    """One more than that of the job before."""
    job: str
    serial: int
    """Counts the job's saves."""
    after: str
    """The job that had last marked the run when this one began."""
    run: str
    """A digest of the run's URI."""
    sequence: int
    """The highest that the job knew of."""
    due: int
    """The last step that was meant to become durable and had not yet, or -1."""
    waiting: tuple[Identity, ...]
    """The local steps before it whose uploads were not over."""

    @property
    def order(self) -> tuple[int, str, int]:
        return self.generation, self.job, self.serial


@dataclass(frozen=True)
class Notes:
    sequence: int = 0
    """Counts the run's saves from 1. It is 0 for a step that no manager saved."""
    metrics: dict[str, float] = field(default_factory=dict)
    abandoned: frozenset[Identity] = frozenset()
    """The steps that were there at the save, but that it does not descend from."""
    lineage: str = ""
    """Drawn by a job that starts afresh, and taken over by each job that resumes its steps."""
    promises: tuple[tuple[Rule, int], ...] = ()
    """Each rule that the lineage has had, and the sequence of the last save made under it."""
    rollback: int = 0
    """The number of the last rollback that the job had heeded."""
    carried: dict[str, float] = field(default_factory=dict)
    """The metrics of the checkpoint that it replaced, which hold if it has the same `weights`."""
    weights: str = ""
    local: Stamp | None = None
    layout: tuple[str, ...] = ()
    """The layout rules that the state has been through. They are noted beside the run's own."""


def encode_notes(notes: Notes) -> dict[str, Any]:
    fields = msgspec.to_builtins(notes, order="deterministic")
    numbers = {"metrics": encode_metrics(notes.metrics), "carried": encode_metrics(notes.carried)}
    layout = {noting.NOTES_KEY: texts} if (texts := fields.pop("layout")) else {}
    return {_KEY: fields | numbers, **layout}


def decode_notes(checkpoint: NativeCheckpoint) -> Notes:
    try:
        notes = msgspec.convert(checkpoint.header.notes.get(_KEY, {}), Notes, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedError(f"its notes on the run are malformed ({error})") from None
    notes = replace(notes, layout=noting.noted_in(checkpoint.header.notes))
    if notes.carried and notes.weights == weights_digest(checkpoint):
        return replace(notes, metrics=notes.carried | notes.metrics)
    return notes


def weights_digest(checkpoint: NativeCheckpoint) -> str:
    """Of its tensors' checksums, so the same values in other chunks have another."""
    entries, digest = sorted(checkpoint.entries.items()), xxhash.xxh3_128()
    for key, entry in [pair for pair in entries if pair[1].is_tensor] or entries:
        digest.update(ascii((key, entry.dtype, entry.shape)).encode())
        if entry.grid is not None and (sums := checkpoint.chunks(entry).checksums) is not None:
            digest.update(sums.tobytes())
    return digest.hexdigest()


def encode_metrics(metrics: Mapping[str, float]) -> dict[str, float | str]:
    # JSON has no NaN and no infinity.
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def plain_metrics(metrics: object, fetch: Callable[[Any], Any] = lambda x: x) -> dict[str, float]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise CheckpointError(f"metrics are a dict of numbers by name, not {metrics!r}")
    numbers = {}
    for name, value in metrics.items():
        try:
            if isinstance(value := fetch(value), str | bytes):
                raise TypeError("it is text")
            numbers[name] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError, CheckpointError) as error:
            raise CheckpointError(f"the metric {name!r} is not one real number: {error}") from None
    return numbers
