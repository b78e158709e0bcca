"""Imports point down only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import xla_dcp

PACKAGE = Path(xla_dcp.__file__).parent
LAYERS = [
    {"errors", "geometry", "limits", "parallel"},
    {"options", "per_rank", "stats", "torch_private"},
    {"stores", "pickles"},
    {"format"},
    {"transfer", "foreign"},
    {"tensors"},
    {"state", "ranks"},
    {"layout"},
    {"saving", "restoring"},
    {"tier"},
    {"manager"},
    {"tools", "integrations"},
    {"cli", "hf", "lightning", "torchtitan"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_module_imports_from_its_own_layer_or_above():
    upward = [
        (str(module), ".".join(name))
        for module in MODULES
        for own in [module.parts[0].removesuffix(".py")]
        for name in imports(module)
        if name[0] == "xla_dcp" and name[1] != own and LEVEL[name[1]] >= LEVEL[own]
    ]
    assert upward == []


def test_torch_xla_and_private_torch_modules_are_each_imported_in_one_place():
    def importers(wanted):
        return {module.as_posix() for module in MODULES if any(map(wanted, imports(module)))}

    assert importers(lambda name: name[0] == "torch_xla") == {"tensors/xla_runtime.py"}
    private = importers(lambda name: name[0] == "torch" and any(p.startswith("_") for p in name))
    assert private == {"torch_private.py"}


def test_the_lowest_layers_do_not_know_torch():
    for module in MODULES:
        if module.parts[0] in ("geometry", "stores", "transfer"):
            assert "torch" not in {name[0] for name in imports(module)}, module


def test_a_state_without_xla_tensors_never_imports_torch_xla(tmp_path):
    program = (
        "import sys, xla_dcp; assert 'torch' not in sys.modules; import torch\n"
        "state = {'w': torch.ones(2), 'random': xla_dcp.RandomState()}\n"
        "xla_dcp.save(state, sys.argv[1]); xla_dcp.restore(state, sys.argv[1])\n"
        "print(xla_dcp.load(sys.argv[1])['w'].tolist(), 'torch_xla' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=PACKAGE.parent)
    assert output.split() == [b"[1.0,", b"1.0]", b"False"]


@pytest.mark.parametrize("name", xla_dcp.__all__)
def test_every_public_name_exists_and_is_in_the_manual(name):
    assert getattr(xla_dcp, name).__name__ == name
    assert name in (PACKAGE.parent / "docs" / "api.md").read_text()
