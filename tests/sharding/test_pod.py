"""A simulated pod: real processes, each of which may touch only its own devices' shards."""

import os
import random

import pytest
import torch

import xla_dcp
from tests.sharding.test_xla import LAYOUTS, expected_state
from tests.support import counting, xla
from tests.support.routes import ROUTES, load_by, save_by, tensor_bytes_by_rank
from tests.support.tensors import assert_holds, noise
from xla_dcp import CheckpointError

pytestmark = pytest.mark.xla


def _order(seed):
    return random.Random(seed).sample(range(8), 8) if seed else None


def _save(rank, hosts, route, uri, options, seed):
    mesh = xla.mesh((4, 2), _order(seed))
    state = {k: xla.shard(v, mesh, LAYOUTS[k][1]) for k, v in expected_state(0).items()}
    with xla.Host(rank, hosts) as host, xla.nothing_compiled():
        for tensor in state.values():
            host.poison(tensor)
        save_by(route, {**state, "step": 7}, uri, storage_options=options)


def _restore(rank, hosts, route, uri, options, seed):
    mesh, expected = xla.mesh((2, 4), _order(seed)), expected_state(0)
    state = {k: xla.shard(torch.zeros_like(v), mesh, LAYOUTS[k][1]) for k, v in expected.items()}
    with xla.Host(rank, hosts), xla.nothing_compiled():
        loaded = load_by(route, {**state, "step": 0}, uri, storage_options=options)
        made = xla_dcp.load(
            uri, mesh=mesh, partition=lambda key, _: LAYOUTS[key][1], storage_options=options
        )
        for key, value in expected.items():
            assert_holds(state[key], value)
            assert_holds(made[key], value)
    return loaded["step"]


def check_pod(workers, route, uri, options, seed):
    workers.run(4, _save, 4, route, uri, options, seed)
    expected = expected_state(0)
    assert sum(tensor_bytes_by_rank(uri, options)) == sum(t.nbytes for t in expected.values())
    for hosts in (2, 3):
        assert workers.run(hosts, _restore, hosts, route, uri, options, seed) == [7] * hosts
    for key, value in xla_dcp.load(uri, keys=list(expected), storage_options=options).items():
        assert_holds(value, expected[key])


@pytest.mark.parametrize("seed", [0, 1, 2], ids=["in order", "shuffled", "shuffled again"])
@pytest.mark.parametrize("route", ROUTES)
def test_four_hosts_save_and_two_three_or_one_restore(workers, tmp_path, route, seed):
    check_pod(workers, route, str(tmp_path), None, seed)


@pytest.mark.parametrize("route", ROUTES[::2])
def test_the_same_through_a_bucket_that_fails_now_and_then(workers, gcs, route):
    gcs.server.inject(0.1, seed=1)
    # An injected stall must end long before the retries do.
    limits = {"xla_dcp_stall_seconds": 2, "xla_dcp_retry_seconds": 60}
    check_pod(workers, route, gcs.uri, gcs.options | limits, 3)


def _layers():
    shapes = [(5000, 512), *[(512, 1536), (1536,), (512, 512), (512,)] * 4]
    return {str(number): noise(shape, seed=number) for number, shape in enumerate(shapes)}


def _save_layers(rank, route, uri, spec, seed):
    mesh = xla.mesh((4, 2), _order(seed))
    state = {key: xla.shard(data, mesh, spec[: data.ndim]) for key, data in _layers().items()}
    with xla.Host(rank, 4) as host, xla.nothing_compiled():
        save_by(route, {key: host.poison(tensor) for key, tensor in state.items()}, uri)


@pytest.mark.parametrize("route", ROUTES[::2])
@pytest.mark.parametrize(
    ("spec", "seed"), [((None, None), 0), (("b", None), 0), ((None, "b"), 1), (("a", None), 2)]
)
def test_replicated_weights_are_stored_once_in_even_shares(workers, tmp_path, route, spec, seed):
    workers.run(4, _save_layers, route, tmp_path, spec, seed)
    shares, expected = tensor_bytes_by_rank(tmp_path), _layers()
    assert sum(shares) == sum(tensor.nbytes for tensor in expected.values())
    assert max(shares) <= 1.15 * sum(shares) / 4
    for key, value in xla_dcp.load(tmp_path).items():
        assert_holds(value, expected[key])


def _bytes_read(rank, uri, spec):
    target = xla.shard(torch.zeros(4096, 2048), xla.mesh((4, 2)), spec)
    with xla.Host(rank, 4), counting.data_reads() as reads:
        load_by(ROUTES[0], {"w": target}, uri)
        assert_holds(target, noise((4096, 2048)))
    counting.assert_no_byte_twice(reads)
    return counting.total(reads)


def _save_rows(rank, uri):
    tensor = xla.shard(noise((4096, 2048)), xla.mesh((4, 2)), ("a", None))
    with xla.Host(rank, 4) as host:
        xla_dcp.save({"w": host.poison(tensor)}, uri)


@pytest.mark.parametrize("spec", [("a", None), (None, "a")], ids=["rows", "columns"])
def test_each_host_reads_only_its_quarter(workers, tmp_path, spec):
    workers.run(4, _save_rows, tmp_path)
    for nbytes in workers.run(4, _bytes_read, tmp_path, spec):
        assert nbytes < 1.01 * 4096 * 2048 * 4 / 4


def _save_alone(rank, route, uri, spec):
    tensor = xla.shard(torch.ones(8, 8), xla.mesh((4, 2)), spec)
    with xla.Host(rank, 2):
        save_by(route, {"w": tensor}, uri)


@pytest.mark.parametrize("route", ROUTES[::2])
@pytest.mark.parametrize("spec", [("a", None), (None, None)])
def test_hosts_with_no_process_group_never_save_as_if_alone(workers, tmp_path, route, spec):
    for error in workers.outcomes(2, _save_alone, route, tmp_path, spec, group=False):
        assert 'init_process_group("gloo", init_method="xla://")' in str(error)
    assert not os.path.exists(tmp_path / ".metadata")


def _save_hidden_shards(rank, uri):
    import argparse

    tensor = xla.shard(torch.ones(8, 8), xla.mesh((4, 2)), ("a", None))
    with xla.Host(rank, 2), xla.nothing_compiled():
        xla_dcp.save({"object": argparse.Namespace(t=tensor)}, uri)


def test_a_spread_tensor_inside_an_object_is_refused_rather_than_gathered(workers, tmp_path):
    for error in workers.outcomes(2, _save_hidden_shards, tmp_path):
        assert isinstance(error, CheckpointError)
        assert "'object' cannot be saved" in str(error)
