"""The cases on two gloo ranks."""

import multiprocessing
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import xla_dcp
from scripts.benchmark.workloads import emptied, repeats, shapes_of, timed, values
from xla_dcp.tensors.digests import digests_of
from xla_dcp.tensors.plain import CpuTensor

_IDLE_STEPS = 50_000


def dtensor(contender, tmpfs):
    return on_two_ranks(_save_and_reshard, contender, tmpfs)


def replicas(_, tmpfs):
    return on_two_ranks(_save_replicas, tmpfs)


def idle_step(_, tmpfs):
    return on_two_ranks(_idle_steps, tmpfs)


def on_two_ranks(work, *arguments):
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        calls = [(rank, f"file://{folder}/ranks", work, arguments) for rank in range(2)]
        return pool.starmap(_as_rank, calls, chunksize=1)[0]


def _as_rank(rank, rendezvous, work, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    try:
        return work(*arguments)
    finally:
        dist.destroy_process_group()


def _state(mesh, dim):
    return {
        key: distribute_tensor(
            torch.from_numpy(values(n, shape)), mesh, [Shard(dim)], src_data_rank=None
        )
        for n, (key, shape) in enumerate(shapes_of("large").items())
    }


def _ways(contender):
    if contender == "xla_dcp":
        return {"": xla_dcp.save}, xla_dcp.restore
    if contender == "stock DCP":

        def with_threads(count):
            return lambda state, uri: dcp.save(
                state, storage_writer=dcp.FileSystemWriter(uri, thread_count=count)
            )

        saves = {f"@{count}": with_threads(count) for count in (1, 2, 4)}
        return saves, lambda state, uri: dcp.load(state, checkpoint_id=uri)
    from torch_checkpointing import CheckpointManager, DefaultMetadataManager, ItemSpec
    from torch_checkpointing.default_resharder import DefaultResharder

    # Its own exchange of metadata, made once for each manager, asks for a CUDA device.
    DefaultMetadataManager._all_gather_pickled_data = _gather_on_cpu
    config = CheckpointManager.Config.with_sync_save()
    config.items = {"model": ItemSpec(resharder=DefaultResharder())}
    manager = config.build()
    saves = {"": lambda state, uri: manager.save(uri, state)}
    return saves, lambda state, uri: manager.load(uri, state)


def _gather_on_cpu(_, data, process_group=None):
    gathered = [None] * dist.get_world_size(process_group)
    dist.all_gather_object(gathered, data, process_group)
    return dict(enumerate(gathered))


def _save_and_reshard(contender, tmpfs):
    results, mesh = {}, init_device_mesh("cpu", (2,))
    (saves, load), state = _ways(contender), {"model": _state(mesh, 0)}
    first, uri = f"{tmpfs}/{contender}", f"{tmpfs}/{contender} again"
    next(iter(saves.values()))(state, first)
    for variant, save in saves.items():
        for keep in repeats():
            dist.barrier()
            if dist.get_rank() == 0:
                emptied(uri)
            dist.barrier()
            with timed(results, f"dtensor save{variant}", keep):
                save(state, uri)
                dist.barrier()
    # That library writes what a resharding load needs with a manager's first save only.
    uri = first if contender == "torch-checkpointing" else uri
    target = {"model": {key: torch.zeros_like(t) for key, t in _state(mesh, 1).items()}}
    for keep in repeats():
        dist.barrier()
        with timed(results, "dtensor reshard", keep):
            load(target, uri)
            dist.barrier()
    for key, expected in _state(mesh, 1).items():
        if not torch.equal(target["model"][key].to_local(), expected.to_local()):
            raise RuntimeError("a restored tensor is wrong")
    return results


def _save_replicas(tmpfs):
    """The whole save, and the comparison that is part of it."""
    shapes, results = enumerate(shapes_of("large").items()), {}
    state = {key: torch.from_numpy(values(n, shape)) for n, (key, shape) in shapes}
    sources = {key: CpuTensor(tensor) for key, tensor in state.items()}
    for keep in repeats():
        if dist.get_rank() == 0:
            emptied(tmpfs)
        dist.barrier()
        with timed(results, "replicated save", keep):
            xla_dcp.save(state, tmpfs)
        with timed(results, "replicated comparison", keep):
            digests_of(sources, 32 << 20)
    return results


def _idle_steps(tmpfs):
    state = {"w": torch.ones(1)}
    with xla_dcp.CheckpointManager(tmpfs, every=10**9, every_seconds=3600) as manager:
        began = time.perf_counter()
        saved = [manager.save(step, state) for step in range(1, _IDLE_STEPS + 1)]
        seconds = time.perf_counter() - began
    if any(saved):
        raise RuntimeError("a step that should be idle saved")
    return {"idle step": [seconds / _IDLE_STEPS]}
