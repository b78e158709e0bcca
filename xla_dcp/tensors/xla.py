"""XLA tensors. Only local shards move, so nothing is gathered and nothing is compiled."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch

from xla_dcp import torch_private
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.tensors import xla_layout, xla_runtime
from xla_dcp.tensors.base import Local, Placement, Source, Target, UnsupportedError, whole_boxes
from xla_dcp.tensors.buffers import (
    Array,
    HostBuffer,
    ShardBuffer,
    as_tensor,
    host_buffer,
    own_array,
    staged_array,
)
from xla_dcp.tensors.plain import DeviceTensor, NewTensor
from xla_dcp.tensors.xla_dtypes import (
    as_dtype,
    check_upload,
    may_have_altered_nans,
    require_supported,
)
from xla_dcp.tensors.xla_layout import Layout


def adapt(tensor: torch.Tensor, known: dict[Any, Any]) -> Local:
    """`known` holds what earlier calls have learnt. The tensor must have been flushed."""
    require_supported(tensor.dtype)
    sharding = xla_runtime.sharding_text(tensor)
    if not xla_layout.is_tiled(sharding):
        return WholeXlaTensor(tensor, sharding)
    if (use := (sharding, tensor.shape)) not in known:
        known[use] = xla_layout.read_layout(tensor, sharding)
    return TiledTensor(tensor, sharding, known[use], known)


class _XlaLocal(Local):
    """Fetching must run no program, since the other hosts may not be fetching."""

    on_xla = True
    _op_sharding: Any = None
    """Noted at once, since a write to one view makes the runtime forget it for the others."""

    def lazy_tensors(self) -> list[torch.Tensor]:
        return [self.tensor]

    def stamp(self) -> Hashable:
        # Every write makes a new buffer. Until a tensor has one, nothing tells a write.
        buffer = xla_runtime.buffer_address(self.tensor) if self.boxes else 0
        counted = torch_private.write_count(self.tensor)
        return object() if buffer is None else (self.identity, counted, buffer)

    def check_writable(self) -> None:
        if torch_private.is_view(self.tensor) and not torch_private.is_functional(self.tensor):
            raise UnsupportedError(
                "it is a view, which a sync cuts off from its base under "
                "XLA_DISABLE_FUNCTIONALIZATION; keep the base in the state"
            )

    def _clone(self) -> torch.Tensor:
        # Not `detach`, which would make a view pending again.
        with torch.no_grad():
            return self.tensor.clone()

    def _shares_data(self) -> bool:
        """Whether the tensor is a view, or the base of one that has just been written."""
        return torch_private.is_view(self.tensor) or xla_runtime.are_pending([self.tensor])


class WholeXlaTensor(_XlaLocal, DeviceTensor):
    """Replicated, not marked, or outside SPMD."""

    def __init__(self, tensor: torch.Tensor, sharding: str = "") -> None:
        super().__init__(tensor)
        if sharding:
            self._op_sharding = xla_runtime.op_sharding(tensor)
        self.spmd = xla_runtime.is_spmd()
        self.sharding = "xla replicated" if self.spmd else ""
        self.fetch_bytes, self._is_clone = 2 * self.fetch_bytes, False

    def _identify(self) -> Hashable:
        return "xla", xla_runtime.tensor_id(self.tensor)

    def on_device(self) -> Source:
        clone = WholeXlaTensor(self._clone())
        clone._is_clone = True
        return clone.described_like(self)

    def device_tensors(self) -> list[torch.Tensor]:
        # A clone is saved in the background, where no program can be run in step with training.
        return [] if self._is_clone or self.dtype.is_complex else [self.tensor]

    def _download(self) -> torch.Tensor:
        with torch.no_grad():
            data = self.tensor.cpu().resolve_conj().resolve_neg()
            if may_have_altered_nans([data]):
                return xla_runtime.as_int16(self.tensor).cpu()
        return as_dtype(data, self.dtype)

    def _upload(self, staged: torch.Tensor) -> None:
        check_upload(staged)
        if self._op_sharding is None or self._shares_data():
            self.tensor.detach().copy_(staged)
            return
        # The runtime refuses to load shards into a replicated tensor, and `copy_` would unmark it.
        shards = [staged] * len(xla_runtime.local_devices())
        new = xla_runtime.from_shards(shards, self._op_sharding, self.shape)
        if torch_private.is_functional(self.tensor):
            torch_private.replace_lazy_value(self.tensor.detach(), new)
        else:
            self.tensor.detach().copy_(new)

    def placement(self) -> Placement:
        return OnXlaDevice() if self._op_sharding is None else OnXlaMesh(self._op_sharding, (), {})


class OnXlaDevice(Placement):
    """With no sharding, which under SPMD leaves the choice to the compiler."""

    def target(self, shape: Shape, dtype: torch.dtype) -> Target:
        require_supported(dtype)
        return _NewUnmarkedTensor(shape, dtype, torch.device("xla"))


class _NewUnmarkedTensor(NewTensor):
    on_xla = True

    def close(self) -> None:
        check_upload(self.tensor)
        super().close()


class _ShardStaging(Target):
    """One padded host buffer for each distinct shard, which serves all of its local replicas."""

    layout: Layout
    on_xla = True

    def _lay_out(self, layout: Layout) -> None:
        self.layout, self.boxes = layout, layout.boxes
        self._buffers = len(layout.boxes) + (None in layout.box_of_device)
        self.staging_bytes = self._buffers * math.prod(layout.padded) * self.dtype.itemsize

    def open(self, staging: Array, saved: torch.dtype) -> Sequence[ShardBuffer]:
        layout = self.layout
        self._staged = staged_array(staging, (self._buffers, *layout.padded), self.dtype)
        arrays = [self._staged[number, ...] for number in range(len(self.boxes))]
        if layout.is_padded:
            staging[:] = 0
            arrays = [a[box.within(box)] for a, box in zip(arrays, self.boxes, strict=True)]
        return [host_buffer(array, self.dtype, saved) for array in arrays]

    def _take_shards(self) -> list[torch.Tensor]:
        staged = as_tensor(self._staged, self.dtype)
        del self._staged
        check_upload(staged)
        buffers = staged.unbind()
        return [buffers[-1 if number is None else number] for number in self.layout.box_of_device]


class TiledTensor(_ShardStaging, _XlaLocal):
    spmd = True

    def __init__(
        self, tensor: torch.Tensor, sharding: str, layout: Layout, known: dict[Any, Any]
    ) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tuple(tensor.shape)
        self._op_sharding = xla_runtime.op_sharding(tensor)
        self._lay_out(layout)
        self.sharding, self.copy_numbers = layout.label, layout.copy_numbers
        self.distinct_over = layout.distinct_over
        self.identity = ("xla", xla_runtime.tensor_id(tensor))
        # The runtime copies every local shard, replicas included, and does so twice.
        shard_bytes = math.prod(layout.padded) * self.dtype.itemsize
        self.fetch_bytes = 2 * len(layout.box_of_device) * shard_bytes
        self._text, self._known, self._is_clone = sharding, known, False

    def fetch(self) -> Sequence[ShardBuffer]:
        return self.fetch_many([self])[0] if self.boxes else []

    @classmethod
    def fetch_many(cls, sources: Sequence[Source]) -> list[Sequence[ShardBuffer]]:
        tiled = cast("Sequence[TiledTensor]", sources)
        downloads = xla_runtime.download_shards([source.tensor for source in tiled])
        return [source._to_buffers(shards) for source, shards in zip(tiled, downloads, strict=True)]

    def _to_buffers(self, shards: list[torch.Tensor]) -> Sequence[ShardBuffer]:
        if self._is_clone and xla_runtime.sharding_text(self.tensor) != self._text:
            raise UnsupportedError("XLA resharded the copy on the device; use staging='host'")
        picked = [as_dtype(shards[n], self.dtype) for n in self.layout.device_of_box]
        if may_have_altered_nans(picked):
            bits = xla_runtime.as_int16(self.tensor)
            if xla_runtime.sharding_text(bits) == self._text:
                shards = xla_runtime.download_shards([bits])[0]
                picked = [shards[n] for n in self.layout.device_of_box]
        pairs = zip(self.boxes, picked, strict=True)
        return [HostBuffer(self._data_of(box, own_array(shard))) for box, shard in pairs]

    def _data_of(self, box: Box, shard: Array) -> Array:
        if shard.shape == self.layout.padded:
            return shard[box.within(box)] if self.layout.is_padded else shard
        if shard.shape == self.shape:
            # Without functionalization, a copy from the host is replicated, whatever the mark says.
            return shard[box.within(Box.whole(self.shape))].copy()
        raise UnsupportedError(
            f"XLA holds a shard of {list(shard.shape)} for a tensor of {list(self.shape)} that is "
            f"marked {self._text[:80]}; call torch_xla.sync() before the save"
        )

    def on_device(self) -> Source:
        clone = copy.copy(self)
        clone.tensor, clone._is_clone = self._clone(), True
        return clone

    def close(self) -> None:
        shards = self._take_shards()
        if not shards:
            return
        torch.autograd.graph.increment_version(self.tensor)
        if self._shares_data():
            # Loading shards would leave the view's base as it was.
            new = xla_runtime.from_shards(shards, self._op_sharding, self.shape)
            self.tensor.detach().copy_(new)
            return
        xla_runtime.upload_shards(self.tensor, shards, self.layout.devices)
        if torch_private.is_functional(self.tensor):
            # It may be a detached view, which looks like any other tensor, so tell its base.
            torch_private.replace_lazy_value(self.tensor, self.tensor)

    def placement(self) -> Placement:
        tiles = xla_layout.tile_counts(self._text)[: len(self.shape)]
        return OnXlaMesh(self._op_sharding, tiles, self._known, self._text)


class OnXlaMesh(Placement):
    def __init__(self, sharding: Any, tiles: Shape, known: dict[Any, Any], text: str = "") -> None:
        self._sharding, self._tiles, self._known, self._text = sharding, tiles, known, text
        self._name: Hashable = text

    @classmethod
    def from_spec(cls, mesh: Any, spec: Any, dimensions: int, known: dict[Any, Any]) -> OnXlaMesh:
        axes = _axes_of(spec, dimensions, mesh)
        if (use := ("spec", id(mesh), axes)) not in known:
            tiles = tuple(math.prod(mesh.mesh_shape[axis] for axis in group) for group in axes)
            plain = tuple(group[0] if len(group) == 1 else group or None for group in axes)
            sharding = mesh.get_op_sharding(plain if max(tiles, default=1) > 1 else ())
            known[use] = cls(sharding, tiles, known)
            known[use]._name, known[use]._mesh = use, (mesh, axes)
        return cast("OnXlaMesh", known[use])

    _mesh: tuple[Any, tuple[tuple[int, ...], ...]] | None = None

    def unsharded_along(self, dims: Sequence[int]) -> Placement:
        if not any(self._tiles[dim] > 1 for dim in dims if dim < len(self._tiles)):
            return self
        if self._mesh is None:
            counts = xla_layout.tile_counts(self._text)
            mesh = xla_runtime.make_mesh(xla_layout.device_order(self._text), counts)
            self._mesh = (mesh, tuple((dim,) for dim in range(len(self._tiles))))
        mesh, axes = self._mesh
        spec = [None if dim in dims else group for dim, group in enumerate(axes)]
        return OnXlaMesh.from_spec(mesh, spec, len(axes), self._known)

    def target(self, shape: Shape, dtype: torch.dtype) -> Target:
        require_supported(dtype)
        if not all(shape):
            return OnXlaDevice().target(shape, dtype)
        if (use := ("new", self._name, self._tiles, shape)) not in self._known:
            self._known[use] = self._probe(shape)
        return _NewXlaTensor(shape, dtype, self._sharding, self._known[use])

    def _probe(self, shape: Shape) -> Layout:
        devices = xla_runtime.local_devices()
        if max(self._tiles, default=1) == 1:
            return Layout(whole_boxes(shape), (0,) * len(devices), shape, devices)
        # Only the runtime knows for sure which device gets which shard, and it needs a tensor.
        padded = xla_layout.padded_shape(shape, self._tiles)
        shard = torch.zeros(padded, dtype=torch.uint8, device="cpu")
        probe = xla_runtime.from_shards([shard] * len(devices), self._sharding, shape)
        return xla_layout.read_layout(probe, xla_runtime.sharding_text(probe))


class _NewXlaTensor(_ShardStaging):
    def __init__(self, shape: Shape, dtype: torch.dtype, sharding: Any, layout: Layout) -> None:
        self.shape, self.dtype, self._sharding = shape, dtype, sharding
        self._lay_out(layout)

    def close(self) -> None:
        self.tensor = xla_runtime.from_shards(self._take_shards(), self._sharding, self.shape)


def _axes_of(spec: Any, dimensions: int, mesh: Any) -> tuple[tuple[int, ...], ...]:
    """The mesh axes of each dimension, by number. A short spec leaves the last ones whole."""
    names = list(mesh.axis_names or ())
    parts = [] if spec is None else [spec] if isinstance(spec, str | int) else list(spec)
    groups = [
        () if part is None else tuple(part) if isinstance(part, tuple | list) else (part,)
        for part in parts
    ]
    axes = [tuple(names.index(a) if a in names else a for a in group) for group in groups]
    used = [axis for group in axes for axis in group]
    if len(axes) > dimensions:
        raise UnsupportedError(
            f"the partition spec {spec!r} is longer than its {dimensions} dimensions"
        )
    if not all(axis in range(len(mesh.mesh_shape)) for axis in used) or len(set(used)) < len(used):
        raise UnsupportedError(f"the partition spec {spec!r} does not fit the mesh's axes {names}")
    return (*axes, *[()] * (dimensions - len(axes)))
