"""Set up an environment and run the tests in it. Other arguments go to pytest."""

import argparse
import subprocess
import sys

from environments import ROOT, TORCH, add_jax, add_pod_plugin, best_environment, prepare, variables

_VERSIONS = "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"


def prepare_for_tests(name):
    if name == "torchtitan":
        return prepare(name, more=["hypothesis", "pytest", "pytest-timeout"])
    python = prepare(name, "test,lint" if name.startswith("xla") else "test,lint,test-torchao")
    if name.startswith("xla"):
        add_pod_plugin(python)
    return python


def run(name, arguments):
    python = prepare_for_tests(name)
    if name == "xla" and "--slow" in arguments:
        add_jax(python)
    # Where torch_xla is installed, a test that skips for lack of it is a failure.
    environment = variables(XLA_DCP_REQUIRE_XLA=str(int(name.startswith("xla"))))
    # Without cached bytecode, each of the tests' many processes would compile torch anew.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / ".venvs" / "bytecode"))
    subprocess.run([python, "-c", _VERSIONS], env=environment, check=True)
    if name == "torchtitan":
        arguments = ["--override-ini", "testpaths=tests/torchtitan", *arguments]
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--env",
        choices=[*TORCH, "matrix"],
        help="xla: torch 2.9 with torch_xla; plain: torch 2.13; matrix: xla-2.8 and newest; "
        "torchtitan: only its tests, on torch 2.15",
    )
    parser.add_argument("--prepare-only", action="store_true", help="print the Python and stop")
    options, arguments = parser.parse_known_args()
    names = (
        ["xla-2.8", "newest"] if options.env == "matrix" else [options.env or best_environment()]
    )
    if options.prepare_only:
        print(*map(prepare_for_tests, names), sep="\n")
        return 0
    return max([run(name, arguments) for name in names])


if __name__ == "__main__":
    sys.exit(main())
