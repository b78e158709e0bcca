"""Match: a plan for filling a state from a checkpoint. Making it changes nothing.

Each part of the state gets a function that gives its new value, to be called once all is read.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch

from xla_dcp.errors import LateFailure, name_some, warn
from xla_dcp.format.tree import Tree
from xla_dcp.per_rank import OnResize, PerRank
from xla_dcp.pickles.allowed import supplying
from xla_dcp.restoring.agreeing import Verdict, Wanted
from xla_dcp.restoring.choosing import Chosen, Matching
from xla_dcp.restoring.frozen import SavedBase
from xla_dcp.restoring.ledger import Ledger
from xla_dcp.restoring.loader import Later, Loader
from xla_dcp.restoring.merging import Merger, tensors_in
from xla_dcp.restoring.optimizers import OptimizerPlanner, is_saved_optimizer
from xla_dcp.restoring.schedulers import catch_up, schedulers_in
from xla_dcp.restoring.subclasses import from_pickles, inner_pairs, recipe_of, settings_differ
from xla_dcp.restoring.swapping import LoadingInPlace
from xla_dcp.restoring.tensor_slots import Slot, TensorSlots
from xla_dcp.state.composites import array_as_tensor, update_config
from xla_dcp.state.names import SavedNames
from xla_dcp.state.optimizers import full_name, state_dict_of
from xla_dcp.state.rank_shards import shard_count
from xla_dcp.state.trainable import Frozen, Trainable
from xla_dcp.state.walking import (
    Part,
    frozen_parts,
    holds,
    is_live,
    supplied_classes,
    values_in,
    walk,
)
from xla_dcp.state.wrapped import goes_by_name, members_of
from xla_dcp.stats import RestoreReport
from xla_dcp.tensors.base import refusing
from xla_dcp.tensors.dtensor import core_of
from xla_dcp.tensors.subclasses import box_of, is_subclass


def walk_to_restore(state: Any, names: SavedNames) -> Part:
    def state_of(owner: Any, key: str | None) -> Any:
        # The checkpoint says which weights are frozen.
        owner = owner.module if isinstance(owner, Trainable) else owner
        if isinstance(owner, torch.nn.Module):
            takes = inspect.signature(owner.state_dict).parameters.values()
            keeps_vars = any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in takes)
            return owner.state_dict(keep_vars=True) if keeps_vars else owner.state_dict()
        if isinstance(owner, torch.optim.Optimizer) and is_saved_optimizer(names.find(key)):
            return {}
        return state_dict_of(owner)

    root = walk(state, _opens, state_of)
    for parent, part in frozen_parts(root):
        places = starmap(parent.new_child, part.value.weights.items())
        part.children = {x.path[-1]: walk(x.value, _opens, under=x) for x in places}
    return root


class RestorePlan:
    """Making one may run a device program, so every rank must have walked its state by then."""

    def __init__(self, root: Part, loader: Loader, names: SavedNames, matching: Matching) -> None:
        parts = list(root.parts())
        modules = (part for part in parts if part.path and isinstance(part.owner, torch.nn.Module))
        buffers = (full_name(x, name) for x in modules for name, _ in x.owner.named_buffers())
        self._root, self.base = root, SavedBase(names, loader.reading)
        keys = chain((x.key for x in parts if x.path), buffers, names.exact, self.base.keys())
        self._ledger = Ledger(names, Chosen(matching, keys))
        self.loader, self.tensors = loader, TensorSlots(loader, self._ledger, matching)
        self._names, self._destination = names, matching.destination
        self._planner = OptimizerPlanner(root, loader, self.tensors, self._ledger)
        self._optimizers: list[tuple[Part, Tree | None, Slot]] = []
        self._schedulers = schedulers_in(root)
        self._put_off: list[tuple[Part, Tree, Part | None, Slot]] = []
        self._caught_up: list[Later] = []
        self._taken_whole: list[tuple[Part, Later]] = []
        self._owners: dict[str, Later] = {}
        self._skipped: list[str] = []
        self._merger, self._late = Merger(), LateFailure()
        self.tensors.adapters.settle(x for x in values_in(root) if isinstance(x, torch.Tensor))
        for part in parts:
            if part.wrapped and (matching.exclude or matching.optional):
                self._planner.spread_choices(part)
        with supplying(supplied_classes(parts)):
            self._finish = self._visit(root, None)
            for part, saved, owner, slot in self._put_off:
                slot.later = self._scheduler(part, saved, owner)
            self.tensors.plan()
            for part, tree, slot in self._optimizers:
                slot.later = self._planner.plan(part, tree)
                self.tensors.overwritten.update([part.key] if part.optimizer.state else [])
            self.base.account(self._ledger, self.tensors, checks=not self._destination.is_meta)
            is_empty = not (root.value or names.root.children or self._optimizers)
            self._ledger.differences.matched |= is_empty
            self._ledger.close(root.value if root.owner is None else (), loader.entries)
            self._refuse_other_ranks_shards()
            if not self._ledger.faults:
                loader.prepare()
                self._plan_tensors_in_values()

    def wanted(self) -> Wanted:
        loader = self.loader
        return Wanted.pack(loader.reading, loader.keys, self._ledger.differences, self._owners)

    def apply(self, verdict: Verdict) -> RestoreReport:
        """Put what has been read in its place. Call it only once every rank has read."""
        for later in chain[Later](self.tensors.slots, self._merger.parameters.values()):
            later()
        self.tensors.swaps.repoint_optimizers()
        for later in self._caught_up:
            with self._late:
                later()
        for key in verdict.owners:
            if key in self._owners:
                self._owners[key]()
        self._finish()
        self._late.raise_first()
        self.base.note(self._root, self._ledger)
        stayed = [slot.key for slot in self.tensors.slots if slot.is_on_meta]
        odd = [key for key in stayed if key not in self.tensors.saved_on_meta]
        if odd and not self._destination.is_meta:
            warn(
                f"{name_some(odd)} stayed on meta, since nothing was restored into them (a buffer "
                "that is not persistent is never saved). Give them values with init=, or build "
                "that part of the model outside the meta device"
            )
        skipped = list(dict.fromkeys(verdict.skipped + self._skipped))
        return RestoreReport(verdict.missing, verdict.unexpected, skipped, stayed)

    def release(self) -> None:
        """Break the cycles between the plan and its closures, which hold the state's tensors.

        An XLA sync computes every live tensor. If a view that the caller has dropped waited for the
        garbage collector, which runs at other times on each host, the hosts' programs would differ.
        """
        vars(self).clear()

    def _visit(self, part: Part, owner: Part | None) -> Later:
        """`owner` is the nearest object above whose state dict this is part of."""
        tree = self._names.find(part.key if part.path else None)
        if isinstance(part.value, Frozen):
            return self._frozen(part, owner)
        if part.path and self._ledger.chosen.skips(part.key):
            return self._skip(part, owner, tree)
        if isinstance(part.value, torch.Tensor) and self.base.claims(part, tree):
            return self.tensors.add(Slot(part.key, part.value, None, owner, is_skipped=True))
        if isinstance(part.owner, torch.nn.Module):
            return self._module(part)
        if isinstance(part.owner, torch.optim.Optimizer) and self._is_paired(part, tree):
            state = self._optimizer(part, tree)
            return self._in_turn(part.key, part.owner, lambda: part.owner.load_state_dict(state()))
        if part.owner is not None:
            return self._stateful(part, tree)
        if part.path and str(part.path[-1]).rpartition(".")[2] == "_extra_state":
            owner = part
        return self._value(part, tree, owner)

    def _frozen(self, part: Part, owner: Part | None) -> Later:
        """For the weights that `Trainable.state_dict` left out. Some may have been saved."""
        for weight in (part.children or {}).values():
            self._visit(weight, owner)
        return lambda: part.value

    def _value(self, part: Part, tree: Tree | None, owner: Part | None) -> Later:
        if is_subclass(part.value):
            return self._subclass(part, tree)
        if isinstance(part.value, torch.Tensor):
            return self._tensor(part, tree, owner)
        if tree is not None and tree.node.kind == "array" and (data := self._array(part, tree)):
            return data
        if members_of(part.value) is not None and (state := self._in_wrapper(part, tree, owner)):
            return state
        is_whole = not self._goes_by_key(part, tree, owner)
        if tree and (part in self._schedulers or (is_whole and self._schedulers_under(part))):
            # It depends on its optimizer, which may come later.
            self._put_off.append((part, tree, owner, slot := Slot(part.key, None)))
            return slot
        return self._plain(part, tree, owner, is_whole=is_whole)

    def _plain(self, part: Part, tree: Tree | None, owner: Part | None, *, is_whole: bool) -> Later:
        if is_whole:
            return self._whole(part, tree)
        plain = self._by_key(part, owner)
        return plain if part.config is None else lambda: update_config(part.config, plain())

    def _schedulers_under(self, part: Part) -> list[Any]:
        return [self._schedulers[x] for x in part.parts() if x in self._schedulers]

    def _resumed_groups(self, scheduler: Any) -> list[bool] | None:
        """One that cannot be traced to an optimizer of the state may be any one's."""
        own = getattr(scheduler, "optimizer", None)
        is_traced = isinstance(own, torch.optim.Optimizer) and not hasattr(own, "optimizer")
        some = ((x, tree) for x, tree, _ in self._optimizers if x.optimizer is own or not is_traced)
        return next(filter(None, starmap(self._planner.resumed_groups, some)), None)

    def _scheduler(self, part: Part, tree: Tree, owner: Part | None) -> Later:
        """For a scheduler's state dict, or what holds one and is otherwise taken whole."""
        is_whole = not self._goes_by_key(part, tree, owner)
        resumed = next(filter(None, map(self._resumed_groups, self._schedulers_under(part))), None)
        if resumed is None or part not in self._schedulers:
            return self._plain(part, tree, owner, is_whole=is_whole and resumed is None)
        optimizer = getattr(scheduler := self._schedulers[part], "optimizer", None)
        is_known = any(x.optimizer is optimizer for x, _, _ in self._optimizers)
        if is_known and not self._ledger.chosen.divides(part.key):
            saved = self._planner.read_now(tree)
            if isinstance(saved, dict) and "_last_lr" in saved:
                self._ledger.use(tree, part.key)
                peers = {id(x) for x in self._schedulers.values() if x and x.optimizer is optimizer}
                state = catch_up(part.key, scheduler, saved, resumed, is_alone=len(peers) == 1)
                self._caught_up.append(state)
                return state
        warn(
            f"{part.key!r} is a scheduler's state, and an optimizer's groups have changed. If it "
            "is that one's, its rates will be wrong: put the whole scheduler itself in the state, "
            f"or restore with exclude={part.key!r} and step it up to the saved step beforehand"
        )
        return self._plain(part, tree, owner, is_whole=is_whole)

    def _is_paired(self, part: Part, tree: Tree | None) -> bool:
        return is_saved_optimizer(tree) if tree else bool(self._planner.stages_of(part))

    def _optimizer(self, part: Part, tree: Tree | None) -> Later:
        self._optimizers.append((part, tree, slot := Slot(part.key, None)))
        return slot

    def _in_wrapper(self, part: Part, tree: Tree | None, owner: Part | None) -> Later | None:
        """For an optimizer's state dict. None if it is to be filled as any other dict is."""
        children, saved = part.children or {}, tree and tree.children.get("param_groups")
        has_more = saved is not None and len(saved.children) > len(part.value["param_groups"])
        is_joined = tree is not None and has_more and self._planner.is_joined(tree)
        # A wrapper may add groups as it loads.
        if part.optimizer is not None and self._is_paired(part, tree) and is_joined == has_more:
            state, steps = self._optimizer(part, tree), ("state", "param_groups")
            others = {s: self._visit(x, owner) for s, x in children.items() if s not in steps}
            return lambda: state() | {step: later() for step, later in others.items()}
        groups = children["param_groups"]
        if is_joined and goes_by_name(part.value) and not self._ledger.chosen.divides(groups.key):
            groups.children = None  # `set_state_dict` finds a stage's own among them all.
        elif is_joined:
            self._ledger.faults.append(
                f"{part.key!r} holds the optimizers of several pipeline stages; to pick this "
                "one's, put the optimizer itself and its module in the state"
            )
        return None

    def _tensor(self, part: Part, tree: Tree | None, owner: Part | None) -> Later:
        slot = Slot(part.key, part.value, tree, owner)
        if tree and owner and isinstance(owner.owner, torch.optim.lr_scheduler.LRScheduler):
            # Its tensors may be one with each other, or with the optimizer's, only until it steps.
            self._ledger.use(tree, part.key)
            slot.later = self.tensors.as_saved(tree, part.value)
        return self.tensors.add(slot)

    def _array(self, part: Part, tree: Tree) -> Later | None:
        array, data = part.value, tree.children.get("data")
        if type(array) is not np.ndarray or data is None or not data.is_leaf:
            return None
        entry = self.loader.entries[data.node.key]
        is_writable = array.flags.writeable and array.flags.forc
        if not is_writable or (entry.shape, np.dtype(entry.dtype)) != (array.shape, array.dtype):
            return None
        self.tensors.add(Slot(part.key, array_as_tensor(array), data))
        return lambda: array

    def _subclass(self, part: Part, tree: Tree | None) -> Later:
        key, tensor = part.key, part.value
        if tree is None or (tensor.is_meta and self._destination.is_meta):
            self._ledger.skip(tree)
            return self.tensors.add(Slot(key, tensor, is_skipped=tree is not None))
        if (real := self.tensors.real_subclass(key, tensor)) is not tensor:
            part = walk(real, _opens, under=part)
            self.tensors.adapters.settle(x.value for x in part.parts() if not x.children)
        if (steps := self._inner_tensors(part, tree)) is None:
            kind = f"{type(core_of(real)).__name__} of {list(tensor.shape)}"
            self._ledger.faults.append(f"{key!r} is a {kind}, but was not saved as one")
            self._ledger.skip(tree)

        def finish() -> Any:
            for step in steps or ():
                step()
            return tensor if real is tensor else self.tensors.swaps.swap(tensor, real)

        return self.tensors.add(Slot(key, tensor, later=finish))

    def _inner_tensors(self, part: Part, tree: Tree) -> list[Later] | None:
        """What is left to do for a subclass once all is read, or None if it does not fit."""
        key, tensor, inner = part.key, part.value, part.children or {}
        core, reading = core_of(tensor), self.loader.reading
        if tree.node.kind == "subclass":
            recipe = recipe_of(reading, tree)
            if (recipe.name, recipe.shape) != (type(core).__name__, tensor.shape):
                return None
            if settings_differ(reading, recipe, key, tensor):
                warn(f"{key!r} was saved with other settings of its {recipe.name}")
            for name, child in inner.items():
                self._value(child, tree.children.get(name), None)
            steps: list[Later] = []
            for name, saved in tree.children.items():
                if name not in inner and getattr(core, str(name), False) is None:
                    self._ledger.use(saved, key)
                    steps.append(partial(_set, core, str(name), self.tensors.as_saved(saved, core)))
            return steps
        if not tree.is_leaf or (entry := self.loader.entries[tree.node.key]).kind == "per_rank":
            return None
        if entry.is_tensor and entry.shape != tensor.shape:
            return None
        with refusing(key, "restored"):
            pickled = from_pickles(reading, entry, box_of(tensor))
        if pickled is not None:
            self._ledger.use(tree, key)
            pairs = inner_pairs(core, pickled)
            return None if pairs is None else [partial(a.detach().copy_, b) for a, b in pairs]
        first, *others = inner.values()
        if others or (first.value.shape, first.value.dtype) != (core.shape, core.dtype):
            return None
        self._value(first, tree, None)
        return []

    def _skip(self, part: Part, owner: Part | None, tree: Tree | None) -> Later:
        """It keeps its value. A tensor may still have to follow a tie, move, or be initialised."""
        self._ledger.skip(tree)
        if tree is None and (part.children is None or is_subclass(part.value)):
            self._skipped.append(part.key)
        if isinstance(part.owner, torch.nn.Module):
            return self._module(part, loads=False)
        if isinstance(part.value, torch.Tensor) and part.owner is None:
            return self.tensors.add(Slot(part.key, part.value, None, owner, is_skipped=True))
        if part.owner is None and part.config is None:
            return self._by_key(part, owner) if part.children else lambda: part.value
        return lambda: part.config if part.owner is None else part.owner

    def _goes_by_key(self, part: Part, tree: Tree | None, owner: Part | None) -> bool:
        """Otherwise the container takes whatever was saved in its place."""
        if not part.path and owner is None:
            return True
        if part.children is None or (tree is not None and tree.is_leaf):
            return False
        if tree is None or self._ledger.chosen.divides(part.key):
            return True
        if owner and owner.wrapped and any(one.optimizer is not None for one in part.parts()):
            return True
        if not holds(part.value, is_live, part.key):
            return isinstance(part.value, Mapping) and bool(part.value) and owner is None
        lacks = any(self._names.find(child.key) is None for child in part.children.values())
        differs = lacks or len(tree.children) != len(part.children)
        # A key that an object has at its top, and the checkpoint lacks, is one that it needs.
        if owner is None or not differs or (lacks and part is owner):
            return True
        return not self.tensors.ownership.decides_all(owner)

    def _by_key(self, part: Part, owner: Part | None) -> Later:
        laters = {step: self._visit(child, owner) for step, child in (part.children or {}).items()}
        if owner and owner.wrapped and isinstance(part.value, dict):
            laters |= self._gained(part, owner)
        return lambda: self._merger.with_items(part.value, {s: x() for s, x in laters.items()})

    def _gained(self, part: Part, owner: Part) -> dict[Any, Later]:
        """What a wrapper's state dict has only later in a run, unless it may be another stage's."""
        tree = self._names.find(part.key if part.path else None)
        own = {self._names.find(child.key) for child in (part.children or {}).values()}
        return {
            step: self._whole(Part(key, (*part.path, step), None), saved)
            for step, saved in (tree.children if tree else {}).items()
            if isinstance(step, str)
            and saved not in own
            and not self._ledger.chosen.skips(key := self._names.new_name(saved.node.key))
            and not any(map(is_saved_optimizer, saved.walk()))
            and self.tensors.ownership.decides_all(owner)
        }

    def _whole(self, part: Part, tree: Tree | None) -> Later:
        key, value = part.key, part.value if part.config is None else part.config
        is_holder = isinstance(value, PerRank)
        if tree is None:
            self._ledger.miss(key)
            return lambda: value
        self._ledger.use(tree, key)
        per_rank = tree.is_leaf and self.loader.entries[tree.node.key].kind == "per_rank"
        if per_rank and not is_holder and value is not None:
            self._ledger.faults.append(f"{key!r} was saved as a PerRank; wrap it in one here too")
        on_resize: OnResize = value.on_resize if is_holder else "error"
        saved = self.loader.subtree(tree, self._destination, on_resize)
        if tree.is_leaf and not self.loader.entries[tree.node.key].is_tensor:
            self._taken_whole.append((part, saved))

        def finish() -> Any:
            if per_rank and saved() is None:
                self._skipped.append(key)
                return value
            return self._merger.adopt(value, saved())

        return self._in_turn(key, value, finish) if is_holder else finish

    def _stateful(self, part: Part, tree: Tree | None) -> Later:
        planned = self._ledger.users, self.tensors.slots, self._optimizers, self._put_off
        before = sum(map(len, planned))
        state = self._value(part, tree, part)
        if sum(map(len, planned)) == before:
            return lambda: part.owner

        def load() -> None:
            loaded = state()
            with warnings.catch_warnings(), LoadingInPlace(self.tensors.swaps):
                warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
                part.owner.load_state_dict(loaded)

        return self._in_turn(part.key, part.owner, load)

    def _module(self, part: Part, *, loads: bool = True) -> Later:
        module, state = part.owner, self._by_key(part, part)
        listed = set(map(id, part.value.values()))
        for name, buffer in module.named_buffers():
            if id(buffer) not in listed and (buffer.is_meta or self._destination.device_type):
                self.tensors.add(Slot(full_name(part, name), buffer, None, part, is_skipped=True))

        def load() -> None:
            self.tensors.swaps.repoint(module)
            loaded = state()
            with LoadingInPlace(self.tensors.swaps):
                if loads:
                    module.load_state_dict(loaded)

        return self._in_turn(part.key, part.trainable or module, load)

    def _in_turn(self, key: str, owner: Any, load: Callable[[], object]) -> Later:
        """`load` runs once, at the ranks' agreed turn, even if an earlier one fails."""

        @cache
        def once() -> Any:
            with self._late:
                load()
            return owner

        self._owners[key] = once
        return once

    def _plan_tensors_in_values(self) -> None:
        for part, saved in self._taken_whole:
            if saved() is not None or not isinstance(part.value, PerRank):
                for key, tensor, data in tensors_in(part.value, saved(), part.key):
                    if later := self.tensors.from_value(key, tensor, data):
                        self._merger.parameters[id(tensor)] = cache(later)

    def _refuse_other_ranks_shards(self) -> None:
        entries, size = self.loader.entries, self.loader.world_size
        for key in self._ledger.users.keys() & entries.keys():
            if (count := shard_count(entries[key])) not in (None, size):
                self._ledger.faults.append(
                    f"{key!r} holds a shard for each of {count} ranks, and there are "
                    f"{size} now; restore it on as many as saved it"
                )


def _opens(value: Any, key: str) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return isinstance(value, torch.Tensor)
    is_list = isinstance(value, list)
    return holds(value, lambda item: is_live(item) or (is_list and isinstance(item, Mapping)), key)


def _set(core: Any, name: str, later: Later) -> None:
    setattr(core, name, later())
