"""Export, beside the disk's own sequential rates.

One table of the "cold" workload's rows (dim 64, Adam) is exported with its state from a snapshot,
with none of it cached, onto the disk that holds the store. The time ends when the files are
durable. Since that disk then has both to read and to write, it is also exported to a file system in
RAM, which stands for another disk.

fio reads a file of the same size with direct I/O in 1 MiB blocks over io_uring, at the
best of several depths. It also reads and writes at once, as an export must; that rate is one way.
There it writes over the blocks that its file already has. An export's files are new, and some disks
take new blocks much more slowly, so fio is also timed reading that file while it writes a new one.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench.report import Report, alternate
from bench.workload import THREADS
from harness.daemon import Daemon

DIM = 64
WRITTEN_AT_ONCE = 50_000
DEPTHS = (4, 16, 64)
ELSEWHERE = "/dev/shm"


def fio_seconds(path, size, mode, depth):
    options = f"--rw={mode} --iodepth={depth} --size={size} --bs=1m --direct=1 --ioengine=io_uring"
    command = ["fio", "--name=export", "--output-format=json", "--end_fsync=1", *options.split()]
    output = subprocess.check_output([*command, f"--filename={path}"], text=True)
    job = json.loads(output[output.index("{") :])["jobs"][0]
    return size / job["read" if mode == "read" else "write"]["bw_bytes"]


def fio_copy_seconds(path, size, depth):
    new = path.with_name("fio-new")
    common = f"--size={size} --bs=1m --direct=1 --ioengine=io_uring --end_fsync=1"
    reader = [*f"--name=old --rw=read --iodepth={depth}".split(), f"--filename={path}"]
    writer = [*"--name=new --rw=write --iodepth=4".split(), f"--filename={new}"]
    command = ["fio", "--output-format=json", *common.split(), *reader, *writer]
    output = subprocess.check_output(command, text=True)
    new.unlink()
    os.sync()
    jobs = json.loads(output[output.index("{") :])["jobs"]
    return max(job[way]["runtime"] for job in jobs for way in ("read", "write")) / 1000


def load(client, rows):
    table = client.table("rows", dim=DIM, optimizer="adam")
    values = np.random.default_rng(0).random((WRITTEN_AT_ONCE, DIM), np.float32)
    for first in range(0, rows, WRITTEN_AT_ONCE):
        keys = np.arange(first, first + WRITTEN_AT_ONCE) * 2654435761 % rows
        table.write(keys, weight=values, exp_avg=values, exp_avg_sq=values)
    client.snapshot("rows")


def run(report: Report) -> None:
    rows = 50_000 if report.quick else 1_000_000
    settings = {"server.threads": THREADS, "cache.device": "cpu", "cache.size": "192MiB"}
    with (
        Daemon(settings, variant="release") as daemon,
        tempfile.TemporaryDirectory(dir=ELSEWHERE) as elsewhere,
    ):
        load(daemon.start().connect(), rows)
        client = daemon.restart().connect()
        folder, peer = daemon.folder / "export", daemon.folder / "fio"

        size = client.export(folder, snapshot="rows").bytes
        copy, keys = daemon.connect("copy"), np.arange(0, rows, 997)
        copy.import_(folder, keep=lambda keys: keys % 997 == 0)
        np.testing.assert_equal(*(c.open_table("rows").read(keys) for c in (client, copy)))
        copy.drop_model()

        def export(folder: Path, _: int) -> float:
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()  # or the export would wait while the last one's blocks are discarded
            start = time.perf_counter()
            assert client.export(folder, snapshot="rows").rows == rows
            return time.perf_counter() - start

        fio_seconds(peer, size, "write", 16)
        depths = DEPTHS[1:2] if report.quick else DEPTHS
        depth = min(depths, key=lambda depth: fio_seconds(peer, size, "read", depth))
        contenders = {
            "export": partial(export, folder),
            "read": lambda _: fio_seconds(peer, size, "read", depth),
            "read-and-write": lambda _: fio_seconds(peer, size, "readwrite", depth),
            "copy to a new file": lambda _: fio_copy_seconds(peer, size, depth),
        }
        if shutil.disk_usage(elsewhere).free > 2 * size:
            contenders["export to RAM"] = partial(export, Path(elsewhere, "export"))
        times = alternate(contenders, 1 if report.quick else 3)

    rates = {name: size / statistics.median(own) / 1e6 for name, own in times.items()}
    for name, mode, target in (
        ("export", "read", None),
        ("export", "read-and-write", 0.8),
        ("export", "copy to a new file", None),
        ("export to RAM", "read", None),
    ):
        label = f"{name} ÷ fio's sequential {mode}, in rate"
        if name not in times:
            report.skip(label, f"{ELSEWHERE} is too small")
            continue
        report.add(
            label,
            [theirs / ours for theirs, ours in zip(times[mode], times[name])],
            at_least=target,
            detail=f"{rates[name]:,.0f} MB/s ÷ {rates[mode]:,.0f} MB/s",
        )
