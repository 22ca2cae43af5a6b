"""The step rate at cache sizes from 1% of the table to all of it, and its chart.

The workload is a sixteenth of its size here, so that the larger caches can be filled in time.
"""

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.cold.keys import MIB, Shape, Stream, keys_of
from bench.cold.trainer import Trainer
from harness import builds

SHARES = (1 / 96, 1 / 32, 1 / 8, 1 / 4, 1 / 2, 1.05)
INK, GRID, LINE = "#52514e", "#e4e3df", "#2a78d6"


def fill(ours, rows):
    """Trains on the most popular rows, which a large cache would take long to come by."""
    ranks = np.arange(min(rows, ours.shape.rows))[::-1]
    size = ours.shape.keys_per_step
    ours.train(np.resize(keys_of(ranks, ours.shape.rows), (-(-len(ranks) // size), size)))


def draw(shape, rates, path):
    """`rates` has each round's steps a second, by cache size in bytes."""
    sizes = np.array(list(rates)) / MIB
    low, median, high = np.percentile(list(rates.values()), [0, 50, 100], axis=1)
    axes = Figure(figsize=(7, 3.6), layout="constrained").subplots()
    axes.fill_between(sizes, low, high, color=LINE, alpha=0.15, linewidth=0)
    axes.plot(sizes, median, "o-", color=LINE, linewidth=2, markersize=5)
    for size, rate in zip(sizes, median):
        place = {"xytext": (-4, 8), "textcoords": "offset points", "ha": "right"}
        axes.annotate(f"{rate:,.0f}", (size, rate), color=INK, **place)
    labels = [f"{size:,.0f} MiB\n{size * MIB / shape.table_bytes:.0%}" for size in sizes]
    axes.set(xscale="log", xlim=(sizes[0] / 1.4, sizes[-1] * 1.2), ylim=(0, 1.15 * high.max()))
    axes.set_xticks(sizes, labels)
    axes.set_xlabel("cache.size, and its share of the table", color=INK)
    title = f"Training steps a second ({shape.rows:,} rows, {shape.keys_per_step:,} keys a step)"
    axes.set_title(title, loc="left", fontsize=11)
    axes.minorticks_off()
    axes.tick_params(colors=INK, length=0)
    axes.grid(axis="y", color=GRID)
    axes.spines[:].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "embcache"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def run(report):
    shape, steps = (Shape().smaller(40), 20) if report.quick else (Shape().smaller(16), 120)
    stream, rates = Stream(shape), {}
    with Trainer(shape) as ours:
        ours.load()
        for share in SHARES:
            size = round(share * shape.table_bytes / MIB) * MIB
            ours.resize(size)
            fill(ours, size // shape.row_bytes)
            ours.train(stream.take(steps))
            rates[size] = [steps / ours.train(stream.take(steps)) for _ in range(3)]
            report.add(f"steps a second, {size // MIB} MiB cache", rates[size], "")
    draw(shape, rates, builds.folder() / "bench" / "step-rate.svg")
