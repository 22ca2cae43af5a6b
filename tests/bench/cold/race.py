"""Our training steps against the baseline's, on the same keys, in alternating rounds."""

import tempfile

import numpy as np

from bench.cold.peers import Baseline, resumed, stopped
from bench.report import alternate, duration


def race(report, ours, rounds, fio_rate, baseline_timed_steps):
    """`rounds` has the batches of each; the first is a warm-up. The baseline skips the reads of all
    but a round's last steps, and is timed on those alone, starting with no compaction owed. That
    favours it: ours is timed on every step, with all of its compactions."""
    steps, reads = [], []

    def our_round(number):
        with resumed(ours.daemon.process):
            before = ours.client.stats()["rows_read"]
            seconds = ours.step_seconds(rounds[number])
            reads.append((ours.client.stats()["rows_read"] - before) / len(seconds))
        steps.extend(seconds[1:] if number else [])
        return seconds.mean()

    def their_round(number):
        batches = rounds[number]
        if not number:
            return baseline.run(Baseline.AGE, batches)
        untimed, batches = np.split(batches, [-baseline_timed_steps])
        baseline.run(Baseline.AGE, untimed)
        return baseline.run(Baseline.TRAIN, batches) / len(batches)

    with (
        stopped(ours.daemon.process),
        tempfile.TemporaryDirectory(prefix="embc-") as folder,
        Baseline(ours.shape, folder) as baseline,
    ):
        seconds = alternate({"ours": our_round, "baseline": their_round}, len(rounds) - 1)
    ours.witness.follow(np.concatenate(rounds), ours.gradient)
    ours.check_rows()
    # Means, since a median would leave out the round that has the largest compaction.
    theirs, mine = np.mean(seconds["baseline"]), np.mean(seconds["ours"])
    ratios = np.divide(seconds["baseline"], seconds["ours"])
    spread = f"rounds from {ratios.min():.3g}× to {ratios.max():.3g}×"
    detail = f"{duration(theirs)} ÷ {duration(mine)}; {spread}"
    report.add("steps a second, to stock RocksDB", theirs / mine, at_least=3, detail=detail)
    disk = np.mean(reads[1:]) / fio_rate
    detail = f"{duration(mine)} ÷ {duration(disk)}"
    report.add("a step ÷ fio's time for as many reads", mine / disk, at_most=1.35, detail=detail)
    detail = f"of {len(steps):,}; p99 {duration(np.percentile(steps, 99))}"
    report.add("longest step", max(steps), "s", detail=detail)
    report.data["seconds a step"] = seconds
