"""Background saves, through `xla_dcp.async_save` and through `dcp.async_save`."""

import copy
import os
import sys
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import xla_dcp
from tests.runs.support import ROUTES, Hold, blank, disk_fails, state_of
from tests.support import models
from tests.support.tensors import assert_same, noise
from xla_dcp import CheckpointError, CheckpointManager, XLAWriter
from xla_dcp.ranks.save_queue import SaveQueue
from xla_dcp.saving import host_copies
from xla_dcp.saving.host_copies import StagingMemory
from xla_dcp.stores.local import LocalStore

routes = pytest.mark.parametrize("route", ROUTES)
stagings = pytest.mark.parametrize("staging", ["host", "device"])


@routes
@stagings
def test_stores_the_state_at_the_call(run, route, staging):
    model = models.net()
    optimizer = torch.optim.AdamW(model.parameters())
    models.train_step(model, optimizer, models.batch(0))
    plain = {"seen": [1, 2], "nested": {"array": np.arange(3), "set": {1}}}
    state = {"model": model, "optimizer": optimizer, "plain": plain}
    xla_dcp.save(state, run / "expected")
    expected_plain = copy.deepcopy(plain)
    with Hold(LocalStore, "reserve") as hold:
        future = ROUTES[route](state, run / "saved", staging=staging)
        hold.wait()
        models.train_step(model, optimizer, models.batch(1))
        plain["seen"].append(3)
        plain["nested"]["array"] += 1
        plain["nested"]["set"].clear()
    future.result()
    saved, expected = xla_dcp.load(run / "saved"), xla_dcp.load(run / "expected")
    assert_same(dict(saved["model"]), dict(expected["model"]))
    assert_same(*(list(own["optimizer"]["state"].values()) for own in (saved, expected)))
    assert_same(saved["plain"], expected_plain)


@routes
def test_a_new_save_stages_only_when_the_last_is_over(run, route):
    is_over, real = [], StagingMemory.take

    def take(*args):
        is_over.append((run / ".metadata").exists())
        return real(*args)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(StagingMemory, "take", take):
        with Hold(LocalStore, "publish") as hold:
            ROUTES[route](state_of(1), run)
            hold.wait()
            with Hold(SaveQueue, "wait") as waiting:
                second = pool.submit(ROUTES[route], state_of(2), run)
                waiting.wait()
        second.result().result()
    assert is_over == [False, True]
    assert_same(xla_dcp.load(run), state_of(2))


@routes
@pytest.mark.parametrize("next_call", ["save", "async_save", "restore", "close"])
def test_a_failure_that_nobody_saw_is_raised_by_the_next_call(run, route, next_call, caplog):
    with disk_fails():
        wait([ROUTES[route](state_of(1), run)])
    calls = {"close": lambda *_: XLAWriter(run).close(), "async_save": ROUTES[route]}
    with pytest.raises(CheckpointError, match="No space left"):
        (calls.get(next_call) or getattr(xla_dcp, next_call))(state_of(2), run)
    assert "a background save failed: cannot write" in caplog.text
    ROUTES[route](state_of(3), run).result()


@routes
def test_a_failure_that_was_handled_is_not_raised_again(run, route):
    with disk_fails():
        assert ROUTES[route](state_of(1), run).exception() is not None
    ROUTES[route](state_of(2), run).result()
    assert_same(xla_dcp.load(run), state_of(2))


@pytest.fixture
def staged():
    """The size of each piece of staging memory that is made, and whether it is still held."""
    made, real = [], host_copies.allocate_pages

    def allocate(size, **options):
        pages = real(size, **options)
        made.append((size, weakref.ref(pages)))
        return pages

    with mock.patch.object(host_copies, "allocate_pages", allocate):
        yield lambda: [(size, pages() is not None) for size, pages in made]


@routes
@pytest.mark.parametrize("fails", [False, True])
def test_the_staged_copy_is_freed_while_the_future_lives(run, route, fails, staged):
    run.mkdir()  # So that the first fsync is a data file's.
    with disk_fails(lambda _, name: fails and name == "fsync"):
        future = ROUTES[route](state_of(1), run)
        assert (future.exception() is not None) == fails
        XLAWriter(run).close()
    assert [is_held for _, is_held in staged()] == [False]


@routes
def test_host_staging_holds_one_copy(run, route):
    def on_the_heap(size, **_):  # tracemalloc does not see mapped pages.
        return np.empty(size, np.uint8)

    weights = [torch.ones(1 << 20) for _ in range(8)]
    ROUTES[route](state_of(1), run).result()
    tracemalloc.start()
    try:
        with mock.patch.object(host_copies, "allocate_pages", on_the_heap):
            for _ in range(3):
                future = ROUTES[route]({"weights": weights, "tied": weights[0]}, run)
        future.result()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 32 << 20 <= peak < 40 << 20


