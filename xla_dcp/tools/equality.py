"""Comparing values other than a checkpoint's tensors, by type and by bits."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from xla_dcp.format.values import encode_value

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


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
    if encode_value(a) == encode_value(b):
        return True
    # Pickles also differ by which parts happen to be one object, so look at what they are made of.
    try:
        return are_same(_reduced(a), _reduced(b))
    except (TypeError, RecursionError):
        return False


def brief(value: Any) -> str:
    return " ".join(_BRIEF.repr(value).split())


def _reduced(value: Any) -> list[Any]:
    parts = value.__reduce_ex__(2)
    return [*parts[:3], *(items and list(items) for items in parts[3:5])]


def _bits(tensor: torch.Tensor) -> bytes | None:
    if tensor.is_meta or not tensor.numel():
        return None
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return plain.view(-1).view(torch.uint8).numpy().tobytes()
