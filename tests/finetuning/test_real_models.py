"""With real peft, torchao and torch_xla's wrappers."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xla_dcp
from tests.finetuning.support import assert_equal, fingerprints, fingerprints_of, values
from tests.support import xla
from tests.support.servers import ROOT
from xla_dcp import StateMismatchError, Trainable


def lora(base=0, adapter=0, place=lambda model: model):
    import peft
    import transformers

    torch.manual_seed(base)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=4000, num_attention_heads=4, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config)
    torch.manual_seed(adapter)
    config = peft.LoraConfig(
        r=32, lora_dropout=0.1, target_modules="all-linear", modules_to_save=["model.norm"]
    )
    model = place(peft.get_peft_model(model, config))
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": Trainable(model), "optimizer": optimizer, "random": xla_dcp.RandomState()}


def train(state):
    model, tokens = state["model"].module, torch.arange(64).reshape(8, 8)
    tokens = tokens.to(next(model.parameters()).device)
    state["optimizer"].zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    state["optimizer"].step()
    return state


@pytest.mark.slow
def test_a_lora_checkpoint_is_its_adapter_and_moments_and_resumes_exactly(tmp_path):
    xla_dcp.save(first := train(lora()), tmp_path)
    model = first["model"].module
    trained = {name for name, x in model.named_parameters() if x.requires_grad}
    beside = {"_xla_dcp_frozen", "base_model.model.model.norm.original_module.weight"}
    assert xla_dcp.load(tmp_path)["model"].keys() == trained | beside
    assert "base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight" in trained
    least = 3 * 4 * model.get_nb_trainable_parameters()[0]
    assert least < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * least
    train(first)
    xla_dcp.restore(second := lora(adapter=1), tmp_path)
    assert_equal(values(train(second)["model"].module), values(model))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore(lora(base=1), tmp_path)


def _under_fsdpv2(rank, uri):
    from torch_xla.distributed.spmd import Mesh
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel,
    )

    def place(model):
        mesh = Mesh(list(range(xla.DEVICES)), (xla.DEVICES,), ("fsdp",))
        return SpmdFullyShardedDataParallel(model, mesh=mesh, shard_output=lambda *_: None)

    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore(lora(base=1, place=place), uri / "cpu")
    xla_dcp.restore(state := lora(adapter=1, place=place), uri / "cpu")
    with xla_dcp.CheckpointManager(uri / "run", every=1) as manager:
        for step in (1, 2):
            train(state)
            xla.sync()
            with xla.nothing_compiled():
                manager.save(step, state)


@pytest.mark.slow
@pytest.mark.xla
def test_lora_moves_between_a_cpu_and_fsdpv2_on_a_pod(pod, tmp_path):
    xla_dcp.save(first := train(lora()), tmp_path / "cpu")
    pod.run(2, _under_fsdpv2, tmp_path, patience=200)
    xla_dcp.restore(back := lora(adapter=2), tmp_path / "run" / "2")
    assert {float(one["step"]) for one in back["optimizer"].state.values()} == {3}
    before, after = values(first["model"].module), values(back["model"].module)
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved == {n for n, x in back["model"].module.named_parameters() if x.requires_grad}


def _under_older_fsdp(rank, uri):
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    def build(base):
        torch.manual_seed(base)
        model = nn.Sequential(nn.Linear(512, 64).requires_grad_(False), nn.Linear(64, 64))
        wrapped = XlaFullyShardedDataParallel(model.to("xla"), pin_layout_in_collective_ops=False)
        return {"model": Trainable(wrapped)}

    xla_dcp.save(build(0), uri)
    xla_dcp.restore(build(0), uri)
    with pytest.raises(StateMismatchError, match="2 of 2 frozen weights"):
        xla_dcp.restore(build(1), uri)


@pytest.mark.slow
@pytest.mark.xla
def test_each_ranks_own_shards_under_torch_xlas_older_fsdp(pod, tmp_path):
    pod.run(2, _under_older_fsdp, tmp_path, spmd=False, group="xla")
    assert len(fingerprints(tmp_path)) == 2


def _quantised(seed):
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 12, bias=False), nn.Linear(12, 4, bias=False))
    weight = Int8QuantizedTrainingLinearWeight.from_float(model[0].weight)
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    return model


def _quantised_shards(rank, uri):
    model = fully_shard(_quantised(0), mesh=init_device_mesh("cpu", (2,)))
    xla_dcp.restore({"model": model}, uri / "whole")
    return fingerprints_of(model, uri / "sharded")


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_a_quantised_base(workers, tmp_path):
    pytest.importorskip("torchao.quantization")
    whole = fingerprints_of(_quantised(0), tmp_path / "whole")
    assert list(whole) == ["0.weight"]
    assert workers.run(2, _quantised_shards, tmp_path) == [whole] * 2
    (model := _quantised(0))[0].weight.scale[3] *= 2
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore({"model": model}, tmp_path / "sharded")


MEASURE = """
import re, sys, torch, xla_dcp

def status(field):
    with open("/proc/self/status") as file:
        return int(re.search(field + r":\\s*(\\d+)", file.read())[1])

def growth(*weights):
    state = {"model": xla_dcp.Trainable(torch.nn.ParameterList(weights).requires_grad_(False))}
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Restarts the record of the peak.
    before = status("VmRSS")
    xla_dcp.save(state, sys.argv[1])
    xla_dcp.restore(state, sys.argv[1])
    return status("VmHWM") - before

growth(torch.ones(9), torch.ones(9).half())  # Imports are not the state's cost.
strided, long_rows = torch.ones(4096, 8192).t(), torch.ones(2, 1 << 23).double()
print(growth(strided, long_rows, torch.ones(1 << 25).half()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
def test_fingerprints_of_320_mib_take_little_memory(tmp_path):
    kibibytes = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path], cwd=ROOT)
    assert int(kibibytes) < 16 << 10
