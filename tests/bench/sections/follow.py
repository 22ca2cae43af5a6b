"""How soon a follower serves a delta, beside the step that made it.

A table has a million rows (dim 128, row-wise Adagrad), all cached. A step through the C library
looks 100,000 distinct rows up, in bags of 10, and updates them. The time runs from the start of
`embctl publish --once --weights-only` until a lookup on the daemon of an `embctl follow`, which
looks for links at its default pace, gives the new values. Both daemons and the folder share a disk.
"""

import time

import numpy as np

from bench.report import Report, alternate
from bench.trainer import cached, step_seconds
from bench.workload import THREADS, Shape
from harness.daemon import Daemon, wait_until
from harness.replicas import Embctl
from harness.training import unpooled


def run(report: Report) -> None:
    rows = 200_000 if report.quick else 1_000_000
    shape = Shape(tables=1, rows=rows, dim=128, batch=10_000, bag=10, exponent=0)
    settings = {"server.threads": THREADS, "cache.device": "cpu", "cache.size": "192MiB"}
    random = np.random.default_rng(0)
    with (
        cached(shape, "rowwise_adagrad") as model,
        Daemon(settings, variant="release") as replica,
        Embctl(replica.start(), "follow", folder := replica.folder / "links") as follower,
    ):
        publisher = Embctl(model.daemon, "publish", folder, "--weights-only")
        publisher.once()
        wait_until(lambda: follower.reports, "the full export to be served")
        client = replica.connect()
        served, keys = client.open_table("0"), model.trainer.share(np.zeros((4, 1, 100_000), int))

        def step(_: int) -> float:
            keys[:] = random.choice(rows, keys.shape[-1], replace=False)
            return step_seconds(model.trainer.run, keys)

        def reach(number: int) -> float:
            publisher.once()
            wait_until(lambda: client.step_count == model.client.step_count, "the last delta")
            step(number)
            sample = keys[0, 0, :64].copy()
            expected = model.tables[0].read(sample)["weight"]

            def serves() -> bool:
                batch = client.lookup([unpooled(served, sample)], train=False)
                return bool((batch.outputs[0] == expected).all())

            assert not serves()
            start = time.perf_counter()
            (link,) = publisher.once()
            wait_until(serves, "the delta to be served")
            seconds = time.perf_counter() - start
            assert (link["full"], link["rows"]) == (False, keys.shape[-1])
            return seconds

        times = alternate({"step": step, "reach": reach}, 2 if report.quick else 5)
    name = "from the start of a delta to a follower serving it ÷ a step"
    report.ratio(name, times["reach"], times["step"], at_most=100)
