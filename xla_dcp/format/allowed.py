"""The allow-list: the values that load without `trusted=True`."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import random
import types
import uuid
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from xla_dcp import torch_private
from xla_dcp.format import numpy_values
from xla_dcp.format.header import MalformedError
from xla_dcp.format.unpickling import Name, Policy, UntrustedError
from xla_dcp.geometry.cutting import span

_CLASSES: tuple[type, ...] = (
    *(bool, int, float, complex, str, bytes, bytearray, slice, range),
    *(list, tuple, dict, set, frozenset),
    *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(io.BytesIO, random.Random, torch.Generator, torch.torch_version.TorchVersion),
)
_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath")
_COLLECTIONS = (list, tuple, dict, set, frozenset, collections.deque, torch.Size)
_PLAIN_ITEMS = (list, tuple, dict)
_ARRAYS = (
    torch.Tensor,
    torch.UntypedStorage,
    torch.TypedStorage,
    np.ndarray,
    np.generic,
    bytearray,
)
# The only arguments that pickling gives these. Others can ask for any amount of memory or time.
_ARGUMENT_TYPES: dict[Any, tuple[type, ...]] = {
    **dict.fromkeys((*_COLLECTIONS, collections.OrderedDict, collections.Counter), _PLAIN_ITEMS),
    collections.deque: (*_PLAIN_ITEMS, int),
    bytes: (bytes,),
    bytearray: (bytes, str),
    str: (str,),
    int: (int,),
    fractions.Fraction: (int,),
}


class ValuePolicy(Policy):
    """Plain data, numpy, and torch's safe globals, those that the user has added included."""

    def __init__(self, persistent: Callable[[Any], Any], *, trusted: bool) -> None:
        super().__init__(_names())
        self._persistent, self._trusted = persistent, trusted

    def find(self, name: Name) -> Any:
        if name not in self.names and (added := torch_private.user_safe_global(".".join(name))):
            return added
        found = super().find(name)
        if self._trusted and name[0].startswith("numpy"):
            raise UntrustedError  # numpy's own hooks also know its subclasses.
        return found

    def persistent(self, identifier: Any) -> Any:
        return self._persistent(identifier)

    def call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        self._check(function, arguments)
        return function(*arguments)

    def create(self, cls: type[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._check(cls, (*arguments, *keywords.values()))
        return super().create(cls, arguments, keywords)

    def build(self, instance: Any, state: Any) -> bool:
        if self._trusted:
            return False
        if isinstance(instance, np.dtype):
            numpy_values.build_dtype(instance, state)
        elif isinstance(instance, np.ndarray):
            numpy_values.build_array(instance, state)
        elif isinstance(instance, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            raise UntrustedError("it sets a tensor's state directly")
        else:
            return False
        return True

    def fill(self, container: Any, items: list[Any]) -> bool:
        if isinstance(container, _ARRAYS) and not self._trusted:
            raise UntrustedError("it writes into an array")
        return False

    def _check(self, function: Any, arguments: tuple[Any, ...]) -> None:
        if self._trusted or not isinstance(function, type):
            return
        if torch_private.allocates_when_called(function):
            raise UntrustedError(f"it calls {function.__name__} directly")
        expected = _ARGUMENT_TYPES.get(function)
        if expected and not all(isinstance(argument, expected) for argument in arguments):
            raise MalformedError(f"it calls {function.__name__} with unusual arguments")


@cache
def _names() -> dict[Name, Any]:
    names: dict[Name, Any] = {}
    for dotted, value in torch_private.safe_globals().items():
        module, _, name = dotted.rpartition(".")
        names[module, name] = value
    names |= {(cls.__module__, cls.__name__): cls for cls in _CLASSES}
    for module in ("pathlib", "pathlib._local"):
        names |= {(module, name): getattr(pathlib, name) for name in _PATHS}
    for name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        names["torch._utils", name] = _within_storage(names["torch._utils", name])
    for name in ("_rebuild_xla_tensor", "_rebuild_device_tensor_from_numpy"):
        names["torch._utils", name] = _device_tensor_on_cpu
    names["torch._utils", "_rebuild_device_tensor_from_cpu_tensor"] = _device_tensor_on_cpu
    names["torch._tensor", "_rebuild_from_type_v2"] = _with_attributes
    names["_codecs", "encode"] = _latin1_bytes
    return names | numpy_values.NAMES


def _within_storage(rebuild: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    # torch grows a storage to fit the shape, with uninitialised memory.
    def checked(storage: Any, offset: int, size: Any, strides: Any, *rest: Any) -> torch.Tensor:
        dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
        needed = (offset + span(size, strides)) * dtype.itemsize if all(size) else 0
        if needed > torch_private.untyped(storage).nbytes():
            raise MalformedError("a tensor is larger than its data")
        return rebuild(storage, offset, size, strides, *rest)

    return checked


def _with_attributes(function: Any, cls: Any, arguments: Any, state: Any) -> Any:
    # This one makes a call of its own, which would otherwise escape the checks.
    if isinstance(function, type):
        raise UntrustedError(f"it calls {function.__name__} directly")
    rebuild = torch_private.safe_globals()["torch._tensor._rebuild_from_type_v2"]
    return rebuild(function, cls, arguments, state)


def _device_tensor_on_cpu(data: Any, dtype: torch.dtype, _device: Any, requires_grad: bool) -> Any:
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    return cast_tensor(tensor, dtype).requires_grad_(requires_grad)


def cast_tensor(tensor: Any, dtype: Any) -> torch.Tensor:
    """`tensor.to(dtype)`, for arguments that came out of a file."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(dtype, torch.dtype):
        raise MalformedError("a tensor has no data or no dtype")
    if tensor.dtype != dtype:
        _require_dense(tensor)
        if tensor.is_complex() and not dtype.is_complex:
            raise MalformedError("a real tensor has complex data")
    return tensor.to(dtype)


def _require_dense(tensor: torch.Tensor) -> None:
    if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise MalformedError("a tensor is larger than its data")


def _latin1_bytes(text: str, encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise UntrustedError(f"it names the codec {encoding!r}")
    return text.encode("latin1")
