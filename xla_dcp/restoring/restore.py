"""`restore` and `load`, and the one function that runs the phases for them and the manager."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from xla_dcp.format.checkpoint import ReplacedError
from xla_dcp.layout.rules import Layout, rules_of
from xla_dcp.options import DEFAULT_MEMORY_LIMIT, Progress, ReadOptions, bytes_of
from xla_dcp.ranks.calls import Ranks, Timeout, has_process_group, ranks_of
from xla_dcp.ranks.interrupts import uninterrupted
from xla_dcp.restoring.agreeing import agree
from xla_dcp.restoring.choosing import Init, Matching
from xla_dcp.restoring.laying_out import lay_out
from xla_dcp.restoring.loader import Loader
from xla_dcp.restoring.matching import RestorePlan, walk_to_restore
from xla_dcp.restoring.opening import open_checkpoint
from xla_dcp.restoring.outlines import Outline, outline_of
from xla_dcp.restoring.reading import Reading
from xla_dcp.state.names import Keys, Rename, SavedNames, select
from xla_dcp.state.walking import values_in
from xla_dcp.stats import RestoreReport, Stats, logged
from xla_dcp.stores.uris import StorageOptions, Uri
from xla_dcp.tensors.adapters import Destination, Partition, end_step_together

_LOAD_TRIES = 5


def restore(
    state: Any,
    uri: Uri,
    *,
    strict: bool = True,
    device: torch.device | str | int | None = None,
    mesh: Any = None,
    partition: Partition | None = None,
    rename: Rename = None,
    keys: Keys = None,
    exclude: Keys = None,
    optional: Keys = None,
    init: Init | None = None,
    layout: Layout = None,
    read_once: bool | None = None,
    process_group: dist.ProcessGroup | None = None,
    timeout: Timeout = None,
    alone: bool = False,
    storage_options: StorageOptions = None,
    verify: bool = True,
    trusted: bool = False,
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RestoreReport:
    """Fill `state` in place from `uri`, however it was sharded then. Every rank must call this.

        xla_dcp.restore({"model": model, "optimizer": optimizer}, "gs://bucket/run/100")

    Args:
        state: A nested dict of tensors, plain values and objects with `load_state_dict`, or one
            such object.
        uri: A checkpoint of ours or of stock DCP, or a torch.save or safetensors file.
        strict: Missing and unexpected keys are an error. Otherwise the report lists them.
        device: Where tensors on meta become real. By default, the CPU.
        mesh: An XLA `Mesh` or a `DeviceMesh`, in place of `device`.
        partition: From a key and a shape to a spec for `mesh`, or None to replicate.
        rename: A dict from saved prefix to new prefix, or a function of the saved key.
        keys: Restore only these: one or a list of dotted prefixes, shell patterns or compiled
            regular expressions, over the state's own keys. The rest keep their values.
        exclude: Restore all but these.
        optional: These may be missing or unexpected, and all else stays strict.
        init: From a key and a meta tensor to a real tensor or None, for each that would stay on
            meta. The result is placed like any other.
        layout: Rules from `xla_dcp.layout`, which fuse, split, stack, transpose or resize the saved
            tensors as they are read, after `rename`.
        read_once: Ranks that want the same bytes read them once, and share them. By default they
            do on a bucket, and not on a disk.
        process_group: Whose ranks take part. By default, all.
        timeout: Seconds, or a `timedelta`, to wait for the other ranks. By default, the group's.
        alone: This rank restores by itself.
        storage_options: For the file system, such as credentials.
        verify: Check the checksums.
        trusted: Let the checkpoint's values run code as they are unpickled.
        memory_limit: Host memory to use beyond the state, in bytes or as text such as "2GB".
        threads: Requests in flight. By default, what suits the storage.
        progress: Called with this rank's (bytes done, bytes in all).

    Raises:
        CheckpointNotFoundError: There is no checkpoint at `uri`.
        StateMismatchError: The state does not fit. Nothing has been changed.
        UntrustedError: A value needs `trusted=True`. Nothing has been changed.
        CorruptCheckpointError: The checkpoint is damaged. Some tensors may have been changed.
    """
    began, ranks = time.perf_counter(), ranks_of(process_group, timeout, alone=alone)
    with ranks.call("restore", uri):
        ranks.raise_earlier_failure()
        options = ReadOptions(
            storage_options, bytes_of(memory_limit), threads, progress, verify, trusted, read_once
        )
        destination = Destination(device, mesh, partition)
        matching = Matching(strict, rename, destination, keys, exclude, optional, init, layout)
        return run_restore(state, open_reading(uri, options), matching, ranks, began)


def load(
    uri: Uri,
    *,
    keys: Keys = None,
    layout: Layout = None,
    device: torch.device | str | int = "cpu",
    mesh: Any = None,
    partition: Partition | None = None,
    storage_options: StorageOptions = None,
    verify: bool = True,
    trusted: bool = False,
    memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """The nested state at `uri`, as it was saved. Any rank may call this, with or without the rest.

        weights = xla_dcp.load("gs://bucket/run/100", keys="model")["model"]

    `keys` picks parts: one or a list of dotted prefixes, shell patterns or compiled regular
    expressions, over the names that `layout` leaves. The tensors go to `device`, or onto `mesh` as
    `partition` says; "meta" reads no data. The other arguments are those of `restore`.
    """
    began, destination = time.perf_counter(), Destination(device, mesh, partition)
    options = ReadOptions(
        storage_options, bytes_of(memory_limit), threads, progress, verify, trusted
    )
    keys = list(keys) if isinstance(keys, Iterator) else keys
    rules = rules_of(layout)
    place = (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)
    for tries_left in reversed(range(_LOAD_TRIES)):
        try:
            reading, doubts = open_reading(uri, options), None
            if rules:
                reading, _, doubts = lay_out(reading, rules, Outline())
            loader, checkpoint = Loader(reading, *place), reading.checkpoint
            selected = select(checkpoint.tree, keys, checkpoint.uri)
            state = loader.subtree(checkpoint.tree, destination, "all", selected)
            if doubts:
                doubts.settle(loader.keys, "keys=", by_position=True)
            nbytes = loader.run()
            break
        except ReplacedError:
            if not tries_left:
                raise
    total = time.perf_counter() - began
    logged(Stats("loaded", checkpoint.uri, nbytes, total, total))
    return state()


def open_reading(uri: Uri, options: ReadOptions) -> Reading:
    return Reading(open_checkpoint(uri, options.storage_options, trusted=options.trusted), options)


def run_restore(
    state: Any,
    reading: Reading,
    matching: Matching,
    ranks: Ranks,
    began: float,
    changed: set[str] | None = None,
) -> RestoreReport:
    """Inside a call of `ranks`. `changed` gets the keys that may be overwritten if it fails."""
    names, doubts = SavedNames(reading.checkpoint.tree, matching.rename), None
    # Walking, matching and applying may hold collectives, so no rank begins one of them alone.
    with uninterrupted():
        has_rules = ranks.anyone(bool(matching.rules))
        root = walk_to_restore(state, names)
        if has_rules:
            outline = outline_of(root, matching.rules, ranks)
            reading, names, doubts = lay_out(reading, matching.rules, outline, matching.rename)
        if ranks.size > 1:
            end_step_together(values_in(root), ranks.anyone)
        loader = Loader(reading, ranks.rank, ranks.size)
        plan = RestorePlan(root, loader, names, matching)
    wanted = plan.wanted()
    if doubts:
        used = loader.entries.keys() - wanted.differences.unused
        wanted.differences.faults[:0] = (
            f"{why}; pass exclude={names.new_name(unit)!r} to start that afresh, or exclude the "
            "whole optimizer"
            for unit, why in doubts.faults(used)
        )
    verdict = ranks.decide(wanted, partial(agree, reading=reading, strict=matching.strict))
    plan.base.check(ranks)
    if changed is not None:
        changed |= plan.tensors.overwritten
    reading.skip_file_checks()
    nbytes = loader.read(ranks=ranks)
    with uninterrupted():
        nbytes = ranks.decide(nbytes, sum)
        report = plan.apply(verdict)
    plan.release()
    total = time.perf_counter() - began
    stats = logged(Stats("restored", reading.checkpoint.uri, nbytes, total, total))
    return replace(report, stats=stats)
