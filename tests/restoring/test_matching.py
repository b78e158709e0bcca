"""States that differ from the checkpoint, in keys, shapes or dtypes."""

import pytest
import torch
from torch import nn

import xla_dcp
from tests.support import models
from tests.support.routes import ROUTES, load_by, raises_by, save_by
from tests.support.tensors import assert_holds, assert_same, noise
from xla_dcp import CheckpointWarning, StateMismatchError


@pytest.mark.parametrize("value", [torch.ones(2), 1])
@pytest.mark.parametrize(
    "wrap", [lambda part: part, lambda part: {"m": part}], ids=["top", "nested"]
)
def test_strict_names_both_sides_and_lenient_returns_them(tmp_path, value, wrap):
    xla_dcp.save(wrap({"a": torch.ones(2), "b": value}), tmp_path)
    part = {"a": torch.zeros(2), "c": value}
    with pytest.raises(StateMismatchError, match=r"(?s)missing.*c'.*unexpected.*b'"):
        xla_dcp.restore(wrap(part), tmp_path)
    assert part["a"].sum() == 0
    report = xla_dcp.restore(wrap(part), tmp_path, strict=False)
    assert [[key[-1] for key in keys] for keys in (report.missing, report.unexpected)] == [
        ["c"],
        ["b"],
    ]
    assert part["a"].sum() == 2


def test_every_difference_is_listed_at_once_with_near_matches(tmp_path):
    xla_dcp.save(
        {"m": {"layer.weight": torch.ones(2), "x": torch.ones(2), "y": torch.ones(3), "n": 1}},
        tmp_path,
    )
    target = {
        "layers.weight": torch.ones(2),
        "x": torch.ones(5),
        "y": torch.ones(3).int(),
        "n": torch.ones(1),
    }
    with pytest.raises(StateMismatchError) as caught:
        xla_dcp.restore({"m": target}, tmp_path)
    for text in (
        "'m.layers.weight' is close to the saved 'm.layer.weight'",
        "'m.x' was saved as [2], but is [5]",
        "'m.y' was saved as float32, which int32 cannot hold",
        "'m.n' is a tensor, but was not saved as one",
    ):
        assert text in str(caught.value)
    assert (caught.value.missing, caught.value.unexpected) == (
        ["m.layers.weight"],
        ["m.layer.weight"],
    )


def test_whole_entries_may_be_left_out_but_not_a_models_weights(tmp_path):
    model = models.net()
    xla_dcp.save({"model": model, "step": 4, "ema": {"w": torch.ones(1)}}, tmp_path / "a")
    report = xla_dcp.restore({"model": models.net(1)}, tmp_path / "a")
    assert (report.missing, report.unexpected, report.skipped) == ([], [], ["step", "ema.w"])
    xla_dcp.save(model.state_dict(), tmp_path / "b")
    del model.unused
    for target in (model, model.state_dict()):
        with pytest.raises(StateMismatchError, match=r"unexpected.*unused\.weight"):
            xla_dcp.restore(target, tmp_path / "b")


@pytest.mark.parametrize("target", [{}, {"other": torch.ones(1)}, {"model": nn.ReLU()}])
def test_a_restore_that_matches_nothing_is_always_an_error(tmp_path, target):
    xla_dcp.save({"model": nn.Linear(1, 1)}, tmp_path)
    with pytest.raises(StateMismatchError, match=r"(?s)nothing in common.*model\.weight"):
        xla_dcp.restore(target, tmp_path, strict=False)


@pytest.mark.parametrize("route", ROUTES)
def test_rounding_warns_once_and_truncating_fails(tmp_path, route):
    data = torch.randn(5, 3)
    xla_dcp.save({"a": data, "b": data.clone()}, tmp_path)
    with pytest.warns(CheckpointWarning, match="float32 to bfloat16") as caught:
        target = load_by(route, {key: torch.zeros(5, 3).bfloat16() for key in "ab"}, tmp_path)
    assert [w.filename for w in caught if w.category is CheckpointWarning] == [
        load_by.__code__.co_filename
    ]
    assert_holds(target["b"], data.bfloat16())
    target = {"a": torch.zeros(5, 3), "b": torch.zeros(5, 3, dtype=torch.int8)}
    with raises_by(route, StateMismatchError, "'b' was saved as float32, which int8 cannot hold"):
        load_by(route, target, tmp_path)
    assert not target["a"].any()


