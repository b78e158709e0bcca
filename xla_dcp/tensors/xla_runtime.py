"""The only module that imports torch_xla, and every private call that the library makes to it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.runtime as xr

from xla_dcp.format.frames import dtype_name
from xla_dcp.geometry.boxes import Shape

# How XLA advances its seed at a step, and at each random operation: seed * factor + offset.
_STEP_FACTOR, _STEP_OFFSET = 7012063, 1012031
_DRAW_FACTOR, _DRAW_OFFSET = 214013, 2531011
_SEEDS = 1 << 64
_MAX_REPLAYED_DRAWS = 100_000
_NARROW_TYPES = {
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "s32": torch.int32,
    "u32": torch.uint32,
}


def _calls() -> Any:
    return torch_xla._XLAC


def host_count() -> int:
    """The number of processes that run this XLA program."""
    return int(xr.process_count())


def join_hosts() -> None:
    """Make the default process group, of all hosts."""
    import torch_xla.distributed.xla_backend  # noqa: F401 (it registers xla://)

    torch.distributed.init_process_group("gloo", init_method="xla://")


def sync() -> None:
    """End the step as a training loop does: without waiting, and moving the seed on."""
    torch_xla.sync()


def is_spmd() -> bool:
    return bool(xr.is_spmd())


def is_started() -> bool:
    return bool(_calls()._xla_runtime_is_initialized())


def random_seed() -> int:
    return int(_calls()._xla_get_rng_seed(""))


def set_random_seed(seed: int) -> None:
    _calls()._xla_set_rng_seed(seed, "")


def flush(tensors: Sequence[torch.Tensor]) -> None:
    """Put the data of `tensors` on the devices, and leave the random stream where it is.

    Every host calls this with the same tensors. Afterwards any host can read them with no program,
    and without changing the programs that it runs later.
    """
    if needs_step(tensors):
        end_step()
    elif on_host := [t for t in tensors if "XLAData: None" in _debug_text(t) and sharding_text(t)]:
        # A sync uploads these as they are marked. A read of their shards would replicate them.
        _calls()._xla_sync_multi(on_host, [], True, True)


def needs_step(tensors: Sequence[torch.Tensor]) -> bool:
    # The outputs of a step that is still running do not count as pending, yet cannot be read.
    _calls()._xla_wait_device_ops([])
    # A clone does not count as pending either, yet takes a program to get data of its own.
    texts = map(_debug_text, tensors)
    return are_pending(tensors) or any("XLAData: None" in t and "IR: None" not in t for t in texts)


def end_step() -> None:
    running, companion = random_seed(), _second_output()
    _calls()._xla_step_marker(_calls()._xla_get_default_device(), [], wait=True, reset_scope=False)
    _calls()._xla_wait_device_ops([])
    del companion
    _rewind_seed(running)


def are_pending(tensors: Sequence[torch.Tensor]) -> bool:
    return any(_calls()._check_tensor_need_materialization(list(tensors)))


def _debug_text(tensor: torch.Tensor) -> str:
    return str(_calls()._get_xla_tensor_debug_info(tensor))


@cache
def held_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that the device has in place of `dtype`."""
    text = _debug_text(torch.zeros(1, dtype=dtype, device="cpu").to("xla"))
    narrow = (held for name, held in _NARROW_TYPES.items() if f"XLA Shape: {name}[" in text)
    return next(narrow, dtype)


def why_narrow(dtype: torch.dtype) -> str:
    return (
        f"this XLA runtime holds {dtype_name(dtype)} as {dtype_name(held_dtype(dtype))}, as it "
        "does on Neuron and under XLA_USE_BF16, XLA_DOWNCAST_BF16 or XLA_USE_32BIT_LONG"
    )


def _second_output() -> torch.Tensor:
    # A graph with a single output can turn an uneven sharding into a replicated one.
    return torch.zeros((), device="xla") + 1


