"""What layout rules need to know of the state. It is the same on every rank."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from xla_dcp.errors import CheckpointError
from xla_dcp.format.chunks import checksum
from xla_dcp.geometry.boxes import Shape
from xla_dcp.layout.rules import Rule
from xla_dcp.ranks.calls import Ranks
from xla_dcp.state.optimizers import ParameterNames
from xla_dcp.state.walking import Part
from xla_dcp.tensors.windows import global_shape


class Outline(NamedTuple):
    shapes: Mapping[str, Shape] = {}
    """Of its tensors, in its own order."""
    optimizers: Mapping[str, list[list[list[str]]]] = {}
    """For each group, the keys of each parameter."""


def outline_of(root: Part, rules: Sequence[Rule], ranks: Ranks) -> Outline:
    """Pipeline stages each hold some of the state, yet all must see one checkpoint."""
    names, shapes, optimizers = ParameterNames(root), {}, {}
    for part in root.parts():
        if isinstance(part.value, torch.Tensor) and not torch.nn.parameter.is_lazy(part.value):
            shapes[part.key] = global_shape(part.value)
        elif part.optimizer is not None:
            groups = part.optimizer.param_groups
            optimizers[part.key] = [list(map(names.keys, group["params"])) for group in groups]
    own = Outline(shapes, optimizers)
    if ranks.size == 1:
        return own
    digests = checksum(ascii(rules).encode()), checksum(msgspec.msgpack.encode(own))
    if len(senders := ranks.decide(digests, _first_with_each)) == 1:
        return own
    return ranks.decide(own if ranks.rank in senders else Outline(), _joined)


def _first_with_each(digests: list[tuple[int, int]]) -> set[int]:
    if others := [rank for rank, one in enumerate(digests) if one[0] != digests[0][0]]:
        raise CheckpointError(f"rank {others[0]} has other layout rules than rank 0")
    return set({one: rank for rank, one in reversed(list(enumerate(digests)))}.values())


def _joined(outlines: list[Outline]) -> Outline:
    shapes, optimizers = dict[str, Shape](), dict[str, list[list[list[str]]]]()
    for one in outlines:
        shapes |= one.shapes
        for key, groups in one.optimizers.items():
            known = optimizers.setdefault(key, [])
            known += [group for group in groups if group not in known]
    return Outline(shapes, optimizers)
