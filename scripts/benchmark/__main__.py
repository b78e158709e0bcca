"""Measure xla_dcp against its peers: `python3 -m scripts.benchmark`, on an idle Linux machine."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmark.report import TRAINER_CASES
from scripts.environments import ROOT, TORCH, prepare, variables

OURS, PEER = "xla_dcp", "peer"
ALLOCATORS = ("returning", "default malloc")
ENVIRONMENTS = {
    "on_xla": ("benchmark-xla", TORCH["xla"], ["transformers", "accelerate", "matplotlib"]),
    "on_dtensor": ("benchmark-plain", TORCH["plain"], ["torch-checkpointing"]),
    "on_jax": ("benchmark-jax", [], ["jax", "orbax-checkpoint"]),
}
ENVIRONMENTS |= dict.fromkeys(
    ("at_scale", "floor", "on_layout", "on_trainer"), ENVIRONMENTS["on_xla"]
)
ENVIRONMENTS["on_bucket"] = ENVIRONMENTS["on_tier"] = ENVIRONMENTS["on_dtensor"]


def suites(tmpfs, disk, endpoint):
    """For each suite, its turns: a function, a contender and the function's other arguments."""

    def local(workload):
        turns = [("on_xla.local", name, tmpfs, workload) for name in (OURS, "plug-ins", PEER)]
        return turns + [("on_jax.local", "Orbax", tmpfs, workload)] * (workload != "gpt2")

    ranks = (OURS, "stock DCP", "torch-checkpointing")
    return {
        "large": [*local("large"), ("floor.local", "bare loop", tmpfs)],
        "small": local("small"),
        "gpt2": local("gpt2"),
        "disk": [
            *(("on_xla.to_disk", name, disk) for name in (OURS, PEER, "plain write")),
            ("floor.to_disk", "bare loop", disk),
        ],
        "bucket": [
            *(("on_xla.bucket", name, endpoint) for name in (OURS, PEER)),
            ("on_jax.bucket", "Orbax", endpoint),
        ],
        "streams": [("on_bucket.full_streams", name) for name in (OURS, "bare client")],
        "requests": [("on_bucket.requests", OURS), ("at_scale.requests", OURS, tmpfs)],
        "read-once": [("on_bucket.read_once", OURS)],
        "tier": [
            *(
                ("on_tier.speed", name, tmpfs, n)
                for n in (2, 4)
                for name in ("tier", "bucket only")
            ),
            ("on_tier.memory", "tier", tmpfs),
        ],
        "pause": [("on_xla.pause", name, tmpfs) for name in (OURS, PEER)],
        "trainer": [
            ("on_trainer.pause", name, disk, case)
            for case in TRAINER_CASES
            for name in (OURS, "stock Trainer")
        ],
        "layout": [
            *((f"on_layout.{name}", OURS, tmpfs) for name in ("local", "shares", "many_keys")),
            ("on_layout.bucket", OURS),
        ],
        "idle": [("on_dtensor.idle_step", OURS, tmpfs)],
        "dtensor": [("on_dtensor.dtensor", name, tmpfs) for name in ranks],
        "replicas": [("on_dtensor.replicas", OURS, tmpfs), ("on_xla.digests", OURS)],
        "memory": [
            *(("on_xla.memory", name, tmpfs, 32, 20) for name in ALLOCATORS),
            *(("on_xla.memory", name, tmpfs, 320, 1) for name in ALLOCATORS),
            ("on_xla.prepare_gpt2", OURS, tmpfs),
            *(("on_xla.meta_restore", name, tmpfs) for name in ALLOCATORS),
        ],
        "columns": [("at_scale.columns", OURS, tmpfs)],
        "scale": [("at_scale.scale", OURS, tmpfs, hosts) for hosts in (16, 256, 2048)],
        "peer-scale": [("at_scale.scale", PEER, tmpfs, hosts) for hosts in (16, 256)],
    }


def python_for(module):
    name, torch, more = ENVIRONMENTS[module]
    return prepare(name, torch=torch, more=more)


def take_turn(function, arguments, scratch):
    result = Path(scratch) / "result.json"
    command = [python_for(function.split(".")[0]), "-m", "scripts.benchmark.contender"]
    command += [function, json.dumps(arguments), result]
    done = subprocess.run(command, cwd=ROOT, env=variables(), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{function}{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(result.read_text())


@contextmanager
def slow_bucket():
    command = [python_for("on_xla"), "-m", "tests.support.gcs_server"]
    command += ["--latency", "0.03", "--stream-bytes-per-second", "25e6"]
    with subprocess.Popen(command, cwd=ROOT, env=variables(), stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.kill()


def run_suite(name, rounds, options):
    samples = {}
    with (
        tempfile.TemporaryDirectory(dir=options.tmpfs) as fast,
        tempfile.TemporaryDirectory(dir=options.disk) as slow,
        slow_bucket() as endpoint,
    ):
        turns = suites(f"{fast}/c", f"{slow}/c", endpoint)[name]
        for number in range(rounds):
            print(f"{name}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
            for function, contender, *rest in turns:
                for case, figures in take_turn(function, [contender, *rest], fast).items():
                    samples.setdefault(f"{contender}: {case}", []).extend(figures)
            shutil.rmtree(f"{fast}/c", ignore_errors=True)
    return samples


def main():
    names = list(suites("", "", ""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tmpfs", default="/dev/shm")
    parser.add_argument("--disk", default=ROOT / ".venvs", help="a folder on the disk to measure")
    parser.add_argument("--results", type=Path, default=ROOT / ".venvs" / "benchmark.json")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"there is no suite {unknown.pop()!r}")
    os.makedirs(options.disk, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for name in (options.suites or names) if options.rounds else ():
        results |= run_suite(name, options.rounds, options)
        options.results.write_text(json.dumps(results, indent=1))
    report = [python_for("on_xla"), "-m", "scripts.benchmark.report", options.results]
    return subprocess.run([*report, *filter(None, [options.chart])], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
