"""The host's part of the two "gpu" workloads, against a back end that does nothing.

Only touched rows exist, and the steps that made them are replayed. The keys are in memory that the
daemon shares, so that the trainer's copying takes no core from it.
"""

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from bench.report import Report, alternate, duration
from bench.trainer import Trainer, row_bytes
from bench.workload import THREADS, Keys, Shape
from harness import builds
from harness.daemon import Daemon

CACHED = Shape(tables=10, rows=1_677_721, dim=128, batch=104_857, bag=0, exponent=1.05)
TIERED = dataclasses.replace(CACHED, rows=26_843_545)
ROW_BYTES = row_bytes("adam", CACHED.dim)
DEPTH = 2
ROUNDS = 4
PROJECTED_CORES = 16


class Host:
    """A daemon that has trained on all of the keys, and a trainer that replays them in rounds."""

    def __init__(self, daemon: Daemon, times: Path, shape: Shape, keys: Keys) -> None:
        self.daemon, self.times = daemon, times
        self.client = daemon.connect()
        for i in range(shape.tables):
            self.client.table(str(i), dim=shape.dim, optimizer="adam")
        self.trainer = Trainer(daemon.socket, "default", shape)
        self.keys = self.trainer.share(keys)
        self.trainer.run(self.keys)
        self.samples: list[dict[str, float]] = []

    def counters(self) -> dict[str, float]:
        stats = {k: v for k, v in self.client.stats().items() if isinstance(v, int | float)}
        _, task_ns, longest_ns = np.fromfile(self.times, np.uint64).tolist()
        seconds = {"tasks": task_ns / 1e9, "longest": longest_ns / 1e9}
        return stats | seconds | {"wall": time.perf_counter()}

    def replay(self, number: int, depth: int = DEPTH) -> float:
        """Notes what each step of a round took, and gives its time."""
        keys = np.split(self.keys, ROUNDS + 1)[number % (ROUNDS + 1)]
        before = self.counters()
        self.trainer.run(keys, depth)
        after = self.counters()
        assert after["rows_read"] == after["rows_written"] == 0, "the tiers do not hold all rows"
        self.samples.append({name: (after[name] - before[name]) / len(keys) for name in after})
        return self.samples[-1]["wall"]

    def taken(self) -> dict[str, np.ndarray]:
        """The rounds since the last call, but for the first, which is a warm-up."""
        samples, self.samples = self.samples[1:], []
        return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


@contextmanager
def host(shape: Shape, keys: Keys, rows: int, threads: int, idle: bool = True) -> Iterator[Host]:
    """In the tiered case the cache holds 80% of the rows, and the RAM tier the rest."""
    tiered = shape.rows / shape.batch > 100
    settings = {
        "cache.device": "cuda" if idle else "cpu",
        "cache.size": int(rows * ROW_BYTES * (0.8 if tiered else 1.05)) + (2 << 20),
        "cache.host_size": int(rows * ROW_BYTES * 0.25) if tiered else 0,
        "server.threads": threads,
        "server.request_memory": "16GiB",
    }
    with tempfile.NamedTemporaryFile() as times:
        times.truncate(24)
        program = builds.built("bench/idle_daemon" if idle else "embcached")
        env = {"EMBC_BENCH_PASSES": times.name}
        with Daemon(settings, variant="release", program=program, env=env) as daemon:
            made = Host(daemon.start(), Path(times.name), shape, keys)
            yield made
            made.trainer.close()
            made.client.drop_model()


def touched_rows(keys: Keys, shape: Shape) -> int:
    seen = np.zeros((shape.tables, shape.rows), bool)
    for table in range(shape.tables):
        seen[table, keys[:, table]] = True
    return int(seen.sum())


def miss_and_hit(one: Host, hit_stages: list[str]) -> list[list[float]]:
    """What a miss takes, and what a row takes in these stages, with no prefetch to blur them."""
    for number in range(ROUNDS + 1):
        one.replay(number, depth=0)
    took = one.taken()
    assert (took["host_hits"] == took["misses"]).all()
    hit = sum(took[f"{stage}_seconds"] for stage in hit_stages) / (took["hits"] + took["misses"])
    return [list(took["room_seconds"] / took["misses"]), list(hit)]


def report_case(report: Report, label: str, shape: Shape, steps: int) -> list[list[float]]:
    keys = shape.keys(0, steps)
    rows = touched_rows(keys, shape)
    with ExitStack() as stack:
        hosts = {
            str(n): stack.enter_context(host(shape, keys, rows, n)) for n in {1, min(THREADS, 2)}
        }
        walls = alternate({n: each.replay for n, each in hosts.items()}, ROUNDS)
        took = hosts["1"].taken()
        costs = miss_and_hit(hosts["1"], ["find"]) if label == "tiered" else []
    serial = took["wall"] - took["tasks"]  # with the trainer's own time, and the socket's
    moved = np.median(took["host_hits"])
    detail = f"{rows:,} rows; {moved:,.0f} a step come from the RAM tier"
    report.add(f"{label}: a step on one thread", list(1e3 * took["wall"]), "ms", detail=detail)
    report.add(f"{label}: serial share of that", list(100 * serial / took["wall"]), "%", at_most=3)
    shares = list(100 * took["longest"] / took["tasks"])
    report.add(f"{label}: the longest task ÷ its pass", shares, "%", at_most=100 / 32)
    if "2" in walls:
        report.ratio(f"{label}: gain from a second thread", walls["1"], walls["2"], at_least=1.8)
    # Graham's bound: a pass takes its even share, and its longest task more at worst.
    projected = serial + took["tasks"] / PROJECTED_CORES + took["longest"]
    name = f"{label}: a step on {PROJECTED_CORES} cores, as a projection"
    detail = f"{duration(statistics.median(serial))} of it is serial; memory is taken to keep up"
    report.add(name, list(1e3 * projected), "ms", detail=detail)
    return costs or [list(took["find_seconds"] / took["hits"])]


def run(report: Report) -> None:
    def smaller(shape: Shape, times: int) -> Shape:
        return dataclasses.replace(shape, rows=shape.rows // times, batch=shape.batch // times)

    times, steps = (8, 20) if report.quick else (1, 100)
    (find,) = report_case(report, "cached", smaller(CACHED, times), steps)
    miss, _ = report_case(report, "tiered", smaller(TIERED, times), steps)
    report.ratio("a miss that the RAM tier serves ÷ finding a cached row", miss, find, at_most=12)

    shape = smaller(TIERED, 8 * times)
    keys = shape.keys(0, steps)
    with host(shape, keys, touched_rows(keys, shape), THREADS, idle=False) as real:
        costs = miss_and_hit(real, ["lookup", "update"])
    name = "on the CPU back end, such a miss ÷ a row's lookup and update"
    report.ratio(name, *costs, at_most=1.5)
