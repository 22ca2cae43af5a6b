"""A small job whose rows are known at every step, for tests in which things go wrong.

Gradients are small integers, so that the SGD weights and the Adagrad sums are exact.
"""

from dataclasses import dataclass, replace

import numpy as np

import embcache
from harness.player import scan_all

SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Job:
    """By default its rows take 3 MiB."""

    rows: int = 2048
    batch: int = 192
    dims: tuple = (("sgd", 256), ("adagrad", 64))

    def tables(self, client):
        return [
            client.table(name, dim=dim, optimizer=name, init="zeros") for name, dim in self.dims
        ]

    def draw(self, seed):
        """The rows of a step, and the gradient of each table."""
        random = np.random.default_rng(seed)
        rows = random.choice(self.rows, self.batch, replace=False)
        return rows, [
            random.integers(1, 8, (self.batch, dim), np.uint8).astype(np.float32)
            for _, dim in self.dims
        ]

    def train(self, client, tables, seed):
        rows, gradients = self.draw(seed)
        keys = rows.astype(np.uint64) * SPREAD
        batch = client.lookup([embcache.Feature(t, keys, None, pooling="none") for t in tables])
        return client.step([(batch, gradients)], lr=1.0)


@dataclass(frozen=True)
class History:
    """The seeds of the steps taken, of which the first `known_steps` are worked out in `known`."""

    job: Job
    seeds: tuple = ()
    known: tuple = ()
    known_steps: int = 0

    @property
    def steps(self):
        return len(self.seeds)

    def then(self, seed):
        return replace(self, seeds=(*self.seeds, seed))

    def until(self, step):
        assert self.known_steps <= step <= self.steps
        return replace(self, seeds=self.seeds[:step])

    def worked_out(self):
        job = self.job
        tables = [{name: a.copy() for name, a in table.items()} for table in self.known] or [
            {
                "weight": np.zeros((job.rows, dim), np.float32),
                "stamps": np.zeros(job.rows, np.uint64),
            }
            | ({"sum": np.zeros((job.rows, dim), np.float32)} if name == "adagrad" else {})
            for name, dim in job.dims
        ]
        for step in range(self.known_steps, self.steps):
            rows, gradients = job.draw(self.seeds[step])
            for table, gradient in zip(tables, gradients):
                if "sum" in table:
                    table["sum"][rows] += gradient**2
                    gradient = gradient / np.sqrt(table["sum"][rows])
                table["weight"][rows] -= gradient
                table["stamps"][rows] = step + 1
        return replace(self, known=tuple(tables), known_steps=self.steps)

    def check(self, client, snapshot=None):
        """Every row must be right, in a scan and (but for a snapshot) when read by its key."""
        known = self.worked_out().known
        keys = np.arange(self.job.rows, dtype=np.uint64) * SPREAD
        for table, expected in zip(self.job.tables(client), known):
            exists = np.flatnonzero(expected["stamps"])
            exists = exists[np.argsort(keys[exists])]
            scanned = scan_all(table, snapshot=snapshot)
            assert np.array_equal(
                np.asarray(scanned.get("keys", [])).astype(np.uint64), keys[exists]
            )
            if len(exists):
                assert np.array_equal(scanned["stamps"], expected["stamps"][exists])
                compare(scanned, expected, exists)
            if snapshot is None:
                assert (table.step, len(table)) == (self.steps, len(exists))
                compare(table.read(keys), expected, slice(None))


def compare(rows, expected, which):
    if "sum" in expected:
        assert np.array_equal(rows["sum"], expected["sum"][which])
        np.testing.assert_allclose(rows["weight"], expected["weight"][which], rtol=1e-4)
    else:
        assert np.array_equal(rows["weight"], expected["weight"][which])
