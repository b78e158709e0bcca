"""Real torchtitan on CPU ranks. The oracle is a run with its own checkpointer that never stopped.

Run these with `scripts/run_tests.py --env torchtitan`.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import xla_dcp
from tests.support.servers import free_port
from tests.support.workers import Died
from tests.test_docs import BLOCK, ROOT
from tests.torchtitan.jobs import ARGUMENTS, STEPS, Job, differing, new_workers, read_by_torch

HAS_TORCHTITAN = importlib.util.find_spec("torchtitan") is not None
pytestmark = pytest.mark.skipif(not HAS_TORCHTITAN, reason="it needs --env torchtitan")
WHOLE = {"interval": 2, "last_save_model_only": False}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken"))
    assert job.live(2, WHOLE, stock=True).steps == [1, 2, 3, 4, 5, 6]
    return job


def state_of(job, step):
    return read_by_torch(job.checkpoints / f"step-{step}")


def weights_in(state):
    others = ("optimizer.", "ema.", "lr_scheduler.", "train_state.", "dataloader.")
    return {key: value for key, value in state.items() if not key.startswith(others)}


def test_a_killed_run_ends_bit_identical_to_one_that_never_stopped(unbroken, tmp_path):
    job, options = Job(tmp_path), {"interval": 1, "keep_latest_k": 2, "export_dtype": "bfloat16"}
    # By the end of step 4 the save of step 2 is over, and that of step 3 has begun.
    assert isinstance(job.outcomes(2, options, signal=(4, signal.SIGKILL))[1], Died)
    done = xla_dcp.Run(job.run).latest()
    assert done in (2, 3)
    # With another seed, nothing that was left unrestored could pass.
    assert job.live(2, options, seed=2) == (list(range(done + 1, STEPS + 1)), [])
    expected = state_of(unbroken, STEPS)
    assert differing(read_by_torch(job.run / str(STEPS)), expected) == []
    assert differing(state_of(unbroken, 4), expected) != []
    assert xla_dcp.Run(job.run).steps() == [5, 6]
    exported = {key: value.bfloat16() for key, value in weights_in(expected).items()}
    assert differing(state_of(job, STEPS), exported) == []
    assert job.live(2, options) == ([], [])


def test_sigterm_under_torchrun_commits_the_step_and_ends_the_job(unbroken, tmp_path):
    job, options = Job(tmp_path), {"interval": 1000, "last_save_model_only": False}
    options["options"] = {"local": str(tmp_path / "local"), "local_every": 2}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launch += ["-m", "tests.torchtitan.on_cpu", *ARGUMENTS, "--output-dir", tmp_path]
    variables = os.environ | {"RECIPE": job.recipe(options), "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(launch, cwd=ROOT, env=variables, **pipes) as torchrun:
        assert any("Training starts at step 1" in line for line in torchrun.stdout)
        torchrun.terminate()
        rest = torchrun.stdout.read()
    assert "forcefully" not in rest and "Training completed" not in rest, rest
    (done,) = xla_dcp.Run(job.run).steps()
    assert any((tmp_path / "local").iterdir())
    assert job.live(2, options, seed=2).steps == list(range(done + 1, STEPS + 1))
    assert differing(read_by_torch(job.run / str(STEPS)), state_of(unbroken, STEPS)) == []


def copy_of_step(unbroken, job, step):
    shutil.copytree(unbroken.checkpoints / f"step-{step}", job.checkpoints / f"step-{step}")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("two"), steps=2)
    job.live(2, WHOLE | {"async_mode": "disabled", "enable_first_step_checkpoint": True})
    assert xla_dcp.Run(job.run).steps() == [1, 2]
    return job


def resaved(two_ranks, folder, ranks, checkpointer, **settings):
    """A job that resumes step 2, and saves it as step 3 with an optimizer that does not step."""
    job = Job(folder, steps=3, **settings)
    shutil.copytree(two_ranks.run / "2", job.run / "2")
    return job, job.outcomes(ranks, WHOLE | checkpointer, seed=2, frozen=True)


def trained_state(checkpoint):
    state = read_by_torch(checkpoint)
    return weights_in(state) | {
        key: state[key] for key in state if key.startswith("optimizer.state")
    }


@pytest.mark.parametrize("degree", ["tensor_parallel_degree", "pipeline_parallel_degree"])
def test_it_resumes_on_more_ranks_with_the_same_data_parallel_degree(two_ranks, tmp_path, degree):
    parallelism = {degree: 2, "num_pp_microbatches": 2 if degree.startswith("pipe") else 1}
    job, outcomes = resaved(two_ranks, tmp_path, 4, {}, parallelism=parallelism)
    assert outcomes == [([3], [])] * 4
    assert differing(trained_state(job.run / "3"), trained_state(two_ranks.run / "2")) == []


def test_another_data_parallel_degree_needs_the_loader_left_out(two_ranks, tmp_path):
    for error in resaved(two_ranks, tmp_path / "refused", 1, {})[1]:
        assert isinstance(error, xla_dcp.StateMismatchError)
        assert "exclude_from_loading=['dataloader']" in str(error)
    excluded = {"exclude_from_loading": ["dataloader", "ema", "random"]}
    job, outcomes = resaved(two_ranks, tmp_path, 3, excluded)
    assert outcomes == [([3], [])] * 3
    assert differing(trained_state(job.run / "3"), trained_state(two_ranks.run / "2")) == []
    state = read_by_torch(job.run / "3")
    (average,) = (key for key in state if key.startswith("ema.state.norm.weight."))
    torch.testing.assert_close(state[average], state["norm.weight"])


def test_it_takes_over_a_run_of_the_stock_checkpointer(unbroken, tmp_path):
    job = Job(tmp_path)
    copy_of_step(unbroken, job, 2)
    assert job.live(2, WHOLE, frozen=True, steps=3) == ([3], [])
    assert differing(weights_in(read_by_torch(job.run / "3")), weights_in(state_of(job, 2))) == []
    copy_of_step(unbroken, job, 4)
    steps, (warning,) = job.live(2, WHOLE | {"load_only": True}, steps=4)
    assert steps == [4] and "pass --resume-step 4" in warning
    assert job.live(2, WHOLE, steps=5, arguments=["--resume-step", "4"]).steps == [5]
    assert xla_dcp.Run(job.run).steps()[-1] == 5
    assert sorted(os.listdir(job.checkpoints)) == ["step-2", "step-4", "xla_dcp"]


def test_a_seed_and_an_initial_path_start_a_run(two_ranks, tmp_path):
    seeded, started = Job(tmp_path / "seeded", steps=1), Job(tmp_path / "started", steps=1)
    seeded.live(1, create_seed=True)
    assert seeded.live(1, WHOLE, seed=2, frozen=True).steps == [1]
    assert differing(weights_in(read_by_torch(seeded.run / "1")), state_of(seeded, 0)) == []
    started.live(1, {"initial_load_path": str(two_ranks.run / "2")}, frozen=True)
    assert differing(state_of(started, 1), weights_in(read_by_torch(two_ranks.run / "2"))) == []


@pytest.mark.parametrize(
    ("checkpointer", "arguments", "message"),
    [
        ({"options": {"every": 5}}, [], "in place of the option every, set interval"),
        ({"purge_exempt": {}}, [], "in place of purge_exempt"),
        ({"exclude_from_loading": ["loader"]}, [], "exclude_from_loading has ['loader']"),
        ({}, ["--resume-step", "9"], "no step 9"),
        ({}, ["--comm-backend", "fake"], "fake backend has no other ranks"),
    ],
)
def test_mistakes_are_named(tmp_path, checkpointer, arguments, message):
    (error,) = Job(tmp_path).outcomes(1, checkpointer, arguments=arguments)
    assert isinstance(error, xla_dcp.CheckpointError) and message in str(error), error


def _recipe_of_the_manual(_):
    ((_, code),) = BLOCK.findall((ROOT / "docs" / "torchtitan.md").read_text())
    exec(code, names := {})
    checkpointer = names["llama3"]().checkpointer
    return type(checkpointer).__module__, checkpointer.folder


def test_the_manuals_recipe_builds():
    with new_workers() as workers:
        found = workers.run(1, _recipe_of_the_manual, group=None)
    assert found == [("xla_dcp.integrations.torchtitan", "gs://my-bucket/run")]
