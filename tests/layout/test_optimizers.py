"""Optimizer state follows its parameter, however the optimizer was saved."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as stock

import xla_dcp
from tests.support.tensors import assert_holds, assert_same
from xla_dcp import CheckpointWarning, StateMismatchError
from xla_dcp.layout import Concat, Resize, Split, Stack, Transpose, reverse

APART = {"embed": (5, 4), "q": (4, 4), "k": (2, 4), "out": (4, 4), "gain": (4,)}
FUSED = {"embed": (5, 4), "qk": (6, 4), "out": (4, 4), "gain": (4,)}
RULES = [Concat(["q.weight", "k.weight"], "qk.weight"), Transpose("out.weight")]


def build(shapes, kind=torch.optim.AdamW, steps=0, groups=None, **options):
    model = nn.Module()
    for name, shape in shapes.items():
        model.add_module(name, part := nn.Module())
        part.weight = nn.Parameter(torch.randn(shape))
    optimizer = kind(groups(model) if groups else model.parameters(), **options)
    state = {"model": model, "optimizer": optimizer}
    train(state, steps)
    return state


def train(state, steps=1, without=None):
    for _ in range(steps):
        for name, parameter in state["model"].named_parameters():
            parameter.grad = None if name == without else parameter.detach().sin()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def fuse(of):
    parts = {"qk": torch.cat([of("q"), of("k")]), "out": of("out").T}
    return {name: of(name) for name in ("embed", "gain")} | parts


def assert_follows(new, old):
    """And goes on following, so that no count is shared or lost."""
    for _ in range(2):
        for name, expected in fuse(lambda name: getattr(old["model"], name).weight).items():
            torch.testing.assert_close(getattr(new["model"], name).weight, expected)
        before, now = (
            {n: x["optimizer"].state[p.weight] for n, p in x["model"].named_children()}
            for x in (old, new)
        )
        for kind, value in before["q"].items():
            if value.ndim:
                for name, expected in fuse({n: x[kind] for n, x in before.items()}.get).items():
                    torch.testing.assert_close(now[name][kind], expected)
            else:
                assert {now[name][kind].item() for name in now} == {value.item()}
        train(old), train(new)


def by_decay(model):
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]


@pytest.mark.parametrize("groups", [None, by_decay, nn.Module.named_parameters])
@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "RMSprop", "Adagrad", "ASGD", "Rprop"])
def test_there_and_back(tmp_path, kind, groups):
    kind = getattr(torch.optim, kind)
    old, new = build(APART, kind, 2, groups, lr=0.03), build(FUSED, kind, groups=groups)
    xla_dcp.save(old, tmp_path / "apart")
    xla_dcp.restore(new, tmp_path / "apart", layout=RULES)
    assert_follows(new, old)
    xla_dcp.save(new, tmp_path / "fused")
    back = build(APART, kind, 1, groups)
    xla_dcp.restore(back, tmp_path / "fused", layout=reverse(RULES))
    assert_follows(new, back)


def as_dicts(state):
    return {name: one.state_dict() for name, one in state.items()}


def by_names(state, **options):
    model, optimizer = stock.get_state_dict(
        *state.values(), options=stock.StateDictOptions(**options)
    )
    return {"model": model, "optimizer": optimizer}


SAVERS = {
    "ours": xla_dcp.save,
    "stock": lambda state, uri: dcp.save(state, checkpoint_id=uri),
    "torch": torch.save,
}


@pytest.mark.parametrize("groups", [None, by_decay])
@pytest.mark.parametrize("saver", SAVERS)
def test_an_optimizer_without_names_is_matched_by_its_shapes_with_a_warning(
    tmp_path, saver, groups
):
    old, new = build(APART, steps=2, groups=groups), build(FUSED, groups=groups)
    SAVERS[saver](as_dicts(old), tmp_path / "saved")
    with pytest.warns(CheckpointWarning, match="'optimizer' was saved without names"):
        xla_dcp.restore(new, tmp_path / "saved", layout=RULES)
    assert_follows(new, old)


def test_shapes_that_fit_in_two_ways_are_refused(tmp_path):
    old, new = build(APART, steps=1), build(FUSED)
    for state in (old, new):
        state["model"].out.register_buffer("mask", torch.ones(4, 4))
    torch.save(as_dicts(old), tmp_path / "saved")
    with pytest.raises(StateMismatchError, match=r"without names.*exclude='optimizer'"):
        xla_dcp.restore(as_dicts(new), tmp_path / "saved", layout=RULES)
    xla_dcp.restore(as_dicts(new), tmp_path / "saved", layout=RULES, exclude="optimizer")
    assert_holds(new["model"].out.weight, old["model"].out.weight.detach().T)
    with pytest.warns(CheckpointWarning, match="in the order of the state"):
        xla_dcp.restore(new, tmp_path / "saved", layout=RULES)
    assert_follows(new, old)


@pytest.mark.filterwarnings("ignore:'optimizer' was saved without names")
@pytest.mark.parametrize("fuses", [False, True])
def test_without_names_the_order_of_the_optimizer_in_the_state_counts(tmp_path, fuses):
    def backwards(model):
        return [
            {"params": list(model.parameters())[:2][::-1]},
            {"params": list(model.parameters())[2:]},
        ]

    twins = {"a": (4, 4), "b": (4, 4)}
    old = build(twins | APART, steps=2, groups=backwards)
    new = build(twins | (FUSED if fuses else APART), groups=backwards)
    torch.save({"ema": old["model"].state_dict(), **as_dicts(old)}, tmp_path / "saved")
    xla_dcp.restore(new, tmp_path / "saved", layout=RULES if fuses else RULES[1:])
    for name in twins:
        assert_same(*(x["optimizer"].state[getattr(x["model"], name).weight] for x in (new, old)))
    moments = [x["optimizer"].state[x["model"].out.weight]["exp_avg"] for x in (new, old)]
    assert_holds(moments[0], moments[1].T)


def test_names_that_fit_two_modules_need_the_optimizer_to_tell_which(tmp_path):
    old, new = (build(APART, steps=n) | {"ema": build(APART)["model"]} for n in (2, 0))
    saved = {"ema": old["ema"], **by_names({key: old[key] for key in ("model", "optimizer")})}
    xla_dcp.save(saved, tmp_path)
    rule, moment = (
        Transpose("model.out.weight"),
        old["optimizer"].state[old["model"].out.weight]["exp_avg"].clone(),
    )
    with pytest.raises(StateMismatchError, match="fit several modules, which the rules treat"):
        xla_dcp.restore(saved, tmp_path, layout=rule)
    xla_dcp.restore(new, tmp_path, layout=rule)
    assert_holds(new["optimizer"].state[new["model"].out.weight]["exp_avg"], moment.T)
    xla_dcp.restore(saved, tmp_path, layout=Transpose("out.weight"))
    assert_holds(saved["optimizer"]["state"]["out.weight"]["exp_avg"], moment.T)


def test_moments_follow_the_weights_that_rename_puts_in_their_place(tmp_path):
    old, new = build(APART, steps=2), build(FUSED)
    xla_dcp.save(old | {"ema": copy.deepcopy(old["model"])}, tmp_path)
    xla_dcp.restore(new, tmp_path, rename={"ema": "model"}, layout=RULES, strict=False)
    assert_follows(new, old)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("groups", [None, by_decay])
def test_dcps_load_pairs_by_position_in_the_order_of_the_new_model(tmp_path, steps, groups):
    old = build(APART, steps=2, groups=groups)
    new = build(dict(reversed(FUSED.items())), steps=steps, groups=groups)
    xla_dcp.save(old, tmp_path)
    planner = xla_dcp.XLALoadPlanner(layout=RULES)
    with pytest.warns(CheckpointWarning, match="pairs them by position"):
        dcp.load(new, storage_reader=xla_dcp.XLAReader(tmp_path), planner=planner)
    assert_follows(new, old)


def test_the_advised_key_is_the_parameters_number_in_the_new_optimizer(tmp_path):
    old, _, _ = unequal_steps()
    xla_dcp.save(old, tmp_path)
    new = build(dict(reversed(FUSED.items())))
    with pytest.raises(StateMismatchError, match=r"exclude='optimizer.state.2'"):
        xla_dcp.restore(new, tmp_path, layout=RULES)


@pytest.mark.parametrize("saver", SAVERS)
def test_an_optimizer_that_goes_by_name(tmp_path, saver):
    old, new = build(APART, steps=2), build(FUSED)
    SAVERS[saver](by_names(old), tmp_path / "saved")
    xla_dcp.restore(new, tmp_path / "saved", layout=RULES)
    assert_follows(new, old)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("saver", SAVERS)
def test_into_the_dicts_of_get_state_dict(tmp_path, saver, flat):
    old, new = build(APART, steps=2, lr=0.03), build(FUSED)
    SAVERS[saver](by_names(old, flatten_optimizer_state_dict=flat), tmp_path / "saved")
    dicts = by_names(new, flatten_optimizer_state_dict=flat)
    xla_dcp.restore(dicts, tmp_path / "saved", layout=RULES)
    options = stock.StateDictOptions(flatten_optimizer_state_dict=flat)
    stock.set_optimizer_state_dict(*new.values(), dicts["optimizer"], options=options)
    assert_follows(new, old)


def test_rules_come_after_rename_and_look_past_wrappers(tmp_path):
    old, new = build(APART, steps=2), build(FUSED)
    wrapper = nn.Module()
    wrapper._orig_mod = old["model"]
    xla_dcp.save({"net": wrapper, "opt": old["optimizer"]}, tmp_path)
    rules = [Concat(["model.q.{x}", "model.k.{x}"], "model.qk.{x}"), RULES[1]]
    xla_dcp.restore(new, tmp_path, rename={"net": "model", "opt": "optimizer"}, layout=rules)
    assert_follows(new, old)


def test_an_optimizer_that_has_not_stepped(tmp_path):
    old, new = build(APART, lr=0.5), build(FUSED)
    xla_dcp.save(old, tmp_path)
    xla_dcp.restore(new, tmp_path, layout=RULES)
    assert not any(new["optimizer"].state.values())
    assert new["optimizer"].param_groups[0]["lr"] == 0.5


def unequal_steps():
    train(old := build(APART, steps=1), without="k.weight")
    return old, build(FUSED), r"state\.1\.step' is 2.0, but 'optimizer.state.2.step' is 1.0"


def one_without_state():
    train(old := build(APART), without="q.weight")
    return old, build(FUSED), "the parts of 'model.qk.weight' do not all have such state"


def factored():
    old, new = build(APART, torch.optim.Adafactor, 1), build(FUSED, torch.optim.Adafactor)
    return old, new, r"'optimizer.state.\d.(row|col)_var' is \[\d, \d\] for a parameter of \[4, 4\]"


@pytest.mark.parametrize("case", [unequal_steps, one_without_state, factored])
def test_state_that_cannot_follow_names_its_key_and_what_to_exclude(tmp_path, case):
    old, new, message = case()
    xla_dcp.save(old, tmp_path)
    before = {key: x.clone() for key, x in new["model"].state_dict().items()}
    with pytest.raises(StateMismatchError, match=message) as caught:
        xla_dcp.restore(new, tmp_path, layout=RULES)
    assert_same(dict(new["model"].state_dict()), before)
    with pytest.raises(StateMismatchError, match="use keys= to leave out"):
        xla_dcp.load(tmp_path, layout=RULES)
    assert list(xla_dcp.load(tmp_path, layout=RULES, keys="model")["model"]) == list(before)
    advised = [
        line.split("exclude='")[1].split("'")[0]
        for line in str(caught.value).splitlines()
        if "exclude='" in line
    ]
    xla_dcp.restore(new, tmp_path, layout=RULES, exclude=advised)
    states = [x["optimizer"].state for x in (new, old)]
    assert not states[0][new["model"].qk.weight]
    assert_same(states[0][new["model"].embed.weight], states[1][old["model"].embed.weight])
    xla_dcp.restore({"model": new["model"]}, tmp_path, layout=RULES)


def test_a_history_over_all_parameters_cannot_follow(tmp_path):
    old, new = (build(APART, torch.optim.LBFGS, max_iter=2) for _ in range(2))

    def closure():
        old["optimizer"].zero_grad()
        (loss := sum(p.square().sum() for p in old["model"].parameters())).backward()
        return loss

    old["optimizer"].step(closure)
    xla_dcp.save(old, tmp_path)
    with pytest.raises(StateMismatchError, match="belongs to no one parameter"):
        xla_dcp.restore(new, tmp_path, layout=[Transpose("out.weight")])


def test_joining_parameters_of_different_groups_warns(tmp_path):
    def each_alone(model):
        return [{"params": [p], "lr": 0.1 * (n + 1)} for n, p in enumerate(model.parameters())]

    old = build({"0": (), "1": ()}, steps=3, groups=each_alone)
    new = build({"all": (2,)})
    xla_dcp.save(old, tmp_path)
    with pytest.warns(CheckpointWarning, match="join parameters from different groups"):
        xla_dcp.restore(new, tmp_path, layout=Stack("{i}.weight", "all.weight"))
    (state,), parts = new["optimizer"].state.values(), list(old["optimizer"].state.values())
    assert_holds(state["exp_avg"], torch.stack([one["exp_avg"] for one in parts]))
    assert_holds(state["step"], torch.tensor(3.0))


@pytest.mark.parametrize("steps", [0, 1], ids=["fresh", "in place"])
def test_a_tied_vocabulary_grows_and_its_moments_are_zero_there(tmp_path, steps):
    def tied(words, steps):
        model = nn.ModuleDict({"embed": nn.Embedding(words, 4), "head": nn.Linear(4, words, False)})
        model["head"].weight = model["embed"].weight
        train(state := {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, steps)
        return state, model["embed"].weight

    (old, saved), (new, weight) = tied(5, 2), tied(8, steps)
    rest = weight[5:].detach().clone()
    xla_dcp.save(old, tmp_path)
    xla_dcp.restore(new, tmp_path, layout=[Resize("embed.weight")])
    assert_holds(weight, torch.cat([saved.detach(), rest]))
    moment = old["optimizer"].state[saved]["exp_avg"]
    assert_holds(new["optimizer"].state[weight]["exp_avg"], torch.cat([moment, torch.zeros(3, 4)]))
    train(new)
    xla_dcp.restore(dicts := as_dicts(new), tmp_path, layout=[Resize("embed.weight")])
    assert not dicts["optimizer"]["state"][0]["exp_avg"][5:].any()
    for key in ("model.embed.weight", "model.head.weight"):
        model = copy.deepcopy(new["model"]).to("meta")
        model["head"].weight = model["embed"].weight
        init = lambda name, _, key=key: torch.ones(8, 4) if name == key else None  # noqa: E731
        xla_dcp.restore({"model": model}, tmp_path, layout=Resize("embed.weight"), init=init)
        assert_holds(model["head"].weight, torch.cat([saved.detach(), torch.ones(3, 4)]))
    loaded = xla_dcp.load(tmp_path, layout=[Resize("embed.weight", size=8)])["model"]
    assert loaded["head.weight"] is loaded["embed.weight"]


def test_a_loaded_state_dict_is_whole_and_warns_that_torch_pairs_by_position(tmp_path):
    old, new = build(FUSED, steps=2), build(APART)
    xla_dcp.save(old, tmp_path)
    rules = [Split("qk.weight", ["q.weight", "k.weight"], sizes=[4, 2]), RULES[1]]
    with pytest.warns(CheckpointWarning, match="pairs them by position"):
        loaded = xla_dcp.load(tmp_path, layout=rules)
    for name, one in new.items():
        one.load_state_dict(loaded[name])
    assert_follows(old, new)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        xla_dcp.load(tmp_path, layout=rules[1:])


def _stages(rank, uri):
    torch.manual_seed(0)
    shapes = [{"embed": (5, 4), "qk": (6, 4)}, {"out": (4, 4), "last_qk": (3, 4)}]
    xla_dcp.save(old := build(shapes[rank], steps=2), uri)
    new = build(
        [
            {"embed": (5, 4), "q": (4, 4), "k": (2, 4)},
            {"out": (4, 4), "last_q": (1, 4), "last_k": (2, 4)},
        ][rank]
    )
    rules = [Split(f"{x}qk.weight", [f"{x}q.weight", f"{x}k.weight"]) for x in ("", "last_")]
    xla_dcp.restore(new, uri, layout=rules, read_once=True)
    moments = [
        [x["optimizer"].state[p]["exp_avg"] for p in x["model"].parameters()] for x in (old, new)
    ]
    assert_holds(torch.cat(moments[1]), torch.cat(moments[0]))
    with pytest.raises(xla_dcp.CheckpointError, match="rank 1 has other layout rules"):
        xla_dcp.restore(new, uri, layout=None if rank else rules)


def test_pipeline_stages_each_tell_the_sizes_of_their_own_tensors(workers, tmp_path):
    workers.run(2, _stages, str(tmp_path))
