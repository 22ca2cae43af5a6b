"""A bulk import, beside the disk's own sequential write rate.

A matrix of 1.5 GB (dim 128, fp32) goes from a safetensors file in the page cache into a new table
with row-wise Adagrad. The time ends when the commit after it is durable. Bytes written are those of
the daemon's process, by the kernel's count, until no compaction is due.

fio writes a new file of the matrix's size with direct I/O in 1 MiB blocks over io_uring, at the
best of several depths, and syncs it.
"""

import re
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.report import Report, alternate
from bench.sections.export import DEPTHS, fio_seconds
from bench.workload import THREADS
from harness.daemon import Daemon

DIM = 128


def written_bytes(daemon):
    return int(re.search(r"\nwrite_bytes: (\d+)", Path(f"/proc/{daemon.pid}/io").read_text())[1])


def settled_bytes(daemon):
    while True:
        before = written_bytes(daemon)
        time.sleep(0.5)
        if written_bytes(daemon) == before:
            return before


def run(report: Report) -> None:
    rows = 300_000 if report.quick else 3_000_000
    settings = {"server.threads": THREADS, "cache.device": "cpu", "cache.size": "192MiB"}
    with Daemon(settings, variant="release") as daemon:
        path, peer = daemon.folder / "matrix.safetensors", daemon.folder / "fio"
        weight = np.random.default_rng(0).random((rows, DIM), np.float32)
        save_file({"weight": weight}, path)
        size, keys = weight.nbytes, np.arange(0, rows, 997)
        sample, amplification = weight[keys], []
        del weight
        daemon.start()

        def load(_: int) -> float:
            client = daemon.connect()
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
            before, start = settled_bytes(daemon), time.perf_counter()
            client.import_(path, table="rows", optimizer="rowwise_adagrad")
            client.commit()
            seconds = time.perf_counter() - start
            amplification.append((settled_bytes(daemon) - before) / size)
            table = client.open_table("rows")
            assert len(table) == rows and (table.read(keys)["weight"] == sample).all()
            client.drop_model()
            return seconds

        def write(depth: int) -> float:
            seconds = fio_seconds(peer, size, "write", depth)
            peer.unlink()
            return seconds

        depth = min(DEPTHS[1:2] if report.quick else DEPTHS, key=write)
        times = alternate({"ours": load, "fio": lambda _: write(depth)}, 1 if report.quick else 3)

    ours, theirs = (size / statistics.median(times[name]) / 1e6 for name in ("ours", "fio"))
    report.add(
        "import ÷ fio's sequential write, in rate",
        [fio / own for fio, own in zip(times["fio"], times["ours"])],
        at_least=0.5,
        detail=f"{ours:,.0f} MB/s ÷ {theirs:,.0f} MB/s",
    )
    report.add("bytes written ÷ the matrix's", amplification[1:], at_most=1.2)
