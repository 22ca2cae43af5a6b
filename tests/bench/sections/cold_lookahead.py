"""The rows that the daemon brings in at each depth of prefetch, against Belady's optimum.

No row is stored: the disk has no say in which rows are kept.
"""

import itertools

import numpy as np

from bench.cold.keys import Stream, shape_for
from bench.cold.trainer import Trainer

DEPTHS = [0, 3, 16, 64, 128, 1024]
WARM_STEPS, STEPS = 200, 200


def optimum(shape, batches):
    """Each batch's misses, if the rows whose next use is farthest make way for them."""
    distinct = [np.unique(keys) for keys in batches]
    next_use = np.full(shape.rows, len(batches))
    later = []
    for step in reversed(range(len(batches))):
        later.append(next_use[distinct[step]])
        next_use[distinct[step]] = step
    is_cached, cached = np.zeros(shape.rows, bool), np.zeros(0, np.int64)
    for keys, uses in zip(distinct, reversed(later)):
        missed = keys[~is_cached[keys]]
        is_cached[missed] = True
        cached = np.concatenate([cached, missed])
        if len(cached) > shape.cache_rows:
            cached = cached[np.argpartition(next_use[cached], shape.cache_rows)]
            is_cached[cached[shape.cache_rows :]] = False
            cached = cached[: shape.cache_rows]
        next_use[keys] = uses
        yield len(missed)


def brought_in(shape, batches, depth):
    with Trainer(shape) as ours:
        ours.start({"server.request_memory": "1GiB"})
        counts = []
        for step, bags in zip(range(WARM_STEPS + STEPS + 1), ours.prefetched(batches, depth)):
            ours.client.lookup(bags, train=False)
            if step in (WARM_STEPS, WARM_STEPS + STEPS):
                stats = ours.client.stats()
                counts.append(stats["misses"] + stats["prefetched_rows"])
    return (counts[1] - counts[0]) / STEPS


def run(report):
    shape = shape_for(report)
    batches = Stream(shape).take(WARM_STEPS + STEPS + max(DEPTHS) + 1)
    misses = itertools.islice(optimum(shape, batches), WARM_STEPS + 1, WARM_STEPS + STEPS + 1)
    best = sum(misses) / STEPS
    rows = [brought_in(shape, batches, depth) for depth in DEPTHS]
    for depth, count in zip(DEPTHS, rows):
        report.add(
            f"rows read ÷ Belady's optimum, {depth} batches ahead",
            count / best,
            at_most=1.1 if depth >= 128 else None,
            detail=f"{count:,.0f} ÷ {best:,.0f} a step",
        )
    worst = max(deep / shallow for shallow, deep in itertools.combinations(rows, 2))
    report.add("rows read at any depth ÷ at any shallower one", worst, at_most=1.02)
