"""The stages of demo.py, each of which runs in a new process."""

import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

VOCABULARY, WIDTH, STEPS = 97, 64, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.feed = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attend(self.norm(x)).chunk(3, dim=-1)
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.feed(x)


def transformer():
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
    )


class OnXla:
    device, rank = "xla", 0

    def __init__(self, first):
        import numpy as np
        import torch_xla
        import torch_xla.distributed.spmd as xs

        torch_xla.runtime.use_spmd()
        shape = (4, 2) if first else (2, 4)
        self.name, self.finish_step = f"a {shape[0]}x{shape[1]} XLA mesh", torch_xla.sync
        self.model, mesh = transformer().to("xla"), xs.Mesh(np.arange(8), shape, ("x", "y"))
        for parameter in self.model.parameters():
            xs.mark_sharding(parameter, mesh, ("x", "y")[: parameter.ndim])

    def whole(self, tensor):
        return tensor.detach().cpu().clone()


class OnRanks:
    device = "cpu"

    def __init__(self, _):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        self.rank, size = dist.get_rank(), dist.get_world_size()
        self.name, self.finish_step = f"{size} FSDP2 ranks", lambda: None
        self.model = fully_shard(transformer(), mesh=init_device_mesh("cpu", (size,)))

    def whole(self, tensor):
        return getattr(tensor, "full_tensor", tensor.detach)().detach().clone()


def train_step(job, optimizer, step):
    tokens = (torch.arange(8 * 17).view(8, 17) + step).remainder(VOCABULARY).to(job.device)
    logits = job.model(tokens[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    job.finish_step()
    return loss.item()


def gathered(job, optimizer):
    """Every tensor of the training state, read by a way that does not involve xla_dcp."""
    tensors = {f"model.{key}": value for key, value in job.model.state_dict().items()}
    for number, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.state.{number}.{key}": value for key, value in moments.items()}
    return {key: job.whole(tensor) for key, tensor in tensors.items()}


def train(job, folder):
    from xla_dcp import XLAWriter

    optimizer = torch.optim.AdamW(job.model.parameters(), lr=3e-3)
    losses = [train_step(job, optimizer, step) for step in range(STEPS)]
    state = {"model": job.model, "optimizer": optimizer, "step": STEPS}
    dcp.save(state, storage_writer=XLAWriter(f"{folder}/checkpoint"))
    expected = {"tensors": gathered(job, optimizer), "loss": train_step(job, optimizer, STEPS)}
    if job.rank == 0:
        torch.save(expected, f"{folder}/expected.pt")
        print(
            f"1. Trained on {job.name}, from loss {losses[0]:.3f} to {losses[-1]:.3f}, and saved."
        )


def resume(job, folder):
    import xla_dcp

    optimizer = torch.optim.AdamW(job.model.parameters())
    state = {"model": job.model, "optimizer": optimizer, "step": 0}
    xla_dcp.restore(state, f"{folder}/checkpoint")
    expected = torch.load(f"{folder}/expected.pt")
    torch.testing.assert_close(gathered(job, optimizer), expected["tensors"], rtol=0, atol=0)
    loss = train_step(job, optimizer, state["step"])
    torch.testing.assert_close(loss, expected["loss"], rtol=1e-4, atol=0)
    if job.rank == 0:
        print(
            f"2. Resumed on {job.name}: {len(expected['tensors'])} weights and moments identical."
        )
        print(f"   The next loss is {loss:.6f}; without the restart it was {expected['loss']:.6f}.")


def open_plainly(folder):
    sys.modules.update(xla_dcp=None, torch_xla=None)
    expected = torch.load(f"{folder}/expected.pt")["tensors"]
    state = {key: torch.zeros_like(tensor) for key, tensor in expected.items()}
    dcp.load(state, checkpoint_id=f"{folder}/checkpoint")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    print(
        f"3. Opened with torch {torch.__version__} alone: all {len(state)} tensors are identical."
    )


def as_rank(rank, size, stage, folder):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/{size}", rank=rank, world_size=size
    )
    torch.manual_seed(size)
    stage(OnRanks(stage is train), folder)
    dist.destroy_process_group()


def main(name, route, folder):
    warnings.filterwarnings("ignore", "torch.distributed is")
    if name == "open":
        return open_plainly(folder)
    stage, size = (train, 2) if name == "train" else (resume, 3)
    if route == "dtensor":
        return torch.multiprocessing.spawn(as_rank, (size, stage, folder), size)
    torch.manual_seed(size)
    return stage(OnXla(stage is train), folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
