"""What the "cold" workload is compared with: stock RocksDB, and fio."""

import contextlib
import json
import signal
import struct
import subprocess

from bench.workload import THREADS
from harness import builds

SHARDS = 8
SECTOR_BYTES = 512


@contextlib.contextmanager
def resumed(process):
    """Outside its own turn a process is stopped, so that it compacts in no other's time."""
    process.send_signal(signal.SIGCONT)
    try:
        yield
    finally:
        process.send_signal(signal.SIGSTOP)


@contextlib.contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Baseline:
    """Drives cold_baseline.c. Its active memtables add up to our whole write-back buffer."""

    AGE, TRAIN = range(2)

    def __init__(self, shape, folder):
        self.shape = shape
        memtable_bytes = shape.cache_bytes // 2 // SHARDS
        arguments = [folder, shape.rows, shape.row_bytes, memtable_bytes]
        self.process = subprocess.Popen(
            [builds.built("bench/cold_baseline"), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __enter__(self):
        with resumed(self.process):
            self._answer()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _answer(self):
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"cold_baseline ended with status {self.process.wait()}")
        return line

    def run(self, work, batches):
        """Gives the seconds that the storage work took."""
        with resumed(self.process):
            self.process.stdin.write(struct.pack("4Q", work, self.shape.cache_rows, *batches.shape))
            self.process.stdin.write(batches.data)
            self.process.stdin.flush()
            return float(self._answer())


class Fio:
    """Random direct reads of the fewest sectors that hold a row, in a file of the table's size."""

    def __init__(self, shape, folder, trial_seconds):
        self.file = [f"--filename={folder}/fio", f"--size={shape.table_bytes}", "--direct=1"]
        self.read_bytes = -(-shape.row_bytes // SECTOR_BYTES) * SECTOR_BYTES
        self._run("--rw=write", "--bs=1m", "--end_fsync=1")
        choices = [(1, 256), (THREADS, 64), (THREADS, 256), (2 * THREADS, 32)]
        self.jobs, self.depth = max(choices, key=lambda choice: self._read(*choice, trial_seconds))

    def _run(self, *options):
        command = ["fio", "--name=cold", "--output-format=json", *self.file, *options]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return json.loads(output[output.index("{") :])["jobs"][0]

    def _read(self, jobs, depth, seconds):
        return self._run(
            *("--rw=randread", f"--bs={self.read_bytes}", f"--blockalign={SECTOR_BYTES}"),
            *("--ioengine=io_uring", "--fixedbufs", "--registerfiles", "--gtod_reduce=1"),
            *(f"--numjobs={jobs}", f"--iodepth={depth}", "--group_reporting", "--thread"),
            *("--iodepth_batch_submit=32", f"--iodepth_batch_complete_max={depth}"),
            *(
                "--norandommap",
                "--randrepeat=0",
                "--time_based",
                f"--runtime={seconds * 1e3:.0f}ms",
            ),
        )["read"]["iops"]

    def reads_per_second(self, seconds):
        return self._read(self.jobs, self.depth, seconds)
