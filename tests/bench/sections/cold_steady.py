"""Speed, disk traffic and disk use over whole cycles of merges, at a 32nd of the size.

The baseline is timed on every step here. A cycle takes about 1,100 steps at any size, and each
commit is kept for longer, so that merges replace all of its runs.
"""

from bench.cold.keys import Shape, Stream
from bench.cold.race import race
from bench.cold.trainer import Trainer


def run(report):
    shape, steps = (Shape().smaller(128), 40) if report.quick else (Shape().smaller(32), 300)
    stream = Stream(shape)
    with Trainer(shape) as ours:
        ours.load()
        race(report, ours, [stream.take(n * steps) for n in (2, 1, 1, 1, 1)])
        ours.client.commit()
        before = ours.traffic()
        for _ in range(2):
            ours.train(stream.take(4 * steps))
            ours.client.commit()
        ours.report_writes(report, before)
        ours.report_disk(report)
