import importlib.util
import json
import os
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from tests.support import xla
from tests.support.servers import ROOT, free_port


def script(name, *arguments, **env):
    command = [sys.executable, ROOT / "scripts" / name, *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_a_short_soak(tmp_path):
    device = [] if importlib.util.find_spec("torch_xla") else ["--no-xla"]
    lines = script("soak.py", "--kills=8", "--hosts=2", f"--folder={tmp_path}", *device)
    figures = json.loads(lines[-1])
    assert figures["SIGKILL"] + figures["SIGTERM"] == 8
    counts = ("SIGKILL", "SIGTERM", "changes of host count", "restores checked bit for bit")
    assert all(figures[name] for name in counts)


@pytest.mark.xla
def test_the_pod_check_passes_on_a_bucket_and_cleans_up(gcs):
    arguments = [gcs.uri, "--megabytes=1", "--storage-options", json.dumps(gcs.options)]
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    lines = script("check_pod.py", *arguments, **rendezvous)
    assert lines[-1] == "All checks passed."
    assert sum(line.startswith("ok") for line in lines) == 8
    assert gcs.server.bytes_written and not gcs.server.objects


def check_a_restore_that_does_nothing(_, run):
    xla.start()
    check = runpy.run_path(str(ROOT / "scripts" / "check_pod.py"))["check"]
    with mock.patch("xla_dcp.tensors.xla_runtime.upload_shards"):
        check(str(run), 1)


@pytest.mark.xla
def test_the_pod_check_notices_wrong_values(workers, run):
    for outcome in workers.outcomes(2, check_a_restore_that_does_nothing, run):
        assert "FAILED: wrong values in ['layer0'" in str(outcome)
