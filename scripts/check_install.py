"""Check that a wheel and a git URL each install and run outside the checkout.

Run it with the Python of an environment that has torch and no torch_xla.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PROGRAM = """
import pathlib, torch, xla_dcp
package = pathlib.Path(xla_dcp.__file__).parent
assert package.parent == pathlib.Path.cwd() / "site" and (package / "py.typed").exists(), package
xla_dcp.save({"w": torch.arange(3)}, "checkpoint")
assert xla_dcp.load("checkpoint")["w"].tolist() == [0, 1, 2]
"""


def check(source, folder):
    folder.mkdir()
    report = subprocess.check_output([*PIP, "install", "--dry-run", "--report", "-", source])
    brought = {item["metadata"]["name"].replace("-", "_") for item in json.loads(report)["install"]}
    if brought & {"torch", "torch_xla"}:
        raise SystemExit(f"installing {source} would also install {sorted(brought)}")
    subprocess.run([*PIP, "install", "--no-deps", "--target", folder / "site", source], check=True)
    outside = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(folder / "site")}}
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, **outside)
    subprocess.run([folder / "site/bin/xla-dcp", "verify", "checkpoint"], check=True, **outside)
    print(f"{source} installs and runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT], check=True)
        check(str(next(scratch.glob("*.whl"))), scratch / "wheel")
        check(f"git+{ROOT.as_uri()}", scratch / "git")
