"""From any checkpoint that can be opened to any format that can be written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.index import NativeCheckpoint
from xla_dcp.layout.noting import NOTES_KEY
from xla_dcp.layout.rules import Rule
from xla_dcp.options import ReadOptions
from xla_dcp.stores.local import LocalStore
from xla_dcp.tools.copying import copy_checkpoint
from xla_dcp.tools.selection import Choice, choose
from xla_dcp.tools.targets import Target

_DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Conversion:
    choice: Choice
    dtype: str | None
    shard_bytes: int | None
    overwrite: bool
    rules: Sequence[Rule] = ()


@dataclass(frozen=True)
class Converted:
    keys: int
    nbytes: int
    left_out: list[str] = field(default_factory=list)
    """Selected keys that the format cannot hold."""


def convert(
    source: Checkpoint,
    target: Target,
    how: Conversion,
    options: ReadOptions,
    averaged_with: Sequence[Checkpoint] = (),
) -> Converted:
    if not how.overwrite:
        target.require_free()
    unchanged = how.choice == Choice() and how.dtype is None and not (averaged_with or how.rules)
    if unchanged and target.format == "xla-dcp" and isinstance(source, NativeCheckpoint):
        nbytes = copy_checkpoint(source, target.store, options, overwrite=how.overwrite)
        return Converted(len(source.entries), nbytes)
    store = target.store
    is_new_folder = isinstance(store, LocalStore) and not os.path.isdir(store.path)
    try:
        return _rewrite(source, target, how, options, averaged_with)
    except BaseException:
        if is_new_folder:
            store.remove_if_empty()
        raise


def _rewrite(
    source: Checkpoint,
    target: Target,
    how: Conversion,
    options: ReadOptions,
    others: Sequence[Checkpoint],
) -> Converted:
    # These import torch, which a plain copy can do without.
    from xla_dcp.restoring.laying_out import lay_out
    from xla_dcp.restoring.outlines import Outline
    from xla_dcp.tensors.cores import torch_threads
    from xla_dcp.tools.average import Mean
    from xla_dcp.tools.bands import start_reading
    from xla_dcp.tools.export import Export
    from xla_dcp.tools.to_native import write_native
    from xla_dcp.tools.to_safetensors import write_safetensors
    from xla_dcp.tools.to_torch import write_torch

    choice = replace(how.choice, unwrap=how.choice.unwrap or target.format == "safetensors")
    reading, doubts = start_reading(source, options), None
    if how.rules:
        reading, _, doubts = lay_out(reading, how.rules, Outline())
    selection = choose(source := reading.checkpoint, choice)
    if doubts:
        used = {entry.key for entry in selection.entries.values()}
        doubts.settle(used, "--exclude", by_position=target.format == "torch")
    if others:
        reading = mean = Mean(reading, others, choice, selection)
        selection = mean.selection
    export = Export(reading, selection, how.dtype, [*others, source])
    export.reading.check_files(entry.key for entry in export.entries.values())
    left_out: list[str] = []
    with torch_threads(1):
        if target.format == "safetensors":
            shard_bytes = how.shard_bytes or _DEFAULT_SHARD_BYTES
            nbytes, left_out = write_safetensors(export, target, shard_bytes, how.overwrite)
        elif target.format == "torch":
            nbytes = write_torch(export, target.store, target.name, overwrite=how.overwrite)
        else:
            # A mean is no step of a run, and has not earned the last one's metrics.
            notes = {k: x for k, x in source.header.notes.items() if not others or k == NOTES_KEY}
            nbytes = write_native(export, target.store, notes, overwrite=how.overwrite)
    export.warn_of_overflow()
    return Converted(len(export.entries) - len(left_out), nbytes, left_out)
