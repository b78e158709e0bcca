"""Check saving, restoring, resharding and preemption on your pod and your bucket.

Run it on every host at once:

    python check_pod.py gs://my-bucket/scratch

It needs xla_dcp and torch_xla. It works in a new folder under the URI, and removes that on success.
"""

import argparse
import json
import os
import secrets
import signal

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr

import xla_dcp
from xla_dcp.format.commit import delete_checkpoint
from xla_dcp.stores.uris import open_store

LAYERS, COLUMNS = 8, 4096
# An odd shape pads its shards, and a replicated tensor must be stored only once.
EXTRAS = {"uneven": ((1021, 509), torch.bfloat16), "replicated": ((257, 129), torch.int32)}


class Checks:
    def __init__(self, uri, megabytes, storage_options):
        self._uri, self._options = uri, {"storage_options": storage_options}
        devices = xr.global_runtime_device_count()
        rows = devices * max(1, round(megabytes * 1e6 / (4 * LAYERS * COLUMNS * devices)))
        self._layouts = {f"layer{n}": ((rows, COLUMNS), torch.float32) for n in range(LAYERS)}
        self._layouts |= EXTRAS
        across = 2 - devices % 2
        self._first = xs.Mesh(np.arange(devices), (devices, 1), ("x", "y"))
        self._second = xs.Mesh(np.arange(devices), (across, devices // across), ("x", "y"))

    def save(self):
        state = self._state(self._first, 1)
        return xla_dcp.save(state, f"{self._uri}/saved", **self._options)

    def restore_on_the_same_mesh(self):
        return self._restore("saved", self._first, 1)

    def restore_on_another_mesh(self):
        return self._restore("saved", self._second, 1)

    def load_without_a_template(self):
        uri, mesh = f"{self._uri}/saved", self._second
        self._require(xla_dcp.load(uri, mesh=mesh, partition=spec_of, **self._options), mesh, 1)

    def dcp_plug_ins(self):
        uri, state = f"{self._uri}/saved", self._state(self._first, 0)
        writer = xla_dcp.XLAWriter(uri, **self._options)
        dcp.save(self._state(self._second, 2), storage_writer=writer)
        dcp.load(state, storage_reader=xla_dcp.XLAReader(uri, **self._options))
        self._require(state, self._first, 2)

    def async_save_staged_on_the_host(self):
        return self._save_while_training("host", 3)

    def async_save_staged_on_the_device(self):
        return self._save_while_training("device", 4)

    def sigterm_to_the_last_host(self):
        state, step = self._state(self._first, 5), 0
        options = {"every": None, "keep": 1, **self._options}
        with xla_dcp.CheckpointManager(self._uri, **options) as manager:
            manager.save(step, state, force=True)
            if dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            while not manager.preempted:
                dist.barrier()
                manager.save(step := step + 1, state)
            if manager.steps() != [step]:
                raise SystemExit(f"FAILED: expected only step {step}, not {manager.steps()}")
        self._restore(step, self._second, 5)
        return manager.last_save

    def _save_while_training(self, staging, seed):
        state = self._state(self._first, seed)
        future = xla_dcp.async_save(state, f"{self._uri}/saved", staging=staging, **self._options)
        for tensor in state.values():
            tensor.add_(1)
        torch_xla.sync()
        stats = future.result()
        self._restore("saved", self._second, seed)
        return stats

    def _restore(self, name, mesh, seed):
        state = self._state(mesh, 0)
        report = xla_dcp.restore(state, f"{self._uri}/{name}", **self._options)
        self._require(state, mesh, seed)
        return report.stats

    def _state(self, mesh, seed):
        """Made on the devices, so that no host ever holds a whole tensor."""
        state = {}
        for number, (key, (shape, dtype)) in enumerate(self._layouts.items()):
            rows, columns = (torch.arange(n, dtype=torch.int32).to("xla") for n in shape)
            numbers = rows[:, None] * 4099 + columns * 7 + (seed * 31 + number)
            # These are whole numbers that the dtype holds exactly.
            state[key] = (numbers % (251 if dtype == torch.bfloat16 else 16777213)).to(dtype)
            xs.mark_sharding(state[key], mesh, spec_of(key, shape))
        torch_xla.sync(wait=True)
        return state

    def _require(self, state, mesh, seed):
        expected = self._state(mesh, seed)
        wrong = torch.stack([(state[key] != expected[key]).any() for key in expected]).cpu()
        if keys := [key for key, differs in zip(expected, wrong, strict=True) if differs]:
            raise SystemExit(f"FAILED: wrong values in {keys}; the files stay at {self._uri}")


def spec_of(key, _):
    return (None, None) if key == "replicated" else ("x", "y")


def check(uri, megabytes, storage_options=None):
    names = [f"xla-dcp-check-{secrets.token_hex(4)}"]
    dist.broadcast_object_list(names)
    uri = f"{uri.rstrip('/')}/{names[0]}"
    say = print if dist.get_rank() == 0 else lambda *_, **__: None
    say(f"{dist.get_world_size()} hosts, {xr.global_runtime_device_count()} {xr.device_type()}s")
    checks = Checks(uri, megabytes, storage_options)
    for name in [name for name in vars(Checks) if not name.startswith("_")]:
        stats = getattr(checks, name)()
        say(f"ok  {name.replace('_', ' ')}", *([f"\n    {stats}"] if stats else []), flush=True)
    dist.barrier()
    if dist.get_rank() == 0:
        store = open_store(uri, storage_options)
        for folder in store.listing().folders:
            delete_checkpoint(store.child(folder))
        store.remove_if_empty()
    dist.barrier()
    say("All checks passed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("uri", help="a folder that every host can write to")
    parser.add_argument("--megabytes", type=float, default=1000, help="the size of the state")
    parser.add_argument("--storage-options", type=json.loads, help="a JSON object")
    arguments = parser.parse_args()
    xr.use_spmd()
    dist.init_process_group("gloo", init_method="xla://")
    check(arguments.uri, arguments.megabytes, arguments.storage_options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