@pytest.mark.parametrize("tier", [False, True])
def test_a_manager_keeps_its_staging_memory_until_it_restores_or_closes(run, staged, tier):
    rows, options = [8, 8, 4, 16], {"local": run.with_name("local")} if tier else {}
    states = [{"w": noise((count, 256), seed=step)} for step, count in enumerate(rows)]
    with CheckpointManager(run, keep=None, **options) as manager:
        for step, state in enumerate(states):
            manager.save(step, state, force=True)
        assert staged() == [(8 << 10, False), (16 << 10, True)]
        manager.restore({"w": torch.zeros(16, 256)})
        assert not staged()[1][1]
        manager.save(4, states[0], force=True)
    assert staged()[2:] == [(8 << 10, False)]
    for step, state in enumerate(states):
        assert_same(xla_dcp.load(run / str(step)), state)


def test_staging_memory_that_is_still_read_is_not_lent_again():
    memory = StagingMemory()
    view = memory.take(128)[64:].view(np.int32)
    view[:] = 1
    memory.take(128)[:] = 0
    assert view.all()


def in_a_child(_):
    pages = StagingMemory().take(1 << 20)
    pages[:] = 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About a fork beside threads.
        if not (child := os.fork()):
            os._exit(int(pages.max()))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(pages.min())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep pages from a child")
def test_a_forked_worker_does_not_share_the_staging_memory(workers):
    assert workers.run(1, in_a_child, group=False) == [(0, 1)]


def test_large_tensors_are_staged_in_parts(run):
    big = noise((2051, 2050))
    state = {"rows": big, "turned": big.clone().T, "one_row": big.clone().view(1, -1)}
    state["conjugate"] = torch.view_as_complex(big.clone().view(-1, 2)).conj()
    expected = {key: tensor.resolve_conj().clone() for key, tensor in state.items()}
    with Hold(LocalStore, "reserve"):
        future = xla_dcp.async_save(state, run)
        for tensor in state.values():
            tensor.zero_()
    future.result()
    assert_same(xla_dcp.load(run), expected)


def test_dcps_process_mode_is_refused_with_the_reason(run):
    mode = AsyncCheckpointerType.PROCESS
    with pytest.raises(CheckpointError, match=r"process-based.*copies"):
        dcp.async_save(state_of(1), storage_writer=XLAWriter(run), async_checkpointer_type=mode)
    assert not run.exists()


def save_back_to_back(rank, run, route):
    options = {"process_group": dist.new_group(backend="gloo")} if route == "dcp" else {}
    committed, real = [], LocalStore.publish

    def publish(store, *args, **kwargs):
        real(store, *args, **kwargs)
        committed.append(int(os.path.basename(store.path)))

    with mock.patch.object(LocalStore, "publish", publish):
        for step in range(6):
            future = ROUTES[route](state_of(step), run / str(step), **options)
            dist.barrier()
            dist.all_reduce(total := torch.tensor(step))
            assert total == 2 * step
        future.result()
    return committed


@routes
def test_back_to_back_saves_each_followed_by_a_barrier(workers, run, route):
    assert workers.run(2, save_back_to_back, run, route) == [list(range(6)), []]
    for step in range(6):
        assert_same(xla_dcp.load(run / str(step)), state_of(step))


def save_dtensors(rank, run, route, staging):
    options = {"process_group": dist.new_group(backend="gloo")} if route == "dcp" else {}
    mesh = init_device_mesh("cpu", (2,))
    state = {"w": distribute_tensor(noise((7, 5), torch.int32), mesh, [Shard(0)])}
    state["one_row"] = distribute_tensor(noise((1, 3), torch.int32), mesh, [Shard(0)])
    with Hold(LocalStore, "reserve"):
        future = ROUTES[route](state, run, staging=staging, **options)
        for tensor in state.values():
            assert not tensor.zero_().full_tensor().any()
    future.result()


@routes
@stagings
def test_dtensors_while_training_uses_the_default_group(workers, run, route, staging):
    workers.run(2, save_dtensors, run, route, staging)
    expected = {"w": noise((7, 5), torch.int32), "one_row": noise((1, 3), torch.int32)}
    assert_same(xla_dcp.load(run), expected)


def cycle(_, run):
    state, sizes = {**blank(), "big": [torch.ones(1 << 20) for _ in range(4)]}, []
    process = psutil.Process()
    with CheckpointManager(run, every=1, keep=1) as manager:
        for step in range(24):
            manager.save(step, state)
            manager.restore(state)
            sizes.append((process.memory_info().rss, process.num_fds()))
    return sizes


def test_memory_does_not_grow_over_twenty_saves_and_restores(workers, run):
    (sizes,) = workers.run(1, cycle, run, group=False)
    assert sizes[-1][0] - sizes[3][0] < 24 << 20  # A copy kept at each turn would make 320 MiB.
    assert sizes[-1][1] <= sizes[3][1]
