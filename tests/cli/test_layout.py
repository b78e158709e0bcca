"""`convert --layout`."""

import json

import pytest
import safetensors.torch
import torch

import xla_dcp
from tests.layout.test_optimizers import APART, FUSED, assert_follows, build
from tests.support.tensors import assert_same, noise
from xla_dcp.layout import Rename, Transpose

RULES = [
    {"rule": "Concat", "sources": ["q.weight", "k.weight"], "target": "qk.weight", "sizes": [4, 2]},
    {"rule": "Transpose", "name": "out.weight"},
]


@pytest.fixture
def rules(tmp_path):
    def write(rules, encoding="utf-8"):
        text = rules if isinstance(rules, str) else json.dumps(rules, indent=1)
        (path := tmp_path / "rules.json").write_text(text, encoding, newline="\r\n")
        return path

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_there_and_back_with_the_optimizer(cli, rules, tmp_path, encoding):
    old, path = build(APART, steps=2), rules(RULES, encoding)
    xla_dcp.save(old, tmp_path / "apart")
    cli("convert", tmp_path / "apart", tmp_path / "fused", "--layout", path, expect=0)
    cli("convert", tmp_path / "fused", tmp_path / "back", "--layout", path, "--reverse", expect=0)
    for name, shapes in {"fused": FUSED, "back": APART}.items():
        xla_dcp.restore(state := build(shapes), tmp_path / name)
        if name == "fused":
            fused = state
    assert_same(state["optimizer"].state_dict(), old["optimizer"].state_dict())
    assert_follows(fused, state)


@pytest.mark.parametrize("name", ["out", "out.pt", "out.safetensors"])
def test_a_tensor_larger_than_the_memory_limit_streams(cli, rules, tmp_path, name):
    parts = [noise((700, 1500), seed=n) for n in range(3)]
    xla_dcp.save({"model": {f"e.{n}.w": x for n, x in enumerate(parts)}, "n": 1}, tmp_path / "in")
    path = rules(
        [
            {"rule": "stack", "source": "e.{i}.w", "target": "e.w"},
            {"rule": "Transpose", "name": "e.w", "dim0": 1, "dim1": 2},
            {"rule": "Resize", "name": "e.w", "size": 4},
        ]
    )
    flags = "--key", "model.e.w", "--strip-prefix", "model", "--memory-limit", "8MiB"
    cli("convert", tmp_path / "in", tmp_path / name, "--layout", path, *flags, expect=0)
    read = {"out": xla_dcp.load, "out.pt": torch.load}.get(name, safetensors.torch.load_file)
    expected = torch.stack([*parts, torch.zeros(700, 1500)]).mT
    assert_same(dict(read(tmp_path / name)), {"e.w": expected})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "JSON is malformed"),
        ('[{"rule": "Transpose", "name": "w"},]', "at line 1"),
        ('{"rule": "Transpose", "name": "w"}', "must hold a list of rules"),
        ('[{"name": "w"}]', '"rule" must be one of Concat, Split'),
        ('[{"rule": "Transpose"}]', "Transpose needs 'name'"),
        ('[{"rule": "Transpose", "name": "w", "dims": [0, 1]}]', "not 'dims'"),
        ('[{"rule": "Transpose", "name": "w", "dim0": 0.5}]', "rule 1 of"),
        ('[{"rule": "Split", "source": "up.weight", "targets": ["a", "b"]}]', "give sizes="),
        ('[{"rule": "Transpose", "name": "\\u001b[2J"}]', "matches the end of no tensor's key"),
    ],
)
def test_bad_rules_are_named_and_nothing_is_written(cli, rules, saved, tmp_path, text, message):
    outcome = cli("convert", saved, tmp_path / "out", "--layout", rules(text))
    outcome.refused(message)
    assert "\x1b" not in outcome.err and not (tmp_path / "out").exists()


def test_factored_moments_must_be_excluded(cli, rules, tmp_path):
    xla_dcp.save(build(APART, torch.optim.Adafactor, 1), tmp_path / "in")
    words = "convert", tmp_path / "in", tmp_path / "out", "--layout", rules(RULES)
    cli(*words).refused("use --exclude to leave out 'optimizer.state.")
    cli(*words, "--exclude", "optimizer", expect=0)
    assert list(xla_dcp.load(tmp_path / "out")["model"]) == [f"{x}.weight" for x in FUSED]


def test_a_converted_or_averaged_step_keeps_track_of_its_rules(cli, rules, tmp_path):
    square, turn = noise((3, 3), torch.int32), {"rule": "Transpose", "name": "w"}
    xla_dcp.save({"v": square}, tmp_path / "old")
    (tmp_path / "first.json").write_text('[{"rule": "Rename", "source": "v", "target": "w"}]')
    layout, run = ["--layout", rules([turn])], tmp_path / "run"
    for words in [
        ["convert", tmp_path / "old", run / "1", "--layout", tmp_path / "first.json", *layout],
        ["average", run / "1", run / "1", "--output", run / "2"],
        ["convert", run / "2", run / "3", *layout, "--reverse"],
    ]:
        cli(*words, expect=0)
        with xla_dcp.CheckpointManager(run) as manager:
            both = [Rename("v", "w"), Transpose("w")]
            manager.restore(state := {"w": torch.zeros_like(square)}, layout=both)
        assert_same(state, {"w": square.T})
