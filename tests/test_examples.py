"""The scripts in examples/ run under torchrun, are stopped, and resume as if they never were."""

import re
import signal
import time
from contextlib import suppress

import psutil
import pytest
import torch

import xla_dcp
from tests.runs.launching import python
from tests.support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workers")]

STEPS, STOP_AFTER, PATIENCE = 80, 25, 120
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def train(script, run, ranks, stop=False):
    """The losses that the script printed, by step."""

    def losses():
        lines = re.findall(r"step (\d+): loss (\d+\.\d{6})", log.read_text())
        return {int(step): loss for step, loss in lines}

    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.002)

    (log := run.with_suffix(".log")).write_text("")
    command = [f"--nproc-per-node={ranks}", ROOT / "examples" / script, run, f"--steps={STEPS}"]
    job, family = python(log, *TORCHRUN, *command, OMP_NUM_THREADS="1"), []
    try:
        wait_until(lambda: (stop and STOP_AFTER in losses()) or not job.is_alive())
        if stop:
            assert job.is_alive(), log.read_text()
            family = psutil.Process(job.pid).children()
            stop_soon(job, family[0])
        job.join(PATIENCE)
        assert stop or job.exitcode == 0, log.read_text()
    finally:
        with suppress(psutil.Error):
            family = psutil.Process(job.pid).children(recursive=True)
        for process in (job, *family):
            with suppress(psutil.Error):
                process.kill()
        job.join()
    assert "CheckpointWarning" not in log.read_text()
    return losses()


def stop_soon(torchrun, rank):
    """Send SIGTERM, and slow a rank down, or it could finish before the ranks agree to stop."""
    torchrun.terminate()
    with suppress(psutil.NoSuchProcess):
        for _ in range(20):
            rank.send_signal(signal.SIGSTOP)
            time.sleep(0.1)
            rank.send_signal(signal.SIGCONT)
            time.sleep(0.003)


@pytest.mark.parametrize(
    ("script", "ranks_after"), [("fsdp2.py", 3), ("data_loader.py", 2), ("pipeline.py", 3)]
)
def test_an_example_is_stopped_and_resumes(tmp_path, script, ranks_after):
    if script == "pipeline.py" and torch.__version__.startswith("2.9."):
        pytest.skip("torch 2.9's pipelining aborts over gloo; run this with --env plain")
    straight = train(script, tmp_path / "straight", 2)
    before = train(script, tmp_path / "stopped", 2, stop=True)
    assert STOP_AFTER <= max(before) == xla_dcp.Run(tmp_path / "stopped").latest() < STEPS
    after = train(script, tmp_path / "stopped", ranks_after)
    assert [*before, *after] == list(straight) == list(range(1, STEPS + 1))

    expected, resumed = (
        xla_dcp.load(tmp_path / run / str(STEPS), keys="model") for run in ("straight", "stopped")
    )
    if script == "fsdp2.py":
        # Three ranks add up their gradients in another order than two.
        torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-5)
    else:
        assert before | after == straight
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
