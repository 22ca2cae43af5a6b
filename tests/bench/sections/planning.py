"""What planning costs the host for each key of the "gpu" workload, with every row cached.

It is the daemon's own time in its plan and find stages. Neither depends on a row's width, so the
rows are narrow here.
"""

import functools
from contextlib import ExitStack

import numpy as np

import embcache
from bench.report import Report, alternate
from bench.workload import THREADS, Keys, Shape
from harness.daemon import Daemon

SHAPE = Shape(tables=10, rows=1_677_721, dim=4, batch=104_857, bag=1, exponent=1.05)
TARGETS_NS = {1: 15, 2: 9}
STAGES = ("plan", "find")


class Planner:
    """A daemon that holds the rows of all the steps, and no others."""

    def __init__(self, daemon: Daemon, keys: Keys) -> None:
        self.client = daemon.connect()
        self.tables = [
            self.client.table(str(i), dim=SHAPE.dim, optimizer="sgd") for i in range(SHAPE.tables)
        ]
        self.stage_ns: list[list[float]] = []
        self.look_up(keys)

    def look_up(self, keys: Keys) -> None:
        for step in keys:
            features = [
                embcache.Feature(table, own, None, pooling="none")
                for table, own in zip(self.tables, step)
            ]
            self.client.lookup(features, train=True)

    def ns_per_key(self, rounds: list[Keys], number: int) -> float:
        keys = rounds[number]
        before = self.client.stats()
        self.look_up(keys)
        after = self.client.stats()
        assert after["misses"] == before["misses"], "some rows were not in the cache"
        seconds = [after[f"{stage}_seconds"] - before[f"{stage}_seconds"] for stage in STAGES]
        self.stage_ns.append([1e9 * own / keys.size for own in seconds])
        return sum(self.stage_ns[-1])


def run(report: Report) -> None:
    steps, round_count = (8, 3) if report.quick else (100, 9)
    keys = SHAPE.keys(0, steps)
    planners = {}
    with ExitStack() as stack:
        for threads in (count for count in TARGETS_NS if count <= THREADS):
            settings = {"cache.size": "256MiB", "cache.device": "cpu", "server.threads": threads}
            daemon = stack.enter_context(Daemon(settings, variant="release"))
            planners[threads] = Planner(daemon.start(), keys)
        rounds = np.split(keys, round_count + 1)
        times = alternate(
            {str(n): functools.partial(own.ns_per_key, rounds) for n, own in planners.items()},
            round_count,
        )
    for threads, planner in planners.items():
        parts = zip(STAGES, np.median(planner.stage_ns[1:], axis=0))
        report.add(
            f"planning a key on {threads} thread{'s' * (threads > 1)}",
            times[str(threads)],
            "ns",
            at_most=TARGETS_NS[threads],
            detail=", ".join(f"{stage} {ns:.3g} ns" for stage, ns in parts),
        )
