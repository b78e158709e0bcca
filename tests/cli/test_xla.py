"""Checkpoints from real XLA SPMD, used where torch_xla cannot be imported."""

import subprocess
import sys

import pytest

import xla_dcp
from tests.support import xla
from tests.support.servers import ROOT
from tests.support.tensors import noise

pytestmark = pytest.mark.xla
WITHOUT_XLA = """
import sys
sys.modules["torch_xla"] = None
from xla_dcp.cli import main
sys.exit(main())
"""


def _save_sharded(_, folder):
    data = noise((10, 7))
    for name, shape, spec in (("a", (4, 2), ("a", "b")), ("b", (8,), (None, "a"))):
        xla_dcp.save({"w": xla.shard(data, xla.mesh(shape), spec)}, folder / name)


def test_shardings_are_shown_and_make_no_difference(cli, workers, tmp_path):
    workers.run(1, _save_sharded, tmp_path, group=False)
    shardings = [cli("inspect", tmp_path / n, "--json").json["keys"][0]["sharding"] for n in "ab"]
    assert all(shardings) and shardings[0] != shardings[1]
    assert shardings[0] in cli("inspect", tmp_path / "a").out
    cli("diff", tmp_path / "a", tmp_path / "b", expect=0)


def _train_tiny_gpt2(_, folder):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from scripts.export_distilgpt2 import train

    torch.manual_seed(0)
    sizes = {"vocab_size": 51, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return train(GPT2LMHeadModel(config), folder, steps=2)[0]


def _compare(_, folder):
    from scripts.export_distilgpt2 import compare

    return compare(folder)


def test_a_model_trained_under_fsdp_v2_loads_with_from_pretrained(cli, workers, tmp_path):
    (losses,) = workers.run(1, _train_tiny_gpt2, tmp_path, group=False)
    assert losses[1] < losses[0]
    assert "_orig_module.transformer.h.0._orig_module" in cli("inspect", tmp_path / "saved").out
    flags = ["--to", "safetensors", "--key", "model", "--strip-prefix", "model"]
    command = [sys.executable, "-c", WITHOUT_XLA, "convert", tmp_path / "saved", tmp_path / "model"]
    subprocess.run([*command, *flags, "--max-shard-size", "8kB"], cwd=ROOT, check=True)
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    # The worker has imported transformers already, which takes seconds.
    (found,) = workers.run(1, _compare, tmp_path, group=False)
    assert list(found.values()) == [[], [], True, True, pytest.approx(0, abs=1e-5)]
