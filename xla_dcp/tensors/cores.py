"""Keeping torch's own threads off the cores that the pipeline's workers are using."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def leaving_cores(workers: int) -> Iterator[None]:
    """Device transfers copy with OpenMP, whose threads spin while they wait for a core.

    On a host with few cores, that makes a restore several times slower.
    """
    before = spare = torch.get_num_threads()
    # The setting is partly global, so a background save must not touch it under the training.
    is_main = threading.current_thread() is threading.main_thread()
    if workers and is_main and sys.platform == "linux":
        spare = max(1, len(os.sched_getaffinity(0)) - workers)
    if spare >= before:
        yield
        return
    torch.set_num_threads(spare)
    try:
        yield
    finally:
        torch.set_num_threads(before)
