"""The states that are measured, and the clock."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MIB = 1 << 20
REPEATS = {"large": 3, "small": 1, "gpt2": 1}


def gpt2_shapes():
    """GPT-2 small, 124M parameters, with its output layer tied to the embedding."""
    width = 768
    layer = {
        "ln_1": [(width,), (width,)],
        "attn.c_attn": [(width, 3 * width), (3 * width,)],
        "attn.c_proj": [(width, width), (width,)],
        "ln_2": [(width,), (width,)],
        "mlp.c_fc": [(width, 4 * width), (4 * width,)],
        "mlp.c_proj": [(4 * width, width), (width,)],
    }
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for number in range(12):
        for name, (weight, bias) in layer.items():
            shapes |= {f"h.{number}.{name}.weight": weight, f"h.{number}.{name}.bias": bias}
    return shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}


def shapes_of(workload):
    if workload == "gpt2":
        parts = ("model", "exp_avg", "exp_avg_sq")
        return {f"{part}.{key}": shape for part in parts for key, shape in gpt2_shapes().items()}
    count, shape = {"large": (48, (2048, 2048)), "small": (600, (256, 64))}[workload]
    return {f"t{number}": shape for number in range(count)}


def values(number, shape):
    """Incompressible, quick to make, and different for each tensor."""
    pattern = np.random.default_rng(number).standard_normal(100_003, np.float32)
    return np.resize(pattern, shape)


@contextmanager
def timed(results, name, keep=True):
    began = time.perf_counter()
    yield
    if keep:
        results.setdefault(name, []).append(time.perf_counter() - began)


def repeats(count=3):
    """False for a first run, which warms caches and is not counted."""
    return [False, *[True] * count]


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return str(folder)


def resident_bytes(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def peak_above(baseline):
    return (resident_bytes("VmHWM") - baseline) / MIB
