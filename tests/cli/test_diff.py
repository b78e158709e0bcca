import argparse
import math

import numpy as np
import pytest
import torch

import xla_dcp
from tests.cli.files import Custom, flip_inside, stock_save
from tests.support.tensors import noise
from xla_dcp.tools.diff import are_same


@pytest.fixture
def differences(cli, tmp_path):
    def run(a, b, *flags):
        xla_dcp.save(a, tmp_path / "a")
        xla_dcp.save(b, tmp_path / "b")
        outcome = cli("diff", tmp_path / "a", tmp_path / "b", "--json", *flags)
        assert outcome.status == (not outcome.json["same"])
        return {found.pop("key"): found for found in outcome.json["differences"]}

    return run


def test_formats_and_chunks_do_not_matter(cli, saved, state, tmp_path):
    xla_dcp.save(state, tmp_path / "small", memory_limit=8 << 20)
    torch.save(state, tmp_path / "old.pt")
    stock_save({"model": state["model"]}, tmp_path / "stock")
    for other in ("small", "old.pt"):
        assert cli("diff", saved, tmp_path / other, expect=0).out == "no difference in 14 keys\n"
    cli("diff", tmp_path / "stock", saved, "--key", "model", "--memory-limit", "1MB", expect=0)


def test_keys_kinds_shapes_and_dtypes(differences, cli, tmp_path):
    one = torch.ones(2, 3)
    a = {"same": one, "gone": one, "shape": one, "dtype": one, "kind": one, "hollow": []}
    b = {**a, "shape": one.t(), "dtype": one.half(), "kind": 1, "new": {}, "hollow": [1]}
    del b["gone"]
    assert {key: found["kind"] for key, found in differences(a, b).items()} == {
        "gone": "only_in_a",
        "shape": "shape",
        "dtype": "dtype",
        "kind": "kind",
        "hollow": "values",
        "new": "only_in_b",
    }
    out = cli("diff", tmp_path / "a", tmp_path / "b", expect=1).out
    assert "shape [2, 3] in A, [3, 2] in B" in out and "differences in 6 of 7 keys" in out


def test_elements_are_counted_across_bands(differences):
    a = torch.zeros(1500, 1000)
    b = a.clone()
    b[0, 0], b[700, 5], b[-1, -1] = 0.25, -3, -0.0
    found = differences({"w": a}, {"w": b}, "--memory-limit", "8MiB")["w"]
    assert (found["elements"], found["largest"]) == (3, 3.0)
    assert found["detail"] == "3 of 1,500,000 elements differ, by up to 3"


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex128]
)
def test_one_bit_in_any_dtype(differences, dtype):
    a = noise((9, 5), dtype)
    b = a.clone()
    b.view(torch.uint8)[4, 2] ^= 1
    found = differences({"same": a, "w": a.clone()}, {"same": a, "w": b})
    assert (list(found), found["w"]["elements"]) == (["w"], 1)


def test_a_nan_has_no_distance(differences):
    found = differences({"w": torch.tensor(math.nan)}, {"w": torch.tensor(1.0)})["w"]
    assert (found["elements"], found["largest"]) == (1, None)


def test_values_by_type_and_bits(differences):
    text = "shared " * 2
    same = {
        "nan": (math.nan, math.nan),
        "set": ({1, 9}, {9, 1}),
        "memo": (argparse.Namespace(a=text, b=text), argparse.Namespace(a=text, b="".join(text))),
        "view": ((torch.arange(4)[:2],), (torch.arange(2),)),
    }
    changed = {
        "bool": (1, True),
        "zero": (0.0, -0.0),
        "array": (np.arange(3), np.array([0, 1, 3])),
        "inner": ((torch.ones(2),), (torch.zeros(2),)),
        "object": (argparse.Namespace(a=1), argparse.Namespace(a=2)),
        "own": (xla_dcp.PerRank(1), xla_dcp.PerRank(2)),
    }
    found = differences(*({key: pair[n] for key, pair in (same | changed).items()} for n in (0, 1)))
    assert list(found) == list(changed)
    assert found["own"]["detail"] == "on rank 0, 1 in A, 2 in B"


@pytest.mark.filterwarnings("ignore::xla_dcp.CheckpointWarning")
def test_untrusted_values_are_opened_only_on_request(differences):
    loads, a, b = Custom.loads, {"x": Custom(1), "y": Custom(1)}, {"x": Custom(1), "y": Custom(2)}
    assert {key: found["kind"] for key, found in differences(a, b).items()} == {"y": "unreadable"}
    assert Custom.loads == loads
    assert differences(a, b, "--trusted")["y"]["kind"] == "values"


def test_wrappers_are_looked_past(differences):
    a = {"_orig_module.w": torch.ones(1), "_orig_module.v": torch.ones(1)}
    found = differences(a, {"w": torch.ones(1), "v": torch.zeros(1)})
    assert {key: one["kind"] for key, one in found.items()} == {"_orig_module.v": "values"}


def test_a_key_on_one_side_is_a_difference_and_on_neither_a_mistake(differences, cli, tmp_path):
    assert list(differences({"a": 1, "c": 1}, {"b": 1}, "--key", "b")) == ["b"]
    cli("diff", tmp_path / "a", tmp_path / "b", "--key", "z").refused("matches 'z'")


def test_damage_is_not_taken_for_a_difference(cli, saved, state, tmp_path):
    xla_dcp.save(state, tmp_path / "other")
    flip_inside(saved, state["model"]["up.weight"])
    cli("diff", tmp_path / "other", saved).refused("model.up.weight", status=1)


def test_values_that_cannot_be_saved_again_are_still_compared():
    def two_views(fill):
        floats = torch.full((4,), fill)
        return argparse.Namespace(floats=floats, bits=floats.view(torch.int32))

    assert are_same(two_views(1.0), two_views(1.0))
    assert not are_same(two_views(1.0), two_views(2.0))
