"""Restores with layout rules, against restores of the same tensors from a checkpoint that fits."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import xla_dcp
from scripts.benchmark.on_bucket import SLOW, bucket_and_ranks
from scripts.benchmark.workloads import emptied, repeats, timed, values
from tests.support import counting
from xla_dcp.layout import Concat, Resize, Split, Stack, Transpose, Unstack

LAYERS, WIDTH, QKV = 8, 2048, ["q", "k", "v"]


def _layers(**shapes):
    return {f"layers.{n}.{name}": x for n in range(LAYERS) for name, x in shapes.items()}


_APART = _layers(q=(WIDTH, WIDTH), k=(WIDTH, WIDTH), v=(WIDTH, WIDTH), norm=(WIDTH,))
_STACKED = {f"layers.{x}": (LAYERS, *_APART[f"layers.0.{x}"]) for x in [*QKV, "norm"]}
_THIRDS = [WIDTH] * 3
# The saved shapes, and the rules.
CASES = {
    "concat": (_APART, [Concat(QKV, "qkv")]),
    "split rows": (_layers(qkv=(3 * WIDTH, WIDTH)), [Split("qkv", QKV, 0, _THIRDS)]),
    "split columns": (_layers(qkv=(WIDTH, 3 * WIDTH)), [Split("qkv", QKV, 1, _THIRDS)]),
    "stack": (_APART, [Stack("layers.{i}.{rest}", "layers.{rest}")]),
    "unstack and concat": (
        _STACKED,
        [Unstack("layers.{rest}", "layers.{i}.{rest}"), Concat(QKV, "qkv")],
    ),
    "resize": ({"embed": (49152 - 47, WIDTH)}, [Resize("embed", size=49152)]),
    "transpose": (_layers(qkv=(WIDTH, 3 * WIDTH)), [Transpose("qkv")]),
}


def _on_xla(tensor, mesh):
    from tests.support import xla

    spec = (*[None] * (tensor.ndim - 2), "a", "b") if tensor.ndim > 1 else ("a",)
    return xla.shard(tensor, xla.mesh(mesh), spec)


def _prepare(case, uri, **options):
    """Save it before and after its rules, and return what a restore must give."""
    shapes, rules = CASES[case]
    saved = {key: torch.from_numpy(values(n, x)) for n, (key, x) in enumerate(shapes.items())}
    xla_dcp.save(saved, f"{uri}/before", overwrite=True, alone=True, **options)
    expected = xla_dcp.load(f"{uri}/before", layout=rules, **options)
    xla_dcp.save(expected, f"{uri}/after", overwrite=True, alone=True, **options)
    return expected


def _time(results, title, case, state, uri, count, **options):
    seconds = {}
    for keep in repeats(count):
        with timed(seconds, "without", keep):
            xla_dcp.restore(state, f"{uri}/after", **options)
        with timed(seconds, "with", keep):
            xla_dcp.restore(state, f"{uri}/before", layout=CASES[case][1], **options)
    results[f"{title}, {case}, seconds without rules"] = seconds["without"]
    ratios = zip(seconds["with"], seconds["without"], strict=True)
    results[f"{title}, {case}, times as long"] = [one / other for one, other in ratios]


def local(_, tmpfs):
    results = {}
    for case in CASES:
        expected = _prepare(case, emptied(tmpfs))
        for title, place in {"CPU": lambda x: x, "XLA": lambda x: _on_xla(x, (2, 4))}.items():
            state = {key: place(torch.zeros_like(x)) for key, x in expected.items()}
            _time(results, title, case, state, tmpfs, 5)
            with counting.data_reads() as reads:
                xla_dcp.restore(state, f"{tmpfs}/before", layout=CASES[case][1])
            if not all(torch.equal(state[key].cpu(), x) for key, x in expected.items()):
                raise SystemExit("a restored tensor is wrong")
            needed = sum(tensor.nbytes for tensor in expected.values())
            results[f"{title}, {case}, times the bytes"] = [counting.total(reads) / needed]
    return results


def _on_bucket(rank, case, options):
    results, uri = {}, "gs://bucket/layout"
    state = _prepare(case, uri, storage_options=options)
    _time(results, "bucket", case, state, uri, 2, storage_options=options)
    return results


def bucket(_):
    results = {}
    with bucket_and_ranks(**SLOW) as (server, ranks):
        for case in CASES:
            results |= ranks.run(1, _on_bucket, case, server.options, group=None)[0]
    return results


def _by_rows(shapes, mesh):
    """Rows are those of one layer, as under FSDP2 or a scan."""
    return {
        key: distribute_tensor(
            torch.zeros(shape), mesh, [Shard(max(0, len(shape) - 2))], src_data_rank=None
        )
        for key, shape in shapes.items()
    }


def _share_read(rank, case, uri):
    mesh, (shapes, rules) = init_device_mesh("cpu", (dist.get_world_size(),)), CASES[case]
    xla_dcp.save(_by_rows(shapes, mesh), uri, overwrite=True)
    shapes = {key: x.shape for key, x in xla_dcp.load(uri, layout=rules, device="meta").items()}
    state = _by_rows(shapes, mesh)
    with counting.data_reads() as reads:
        xla_dcp.restore(state, uri, layout=rules)
    return counting.total(reads) / sum(x.to_local().nbytes for x in state.values())


def shares(_, tmpfs):
    """What the worst of four ranks reads, over what it holds."""
    with bucket_and_ranks() as (_, ranks):
        return {
            f"4 ranks, {case}, times the bytes": [max(ranks.run(4, _share_read, case, tmpfs))]
            for case in CASES
        }


def many_keys(_, tmpfs):
    """Experts of two matrices each, which become one stack for each layer, and come apart again."""
    rules = [Concat(["w1", "w3"], "w"), Stack("experts.{i}.w", "experts.w")]
    back = [Unstack("experts.w", "experts.{i}.w"), Split("w", ["w1", "w3"])]
    seconds = {}
    for count in (5_000, 50_000):
        names = (f"layers.{n // 500}.experts.{n // 2 % 250}.w{n % 2 * 2 + 1}" for n in range(count))
        apart = {name: torch.ones(8, 8) for name in names}
        xla_dcp.save(apart, f"{emptied(tmpfs)}/apart")
        xla_dcp.save(fused := xla_dcp.load(f"{tmpfs}/apart", layout=rules), f"{tmpfs}/fused")
        for title, state, name, layout in [
            ("no rules", apart, "apart", None),
            ("concat and stack", fused, "apart", rules),
            ("unstack and split", apart, "fused", back),
        ]:
            with timed(seconds, f"{count} keys, {title}"):
                xla_dcp.restore(state, f"{tmpfs}/{name}", layout=layout)
    return seconds
