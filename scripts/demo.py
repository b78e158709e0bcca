"""Train a small transformer, save it, resume it on another mesh, and open it in plain PyTorch."""

import argparse
import subprocess
import sys
import tempfile

from environments import ROOT, best_environment, prepare, variables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtensor", action="store_true", help="use DTensor, even where XLA runs")
    name = "plain" if parser.parse_args().dtensor else best_environment()
    python, route = prepare(name), "xla" if name == "xla" else "dtensor"
    with tempfile.TemporaryDirectory() as folder:
        for stage in ("train", "resume", "open"):
            command = [python, ROOT / "scripts" / "demo_stages.py", stage, route, folder]
            if subprocess.run(command, env=variables()).returncode:
                return 1
    print("All checks passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
