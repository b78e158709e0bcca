"""CUDA tensors, moved a chunk at a time between the device and pinned buffers."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from xla_dcp.geometry.boxes import Slices
from xla_dcp.tensors.base import Source
from xla_dcp.tensors.buffers import Array, ShardBuffer, TorchBuffer
from xla_dcp.tensors.plain import WholeTensor


def allocate_pinned(size: int) -> NDArray[np.uint8]:
    # torch rounds pinned memory up to a power of two, and the pool must count what is really held.
    rounded = 1 << (size - 1).bit_length()
    return torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _enter_device(device: torch.device) -> None:
    # A new thread's device is 0, and going back to that after a copy would make a context there.
    if threading.current_thread().name.startswith("xla_dcp-"):
        torch.cuda.set_device(device)


class _CudaBuffer(TorchBuffer):
    """Copies on a side stream, so that training's own kernels are not held up."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype, ready: torch.cuda.Event) -> None:
        super().__init__(tensor, dtype)
        _enter_device(tensor.device)
        self._stream = _side_stream(tensor.device)
        self._stream.wait_event(ready)

    def read(self, where: Slices, out: Array) -> None:
        _enter_device(self.tensor.device)
        with torch.cuda.stream(self._stream):
            super().read(where, out)
        self._stream.synchronize()

    def write(self, where: Slices, data: Array) -> None:
        _enter_device(self.tensor.device)
        with torch.cuda.stream(self._stream):
            super().write(where, data)
        self._stream.synchronize()


class CudaTensor(WholeTensor):
    pinned = True

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.require_storage()
        self._ready = torch.cuda.current_stream(tensor.device).record_event()

    def fetch(self) -> Sequence[ShardBuffer]:
        return self.open(None, self.dtype)

    def open(self, staging: Array | None, saved: torch.dtype) -> Sequence[ShardBuffer]:
        return [_CudaBuffer(self.tensor.detach(), saved, self._ready)] if self.boxes else []

    def device_tensors(self) -> list[torch.Tensor]:
        _enter_device(self.tensor.device)
        torch.cuda.current_stream(self.tensor.device).wait_event(self._ready)
        return [self.tensor]

    def on_device(self) -> Source:
        return CudaTensor(self.tensor.detach().clone()).described_like(self)
