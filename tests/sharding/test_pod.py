"""Saving and restoring on a pod, whose hosts hold only their own devices' shards."""

import argparse
import collections
import gc
import random
import warnings

import pytest
import torch
import torch.distributed as dist

import xla_dcp
from tests.sharding.test_xla import LAYOUTS, expected_state
from tests.support import counting, models, xla
from tests.support.routes import ROUTES, load_by, save_by, tensor_bytes_by_rank
from tests.support.tensors import assert_holds, assert_same, noise
from xla_dcp import CheckpointError, CheckpointNotFoundError, CheckpointWarning

pytestmark = pytest.mark.xla
FLAG = "XLA_DISABLE_FUNCTIONALIZATION"
either_way = pytest.mark.parametrize("flag", "01", ids=["functional", "not functional"])
TABLE = torch.arange(128.0).reshape(16, 8)


def _order(seed):
    return random.Random(seed).sample(range(8), 8) if seed else None


def _rows(data):
    return xla.shard(data, xla.mesh((8,)), ("a", None))


def _save(rank, route, uri, options, seed):
    mesh = xla.mesh((4, 2), _order(seed))
    state = {k: xla.shard(v, mesh, LAYOUTS[k][1]) for k, v in expected_state(0).items()}
    with xla.nothing_compiled():
        save_by(route, {**state, "step": 7}, uri, storage_options=options)


def _restore(rank, route, uri, options, seed):
    mesh, expected = xla.mesh((2, 4), _order(seed)), expected_state(0)
    state = {k: xla.shard(torch.zeros_like(v), mesh, LAYOUTS[k][1]) for k, v in expected.items()}
    with xla.nothing_compiled():
        loaded = load_by(route, {**state, "step": 0}, uri, storage_options=options)
        made = xla_dcp.load(
            uri, mesh=mesh, partition=lambda key, _: LAYOUTS[key][1], storage_options=options
        )
    for key, value in expected.items():
        assert_holds(state[key], value)
        assert_holds(made[key], value)
    return loaded["step"]


def check_pod(pod, route, uri, options, seed):
    pod.run(4, _save, route, uri, options, seed)
    expected = expected_state(0)
    assert sum(tensor_bytes_by_rank(uri, options)) == sum(t.nbytes for t in expected.values())
    apart = [0, 0, 1, 1, 0, 0, 1, 1]
    assert pod.run(2, _restore, route, uri, options, seed, owners=apart) == [7] * 2
    assert pod.run(3, _restore, route, uri, options, seed) == [7] * 3
    for key, value in xla_dcp.load(uri, keys=list(expected), storage_options=options).items():
        assert_holds(value, expected[key])


@pytest.mark.parametrize(("seed", "route"), list(enumerate(ROUTES[:2])))
def test_four_hosts_save_and_two_three_or_one_restore(pod, tmp_path, route, seed):
    check_pod(pod, route, str(tmp_path), None, seed)


def test_the_same_through_a_bucket_that_fails_now_and_then(pod, gcs):
    gcs.server.inject(0.1, seed=1)
    # An injected stall must end long before the retries do.
    limits = {"xla_dcp_stall_seconds": 1, "xla_dcp_retry_seconds": 60}
    check_pod(pod, "functions", gcs.uri, gcs.options | limits, 3)


def _layers():
    shapes = [(5000, 512), *[(512, 1536), (1536,), (512, 512), (512,)] * 4]
    return {str(number): noise(shape, seed=number) for number, shape in enumerate(shapes)}


def _save_layers(rank, route, uri, spec, seed):
    mesh = xla.mesh((4, 2), _order(seed))
    state = {key: xla.shard(data, mesh, spec[: data.ndim]) for key, data in _layers().items()}
    with xla.nothing_compiled():
        save_by(route, state, uri)


@pytest.mark.parametrize(
    ("route", "spec", "seed"),
    [
        (ROUTES[2], (None, None), 0),
        (ROUTES[2], (None, "b"), 1),
        (ROUTES[0], ("a", None), 2),
    ],
)
def test_replicated_weights_are_stored_once_in_even_shares(pod, tmp_path, route, spec, seed):
    pod.run(4, _save_layers, route, tmp_path, spec, seed)
    shares, expected = tensor_bytes_by_rank(tmp_path), _layers()
    assert sum(shares) == sum(tensor.nbytes for tensor in expected.values())
    assert max(shares) <= 1.15 * sum(shares) / 4
    for key, value in xla_dcp.load(tmp_path).items():
        assert_holds(value, expected[key])


