"""What happens when a target's dtype is not the saved one."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from xla_dcp.errors import name_some, warn
from xla_dcp.format.frames import dtype_name
from xla_dcp.format.header import Entry

_KINDS = ("bool", "int", "float", "complex")


def cast_fault(entry: Entry, dtype: torch.dtype) -> str | None:
    """Rounding a float is allowed. Dropping a fraction or wrapping an integer around is not."""
    saved, wanted = entry.dtype, dtype_name(dtype)
    if saved == wanted or _is_allowed(saved, wanted):
        return None
    return f"{entry.key!r} was saved as {saved}, which {wanted} cannot hold"


def warn_of_casts(pairs: Iterable[tuple[Entry, torch.dtype]]) -> None:
    casts: dict[tuple[str, str], list[str]] = {}
    for entry, dtype in pairs:
        if entry.dtype != dtype_name(dtype):
            casts.setdefault((entry.dtype, dtype_name(dtype)), []).append(entry.key)
    if casts:
        parts = (f"{a} to {b} for {name_some(keys, 5)}" for (a, b), keys in casts.items())
        warn(f"the restore casts from {'; from '.join(parts)}")


def _is_allowed(saved: str, wanted: str) -> bool:
    kinds = [
        next((n for n, kind in enumerate(_KINDS) if kind in name), None) for name in (saved, wanted)
    ]
    if kinds[0] is None or kinds[1] is None or "float4" in saved + wanted:
        return False
    if kinds == [1, 1]:
        have, room = (torch.iinfo(getattr(torch, name)) for name in (saved, wanted))
        return room.min <= have.min and have.max <= room.max
    return kinds[0] <= kinds[1]
