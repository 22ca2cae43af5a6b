"""Memory with ten times the rows, of dim 4, at a sixteenth of the size.

storage.index_size is scaled down with the rest.
"""

from dataclasses import replace

from bench.cold.keys import MIB, Shape, Stream
from bench.cold.trainer import Trainer


def run(report):
    times = 128 if report.quick else 16
    shape = Shape().smaller(times)
    shape = replace(shape, rows=10 * shape.rows, dim=4)
    with Trainer(shape, index_bytes=512 * MIB // times) as ours:
        ours.load()
        batches = Stream(shape).take(100)
        ours.train(batches)
        ours.client.commit()
        ours.witness.follow(batches, ours.gradient)
        ours.check_rows()
        assert len(ours.table) == shape.rows
        ours.report_memory(report, f"peak memory, to --check-config, {shape.rows:,} rows")
