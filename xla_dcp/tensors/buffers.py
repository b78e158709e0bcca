"""Copying between a local piece of a tensor and host memory, bit for bit.

Host memory is a numpy array of a type that only has the right width, since numpy lacks many of
torch's dtypes. Its copies release the GIL and, unlike torch's, start no threads of their own.
"""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from xla_dcp.format.chunks import BITS
from xla_dcp.geometry.boxes import Slices

Array = NDArray[Any]
_STRIP, _STRIP_WORTH = 16, 1 << 16
_TORCH_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class ShardBuffer(Protocol):
    def read(self, where: Slices, out: Array) -> None: ...
    def write(self, where: Slices, data: Array) -> None: ...


class HostBuffer:
    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def read(self, where: Slices, out: Array) -> None:
        out[...] = self.array[where]

    def write(self, where: Slices, data: Array) -> None:
        if data.size < _STRIP_WORTH or data.strides[-1] == data.itemsize:
            self.array[where] = data
            return
        # A transposed copy is twice as fast if the rows that it reads from stay in the cache.
        out, width = self.array[where], max(_STRIP, data.shape[-1] * _STRIP_WORTH // 8 // data.size)
        for at in range(0, data.shape[-1], width):
            out[..., at : at + width] = data[..., at : at + width]


class TorchBuffer:
    """For copies that convert: a cast, or a tensor that is lazily conjugated or negated."""

    def __init__(self, tensor: torch.Tensor, host_dtype: torch.dtype) -> None:
        self.tensor, self.host_dtype = tensor, host_dtype

    def read(self, where: Slices, out: Array) -> None:
        with torch.inference_mode():
            as_tensor(out, self.host_dtype).copy_(self.tensor[where])

    def write(self, where: Slices, data: Array) -> None:
        # Inference mode also allows writing to a tensor that was made under it.
        with torch.inference_mode():
            self.tensor[where].copy_(as_tensor(np.require(data, None, "A"), self.host_dtype))


class _Memory:
    # `Tensor.numpy` would mark the user's storage as never to be resized, which FSDP does.
    def __init__(self, tensor: torch.Tensor) -> None:
        size = tensor.element_size()
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": BITS[size].str,
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(n * size for n in tensor.stride()),
        }


def as_array(tensor: torch.Tensor) -> Array:
    """The memory of a CPU tensor that is not empty."""
    return np.asarray(_Memory(tensor))


def own_array(tensor: torch.Tensor) -> Array:
    """A quicker `as_array`, for a tensor that is not the user's."""
    return as_bits(tensor).numpy()


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """As a type that numpy and all of torch's operations know."""
    return tensor.view(_TORCH_BITS[tensor.dtype.itemsize])


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype)


def staged_array(staging: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    return np.ndarray(shape, BITS[dtype.itemsize], staging)


def host_buffer(array: Array, dtype: torch.dtype, host_dtype: torch.dtype) -> ShardBuffer:
    if dtype == host_dtype:
        return HostBuffer(array)
    return TorchBuffer(as_tensor(array, dtype), host_dtype)
