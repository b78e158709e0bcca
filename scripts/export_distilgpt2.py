"""Train distilgpt2 under XLA FSDPv2, and load it with `from_pretrained` where torch_xla is absent.

    PJRT_DEVICE=CPU CPU_NUM_DEVICES=8 python scripts/export_distilgpt2.py train FOLDER
    other/bin/python scripts/export_distilgpt2.py export FOLDER

`train` needs torch_xla and transformers, and downloads the model. `export` needs transformers.
"""

import argparse
import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import xla_dcp

MODEL = "distilbert/distilgpt2"
CONVERT = ["--to", "safetensors", "--key", "model", "--strip-prefix", "model"]


def shard(model):
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
    from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
        SpmdFullyShardedDataParallel,
    )

    def shard_output(output, mesh):
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        xs.mark_sharding(hidden, mesh, ("fsdp", None, None))

    xr.use_spmd()
    devices = xr.global_runtime_device_count()
    mesh = xs.Mesh(np.arange(devices), (devices,), ("fsdp",))
    model.to("xla").tie_weights()  # Moving to XLA unties them.
    blocks = {type(model.transformer.h[0])}
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls=blocks)
    options = {"mesh": mesh, "shard_output": shard_output, "auto_wrap_policy": policy}
    return SpmdFullyShardedDataParallel(model, **options), mesh


def train(model, folder, steps):
    """Save a checkpoint, the config, and for reference the weights as XLA itself gathers them."""
    import torch_xla
    import torch_xla.distributed.spmd as xs

    model.config.use_cache = False
    model.config.save_pretrained(folder / "model")
    tokens = torch.randint(model.config.vocab_size, (8, 16), generator=torch.manual_seed(0))
    model, mesh = shard(model.eval())  # With no dropout, each step is the same program.
    batch = tokens.to("xla")
    xs.mark_sharding(batch, mesh, ("fsdp", None))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(batch).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch[:, 1:])
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(round(loss.item(), 4))
    stats = xla_dcp.save({"model": model, "optimizer": optimizer, "step": steps}, folder / "saved")
    with torch.no_grad():
        weights = {k.replace("_orig_module.", ""): t.cpu() for k, t in model.state_dict().items()}
        reference = {"tokens": tokens, "weights": weights, "logits": model(batch).logits.cpu()}
    torch.save(reference, folder / "reference.pt")
    return losses, stats


def compare(folder):
    """What `from_pretrained` makes of the export, against the reference."""
    model, info = AutoModelForCausalLM.from_pretrained(folder / "model", output_loading_info=True)
    reference = torch.load(folder / "reference.pt", weights_only=True)
    expected = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "model"))
    expected.load_state_dict(reference["weights"])
    with torch.no_grad():
        logits, wanted = (one.eval()(reference["tokens"]).logits for one in (model, expected))
    return {
        "missing keys": sorted(info["missing_keys"]),
        "unexpected keys": sorted(info["unexpected_keys"]),
        "head tied to embedding": model.lm_head.weight is model.transformer.wte.weight,
        "logits equal those of the saved weights": torch.equal(logits, wanted),
        "largest distance from XLA's logits": (logits - reference["logits"]).abs().max().item(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stage", choices=["train", "export"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.stage == "train":
        model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
        losses, stats = train(model, folder, steps=3)
        print(f"losses: {losses}\n{stats}")
        return 0
    print(f"torch {torch.__version__}, torch_xla: {importlib.util.find_spec('torch_xla')}")
    command = [sys.executable, "-m", "xla_dcp", "convert", folder / "saved", folder / "model"]
    subprocess.run([*command, *CONVERT, "--max-shard-size", "200MB", "--overwrite"], check=True)
    found = compare(folder)
    for name, value in found.items():
        print(f"{name}: {value}")
    missing, unexpected, is_tied, is_equal, _ = found.values()
    return int(bool(missing or unexpected) or not (is_tied and is_equal))


if __name__ == "__main__":
    sys.exit(main())
