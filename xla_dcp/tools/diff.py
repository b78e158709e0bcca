"""What differs between two checkpoints, bit for bit, whatever their shardings and formats."""

import dataclasses
import reprlib
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from xla_dcp.errors import StateMismatchError, UntrustedError, name_some, warn
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.header import Entry
from xla_dcp.format.values import encode_value
from xla_dcp.options import Meter, ReadOptions
from xla_dcp.restoring.reading import Reading
from xla_dcp.state.names import select, unwrapped
from xla_dcp.tensors.cores import torch_threads
from xla_dcp.tools.bands import SLICE_ELEMENTS, raw, start_reading, streaming
from xla_dcp.tools.records import stored_records
from xla_dcp.tools.selection import Choice, choose

Kind = Literal["only_in_a", "only_in_b", "kind", "shape", "dtype", "values", "unreadable"]
_Item = Entry | str
"""An entry, or the kind of an empty container."""
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


@dataclass(frozen=True)
class Difference:
    key: str
    kind: Kind
    detail: str
    elements: int | None = None
    """How many of a tensor's elements differ."""
    largest: float | None = None
    """The largest absolute difference among those that is not NaN."""


@dataclass(frozen=True)
class Comparison:
    keys: int
    differences: list[Difference]


@torch_threads(1)
def compare(a: Checkpoint, b: Checkpoint, keys: Sequence[str], options: ReadOptions) -> Comparison:
    half = dataclasses.replace(options, memory_limit=max(1, options.memory_limit // 2))
    readings = start_reading(a, half), start_reading(b, half)
    pairs = _pair_up(*_selected(a, b, keys))
    found: dict[str, Difference | None] = {}
    tensors, values = [], []
    for key, (one, other) in pairs.items():
        found[key] = _outline_difference(key, one, other)
        if found[key] is None and isinstance(one, Entry) and isinstance(other, Entry):
            if one.kind == "tensor":
                tensors.append((one, other))
            elif one.kind != "meta":
                values.append((one, other))
    found.update((one.key, one) for one in _value_differences(readings, values))
    found.update((one.key, one) for one in _tensor_differences(readings, tensors))
    a.confirm_reads()
    b.confirm_reads()
    return Comparison(len(pairs), [one for one in found.values() if one is not None])


def _selected(a: Checkpoint, b: Checkpoint, keys: Sequence[str]) -> list[dict[str, _Item]]:
    # A pattern that matches on one side only is a difference, not a mistake.
    own = [[key for key in keys if _matches(side, key)] for side in (a, b)]
    for key in keys:
        if key not in own[1]:
            select(a.tree, key, a.uri)
    sides: list[dict[str, _Item]] = []
    for side, wanted in zip((a, b), own, strict=True):
        trees = choose(side, Choice(keys=wanted)).tree.walk() if wanted or not keys else ()
        nodes = [tree.node for tree in trees if tree.node.path and not tree.children]
        sides.append({n.key: side.entries[n.key] if n.kind == "leaf" else n.kind for n in nodes})
    return sides


def _matches(checkpoint: Checkpoint, key: str) -> bool:
    try:
        return bool(select(checkpoint.tree, key, checkpoint.uri))
    except StateMismatchError:
        return False


def _pair_up(
    a: dict[str, _Item], b: dict[str, _Item]
) -> dict[str, tuple[_Item | None, _Item | None]]:
    """Keys match as they do in a restore: exactly, or else without wrappers."""
    loose = [[key for key in one if key not in other] for one, other in ((a, b), (b, a))]
    counts = [Counter(map(unwrapped, side)) for side in loose]
    by_name = {unwrapped(key): key for key in loose[1]}
    partners = {
        key: by_name[name]
        for key in loose[0]
        if counts[0][name := unwrapped(key)] == counts[1][name] == 1
    }
    if partners:
        warn(f"keys were matched without their wrapper prefixes: {name_some(partners, 3)}")
    pairs: dict[str, tuple[_Item | None, _Item | None]]
    pairs = {key: (item, b.get(partners.get(key, key))) for key, item in a.items()}
    taken = set(partners.values())
    return pairs | {key: (None, b[key]) for key in loose[1] if key not in taken}


def _outline_difference(key: str, a: _Item | None, b: _Item | None) -> Difference | None:
    if a is None or b is None:
        side = "A" if b is None else "B"
        kind: Kind = "only_in_a" if b is None else "only_in_b"
        return Difference(key, kind, f"only in {side}")
    if _kind(a) != _kind(b):
        return Difference(key, "kind", f"{_kind(a)} in A, {_kind(b)} in B")
    if isinstance(a, Entry) and isinstance(b, Entry):
        if a.is_tensor and a.shape != b.shape:
            return Difference(key, "shape", f"shape {list(a.shape)} in A, {list(b.shape)} in B")
        if a.dtype != b.dtype:
            return Difference(key, "dtype", f"{a.dtype} in A, {b.dtype} in B")
        if a.ranks != b.ranks:
            detail = f"ranks {_brief(list(a.ranks))} in A, {_brief(list(b.ranks))} in B"
            return Difference(key, "shape", detail)
    return None


def _kind(item: _Item) -> str:
    if isinstance(item, str):
        return f"an empty {item.removeprefix('ordered_')}"
    names = {"meta": "a tensor on meta", "per_rank": "a per-rank value"}
    return names.get(item.kind, f"a {item.kind}")


def _value_differences(
    readings: Sequence[Reading], pairs: Sequence[tuple[Entry, Entry]]
) -> Iterator[Difference]:
    sides = [
        stored_records(reading, [pair[n] for pair in pairs]) for n, reading in enumerate(readings)
    ]
    for a, b in pairs:
        for rank in a.ranks or [None]:
            records = sides[0].get((a.key, rank)), sides[1].get((b.key, rank))
            if records[0] is not None and records[0] == records[1]:
                continue
            try:
                one, other = map(_value, readings, (a, b), records)
            except UntrustedError:
                yield Difference(a.key, "unreadable", "cannot be compared without --trusted")
                break
            if not are_same(one, other):
                where = "" if rank is None else f"on rank {rank}, "
                yield Difference(
                    a.key, "values", f"{where}{_brief(one)} in A, {_brief(other)} in B"
                )
                break


def _value(reading: Reading, entry: Entry, record: bytes | None) -> Any:
    if record is None:
        return reading.values([(entry, reading.record_box(entry))])[0]
    return reading.decode(record, entry.key)


def _tensor_differences(
    readings: Sequence[Reading], pairs: Sequence[tuple[Entry, Entry]]
) -> Iterator[Difference]:
    meter = Meter(readings[0].options.progress, sum(one.nbytes for one, _ in pairs))
    with (
        streaming(readings[0], [one for one, _ in pairs]) as bands_a,
        streaming(readings[1], [other for _, other in pairs]) as bands_b,
    ):
        for one, other in pairs:
            count, total, gaps = 0, 0, []
            for a, b in zip(bands_a.of(one), bands_b.of(other), strict=True):
                for parts in zip(a.split(SLICE_ELEMENTS), b.split(SLICE_ELEMENTS), strict=True):
                    differing, gap = _compare_bits(*parts)
                    count += differing
                    gaps += [] if gap is None else [gap]
                total += len(a)
                meter.advance(a.nbytes)
            if count:
                size = f", by up to {max(gaps):.6g}" if gaps else ""
                detail = f"{count:,} of {total:,} elements differ{size}"
                yield Difference(one.key, "values", detail, count, max(gaps, default=None))


def _compare_bits(a: torch.Tensor, b: torch.Tensor) -> tuple[int, float | None]:
    word = min(a.element_size(), 8)
    unequal = np.frombuffer(raw(a), f"u{word}") != np.frombuffer(raw(b), f"u{word}")
    if a.element_size() > word:
        unequal = unequal.reshape(len(a), -1).any(axis=1)
    count = int(np.count_nonzero(unequal))
    is_packed = "bits" in str(a.dtype) or "float4" in str(a.dtype)
    if not count or is_packed:
        return count, None
    wide = torch.complex128 if a.is_complex() else torch.float64
    gaps = (a.to(wide) - b.to(wide)).abs().numpy()[unequal]
    gaps = gaps[~np.isnan(gaps)]
    return count, float(gaps.max()) if gaps.size else None


def are_same(a: Any, b: Any) -> bool:
    """Unlike `==`, this takes a NaN for itself, and tells 0.0 from -0.0 and 1 from True."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(are_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(are_same, a, b))
    if isinstance(a, torch.Tensor) and a.layout == torch.strided and not a.is_quantized:
        return (a.dtype, a.shape, _bits(a)) == (b.dtype, b.shape, _bits(b))
    if isinstance(a, np.ndarray | np.generic | float | complex):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype.hasobject:
            return are_same(a.tolist(), b.tolist())
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, set | frozenset | str | bytes | int):
        return bool(a == b)
    # A file can hold what torch.save refuses to write, such as one storage under two dtypes.
    with suppress(Exception):
        if encode_value(a) == encode_value(b):
            return True
    # Pickles also differ by which parts happen to be one object, so look at what they are made of.
    try:
        return are_same(_reduced(a), _reduced(b))
    except (TypeError, RecursionError):
        return False


def _brief(value: Any) -> str:
    return " ".join(_BRIEF.repr(value).split())


def _reduced(value: Any) -> list[Any]:
    parts = value.__reduce_ex__(2)
    return [*parts[:3], *(items and list(items) for items in parts[3:5])]


def _bits(tensor: torch.Tensor) -> bytes | None:
    if tensor.is_meta or not tensor.numel():
        return None
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return plain.view(-1).view(torch.uint8).numpy().tobytes()
