"""Disk traffic and disk use over several cycles of merges, with the workload scaled down.

At full size there is time for one cycle. Here the last commit is also as old as it can be: each is
kept until merges have replaced all of its runs.
"""

from bench.cold.keys import Shape, Stream
from bench.cold.trainer import Trainer

STEPS_BETWEEN_COMMITS = 1400


def run(report):
    shape = Shape().smaller(128 if report.quick else 32)
    stream = Stream(shape)
    with Trainer(shape) as ours:
        ours.load()
        ours.train(stream.take(600))
        ours.client.commit()
        before = ours.traffic()
        for _ in range(1 if report.quick else 3):
            ours.train(stream.take(STEPS_BETWEEN_COMMITS))
            ours.client.commit()
        ours.report_writes(report, before)
        ours.report_disk(report)
