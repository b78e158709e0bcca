"""The writer and the reader under DCP's own calls, options and planners, and users' planners."""

import dataclasses
import inspect
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import xla_dcp
from tests.support import models, xla
from tests.support.routes import ROUTES, load_by, save_by
from tests.support.tensors import assert_holds, assert_same, noise
from xla_dcp import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    XLALoadPlanner,
    XLAReader,
    XLASavePlanner,
    XLAWriter,
)


def test_checkpoint_id_wins_over_the_constructor(tmp_path):
    writer = XLAWriter(tmp_path / "unused")
    for step in (1, 2):
        dcp.save({"step": step}, storage_writer=writer, checkpoint_id=tmp_path / str(step))
    state = {"step": 0}
    dcp.load(state, storage_reader=XLAReader(), checkpoint_id=tmp_path / "1")
    assert state == {"step": 1}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


@pytest.mark.skipif(
    "use_collectives" not in inspect.signature(dcp.save).parameters, reason="torch is too old"
)
def test_a_save_without_collectives_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"use_collectives=False.*half a checkpoint"):
        dcp.save({"a": 1}, storage_writer=XLAWriter(tmp_path), use_collectives=False)


def test_dcps_plan_cache_is_refused_from_the_first_save(tmp_path):
    class Caching(DefaultSavePlanner):
        pass

    for _ in range(2):
        planner = Caching(enable_plan_caching=True)
        with pytest.raises(dcp.CheckpointException, match="enable_plan_caching"):
            dcp.save({"a": torch.ones(1)}, storage_writer=XLAWriter(tmp_path), planner=planner)


def test_our_planners_say_that_they_need_our_storage(tmp_path):
    with pytest.raises(dcp.CheckpointException, match="only with storage_writer=XLAWriter"):
        dcp.save({"a": 1}, checkpoint_id=tmp_path, planner=XLASavePlanner())
    xla_dcp.save({"a": 1}, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="only with storage_reader=XLAReader"):
        dcp.load({"a": 0}, checkpoint_id=tmp_path, planner=XLALoadPlanner())


def test_a_missing_checkpoint_keeps_its_message_through_dcp_load(tmp_path):
    with pytest.raises(dcp.CheckpointException, match=f"no checkpoint at {tmp_path}"):
        dcp.load({"a": 0}, storage_reader=XLAReader(tmp_path))
    with pytest.raises(CheckpointNotFoundError):
        XLAReader(tmp_path).read_metadata()


@pytest.mark.parametrize("route", ROUTES[:2])
def test_metadata_shows_each_tensor_as_one_chunk(tmp_path, route):
    planner = XLASavePlanner() if route == ROUTES[1] else None
    state = {"model": {"w": torch.ones(2048, 1024)}, "step": 1}
    returned = dcp.save(state, storage_writer=XLAWriter(tmp_path), planner=planner)
    for metadata in (returned, XLAReader(tmp_path).read_metadata()):
        assert list(metadata.state_dict_metadata) == ["model.w", "step"]
        (chunk,) = metadata.state_dict_metadata["model.w"].chunks
        assert chunk.sizes == (2048, 1024)


class Halving(DefaultSavePlanner):
    def transform_object(self, write_item, value):
        if isinstance(value, torch.Tensor):
            return value.bfloat16()
        return super().transform_object(write_item, value)


