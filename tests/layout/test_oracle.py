"""Random chains of rules against torch's own operations, from each source onto each target."""

import random

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import xla_dcp
from tests.layout.chains import KEPT, random_chain
from tests.support import xla
from tests.support.tensors import assert_holds
from xla_dcp.layout import reverse


def save_as(kind, tensors, folder):
    folder.mkdir()
    if kind == "ours":
        xla_dcp.save(tensors, folder)
    elif kind == "stock":
        dcp.save(tensors, checkpoint_id=folder)
    elif kind == "safetensors":
        safetensors.torch.save_file(tensors, folder := folder / "model.safetensors")
    else:
        strided = {k: x.mT.contiguous().mT if x.ndim > 1 else x for k, x in tensors.items()}
        torch.save(strided, folder := folder / "model.pt")
    return folder


def blank(expected, place=lambda tensor: tensor):
    return {key: place(torch.full(x.shape, KEPT, dtype=x.dtype)) for key, x in expected.items()}


def assert_all(state, expected):
    assert state.keys() == expected.keys()
    for key in sorted(expected):
        assert_holds(state[key], expected[key])


@pytest.mark.parametrize("kind", ["ours", "stock", "safetensors", "torch"])
def test_onto_plain_and_meta_tensors_and_into_a_load(tmp_path, kind):
    for seed in range(40):
        chain = random_chain(f"{kind}{seed}", [torch.int32, torch.int8, torch.int64][seed % 3])
        uri = save_as(kind, chain.saved, tmp_path / str(seed))
        state = blank(expected := chain.result())
        xla_dcp.restore(state, uri, layout=chain.rules)
        assert_all(state, expected)
        state = blank(expected := chain.result(padding=0), lambda tensor: tensor.to("meta"))
        xla_dcp.restore(state, uri, layout=chain.rules)
        assert_all(state, expected)
        loaded = xla_dcp.load(uri, layout=chain.rules)
        assert_all(loaded, expected)


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_tensors_of_many_chunks_and_blocks(tmp_path, kind):
    for seed in range(8):
        chain = random_chain(f"large{seed}", scale=150, length=4)
        uri = save_as(kind, chain.saved, tmp_path / str(seed))
        state = blank(expected := chain.result())
        xla_dcp.restore(state, uri, layout=chain.rules, memory_limit="8MiB")
        assert_all(state, expected)


def test_reversed_rules_lead_back(tmp_path):
    for seed in range(40):
        chain = random_chain(f"back{seed}", resizes=False)
        xla_dcp.save(chain.result(), tmp_path / str(seed))
        assert_all(xla_dcp.load(tmp_path / str(seed), layout=reverse(chain.rules)), chain.saved)
        assert reverse(reverse(chain.rules)) == chain.rules


def _over_dtensors(rank, folder, seeds):
    meshes = [init_device_mesh("cpu", shape) for shape in [(4,), (2, 2)]]
    for seed in seeds:
        rng, chain, uri = random.Random(seed), random_chain(f"mesh{seed}"), f"{folder}/{seed}"

        def place(tensor, rng=rng):
            mesh, choices = rng.choice(meshes), [Replicate(), *map(Shard, range(tensor.ndim))]
            placements = rng.choices(choices, k=mesh.ndim)
            return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

        saved = {key: place(tensor) for key, tensor in chain.saved.items()}
        if seed % 3:
            xla_dcp.save(saved, uri)
        else:
            dcp.save(saved, checkpoint_id=uri)
        state = blank(expected := chain.result(), place)
        xla_dcp.restore(state, uri, layout=chain.rules, read_once=seed % 2 == 1)
        assert_all(state, expected)
        dist.barrier()


def test_between_random_device_meshes(workers, tmp_path):
    workers.run(4, _over_dtensors, str(tmp_path), range(15))


def _on_random_xla_mesh(rng, tensor):
    mesh = xla.mesh(rng.choice([(8,), (4, 2), (2, 2, 2)]), rng.sample(range(8), 8))
    axes = [*mesh.axis_names, *[None] * tensor.ndim]
    spec = rng.sample(axes, tensor.ndim)
    return xla.shard(tensor, mesh, spec if tensor.ndim and rng.random() < 0.9 else None)


def _over_xla(rank, folder, seeds):
    for seed in seeds:
        rng, chain, uri = random.Random(seed), random_chain(f"xla{seed}"), f"{folder}/{seed}"
        xla_dcp.save({k: _on_random_xla_mesh(rng, x) for k, x in chain.saved.items()}, uri)
        state = blank(expected := chain.result(), lambda x, rng=rng: _on_random_xla_mesh(rng, x))
        mesh = xla.mesh((4, 2))
        with xla.nothing_compiled():
            xla_dcp.restore(state, uri, layout=chain.rules)
            loaded = xla_dcp.load(
                uri, layout=chain.rules, mesh=mesh, partition=lambda _, x: ("b", "a")[: len(x)]
            )
        assert_all(state, expected)
        assert_all(loaded, chain.result(padding=0))


@pytest.mark.xla
def test_between_random_xla_meshes(tmp_path):
    _over_xla(0, tmp_path, range(25))


@pytest.mark.xla
def test_between_random_meshes_of_a_pod(pod, tmp_path):
    pod.run(2, _over_xla, str(tmp_path), range(25, 35))
