"""The ends of the range: a lookup of one key, and the time per key as batches and tables grow."""

import dataclasses
import functools
import statistics
from contextlib import ExitStack

import numpy as np

from bench.native import call
from bench.report import Report, alternate, duration
from bench.trainer import Trainer, cached, step_seconds
from bench.workload import Shape

ROWS = 4_000_000  # in all tables together
DIM = 64
BAG = 10


def one_key(report: Report, trainer: Trainer) -> None:
    count = 2000 if report.quick else 10_000
    tails: dict[str, list[float]] = {"ours": [], "bare": []}

    def median(who: str, number: int) -> float:
        seconds = np.empty(count)
        if who == "bare":
            call("trainer", "time_bare_round_trips", None, count, seconds)
        else:
            keys = np.random.default_rng(number).integers(trainer.shape.rows, size=count)
            call("trainer", "time_single_lookups", None, trainer.handle, keys, count, seconds)
        tails[who].append(float(np.percentile(seconds, 99)))
        return float(np.median(seconds))

    medians = alternate({who: functools.partial(median, who) for who in tails}, 7)
    name = "one-key lookup ÷ bare socket round trip"
    report.ratio(f"{name}, p50", medians["ours"], medians["bare"], at_most=3)
    report.ratio(f"{name}, p99", tails["ours"][1:], tails["bare"][1:])


def seconds_per_key(trainer: Trainer, number: int) -> float:
    shape = trainer.shape
    keys = shape.keys(number + shape.batch, 1 + max(2, 1_000_000 // shape.keys_per_step))
    return step_seconds(trainer.run, keys) / shape.keys_per_step


def run(report: Report) -> None:
    """Keys are uniform, so that about the same share of them is distinct in every case."""
    rows = ROWS // 2 if report.quick else ROWS
    trainers = {}
    with ExitStack() as stack:
        for tables in (1, 1000):
            small = Shape(tables, rows // tables, DIM, 100_000 // BAG // tables, BAG, exponent=0)
            model = stack.enter_context(
                cached(small, "rowwise_adagrad" if report.quick else "adam")
            )
            large = dataclasses.replace(small, batch=10 * small.batch)
            trainers[tables, "100k"] = model.trainer
            trainers[tables, "1M"] = Trainer(model.daemon.socket, "default", large)
            stack.callback(trainers[tables, "1M"].close)
        one_key(report, trainers[1, "100k"])
        times = alternate(
            {
                f"{keys} keys in {tables}": functools.partial(seconds_per_key, trainer)
                for (tables, keys), trainer in trainers.items()
            },
            3 if report.quick else 7,
        )
    report.data["seconds per key"] = times
    report.add(
        "time per key, slowest ÷ fastest of 100k and 1M keys in 1 and 1,000 tables",
        [max(cases) / min(cases) for cases in zip(*times.values())],
        at_most=1.5,
        detail=", ".join(duration(statistics.median(own)) for own in times.values()),
    )
