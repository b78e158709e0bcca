"""Making and comparing tensors by their bytes."""

import math
from collections.abc import Mapping

import numpy as np
import torch


def noise(shape, dtype=torch.float32, seed=0):
    """Random bits, so floats include NaNs with payloads, infinities and denormals."""
    generator = np.random.default_rng(seed)
    raw = generator.integers(
        0, 2 if dtype == torch.bool else 256, math.prod(shape) * dtype.itemsize, np.uint8
    )
    if not raw.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).reshape(shape).clone()


def raw_bytes(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes() if plain.numel() else b""


def assert_holds(tensor, expected):
    """Every shard of `tensor` on this host has the bits of that part of `expected`."""
    assert (tuple(tensor.shape), tensor.dtype) == (tuple(expected.shape), expected.dtype)
    if hasattr(tensor, "global_tensor"):
        tensor = tensor.global_tensor
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if not tensor.is_xla:
        shards = [(..., tensor.cpu())]
    else:
        from tests.support import xla

        shards = xla.local_shards(tensor) if tensor.numel() else []
    for index, data in shards:
        same = raw_bytes(data) == raw_bytes(expected[index])
        assert same, f"at {index}: {data} is not {expected[index]}"


def assert_same(actual, expected, key=""):
    """Nested states agree in types, order and bits."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), key
        assert_holds(actual, expected.cpu())
        return
    assert type(actual) is type(expected), f"{key}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, Mapping):
        assert [(k, type(k)) for k in actual] == [(k, type(k)) for k in expected], key
        for name in expected:
            assert_same(actual[name], expected[name], f"{key}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), key
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{key}.{position}")
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype, key
        np.testing.assert_array_equal(actual, expected)
    else:
        assert actual == expected, f"{key}: {actual!r} is not {expected!r}"
