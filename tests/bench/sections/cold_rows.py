"""Memory with ten times the rows, of dim 4, and the same config."""

from dataclasses import replace

from bench.cold.keys import Stream, shape_for
from bench.cold.trainer import Trainer


def run(report):
    shape = shape_for(report)
    shape = replace(shape, rows=10 * shape.rows, dim=4)
    with Trainer(shape) as ours:
        ours.load()
        batches = Stream(shape).take(100)
        ours.train(batches)
        ours.client.commit()
        ours.witness.follow(batches, ours.gradient)
        ours.check_rows()
        assert len(ours.table) == shape.rows
        ours.report_memory(report, f"peak memory, to --check-config, {shape.rows:,} rows")
