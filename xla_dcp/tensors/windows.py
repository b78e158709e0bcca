"""One local buffer that holds several boxes of a larger tensor, perhaps with padding between.

The boxes are cut out of the buffer's host memory, since slicing an XLA tensor would compile.
"""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from xla_dcp.format.chunks import BITS
from xla_dcp.geometry.boxes import Box, Shape, Slices
from xla_dcp.tensors.base import Described, Local, Placement, Source, Target, UnsupportedError
from xla_dcp.tensors.buffers import Array, HostBuffer, ShardBuffer, TorchBuffer, host_buffer

_ATTRIBUTES = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


class Layout(NamedTuple):
    shape: Shape
    local_shape: Shape
    windows: tuple[tuple[Box, Shape], ...]
    """Each box of the whole tensor, and where it starts in the local buffer."""


class _Windowed(Described):
    windowed = True

    def _lay_out(self, layout: Layout, buffer: Described) -> None:
        self.layout, self.shape, self.dtype = layout, layout.shape, buffer.dtype
        self.pinned, self.on_xla = buffer.pinned, buffer.on_xla
        self.identity = None if buffer.identity is None else (buffer.identity, layout)
        self._cuts: list[tuple[int, Slices]] = []
        boxes = []
        for box, start in layout.windows:
            for number, shard in enumerate(buffer.boxes):
                if (part := shard.intersect(Box(start, box.size))) is not None:
                    self._cuts.append((number, part.within(shard)))
                    moves = zip(part.start, start, box.start, strict=True)
                    boxes.append(Box(tuple(at - old + new for at, old, new in moves), part.size))
        self.boxes = tuple(boxes)

    def _cut(self, buffers: Sequence[ShardBuffer]) -> list[ShardBuffer]:
        return [_part(buffers[number], where) for number, where in self._cuts]


class WindowsSource(_Windowed, Source):
    def __init__(self, layout: Layout, buffer: Source) -> None:
        self._lay_out(layout, buffer)
        self._source, self.fetch_bytes, self.is_meta = buffer, buffer.fetch_bytes, buffer.is_meta

    def fetch(self) -> Sequence[ShardBuffer]:
        return self._cut(self._source.fetch()) if self.boxes else []

    def on_device(self) -> Source:
        return WindowsSource(self.layout, self._source.on_device()).described_like(self)

    def stamp(self) -> Hashable:
        return self._source.stamp()

    def lazy_tensors(self) -> list[torch.Tensor]:
        return self._source.lazy_tensors()


class WindowsTarget(_Windowed, Target):
    def __init__(self, layout: Layout, buffer: Target) -> None:
        self._lay_out(layout, buffer)
        self._target, self.staging_bytes = buffer, buffer.staging_bytes
        self._is_padded = sum(b.volume for b in self.boxes) < sum(b.volume for b in buffer.boxes)

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        buffers = self._target.open(staging, saved)
        for box, buffer in zip(self._target.boxes, buffers, strict=True) if self._is_padded else ():
            buffer.write((...,), np.zeros(box.size, BITS[saved.itemsize]))
        return self._cut(buffers)

    def close(self) -> None:
        self._target.close()
        self.tensor = self._target.tensor


class Windows(WindowsSource, WindowsTarget, Local):
    def __init__(self, layout: Layout, buffer: Local) -> None:
        self.tensor, self.buffer = buffer.tensor, buffer
        WindowsSource.__init__(self, layout, buffer)
        WindowsTarget.__init__(self, layout, buffer)

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        if not (self._is_padded and self.staging_bytes):
            return self._cut(self.buffer.open(staging, saved))
        # The buffer is uploaded whole, and its padding must stay as it is.
        staged = cast("Sequence[HostBuffer]", self.buffer.open(staging, self.dtype))
        for current, new in zip(self.buffer.fetch(), staged, strict=True):
            current.read((...,), new.array)
        return self._cut([host_buffer(new.array, self.dtype, saved) for new in staged])

    def check_writable(self) -> None:
        self.buffer.check_writable()

    def placement(self) -> Placement:
        return InWindows(self.layout, self.buffer.placement())


