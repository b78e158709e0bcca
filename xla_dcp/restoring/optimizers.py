"""Making the state dict for an optimizer that may never have stepped, by its parameters' names."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
import torch

from xla_dcp import torch_private
from xla_dcp.errors import CorruptCheckpointError, warn
from xla_dcp.format.checkpoint import Checkpoint
from xla_dcp.format.tree import Tree
from xla_dcp.restoring.ledger import Ledger
from xla_dcp.restoring.loader import ON_CPU, Later, Loader
from xla_dcp.restoring.moments import Moments, is_torchs
from xla_dcp.restoring.pairing import LiveParameter, SavedParameter, pair_up, saved_parameters
from xla_dcp.restoring.tensor_slots import TensorSlots
from xla_dcp.state.optimizers import NOTES_KEY, Named, ParameterNames, full_name, local_optimizer
from xla_dcp.state.walking import Part, join, parameters_of
from xla_dcp.state.wrapped import members_of
from xla_dcp.tensors.windows import global_shape

_Groups = list[dict[str, Any]]


class _Pairing(NamedTuple):
    stages: dict[Tree, list[SavedParameter]]
    live: list[LiveParameter]
    pairs: list[SavedParameter | None] | None
    is_regrouped: bool
    sources: list[dict[str, Any] | None]
    """For each group, the saved one whose settings it takes."""


def is_saved_optimizer(tree: Tree | None) -> bool:
    return tree is not None and "param_groups" in tree.children


def named_optimizers(checkpoint: Checkpoint) -> dict[str, Named]:
    try:
        return msgspec.convert(checkpoint.header.notes.get(NOTES_KEY, {}), dict[str, Named])
    except msgspec.ValidationError as error:
        raise CorruptCheckpointError(f"{checkpoint.uri} has malformed notes: {error}") from None


class OptimizerPlanner:
    def __init__(self, root: Part, loader: Loader, tensors: TensorSlots, ledger: Ledger) -> None:
        self._loader, self._ledger, self._names = loader, ledger, ParameterNames(root)
        self._moments = Moments(loader, tensors, ledger.faults)
        self._groups: dict[Tree | None, _Groups] = {None: []}
        self._pairings: dict[Part, _Pairing] = {}

    def stages_of(self, part: Part) -> list[Tree]:
        """The saved optimizers of its class whose keys differ from its own only in their numbers.

        Under another split into pipeline stages, any of them may hold its parameters.
        """
        kind = type(part.optimizer).__name__, re.sub("[0-9]+", "#", part.key)
        keys = [k for k, one in self._named.items() if (one.kind, re.sub("[0-9]+", "#", k)) == kind]
        trees = (self._ledger.names.find(key or None) for key in keys)
        return [tree for tree in trees if tree and is_saved_optimizer(tree)]

    def is_joined(self, tree: Tree) -> bool:
        """Whether it has the groups of several pipeline stages."""
        named = self._named.get(tree.node.key)
        places = [place for place, _ in named.parameters.values()] if named else []
        return bool(places) and max(places) + 1 < len(tree.children["param_groups"].children)

    def spread_choices(self, owner: Part) -> None:
        """To the moments in an object's state dict, whatever keys it has given them."""
        chosen, keys = self._ledger.chosen, {id(part.value): part.key for part in owner.parts()}
        for parameter, state in (x for one in owner.wrapped for x in one.state.items()):
            if isinstance(parameter, torch.Tensor) and isinstance(state, Mapping):
                chosen.add(
                    {keys[id(x)] for x in state.values() if torch.is_tensor(x) and id(x) in keys},
                    excluded=self._is_part(parameter, chosen.excludes),
                    optional=self._is_part(parameter, chosen.is_optional),
                )

    def resumed_groups(self, part: Part, tree: Tree | None) -> list[bool] | None:
        """Whether each group takes saved settings. None if the groups are those that were saved."""
        stages, _, pairs, _, sources = self._pair(part, tree)
        resumed = [source is not None for source in sources]
        is_gone = tree is not None and any(one.place >= len(sources) for one in stages[tree])
        return resumed if pairs is not None and (is_gone or not all(resumed)) else None

    def read_now(self, tree: Tree) -> Any:
        """For what the rest of the plan depends on, which cannot wait for the one big read."""
        early = Loader(self._loader.reading)
        later = early.subtree(tree, ON_CPU)
        early.run(quietly=True)
        return later()

    def plan(self, part: Part, tree: Tree | None) -> Later:
        """What it gives is for `load_state_dict`."""
        optimizer, key, ledger = part.optimizer, part.key if part.path else None, self._ledger
        stages, live, pairs, is_regrouped, sources = self._pair(part, tree)
        saved = stages[tree] if tree else []
        for stage, parameters in stages.items():
            if stage is tree or not set(parameters).isdisjoint(pairs or ()):
                ledger.use(stage.children["param_groups"], stage.node.key)
        if pairs is None:
            ledger.skip(tree)
            then = [len(group["params"]) for group in self._groups[tree]]
            now = [len(group["params"]) for group in optimizer.param_groups]
            ledger.faults.append(
                f"{part.key!r} was saved with groups of {then} parameters, and now has {now}; to "
                "pair them by name, keep their module in the state"
            )
            return dict
        held = set(map(id, parameters_of(local_optimizer(optimizer))))
        states: dict[int, Later] = {}
        for index, (one, pair) in enumerate(zip(live, pairs, strict=True)):
            is_left_out = self._is_part(one.tensor, ledger.chosen.excludes)
            if pair is None:
                keys = self._names.keys(one.tensor)
                name = join(key, f"state.{next(iter((*keys, *one.names)), index)}")
                # A frozen parameter has no state to miss.
                if one.tensor.requires_grad and not (is_left_out or ledger.chosen.skips(name)):
                    ledger.miss(name, keys)
            elif pair.state is None:
                states[index] = lambda: None
            elif id(one.tensor) in held:
                if is_left_out or ledger.skips_saved(pair.state.node.key):
                    ledger.skip(pair.state)
                else:
                    ledger.use(pair.state, part.key)
                    states[index] = self._moments.plan(part, one.tensor, pair.state)
        for gone in set().union(*stages.values()).difference(pairs):
            ledger.follow(gone.state, gone.keys)
        if is_regrouped:
            warn(
                f"the parameters of {key or 'the optimizer'!r} are grouped otherwise than when it "
                "was saved. Each gets its own state, but the groups keep their present settings, "
                "such as lr"
            )
        groups = partial(self._settings, optimizer, key, sources)
        # An optimizer may keep more than its parameters' state and its groups.
        tops, paired = tree.children if tree else {}, {pair.state for pair in saved}
        known = {"state", "param_groups", *(part.children or ())}
        rest = {step: self._taken(one, part) for step, one in tops.items() if step not in known}
        in_state = tops["state"].children if "state" in tops else {}
        loose: dict[Any, Later] = {}
        for step, x in in_state.items():
            if x not in paired and not ledger.skips_saved(x.node.key):
                loose[step] = self._taken(x, part)
            elif x not in paired and step in optimizer.state:
                loose[step] = partial(optimizer.state.get, step)
        if tree is not None:
            self._check_class(part, tree, groups())
            self._check_order(part, tree)
        # A scheduler may yet move the settings that the groups keep.
        return lambda: _state_dict(optimizer, groups(), states, pairs, loose, rest)

    def _pair(self, part: Part, tree: Tree | None) -> _Pairing:
        if part in self._pairings:
            return self._pairings[part]
        stages = {one: self._saved(one) for one in [tree, *self.stages_of(part)] if one}
        others = [one for stage in stages if stage is not tree for one in stages[stage]]
        live, groups = list(self._live(part.optimizer)), part.optimizer.param_groups
        pairs = pair_up(live, stages[tree] if tree else [], others)
        saved, is_regrouped = self._groups[tree], False
        found: list[dict[int, dict[str, Any]]] = [{} for _ in groups]
        for one, pair in zip(live, pairs or (), strict=False):
            if pair is not None:
                found[one.place][id(pair.group)] = pair.group
                is_regrouped |= pair.place != one.place
        sources = []
        for place, (group, some) in enumerate(zip(groups, found, strict=True)):
            is_regrouped |= len({repr(_without_members(one)) for one in some.values()}) > 1
            unpaired = saved[place] if not group["params"] and len(saved) == len(groups) else None
            sources.append(next(iter(some.values()), unpaired))
        sources = [None if is_regrouped else source for source in sources]
        self._pairings[part] = _Pairing(stages, live, pairs, is_regrouped, sources)
        return self._pairings[part]

    def _check_class(self, part: Part, tree: Tree, settings: _Groups) -> None:
        """Some classes resume each other, as Adam and AdamW do: torch fills in missing flags."""
        optimizer, named = part.optimizer, self._named.get(tree.node.key)
        state, kind = tree.children.get("state"), type(optimizer).__name__
        if named and named.kind == kind:
            return
        takes_state = state and not self._ledger.users.keys().isdisjoint(state.leaf_keys())
        lacking = [
            name
            for name, value in getattr(optimizer, "defaults", {}).items()
            if type(value) in (int, float, tuple)
            and any(
                name not in group for group in (self._groups[tree] if takes_state else settings)
            )
        ]
        # Other code may convert what it is given.
        is_plain = part.owner is optimizer and is_torchs(optimizer)
        refuses = is_plain and not torch_private.has_load_hooks(optimizer)
        if lacking and (refuses or named):
            (self._ledger.faults.append if refuses else warn)(
                f"{part.key!r} was saved by another class of optimizer"
                f"{f' ({named.kind})' if named and named.kind else ''}, without the settings "
                f"{lacking} of {kind}; use that class, or exclude it to start it afresh"
            )

    def _check_order(self, part: Part, tree: Tree) -> None:
        """State that spans parameters, as LBFGS's flat history does, cannot follow their names."""
        stages, live, pairs, _, _ = self._pairings[part]
        saved, entries, used = stages[tree], self._loader.entries, self._ledger.users
        if not pairs or pairs == saved:
            return
        is_lazy = torch.nn.parameter.is_lazy
        sizes = [0 if is_lazy(one.tensor) else math.prod(global_shape(one.tensor)) for one in live]
        totals = {sum(sizes)}
        for place in range(len(part.optimizer.param_groups)):
            members = [n for n, one in enumerate(live) if one.place == place]
            now = [pairs[n] for n in members]
            group = next((pair.group for pair in now if pair), None)
            if group and now != [one for one in saved if one.group is group]:
                totals.add(sum(sizes[n] for n in members))
        flat = {(total,) for total in totals.difference(sizes)}
        is_lbfgs = isinstance(part.optimizer, torch.optim.LBFGS)
        for key in tree.leaf_keys():
            shape = entries[key].shape if key in used and entries[key].is_tensor else ()
            if shape and (is_lbfgs or shape in flat):
                self._ledger.faults.append(
                    f"{key!r} spans the parameters of {part.key!r} by position, and they have "
                    "changed or are in another order; give the optimizer the same ones in the "
                    "saved order, or exclude it to start it afresh"
                )
                return

    @cached_property
    def _named(self) -> dict[str, Named]:
        return named_optimizers(self._loader.reading.checkpoint)

    def _live(self, optimizer: Any) -> Iterator[LiveParameter]:
        for place, group in enumerate(optimizer.param_groups):
            for index, tensor in enumerate(group["params"]):
                given = list(group.get("param_names", ())[index : index + 1])
                keys, names = [], []
                for module, name in self._names.places(tensor):
                    if (tree := self._ledger.names.find(full_name(module, name))) is not None:
                        keys.append(tree.node.key)
                        names.append(tree.node.key.removeprefix(f"{module.key}."))
                    keys.append(full_name(module, name))
                    names.append(name)
                yield LiveParameter(tensor, place, keys, [*names[:1], *given, *names], bool(given))

    def _is_part(self, parameter: torch.Tensor, picks: Callable[[str], bool]) -> bool:
        """Whether it is picked, and its module is not. Only then does its state go with it."""
        places = self._names.places(parameter)
        is_picked = all(picks(full_name(*place)) for place in places)
        return is_picked and any(not picks(module.key) for module, _ in places)

    def _saved(self, tree: Tree) -> list[SavedParameter]:
        if tree not in self._groups:
            found = self.read_now(tree.children["param_groups"])
            groups = list(found) if isinstance(found, list | tuple) else None
            fits = members_of({"state": {}, "param_groups": groups}) is not None
            self._groups[tree] = groups if groups and fits else []
        return saved_parameters(tree, self._groups[tree], self._named.get(tree.node.key))

    def _settings(
        self, optimizer: Any, key: str | None, sources: Sequence[dict[str, Any] | None]
    ) -> _Groups:
        settings = []
        for place, group in enumerate(optimizer.param_groups):
            source, at = sources[place] or group, join(key, f"param_groups.{place}")
            skipped = {n for n in (*group, *source) if self._ledger.chosen.skips(f"{at}.{n}")}
            taken = {n: value for n, value in _without_members(source).items() if n not in skipped}
            settings.append(taken | {n: value for n, value in group.items() if n in skipped})
        return settings

    def _taken(self, tree: Tree, user: Part) -> Later:
        self._ledger.use(tree, user.key)
        return self._loader.subtree(tree, ON_CPU)


