import math

import pytest
import torch
from safetensors.torch import save_file

import xla_dcp
from tests.cli.files import flip, stock_save
from tests.finetuning.support import Tuned
from tests.support.tensors import assert_same


def numbered(n):
    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(n))

    tied = random(5, 3)
    model = {
        "embed": tied,
        "head": tied,
        "large": random(1100, 700),
        "half": random(900, dtype=torch.bfloat16),
        "near the limit": torch.full((3,), 60000 + 32 * n, dtype=torch.float16),
        "complex": random(2, 2, dtype=torch.complex64),
        "odd": torch.tensor([-0.0, math.inf]),
        "scalar": random(),
        "empty": random(0, 2),
        "count": torch.tensor(n),
    }
    return {
        "model": model,
        "adam": {0: {"step": torch.tensor(float(n))}},
        "step": n,
        "rate": n / 10,
    }


def mean_of(states):
    def mean(tensors):
        if not (tensors[-1].is_floating_point() or tensors[-1].is_complex()):
            return tensors[-1]
        first, *rest = (t.to(torch.cdouble if t.is_complex() else torch.double) for t in tensors)
        return (sum(rest, first) / len(tensors)).to(tensors[-1].dtype)

    model = {key: mean([state["model"][key] for state in states]) for key in states[-1]["model"]}
    return {**states[-1], "model": model}


@pytest.mark.parametrize("output", ["mean", "mean.pt"])
def test_against_the_plain_mean(cli, tmp_path, output):
    states = [numbered(n) for n in (1, 2, 3, 4)]
    torch.save(states[0], tmp_path / "1.pt")
    with xla_dcp.CheckpointManager(tmp_path / "run", every=1, memory_limit="8MiB") as manager:
        for step in (2, 3, 4):
            manager.save(step, states[step - 1], metrics={"loss": 1})
    sources = [tmp_path / "1.pt", *(tmp_path / "run" / str(step) for step in (2, 3, 4))]
    cli(
        "average", *sources, "--output", tmp_path / "5" / output, "--memory-limit", "8MiB", expect=0
    )
    found = xla_dcp.load(tmp_path / "5" / output)
    assert_same(found, mean_of(states))
    assert found["model"]["head"].data_ptr() == found["model"]["embed"].data_ptr()
    cli("average", *sources, "--output", tmp_path / "run" / "5", "--key", "*.half", expect=0)
    assert xla_dcp.Run(tmp_path / "run").metrics(5) == {}


def test_a_tie_that_one_checkpoint_lacks_is_not_kept(cli, tmp_path):
    stock_save({"a": torch.ones(2), "b": torch.full((2,), 3.0)}, tmp_path / "apart")
    xla_dcp.save(dict.fromkeys("ab", torch.ones(2)), tmp_path / "tied")
    for output in ("mean", "mean.pt", "mean.safetensors"):
        cli(
            "average",
            tmp_path / "apart",
            tmp_path / "tied",
            "--output",
            tmp_path / output,
            expect=0,
        )
        assert {k: v.tolist() for k, v in xla_dcp.load(tmp_path / output).items()} == {
            "a": [1, 1],
            "b": [2, 2],
        }


def test_checkpoints_that_do_not_fit_or_are_damaged_leave_no_output(cli, tmp_path):
    last, output = tmp_path / "last", ["--output", tmp_path / "mean"]
    xla_dcp.save({"w": torch.ones(900)}, last)
    for tensors in ({"w": torch.ones(3)}, {"w": torch.ones(900).int()}, {"v": torch.ones(900)}):
        save_file(tensors, tmp_path / "other.safetensors")
        cli("average", tmp_path / "other.safetensors", last, *output).refused("under 'w'")
    xla_dcp.save({"w": torch.ones(900)}, tmp_path / "damaged")
    flip(next((tmp_path / "damaged").glob("*.distcp")), 2000)
    cli("average", tmp_path / "damaged", last, *output).refused("checksum", status=1)
    cli("average", last, last, "--output", last).refused("--overwrite")
    assert not (tmp_path / "mean").exists()


def test_adapters_of_different_bases_are_not_averaged(cli, tmp_path):
    for name, model in (("a", Tuned()), ("b", Tuned(adapter=1)), ("other", Tuned(base=1))):
        xla_dcp.save({"model": xla_dcp.Trainable(model)}, tmp_path / name)
    output = ["--output", tmp_path / "mean"]
    cli("average", tmp_path / "a", tmp_path / "b", *output, expect=0)
    xla_dcp.restore({"model": (model := Tuned())}, tmp_path / "mean")
    assert torch.equal(model.up.weight, (Tuned().up.weight + Tuned(adapter=1).up.weight) / 2)
    unlike = ["average", tmp_path / "other", tmp_path / "b", "--output", tmp_path / "unlike"]
    cli(*unlike).refused("saved on different bases")
    cli(*unlike, "--exclude", "model._xla_dcp_frozen", expect=0)
