"""A small model with the awkward parts of real ones: ties, dropout, buffers and uneven shapes."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(22, 12)
        self.up = nn.Linear(12, 30)
        self.norm = nn.BatchNorm1d(30)
        self.drop = nn.Dropout(0.3)
        self.down = nn.Linear(30, 12)
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(12, 22, bias=False)
        if tied:
            self.tie()

    def tie(self):
        self.head.weight = self.embed.weight
        return self

    def forward(self, tokens):
        hidden = self.drop(self.norm(self.up(self.embed(tokens))).relu())
        return self.head(self.down(hidden))


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def batch(step):
    return torch.randint(22, (16,), generator=torch.Generator().manual_seed(step))


def train_step(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens), tokens.flip(0))
    loss.backward()
    optimizer.step()
    return loss.detach()


def by_rows_and_columns(_, shape):
    return {1: ("a",), 2: ("a", "b")}.get(len(shape))


def by_columns(_, shape):
    return (None, ("a", "b")) if len(shape) == 2 else None


def xla_net(mesh, spec_of=by_rows_and_columns, seed=0):
    from tests.support import xla

    # Moving to XLA unties weights.
    return xla.shard_module(net(seed).to("xla").tie(), mesh, spec_of)
