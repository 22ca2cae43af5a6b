"""Our side of the "cold" workload: a daemon, one table with every row on disk, and its trainer."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np

import embcache
from bench.cold.keys import BAG_KEYS, MIB, keys_of
from bench.workload import THREADS
from harness import builds, reference
from harness.daemon import Daemon

PREFETCH_DEPTH = 3
UPDATE = {"lr": 0.01, "eps": 1e-4}


def first_weights(keys, dim):
    """Each row is told from its neighbours, and sums of a few are exact."""
    return (keys % 65521 / 65536).astype(np.float32)[:, None] + np.arange(
        dim, dtype=np.float32
    ) / 64


class Witness:
    """Follows a few rows, from often used to hardly ever, in the NumPy reference."""

    def __init__(self, shape):
        ranks = np.geomspace(1000, shape.rows - 1, 400).astype(np.int64)
        self.keys = np.unique(keys_of(ranks, shape.rows))
        self.table = reference.Table("rows", shape.dim, "adam")
        self.table.write(self.keys, weight=first_weights(self.keys, shape.dim))

    def follow(self, batches, gradient):
        for keys in batches:
            uses = np.flatnonzero(np.isin(keys, self.keys, kind="table"))
            touched, rows = np.unique(keys[uses], return_inverse=True)
            sums = np.zeros((len(touched), self.table.dim))
            np.add.at(sums, rows, gradient[uses // BAG_KEYS])
            self.table.update(touched, sums, reference.Hyperparameters(**UPDATE))


class Trainer(contextlib.AbstractContextManager):
    def __init__(self, shape, index_bytes=512 * MIB):
        self.shape = shape
        self.daemon = Daemon(
            {
                "server.threads": THREADS,
                "server.request_memory": "128MiB",
                "cache.device": "cpu",
                "cache.size": shape.cache_bytes,
                "storage.index_size": index_bytes,
            },
            variant="release",
        )
        self.offsets = np.arange(shape.bags + 1) * BAG_KEYS
        self.gradient = np.random.default_rng(0).standard_normal((shape.bags, shape.dim), "float32")
        self.witness = Witness(shape)
        self.peak_resident_bytes = 0
        self.peak_disk_bytes = 0

    def __exit__(self, *_):
        # The store is scratch, so a last commit would only take time.
        if self.daemon.running:
            self.daemon.kill()
        self.daemon.close()

    def start(self, settings=None):
        self.client = self.daemon.start(settings).connect()
        self.table = self.client.table("rows", dim=self.shape.dim, optimizer="adam")

    def load(self):
        """Ends with every row on disk, and none in RAM."""
        self.start()
        count = 64 * MIB // self.shape.row_bytes
        for first in range(0, self.shape.rows, count):
            keys = np.arange(first, min(first + count, self.shape.rows))
            self.table.write(keys, weight=first_weights(keys, self.shape.dim))
        self.client.commit()
        self.note_peaks()
        self.daemon.stop()
        self.start()

    def settle(self):
        """Waits for the compactions that loading has left."""
        before = None
        while before != (before := self.client.stats()["disk_read_bytes"]):
            time.sleep(0.5)

    def bags(self, keys):
        return [embcache.Feature(self.table, keys, self.offsets[: len(keys) // BAG_KEYS + 1])]

    def prefetched(self, batches, depth):
        """Yields each batch's features, once those of the next `depth` have been announced."""
        for keys in batches[1:depth]:
            self.client.prefetch(self.bags(keys))
        for i, keys in enumerate(batches):
            if depth and i + depth < len(batches):
                self.client.prefetch(self.bags(batches[i + depth]))
            yield self.bags(keys)

    def steps(self, batches, depth=PREFETCH_DEPTH, work=lambda: None):
        """Trains, and yields the time at the end of each step."""
        for bags in self.prefetched(batches, depth):
            batch = self.client.lookup(bags, train=True)
            work()
            self.client.step([(batch, [self.gradient])], **UPDATE)
            yield time.perf_counter()

    def resize(self, cache_bytes):
        log = self.daemon.reload({"cache.size": cache_bytes})
        assert "reloaded" in log, log

    def step_seconds(self, batches, **options):
        ends, noted = [time.perf_counter()], 0
        for end in self.steps(batches, **options):
            ends.append(end)
            # Often enough to see each slice of a compaction, and seldom enough to cost little.
            if end - noted > self.shape.table_bytes / 1e10:
                self.note_peaks()
                noted = end
        return np.diff(ends)

    def train(self, batches, **options):
        """Gives the seconds that it took."""
        return self.step_seconds(batches, **options).sum()

    def check_rows(self):
        rows = self.table.read(self.witness.keys)
        reference.assert_rows_close(rows, self.witness.table, self.witness.keys, tolerance=1e-4)

    # What the kernel says of the daemon, so that none of it rests on the daemon's own counters.

    def _proc(self, file, field):
        text = Path(f"/proc/{self.daemon.pid}/{file}").read_text()
        return int(re.search(rf"^{field}:\s*(\d+)", text, re.MULTILINE)[1])

    def written_bytes(self):
        return self._proc("io", "write_bytes")

    def disk_bytes(self):
        """A file with many links counts once, and a deleted one for as long as it is open."""
        device, sizes = self.daemon.store.stat().st_dev, {}
        for top in (self.daemon.store, f"/proc/{self.daemon.pid}/fd"):
            for folder, _, names in os.walk(top):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        status = os.stat(f"{folder}/{name}")
                        if status.st_dev == device:
                            sizes[status.st_ino] = status.st_blocks * 512
        return sum(sizes.values())

    def note_peaks(self):
        resident_bytes = self._proc("status", "VmHWM") * 1024
        self.peak_resident_bytes = max(self.peak_resident_bytes, resident_bytes)
        self.peak_disk_bytes = max(self.peak_disk_bytes, self.disk_bytes())

    def promised_bytes(self):
        command = [builds.built("embcached"), "--config", self.daemon.config_path, "--check-config"]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return int(re.search(r"total RAM.*\((\d+) bytes\)", output)[1])

    def traffic(self):
        """The bytes written to the disk, and those evicted, since the daemon started."""
        return np.array(
            [self.written_bytes(), self.client.stats()["evictions"] * self.shape.row_bytes]
        )

    def report_writes(self, report, since=0):
        written, evicted = self.traffic() - since
        detail = f"{written / 1e9:.3g} GB ÷ {evicted / 1e9:.3g} GB"
        report.add("bytes written per byte evicted", written / evicted, at_most=3, detail=detail)

    def report_disk(self, report):
        peak, live = self.peak_disk_bytes, self.shape.table_bytes
        detail = f"{peak / 1e9:.3g} GB ÷ {live / 1e9:.3g} GB"
        report.add("peak disk per live byte", peak / live, at_most=4.5, detail=detail)

    def report_memory(self, report, name):
        self.note_peaks()
        peak, promised = self.peak_resident_bytes, self.promised_bytes()
        detail = f"{peak / MIB:,.0f} MiB ÷ {promised / MIB:,.0f} MiB"
        report.add(name, peak / promised, at_most=1, detail=detail)