def _without_members(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _state_dict(
    optimizer: Any,
    groups: _Groups,
    states: Mapping[int, Later],
    pairs: Sequence[SavedParameter | None],
    loose: Mapping[Any, Later],
    rest: Mapping[Any, Later],
) -> dict[str, Any]:
    # What an optimizer keeps beside its state may refer to the saved numbers.
    keeps_numbers = bool(rest or loose) and all(pairs)
    numbers = [pair.number if pair and keeps_numbers else n for n, pair in enumerate(pairs)]
    names = [pair.name if pair and "param_names" in pair.group else None for pair in pairs]
    end = 0
    for saved, live in zip(groups, optimizer.param_groups, strict=True):
        for name, value in live.items():
            if isinstance(value, torch.Tensor) and isinstance(saved.get(name), torch.Tensor):
                saved[name] = saved[name].to(value.device)
        members = slice(end, end := end + len(live["params"]))
        saved["params"] = numbers[members]
        if "param_names" in live or (live["params"] and all(names[members])):
            saved["param_names"] = live.get("param_names", names[members])
    state, current = {}, local_optimizer(optimizer).state
    for n, parameter in enumerate(parameters_of(optimizer)):
        if (value := states[n]() if n in states else current.get(parameter)) is not None:
            state[numbers[n]] = value
    state |= {name: later() for name, later in loose.items()}
    others = {name: later() for name, later in rest.items()}
    return {"state": state, "param_groups": groups, **others}