def _bytes_read(rank, uri, spec):
    data, mesh = noise((4096, 2048)), xla.mesh((4, 2))
    xla_dcp.save({"w": xla.shard(data, mesh, ("a", None))}, uri)
    target = xla.shard(torch.zeros_like(data), mesh, spec)
    with counting.data_reads() as reads:
        load_by(ROUTES[0], {"w": target}, uri)
    assert_holds(target, data)
    counting.assert_no_byte_twice(reads)
    return counting.total(reads)


@pytest.mark.parametrize("spec", [("a", None), (None, "a")], ids=["rows", "columns"])
def test_each_host_reads_only_its_quarter(pod, tmp_path, spec):
    for nbytes in pod.run(4, _bytes_read, tmp_path, spec):
        assert nbytes < 1.01 * 4096 * 2048 * 4 / 4


def _save_alone(rank, route, uri, spec):
    save_by(route, {"w": xla.shard(torch.ones(8, 8), xla.mesh((4, 2)), spec)}, uri)


@pytest.mark.parametrize("route", ROUTES[::2])
@pytest.mark.parametrize("spec", [("a", None), (None, None)])
def test_hosts_with_no_process_group_never_save_as_if_alone(pod, tmp_path, route, spec):
    for error in pod.outcomes(2, _save_alone, route, tmp_path / "new", spec, group=None):
        assert 'init_process_group("gloo", init_method="xla://")' in str(error)
    assert not (tmp_path / "new").exists()


def _restore_with_a_pending_collective(rank, route, folder):
    state = {"w": _rows(torch.ones(16, 8))}
    state["w"].mul_(state["w"].sum())
    load_by(route, state, folder / ("missing" if rank else "saved"))


@pytest.mark.parametrize("route", ROUTES[::2])
def test_a_host_that_cannot_open_the_checkpoint_leaves_none_in_a_collective(pod, tmp_path, route):
    xla_dcp.save({"w": TABLE}, tmp_path / "saved")
    for error in pod.outcomes(2, _restore_with_a_pending_collective, route, tmp_path, patience=10):
        assert str(tmp_path / "missing") in str(error)
        assert route != "functions" or isinstance(error, CheckpointNotFoundError)


def _save_hidden_shards(rank, uri):
    with xla.nothing_compiled():
        xla_dcp.save({"object": argparse.Namespace(t=_rows(TABLE))}, uri)
    assert_holds(xla_dcp.load(uri)["object"].t, TABLE)
    state = {"object": collections.deque([_rows(TABLE)])}
    with xla.nothing_compiled(), pytest.raises(CheckpointError, match="'object' cannot be saved"):
        xla_dcp.save(state, uri)


def test_a_spread_tensor_inside_an_object_is_saved_or_refused_but_never_gathered(pod, tmp_path):
    pod.run(2, _save_hidden_shards, tmp_path)


def _save_after_load_state_dict(rank, uri, shards_were_read):
    model = torch.nn.Linear(8, 16, bias=False).to("xla")
    xla.shard_module(model, xla.mesh((8,)), lambda *_: ("a", None))
    model.load_state_dict({"weight": TABLE})
    if shards_were_read:
        # Without functionalization this puts the whole weight on each device, under its old mark.
        xla.start()._XLAC._get_local_shards([model.weight])
    xla_dcp.save({"model": model}, uri)
    if not shards_were_read:
        shards = xla.start()._XLAC._get_local_shards([model.weight])[0]
        assert [data.shape for data, _ in shards] == [(2, 8)] * 4


@either_way
@pytest.mark.parametrize("shards_were_read", [False, True])
def test_a_save_straight_after_load_state_dict(pod, tmp_path, flag, shards_were_read):
    pod.run(2, _save_after_load_state_dict, tmp_path, shards_were_read, env={FLAG: flag})
    assert_holds(xla_dcp.load(tmp_path)["model"]["weight"], TABLE)


def _derived(table):
    return {
        "row": table[5],
        "columns": table[:, :4],
        "transposed": table.t(),
        "detached": table[3].detach(),
        "nested": (argparse.Namespace(row=table[9]),),
    }


def _save_views(rank, folder):
    table = _rows(TABLE - 1)
    table.add_(1)
    xla.sync()
    xla_dcp.save(_derived(table), folder / "blocking")
    for staging in ("host", "device"):
        xla_dcp.async_save(_derived(table), folder / staging, staging=staging).result()


@either_way
def test_no_host_computes_a_view_alone(pod, tmp_path, flag):
    pod.run(2, _save_views, tmp_path, env={FLAG: flag}, patience=20)
    for name in ("blocking", "host", "device"):
        saved, expected = xla_dcp.load(tmp_path / name), _derived(TABLE)
        assert_holds(saved.pop("nested")[0].row, expected.pop("nested")[0].row)
        assert_same(saved, expected)


