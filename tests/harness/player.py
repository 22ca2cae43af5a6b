"""Plays a script against a daemon: once beside the reference, and then again for the same bits."""

import contextlib
import tempfile
from collections import Counter

import numpy as np
import pytest

import embcache
from harness import reference
from harness.script import CLIENTS

TRAFFIC = ("rows_read", "evictions", "host_hits", "host_evictions", "plans_reused")


def scan_all(table, **options):
    """A whole scan as one dict of arrays, which is empty where there are no rows."""
    chunks = [{name: np.array(a) for name, a in chunk.items()} for chunk in table.scan(**options)]
    chunks = [chunk for chunk in chunks if len(chunk["keys"])]
    return {name: np.concatenate([c[name] for c in chunks]) for name in chunks[0]} if chunks else {}


class Player:
    """Has a method for each kind of request. Each returns what the daemon answered, as a dict."""

    def __init__(self, daemon, model="default"):
        self.daemon = daemon
        self.model = model
        self.clients = []
        self.batches = {}
        self.counted = Counter()  # by the daemons that have since ended
        self.reconnect()

    def reconnect(self):
        for client in self.clients:
            client.close()
        self.batches.clear()
        self.clients = [self.daemon.connect(self.model) for _ in range(CLIENTS)]
        self.client = self.clients[0]

    def play(self, request):
        self.client = self.clients[request.client]
        return getattr(self, request.kind)(**request.arguments) or {}

    def traffic(self):
        """The model's counts over all of the daemon's starts."""
        stats = self.client.stats()
        return self.counted + Counter({name: stats[name] for name in TRAFFIC})

    def features(self, features, client=None):
        open_table = (client or self.client).open_table
        return [embcache.Feature(**f | {"table": open_table(f["table"])}) for f in features]

    def arguments(self, work, per_table):
        pairs = [(self.batches[ticket], gradients) for ticket, gradients in work.items()]
        return pairs, {self.client.open_table(name): h for name, h in per_table.items()}

    def counts(self):
        tables = self.client.tables()
        return {
            "step count": self.client.step_count,
            **{f"steps of {table.name}": table.step for table in tables},
            **{f"rows of {table.name}": table.rows for table in tables},
            **{f"waiting keys of {table.name}": table.waiting for table in tables},
        }

    def declare(self, name, spec):
        self.client.table(name, **spec)

    def drop(self, name):
        self.client.open_table(name).drop()

    def lookup(self, features, ticket):
        batch = self.client.lookup(self.features(features), train=ticket is not None)
        if ticket is not None:
            self.batches[ticket] = batch
        return {index: np.array(output) for index, output in enumerate(batch.outputs)}

    def release(self, ticket):
        self.batches.pop(ticket).release()

    def measure(self, work, per_table):
        pairs, per_table = self.arguments(work, per_table)
        return self.client.measure(pairs, per_table=per_table)

    def refused_step(self, work, per_table):
        work = {t: [g if g is None else g.copy() for g in grads] for t, grads in work.items()}
        gradients = [g for grads in work.values() for g in grads if g is not None and g.size]
        if gradients:
            gradients[-1][-1, -1] = np.nan
            pairs, per_table = self.arguments(work, per_table)
            with pytest.raises(embcache.NotFiniteError):
                self.client.step(pairs, per_table=per_table)
        return self.counts()

    def step(self, work, per_table):
        pairs, per_table = self.arguments(work, per_table)
        self.client.step(pairs, per_table=per_table)
        for ticket in work:
            del self.batches[ticket]
        return self.counts()

    def read(self, name, keys):
        return self.client.open_table(name).read(keys)

    def write(self, name, keys, arrays):
        self.client.open_table(name).write(keys, **arrays)
        return self.counts()

    def delete(self, name, keys):
        self.client.open_table(name).delete(keys)
        return self.counts()

    def alter(self, name, changes):
        self.client.open_table(name).alter(**changes)
        return self.counts()

    def round_trip(self):
        """Replaces all tables by their own export, which must change nothing."""
        with tempfile.TemporaryDirectory() as folder:
            self.client.export(folder)
            self.client.import_(folder, replace=True)
        return self.counts()

    def compact(self):
        self.client.compact()
        return self.counts()

    def scan(self, name, since, snapshot):
        return scan_all(self.client.open_table(name), since=since, snapshot=snapshot)

    def commit(self):
        self.client.commit()

    def snapshot(self, name, replace):
        self.client.snapshot(name, replace=replace)

    def restore(self, name):
        self.client.restore(name)
        self.batches.clear()
        for index, other in enumerate(self.clients):
            if other is not self.client:
                with pytest.raises(embcache.StaleError):
                    other.tables()
                other.close()
                self.clients[index] = self.daemon.connect(self.model)
        return self.counts()

    def restart(self, end=None):
        self.counted = self.traffic()
        (end or self.daemon.stop)()
        self.daemon.start()
        self.reconnect()
        return self.counts()

    def crash(self):
        return self.restart(self.daemon.kill)


