"""What the daemon reads from the disk for a delta of recent changes.

A table of dim 128 with row-wise Adagrad is loaded and exported, and one step trains a few of its
rows, all over the keys. The delta is made with none of the store cached. It is made again after a
compaction has merged those rows into the bottommost level, among all the others. The allowance is
ten times the changed rows' bytes, and 16 MB.
"""

import shutil

import numpy as np

from bench.report import Report
from bench.workload import THREADS
from harness.daemon import Daemon
from harness.exports import exported
from harness.training import train

DIM = 128
ROW_BYTES = 4 * DIM + 4
WRITTEN_AT_ONCE = 50_000


def run(report: Report) -> None:
    rows = 200_000 if report.quick else 3_000_000
    settings = {"server.threads": THREADS, "cache.device": "cpu", "cache.size": "192MiB"}
    random = np.random.default_rng(0)
    with Daemon(settings, variant="release") as daemon:
        client = daemon.start().connect()
        table = client.table("rows", dim=DIM, optimizer="rowwise_adagrad")
        values = random.random((WRITTEN_AT_ONCE, DIM), np.float32)
        for first in range(0, rows, WRITTEN_AT_ONCE):
            table.write(np.arange(first, first + WRITTEN_AT_ONCE) * 2654435761 % rows, values)
        client.compact()  # so that no compaction of the load is counted

        for changed in (1932, rows // 30):
            client.snapshot("parent", replace=True)
            keys = np.sort(random.choice(rows, changed, replace=False))
            train(client, client.open_table("rows"), keys, lr=0.1)
            expected = client.open_table("rows").read(keys)["weight"]
            for when in ("", ", after a compaction"):
                if when:
                    client.compact()
                client = daemon.restart().connect()
                folder, before = daemon.folder / "delta", client.stats()["disk_read_bytes"]
                client.export(folder, after_snapshot="parent")
                read = client.stats()["disk_read_bytes"] - before
                delta = exported(folder, "rows")
                np.testing.assert_equal((delta["keys"], delta["weight"]), (keys, expected))
                shutil.rmtree(folder)
                report.add(
                    f"bytes read for a delta of {changed:,} rows{when} ÷ the allowance",
                    read / (10 * changed * ROW_BYTES + 16e6),
                    at_most=1,
                    detail=f"{read / 1e6:,.1f} MB, of a table of {rows * ROW_BYTES / 1e6:,.0f} MB",
                )
