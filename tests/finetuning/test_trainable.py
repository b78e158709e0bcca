import copy
import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import xla_dcp
from tests.finetuning.support import (
    FROZEN,
    RECORD,
    Tuned,
    assert_equal,
    fingerprints,
    state_of,
    train,
    values,
)
from xla_dcp import CheckpointError, CheckpointWarning, StateMismatchError, Trainable


@pytest.fixture
def saved(tmp_path):
    state = train(state_of(Tuned()), 2)
    xla_dcp.save(state, tmp_path)
    return state["model"].module


def test_a_checkpoint_has_the_modules_own_keys_without_the_frozen_ones(saved, tmp_path):
    stored = xla_dcp.load(tmp_path)["model"]
    assert set(json.loads(stored.pop(RECORD))["weights"]) == FROZEN
    assert_equal(stored, {k: x for k, x in saved.state_dict().items() if k not in FROZEN})


@pytest.mark.parametrize("blocking", [True, False])
def test_a_managers_run_resumes_as_if_it_never_stopped(tmp_path, blocking):
    for life in range(3):
        state = state_of(Tuned(adapter=life))
        with xla_dcp.CheckpointManager(tmp_path, every=1, blocking=blocking) as manager:
            done = manager.restore(state) or 0
            for step in (done + 1, done + 2):
                manager.save(step, train(state))
    assert_equal(values(state["model"].module), values(train(state_of(Tuned()), 6)["model"].module))
    assert set(fingerprints(tmp_path / "6")) == FROZEN
    refusal = pytest.raises(StateMismatchError, match="6 was saved on another base")
    with xla_dcp.CheckpointManager(tmp_path) as manager, refusal:
        manager.restore(state_of(Tuned(base=1)))


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"optional": "model"}])
@pytest.mark.parametrize("wrap", [Trainable, lambda model: model])
def test_another_base_is_refused_before_anything_changes(saved, tmp_path, wrap, options):
    model = Tuned(adapter=1)
    model.body.weight[3, 4] += 1e-6
    state, before = state_of(model) | {"model": wrap(model)}, values(model)
    with pytest.raises(StateMismatchError, match=r"another base.*1 of 5.*'model.body.weight'"):
        xla_dcp.restore(state, tmp_path, **options)
    assert_equal(values(model), before)
    assert not state["optimizer"].state


@pytest.mark.parametrize("exclude", [f"*{RECORD}", ["model.body", "model.embed"]])
def test_excluded_fingerprints_are_not_compared(saved, tmp_path, exclude):
    model = Tuned(base=1, adapter=1)
    report = xla_dcp.restore(state_of(model), tmp_path, exclude=exclude)
    assert torch.equal(model.up.weight, saved.up.weight)
    assert torch.equal(model.body.weight, Tuned(base=1).body.weight)
    assert report.skipped and not (report.missing or report.unexpected)


def checkpointed(model):
    model.body = checkpoint_wrapper(model.body)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("wrap", [lambda model: model, compiled, checkpointed])
def test_wrappers_may_come_and_go(saved, tmp_path, wrap):
    model = Tuned(adapter=1)
    state = state_of(wrap(model))
    assert xla_dcp.restore(state, tmp_path).skipped == []
    xla_dcp.save(state, tmp_path)
    assert len(fingerprints(tmp_path)) == len(FROZEN)
    xla_dcp.restore({"model": (bare := Tuned(adapter=2))}, tmp_path)
    assert_equal(values(bare), values(saved))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore({"model": wrap(Tuned(base=1))}, tmp_path)


def test_fingerprints_follow_a_rename(saved, tmp_path):
    xla_dcp.restore({"net": (model := Tuned(adapter=1))}, tmp_path, rename={"model": "net"})
    assert_equal(values(model), values(saved))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore({"net": Tuned(base=1)}, tmp_path, rename={"model": "net"})