class Checker:
    """Follows a player on the reference, with a method for each kind of request.

    After each step it checks the updated rows to within rounding and then takes over their bits,
    so every other request can be held to equality, and errors do not add up.
    """

    def __init__(self, player):
        self.player = player
        self.model = reference.Model()
        self.committed = None
        self.snapshots = {}
        self.tickets = {}

    def follow(self, request, answer):
        if hasattr(self, request.kind):
            getattr(self, request.kind)(answer, **request.arguments)
        if "step count" in answer:
            tables = self.model.tables.values()
            assert answer == {
                "step count": self.model.step_count,
                **{f"steps of {table.name}": table.step for table in tables},
                **{f"rows of {table.name}": len(table) for table in tables},
                **{f"waiting keys of {table.name}": len(table.waiting) for table in tables},
            }

    def work(self, work):
        return [(self.tickets[ticket], gradients) for ticket, gradients in work.items()]

    def declare(self, _, name, spec):
        self.model.table(name, **spec)

    def drop(self, _, name):
        del self.model.tables[name]

    def lookup(self, outputs, features, ticket):
        tables = self.model.tables
        features = [reference.Feature(**f | {"table": tables[f["table"]]}) for f in features]
        self.tickets[ticket] = features
        for feature, output in zip(features, outputs.values(), strict=True):
            expected = feature.output()
            exact = feature.pooling == "none" and feature.weights is None
            allowed = 0 if exact else 1e-5 * max(1, np.abs(expected).max(initial=0))
            np.testing.assert_allclose(output, expected, rtol=0, atol=allowed, strict=True)

    def measure(self, norms, work, per_table):
        expected = self.model.measure(self.work(work), per_table)
        for name in norms.keys() | expected.keys():
            assert norms[name] == pytest.approx(expected.get(name, 0), rel=1e-4, abs=1e-9)

    def step(self, counts, work, per_table):
        for name, keys in self.model.step(self.work(work), per_table).items():
            table, rows = self.model.tables[name], self.player.read(name, keys)
            table.bound(counts[f"rows of {name}"], counts[f"waiting keys of {name}"])
            reference.assert_rows_close(rows, table, keys, tolerance=2e-5)
            admitted = np.isin(keys, table.keys())
            table.write(keys[admitted], **{array: rows[array][admitted] for array in rows})

    def delete(self, _, name, keys):
        self.model.tables[name].delete(keys)

    def alter(self, _, name, changes):
        self.model.tables[name].alter(**changes)

    def read(self, rows, name, keys):
        reference.assert_same_bits(rows, self.model.tables[name].read(keys))

    def write(self, _, name, keys, arrays):
        self.model.tables[name].write(keys, **arrays)

    def scan(self, answer, name, since, snapshot):
        table = (self.snapshots[snapshot] if snapshot else self.model).tables[name]
        wanted = table.alive & (table.stamps >= since)
        rows = dict(answer)
        np.testing.assert_array_equal(rows.pop("keys", []), table.stored_keys[wanted])
        np.testing.assert_array_equal(rows.pop("stamps", []), table.stamps[wanted])
        if rows:
            reference.assert_same_bits(rows, table.read(table.stored_keys[wanted]))

    def commit(self, _):
        self.committed = self.model.copy()

    restart = compact = commit

    def snapshot(self, _, name, replace):
        self.committed = self.snapshots[name] = self.model.copy()

    def restore(self, _, name):
        self.committed = self.snapshots[name]
        self.model = self.committed.copy()

    def crash(self, _):
        self.model = self.committed.copy()


@contextlib.contextmanager
def naming(index, request):
    try:
        yield
    except Exception as error:
        error.add_note(f"at request {index} of the script, a {request.kind}")
        raise


def check(player, script):
    """Holds every answer to the reference, and returns them all."""
    checker = Checker(player)
    answers = []
    for index, request in enumerate(script):
        with naming(index, request):
            answers.append(player.play(request))
            checker.follow(request, answers[-1])
    return answers


def replay(player, script, answers, meddlers=()):
    """Demands the same bits. Before each request, each meddler gets the player and what is left."""
    for index, (request, expected) in enumerate(zip(script, answers, strict=True)):
        with naming(index, request):
            for meddle in meddlers:
                meddle(player, script[index:])
            answer = player.play(request)
            assert answer.keys() == expected.keys()
            for name, value in answer.items():
                same = np.asarray(value).tobytes() == np.asarray(expected[name]).tobytes()
                assert same, f"{name!r} is\n{value}\nand was\n{expected[name]}"
