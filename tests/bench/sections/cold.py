"""Training with the table on disk: speed, disk traffic, memory, commits and crashes."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from bench.report import alternate, duration

from bench.cold.keys import BAG_KEYS, Stream, shape_for
from bench.cold.peers import Baseline, Fio, resumed, stopped
from bench.cold.trainer import Trainer, first_weights

AGEING_STEPS = 400
ROUND_STEPS = 200
BASELINE_TIMED_STEPS = 25


def step_rate(report, ours, stream):
    """Both sides take every step, and ours is timed on all of them. The baseline is so much slower
    that it skips the reads of all but a round's last steps, and is timed on those alone, starting
    with no compaction owed."""
    rounds = 3 if report.quick else 5
    batches = [stream.take(AGEING_STEPS + ROUND_STEPS)]
    batches += [stream.take(ROUND_STEPS) for _ in range(rounds)]

    def our_round(number):
        with resumed(ours.daemon.process):
            return ours.train(batches[number]) / len(batches[number])

    def their_round(number):
        untimed, timed = np.split(batches[number], [-BASELINE_TIMED_STEPS])
        baseline.run(Baseline.AGE, untimed)
        return baseline.run(Baseline.TRAIN, timed) / len(timed) if number else 0

    with (
        stopped(ours.daemon.process),
        tempfile.TemporaryDirectory(prefix="embc-") as folder,
        Baseline(ours.shape, folder) as baseline,
    ):
        seconds = alternate({"ours": our_round, "baseline": their_round}, rounds)
    ours.witness.follow(np.concatenate(batches), ours.gradient)
    ours.check_rows()
    report.ratio(
        "steps a second, to stock RocksDB", seconds["baseline"], seconds["ours"], at_least=3
    )
    report.data["stats after training"] = ours.client.stats()


def write_amplification(report, ours):
    evicted_bytes = ours.client.stats()["evictions"] * ours.shape.row_bytes
    report.add(
        "bytes written per byte evicted",
        ours.written_bytes() / evicted_bytes,
        at_most=3,
        detail=f"{evicted_bytes / 1e9:.3g} GB evicted",
    )


def trainer_wait(report, ours, stream):
    shares, steps = [], 40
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
    gaps, quiet_gaps, lost, seconds, usual_steps = [], [], [], [], 50
    for _ in range(3):
        ends, start, end = train_through_commit(ours, stream.take(1000), usual_steps)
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
        ours.train(stream.take(20))
        ours.client.commit()
        committed = ours.client.step_count
        ours.train(stream.take(30))
        keys = stream.take(1)[0]
        start = time.perf_counter()
        ours.daemon.kill()
        ours.start()
        ours.client.lookup(ours.bags(keys))
        seconds.append(time.perf_counter() - start)
        assert ours.client.step_count == committed
    report.add("from kill -9 to a whole batch served", seconds, "s", at_most=2)


def read_rate(report, ours):
    """Comes before training, when the right answer to any lookup is known."""
    shape, random = ours.shape, np.random.default_rng(2)
    keys = random.integers(shape.rows, size=shape.keys_per_step)
    wanted = first_weights(keys, shape.dim).reshape(-1, BAG_KEYS, shape.dim).sum(axis=1)
    np.testing.assert_array_equal(ours.client.lookup(ours.bags(keys)).outputs[0], wanted)

    def our_round(_):
        batches = random.integers(shape.rows, size=(40 if report.quick else 8, len(keys)))
        before, start = ours.client.stats()["rows_read"], time.perf_counter()
        for bags in ours.prefetched(batches, 2):
            ours.client.lookup(bags, train=False)
        return (ours.client.stats()["rows_read"] - before) / (time.perf_counter() - start)

    def their_round(_):
        with stopped(ours.daemon.process):
            return fio.reads_per_second(0.3 if report.quick else 2)

    with tempfile.TemporaryDirectory(prefix="embc-") as folder:
        with stopped(ours.daemon.process):
            fio = Fio(shape, folder, 0.1 if report.quick else 0.5)
        rates = alternate({"ours": our_round, "fio": their_round}, 3)
    report.add(
        "rows read a second, to fio",
        [100 * a / b for a, b in zip(rates["ours"], rates["fio"])],
        "%",
        at_least=80,
        detail=" ÷ ".join(f"{statistics.median(rate):,.0f}" for rate in rates.values()),
    )


def footprint(report, ours):
    table_bytes = ours.shape.table_bytes
    detail = f"{ours.peak_disk_bytes / 1e9:.3g} GB ÷ {table_bytes / 1e9:.3g} GB"
    peak = ours.peak_disk_bytes / table_bytes
    report.add("peak disk per live byte", peak, at_most=4.5, detail=detail)
    ours.report_memory(report, "peak memory, to --check-config")


def run(report):
    shape = shape_for(report)
    stream = Stream(shape)
    with Trainer(shape) as ours:
        ours.load()
        stats = ours.client.stats()
        if not (stats["io_uring"] and stats["direct_io"]):
            return report.skip("all", f"{ours.daemon.folder} lacks io_uring or direct I/O")
        read_rate(report, ours)
        step_rate(report, ours, stream)
        write_amplification(report, ours)
        trainer_wait(report, ours, stream)
        commit_gap(report, ours, stream)
        crash(report, ours, stream)
        footprint(report, ours)
