"""Resume in the middle of an epoch, with the same batches, augmentation and dropout masks.

pip install torchdata
torchrun --standalone --nproc-per-node=2 examples/data_loader.py my-run
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import xla_dcp

WIDTH, SAMPLES = 16, 184


class NoisySamples(torch.utils.data.Dataset):
    def __init__(self):
        self.samples = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(0))
        self.epoch = 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        # RandomState does not reach the workers, so the noise depends only on epoch and index.
        generator = torch.Generator().manual_seed(self.epoch * SAMPLES + index)
        clean = self.samples[index]
        return clean + 0.1 * torch.randn(WIDTH, generator=generator), clean


def batches(loader, state):
    """Epoch after epoch, from wherever the loader and `state["epoch"]` stand."""
    while True:
        loader.dataset.epoch = state["epoch"]
        loader.sampler.set_epoch(state["epoch"])
        yield from loader
        state["epoch"] += 1


def train(run, steps):
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(WIDTH, 64), nn.Dropout(0.1), nn.Linear(64, WIDTH))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    dataset = NoisySamples()
    loader = StatefulDataLoader(
        dataset,
        batch_size=4,
        sampler=StatefulDistributedSampler(dataset, seed=0),
        num_workers=1,
        # Without a generator of its own, the loader would draw from the one that dropout uses.
        generator=torch.Generator(),
    )
    state = {
        "model": model,
        "optimizer": optimizer,
        "loader": xla_dcp.PerRank(loader),
        "random": xla_dcp.RandomState(),
        "epoch": 0,
    }

    with xla_dcp.CheckpointManager(run, every=20) as manager:
        done = manager.restore(state) or 0
        numbers = range(done + 1, steps + 1)
        for step, (noisy, clean) in zip(numbers, batches(loader, state), strict=False):
            loss = nn.functional.mse_loss(model(noisy), clean)
            loss.backward()
            optimizer.step()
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