@pytest.mark.parametrize("route", ROUTES[1:])
def test_containers_come_back_as_saved(tmp_path, route):
    saved = {
        "k": {0: 7},
        "list": [noise((2,), seed=n) for n in range(3)],
        "empty": {},
        "t": (1, noise((2,))),
    }
    save_by(route, saved, tmp_path)
    inside, grown = torch.zeros(2), []
    target = load_by(route, {"k": {0: 0}, "list": grown, "empty": {}, "t": (0, inside)}, tmp_path)
    assert_same(target, saved)
    assert target["list"] is grown
    assert target["t"][1] is inside
    assert_same(load_by(route, {"k": {}, "list": None, "empty": None, "t": ()}, tmp_path), saved)


def test_the_default_planner_keeps_integer_keys_too(tmp_path):
    save_by(ROUTES[0], {"k": {0: 7}}, tmp_path)
    assert load_by(ROUTES[0], {"k": {0: 0}}, tmp_path) == {"k": {0: 7}}


WRAPPERS = [
    "_orig_module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "module",
]


def wrapped(name, seed):
    model = models.net(seed)
    model.up = nn.ModuleDict({name: model.up})
    return nn.ModuleDict({name: model})


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_are_matched_across_in_both_directions(tmp_path, name):
    expected = list(models.net().state_dict().values())
    for source, target in [(wrapped(name, 0), models.net(1)), (models.net(), wrapped(name, 1))]:
        xla_dcp.save({"model": source}, tmp_path)
        xla_dcp.restore({"model": target}, tmp_path)
        assert_same(list(target.state_dict().values()), expected)


def test_real_wrappers(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    xla_dcp.save({"model": models.net()}, tmp_path)
    inner = models.net(1)
    inner.up = checkpoint_wrapper(inner.up)
    xla_dcp.restore({"model": torch.compile(inner, backend="eager")}, tmp_path)
    assert_same(list(inner.parameters()), list(models.net().parameters()))


def test_a_submodule_that_is_really_called_module_is_not_mistaken_for_ddp(tmp_path):
    xla_dcp.save({"m": {"w": torch.ones(1), "module.w": torch.full((1,), 2.0)}}, tmp_path)
    xla_dcp.restore({"m": (both := {"module.w": torch.zeros(1), "w": torch.zeros(1)})}, tmp_path)
    assert (both["w"], both["module.w"]) == (1, 2)
    xla_dcp.save({"m": {"w": torch.ones(1)}}, tmp_path)
    with pytest.raises(StateMismatchError, match=r"both 'm\.module\.w' and 'm\.w' match"):
        xla_dcp.restore({"m": both}, tmp_path)


@pytest.mark.parametrize(
    "rename",
    [
        {"net": "model", "net.0": "model.up"},
        {"net.0.": "model.up."},
        lambda key: key.replace("net.0", "model.up"),
    ],
)
def test_rename_maps_saved_keys_to_the_states(tmp_path, rename):
    source, target = nn.Sequential(nn.Linear(2, 3)), nn.ModuleDict({"up": nn.Linear(2, 3)})
    xla_dcp.save({"net": source}, tmp_path)
    xla_dcp.restore({"model": target}, tmp_path, rename=rename)
    assert_same(list(target.parameters()), list(source.parameters()))


@pytest.mark.parametrize("route", ROUTES)
def test_a_tied_target_needs_saved_values_that_agree(tmp_path, route):
    source = models.net(tied=False)
    save_by(route, {"model": source}, tmp_path)
    with raises_by(route, StateMismatchError, "are one tensor in the state, but hold different"):
        load_by(route, {"model": models.net(1)}, tmp_path)
    source.head.weight.data.copy_(source.embed.weight)
    save_by(route, {"model": source}, tmp_path)
    target = load_by(route, {"model": models.net(1)}, tmp_path)["model"]
    assert_same(target.state_dict(), source.state_dict())


def test_a_tied_key_that_the_checkpoint_lacks_is_not_missing(tmp_path):
    saved = models.net().state_dict()
    del saved["head.weight"]
    xla_dcp.save(saved, tmp_path)
    xla_dcp.restore(target := models.net(1), tmp_path)
    assert_same(target.state_dict(), models.net().state_dict())


def test_extra_state_and_load_hooks_run(tmp_path):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    source, target, calls = Scaled(1, 1), Scaled(1, 1), []
    source.extra, target.extra = {"scale": 2, "history": [1, 2]}, None
    target.register_load_state_dict_post_hook(lambda module, _: calls.append(module.weight.item()))
    xla_dcp.save(source, tmp_path)
    xla_dcp.restore(target, tmp_path)
    assert (target.extra, calls) == (source.extra, [source.weight.item()])
