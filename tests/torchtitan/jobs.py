"""Lives of a torchtitan job. Each rank is a new process, forked from one that has imported it."""

import json
import logging
import multiprocessing
import os
import re
import sys
import warnings
from contextlib import closing
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.servers import free_port
from tests.support.workers import Workers

ARGUMENTS = ["--module", "tests.torchtitan.recipes", "--config", "debugmodel"]
STEPS = 6


class Life(NamedTuple):
    steps: list[int]
    """Those that it trained."""
    warnings: list[str]


class Job:
    def __init__(self, folder, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.checkpoints = folder, folder / "checkpoint"
        self.run = self.checkpoints / "xla_dcp"
        lines = (json.dumps({"text": f"{n} squared is {n * n}. " * (1 + n % 3)}) for n in range(99))
        (text := folder / "text.jsonl").write_text("\n".join(lines))
        self._settings = {"text": str(text), "steps": STEPS, **settings}

    def recipe(self, checkpointer=None, **settings):
        return json.dumps(self._settings | settings | {"checkpointer": checkpointer or {}})

    def outcomes(self, ranks, checkpointer=None, *, signal=None, arguments=(), **settings):
        """`signal` is (step, number): the last rank gets it once that step has been computed."""
        variables = {"RECIPE": self.recipe(checkpointer, **settings), "WORLD_SIZE": str(ranks)}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        argv = ["train", *ARGUMENTS, "--output-dir", str(self.folder), *arguments]
        with new_workers() as workers:
            return workers.outcomes(ranks, _live, variables, argv, signal, group=None)

    def live(self, *arguments, **options):
        outcomes = self.outcomes(*arguments, **options)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes[0]


def new_workers():
    workers = Workers(prepare=int)
    preloaded = ["pytest", "tests.torchtitan.on_cpu", "tests.torchtitan.recipes"]
    multiprocessing.set_forkserver_preload(preloaded)
    return closing(workers)


def _live(rank, variables, argv, signal):
    from tests.torchtitan import on_cpu
    from xla_dcp import CheckpointWarning

    def watch(record):
        if found := re.search(r"step: +([0-9]+)", record.getMessage()):
            steps.append(int(found[1]))
            if signal and (steps[-1], rank + 1) == (signal[0], int(variables["WORLD_SIZE"])):
                os.kill(os.getpid(), signal[1])
        return True

    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), NGPU=variables["WORLD_SIZE"])
    sys.argv, steps = argv, []
    logging.getLogger("torchtitan.observability.metrics").addFilter(watch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        on_cpu.main()
    return Life(steps, [str(one.message) for one in caught if one.category is CheckpointWarning])


def read_by_torch(checkpoint):
    """Everything but the generators, which torchtitan's own checkpointer does not save."""
    dcp_to_torch_save(checkpoint, file := checkpoint.parent.parent / "whole.pt")
    state = dict(_flat(torch.load(file, weights_only=False), ""))
    file.unlink()
    return {key: value for key, value in state.items() if not key.startswith("random.")}


def _flat(state, prefix):
    for key, value in state.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differing(first, second):
    def is_same(a, b):
        return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b

    shared = first.keys() & second.keys()
    unequal = {key for key in shared if not is_same(first[key], second[key])}
    return sorted(first.keys() ^ second.keys() | unequal)
