"""Train with a pipeline stage on each rank, and resume with another number of stages, up to 6.

torchrun --standalone --nproc-per-node=2 examples/pipeline.py my-run
"""

import argparse
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import xla_dcp

WIDTH, LAYERS, BATCH, MICROBATCHES = 32, 6, 12, 2


def build(rank, stages):
    """This rank's layers. Each keeps its number in the whole model, so its keys fit any split."""
    layers = OrderedDict()
    for number in range(rank * LAYERS // stages, (rank + 1) * LAYERS // stages):
        torch.manual_seed(number)
        layers[f"layer{number}"] = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(layers)


def train(run, steps):
    rank, stages = dist.get_rank(), dist.get_world_size()
    model = build(rank, stages)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    stage = PipelineStage(model, rank, stages, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    # All stages use the same two keys, and the checkpoint holds one model and one optimizer.
    state = {"model": model, "optimizer": optimizer}

    with xla_dcp.CheckpointManager(run, every=20) as manager:
        done = manager.restore(state) or 0
        for step in range(done + 1, steps + 1):
            batch = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
            inputs, losses = [batch] if stage.is_first else [], []
            schedule.step(*inputs, target=batch.sin() if stage.is_last else None, losses=losses)
            optimizer.step()
            optimizer.zero_grad()
            if stage.is_last:
                print(f"step {step}: loss {torch.stack(losses).mean().item():.6f}", flush=True)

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
