"""Whole tensors: on the CPU, on meta, or on a device that the library knows nothing about."""

import math
from collections.abc import Hashable, Sequence

import torch

from xla_dcp import torch_private
from xla_dcp.geometry.boxes import Shape
from xla_dcp.tensors.base import Local, Placement, Source, Target, UnsupportedError, whole_boxes
from xla_dcp.tensors.buffers import (
    Array,
    HostBuffer,
    ShardBuffer,
    TorchBuffer,
    as_array,
    as_bits,
    as_tensor,
    host_buffer,
    staged_array,
)

_SAMPLED = torch.tensor(
    [1, *(n * 5**0.5 % 1 for n in range(63))], dtype=torch.float64, device="cpu"
)


class WholeTensor(Local):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.dtype, self.shape = tensor.dtype, tuple(tensor.shape)
        self.boxes = whole_boxes(self.shape)
        self.identity = self._identify()
        if not tensor.is_contiguous():
            self.order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))

    def _identify(self) -> Hashable:
        return memory_identity(self.tensor)

    def stamp(self) -> Hashable:
        # torch does not count writes through `.data`.
        sample = _sample(self.tensor) if self.boxes else b""
        return self.identity, torch_private.write_count(self.tensor), sample

    def require_storage(self) -> None:
        # FSDP frees a parameter by shrinking its storage, and reading it then would crash.
        if self.boxes and not self.tensor.untyped_storage().nbytes():
            raise UnsupportedError("its storage has been freed")

    def check_writable(self) -> None:
        layout = zip(self.shape, self.tensor.stride(), strict=True)
        if self.boxes and any(size > 1 and not stride for size, stride in layout):
            raise UnsupportedError("it is an expanded view, whose elements share memory")

    def placement(self) -> Placement:
        return OnDevice(self.tensor.device)


class CpuTensor(WholeTensor):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.require_storage()

    def fetch(self) -> Sequence[ShardBuffer]:
        return self.open(None, self.dtype)

    def open(self, staging: Array | None, saved: torch.dtype) -> Sequence[ShardBuffer]:
        if not self.boxes:
            return []
        if saved != self.dtype or self.tensor.is_conj() or self.tensor.is_neg():
            return [TorchBuffer(self.tensor.detach(), saved)]
        return [HostBuffer(as_array(self.tensor))]

    def close(self) -> None:
        torch.autograd.graph.increment_version(self.tensor)


class MetaTensor(WholeTensor):
    is_meta = True

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.boxes = ()

    def fetch(self) -> Sequence[ShardBuffer]:
        return []

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        return []

    def check_writable(self) -> None:
        raise UnsupportedError("it is on meta; use xla_dcp.restore, which makes it real")


class DeviceTensor(WholeTensor):
    """Moved whole, because slicing it might compile a program on its device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.fetch_bytes = self.staging_bytes = math.prod(self.shape) * self.dtype.itemsize
        self._staged: torch.Tensor | None = None

    def fetch(self) -> Sequence[ShardBuffer]:
        return [HostBuffer(as_array(self._download()))] if self.boxes else []

    def _download(self) -> torch.Tensor:
        return self.tensor.detach().cpu().resolve_conj().resolve_neg()

    def on_device(self) -> Source:
        return type(self)(self.tensor.detach().clone()).described_like(self)

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        if not self.boxes:
            return []
        array = staged_array(staging, self.shape, self.dtype)
        self._staged = as_tensor(array, self.dtype)
        return [host_buffer(array, self.dtype, saved)]

    def close(self) -> None:
        staged, self._staged = self._staged, None
        if staged is not None:
            self._upload(staged)

    def _upload(self, staged: torch.Tensor) -> None:
        self.tensor.detach().copy_(staged)


class OnDevice(Placement):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def target(self, shape: Shape, dtype: torch.dtype) -> Target:
        return NewTensor(shape, dtype, self.device)


class NewTensor(Target):
    order: tuple[int, ...] = ()

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self._device = shape, dtype, device
        self.boxes = whole_boxes(shape)
        self.pinned = device.type == "cuda"
        self._in_place = device.type in ("cpu", "cuda")
        if not self._in_place:
            self.staging_bytes = math.prod(shape) * dtype.itemsize

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        if self._in_place or not self.boxes:
            device = self._device if self._in_place else "cpu"
            order = self.order or tuple(range(len(self.shape)))
            self.tensor = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        else:
            self.tensor = as_tensor(staged_array(staging, self.shape, self.dtype), self.dtype)
        if self.pinned:
            from xla_dcp.tensors.cuda import CudaTensor

            return CudaTensor(self.tensor).open(staging, saved)
        return CpuTensor(self.tensor).open(staging, saved)

    def close(self) -> None:
        if not self._in_place:
            self.tensor = self.tensor.to(self._device)


def _sample(tensor: torch.Tensor) -> bytes:
    """The first element, the last, and others at irregular places between."""
    places = (_SAMPLED * (tensor.numel() - 1)).long().to(tensor.device)
    bits = as_bits(tensor.detach().resolve_conj().resolve_neg())
    return as_array(bits.take(places).cpu()).tobytes()


def memory_identity(tensor: torch.Tensor) -> Hashable:
    place = torch_private.storage_identity(tensor), tensor.storage_offset(), tensor.stride()
    return *place, tensor.shape, tensor.dtype, tensor.is_conj(), tensor.is_neg()
