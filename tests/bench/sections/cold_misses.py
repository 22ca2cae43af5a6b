"""The daemon's misses against an exact LRU cache of the same size, on the same keys.

No row is stored and nothing is prefetched: the disk has no say in which rows are kept, and a
prefetch would tell the daemon the future.
"""

from bench.cold.keys import LRU, Stream, ageing, churn, jump, shape_for, steady
from bench.cold.trainer import Trainer

STEPS = 200
STREAMS = {
    "steady": (steady, 0.85),
    "ageing": (ageing, 1),
    "churning": (churn, 1),
    "jumping": (jump, None),
}


def misses(ours, lru, batches):
    before = ours.client.stats()["misses"]
    for keys in batches:
        ours.client.lookup(ours.bags(keys), train=False)
    return ours.client.stats()["misses"] - before, sum(map(lru.lookup, batches))


def run(report):
    shape = shape_for(report)
    for name, (drift, at_most) in STREAMS.items():
        stream, lru = Stream(shape, drift), LRU(shape.rows, shape.cache_rows)
        with Trainer(shape) as ours:
            ours.start()
            misses(ours, lru, stream.take(STEPS))
            mine, theirs = misses(ours, lru, stream.take(STEPS))
        detail = f"{mine / STEPS:,.0f} ÷ {theirs / STEPS:,.0f} a step"
        report.add(f"misses to LRU's, {name} keys", mine / theirs, at_most=at_most, detail=detail)
