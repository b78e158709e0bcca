"""Making tensor subclasses, blank for their inner tensors to be filled, or from whole pickles."""

from typing import Any

import torch

from xla_dcp.errors import CorruptCheckpointError, UntrustedError
from xla_dcp.foreign.stock_reader import StockCheckpoint
from xla_dcp.format.header import Entry
from xla_dcp.format.tree import Tree
from xla_dcp.geometry.boxes import Box, Shape
from xla_dcp.restoring.reading import Reading
from xla_dcp.state.composites import Recipe
from xla_dcp.tensors.base import Placement
from xla_dcp.tensors.dtensor import OnDeviceMesh, core_of
from xla_dcp.tensors.subclasses import (
    box_on,
    flatten,
    is_subclass,
    joined,
    narrowed,
    resized,
    unflatten,
)


def recipe_of(reading: Reading, tree: Tree) -> Recipe:
    fields = reading.decode(tree.node.shell or b"", tree.node.key)
    kinds = (str, torch.dtype, tuple, tuple, dict, bool, bool, bytes)
    if not isinstance(fields, tuple) or tuple(map(type, fields)) != kinds:
        raise CorruptCheckpointError(f"{tree.node.key!r} is not the tensor subclass that it claims")
    return Recipe(*fields)


def class_and_context(reading: Reading, recipe: Recipe, key: str) -> tuple[Any, Any]:
    pair = reading.decode(recipe.record, key)
    if not (type(pair) is tuple and len(pair) == 2 and hasattr(pair[0], "__tensor_unflatten__")):
        raise CorruptCheckpointError(f"{key!r} is not the tensor subclass that it claims")
    return pair


def settings_differ(reading: Reading, recipe: Recipe, key: str, tensor: torch.Tensor) -> bool:
    try:
        _, saved = class_and_context(reading, recipe, key)
    except UntrustedError:
        return False
    core = core_of(tensor)
    texts = repr(resized(saved, recipe.local_shape, tuple(core.shape))), repr(flatten(core)[1])
    # Only text that shows values can be compared, and sizes in it may follow the sharding.
    return texts[0] != texts[1] and " at 0x" not in texts[0] and core.shape == recipe.local_shape


def saved_on_meta(reading: Reading, tree: Tree, placement: Placement | None) -> Any:
    """The part of the saved subclass that `placement` gives this rank, with no data."""
    recipe, entries = recipe_of(reading, tree), reading.checkpoint.entries
    cls, context = class_and_context(reading, recipe, tree.node.key)
    box = _box(recipe.shape, placement)
    is_as_saved = box.size == recipe.local_shape
    inner = {}
    for name, child in tree.children.items():
        if child.is_leaf:
            entry = entries[child.node.key]
            shape = recipe.inner_shapes.get(str(name), entry.shape) if is_as_saved else entry.shape
            inner[str(name)] = torch.empty(shape, dtype=getattr(torch, entry.dtype), device="meta")
        else:
            inner[str(name)] = saved_on_meta(reading, child, None)
    if is_as_saved:
        return unflatten(cls, inner, context, box.size)
    whole = unflatten(cls, inner, resized(context, recipe.local_shape, recipe.shape), recipe.shape)
    return narrowed(whole, Box.whole(recipe.shape), box)


def made_real(local: Any, shape: Shape, placement: Placement) -> Any:
    """A subclass where `placement` says, from this rank's part. Its parts on meta are blank."""
    device = getattr(placement, "device", "xla")

    def moved(core: Any) -> Any:
        if is_subclass(core):
            inner, context = flatten(core)
            inner = {name: moved(part) for name, part in inner.items()}
            return unflatten(type(core), inner, context, tuple(core.shape))
        data = torch.empty(core.shape, dtype=core.dtype, device="cpu") if core.is_meta else core
        return data.to(device, copy=data is core)

    real = moved(local)
    return placement.whole_of(real, shape) if isinstance(placement, OnDeviceMesh) else real


def part_on_meta(tensor: torch.Tensor, placement: Placement) -> Any:
    if (core := core_of(tensor).detach()).shape != tensor.shape:
        return core
    return narrowed(core, Box.whole(tensor.shape), _box(tuple(tensor.shape), placement))


def from_pickles(reading: Reading, entry: Entry, box: Box) -> Any:
    """The part `box` of a subclass that another program stored whole, or None if it is not one."""
    checkpoint, stored, pieces = reading.checkpoint, reading.checkpoint.stored, []
    if entry.kind == "value":
        (value,) = reading.values([(entry, reading.record_box(entry))])
        pieces = [(Box.whole(value.shape), value.detach())] if is_subclass(value) else []
    elif isinstance(stored, StockCheckpoint) and box.volume and entry.key not in checkpoint.remade:
        (key,) = checkpoint.stored_keys([entry.key])
        records = stored.pickled_chunks(stored.entries[key], box)
        pieces = [(at, reading.decode(record, entry.key).detach()) for at, record in records]
    return joined(pieces, box) if any(at.intersect(box) for at, _ in pieces) else None


def new_from_pickles(reading: Reading, entry: Entry, placement: Placement) -> Any:
    core = from_pickles(reading, entry, _box(entry.shape, placement))
    return None if core is None else made_real(core, entry.shape, placement)


def inner_pairs(target: Any, source: Any) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """The plain tensors of two subclasses, side by side, or None unless they are built alike."""
    if not is_subclass(target):
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype)
        return [(target, source)] if is_alike and not is_subclass(source) else None
    inner = flatten(target)[0]
    if type(source) is not type(target) or inner.keys() != flatten(source)[0].keys():
        return None
    pairs = [inner_pairs(part, getattr(source, name)) for name, part in inner.items()]
    return None if None in pairs else [pair for some in pairs for pair in some or ()]


def _box(shape: Shape, placement: Placement | None) -> Box:
    if isinstance(placement, OnDeviceMesh):
        return box_on(shape, placement.mesh, placement.placements)
    return Box.whole(shape)
