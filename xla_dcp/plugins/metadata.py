"""A checkpoint as DCP's planners see it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import Entry


def describe(entries: Iterable[Entry]) -> dict[str, Any]:
    """Each tensor is one chunk, so planning costs the same however many hosts saved it."""
    return {entry.key: _describe(entry) for entry in entries if entry.kind != "meta"}


def _describe(entry: Entry) -> TensorStorageMetadata | BytesStorageMetadata:
    if not entry.is_tensor:
        return BytesStorageMetadata()
    size = torch.Size(entry.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(torch_dtype(entry.dtype)), size, [whole])
