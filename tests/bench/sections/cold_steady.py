"""Disk traffic and disk use over whole cycles of compactions, at a sixteenth of the size.

A cycle takes about 1,100 steps at any size, and each commit is kept for longer, so that
compactions replace all of its SST files.
"""

from bench.cold.keys import Shape, Stream
from bench.cold.trainer import Trainer


def run(report):
    shape, steps = (Shape().smaller(128), 100) if report.quick else (Shape().smaller(16), 1500)
    stream = Stream(shape)
    with Trainer(shape) as ours:
        ours.load()
        ours.train(stream.take(steps))
        ours.client.commit()
        before = ours.traffic()
        for _ in range(3):
            ours.train(stream.take(steps))
            ours.client.commit()
        ours.report_writes(report, before)
        ours.report_disk(report)
