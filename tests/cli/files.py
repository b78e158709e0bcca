"""Making and harming checkpoints, and seeing what a command left behind."""

import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp

from tests.support.tensors import raw_bytes


class Custom:
    """Is on no allow-list, and counts how often it is unpickled."""

    loads = 0

    def __init__(self, number=1):
        self.number = number

    def __setstate__(self, state):
        Custom.loads += 1
        vars(self).update(state)


def stock_save(state, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        dcp.save(state, checkpoint_id=path)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def flip_inside(place, tensor):
    """Flip a bit in the last stored values of `tensor`, and return the file."""
    needle = raw_bytes(tensor)[-12:]
    for path in [place] if place.is_file() else sorted(place.iterdir()):
        if (at := path.read_bytes().find(needle)) >= 0:
            flip(path, at)
            return path
    raise AssertionError("the tensor is not there")


def contents(folder):
    """Every file and folder below `folder`."""
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}
