import json

import torch
from torch import nn

import xla_dcp

RECORD = "_xla_dcp_frozen"
FROZEN = {"embed.weight", "body.weight", "body.bias", "norm.weight", "norm.bias"}


class Tuned(nn.Module):
    def __init__(self, base=0, adapter=0):
        super().__init__()
        torch.manual_seed(base)
        self.embed, self.body = nn.Embedding(11, 10), nn.Linear(10, 7)
        self.norm = nn.BatchNorm1d(7)
        self.requires_grad_(False)
        torch.manual_seed(adapter + 100)
        self.down, self.up = nn.Linear(10, 2, bias=False), nn.Linear(2, 7, bias=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.norm(self.body(hidden) + self.up(self.down(hidden)))


def state_of(model):
    return {"model": xla_dcp.Trainable(model), "optimizer": torch.optim.AdamW(model.parameters())}


def train(state, steps=1):
    model, optimizer = state["model"].module, state["optimizer"]
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(8).to(next(model.parameters()).device)).pow(3).mean().backward()
        optimizer.step()
    return state


def values(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_equal(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def fingerprints(uri, key="model"):
    return json.loads(xla_dcp.load(uri, keys=f"{key}.{RECORD}")[key][RECORD])["weights"]


def holding(**tensors):
    """A module with these as its frozen weights."""
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return module


def fingerprints_of(module, uri, **options):
    state = {"model": xla_dcp.Trainable(module), "head": xla_dcp.Trainable(nn.LayerNorm(1))}
    xla_dcp.save(state, uri, **options)
    return fingerprints(uri)
