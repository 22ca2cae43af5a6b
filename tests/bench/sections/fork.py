"""The time to fork a snapshot and read a row of the fork, at two sizes of a trained table."""

import itertools
import time
from collections.abc import Callable

import numpy as np

from bench.report import Report, alternate
from harness.daemon import Daemon

DIM = 64
BATCH = 100_000


def run(report: Report) -> None:
    few = BATCH if report.quick else 4 * BATCH
    names = (f"fork-{number}" for number in itertools.count())
    with Daemon({"cache.size": "128MiB"}, variant="release") as daemon:
        daemon.start()

        def forker(rows: int) -> Callable[[int], float]:
            client = daemon.connect(f"source-{rows}")
            table = client.table("t", dim=DIM, optimizer="sgd")
            for keys in np.random.default_rng(0).permutation(rows).reshape(-1, BATCH):
                table.write(keys, np.ones((BATCH, DIM), np.float32))
            client.snapshot("start")

            def measure(_: int) -> float:
                name, start = next(names), time.perf_counter()
                client.fork(name, "start")
                fork = daemon.connect(name)
                weight = fork.open_table("t").read([rows - 1])["weight"]
                seconds = time.perf_counter() - start
                assert (weight == 1).all() and len(fork.open_table("t")) == rows
                fork.drop_model()
                return seconds

            return measure

        report.data = times = alternate({"few": forker(few), "many": forker(10 * few)}, 11)
    report.ratio(
        f"a fork of {10 * few:,} rows ÷ one of {few:,}", times["many"], times["few"], at_most=2
    )
