"""Things made once in each process, since sockets, threads and locks do not survive a fork."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")

# A child keeps its parent's entries, unused: collecting them would close the parent's connections.
_made: dict[tuple[int, Hashable], Any] = {}
_locks: dict[tuple[int, Hashable], threading.Lock] = {}


def once(key: Hashable, make: Callable[[], T]) -> T:
    slot = (os.getpid(), key)
    if slot not in _made:
        with _locks.setdefault(slot, threading.Lock()):
            if slot not in _made:
                _made[slot] = make()
    return cast(T, _made[slot])
