"""Names, sizes and refusals, and the calls that take `layout=`."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import xla_dcp
from tests.support import counting, xla
from tests.support.tensors import assert_holds, assert_same, noise
from xla_dcp import CheckpointError, CheckpointWarning, CorruptCheckpointError, StateMismatchError
from xla_dcp.layout import Concat, Rename, Resize, Split, Stack, Transpose, Unstack, reverse

A, B = torch.arange(12.0).view(3, 4), -torch.arange(8.0).view(2, 4)
STACK = Stack("layers.{i}.{rest}", "layers.{rest}")


@pytest.fixture
def load(tmp_path):
    def load(saved, *rules):
        xla_dcp.save(saved, tmp_path, overwrite=True)
        return xla_dcp.load(tmp_path, layout=rules)

    return load


def test_a_name_matches_the_end_of_a_key_at_a_dot(load):
    saved = {"a.q.w": A, "seq.w": A, "q.w": A, "q.w.scale": A}
    assert_same(load(saved, Transpose("q.w")), saved | {"a.q.w": A.T, "q.w": A.T})


def test_only_a_last_placeholder_spans_dots_and_only_numbers_count(load):
    saved = {"layers.0.a.w": A, "layers.1.a.w": -A, "layers.norm.w": B, "layers.01.a.w": B}
    stacked = {"layers.a.w": torch.stack([A, -A]), "layers.norm.w": B, "layers.01.a.w": B}
    assert_same(load(saved, STACK), stacked)
    assert_same(load(saved, Transpose("layers.{x}.w")), saved | {"layers.norm.w": B.T})
    saved = {"e10_w": A, **{f"e{n}_w": -A for n in range(10)}}
    assert_same(load(saved, Stack("e{n}_w", "all")), {"all": torch.stack([*[-A] * 10, A])})


def test_names_and_keys_are_plain_text(load):
    saved = {"a[0]*.w": A, "a0.w": A, "{i}.w": B, "x.(.+)\\1\n": B}
    rules = Transpose("a[0]*.w"), Rename("{{i}}.w", "y.w"), Rename("x.{rest}", "z.{rest}")
    assert_same(load(saved, *rules), {"a[0]*.w": A.T, "a0.w": A, "y.w": B, "z.(.+)\\1\n": B})


def test_nested_states_stay_nested_and_flat_ones_flat(load):
    saved = {"layers": [{"q": {"w": A}}, {"q": {"w": -A}}], "step": 3}
    assert_same(load(saved, STACK), {"layers": {"q": {"w": torch.stack([A, -A])}}, "step": 3})
    saved = {"model": {"_orig_mod.layers.a": A, "_orig_mod.layers.b": A, "_orig_mod.head": B}}
    names = [f"_orig_mod.layers.{n}.{x}" for n in range(3) for x in "ab"] + ["_orig_mod.head"]
    assert list(load(saved, *reverse(STACK))["model"]) == names


def test_empty_and_meta_tensors(load):
    saved = {"a": A[:0], "b": B, "m.0": A.to("meta"), "m.1": A.to("meta")}
    loaded = load(
        saved, Concat(["a", "b"], "c"), Split("c", ["d", "e"], 0, [2, 0]), Stack("m.{i}", "m")
    )
    assert (loaded["m"].shape, loaded["m"].is_meta) == ((2, 3, 4), True)
    assert_same([loaded["d"], loaded["e"]], [B, A[:0]])


def test_sizes_come_from_the_state_through_later_rules(tmp_path):
    whole = noise((2, 7, 4))
    xla_dcp.save({"model": {"layers.qk": whole}, "ema": {"layers.qk": whole}}, tmp_path)
    state = {
        "model": {
            f"layers.{n}.{x}": torch.ones(4, size) for n in "01" for x, size in [("q", 5), ("k", 2)]
        }
    }
    rules = [Split("qk", ["q", "k"], 1), *reverse(STACK), Transpose("layers.{i}.{x}")]
    with pytest.raises(StateMismatchError, match=r"but is \[4, 5\] in the state"):
        xla_dcp.restore(state, tmp_path, layout=[Split("qk", ["q", "k"], 1, [3, 4]), *rules[1:]])
    report = xla_dcp.restore(state, tmp_path, layout=iter(rules))
    assert_holds(state["model"]["layers.1.k"], whole[1, 5:].T)
    assert set(report.skipped) == {"ema.layers.0.qk", "ema.layers.1.qk"}


MISFITS = [
    (Transpose("a.wieght"), "matches the end of no tensor's key; the closest is 'a.weight'"),
    (Rename("a", "c"), r"so write 'a.{rest}'"),
    (Transpose("step"), "matches the end of no tensor's key"),
    ([Rename("a.weight", "x"), Transpose("a.weight")], "after the rules before it"),
    (Stack("gap.{i}", "gap"), "there is 'gap.2', but no 'gap.1'"),
    (Stack("late.{i}", "late"), "there is 'late.1', but no 'late.0'"),
    (Stack("odd.{i}", "odd"), r"'odd.0' of \[3, 4\] and 'odd.1' of \[2, 4\] cannot be joined"),
    (Concat(["a.weight", "c.weight"], "x"), "there is 'a.weight', but no 'c.weight'"),
    (Concat(["a.weight", "b.weight"], "x", 1), "cannot be joined"),
    (Concat(["a.weight", "b.weight"], "x", 2), "dimension 2 is out of range for 'a.weight'"),
    (Concat(["a.weight", "b.weight"], "x", 0, [2, 3]), r"have the sizes \[3, 2\]"),
    (Concat(["a.weight", "half"], "x"), "'a.weight' is float32, but 'half' is float16"),
    (Concat(["a.weight", "b.weight"], "half"), "'half' would be fed twice"),
    (
        [Rename("a.weight", "x"), Rename("b.weight", "x")],
        "fed twice, from the saved 'a.weight' and",
    ),
    (Split("a.weight", ["x", "y"], 0, [1, 1]), r"sizes \[1, 1\] of 'x', 'y' do not add up"),
    (Split("a.weight", ["b.weight", "half"]), r"sizes \[2, 3\] .* do not add up"),
    (Split("a.weight", ["x", "y"]), "no state has 'x', 'y' to tell their sizes; give sizes="),
    (Split("a.weight", ["half", "x", "y"]), "does not tell how to cut"),
    (Resize("a.weight", size=2), r"would shrink to \[2, 4\]; allow it with shrink=True"),
    ([Resize("a.weight", size=10**8), Unstack("a.weight", "a.{i}")], "more pieces than the limit"),
]


@pytest.mark.parametrize(("rules", "message"), MISFITS)
def test_rules_that_do_not_fit_change_nothing(tmp_path, rules, message):
    saved = {"a.weight": A, "b.weight": B, "half": A.half(), "gap.0": A, "gap.2": A, "late.1": A}
    xla_dcp.save(saved := saved | {"odd.0": A, "odd.1": B, "step": 3}, tmp_path)
    state = {key: x * 0 for key, x in saved.items()}
    with pytest.raises(StateMismatchError, match=message):
        xla_dcp.restore(state, tmp_path, layout=rules, strict=False)
    assert_same(state, {key: x * 0 for key, x in saved.items()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Concat("q.weight", "qkv.weight"), "sources must be a list of different names"),
        (lambda: Split("a", ["b", "b"]), "targets must be a list of different names"),
        (lambda: Split("a", ["b", "c"], sizes=[1]), "one for each name"),
        (lambda: Split("a", ["b", "c"], sizes=[1, -1]), "at least 0"),
        (lambda: Concat(["{x}.q", "{y}.k"], "{x}.qk"), "the same placeholders"),
        (lambda: Stack("layers.{rest}", "layers.{i}.{rest}"), "placeholders and one more"),
        (lambda: Unstack("a", "a.{i}.{j}"), "placeholders and one more"),
        (lambda: Transpose("layers.{}.w"), "write placeholders as"),
        (lambda: Transpose("{a.__class__}"), "write placeholders as"),
        (lambda: Transpose("layers.{i"), "is malformed"),
        (lambda: Transpose("{a}{b}"), "too close to be told apart"),
        (lambda: Transpose(".weight"), "has an empty part"),
        (lambda: Transpose("_orig_mod.w"), "names a wrapper"),
        (lambda: Transpose("w", "0"), "dim0 must be an integer"),
        (lambda: Resize("w", shrink="no"), "True or False"),
        (lambda: reverse([Resize("w")]), "cannot be reversed without loss"),
        (lambda: xla_dcp.load("x", layout=[Transpose]), "takes a list of rules"),
        (lambda: xla_dcp.restore({}, "x", layout="rules.json"), "takes a list of rules"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(make, message):
    with pytest.raises(CheckpointError, match=message):
        make()


def test_shrinking_to_the_state_must_be_allowed(tmp_path):
    xla_dcp.save({"w": A}, tmp_path)
    state = {"w": torch.ones(2, 6)}
    with pytest.raises(StateMismatchError, match="shrink=True"):
        xla_dcp.restore(state, tmp_path, layout=Resize("w"))
    with pytest.raises(StateMismatchError, match=r"saved as \[3, 6\], but is \[2, 6\]"):
        xla_dcp.restore(state, tmp_path, layout=Resize("w", dim=1, shrink=True))
    xla_dcp.restore(state, tmp_path, layout=Resize("w", shrink=True))
    assert_holds(state["w"], torch.cat([A[:2], torch.ones(2, 2)], 1))


def test_the_new_part_of_a_weight_on_meta_comes_from_init(tmp_path):
    xla_dcp.save({"weight": A}, tmp_path)
    model, first = nn.Embedding(5, 4, device="meta"), noise((5, 4))
    xla_dcp.restore(model, tmp_path, layout=Resize("weight"), init=lambda *_: first)
    assert_holds(model.weight, torch.cat([A, first[3:]]))


@pytest.mark.xla
@pytest.mark.parametrize("moves", [False, True])
def test_the_new_part_on_xla_is_not_rounded_to_the_saved_dtype(tmp_path, moves):
    xla_dcp.save({"weight": A.bfloat16()}, tmp_path)
    model, mesh = nn.Embedding(9, 4), xla.mesh((4, 2))
    rest = model.weight[3:].detach().clone()
    options = {"mesh": mesh, "partition": lambda *_: ("a", "b")} if moves else {}
    model = model if moves else xla.shard_module(model.to("xla"), mesh, lambda *_: ("a", "b"))
    with pytest.warns(CheckpointWarning, match="casts"), xla.nothing_compiled():
        xla_dcp.restore(model, tmp_path, layout=Resize("weight"), **options)
    assert model.weight.is_xla
    assert_holds(model.weight, torch.cat([A, rest]))


def test_checksums_cover_a_part_of_a_record(tmp_path):
    xla_dcp.save({"layers.w": noise((4, 64, 64))}, tmp_path)
    (file,) = (path for path in tmp_path.iterdir() if path.stat().st_size > 1 << 16)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match="fails its checksum"):
        xla_dcp.load(tmp_path, layout=[*reverse(STACK), Transpose("w")])


def test_only_the_wanted_part_of_a_stack_is_read(tmp_path):
    xla_dcp.save({"layers.w": (whole := noise((8, 4096, 256)))}, tmp_path)
    with counting.data_reads() as reads:
        loaded = xla_dcp.load(tmp_path, layout=reverse(STACK), keys="layers.3")
    assert_same(loaded, {"layers.3.w": whole[3]})
    assert counting.total(reads) <= 1.25 * whole[3].nbytes


@pytest.mark.xla
def test_columns_of_one_tensor_are_read_together(tmp_path):
    torch.save({"qkv": (whole := noise((1024, 3072)))}, tmp_path / "model.pt")
    state = {key: xla.shard(torch.ones(1024, 1024), xla.mesh((8,)), ("a", None)) for key in "qkv"}
    rule = Split("qkv", list(state), dim=1)
    with counting.data_reads() as reads:
        xla_dcp.restore(state, tmp_path / "model.pt", layout=rule, memory_limit="64MiB")
    assert_holds(state["k"], whole[:, 1024:2048])
    assert counting.total(reads) <= 1.25 * whole.nbytes


def test_the_work_grows_with_the_keys_and_no_faster(tmp_path):
    def calls(count):
        saved = {f"e.{n}.{x}": torch.tensor([n]) for n in range(count) for x in "ab"}
        xla_dcp.save(saved, uri := tmp_path / str(count))
        rules = [Concat([f"e.{n}.a", f"e.{n}.b"], f"e.{n}.c") for n in range(count)]
        rules += [Stack("e.{i}.c", "all"), Unstack("all", "f.{i}")]
        made = []
        sys.setprofile(lambda *_: made.append(None))
        try:
            assert xla_dcp.load(uri, layout=rules)["f.7"].tolist() == [7, 7]
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(400) < 4.4 * calls(100)


def test_dcps_planner(tmp_path):
    xla_dcp.save({"a": A, "b": B}, tmp_path)
    state, planner = (
        {"c": torch.ones(5, 4)},
        xla_dcp.XLALoadPlanner(layout=[Concat(["a", "b"], "c")]),
    )
    dcp.load(state, storage_reader=xla_dcp.XLAReader(tmp_path), planner=planner)
    assert_holds(state["c"], torch.cat([A, B]))


@pytest.mark.parametrize("tier", [False, True])
def test_a_restarted_job_does_not_apply_its_rules_to_its_own_steps(tmp_path, tier):
    square, options = (
        A[:, :3].clone(),
        {"local": tmp_path / "local", "local_every": 1} if tier else {},
    )
    with xla_dcp.CheckpointManager(tmp_path / "run", every=1, **options) as manager:
        manager.save(1, {"w": square})
    for step in (1, 2, 3):
        with xla_dcp.CheckpointManager(tmp_path / "run", every=2, keep=9, **options) as manager:
            state = {"w": torch.ones(3, 3)}
            assert manager.restore(state, layout=[Transpose("w")]) == step
            assert_holds(state["w"], square.T)
            manager.restore(scratch := {"w": torch.ones(3, 3)}, step=1)
            assert_holds(scratch["w"], square)
            manager.restore({"w": torch.ones(3, 3)}, step=step)
            manager.save(step + 1, state, force=not tier)
    with xla_dcp.CheckpointManager(tmp_path / "run") as manager:
        assert manager.restore(state, layout=[Transpose("w")]) == 4
        assert_holds(state["w"], square.T)


def test_a_run_remembers_its_rules_however_the_script_changes(tmp_path):
    square, turn = A[:, :3].clone(), Transpose("w")
    xla_dcp.save({"w": square, "v": square, "embed": A}, tmp_path / "1")

    def job(*rules, words=3):
        state = {"w": torch.ones(3, 3), "v": torch.ones(3, 3), "embed": torch.ones(words, 4)}
        with xla_dcp.CheckpointManager(tmp_path, every=1) as manager:
            step = manager.restore(state, layout=rules)
            manager.restore({"v": torch.ones(3, 3)}, keys="v")
            manager.save(step + 1, state)
        return [torch.equal(state[key], square.T) for key in "wv"]

    assert job(turn) == job(turn) == job() == job(turn) == [True, False]
    assert job(turn, Transpose("v")) == job(Transpose("v"), turn) == [True, True]
    assert (
        job(turn, Resize("embed"), words=4) == job(turn, Resize("embed"), words=5) == [True, True]
    )
    with pytest.warns(CheckpointWarning, match="through other layout rules"):
        assert job(*reverse(turn), words=5) == [False, True]
    assert job(turn, Transpose("v"), Resize("embed"), words=5) == [True, True]
    with pytest.warns(CheckpointWarning, match="is now applied again"):
        xla_dcp.load(xla_dcp.Run(tmp_path).uri(11), layout=turn)
