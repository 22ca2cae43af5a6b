"""A model whose rows are known, for tests of disk space. A row's weights are all one number."""

import copy

import numpy as np

import embcache
from harness.player import scan_all

ROW_OVERHEAD = 52


class Rows:
    """The value and the stamp of each row of one table."""

    def __init__(self, dim, ttl):
        self.dim, self.ttl, self.step = dim, ttl, 0
        self.keys = np.zeros(0, np.int64)
        self.values, self.stamps = np.zeros(0, np.float32), np.zeros(0, np.int64)

    @property
    def live_bytes(self):
        return len(self.keys) * (4 * self.dim + ROW_OVERHEAD)

    def places(self, keys):
        return np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)

    def train(self, keys):
        """Adds 1 to the rows of these distinct keys."""
        new = np.sort(keys[keys != self.keys[self.places(keys)]] if len(self.keys) else keys)
        if len(new):
            at = np.searchsorted(self.keys, new)
            self.keys, self.values = np.insert(self.keys, at, new), np.insert(self.values, at, 0)
            self.stamps = np.insert(self.stamps, at, 0)
        self.values[self.places(keys)] += 1
        self.stamps[self.places(keys)] = self.step + 1
        self.advance(self.step + 1)

    def advance(self, step):
        self.step = step
        if self.ttl:
            self.keep(step - self.stamps < self.ttl)

    def keep(self, live):
        self.keys, self.values, self.stamps = self.keys[live], self.values[live], self.stamps[live]

    def check(self, scanned):
        assert np.array_equal(scanned.get("keys", []), self.keys)
        assert not len(self.keys) or (scanned["weight"] == self.values[:, None]).all()


class Tenant:
    def __init__(self, daemon, name="default"):
        self.daemon, self.name = daemon, name
        self.client = daemon.connect(name)
        self.rows, self.committed, self.snapshots = {}, {}, {}

    @property
    def folder(self):
        return self.daemon.store / "models" / self.name

    @property
    def live_bytes(self):
        return sum(rows.live_bytes for rows in self.rows.values())

    def add(self, name, dim, ttl=0):
        self.rows[name] = Rows(dim, ttl)
        self.table(name)
        return self

    def table(self, name, rows=None):
        rows = rows or self.rows[name]
        return self.client.table(
            name, dim=rows.dim, optimizer="sgd", init="zeros", ttl_steps=rows.ttl or None
        )

    def step(self, name, keys):
        feature = embcache.Feature(self.table(name), keys, None, pooling="none")
        gradient = np.full((len(keys), self.rows[name].dim), -1, np.float32)
        self.client.step([(self.client.lookup([feature]), [gradient])], lr=1.0)
        self.rows[name].train(keys)

    def train(self, name, keys):
        """In steps that fit the smallest cache."""
        size = 2**18 // (4 * self.rows[name].dim + 64)
        for start in range(0, len(keys), size):
            self.step(name, keys[start : start + size])

    def advance(self, name, steps):
        self.rows[name].advance(self.rows[name].step + steps)
        self.table(name).advance(self.rows[name].step)

    def erase(self, name, keys):
        self.table(name).delete(keys)
        self.rows[name].keep(~np.isin(self.rows[name].keys, keys))
        self.client.compact()
        self.committed = copy.deepcopy(self.rows)

    def drop(self, name):
        self.table(name).drop()
        del self.rows[name]

    def commit(self, snapshot=None):
        self.client.snapshot(snapshot) if snapshot else self.client.commit()
        self.committed = copy.deepcopy(self.rows)
        if snapshot:
            self.snapshots[snapshot] = self.committed

    def reconnect(self, rows):
        self.client, self.rows = self.daemon.connect(self.name), copy.deepcopy(rows)

    def check(self):
        for name, rows in self.rows.items():
            rows.check(scan_all(self.table(name)))
            for keys in np.array_split(np.arange(len(rows.keys)), rows.live_bytes // 2**18 + 1):
                weights = self.table(name).read(rows.keys[keys])["weight"]
                assert (weights == rows.values[keys, None]).all()
        for snapshot, tables in self.snapshots.items():
            with self.client.scan(snapshot) as scan:
                check_scan(scan, tables)


def check_scan(scan, tables):
    for name, rows in tables.items():
        parts = [{k: v.copy() for k, v in part.items()} for part in scan.rows(name)]
        rows.check({k: np.concatenate([p[k] for p in parts]) for k in parts[0]} if parts else {})
