"""Random chains of rules, with what torch's own operations make of whole tensors."""

import random
from dataclasses import dataclass, field

import torch

from tests.support.tensors import noise
from xla_dcp.layout import Concat, Rename, Resize, Split, Stack, Transpose, Unstack

KEPT = 7
"""What a target holds beforehand."""


@dataclass
class Chain:
    saved: dict
    rules: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """For each rule, a function that changes a dict of tensors, given the value of padding."""

    def result(self, tensors=None, padding=KEPT):
        tensors = dict(self.saved if tensors is None else tensors)
        for step in self.steps:
            step(tensors, padding)
        return tensors


def random_chain(seed, dtype=torch.int32, scale=1, length=6, resizes=True):
    """`scale` stretches the last dimensions, to reach several chunks and blocks."""
    rng = random.Random(seed)
    saved = {}
    for family in range(2):
        shape = [rng.randint(1, 7) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
        shape[-2:] = [n * scale + rng.randint(0, scale - 1) for n in shape[-2:]]
        for n in range(rng.randint(1, 3)):
            saved[f"f{family}.{n}.w"] = noise(shape, dtype, rng.getrandbits(30))
    chain, makers = Chain(saved), [_concat, _split, _stack, _unstack, _transpose, _rename]
    while len(chain.rules) < length:
        tensors, new = chain.result(), f"n{len(chain.rules)}"
        name = rng.choice(sorted(tensors))
        if made := rng.choice(makers + [_resize] * resizes)(rng, tensors, name, new):
            chain.rules.append(made[0])
            chain.steps.append(made[1])
    return chain


def _dim(rng, count):
    return rng.randrange(-count, count)


def _concat(rng, tensors, name, new):
    if not (like := tensors[name]).ndim:
        return None
    dim = _dim(rng, like.ndim)

    def rest(tensor):
        return tensor.ndim == like.ndim and tensor.select(dim, 0).shape

    names = [key for key in sorted(tensors) if rest(tensors[key]) == rest(like)]
    names = rng.sample(names, rng.randint(1, len(names)))

    def step(tensors, _):
        tensors[new] = torch.cat([tensors.pop(key) for key in names], dim)

    return Concat(names, new, dim, [tensors[key].shape[dim] for key in names]), step


def _split(rng, tensors, name, new):
    if not (like := tensors[name]).ndim:
        return None
    length = like.shape[dim := _dim(rng, like.ndim)]
    cuts = sorted(rng.sample(range(1, length), min(length - 1, rng.randint(1, 2))))
    sizes = [high - low for low, high in zip([0, *cuts], [*cuts, length], strict=True)]
    names = [f"{new}.{n}.w" for n in range(len(sizes))]

    def step(tensors, _):
        tensors.update(zip(names, tensors.pop(name).split(sizes, dim), strict=True))

    return Split(name, names, dim, sizes), step


def _stack(rng, tensors, name, new):
    family = name.partition(".")[0]
    names = [f"{family}.{n}.w" for n in range(sum(k.startswith(f"{family}.") for k in tensors))]
    if not names or any(k not in tensors or tensors[k].shape != tensors[name].shape for k in names):
        return None
    dim = _dim(rng, tensors[name].ndim + 1)

    def step(tensors, _):
        tensors[f"{new}.w"] = torch.stack([tensors.pop(key) for key in names], dim)

    return Stack(f"{family}.{{i}}.{{rest}}", f"{new}.{{rest}}", dim), step


def _unstack(rng, tensors, name, new):
    if not (like := tensors[name]).ndim or like.shape[dim := _dim(rng, like.ndim)] > 12:
        return None

    def step(tensors, _):
        tensors.update({f"{new}.{n}.w": x for n, x in enumerate(tensors.pop(name).unbind(dim))})

    return Unstack(name, f"{new}.{{i}}.w", dim), step


def _transpose(rng, tensors, name, new):
    if (count := tensors[name].ndim) < 2:
        return None
    dims = _dim(rng, count), _dim(rng, count)
    return Transpose(name, *dims), lambda x, _: x.update({name: x[name].transpose(*dims)})


def _rename(rng, tensors, name, new):
    return Rename(name, new), lambda x, _: x.update({new: x.pop(name)})


def _resize(rng, tensors, name, new):
    if not (like := tensors[name]).ndim:
        return None
    old = like.shape[dim := _dim(rng, like.ndim)]
    size = rng.randint(1, old + 5)

    def step(tensors, padding):
        kept = tensors[name].narrow(dim, 0, min(old, size))
        shape = list(kept.shape)
        shape[dim] = size - kept.shape[dim]
        tensors[name] = torch.cat([kept, torch.full(shape, padding, dtype=kept.dtype)], dim)

    return Resize(name, dim, size, shrink=size < old), step
