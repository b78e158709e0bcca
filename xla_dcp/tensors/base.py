"""What the engine asks of a tensor, whatever its device or sharding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from more_itertools import constrained_batches

from xla_dcp.errors import CheckpointError
from xla_dcp.format.chunks import BITS
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.tensors.buffers import Array, HostBuffer, ShardBuffer, as_array


class UnsupportedError(CheckpointError):
    """Its text finishes the sentence "KEY cannot be saved: ..."."""


@contextmanager
def refusing(key: str, verb: str = "saved") -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise CheckpointError(f"{key!r} cannot be {verb}: {error}") from error.__cause__


class Described:
    dtype: torch.dtype
    shape: Shape
    boxes: tuple[Box, ...]
    """The distinct parts on this host. None is empty."""
    identity: Hashable | None = None
    """Equal for tensors that are tied."""
    pinned = False
    """Whether transfers gain from page-locked host memory."""
    on_xla = False
    windowed = False
    """Whether its boxes share one buffer, which DCP's planners may take for one box."""


class Source(Described, ABC):
    sharding = ""
    spmd = False
    """Whether DCP's planners see the whole tensor on every rank, though it may be sharded."""
    distinct_over = 1
    """Among so many ranks, no other is known to hold any of these boxes."""
    copy_numbers: tuple[int, ...] = ()
    """For each box, a number that the same copy of the tensor has on every rank."""
    order: tuple[int, ...] = ()
    is_meta = False
    requires_grad = False
    parameter = False
    fetch_bytes = 0
    """The host memory that `fetch` takes. Where it takes any, its result is a copy."""

    @abstractmethod
    def fetch(self) -> Sequence[ShardBuffer]:
        """A buffer for each box."""

    @classmethod
    def fetch_many(cls, sources: Sequence[Source]) -> list[Sequence[ShardBuffer]]:
        return [source.fetch() for source in sources]

    def on_host(self) -> Source:
        """A copy that later training cannot change."""
        buffers = self.fetch()
        if not self.fetch_bytes:
            arrays = [np.empty(box.size, BITS[self.dtype.itemsize]) for box in self.boxes]
            for buffer, array in zip(buffers, arrays, strict=True):
                buffer.read((...,), array)
            buffers = [HostBuffer(array) for array in arrays]
        return Held(self, buffers)

    def on_device(self) -> Source:
        """The same, with the copy kept on the device where there is one."""
        return self.on_host()

    def stamp(self) -> Hashable:
        """Cheap to get, and equal to an earlier one only if no write has been noticed since."""
        return object()

    def device_tensors(self) -> list[torch.Tensor]:
        """A tensor for each box, if computing with them is cheaper than fetching them."""
        return []

    def lazy_tensors(self) -> list[torch.Tensor]:
        """The XLA tensors behind this source."""
        return []

    def described_like(self, other: Source) -> Source:
        self.dtype, self.shape, self.boxes = other.dtype, other.shape, other.boxes
        self.sharding, self.spmd = other.sharding, other.spmd
        self.requires_grad, self.parameter = other.requires_grad, other.parameter
        self.distinct_over, self.copy_numbers = other.distinct_over, other.copy_numbers
        self.is_meta, self.identity, self.order = other.is_meta, other.identity, other.order
        return self

    def whole(self) -> torch.Tensor:
        """The tensor on the CPU, put together from local shards alone."""
        if self.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        everything = Box.whole(self.shape)
        if sum(box.volume for box in self.boxes) != everything.volume:
            raise UnsupportedError(
                "it holds a tensor whose shards are spread over hosts; such a tensor must sit in "
                "the state's dicts or lists, not inside another object"
            )
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for box, buffer in zip(self.boxes, self.fetch() if self.boxes else (), strict=True):
            buffer.read((...,), as_array(result)[box.within(everything)])
        return result


class SourceTensor(torch.Tensor):
    """Stands for a source where only a tensor will do."""

    source: Source


class Held(Source):
    """Shards that are in host memory already."""

    def __init__(self, like: Source, buffers: Sequence[ShardBuffer]) -> None:
        self.described_like(like)
        self._buffers = buffers

    def fetch(self) -> Sequence[ShardBuffer]:
        return self._buffers

    def on_host(self) -> Source:
        return self


class Target(Described, ABC):
    staging_bytes = 0
    tensor: torch.Tensor
    """Where the data is, after `close`."""

    @abstractmethod
    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        """A buffer for each box, which takes data of the dtype `saved`."""

    def close(self) -> None:
        """Finish, once every buffer is full. `staging` is reused afterwards."""

    def fill(self, data: torch.Tensor) -> torch.Tensor:
        """Take this host's part of a whole CPU tensor."""
        data = data.detach().resolve_conj().resolve_neg()
        buffers = self.open(np.empty(self.staging_bytes, np.uint8), data.dtype)
        for box, buffer in zip(self.boxes, buffers, strict=True):
            buffer.write((...,), as_array(data)[box.within(Box.whole(self.shape))])
        self.close()
        return self.tensor


class Local(Source, Target):
    """An existing tensor, which can be both read and overwritten."""

    def check_writable(self) -> None:
        """Raise `UnsupportedError` if the tensor cannot take arbitrary values."""

    @abstractmethod
    def placement(self) -> Placement:
        """Where a new tensor must go to be sharded like this one."""


class Placement(ABC):
    """A device or a mesh, and a way to shard over it."""

    @abstractmethod
    def target(self, shape: Shape, dtype: torch.dtype) -> Target:
        """A tensor yet to be made. It takes no memory before `open`."""

    def unsharded_along(self, dims: Sequence[int]) -> Placement:
        return self


def whole_boxes(shape: Shape) -> tuple[Box, ...]:
    return (Box.whole(shape),) if all(shape) else ()


def first_of_ties(sources: Mapping[str, Source]) -> dict[str, str]:
    """For each key, the first key that has the same data."""
    firsts: dict[Hashable, str] = {}
    return {
        key: firsts.setdefault((key,) if source.identity is None else source.identity, key)
        for key, source in sources.items()
    }


def fetch_batches(sources: Mapping[str, Source], max_bytes: int) -> Iterator[dict[str, Source]]:
    """Small tensors leave the device together."""
    items, length = sources.items(), lambda item: item[1].fetch_bytes
    return map(dict, constrained_batches(items, max_bytes, get_len=length, strict=False))


def fetch_all(sources: Mapping[str, Source]) -> dict[str, Sequence[ShardBuffer]]:
    """Fetch the sources of each kind together."""
    fetched: dict[str, Sequence[ShardBuffer]] = {}
    for kind in dict.fromkeys(type(source) for source in sources.values()):
        keys = [key for key, source in sources.items() if type(source) is kind]
        with refusing(keys[0]):
            fetched.update(zip(keys, kind.fetch_many([sources[key] for key in keys]), strict=True))
    return {key: fetched[key] for key in sources}
