"""Restoring what an optimizer keeps for one parameter, sharded like that parameter."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from xla_dcp import torch_private
from xla_dcp.format.checkpoint import blaming
from xla_dcp.format.frames import torch_dtype
from xla_dcp.format.header import Entry
from xla_dcp.format.tree import Tree
from xla_dcp.restoring.loader import ON_CPU, Later, Loader
from xla_dcp.restoring.subclasses import recipe_of
from xla_dcp.restoring.tensor_slots import TensorSlots
from xla_dcp.state.optimizers import local_optimizer
from xla_dcp.state.walking import Part
from xla_dcp.tensors.base import Placement, refusing
from xla_dcp.tensors.dtensor import is_dtensor
from xla_dcp.tensors.subclasses import is_subclass
from xla_dcp.tensors.windows import global_shape, is_checkpointable

# State that torch's optimizers keep for each element, so that another shape means another model.
_ELEMENTWISE = re.compile(
    "(max_)?exp_avg(_sq)?|exp_inf|momentum_buffer|(square|grad)_avg|acc_delta|sum|ax|prev"
    "|step_size|variance|(row|col)_var"
)


class Moments:
    def __init__(self, loader: Loader, tensors: TensorSlots, faults: list[str]) -> None:
        self._loader, self._tensors, self._faults = loader, tensors, faults
        self._made: dict[str, Later] = {}
        self._ties = {entry.tied_to for entry in loader.entries.values()}
        self._reused: set[Hashable] = set()

    def plan(self, part: Part, parameter: torch.Tensor, top: Tree) -> Later:
        """`part` is the optimizer's, and `top` all that was saved for the parameter."""
        loader = self._loader
        shape = None if torch.nn.parameter.is_lazy(parameter) else global_shape(parameter)
        labels = (loader.entries[key].sharding for key in top.leaf_keys())
        had_dtensors = is_dtensor(parameter) and any(x.startswith("dtensor") for x in labels)

        def visit(tree: Tree, name: Any) -> Later:
            key = tree.node.key
            if tree.node.kind == "subclass":
                fits = recipe_of(loader.reading, tree).shape == shape
                return loader.new_subclass(tree, self._placement(parameter, key, like_it=fits))
            if tree.is_dict or tree.is_sequence:
                parts = {s: visit(x, s if tree is top else None) for s, x in tree.children.items()}
                return loader.container(tree, parts)
            if not tree.is_leaf or (entry := loader.entries[key]).kind != "tensor":
                return loader.subtree(tree, ON_CPU)
            if (stored := entry.tied_to or key) not in self._made:
                self._made[stored] = tensor(entry, name)
            return self._made[stored]

        def tensor(entry: Entry, name: Any) -> Later:
            same_rank = shape is not None and len(entry.shape) == len(shape)
            sizes = list(zip(entry.shape, shape or (), strict=False))
            fits = same_rank and all(saved in (size, 1) for saved, size in sizes)
            is_exact = shape in (entry.shape, None) or (fits and name in ("row_var", "col_var"))
            if not is_exact and is_torchs(part.optimizer) and _ELEMENTWISE.fullmatch(str(name)):
                self._faults.append(
                    f"{entry.key!r} was saved as {list(entry.shape)}, for a parameter of "
                    f"{list(shape or ())}"
                )
                return lambda: None
            dtype = self._dtype(part, parameter, name, entry)
            state = local_optimizer(part.optimizer).state.get(parameter)
            current = state.get(name) if isinstance(state, Mapping) else None
            if not is_checkpointable(parameter) and self._fills(current, entry, dtype):
                return lambda: current
            was_dtensor = entry.sharding.startswith("dtensor")
            like_it = was_dtensor if had_dtensors else fits and (name != "step" or was_dtensor)
            if (placement := self._placement(parameter, entry.key, like_it=like_it)) is None:
                return lambda: None
            is_cut = same_rank and (not was_dtensor or re.search(r"\bS\(|Shard", entry.sharding))
            whole = [d for d, n in enumerate(shape or ()) if not is_cut or entry.shape[d] == 1 != n]
            if like_it and whole:
                placement = placement.unsharded_along(whole)
            # Products round by their operands' strides, and fused steps need them to match.
            return loader.new_tensor(entry, placement, dtype, entry.order)

        later = visit(top, None)
        # It refers to itself, and would keep the state alive: see `RestorePlan.release`.
        visit = None  # type: ignore[assignment]
        return later

    def _placement(self, parameter: Any, key: str, *, like_it: bool) -> Placement | None:
        if not like_it:
            return ON_CPU.placement(key, ())
        with refusing(key, "restored"):
            placement = self._tensors.placement_of(parameter)
        if placement is None:
            self._faults.append(f"the parameter of {key!r} is on meta; restore its module with it")
        return placement

    def _fills(self, current: Any, entry: Entry, dtype: torch.dtype) -> bool:
        """State that exists is filled in place, so that it is not on the device twice."""
        if not isinstance(current, torch.Tensor) or current.is_meta or is_subclass(current):
            return False
        if (current.shape, current.dtype, current.layout) != (entry.shape, dtype, torch.strided):
            return False
        local = self._tensors.local(entry.key, current)
        # An optimizer may keep one tensor under two names now, and not have done so then.
        is_shared = local.identity in self._reused or local.identity in self._tensors.filled
        was_shared = entry.tied_to or entry.key in self._ties
        if is_shared or was_shared or entry.order not in (local.order, ()):
            return False
        self._reused.add(local.identity)
        self._loader.into(entry, local)
        return True

    def _dtype(self, part: Part, parameter: Any, name: Any, entry: Entry) -> torch.dtype:
        with blaming(self._loader.reading.checkpoint.uri):
            saved = torch_dtype(entry.dtype)
        # torch casts the state to its parameter's dtype. Doing so here keeps the sharding.
        loads = getattr(getattr(part.owner, "load_state_dict", None), "__func__", None)
        casts = loads is torch.optim.Optimizer.load_state_dict and name != "step" and entry.shape
        floats = saved.is_floating_point and parameter.is_floating_point()
        is_cast = casts and floats and not torch_private.has_load_hooks(part.optimizer)
        return parameter.dtype if is_cast else saved


def is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith(("torch.optim.", "torch.distributed."))
