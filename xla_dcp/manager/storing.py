"""Storing one durable step, with what the run's history does before and after it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from xla_dcp.manager.history import History
from xla_dcp.manager.notes import Stamp, encode_notes
from xla_dcp.options import WriteOptions
from xla_dcp.ranks.calls import Ranks
from xla_dcp.saving.capturing import FlatState
from xla_dcp.saving.save import Saved, run_save
from xla_dcp.stores.base import Store


def save_step(
    flat: FlatState,
    history: History,
    step: int,
    metrics: dict[str, float],
    options: WriteOptions,
    ranks: Ranks,
    stamp: Stamp | None = None,
) -> Saved:
    def save(store: Store, notes: Mapping[str, Any] | None) -> Saved:
        return run_save(flat, store, options, ranks, notes)

    return store_step(save, history, step, metrics, ranks, stamp)


def store_step(
    save: Callable[[Store, Mapping[str, Any] | None], Saved],
    history: History,
    step: int,
    metrics: dict[str, float],
    ranks: Ranks,
    stamp: Stamp | None,
    layout: tuple[str, ...] | None = None,
) -> Saved:
    """`save` gets the step's folder and, on the first rank, its notes.

    `layout` is for an upload, whose step an earlier job may have saved.
    """
    notes, saved = None, None
    with history.pruner.claim(step, wait=True):
        try:
            with ranks.together():
                notes, warnings = history.prepare(step, metrics) if ranks.is_first else (None, [])
                warnings = ranks.broadcast(warnings)
                if notes and layout is not None:
                    notes = replace(notes, layout=layout)
                encoded = encode_notes(replace(notes, local=stamp)) if notes else None
                saved = save(history.store.child(str(step)), encoded)
        finally:
            if notes is not None:
                history.finished(step, saved.attempt if saved else None, notes)
    return saved._replace(warnings=warnings + saved.warnings)
