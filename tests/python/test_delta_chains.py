"""Whatever a model does, a chain of its deltas gives exactly that model.

EMBCACHE_DELTA_SEEDS=100:200 runs more seeds.
"""

import os
import shutil

import numpy as np
import pytest

import embcache
from harness.exports import absent_keys, exported, manifest
from harness.player import scan_all
from harness.training import everything, unpooled

SEEDS = range(*map(int, os.environ.get("EMBCACHE_DELTA_SEEDS", "0:1").split(":")))
SMALL = {"cache.size": "1MiB", "storage.write_buffer_size": "1MiB"}
SAMPLE = np.arange(-1500, 1500, 7)
SPECS = {
    "plain": dict(dim=100, optimizer="adam"),
    "ttl": dict(dim=8, optimizer="adagrad", ttl_steps=9),
    "long ttl": dict(dim=2, optimizer="sgd", ttl_steps=3000),
    "bounded": dict(dim=33, optimizer="rowwise_adagrad", max_rows=700, dtype="bf16"),
    "admitting": dict(dim=4, optimizer="sgd", admit_after=2, max_rows=900, ttl_steps=30),
}


class Source:
    """A model that does random things, and knows which of its exports must serve as parents."""

    def __init__(self, daemon, seed, folder):
        self.daemon, self.folder = daemon, folder
        self.random = np.random.default_rng(seed)
        self.client = daemon.connect()
        self.version = 0  # stands for its state
        self.path = [0]  # the states that it has come through
        self.committed, self.snapshot = [0], None
        self.touched = {}  # by table, the keys that may have changed since the last export
        self.may_forget = False

    def keys(self, most=400):
        return np.unique(self.random.integers(-1500, 1500, self.random.integers(1, most)))

    def changed(self, name=None, keys=()):
        self.version += 1
        self.path.append(self.version)
        self.touched.setdefault(name, set()).update(map(int, keys))

    def table(self):
        name = str(self.random.choice(list(SPECS)))
        if name in [table.name for table in self.client.tables()]:
            return self.client.open_table(name)
        self.changed()
        return self.client.table(name, **SPECS[name])

    def train(self):
        for _ in range(self.random.integers(1, 6)):
            tables = {self.table(): self.keys() for _ in range(3)}
            batch = self.client.lookup([unpooled(*pair) for pair in tables.items()])
            gradients = [self.random.standard_normal(output.shape) for output in batch.outputs]
            self.client.step([(batch, gradients)], lr=0.1)
            for table, keys in tables.items():
                self.changed(table.name, keys)

    def write(self):
        table, keys = self.table(), self.keys(50)
        stamps = self.random.integers(max(table.step - 12, 0), table.step + 1, len(keys))
        table.write(keys, self.random.standard_normal((len(keys), table.dim)), stamps=stamps)
        self.changed(table.name, keys)

    def delete(self):
        table = self.table()
        rows = scan_all(table).get("keys", np.arange(0)).astype(np.int64)
        rows = rows[:: self.random.integers(2, 9)]
        table.delete(np.concatenate([rows, self.keys()]))
        if len(rows):
            self.changed()
        else:
            self.train()

    def alter(self):
        choices = dict(ttl_steps=[None, 4, 15], max_rows=[None, 300, 1200], admit_after=[1, 3])
        name = self.random.choice(list(choices))
        self.table().alter(**{name: choices[name][self.random.integers(len(choices[name]))]})
        self.train() if self.random.integers(2) else self.write()

    def drop(self):
        self.table().drop()
        self.changed()

    def reload(self):
        """An import, of one table's own weights."""
        table = self.table()
        self.client.export(self.folder / "own", tables=table, state=False)
        replace = bool(self.random.integers(2))
        self.client.import_(self.folder / "own", table=table, state=False, replace=replace)
        self.changed(table.name, exported(self.folder / "own", table.name)["keys"])
        shutil.rmtree(self.folder / "own")

    def commit(self):
        self.client.commit()
        self.committed = list(self.path)

    def compact(self):
        self.client.compact()
        self.changed()
        self.committed, self.may_forget = list(self.path), True

    def take_snapshot(self):
        self.client.snapshot("s", replace=True)
        self.committed = self.snapshot = list(self.path)

    def restore(self):
        if self.snapshot:
            self.client.restore("s")
            self.committed, self.path = list(self.snapshot), list(self.snapshot)

    def restart(self):
        self.client = self.daemon.restart().connect()
        self.committed = list(self.path)

    def crash(self):
        self.daemon.kill()
        self.client = self.daemon.start().connect()
        self.path = list(self.committed)

    def act(self):
        odds = {
            self.train: 30, self.write: 6, self.delete: 8, self.alter: 4, self.drop: 2,
            self.reload: 2, self.commit: 6, self.compact: 1, self.take_snapshot: 3,
            self.restore: 1, self.restart: 2, self.crash: 2,
        }  # fmt: skip
        chances = np.array(list(odds.values())) / sum(odds.values())
        list(odds)[self.random.choice(len(odds), p=chances)]()