def test_a_trainable_may_be_the_whole_state(tmp_path):
    xla_dcp.save(Trainable(saved := Tuned()), tmp_path)
    xla_dcp.restore(Trainable(model := Tuned(adapter=1)), tmp_path)
    assert_equal(values(model), values(saved))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore(Trainable(Tuned(base=1)), tmp_path)


def test_frozen_weights_that_only_one_side_has_are_missing_or_unexpected(saved, tmp_path):
    model = Tuned()
    del model.embed
    model.extra = nn.Linear(2, 2, bias=False).requires_grad_(False)
    with pytest.raises(StateMismatchError) as caught:
        xla_dcp.restore({"model": Trainable(model)}, tmp_path)
    assert caught.value.missing == ["model.extra.weight"]
    assert caught.value.unexpected == ["model.embed.weight"]
    optional = ["model.embed", "model.extra"]
    report = xla_dcp.restore({"model": Trainable(model)}, tmp_path, optional=optional)
    assert report.unexpected == ["model.embed.weight"]


def test_the_rest_of_a_state_restores_without_the_model(tmp_path):
    xla_dcp.save({"model": Trainable(Tuned()), "step": 5}, tmp_path)
    report = xla_dcp.restore(state := {"step": 0}, tmp_path)
    assert state["step"] == 5 and "model.body.weight" in report.skipped
    xla_dcp.restore(loaded := xla_dcp.load(tmp_path), tmp_path)
    assert RECORD in loaded["model"]


def test_moments_follow_their_names_into_another_order(tmp_path):
    def build(order):
        model = Tuned()
        return state_of(model) | {"optimizer": torch.optim.AdamW([*model.parameters()][::order])}

    xla_dcp.save(first := train(build(1)), tmp_path)
    xla_dcp.restore(second := build(-1), tmp_path)
    assert_equal(*(values(train(state, 2)["model"].module) for state in (first, second)))


