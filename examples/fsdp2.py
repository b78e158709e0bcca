"""Train with FSDP2, and resume on any number of ranks.

torchrun --standalone --nproc-per-node=2 examples/fsdp2.py my-run
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xla_dcp

WIDTH, BATCH = 32, 24


def build(mesh):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def batch_of(step):
    """This rank's part of a batch that is the same on any number of ranks."""
    whole = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    return whole.tensor_split(dist.get_world_size())[dist.get_rank()]


def train(run, steps):
    model = build(init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps)
    # The objects themselves go in the state. Each rank saves and restores only its shards.
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with xla_dcp.CheckpointManager(run, every=20) as manager:
        done = manager.restore(state) or 0
        for step in range(done + 1, steps + 1):
            inputs = batch_of(step)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin())
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.6f}", flush=True)

            manager.save(step, state, force=step == steps)
            if manager.preempted:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a folder or a URI for the checkpoints")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.run, arguments.steps)
    dist.destroy_process_group()