def _rewind_seed(running: int) -> None:
    # The next step's seed derives from this step's first, and the next draw from `running`.
    # Setting the seed sets both, so set the first and draw again until it reaches `running`.
    first = (random_seed() - _STEP_OFFSET) * pow(_STEP_FACTOR, -1, _SEEDS) % _SEEDS
    seed, draws = first, 0
    while seed != running and draws < _MAX_REPLAYED_DRAWS:
        seed, draws = (seed * _DRAW_FACTOR + _DRAW_OFFSET) % _SEEDS, draws + 1
    if seed == running:
        set_random_seed(first)
        for _ in range(draws):
            torch.rand((), device="xla")
    if random_seed() != running:
        set_random_seed(running)


def run_only(tensors: Sequence[torch.Tensor]) -> None:
    """Compute new tensors from synced ones, without ending the training step."""
    _calls()._xla_sync_multi([*tensors, _second_output()], [], True, True)


def as_int16(tensor: torch.Tensor) -> torch.Tensor:
    run_only([bits := as_integers(tensor)])
    return bits


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, as signed integers of up to 32 bits. A wider element gives two."""
    if tensor.dtype == torch.bool:
        return tensor.to(torch.int8)
    bits: torch.Tensor = _bitcast(min(held_dtype(tensor.dtype).itemsize, 4))(tensor)
    return bits


@cache
def _bitcast(width: int) -> Any:
    from torch_xla.core import xla_builder, xla_op_registry

    kind = getattr(xla_builder.Type, f"S{8 * width}")
    return xla_op_registry.register(f"xla_dcp_bits_{width}", lambda x: x.bitcast(kind))


def places_of(vector: torch.Tensor) -> torch.Tensor:
    """0, 1, 2 and so on. `torch.arange` would make them on the host, as a part of the program."""
    places: torch.Tensor = _iota()(vector)
    return places


@cache
def _iota() -> Any:
    from torch_xla.core import xla_builder, xla_op_registry

    def iota(vector: Any) -> Any:
        shape = xla_builder.Shape.create(xla_builder.Type.S32, vector.shape().sizes)
        return xla_builder.Op.iota(vector.builder(), shape, 0)

    return xla_op_registry.register("xla_dcp_iota", iota)


def tensor_id(tensor: torch.Tensor) -> int:
    return int(_calls()._xla_get_tensor_id(tensor))


def buffer_address(tensor: torch.Tensor) -> int | None:
    """None while the tensor's data is still on the host. It must have been flushed."""
    if "XLAData: None" in _debug_text(tensor):
        return None
    return int(_calls()._get_tensors_handle([tensor])[0])


def sharding_text(tensor: torch.Tensor) -> str:
    return str(_calls()._get_xla_sharding_spec(tensor))


def op_sharding(tensor: torch.Tensor) -> Any:
    return _calls()._get_xla_op_sharding(tensor)


def local_devices() -> list[str]:
    return list(_calls()._xla_get_runtime_devices())


def shard_indices(tensor: torch.Tensor) -> list[tuple[int, Any]]:
    """The replica id and the unpadded slices of each local shard."""
    return list(_calls()._get_local_shard_replica_and_indices([tensor])[0])


def download_shards(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    return [[data for data, _ in shards] for shards in _calls()._get_local_shards(list(tensors))]


def upload_shards(tensor: torch.Tensor, shards: list[torch.Tensor], devices: list[str]) -> None:
    _calls()._load_local_shards(tensor, shards, devices)


def from_shards(shards: list[torch.Tensor], sharding: Any, shape: Shape) -> torch.Tensor:
    tensor: torch.Tensor = _calls()._global_tensor_from_cpu_shards(shards, sharding, shape)
    if tensor.dtype == shards[0].dtype:
        return tensor
    # The runtime labels wide unsigned integers as signed, and narrowed types as narrow. A cast back
    # does not always compile, so start from a tensor that has the right label.
    replicated = "devices" not in sharding_text(tensor)
    tensor = shards[0].to("xla") if replicated else tensor.new_empty(shape, dtype=shards[0].dtype)
    _calls()._xla_mark_sharding(tensor, sharding)
    if not replicated:
        upload_shards(tensor, shards, local_devices())
    return tensor


def make_mesh(devices: Sequence[int], shape: Sequence[int]) -> Any:
    from torch_xla.distributed.spmd import Mesh

    return Mesh(np.array(devices), tuple(shape))