def test_frozen_parameters_may_join_and_leave_the_optimizer(saved, tmp_path):
    model = Tuned(adapter=1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    first = {"model": Trainable(model), "optimizer": torch.optim.AdamW(trained)}
    xla_dcp.restore(first, tmp_path)
    xla_dcp.save(first, tmp_path)
    xla_dcp.restore(second := state_of(Tuned(adapter=2)), tmp_path)
    assert_equal(values(train(second)["model"].module), values(train(first)["model"].module))


def test_a_weight_that_is_unfrozen_for_the_resumed_run_is_checked_then_saved(saved, tmp_path):
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore(state_of(Tuned(base=1).requires_grad_()), tmp_path)
    (model := Tuned()).body.requires_grad_()
    xla_dcp.restore(state := state_of(model), tmp_path)
    xla_dcp.save(train(state), tmp_path)
    assert torch.equal(xla_dcp.load(tmp_path)["model"]["body.weight"], model.body.weight)


@pytest.mark.parametrize("sign", ["saved", "restored", "moments"])
def test_a_weight_that_was_trained_and_then_frozen_is_not_lost(saved, tmp_path, sign):
    model = saved if sign == "saved" else Tuned()
    state = train(state_of(model)) if sign == "moments" else {"model": Trainable(model)}
    model.up.requires_grad_(False)
    if sign == "restored":
        xla_dcp.restore(state, tmp_path)
    xla_dcp.save(state, tmp_path)
    xla_dcp.restore({"model": (resumed := Tuned(adapter=1))}, tmp_path)
    assert_equal(values(resumed), values(model))
    assert set(fingerprints(tmp_path)) == FROZEN


def test_a_whole_checkpoint_becomes_the_base_with_no_warning(saved, tmp_path):
    xla_dcp.save({"model": (other := Tuned(base=1))}, tmp_path / "whole")
    xla_dcp.restore(state := {"model": Trainable(saved)}, tmp_path / "whole")
    assert_equal(values(saved), values(other))
    xla_dcp.save(state, tmp_path)
    assert set(fingerprints(tmp_path)) == FROZEN
    xla_dcp.restore({"model": other}, tmp_path)


def test_keep_saves_frozen_weights_and_what_is_tied_to_them(tmp_path):
    model = Tuned()
    model.head = nn.Linear(10, 11, bias=False)
    model.head.weight = model.embed.weight
    xla_dcp.save({"model": Trainable(model)}, tmp_path)
    assert fingerprints(tmp_path)["head.weight"] == fingerprints(tmp_path)["embed.weight"]
    xla_dcp.save({"model": Trainable(model, keep="head")}, tmp_path)
    assert set(fingerprints(tmp_path)) == FROZEN - {"embed.weight"}
    with pytest.raises(CheckpointError, match="keep= has 'haed', which matches no key"):
        xla_dcp.save({"model": Trainable(model, keep="haed")}, tmp_path)


def test_a_frozen_weight_is_not_overwritten_through_a_new_tie(tmp_path):
    model = Tuned()
    model.head = nn.Linear(10, 11, bias=False)
    xla_dcp.save({"model": Trainable(model)}, tmp_path)
    model.head.weight = model.embed.weight
    with pytest.raises(StateMismatchError, match=r"'model.embed.weight' was frozen.*now tied"):
        xla_dcp.restore({"model": model}, tmp_path)


def test_the_adapter_may_be_on_meta_but_not_the_base(saved, tmp_path):
    model = Tuned()
    model.up.to("meta")
    xla_dcp.restore(state_of(model), tmp_path, device="cpu")
    assert_equal(values(model), values(saved))
    model.body.to("meta")
    for call in (xla_dcp.save, xla_dcp.restore):
        with pytest.raises(CheckpointError, match=r"body.weight.* on meta.*Load the base"):
            call(state_of(model), tmp_path)


class Wrapping:
    def __init__(self, model):
        self.model = Trainable(model)

    def state_dict(self):
        return {"net": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["net"])


def through_dcp(save, writing, reading):
    def saving(state, uri):
        result = save(state, storage_writer=xla_dcp.XLAWriter(uri), planner=writing())
        return result.result() if save is dcp.async_save else result

    return saving, lambda state, uri: dcp.load(
        state, storage_reader=xla_dcp.XLAReader(uri), planner=reading()
    )


OURS, DEFAULTS = (xla_dcp.XLASavePlanner, xla_dcp.XLALoadPlanner), (lambda: None, lambda: None)
ROUTES = {
    "async_save": (lambda state, uri: xla_dcp.async_save(state, uri).result(), xla_dcp.restore),
    "dcp": through_dcp(dcp.save, *DEFAULTS),
    "dcp in the background": through_dcp(dcp.async_save, *DEFAULTS),
    "our planners": through_dcp(dcp.save, *OURS),
    "our planners in the background": through_dcp(dcp.async_save, *OURS),
}


@pytest.mark.parametrize("wrap", [Trainable, Wrapping])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_checks_the_base_first(tmp_path, route, wrap):
    save, restore = ROUTES[route]
    saved = train(state_of(Tuned()))["model"].module
    save({"model": wrap(saved)}, tmp_path)
    assert not any("body" in key for key in xla_dcp.load(tmp_path, device="meta")["model"])
    before = values(other := Tuned(base=1, adapter=1))
    with pytest.raises((StateMismatchError, dcp.CheckpointException), match="another base"):
        restore({"model": wrap(other)}, tmp_path)
    assert_equal(values(other), before)
    restore({"model": wrap(model := Tuned(adapter=1))}, tmp_path)
    assert_equal(values(model), values(saved))


def test_a_weight_frozen_since_the_save_is_restored_or_refused_by_the_planner(saved, tmp_path):
    (model := Tuned(adapter=1)).up.requires_grad_(False)
    with pytest.raises(dcp.CheckpointException, match=r"'up.weight'.*use xla_dcp.restore"):
        ROUTES["dcp"][1]({"model": Trainable(model)}, tmp_path)
    ROUTES["our planners"][1]({"model": Trainable(model)}, tmp_path)
    assert_equal(values(model), values(saved))


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("carry", [through_torch_save, copy.deepcopy, lambda state: state])
def test_its_state_dict_works_without_the_library(saved, carry):
    state = carry(Trainable(saved).state_dict())
    before = values(other := Tuned(base=1, adapter=1))
    with pytest.raises(StateMismatchError, match="another base"):
        Trainable(other).load_state_dict(state)
    assert_equal(values(other), before)
    Trainable(model := Tuned(adapter=1)).load_state_dict(state)
    assert_equal(values(model), values(saved))


def test_stock_dcp_and_the_library_read_each_others(saved, tmp_path):
    dcp.load({"model": Trainable(model := Tuned(adapter=1))}, checkpoint_id=tmp_path)
    dcp.save({"model": Trainable(model)}, checkpoint_id=tmp_path / "stock")
    xla_dcp.restore({"model": (again := Tuned(adapter=2))}, tmp_path / "stock")
    assert_equal(values(again), values(saved))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore({"model": Tuned(base=1)}, tmp_path / "stock")


WRITES = {
    "load_state_dict": lambda model, new: model.body.load_state_dict({"weight": new}, strict=False),
    "assign": lambda model, new: model.body.load_state_dict({"weight": new}, False, assign=True),
    "through data": lambda model, new: model.body.weight.data.copy_(new),
    "to data": lambda model, new: setattr(model.body.weight, "data", new),
    "one element": lambda model, new: model.body.weight[2, 3].add_(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_frozen_weight_that_changes_after_a_save_is_saved_from_then_on(saved, tmp_path, write):
    state = {"model": Trainable(saved)}
    WRITES[write](saved, Tuned(base=1).body.weight.detach())
    with pytest.warns(CheckpointWarning, match=r"frozen 'body.weight' changed.*from now on"):
        xla_dcp.save(state, tmp_path / "first")
    xla_dcp.save(state, tmp_path / "second")
    for name in ("first", "second"):
        xla_dcp.restore({"model": (resumed := Tuned())}, tmp_path / name)
        assert_equal(values(resumed), values(saved))


def test_under_dcps_planner_such_a_weight_is_saved_from_the_next_time(saved, tmp_path):
    saved.body.weight[2, 3].add_(1)
    with pytest.warns(CheckpointWarning, match="Later checkpoints hold their values"):
        dcp.save({"model": Trainable(saved)}, storage_writer=xla_dcp.XLAWriter(tmp_path))
    with pytest.raises(StateMismatchError, match="another base"):
        xla_dcp.restore({"model": Tuned()}, tmp_path)
    dcp.save({"model": Trainable(saved)}, storage_writer=xla_dcp.XLAWriter(tmp_path))
    xla_dcp.restore({"model": (resumed := Tuned())}, tmp_path)
    assert_equal(values(resumed), values(saved))


def test_a_module_with_nothing_to_save_is_warned_of(tmp_path):
    with pytest.warns(CheckpointWarning, match="holds none of them"):
        xla_dcp.save({"model": Trainable(Tuned().requires_grad_(False))}, tmp_path)


def test_the_base_may_be_loaded_after_the_wrapper_is_made(saved, tmp_path):
    state = {"model": Trainable(model := Tuned(base=1).to("meta"))}
    model.load_state_dict(Tuned().state_dict(), assign=True)
    xla_dcp.save(state, tmp_path / "late")
    assert fingerprints(tmp_path / "late") == fingerprints(tmp_path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"scheme": 2, "weights": {"w": [1]}}', "newer release"),
        ('{"scheme": 1, "weights": {"w": [1]}}', "not a record of fingerprints"),
        ("{", "not a record of fingerprints"),
        (torch.ones(2), "not a record of fingerprints"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(tmp_path, record, message):
    xla_dcp.save({"model": {RECORD: record}}, tmp_path)
    with pytest.raises(CheckpointError, match=message):
        xla_dcp.restore({"model": Tuned()}, tmp_path, strict=False)


def test_it_takes_only_a_module():
    with pytest.raises(CheckpointError, match="takes a module, not a OrderedDict"):
        Trainable(Tuned().state_dict())
