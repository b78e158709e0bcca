"""The tables and the chart, from a file of samples."""

import json
import sys
from pathlib import Path
from statistics import median

TRAINER_CASES = ("one rank", "DDP", "FSDP2", "XLA", "XLA, device staging")
# A title, the case, the rival, and how many times faster than the rival we mean to be.
COMPARISONS = [
    ("save large, tmpfs", "save large", "peer", 2.5),
    ("save large, disk", "disk", "peer", 1),
    ("save large, disk", "disk", "plain write", 0.9),
    ("save small", "save small", "peer", 5),
    ("load large, same mesh", "load large", "peer", 2.5),
    ("load large, 8x1 onto 2x4", "reshard large", "peer", 4),
    ("save large, tmpfs", "save large", "bare loop", 0.9),
    ("save large, disk", "disk", "bare loop", 0.9),
    ("load large, same mesh", "load large", "bare loop", 0.9),
    ("load large, 8x1 onto 2x4", "reshard large", "bare loop", 0.9),
    ("load small, same mesh", "load small", "peer", None),
    ("load small, 8x1 onto 2x4", "reshard small", "peer", 15),
    ("save GPT-2 with AdamW", "save gpt2", "peer", None),
    ("load GPT-2 with AdamW, same mesh", "load gpt2", "peer", None),
    ("load GPT-2 with AdamW, 8x1 onto 2x4", "reshard gpt2", "peer", None),
    ("save large, slow bucket", "bucket save", "peer", 1),
    ("load large, slow bucket", "bucket load", "peer", 5),
    ("save large, slow bucket", "bucket save", "Orbax", 1),
    ("load large, slow bucket", "bucket load", "Orbax", 1),
    ("save 3 GiB, slow bucket", "streams save", "bare client", 0.9),
    ("load 3 GiB, slow bucket", "streams load", "bare client", 0.9),
    ("pause, host staging", "pause host", "peer", 1),
    ("pause, device staging", "pause device", "peer", 3),
    *((f"Trainer pause, {x}", f"Trainer pause, {x}", "stock Trainer", 5) for x in TRAINER_CASES),
    ("DTensor save", "dtensor save", "stock DCP", 2),
    ("DTensor load, rows onto columns", "dtensor reshard", "stock DCP", 2),
    ("DTensor save", "dtensor save", "torch-checkpointing", 1),
    ("DTensor load, rows onto columns", "dtensor reshard", "torch-checkpointing", 1),
    ("save large, tmpfs", "save large", "Orbax", 1),
    ("load large, same mesh", "load large", "Orbax", 1),
    ("load large, 8x1 onto 2x4", "reshard large", "Orbax", 1),
    ("save small", "save small", "Orbax", 1),
    ("load small, same mesh", "load small", "Orbax", 1),
    ("load small, 8x1 onto 2x4", "reshard small", "Orbax", 1),
]


def best(results, contender, case):
    """The samples of the contender's fastest variant, such as its best thread count."""
    variants = [
        s for name, s in results.items() if name.partition("@")[0] == f"{contender}: {case}"
    ]
    return min(variants, key=median, default=None)


def spread(samples):
    return f"{median(samples):.3g} ({min(samples):.3g} to {max(samples):.3g})"


def compared(results):
    for title, case, rival, target in COMPARISONS:
        if (ours := best(results, "xla_dcp", case)) and (theirs := best(results, rival, case)):
            name = "torch_xla" if rival == "peer" else rival
            yield title, name, ours, theirs, median(theirs) / median(ours), target


def print_tables(results):
    print("| case | rival | xla_dcp, s | rival, s | ratio | target |\n" + "| --- " * 6 + "|")
    for title, rival, ours, theirs, ratio, target in compared(results):
        goal = "" if target is None else f"{target:g}x" + ", **missed**" * (ratio < target)
        print(f"| {title} | {rival} | {spread(ours)} | {spread(theirs)} | {ratio:.2f}x | {goal} |")
    print("\n| figure | median (range) |\n| --- | --- |")
    shown = {f"{name}: {case}" for _, case, rival, _ in COMPARISONS for name in ("xla_dcp", rival)}
    for name, samples in results.items():
        if name.partition("@")[0] not in shown:
            print(f"| {name} | {spread(samples)} |")


def draw(results, path):
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0"})
    rows = list(compared(results))[::-1]
    figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    ratios = [row[4] for row in rows]
    colours = ["#c0504d" if ratio < 1 else "#2f6f9f" for ratio in ratios]
    bars = axes.barh([f"{row[0]} ({row[1]})" for row in rows], ratios, color=colours, log=True)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as the rival (red: slower)", xlim=(0.3, 2 * max(ratios)))
    axes.margins(y=0.01)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    samples = json.loads(Path(sys.argv[1]).read_text())
    print_tables(samples)
    if sys.argv[2:]:
        draw(samples, sys.argv[2])