class InWindows(Placement):
    def __init__(self, layout: Layout, buffer: Placement) -> None:
        self._layout, self._buffer = layout, buffer

    def target(self, shape: Shape, dtype: torch.dtype) -> Target:
        if shape != self._layout.shape:
            raise UnsupportedError(
                f"it is {list(shape)}, and its parameter's boxes are of {list(self._layout.shape)}"
            )
        buffer = self._buffer.target(self._layout.local_shape, dtype)
        return _NewCheckpointable(self._layout, buffer)


class _NewCheckpointable(WindowsTarget):
    def close(self) -> None:
        super().close()
        declare_layout(self.tensor, self.layout)


def declare_layout(tensor: torch.Tensor, layout: Layout) -> None:
    """Make it a `CheckpointableTensor`."""
    vars(tensor).update(
        global_shape=layout.shape,
        global_offsets=tuple(box.start for box, _ in layout.windows),
        local_offsets=tuple(start for _, start in layout.windows),
        local_sizes=tuple(box.size for box, _ in layout.windows),
    )


def is_checkpointable(tensor: object) -> bool:
    """Whether it follows DCP's `CheckpointableTensor`, which torch has only after 2.13."""
    return hasattr(tensor, "global_offsets") and all(hasattr(tensor, n) for n in _ATTRIBUTES)


def global_shape(tensor: Any) -> Shape:
    return tuple(map(int, tensor.global_shape if is_checkpointable(tensor) else tensor.shape))


def declared_layout(tensor: Any) -> Layout:
    """What the attributes of a `CheckpointableTensor` say."""
    shape, local_shape = global_shape(tensor), tuple(tensor.shape)
    lists = [[tuple(map(int, item)) for item in getattr(tensor, name)] for name in _ATTRIBUTES[1:]]
    if len(set(map(len, lists))) > 1:
        raise UnsupportedError("its global_offsets, local_offsets and local_sizes differ in length")
    windows = []
    for start, local_start, size in zip(*lists, strict=True):
        for at, bounds, name in ((start, shape, "global"), (local_start, local_shape, "local")):
            if not len(at) == len(size) == len(bounds) or not all(
                0 <= low <= low + n <= bound for low, n, bound in zip(at, size, bounds, strict=True)
            ):
                raise UnsupportedError(
                    f"its box of {list(size)} at the {name} offset {list(at)} does not fit in "
                    f"{list(bounds)}"
                )
        windows.append((Box(start, size), local_start))
    return Layout(shape, local_shape, tuple(windows))


def require_planned(tensor: Described, planned: Iterable[Box]) -> None:
    if tensor.windowed and set(tensor.boxes) != {box for box in planned if box.volume}:
        raise UnsupportedError(
            "the planner does not see which boxes of it this rank holds; use xla_dcp.save and "
            "xla_dcp.restore"
        )


def state_dict_with_boxes(owner: Any) -> Any:
    """`owner.state_dict()`, where the boxes of parameters are kept, and given to their moments."""
    is_module = isinstance(owner, torch.nn.Module)
    if is_module and any(map(is_checkpointable, (*owner.parameters(), *owner.buffers()))):
        state = owner.state_dict(keep_vars=True)
        state.update({k: _detached(t, t) for k, t in state.items() if isinstance(t, torch.Tensor)})
        return state
    state = owner.state_dict()
    if isinstance(owner, torch.optim.Optimizer):
        parameters = [p for group in getattr(owner, "param_groups", ()) for p in group["params"]]
        if any(map(is_checkpointable, parameters)):
            numbers = [number for group in state["param_groups"] for number in group["params"]]
            for number, parameter in zip(numbers, parameters, strict=True):
                if is_checkpointable(parameter) and number in state["state"]:
                    state["state"][number] = _moments_like(parameter, state["state"][number])
    return state


def _moments_like(parameter: torch.Tensor, moments: dict[str, Any]) -> dict[str, Any]:
    return moments | {
        name: _detached(moment, parameter)
        for name, moment in moments.items()
        if isinstance(moment, torch.Tensor) and moment.shape == parameter.shape and name != "step"
    }


def _detached(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    detached = tensor.detach()
    if is_checkpointable(like):
        vars(detached).update({name: getattr(like, name) for name in _ATTRIBUTES})
    return detached


def _part(buffer: ShardBuffer, where: Slices) -> ShardBuffer:
    if isinstance(buffer, HostBuffer):
        return HostBuffer(buffer.array[where])
    part = copy.copy(cast("TorchBuffer", buffer))
    part.tensor = part.tensor[where]
    return part