def _save_clones_and_go_on(rank, uri):
    live = {"rows": _rows(TABLE), "whole": xla.shard(TABLE, xla.mesh((8,)), (None, None))}
    clones = {key: tensor.clone() for key, tensor in live.items()}
    xla_dcp.save(clones, uri)
    for tensor in live.values():
        tensor.add_(1)
    xla.sync()
    for tensor in clones.values():
        assert_holds(tensor, TABLE)


@either_way
def test_fresh_clones_are_saved_and_outlive_their_originals(pod, tmp_path, flag):
    pod.run(2, _save_clones_and_go_on, tmp_path, env={FLAG: flag})
    assert_same(xla_dcp.load(tmp_path), {"rows": TABLE, "whole": TABLE})


VIEWS = {
    "halves": lambda base: {"x": base[:8], "y": base[8:]},
    "columns": lambda base: {"x": base[:, :4], "y": base[:, 4:]},
    "rows": lambda base: {"x": base[1], "y": base[13]},
    "detached": lambda base: {"x": base[:8].detach()},
    "with the base": lambda base: {"x": base[:8], "y": base},
}


def _restore_views(rank, folder):
    gc.disable()
    for name, views_of in VIEWS.items():
        xla_dcp.save({k: v.clone() for k, v in views_of(TABLE).items()}, folder / name)
        expected = torch.zeros(16, 8)
        for key, view in views_of(expected).items():
            view.copy_(views_of(TABLE)[key])
        base = xla.shard(torch.zeros(16, 8), xla.mesh((4, 2)), ("a", "b"))
        xla_dcp.restore(views_of(base), folder / name)
        if rank:
            gc.collect(0)  # No host's programs may depend on when it collects garbage.
        assert_holds(base.cpu(), expected)


def test_views_as_targets_update_their_base(pod, tmp_path):
    pod.run(2, _restore_views, tmp_path, env={FLAG: "0"})


def _restore_a_view_that_syncs_cut_off(rank, uri):
    state = {"first": _rows(torch.zeros(16, 8)), "view": _rows(torch.zeros(16, 8))[:8]}
    with pytest.raises(CheckpointError, match=f"'view' cannot be restored: it is a view.*{FLAG}"):
        xla_dcp.restore(state, uri)
    assert_holds(state["first"], torch.zeros(16, 8))


def test_without_functionalization_a_view_as_a_target_is_refused_first(pod, tmp_path):
    xla_dcp.save({"first": TABLE, "view": TABLE[:8].clone()}, tmp_path)
    pod.run(2, _restore_a_view_that_syncs_cut_off, tmp_path, env={FLAG: "1"})


# The second host has no part of "short".
SHAPES = {"tall": (16, 8), "short": (2, 8), "whole": (8,), "last": (16, 8)}


def _step_after_a_restore_from_meta(rank, uri):
    def partition(_, shape):
        return ("a", None) if len(shape) == 2 else None

    state = {key: torch.empty(shape, device="meta") for key, shape in SHAPES.items()}
    xla_dcp.restore(state, uri, mesh=xla.mesh((8,)), partition=partition)
    total = sum(tensor.sum() for tensor in state.values())
    for tensor in state.values():
        tensor.mul_(total)
    xla.sync()
    return total.item()


@either_way
def test_hosts_compile_one_program_after_a_restore_from_meta(pod, tmp_path, flag):
    xla_dcp.save({key: torch.ones(shape) for key, shape in SHAPES.items()}, tmp_path)
    assert pod.run(2, _step_after_a_restore_from_meta, tmp_path, env={FLAG: flag}) == [280] * 2


def _into_each_kind_of_target(folder, data):
    """For each way onto a device, what comes back or the error, and the warnings."""
    mesh, uri = xla.mesh((8,)), folder / "in"
    xla_dcp.save({"t": data}, uri)

    def fill(spec):
        state = {"t": xla.shard(torch.zeros_like(data), mesh, spec)}
        try:
            xla_dcp.restore(state, uri)
        except CheckpointError:
            assert_holds(state["t"].cpu(), torch.zeros_like(data))
            raise
        return state

    for way in (
        lambda: fill(("a",)),
        lambda: fill((None,)),
        lambda: fill(None),
        lambda: xla_dcp.load(uri, device="xla"),
        lambda: xla_dcp.load(uri, mesh=mesh, partition=lambda *_: ("a",)),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CheckpointWarning)
            try:
                made = way()["t"]
                # A clone has only what is on the device, and no copy cached on the host.
                xla_dcp.save(
                    {"t": made.clone() if made.is_floating_point() else made}, folder / "out"
                )
                result = xla_dcp.load(folder / "out")["t"]
            except CheckpointError as error:
                result = str(error)
        yield result, " ".join(str(warning.message) for warning in caught)


