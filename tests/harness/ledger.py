"""A small job whose rows are known at every step, for tests in which things go wrong.

Gradients are small integers, so that the SGD weights and the Adagrad sums are exact.
"""

import copy
from dataclasses import dataclass, field, replace

import numpy as np

import embcache
from harness import reference
from harness.player import scan_all

SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Job:
    """By default its rows take 3 MiB."""

    rows: int = 2048
    batch: int = 192
    dims: tuple = (("sgd", 256), ("adagrad", 64))
    # The options of one more table, which follows the reference, and which History.edit() is for.
    retention: dict | None = None
    # By a step's seed, how many rows and waiting keys it left in that table.
    sizes: dict = field(default_factory=dict)

    def bounded_table(self, owner):
        """Declares that table on a client or on a reference model."""
        return owner.table(
            "bounded", dim=self.dims[-1][1], optimizer="sgd", init="zeros", **self.retention
        )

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
        if self.retention:
            tables, gradients = [*tables, self.bounded_table(client)], [*gradients, gradients[-1]]
        batch = client.lookup([embcache.Feature(t, keys, None, pooling="none") for t in tables])
        step = client.step([(batch, gradients)], lr=1.0)
        if self.retention:
            self.note_sizes(client, seed)
        return step

    def note_sizes(self, client, seed):
        info = self.bounded_table(client).describe()
        self.sizes.setdefault(seed, (info.rows, info.waiting))


@dataclass(frozen=True)
class History:
    """The seeds of the steps taken, of which the first `known_steps` are worked out in `known`."""

    job: Job
    seeds: tuple = ()
    known: tuple = ()
    known_steps: int = 0
    bounded: reference.Table | None = None  # likewise
    edits: tuple = ()  # of that table, and not worked out: (step count, method, arguments)

    @property
    def steps(self):
        return len(self.seeds)

    def then(self, seed):
        return replace(self, seeds=(*self.seeds, seed))

    def edit(self, method, **arguments):
        return replace(self, edits=(*self.edits, (self.steps, method, arguments)))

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
        bounded = self.work_out_bounded() if job.retention else None
        return replace(self, known=tuple(tables), known_steps=self.steps, bounded=bounded, edits=())

    def work_out_bounded(self):
        job = self.job
        table = (
            job.bounded_table(reference.Model())
            if self.bounded is None
            else copy.copy(self.bounded)
        )
        for step in range(self.known_steps, self.steps + 1):
            for _, method, arguments in (edit for edit in self.edits if edit[0] == step):
                getattr(table, method)(**arguments)
            if step < self.steps:
                rows, gradients = job.draw(self.seeds[step])
                keys = rows.astype(np.uint64) * SPREAD
                table.update(keys, gradients[-1], reference.Hyperparameters(lr=1.0))
                table.bound(*job.sizes[self.seeds[step]])
        return table

    def check_bounded(self, client, snapshot, keys):
        table, expected = self.job.bounded_table(client), self.worked_out().bounded
        scanned = scan_all(table, snapshot=snapshot)
        assert np.array_equal(
            np.asarray(scanned.get("keys", [])).astype(np.uint64), expected.keys()
        )
        if scanned:
            assert np.array_equal(scanned["weight"], expected.read(expected.keys())["weight"])
        if snapshot is None:
            info = table.describe()
            assert (info.rows, info.waiting) == (len(expected), len(expected.waiting))
            assert all(
                getattr(info, name) == getattr(expected, name) for name in self.job.retention
            )
            reference.assert_same_bits(table.read(keys), expected.read(keys))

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
        if self.job.retention:
            self.check_bounded(client, snapshot, keys)


def compare(rows, expected, which):
    if "sum" in expected:
        assert np.array_equal(rows["sum"], expected["sum"][which])
        np.testing.assert_allclose(rows["weight"], expected["weight"][which], rtol=1e-4)
    else:
        assert np.array_equal(rows["weight"], expected["weight"][which])
