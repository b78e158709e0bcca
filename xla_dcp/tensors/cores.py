"""Keeping torch's own threads off the cores that the pipeline's workers are using."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def leaving_cores(workers: int) -> Iterator[None]:
    """An upload copies with OpenMP, whose threads spin while they wait for a core.

    On a host with few cores, that makes a restore several times slower.
    """
    before = torch.get_num_threads()
    has_openmp = hasattr(os, "sched_getaffinity") and torch.backends.openmp.is_available()
    spare = max(1, len(os.sched_getaffinity(0)) - workers) if workers and has_openmp else before
    if spare >= before:
        yield
        return
    torch.set_num_threads(spare)
    try:
        yield
    finally:
        torch.set_num_threads(before)
