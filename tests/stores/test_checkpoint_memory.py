"""`memory_limit` holds for the whole process, the storage client included."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT, gcs_in_another_process

MIB = 1 << 20
LIMIT = 48 * MIB
MEASURE = """
import json, re, sys
import torch, xla_dcp

uri, options, limit = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])

def status(field):
    with open("/proc/self/status") as file:
        return int(re.search(field + r":\\s*(\\d+)", file.read())[1]) * 1024

def growth(call, state):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Restarts the record of the peak.
    before = status("VmRSS")
    call(state, uri, storage_options=options, memory_limit=limit)
    return status("VmHWM") - before

for call in (xla_dcp.save, xla_dcp.restore):  # Imports and connections are not the state's cost.
    growth(call, {"w": torch.ones(10)})
state = {"w": torch.ones(4096, 8192), "strided": torch.ones(4096, 4096).t()}
print(json.dumps([growth(xla_dcp.save, state), growth(xla_dcp.restore, state)]))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
def test_saving_and_restoring_four_times_the_limit():
    # The latency fills the pipeline, as a real bucket would.
    with gcs_in_another_process("--latency", "0.03") as location:
        command = [sys.executable, "-c", MEASURE, location.uri, json.dumps(location.options)]
        done = subprocess.run([*command, str(LIMIT)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    saving, restoring = json.loads(done.stdout)
    assert max(saving, restoring) < LIMIT + 8 * MIB  # For thread stacks and the index.
