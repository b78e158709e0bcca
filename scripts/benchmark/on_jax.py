"""The same arrays and meshes in Orbax, on eight JAX CPU devices."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from scripts.benchmark.workloads import REPEATS, emptied, repeats, shapes_of, timed, values

jax.config.update("jax_num_cpu_devices", 8)


def _sharding(shape):
    return NamedSharding(
        Mesh(np.array(jax.devices()).reshape(shape), ("a", "b")), PartitionSpec("a", "b")
    )


def local(_, tmpfs, workload):
    results, shapes = {}, shapes_of(workload)
    state = {
        key: jax.device_put(values(number, shape), _sharding((8, 1)))
        for number, (key, shape) in enumerate(shapes.items())
    }
    # Compression is on by default, and only costs time on this data, so both ways are tried.
    for variant, compress in (("@zstd", True), ("@raw", False)):
        checkpointer = ocp.Checkpointer(
            ocp.StandardCheckpointHandler() if compress else _uncompressed()
        )
        for keep in repeats(REPEATS[workload]):
            emptied(tmpfs)
            with timed(results, f"save {workload}{variant}", keep):
                checkpointer.save(tmpfs, state)
        for name, mesh in (("load", (8, 1)), ("reshard", (2, 4))):
            like = {
                k: jax.ShapeDtypeStruct(s, np.float32, sharding=_sharding(mesh))
                for k, s in shapes.items()
            }
            for keep in repeats(REPEATS[workload]):
                with timed(results, f"{name} {workload}{variant}", keep):
                    restored = jax.block_until_ready(_restore(checkpointer, tmpfs, like, compress))
            if not all(np.array_equal(restored[key], state[key]) for key in shapes):
                raise SystemExit("a restored array is wrong")
    return results


def _uncompressed():
    return ocp.PyTreeCheckpointHandler(use_compression=False)


def _restore(checkpointer, folder, like, standard):
    if standard:
        return checkpointer.restore(folder, like)
    arguments = ocp.checkpoint_utils.construct_restore_args(like)
    return checkpointer.restore(folder, args=ocp.args.PyTreeRestore(like, restore_args=arguments))
