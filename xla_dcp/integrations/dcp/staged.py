"""A background save's copy of the state, in a form that DCP's planners take for the state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from xla_dcp import torch_private
from xla_dcp.format.chunks import BITS
from xla_dcp.format.values import decode_value
from xla_dcp.geometry.boxes import Box
from xla_dcp.per_rank import PerRank
from xla_dcp.saving.capturing import FlatState, Leaf, shell_of
from xla_dcp.state.walking import Part
from xla_dcp.tensors.base import Source, SourceTensor
from xla_dcp.tensors.buffers import as_tensor

_FLAT_KEY = "xla_dcp staged"


class StagedTensor(SourceTensor):
    def __repr__(self) -> str:  # type: ignore[override]
        return f"StagedTensor({list(self.source.shape)}, {self.source.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if operation is torch.ops.aten.is_pinned.default:
            return False
        # A user's planner computes with it.
        real = [a.source.whole() if isinstance(a, StagedTensor) else a for a in arguments]
        return operation(*real, **(keywords or {}))


class _StagedShards(StagedTensor):
    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(key, box.start),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(*map(torch.Size, box)), properties, self.size()
                ),
            )
            # A tensor with no shard here still needs an item, or its key would be lost.
            for box in self.source.boxes or [Box(self.source.shape, (0,) * self.ndim)]
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        for box, buffer in zip(self.source.boxes, self.source.fetch(), strict=True):
            if box.start == index.offset:
                array = np.empty(box.size, BITS[self.dtype.itemsize])
                buffer.read((...,), array)
                return as_tensor(array, self.dtype)
        return torch.empty((0,) * self.ndim, dtype=self.dtype, device="cpu")


class StagedState(dict[str, Any]):
    def __init__(self, root: Part | None, flat: FlatState) -> None:
        """Our own planner takes `flat`, and needs no `root`."""
        self._flat = flat
        self._tensors: list[StagedTensor] = []
        if root is None:
            # As an item, since DCP hands the planner a plain copy of this dict.
            self[_FLAT_KEY] = flat
        else:
            self.update(self._copy(root, {leaf.key: leaf for leaf in flat.leaves}))

    def release(self) -> None:
        """Free the copies now. DCP's planners leave cycles, which would keep them until a GC."""
        self._flat.leaves.clear()
        for tensor in self._tensors:
            vars(tensor).pop("source", None)

    def _copy(self, part: Part, leaves: dict[str, Leaf]) -> Any:
        if part.children is None:
            if (leaf := leaves[part.key]).source is not None:
                self._tensors.append(_stand_in(leaf.source))
                return self._tensors[-1]
            value = leaf.value
            if isinstance(value, bytes):
                value = decode_value(value, repr(part.key), trusted=True)
            return PerRank(value) if leaf.per_rank else value
        items = {step: self._copy(child, leaves) for step, child in part.children.items()}
        shell = shell_of(part.value)
        if isinstance(part.value, Mapping):
            if shell is None:
                shell = OrderedDict() if isinstance(part.value, OrderedDict) else {}
            for step, item in items.items():
                shell[step] = item
            return shell
        return (shell._make if shell else list if isinstance(part.value, list) else tuple)(
            items.values()
        )


def staged_flat(state: Any) -> FlatState | None:
    """The copy that was staged for our own planner, if this is one."""
    flat = state.get(_FLAT_KEY) if isinstance(state, dict) else None
    return flat if isinstance(flat, FlatState) else None


def _stand_in(source: Source) -> StagedTensor:
    seen_whole = source.spmd or source.is_meta or not all(source.shape)
    whole = seen_whole or source.boxes == (Box.whole(source.shape),)
    tensor: StagedTensor = torch_private.make_wrapper(
        StagedTensor if whole else _StagedShards, source.shape, source.dtype
    )
    tensor.source = source
    return tensor