def _restore_floats(rank, folder, held):
    for dtype, narrow in held.items():
        for value, words in ((1.5, None), (1 / 3, "rounded"), (torch.finfo(dtype).max, "infinite")):
            data = torch.full((8,), value, dtype=dtype)
            for result, warned in _into_each_kind_of_target(folder, data):
                assert_holds(result, data.to(narrow).to(dtype))
                types = f"holds {dtype} as {narrow}".replace("torch.", "")
                assert words in warned and types in warned if words else not warned


@pytest.mark.parametrize(
    ("variable", "double"), [("XLA_USE_BF16", torch.bfloat16), ("XLA_DOWNCAST_BF16", torch.float32)]
)
def test_a_device_that_narrows_floats_says_what_is_lost(pod, tmp_path, variable, double):
    held = {torch.float32: torch.bfloat16, torch.float64: double}
    pod.run(1, _restore_floats, tmp_path, held, env={variable: "1"})


def _restore_integers(rank, folder):
    for dtype, largest in ((torch.int64, 2**31 - 1), (torch.uint64, 2**32 - 1)):
        fitting = torch.full((8,), largest).to(dtype)
        for result, warned in _into_each_kind_of_target(folder, fitting):
            assert_holds(result, fitting)
            assert not warned
        for error, _ in _into_each_kind_of_target(folder, torch.full((8,), largest + 1).to(dtype)):
            assert f"'t' holds the integer {largest + 1}" in error and "32BIT_LONG" in error
    for wrap in (lambda t: t, xla_dcp.PerRank):
        xla_dcp.save({"a": torch.ones(2), "t": wrap(torch.tensor([2**31]))}, folder / "late")
        state = {"a": torch.zeros(2), "t": wrap(torch.tensor([0]).to("xla"))}
        with pytest.raises(xla_dcp.StateMismatchError, match="'t' holds the integer"):
            xla_dcp.restore(state, folder / "late")
        assert not state["a"].any()


def test_a_device_that_narrows_integers_refuses_those_that_do_not_fit(pod, tmp_path):
    pod.run(1, _restore_integers, tmp_path, env={"XLA_USE_32BIT_LONG": "1"})


def _replicas_without_spmd(rank, folder):
    expected = {"w": noise((1024, 700)), "s": noise(()), "h": noise((9,), torch.float16)}
    for route in ROUTES:
        save_by(route, {key: value.to("xla") for key, value in expected.items()}, folder)
        target = {key: torch.zeros_like(value).to("xla") for key, value in expected.items()}
        load_by(route, target, folder)
        made = xla_dcp.load(folder, device="xla")
        for key in ("w", "s"):
            assert made[key].is_xla
            assert_holds(target[key], expected[key])
            assert_holds(made[key], expected[key])
        assert_holds(xla_dcp.load(folder)["h"], expected["h"])


def test_without_spmd_the_ranks_share_the_writing(pod, tmp_path):
    pod.run(2, _replicas_without_spmd, tmp_path, spmd=False)
    shares = tensor_bytes_by_rank(tmp_path)
    assert max(shares) < 1.01 * sum(shares) / 2


def _train_data_parallel(rank, uri, first_step):
    """Each step is saved with its all-reduce still pending."""
    import torch_xla.core.xla_model as xm

    torch.manual_seed(first_step)
    model = torch.nn.Linear(16, 4).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    state = {"model": model, "optimizer": optimizer}
    with xla_dcp.CheckpointManager(uri, every=2, keep=None) as manager:
        if first_step > 1:
            manager.restore(state, step=first_step - 1)
        for step in range(first_step, 4):
            optimizer.zero_grad()
            batch = models.batch(step * dist.get_world_size() + rank).float().to("xla")
            model(batch).square().mean().backward()
            xm.optimizer_step(optimizer)
            manager.save(step, state)
            xla.sync()
    return model.weight.tolist()


@pytest.mark.parametrize("group", ["xla", "gloo"])
def test_data_parallel_training_without_spmd_resumes_exactly(pod, tmp_path, group):
    options = {"spmd": False, "group": group}
    straight = pod.run(2, _train_data_parallel, tmp_path, 1, **options)
    assert straight[0] == straight[1]
    assert pod.run(2, _train_data_parallel, tmp_path, 3, **options) == straight
