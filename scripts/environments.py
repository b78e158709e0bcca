"""Virtual environments under .venvs/, made on first use. Needs only the standard library."""

import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = {
    "xla": ["torch==2.9.0", "torch_xla==2.9.0"],
    "plain": ["torch==2.13.0"],
    "xla-2.8": ["torch==2.8.0", "torch_xla==2.8.*"],
    "newest": ["torch"],
    # torchtitan does not name the torch that it needs.
    "torchtitan": ["torch==2.15.0", "torchtitan==0.4.0"],
}
# Without these, gcsfs, s3fs and torch_xla look for a cloud metadata server.
STAY_LOCAL = {
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TPU_SKIP_MDS_QUERY": "1",
}
_PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def best_environment():
    """The one with torch_xla where it has a wheel, and otherwise the one without."""
    if sys.version_info < (3, 10):  # noqa: UP036
        raise SystemExit("xla_dcp needs Python 3.10 or newer")
    if (sys.platform, platform.machine()) == ("linux", "x86_64") and sys.version_info < (3, 14):
        return "xla"
    print("torch_xla has no wheel for this platform and Python, so the DTensor route runs instead.")
    return "plain"


def prepare(name, extras="", torch=None, more=()):
    """The Python of the environment `name`, with this checkout installed in it."""
    folder, torch = ROOT / ".venvs" / name, TORCH[name] if torch is None else torch
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    wanted = [*torch, *more, *(["-e", f".[{extras}]" if extras else "."] if torch else [])]
    digest = hashlib.sha256(repr((torch, more)).encode() + (ROOT / "pyproject.toml").read_bytes())
    stamp = f"installed-{digest.hexdigest()[:12]}-{extras}"
    # An install with extras serves a caller that wants none.
    if not any(folder.glob(f"{stamp}*")):
        if not (folder / "pyvenv.cfg").exists():
            print(f"Setting up .venvs/{name}, which may download some gigabytes.", flush=True)
            venv.create(folder, with_pip=True)
        _install(python, wanted, torch)
        (folder / stamp).touch()
    return python


def add_pod_plugin(python):
    """XLA's CPU plug-in, on which tests/pod is built. pip refuses a wheel with another hash."""
    requirements = ROOT / "tests" / "pod" / "requirements.txt"
    digest = hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]
    if not (stamp := Path(python).parents[1] / f"pod-plugin-{digest}").exists():
        pinned = ["--no-deps", "--require-hashes", "--requirement", requirements]
        subprocess.run([python, *_PIP_INSTALL, *pinned], check=True)
        stamp.touch()


def add_jax(python):
    """For torch_xla's scan, in a folder that only its test puts on the path."""
    folder = Path(python).parents[1] / "scan"
    if sys.version_info >= (3, 11) and not (stamp := folder / "installed").exists():
        uv = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python]
        subprocess.run([*uv, "--target", folder, "jax==0.7.1", "jaxlib==0.7.1", "flax"], check=True)
        stamp.touch()


def _install(python, wanted, torch):
    pip = [python, *_PIP_INSTALL]
    # pip's own settings may point to a small CPU build of torch, which uv would not see.
    first = torch if torch == TORCH["plain"] else []
    subprocess.run([*pip, "uv", *first], check=True)
    uv = [python, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    if subprocess.run([*uv, *wanted], cwd=ROOT).returncode:
        subprocess.run([*pip, *wanted], cwd=ROOT, check=True)


def variables(**more):
    """The environment of a child that may run torch_xla on eight CPU devices."""
    result = {**os.environ, **STAY_LOCAL, "PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8", **more}
    result.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # torch_xla links against libpython, which is often not on the loader's path.
    folder = sysconfig.get_config_var("LIBDIR")
    if sys.platform == "linux" and folder and not folder.startswith("/usr/lib"):
        result["LD_LIBRARY_PATH"] = ":".join(filter(None, [result.get("LD_LIBRARY_PATH"), folder]))
    return result
