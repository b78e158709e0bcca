"""Running a test's body in processes whose transformers trains on the CPU."""

import functools
import importlib
import inspect
import multiprocessing
import os

import pytest

from tests.support.workers import Workers

_LAUNCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def use_cpu(_):
    os.environ.update(USE_TORCH_XLA="0", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    multiprocessing.current_process()._config["daemon"] = False  # Or a loader has no workers.


@pytest.fixture(scope="session")
def cpu_ranks():
    pool = Workers(use_cpu)
    yield pool
    pool.close()


def run_on(pool, size, function, *args):
    """Each rank calls `function(training, *args)`, with the variables that torchrun would set."""
    return pool.run(size, as_launched, size, function, args, group="gloo" if size > 1 else None)


def as_launched(rank, size, function, args):
    for name, value in zip(_LAUNCH, (rank, rank, size, size), strict=True):
        os.environ.update({name: str(value)}) if size > 1 else os.environ.pop(name, None)
    return function(importlib.import_module("tests.hf.training"), *args)


def on_ranks(size):
    """The body's first parameter gets the module `training`, and the others are pytest's."""

    def decorate(body):
        @functools.wraps(body)
        def test(cpu_ranks, **given):
            run_on(cpu_ranks, size, _call_body, body.__module__, body.__name__, given)

        first, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="cpu_ranks"), *others])
        return test

    return decorate


def _call_body(training, module, name, given):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(training, **given)
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from failure
