"""A tensor whose local shards are tensors of their own, as DTensor's are."""

from collections.abc import Hashable, Sequence
from itertools import chain

import torch

from xla_dcp.format.chunks import aligned
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.tensors.base import Local, Placement, Source, Target, UnsupportedError
from xla_dcp.tensors.buffers import Array, ShardBuffer


def shifted(boxes: Sequence[Box], origin: Shape) -> tuple[Box, ...]:
    return tuple(
        Box(tuple(at + base for at, base in zip(box.start, origin, strict=True)), box.size)
        for box in boxes
    )


class PiecesSource(Source):
    def __init__(
        self, shape: Shape, dtype: torch.dtype, origins: Sequence[Shape], pieces: Sequence[Source]
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._origins, self._sources = origins, pieces
        self.boxes = tuple(chain(*map(shifted, (piece.boxes for piece in pieces), origins)))
        self.fetch_bytes = sum(piece.fetch_bytes for piece in pieces)
        self.pinned = any(piece.pinned for piece in pieces)
        self.is_meta = any(piece.is_meta for piece in pieces)

    def fetch(self) -> Sequence[ShardBuffer]:
        return [buffer for piece in self._sources for buffer in piece.fetch()]

    def on_host(self) -> Source:
        return self._with([piece.on_host() for piece in self._sources])

    def on_device(self) -> Source:
        return self._with([piece.on_device() for piece in self._sources])

    def stamp(self) -> Hashable:
        return tuple(piece.stamp() for piece in self._sources)

    def device_tensors(self) -> list[torch.Tensor]:
        tensors = [tensor for piece in self._sources for tensor in piece.device_tensors()]
        return tensors if len(tensors) == len(self.boxes) else []

    def lazy_tensors(self) -> list[torch.Tensor]:
        return [tensor for piece in self._sources for tensor in piece.lazy_tensors()]

    def _with(self, pieces: Sequence[Source]) -> Source:
        return PiecesSource(self.shape, self.dtype, self._origins, pieces).described_like(self)


class PiecesTarget(Target):
    def __init__(
        self, shape: Shape, dtype: torch.dtype, origins: Sequence[Shape], pieces: Sequence[Target]
    ) -> None:
        self.shape, self.dtype, self._targets = shape, dtype, pieces
        self.boxes = tuple(chain(*map(shifted, (piece.boxes for piece in pieces), origins)))
        self.staging_bytes = sum(aligned(piece.staging_bytes) for piece in pieces)
        self.pinned = any(piece.pinned for piece in pieces)
        self.on_xla = any(piece.on_xla for piece in pieces)
        if pieces and all(piece.identity is not None for piece in pieces):
            self.identity = (shape, *origins, *(piece.identity for piece in pieces))

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        buffers: list[ShardBuffer] = []
        for piece in self._targets:
            buffers += piece.open(staging[: piece.staging_bytes], saved)
            staging = staging[aligned(piece.staging_bytes) :]
        return buffers

    def close(self) -> None:
        for piece in self._targets:
            piece.close()


class Pieces(PiecesSource, PiecesTarget, Local):
    def __init__(
        self, tensor: torch.Tensor, origins: Sequence[Shape], pieces: Sequence[Local]
    ) -> None:
        self.tensor, self._pieces = tensor, pieces
        shape, dtype = tuple(tensor.size()), pieces[0].dtype if pieces else tensor.dtype
        PiecesSource.__init__(self, shape, dtype, origins, pieces)
        PiecesTarget.__init__(self, shape, dtype, origins, pieces)
        self.identity = self.identity or id(tensor)

    def check_writable(self) -> None:
        for piece in self._pieces:
            piece.check_writable()

    def placement(self) -> Placement:
        raise UnsupportedError(f"no new tensor can be made like a {type(self.tensor).__name__}")
