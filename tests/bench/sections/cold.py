"""Training with the table on disk, at full size: speed, memory, commits and crashes."""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.cold.keys import BAG_KEYS, Stream, shape_for
from bench.cold.peers import Fio, stopped
from bench.cold.race import race
from bench.cold.trainer import Trainer, first_weights
from bench.report import alternate, duration
from embcache import Feature


def step_rate(report, ours, stream, fio_rate):
    """The timed rounds together cover a whole cycle of compactions."""
    steps = 30 if report.quick else 300
    rounds = [stream.take(count) for count in (steps // 3, *[steps] * 4)]
    race(report, ours, rounds, fio_rate, baseline_timed_steps=steps // 6)
    report.data["stats after training"] = ours.client.stats()


def lookups_beside(ours, stream, table, batches):
    """Gives the seconds of lookups in another model while the trainer misses, and of its step."""
    seconds = []
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(ours.train, stream.take(12), depth=0)
        for keys in itertools.takewhile(lambda _: not training.done(), batches):
            bags = [Feature(table, keys, np.array([0, len(keys)]))]
            start = time.perf_counter()
            table.client.lookup(bags, train=False)
            seconds.append(time.perf_counter() - start)
            time.sleep(0.001)
    return np.array(seconds), training.result() / 12


def other_model(report, ours, stream):
    other = ours.daemon.connect("other")
    table = other.table("rows", dim=4, optimizer="sgd")
    keys = np.random.default_rng(3).permutation(80_000)
    table.write(keys, weight=first_weights(keys, 4))
    # A restore takes the rows out of the cache, so that each first lookup is a miss.
    other.snapshot("written")
    other.restore("written")
    table = other.open_table("rows")

    seconds, step = lookups_beside(ours, stream, table, keys.reshape(-1, 8))
    assert other.stats()["rows_read"] >= 8 * len(seconds)
    median, slowest = np.percentile(seconds, [50, 99])
    detail = f"{duration(median)} ÷ {duration(step)}; p99 {duration(slowest)}"
    name = "another model's 8 misses ÷ a step, p50"
    report.add(name, 100 * median / step, "%", at_most=10, detail=detail)

    seconds, _ = lookups_beside(ours, stream, table, itertools.repeat(keys[:1]))
    detail = f"p99 {duration(np.percentile(seconds, 99))}"
    report.add("its cached lookup, p50", np.median(seconds) * 1e3, "ms", detail=detail)
    other.drop_model()


def trainer_wait(report, ours, stream):
    shares, steps = [], 8
    for _ in range(3):
        plain = ours.train(stream.take(steps), depth=0) / steps
        sleeps = []

        def work(seconds=1.2 * plain, sleeps=sleeps):
            start = time.perf_counter()
            time.sleep(seconds)
            sleeps.append(time.perf_counter() - start)

        # Nothing is prefetched for the first step, so the clock starts at its end.
        ends = list(ours.steps(stream.take(steps + 1), work=work))
        shares.append(100 * (1 - sum(sleeps[1:]) / (ends[-1] - ends[0])))
    detail = f"a step without prefetch takes {duration(plain)}"
    report.add("a trainer's wait, with prefetch", shares, "%", at_most=10, detail=detail)


def train_through_commit(ours, batches, usual_steps):
    """Gives the end of each step, and the start and end of a commit on another connection."""
    other, ends = ours.daemon.connect(), []

    def commit():
        start = time.perf_counter()
        other.commit()
        return start, time.perf_counter()

    with ThreadPoolExecutor(1) as thread:
        for end in ours.steps(batches):
            ends.append(end)
            if len(ends) == usual_steps:
                committing = thread.submit(commit)
            if len(ends) > usual_steps and committing.done():
                ours.note_peaks()
                return np.array(ends), *committing.result()
    raise RuntimeError(f"a commit took longer than {len(batches) - usual_steps} steps")


def commit_gap(report, ours, stream):
    gaps, quiet_gaps, lost, seconds, usual_steps = [], [], [], [], 18
    for _ in range(3):
        ends, start, end = train_through_commit(ours, stream.take(300), usual_steps)
        before, during = np.diff(ends[5:usual_steps]), np.diff(ends[usual_steps - 1 :])
        usual = before.mean()
        gaps.append(during.max() / usual)
        quiet_gaps.append(before.max() / usual)
        lost.append(during.sum() / usual - len(during))
        seconds.append(end - start)
    detail = f"{statistics.median(quiet_gaps):.3g}× with no commit"
    report.add("longest gap in a commit, to a usual step", gaps, at_most=3, detail=detail)
    detail = f"a commit takes {duration(statistics.median(seconds))}"
    report.add("steps lost to a commit", lost, "", detail=detail)


def crash(report, ours, stream):
    seconds = []
    for _ in range(3):
        ours.train(stream.take(3))
        ours.client.commit()
        committed = ours.client.step_count
        ours.train(stream.take(8))
        keys = stream.take(1)[0]
        start = time.perf_counter()
        ours.daemon.kill()
        ours.start()
        ours.client.lookup(ours.bags(keys))
        seconds.append(time.perf_counter() - start)
        assert ours.client.step_count == committed
    report.add("from kill -9 to a whole batch served", seconds, "s", at_most=2)


def read_rate(report, ours):
    """Comes before training, when the right answer to any lookup is known. Gives fio's rate."""
    shape, random = ours.shape, np.random.default_rng(2)
    keys = random.integers(shape.rows, size=shape.keys_per_step)
    wanted = first_weights(keys, shape.dim).reshape(-1, BAG_KEYS, shape.dim).sum(axis=1)
    np.testing.assert_array_equal(ours.client.lookup(ours.bags(keys)).outputs[0], wanted)

    def our_round(depth):
        batches = random.integers(shape.rows, size=(40 if report.quick else 4, len(keys)))
        if not depth:
            ours.daemon.stop()
            ours.start()
        before, start = ours.client.stats()["rows_read"], time.perf_counter()
        for bags in ours.prefetched(batches, depth):
            ours.client.lookup(bags, train=False)
        return (ours.client.stats()["rows_read"] - before) / (time.perf_counter() - start)

    def their_round(_):
        with stopped(ours.daemon.process):
            return fio.reads_per_second(0.3 if report.quick else 1.5)

    with tempfile.TemporaryDirectory(prefix="embc-") as folder:
        with stopped(ours.daemon.process):
            fio = Fio(shape, folder, 0.1 if report.quick else 0.5)
        for how, depth, target in (
            ("with prefetch", 2, 90),
            ("from a fresh start, with none", 0, 80),
        ):
            rates = alternate({"ours": lambda _, d=depth: our_round(d), "fio": their_round}, 3)
            report.add(
                f"rows read a second, to fio, {how}",
                [100 * a / b for a, b in zip(rates["ours"], rates["fio"])],
                "%",
                at_least=target,
                detail=" ÷ ".join(f"{statistics.median(rate):,.0f}" for rate in rates.values()),
            )
    ours.settle()
    return statistics.median(rates["fio"])


def run(report):
    shape = shape_for(report)
    stream = Stream(shape)
    with Trainer(shape) as ours:
        ours.load()
        stats = ours.client.stats()
        if not (stats["io_uring"] and stats["direct_io"]):
            return report.skip("all", f"{ours.daemon.folder} lacks io_uring or direct I/O")
        ours.settle()
        step_rate(report, ours, stream, read_rate(report, ours))
        other_model(report, ours, stream)
        trainer_wait(report, ours, stream)
        commit_gap(report, ours, stream)
        crash(report, ours, stream)
        ours.report_memory(report, "peak memory, to --check-config")
