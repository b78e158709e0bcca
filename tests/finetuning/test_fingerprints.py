"""What a fingerprint tells apart, that no sharding changes it, and how often it is computed."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import xla_dcp
from tests.finetuning.support import (
    FROZEN,
    Tuned,
    assert_equal,
    fingerprints,
    fingerprints_of,
    holding,
    state_of,
    train,
    values,
)
from tests.support import xla
from xla_dcp import CheckpointError, CheckpointWarning, StateMismatchError, Trainable
from xla_dcp.tensors.buffers import HostBuffer

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.bool]


def weights():
    """Uneven over any mesh. The widest has several bands, and one has empty shards."""
    draw = torch.Generator().manual_seed(0)
    shapes = [(13, 7), (3, 5, 2), (2, 3), (11, 9), (5, 30_001), (9, 9)]
    pairs = enumerate(zip(shapes, DTYPES[::-1], strict=True))
    made = {f"w{n}": (torch.randn(x, generator=draw) * 9).to(dtype) for n, (x, dtype) in pairs}
    return made | {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fingerprints_of(holding(**weights()), tmp_path_factory.mktemp("plain"))


def test_the_scheme_that_saved_checkpoints_use_does_not_change(tmp_path):
    ramp = torch.arange(-6, 6).reshape(3, 4)
    found = fingerprints_of(holding(a=ramp, b=ramp / 4, c=(ramp / 4).double()), tmp_path)
    assert found == {"a": "15ebdc4b160a2152", "b": "e4b9a2ae86b33450", "c": "b7fdb23418dfc65a"}


@pytest.mark.parametrize("dtype", [*DTYPES[:-1], torch.float64, torch.complex128], ids=str)
def test_small_changes_and_rearrangements_all_show(tmp_path, dtype):
    base = torch.arange(1, 17).reshape(4, 4).to(dtype)
    variants = [base, base.T, -base, base.flip(0), base.flip(1), base.roll(1), base.reshape(2, 8)]
    variants += [torch.zeros_like(base), torch.cat([base, torch.zeros_like(base)])]
    for places in (*itertools.combinations(range(16), 2), (0, 1, 4, 5), (7,)):
        variants.append(base.clone())
        variants[-1].view(-1)[list(places)] *= -1
    found = fingerprints_of(holding(**{f"w{n}": x for n, x in enumerate(variants)}), tmp_path)
    assert len(set(found.values())) == len(variants)


def test_only_values_count_and_not_strides_or_an_exact_cast(tmp_path):
    exact, fine = torch.randn(300, 400).to(torch.float8_e4m3fn), torch.randn(300, 400)
    same = [exact, exact.float(), exact.half(), exact.bfloat16(), exact.float().T.contiguous().T]
    tensors = {f"w{n}": x for n, x in enumerate(same)} | {"fine": fine, "rounded": fine.bfloat16()}
    found = fingerprints_of(holding(**tensors), tmp_path)
    assert len({found[f"w{n}"] for n in range(len(same))}) == 1
    assert found["fine"] != found["rounded"]


def test_the_base_is_read_once(tmp_path, monkeypatch):
    model, read, reads = holding(w=torch.randn(17, 19)), HostBuffer.read, []
    monkeypatch.setattr(HostBuffer, "read", lambda *a: reads.append(a[0].array.shape) or read(*a))

    def passes_in(call, model):
        reads.clear()
        call({"model": Trainable(model), "head": Trainable(nn.LayerNorm(1))}, tmp_path)
        return reads.count((17, 19))

    assert [passes_in(xla_dcp.save, model) for _ in range(3)] == [1, 0, 0]
    calls = (xla_dcp.restore, xla_dcp.save, xla_dcp.restore)
    resumed = holding(w=model.w.clone())
    assert [passes_in(call, resumed) for call in calls] == [1, 0, 1]


def _on_dtensors(rank, uri, shape, placements):
    mesh = init_device_mesh("cpu", shape)
    tensors = weights()
    for name in (name for name, tensor in tensors.items() if tensor.ndim and tensor.numel()):
        tensors[name] = distribute_tensor(tensors[name], mesh, placements, src_data_rank=None)
    module = holding(**tensors)
    xla_dcp.restore({"model": module}, uri / "plain")
    with pytest.raises(CheckpointError, match="do not hold each part of it once"):
        xla_dcp.save({"model": Trainable(module)}, uri / f"alone{rank}", alone=True)
    found = fingerprints_of(module, uri / "sharded")
    if rank == 1:
        module.w3.to_local()[-1, -1] += 1
    with pytest.raises(StateMismatchError, match=r"another base.*1 of 8.*'model.w3'"):
        xla_dcp.restore({"model": module}, uri / "sharded")
    return found


@pytest.mark.parametrize(
    ("shape", "placements"),
    [((3,), [Shard(0)]), ((2, 2), [Shard(1), Shard(0)]), ((2, 2), [Replicate(), Shard(1)])],
)
def test_dtensors_have_the_fingerprints_of_plain_tensors(workers, tmp_path, shape, placements):
    plain = fingerprints_of(holding(**weights()), tmp_path / "plain")
    size = torch.Size(shape).numel()
    assert workers.run(size, _on_dtensors, tmp_path, shape, placements) == [plain] * size


def _life(rank, uri, wrapper, route):
    def build(base):
        model = Tuned(base, adapter=dist.get_world_size())
        if wrapper == "ddp":
            return state_of(torch.nn.parallel.DistributedDataParallel(model))
        return state_of(fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))))

    def restore(state):
        if route == "functions":
            return xla_dcp.restore(state, uri)
        return dcp.load({"model": state["model"]}, storage_reader=xla_dcp.XLAReader(uri))

    def whole():
        items = state["model"].module.state_dict().items()
        full = {k: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for k, x in items}
        return {key.removeprefix("module."): x.numpy() for key, x in full.items()}

    state = build(0)
    if (uri / ".metadata").exists():
        with pytest.raises((StateMismatchError, dcp.CheckpointException), match="another base"):
            restore(build(1))
        restore(state)
    start = whole()
    for _ in range(2):
        if route == "functions":
            xla_dcp.async_save(train(state), uri).result()
        else:
            dcp.save({"model": train(state)["model"]}, storage_writer=xla_dcp.XLAWriter(uri))
    return start, whole()


@pytest.mark.parametrize(("first", "route"), [("ddp", "functions"), ("fsdp", "dcp")])
def test_a_run_resumes_under_fsdp2_on_more_ranks(workers, tmp_path, first, route):
    end = workers.run(2, _life, tmp_path, first, route)[0][1]
    for start, _ in workers.run(3, _life, tmp_path, "fsdp", route):
        assert_equal(start, end)
    assert fingerprints(tmp_path) == fingerprints_of(Tuned(), tmp_path / "plain")


def _with_unequal_copies(rank, uri):
    with pytest.warns(CheckpointWarning, match="ranks hold different values of the frozen"):
        xla_dcp.save({"model": Trainable(Tuned(base=rank))}, uri)
    with pytest.raises(StateMismatchError, match="other values on some ranks"):
        xla_dcp.restore({"model": Tuned(base=rank)}, uri)
    xla_dcp.restore({"model": Tuned()}, uri)


def test_every_ranks_copy_of_the_base_is_checked(workers, tmp_path):
    workers.run(2, _with_unequal_copies, tmp_path)


def _as_stages(rank, uri):
    model = Tuned()
    for name in [("embed", "down"), ("body", "norm", "up"), ()][rank]:
        delattr(model, name)
    state = {"model": Trainable(model)} if rank < 2 else {"step": 1}
    for _ in range(2):
        xla_dcp.save(state, uri)
    report = xla_dcp.restore(state, uri)
    return report.missing + report.unexpected + report.skipped


def test_pipeline_stages_share_a_key_and_some_have_no_trainable(workers, tmp_path):
    assert workers.run(3, _as_stages, tmp_path) == [[]] * 3
    xla_dcp.restore({"model": (whole := Tuned(adapter=1))}, tmp_path)
    assert_equal(values(whole), values(Tuned()))
    assert set(fingerprints(tmp_path)) == FROZEN


def _on_xla(rank, uri, shape, spec):
    mesh, tensors = xla.mesh(shape), {}
    for name, tensor in weights().items():
        fits = spec and tensor.ndim and tensor.numel()
        tensors[name] = xla.shard(tensor, mesh, (*spec, None)[: tensor.ndim] if fits else None)
    module = holding(**tensors)
    xla.sync()
    with xla.nothing_compiled():
        found = fingerprints_of(module, uri)
        xla_dcp.restore({"model": module}, uri)
    return found


@pytest.mark.xla
@pytest.mark.parametrize("spec", [("a", "b"), (None, "a"), (None, None), None], ids=str)
def test_xla_tensors_have_the_fingerprints_of_plain_ones(plain, tmp_path, spec):
    assert _on_xla(0, tmp_path, (4, 2), spec) == plain


def _everywhere(rank, uri):
    specs = [("a", "b"), (None, "a"), ("b", None), None]
    return [_on_xla(rank, uri / str(n), (4, 2), spec) for n, spec in enumerate(specs)]


@pytest.mark.xla
@pytest.mark.parametrize("hosts", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_pod_has_them_too_with_no_gather(pod, plain, tmp_path, hosts):
    assert pod.run(hosts, _everywhere, tmp_path) == [[plain] * 4] * hosts


def _restore_into(module, new, uri):
    xla_dcp.save({"w": new}, uri)
    xla_dcp.restore({"w": module.w}, uri)


XLA_WRITES = {
    "copy": lambda module, new, _: module.w.copy_(new),
    "through data": lambda module, new, _: module.w.data.copy_(new),
    "twice": lambda module, new, _: [module.w.data.copy_(x) for x in (-new, new)],
    "restore": _restore_into,
}


@pytest.mark.xla
@pytest.mark.parametrize("spec", [("a", None), None], ids=str)
@pytest.mark.parametrize("write", XLA_WRITES)
def test_any_write_to_an_xla_weight_is_noticed(tmp_path, write, spec):
    new = (old := torch.randn(16, 20)).clone()
    new[5, 6] += 1
    module = holding(w=xla.shard(old, xla.mesh((8,)), spec))
    fingerprints_of(module, tmp_path)
    XLA_WRITES[write](module, new, tmp_path / "new")
    with pytest.warns(CheckpointWarning, match="changed since the last save"):
        assert fingerprints_of(module, tmp_path) == {}
    assert torch.equal(xla_dcp.load(tmp_path)["model"]["w"], new)


@pytest.mark.xla
def test_training_on_xla_does_not_make_a_save_read_the_base_again(tmp_path, monkeypatch):
    def on_mesh(model):
        spec_of = {"embed.weight": ("a", "b"), "down.weight": (None, "b")}.get
        return xla.shard_module(model.to("xla"), xla.mesh((4, 2)), lambda name, _: spec_of(name))

    read, reads, counts = HostBuffer.read, [], []
    monkeypatch.setattr(HostBuffer, "read", lambda *a: reads.append(a[0].array.shape) or read(*a))
    state = state_of(on_mesh(Tuned()))
    for _ in range(3):
        train(state)
        xla.sync()
        xla_dcp.save(state, tmp_path)
        counts.append((reads.count((3, 5)), reads.count((7, 10))))
    assert counts == [(6, 1)] * 3
    xla_dcp.restore(resumed := state_of(Tuned(adapter=1)), tmp_path)
    assert torch.equal(resumed["model"].module.up.weight, state["model"].module.up.weight.cpu())