def weights(client):
    rows = {info.name: scan_all(client.open_table(info.name)) for info in client.tables()}
    return {name: r and (r["keys"].tobytes(), r["weight"].tobytes()) for name, r in rows.items()}


def counted(client):
    return {table.name: table for table in client.tables()}


def waiting(client, folder):
    client.export(folder)
    counts = {table.name: absent_keys(folder, table.name) for table in client.tables()}
    shutil.rmtree(folder)
    return counts


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_of_deltas_gives_exactly_the_source(make_daemon, tmp_path, seed):
    source, other = Source(make_daemon(SMALL), seed, tmp_path), make_daemon(SMALL)
    copy, served, late, second = map(other.connect, ["copy", "served", "late", "second"])
    parent, pending, deltas = None, [], 0
    for number in range(25):
        for _ in range(source.random.integers(0, 5)):
            source.act()
        link, light, relayed = (tmp_path / f"{kind}-{number}" for kind in "abc")
        after = {kind: tmp_path / f"{kind}-{number - 1}" for kind in "abc"}
        is_delta = parent is not None
        try:
            source.client.export(link, after=after["a"] if is_delta else None)
            assert not is_delta or parent in source.path
        except embcache.ConflictError as refusal:
            assert "export all" in str(refusal) and not link.exists()
            assert parent not in source.path or source.may_forget, refusal
            source.client.export(link)
            is_delta = False
        source.client.export(light, after=after["b"] if is_delta else None, state=False)
        for table in manifest(link)["tables"]:
            if not table["whole"]:
                keys = exported(link, table["name"])["keys"].tolist()
                assert set(keys) <= source.touched.get(table["name"], set())
        parent, source.touched, source.may_forget = source.path[-1], {}, False
        deltas += is_delta

        copy.import_(link, replace=not is_delta)
        assert everything(copy) == everything(source.client), number
        for info in copy.tables():  # through the cache, which then has rows for the next import
            reads = (
                c.open_table(info.name).read(SAMPLE, stamps=True) for c in (copy, source.client)
            )
            np.testing.assert_equal(*reads)
        assert counted(copy) == counted(source.client)
        assert waiting(copy, tmp_path / "w") == waiting(source.client, tmp_path / "w")
        served.import_(light, replace=not is_delta)
        assert weights(served) == weights(source.client), number

        # A copy's own deltas are as good as its source's.
        copy.export(relayed, after=after["c"] if number else None)
        second.import_(relayed)
        assert weights(second) == weights(copy), number

        pending = [*pending, link] if is_delta else [link]
        if number % 4 == 3:
            late.import_(pending, replace=manifest(pending[0])["parent"] is None)
            assert everything(late) == everything(source.client), number
            pending = []
    assert deltas > 12
