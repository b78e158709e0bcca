"""Every private name of torch that the library uses, so that an upgrade has one file to check."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import _weights_only_unpickler


def safe_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` allows, by dotted name."""
    return _weights_only_unpickler._get_allowed_globals()  # type: ignore[no-any-return]


def user_safe_global(name: str) -> Any:
    return _weights_only_unpickler._get_user_allowed_globals().get(name)


def allocates_when_called(cls: type) -> bool:
    storages = (torch.UntypedStorage, torch.TypedStorage)
    return cls in torch._tensor_classes or issubclass(cls, (torch.Tensor, *storages))


def storage_dtype(storage_type: Any) -> torch.dtype:
    return torch.uint8 if storage_type is torch.UntypedStorage else storage_type.dtype


def typed_storage(storage: torch.UntypedStorage, storage_type: Any) -> torch.TypedStorage:
    dtype = storage_dtype(storage_type)
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def replace_storage(storage: torch.TypedStorage, data: torch.UntypedStorage) -> None:
    storage._untyped_storage = data


def storage_identity(tensor: torch.Tensor) -> Hashable:
    """Unlike `data_ptr`, this also tells meta and empty storages apart."""
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: torch.Tensor) -> tuple[int, int]:
    """Autograd's count, and for a lazy tensor one that takes in writes through `.data` too."""
    counter = getattr(torch, "_functionalize_mutation_counter", None)
    lazy = counter(tensor) if counter and is_functional(tensor) else 0
    return 0 if tensor.is_inference() else tensor._version, lazy


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor computes its values, rather than holding them in its storage."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def make_wrapper(cls: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


def replace_lazy_value(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give a lazy tensor and its aliases the data of `new`, without recording an operation."""
    torch._functionalize_replace(tensor, torch._from_functional_tensor(new))
    torch._functionalize_commit_update(tensor)
    torch._functionalize_sync(tensor)


def is_functional(tensor: torch.Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Unlike `to_local`, this makes no view, which would be an operation on a lazy device."""
    local = dtensor._local_tensor
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local  # type: ignore[no-any-return]


def local_shape_and_offset(shape: Any, mesh: Any, placements: Any) -> tuple[Any, Any]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def is_sharded_tensor(value: object) -> bool:
    """Whether `value` is the ShardedTensor that came before DTensor."""
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    return isinstance(value, ShardedTensor)


def module_loaders(module: torch.nn.Module) -> list[Any]:
    """The functions that see a module's saved tensors before they are copied."""
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    return [type(module).load_state_dict, type(module)._load_from_state_dict, *hooks]


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, None) for name in names)


def module_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


@cache
def openmp_setter() -> Callable[[int], object] | None:
    """`omp_set_num_threads` of the OpenMP that torch is linked to, where that can be found."""
    try:
        return ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    except (AttributeError, OSError):
        return None


def caches_plans(planner: object) -> bool:
    return bool(getattr(planner, "_enable_plan_caching", False))


def group_store(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


@cache
def can_set_timeout() -> bool:
    """Before 2.9, a gloo group keeps the timeout that it was made with."""
    return bool(torch.__version__ >= "2.9")


def set_timeout(gloo: Any, timeout: timedelta) -> None:
    gloo._set_default_timeout(timeout)


def group_timeout(group: dist.ProcessGroup) -> timedelta | None:
    for device in group._device_types:
        try:
            return group._get_backend(device).options._timeout
        except (AttributeError, RuntimeError):
            continue
    return None


def along(placement: Any, dim: int) -> Any:
    """A `Shard` or a `_StridedShard` like this one, of another dimension."""
    strided = hasattr(placement, "split_factor")
    return type(placement)(dim, **({"split_factor": placement.split_factor} if strided else {}))


def shard_of_indices(placement: Any, indices: torch.Tensor, count: int, at: int) -> torch.Tensor:
    """torch is asked, since its releases cut uneven strided shards in different ways."""
    shards, _ = along(placement, 0)._split_tensor(indices, count, with_padding=False)
    return shards[at]  # type: ignore[no-any-return]


def defers_calls(device_module: Any) -> bool:
    """Whether it keeps a new generator state until its device starts, as CUDA and XPU do."""
    return hasattr(device_module, "_lazy_call") and bool(device_module.is_available())
