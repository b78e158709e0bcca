"""One transformer, stacked under torch_xla's scan on a pod, and fused under FSDP2."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xla_dcp
from tests.support import xla
from tests.support.tensors import assert_holds
from xla_dcp.layout import Concat, Resize, Unstack, reverse

LAYERS, WIDTH, WORDS, PADDED = 3, 16, 50, 64
SHAPES = {"q": (WIDTH, WIDTH), "k": (8, WIDTH), "v": (8, WIDTH), "out": (WIDTH, WIDTH)}
SHAPES |= {"up": (32, WIDTH), "down": (WIDTH, 32), "norm": (WIDTH,)}
REARRANGE = [
    Unstack("layers.{rest}", "layers.{i}.{rest}"),
    Concat(["q.weight", "k.weight", "v.weight"], "qkv.weight"),
]
TO_FSDP = [*REARRANGE, Resize("embed.weight")]
TO_SCAN = [*reverse(REARRANGE), Resize("embed.weight", shrink=True)]
# scan's backward pass needs JAX. It is kept apart, or `mark_sharding` would always import it.
WITH_JAX = Path(sys.prefix) / "scan"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Weight(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) * 0.3)


def block(x, w):
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w["norm"]
    q, k, v = ((normed @ w[name].T).unflatten(-1, (-1, 8)).transpose(1, 2) for name in "qkv")
    attended = (q @ k.mT / 8**0.5).softmax(-1) @ v
    x = x + attended.transpose(1, 2).flatten(2) @ w["out"].T
    return x + (x @ w["up"].T).tanh() @ w["down"].T


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Weight(WORDS, WIDTH)
        self.layers = nn.ModuleDict({k: Weight(LAYERS, *shape) for k, shape in SHAPES.items()})

    def forward(self, words):
        from torch_xla.experimental.scan import scan

        weights = {name: one.weight for name, one in self.layers.items()}
        x, _ = scan(lambda x, w: (block(x, w), x), F.embedding(words, self.embed.weight), weights)
        return x @ self.embed.weight.T


class Layer(nn.Module):
    def __init__(self):
        shapes = {"qkv": (32, WIDTH)} | {k: x for k, x in SHAPES.items() if k not in "qkv"}
        super().__init__()
        for name, shape in shapes.items():
            self.add_module(name, Weight(*shape))

    def forward(self, x):
        w = {name: one.weight for name, one in self.named_children()}
        return block(x, w | dict(zip("qkv", w["qkv"].split([WIDTH, 8, 8]), strict=True)))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Weight(PADDED, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, words):
        logits = self.layers(F.embedding(words, self.embed.weight)) @ self.embed.weight.T
        return logits[..., :WORDS]


def train(state, steps, device):
    losses = []
    for step in steps:
        words = torch.randint(WORDS, (4, 9), generator=torch.Generator().manual_seed(step))
        logits = state["model"](words[:, :-1].to(device))
        loss = F.cross_entropy(logits.flatten(0, 1), words[:, 1:].flatten().to(device))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if device == "xla":
            xla.sync()
        losses.append(loss.item())
    return losses


def by_name(saved, names):
    """The weights, and each moment, by the name of its parameter."""
    states = saved["optimizer"]["state"]
    moments = {m: {name: states[n][m] for n, name in enumerate(names)} for m in MOMENTS}
    return {"weight": saved["model"], **moments}


def fused_by_hand(tensors):
    result = {"embed.weight": F.pad(tensors["embed.weight"], (0, 0, 0, PADDED - WORDS))}
    for n in range(LAYERS):
        own = {name: tensors[f"layers.{name}.weight"][n] for name in SHAPES}
        own["qkv"] = torch.cat([own.pop(name) for name in "qkv"])
        result |= {f"layers.{n}.{name}.weight": tensor for name, tensor in own.items()}
    return result


def stacked_by_hand(tensors):
    result = {"embed.weight": tensors["embed.weight"][:WORDS]}
    for name, _ in Layer().named_children():
        result[name] = torch.stack([tensors[f"layers.{n}.{name}.weight"] for n in range(LAYERS)])
    result |= zip("qkv", result.pop("qkv").split([WIDTH, 8, 8], 1), strict=True)
    return {k if "." in k else f"layers.{k}.weight": x for k, x in result.items()}


def check(state, uri, saved_class, by_hand, steps):
    with torch.device("meta"):
        names = [name for name, _ in saved_class().named_parameters()]
    expected = {kind: by_hand(x) for kind, x in by_name(xla_dcp.load(uri), names).items()}
    for name, parameter in state["model"].named_parameters():
        own = state["optimizer"].state[parameter]
        assert own["step"].item() == steps
        for kind, tensor in {"weight": parameter, **{m: own[m] for m in MOMENTS}}.items():
            assert_holds(tensor.detach(), expected[kind][name].detach())


def _spec(_, shape):
    return (*[None] * (len(shape) - 2), "a", "b") if len(shape) > 1 else (None,)


def _begin_under_scan(rank, folder):
    sys.path.append(str(WITH_JAX))
    torch.manual_seed(0)
    model = xla.shard_module(Stacked().to("xla"), xla.mesh((4, 2)), _spec)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}
    train(state, range(2), "xla")
    xla_dcp.save(state, f"{folder}/scan")
    return train(state, range(2, 6), "xla")


def _go_on_under_fsdp(rank, folder):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = Fused()
    for part in (*model.layers, model):
        fully_shard(part)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    xla_dcp.restore(state, f"{folder}/scan", layout=TO_FSDP)
    check(state, f"{folder}/scan", Stacked, fused_by_hand, 2)
    losses = train(state, range(2, 4), "cpu")
    xla_dcp.save(state, f"{folder}/fsdp")
    return losses


def _end_under_scan(rank, folder):
    sys.path.append(str(WITH_JAX))
    with torch.device("meta"):
        model = Stacked()
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with xla.nothing_compiled():
        xla_dcp.restore(
            state, f"{folder}/fsdp", layout=TO_SCAN, mesh=xla.mesh((2, 4)), partition=_spec
        )
    check(state, f"{folder}/fsdp", Fused, stacked_by_hand, 4)
    return train(state, range(4, 6), "xla")


@pytest.mark.xla
@pytest.mark.slow
def test_from_scan_on_a_pod_to_fsdp2_and_back(pod, workers, tmp_path):
    if not WITH_JAX.exists():
        reason = "scan needs JAX 0.7, which run_tests.py --slow installs on Python 3.11 or newer"
        (pytest.fail if os.environ.get("XLA_DCP_REQUIRE_ALL") == "1" else pytest.skip)(reason)
    env = {"JAX_PLATFORMS": "cpu"}
    unbroken = pod.run(2, _begin_under_scan, str(tmp_path), env=env)[0]
    there = workers.run(3, _go_on_under_fsdp, str(tmp_path))[0]
    back = pod.run(4, _end_under_scan, str(tmp_path), env=env)[0]
    print(unbroken, there + back)
    assert there + back == pytest.approx(unbroken, rel=1e-5)
