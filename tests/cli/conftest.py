import json
from collections import OrderedDict
from typing import NamedTuple

import pytest
import torch

import xla_dcp
from tests.support.tensors import noise
from xla_dcp.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refused(self, text, status=2):
        """The command ended with one sentence, which holds `text`."""
        assert (self.status, self.out) == (status, ""), self
        assert self.err.startswith("xla-dcp: error: ") and self.err.count("\n") == 1, self.err
        assert text in self.err and "traceback" not in self.err.lower(), self.err


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. With `expect`, it checks the exit status."""

    def run(*words, expect=None):
        capsys.readouterr()
        outcome = Outcome(main(list(map(str, words))), *capsys.readouterr())
        assert expect in (None, outcome.status), outcome
        return outcome

    return run


@pytest.fixture
def state():
    embedding = noise((50, 16), seed=1)
    model = OrderedDict(
        [
            ("embed.weight", embedding),
            ("up.weight", noise((700, 1024), seed=2)),
            ("up.bias", noise((7,), torch.bfloat16, seed=3)),
            ("norm.count", torch.tensor(9)),
            ("mask", noise((3, 3), torch.bool)),
            ("empty", torch.empty(0, 4)),
            ("head.weight", embedding),
        ]
    )
    optimizer = {
        "state": {0: {"step": torch.tensor(1001.0), "exp_avg": noise((5, 3), seed=4)}},
        "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99), "params": [0]}],
    }
    return {"model": model, "optimizer": optimizer, "step": 7, "unused": {}}


@pytest.fixture
def saved(state, tmp_path):
    xla_dcp.save(state, tmp_path / "saved")
    return tmp_path / "saved"
