"""An unpickler that calls only what it is told to, and allocates in proportion to its input."""

from __future__ import annotations

import _compat_pickle
import io
import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from xla_dcp.errors import CheckpointError
from xla_dcp.format import limits
from xla_dcp.format.header import MalformedError

Name = tuple[str, str]
_MAX_HASHED_ITEMS = 1 << 24


class UntrustedError(CheckpointError):
    """Reading on would run code that the checkpoint names."""


class Policy:
    """What a pickle may name and do. This one allows only the names given to it."""

    def __init__(self, names: Mapping[Name, Any]) -> None:
        self.names = names

    def find(self, name: Name) -> Any:
        if name not in self.names:
            raise UntrustedError(f"it names {'.'.join(name)!r}, which is not on the allow-list")
        return self.names[name]

    def call(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        return function(*arguments)

    def create(self, cls: type[Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return cls.__new__(cls, *arguments, **keywords)

    def build(self, instance: Any, state: Any) -> bool:
        """Give `instance` its state and return True, or return False for pickle's usual way."""
        return False

    def persistent(self, identifier: Any) -> Any:
        raise MalformedError("it refers to data outside itself")


def unpickle(data: bytes | io.BytesIO, policy: Policy, *, trusted: bool = False) -> Any:
    """Load one pickle. With `trusted`, names that `policy` refuses are imported after all."""
    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        return _Unpickler(stream, policy, trusted).load()
    except (CheckpointError, MalformedError):
        raise
    except Exception as error:
        # A pickle is a program: a damaged one fails in any way that its steps can.
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        if trusted and isinstance(error, ImportError | AttributeError):
            raise CheckpointError(f"it needs code that is not installed ({reason})") from error
        raise MalformedError(f"its pickle cannot be loaded ({reason})") from None


# The C unpickler has no hooks on its opcodes, and sizes its memo by a number in the input.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: io.BytesIO, policy: Policy, trusted: bool) -> None:
        super().__init__(stream, encoding="utf-8")
        self._policy, self._trusted = policy, trusted
        self._named: dict[int, Any] = {}
        self._tuples: dict[int, tuple[int, int, object]] = {}

    def find_class(self, module: str, name: str) -> Any:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
        try:
            found = self._policy.find(_compat_pickle.NAME_MAPPING.get((module, name), renamed))
        except UntrustedError:
            if not self._trusted:
                raise
            found = super().find_class(module, name)
        self._named[id(found)] = found
        return found

    def persistent_load(self, pid: Any) -> Any:
        return self._policy.persistent(pid)

    def _require_named(self, function: Any) -> None:
        if id(function) not in self._named and not self._trusted:
            raise UntrustedError("it calls an object that is not on the allow-list")

    def _reduce(self) -> None:
        arguments, function = self.stack.pop(), self.stack[-1]
        self._require_named(function)
        self.stack[-1] = self._policy.call(function, _require_tuple(arguments))

    def _new_object(self, keywords: dict[str, Any] | None = None) -> None:
        arguments, cls = self.stack.pop(), self.stack[-1]
        self._require_named(cls)
        self.stack[-1] = self._policy.create(cls, _require_tuple(arguments), keywords or {})

    def _build(self) -> None:
        if id(self.stack[-2]) in self._named:
            raise UntrustedError("it tries to change a class or a function")
        if self._policy.build(self.stack[-2], self.stack[-1]):
            self.stack.pop()
        else:
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    def _push_tuple(self, items: list[Any]) -> None:
        # Hashing a tuple recurses in C with no limit, and visits a shared part once for each use.
        depth, weight = 1, len(items)
        for item in items:
            if type(item) is tuple:
                inner = self._tuples.get(id(item), (1, len(item), None))
                depth, weight = max(depth, inner[0] + 1), weight + inner[1]
        made = tuple(items)
        if depth > limits.MAX_NESTING or weight > len(items) + _MAX_HASHED_ITEMS:
            raise MalformedError("its tuples are nested past the limit")
        if depth > 1:
            self._tuples[id(made)] = (depth, weight, made)
        self.stack.append(made)

    def _short_tuple(self, length: int) -> None:
        self._push_tuple([self.stack.pop() for _ in range(length)][::-1])

    def _bytearray(self) -> None:
        (length,) = struct.unpack("<Q", self.read(8))
        self.stack.append(bytearray(self.read(length)))

    def _refuse_opcode(self) -> None:
        raise MalformedError("its pickle has an opcode that torch.save never writes")

    dispatch.update(
        {
            pickle.REDUCE[0]: _reduce,
            pickle.NEWOBJ[0]: _new_object,
            pickle.NEWOBJ_EX[0]: lambda self: self._new_object(self.stack.pop()),
            pickle.BUILD[0]: _build,
            pickle.TUPLE[0]: lambda self: self._push_tuple(self.pop_mark()),
            pickle.TUPLE1[0]: lambda self: self._short_tuple(1),
            pickle.TUPLE2[0]: lambda self: self._short_tuple(2),
            pickle.TUPLE3[0]: lambda self: self._short_tuple(3),
            pickle.BYTEARRAY8[0]: _bytearray,
        }
    )
    dispatch.update(
        dict.fromkeys(
            pickle.INST + pickle.OBJ + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_opcode
        )
    )


def _require_tuple(arguments: Any) -> tuple[Any, ...]:
    if not isinstance(arguments, tuple):
        raise MalformedError("its pickle makes a call without a tuple of arguments")
    return arguments