class Prefixing(DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner({"old": state_dict}, storage_meta, is_coordinator)


class DroppingLate(DefaultSavePlanner):
    def create_global_plan(self, plans):
        plans = [
            dataclasses.replace(plan, items=[i for i in plan.items if i.index.fqn != "w"])
            for plan in plans
        ]
        plans, metadata = super().create_global_plan(plans)
        return plans, dataclasses.replace(metadata, planner_data={"author": {"run": 5}})


class Doubling(DefaultLoadPlanner):
    """Reads through one scratch tensor, as planners that convert do."""

    scratch = torch.empty(100)

    def resolve_tensor(self, read_item):
        return self.scratch[: read_item.lengths.numel()].view(read_item.lengths)

    def commit_tensor(self, read_item, tensor):
        self.state_dict[read_item.dest_index.fqn].copy_(2 * tensor)

    def load_bytes(self, read_item, value):
        self.original_state_dict[read_item.dest_index.fqn] = 2 * torch.load(value)


def _on_cpu(tensor):
    return tensor


def _on_mesh(tensor):
    return xla.shard(tensor, xla.mesh((4, 2)), ("a", "b"))


@pytest.mark.parametrize("place", [_on_cpu, pytest.param(_on_mesh, marks=pytest.mark.xla)])
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_users_save_planners(tmp_path, place, save):
    data = torch.randn(10, 7)

    def saved_with(planner):
        save({"w": place(data), "step": 3}, storage_writer=XLAWriter(tmp_path), planner=planner)
        return xla_dcp.load(tmp_path)

    assert_same(saved_with(Halving()), {"w": data.bfloat16(), "step": 3})
    assert_same(saved_with(Prefixing()), {"old": {"w": data, "step": 3}})
    assert_same(saved_with(DefaultSavePlanner(flatten_state_dict=False)), {"w": data, "step": 3})
    assert saved_with(DroppingLate()) == {"step": 3}
    for reader in (XLAReader(tmp_path), dcp.FileSystemReader(tmp_path)):
        assert reader.read_metadata().planner_data == {"author": {"run": 5}}


@pytest.mark.parametrize("place", [_on_cpu, pytest.param(_on_mesh, marks=pytest.mark.xla)])
def test_our_planner_saves_in_the_background(tmp_path, place):
    data = torch.randn(10, 7)
    state = {"w": place(data.clone()), "kept": {1: (), "empty": {}}}
    future = dcp.async_save(state, storage_writer=XLAWriter(tmp_path), planner=XLASavePlanner())
    state["w"] += 1
    future.result()
    assert_same(xla_dcp.load(tmp_path), {"w": data, "kept": {1: (), "empty": {}}})


def test_a_save_planner_may_reuse_one_scratch_tensor(tmp_path):
    class Reusing(DefaultSavePlanner):
        scratch = torch.empty(3)

        def transform_object(self, write_item, object):
            return self.scratch.copy_(object)

    state = {"a": torch.zeros(3), "b": torch.ones(3)}
    dcp.save(state, storage_writer=XLAWriter(tmp_path), planner=Reusing())
    assert_same(xla_dcp.load(tmp_path), state)


def test_a_users_load_planner_gets_its_hooks_called_item_by_item(tmp_path):
    xla_dcp.save({"a": torch.ones(3, 2), "b": torch.full((4,), 5.0), "step": 3}, tmp_path)
    state = {"a": torch.zeros(3, 2), "b": torch.zeros(4), "step": 0}
    dcp.load(state, storage_reader=XLAReader(tmp_path), planner=Doubling())
    assert_same(state, {"a": torch.full((3, 2), 2.0), "b": torch.full((4,), 10.0), "step": 6})


@pytest.mark.xla
def test_a_users_load_planner_with_sharded_targets(tmp_path):
    class Watching(DefaultLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            committed.append(read_item.dest_index.fqn)

    xla_dcp.save({"w": noise((10, 7))}, tmp_path)
    state, committed = {"w": _on_mesh(torch.zeros(10, 7)), "new": 1}, []
    with xla.nothing_compiled():
        dcp.load(
            state, storage_reader=XLAReader(tmp_path), planner=Watching(allow_partial_load=True)
        )
    assert committed == ["w"]
    assert_holds(state["w"], noise((10, 7)))


def test_a_planners_own_byte_format_needs_trust(tmp_path):
    class Raw(DefaultSavePlanner):
        def transform_object(self, write_item, value):
            return io.BytesIO(pickle.dumps(value))

    class RawLoad(DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            self.original_state_dict["a"] = pickle.load(value)

    with pytest.warns(CheckpointWarning, match="'a' will load only with trusted=True"):
        dcp.save({"a": 5}, storage_writer=XLAWriter(tmp_path), planner=Raw())
    state = {"a": 0}
    with pytest.raises(dcp.CheckpointException, match=r"not a torch\.save record"):
        dcp.load(state, storage_reader=XLAReader(tmp_path), planner=RawLoad())
    dcp.load(state, storage_reader=XLAReader(tmp_path, trusted=True), planner=RawLoad())
    assert state == {"a": 5}


def test_the_default_planner_warns_when_it_would_skip_a_fresh_optimizers_state(tmp_path):
    model = models.net()
    optimizer = torch.optim.AdamW(model.parameters())
    models.train_step(model, optimizer, models.batch(0))
    xla_dcp.save({"optimizer": optimizer}, tmp_path)
    with pytest.warns(CheckpointWarning, match=r"never stepped.*xla_dcp\.restore"):
        load_by(ROUTES[0], {"optimizer": torch.optim.AdamW(model.parameters())}, tmp_path)


@pytest.mark.parametrize("route", ROUTES)
def test_stock_pytorch_converts_our_checkpoint(tmp_path, route):
    tied = noise((1500, 900))
    state = {"m": {"a": tied, "b": tied, "list": [noise((2,)), 4]}, "betas": (0.9, 0.99), "é": None}
    save_by(route, {**state, "meta": torch.ones(2, device="meta")}, tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt"), state)


def test_without_stock_metadata_stock_pytorch_fails_loudly(tmp_path):
    xla_dcp.save({"w": torch.ones(2)}, tmp_path, stock_metadata=False)
    assert_same(xla_dcp.load(tmp_path), {"w": torch.ones(2)})
    with pytest.raises(AttributeError, match="xla-dcp add-stock-metadata"):
        dcp.FileSystemReader(tmp_path).read_metadata()


@pytest.mark.parametrize("route", ROUTES)
def test_progress_counts_up_to_the_total(tmp_path, route):
    state = {str(n): torch.ones(1024, 1024) for n in range(6)}
    for call in (save_by, load_by):
        calls = []
        call(route, state, tmp_path, progress=lambda *pair, calls=calls: calls.append(pair))
        assert calls == sorted(calls)
        assert (calls[0], calls[-1]) == ((0, 24 << 20), (24 << 20, 24 << 20))


def test_overwrite_false_keeps_what_is_there(tmp_path):
    xla_dcp.save({"step": 1}, tmp_path, overwrite=False)
    with pytest.raises(CheckpointError, match="overwrite is False"):
        xla_dcp.save({"step": 2}, tmp_path, overwrite=False)
    assert xla_dcp.load(tmp_path) == {"step": 1}


def test_an_overwrite_deletes_only_files_that_are_provably_ours(tmp_path):
    foreign = ["notes.txt", "__0_0.distcp", "0000-0123456789abcdef-0-0.distcp"]
    for name in foreign:
        (tmp_path / name).write_text("keep")
    for step in range(3):
        xla_dcp.save({"step": step}, tmp_path)
    assert len(list(tmp_path.iterdir())) == len(foreign) + 2
    assert all((tmp_path / name).read_text() == "keep" for name in foreign)


@pytest.mark.parametrize(
    "option",
    [
        {"memory_limit": 0},
        {"memory_limit": "plenty"},
        {"threads": -1},
        {"staging": "disk"},
        {"progress": True},
    ],
)
def test_bad_options_are_named_at_once(tmp_path, option):
    with pytest.raises(CheckpointError, match=next(iter(option))):
        XLAWriter(tmp_path, **option)
