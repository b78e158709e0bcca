"""Train distilgpt2 on one XLA mesh, and restore it on another and on the CPU.

Run it with the Python of .venvs/xla, which `python3 scripts/run_tests.py --prepare-only` makes.
"""

import os
import tempfile

from environments import variables

os.environ.update(variables())

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.distributed.spmd as xs
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import xla_dcp

NAME = "distilbert/distilgpt2"
TEXT = "A checkpoint is only as good as the restore that follows it, on whatever hardware is left."


def partition(_, shape):
    return ("x", "y")[: len(shape)]


def train():
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager").to("xla")
    model.tie_weights()  # Moving to XLA unties them.
    mesh = xs.Mesh(np.arange(8), (4, 2), ("x", "y"))
    for name, parameter in model.named_parameters():
        xs.mark_sharding(parameter, mesh, partition(name, parameter.shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids.to("xla")
    for step in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        print(f"step {step} on a 4x2 mesh: loss {loss.item():.3f}")
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    """Gathered by torch_xla itself, so the comparison does not rest on xla_dcp."""
    tensors = dict(state["model"].state_dict())
    for number, moments in state["optimizer"].state_dict()["state"].items():
        tensors |= {f"{number}.{key}": value for key, value in moments.items()}
    return {key: tensor.cpu() for key, tensor in tensors.items()}


def restore(uri, **where):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    print(xla_dcp.restore(state, uri, **where).stats)
    if model.lm_head.weight is not model.transformer.wte.weight:
        raise SystemExit("the tie was lost")
    return state


def main():
    torch_xla.runtime.use_spmd()
    state, mesh = train(), xs.Mesh(np.arange(8), (2, 4), ("x", "y"))
    with tempfile.TemporaryDirectory() as uri:
        dcp.save(state, storage_writer=xla_dcp.XLAWriter(uri))
        expected = tensors_of(state)
        for place, where in [
            ("a 2x4 mesh", {"mesh": mesh, "partition": partition}),
            ("the CPU", {}),
        ]:
            torch.testing.assert_close(tensors_of(restore(uri, **where)), expected, rtol=0, atol=0)
            print(f"on {place}: all {len(expected)} weights and moments are identical, and tied")


if __name__ == "__main__":
    main()
