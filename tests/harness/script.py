"""Random scripts for the model test: lists of requests, as plain data, made from a seed."""

from dataclasses import dataclass

import numpy as np

from harness.reference import OPTIMIZERS, STATES

CLIENTS = 3
# Three tickets of four such features fit in the smallest cache.
FEATURE_BYTES = 48 << 10
DIMS = (1, 2, 3, 4, 7, 8, 16, 17, 31, 32, 64, 65, 100, 128, 257, 1000, 4096)
EDGE_KEYS = np.array([0, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1], np.uint64)


@dataclass
class Request:
    """Stands for the call `kind(**arguments)` on a player, from one of the model's connections."""

    kind: str
    arguments: dict
    client: int = 0


class Writer:
    """Keeps just enough state to make requests that are valid."""

    def __init__(self, seed, restarts):
        self.random = np.random.default_rng(seed)
        self.script = []
        self.tables = {}
        self.committed = {}
        self.snapshots = {}
        self.tickets = {}
        self.optimizers = list(self.random.permutation(OPTIMIZERS))
        self.odds = {
            **{self.train: 30, self.hold_ticket: 8, self.evaluate: 5, self.release: 1},
            **{self.read: 3, self.write: 4, self.scan: 2, self.declare: 1.5, self.drop: 0.7},
            **{self.delete: 3, self.alter: 2, self.compact: 0.7, self.round_trip: 1},
            **{self.commit: 1, self.snapshot: 1.5, self.restore: 1},
            **({self.restart: 0.7, self.crash: 0.7} if restarts else {}),
        }

    def pick(self, choices):
        choices = list(choices)
        return choices[self.random.integers(len(choices))]

    def chance(self, probability):
        return self.random.random() < probability

    def values(self, *shape, scale=0.1):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def emit(self, kind, client=None, **arguments):
        client = self.pick(range(CLIENTS)) if client is None else client
        self.script.append(Request(kind, arguments, client))

    def keys(self, name, at_most=600):
        """Some are hot, and the rest come from many times what a small cache holds."""
        spec = self.tables[name]
        row_bytes = 4 * spec["dim"] * (1 + len(STATES[spec["optimizer"]]))
        limit = max(1, min(at_most, FEATURE_BYTES // row_bytes))
        count = self.pick([0, 1, limit, limit, limit, limit, self.random.integers(limit + 1)])
        ranks = (12 * limit * self.random.random(count) ** self.pick([1, 1, 2, 8])).astype(
            np.uint64
        )
        edges = EDGE_KEYS[ranks % len(EDGE_KEYS)]
        return np.where(ranks < len(EDGE_KEYS), edges, ranks * np.uint64(0x9E3779B97F4A7C15))

    def feature(self):
        name = self.pick(self.tables)
        keys = self.keys(name)
        pooling = self.pick(["sum", "mean", "none"])
        offsets = None
        if pooling != "none":
            cuts = self.random.integers(len(keys) + 1, size=self.pick([0, 3, len(keys) // 3 + 5]))
            offsets = np.concatenate([[0], np.sort(cuts), [len(keys)]]).astype(np.int64)
        weights = self.values(len(keys), scale=1) if self.chance(0.3) else None
        keys = keys.view(self.pick([np.int64, np.uint64]))
        return dict(table=name, keys=keys, offsets=offsets, pooling=pooling, weights=weights)

    def features(self):
        return [self.feature() for _ in range(self.pick([1, 2, 3, 4, 4]))]

    def gradient(self, feature):
        bags = len(feature["keys"]) if feature["offsets"] is None else len(feature["offsets"]) - 1
        return None if self.chance(0.1) else self.values(bags, self.tables[feature["table"]]["dim"])

    def hyperparameters(self):
        # A large eps keeps a gradient that cancels from magnifying its rounding error.
        always = dict(lr=self.pick([0.0, 0.01, 0.05, 0.1]), eps=self.pick([2e-3, 1e-2]))
        always["ftrl_beta"] = 0.1
        sometimes = dict(
            lr_decay=0.01,
            l1=0.02,
            l2=0.5,
            betas=self.pick([(0.5, 0.9), (0.0, 0.99)]),
            weight_decay=0.1,
            decay_mode="l2",
            bias_correction=False,
            grad_scale=self.pick([0.25, 1.7]),
            max_gradient=0.08,
            max_norm=self.pick([0.05, 1.0]),
        )
        return always | {name: value for name, value in sometimes.items() if self.chance(0.3)}

    def retention(self):
        return dict(
            ttl_steps=self.pick([0, 0, 0, 0, 1, 4, 15]),
            admit_after=self.pick([1, 1, 1, 1, 2, 3]),
            max_rows=self.pick([0, 0, 0, 0, 0, 6, 150, 1000]),
        )

    def declare(self):
        # Few names, so that a dropped or rolled-back table comes back in another shape.
        free = [name for name in (f"täble {i}" for i in range(9)) if name not in self.tables]
        if not free:
            return
        self.optimizers.append(self.optimizers.pop(0))
        spec = dict(
            dim=self.pick(DIMS),
            optimizer=str(self.optimizers[0]),
            dtype=self.pick(["fp32", "fp32", "fp16", "bf16"]),
            state_dtype=self.pick(["fp32", "fp32", "bf16"]),
            init=self.pick(["uniform", "uniform", "normal", "zeros"]),
            init_scale=self.pick([0.01, 0.3]),
            seed=self.pick([0, 7, 2**63 + 5]),
            initial_accumulator=self.pick([0.0, 0.1]) if "adagrad" in self.optimizers[0] else 0.0,
        )
        spec |= self.retention()
        spec["per_row_step"] = "adam" in spec["optimizer"] and self.chance(0.4)
        name = self.pick(free)
        self.tables = self.tables | {name: spec}
        self.emit("declare", name=name, spec=spec)

    def drop(self):
        if len(self.tables) > 3:
            while self.tickets:
                self.release()
            name = self.pick(self.tables)
            self.tables = {other: spec for other, spec in self.tables.items() if other != name}
            self.emit("drop", name=name)

    def evaluate(self):
        self.emit("lookup", features=self.features(), ticket=None)

    def hold_ticket(self):
        ticket, client, features = len(self.script), self.pick(range(CLIENTS)), self.features()
        self.tickets[ticket] = (client, features)
        self.emit("lookup", client, features=features, ticket=ticket)
        return client

    def release(self):
        if self.tickets:
            ticket = self.pick(self.tickets)
            self.emit("release", self.tickets.pop(ticket)[0], ticket=ticket)

    def train(self):
        """Uses up to three of a connection's tickets, which other steps may have overtaken."""
        client = self.hold_ticket()
        tickets = [ticket for ticket, (owner, _) in self.tickets.items() if owner == client][-3:]
        work = {t: [self.gradient(f) for f in self.tickets.pop(t)[1]] for t in tickets}
        per_table = {name: self.hyperparameters() for name in self.tables}
        if self.chance(0.1):
            self.emit("refused_step", client, work=work, per_table=per_table)
        if self.chance(0.2):
            self.emit("measure", client, work=work, per_table=per_table)
        self.emit("step", client, work=work, per_table=per_table)

    def read(self):
        name = self.pick(self.tables)
        self.emit("read", name=name, keys=np.concatenate([self.keys(name) for _ in range(8)]))

    def write(self):
        name = self.pick(self.tables)
        dim, optimizer = self.tables[name]["dim"], self.tables[name]["optimizer"]
        keys = np.concatenate([self.keys(name) for _ in range(self.pick([1, 8]))])
        keys = self.random.permutation(np.unique(keys))
        arrays = {"weight": self.values(len(keys), dim)}
        for state, kind in STATES[optimizer].items():
            if self.chance(0.6):
                shape = (len(keys), dim) if kind == "element" else (len(keys),)
                arrays[state] = np.abs(self.values(*shape, scale=0.01))
        if self.tables[name]["per_row_step"] and self.chance(0.6):
            arrays["step"] = self.random.integers(3000, size=len(keys)).astype(np.float32)
        self.emit("write", name=name, keys=keys, arrays=arrays)

    def delete(self):
        name = self.pick(self.tables)
        keys = np.concatenate([self.keys(name) for _ in range(self.pick([1, 4]))])
        self.emit("delete", name=name, keys=keys)

    def alter(self):
        changes = {name: value for name, value in self.retention().items() if self.chance(0.6)}
        self.emit("alter", name=self.pick(self.tables), changes=changes)

    def compact(self):
        self.committed = self.tables
        self.emit("compact")

    def round_trip(self):
        self.emit("round_trip")

    def scan(self):
        snapshot = self.pick([None, None, *self.snapshots])
        names = self.snapshots[snapshot].keys() if snapshot else self.tables
        names = [name for name in names if name in self.tables]
        if names:
            self.emit("scan", name=self.pick(names), since=self.pick([0, 0, 9]), snapshot=snapshot)

    def commit(self):
        self.committed = self.tables
        self.emit("commit")

    def snapshot(self):
        name = self.pick(["a", "b.1"])
        self.emit("snapshot", name=name, replace=name in self.snapshots)
        self.committed = self.snapshots[name] = self.tables

    def restore(self):
        if self.snapshots:
            name = self.pick(self.snapshots)
            self.committed = self.tables = self.snapshots[name]
            self.tickets.clear()
            self.emit("restore", name=name)

    def restart(self):
        self.committed = self.tables
        self.tickets.clear()
        self.emit("restart")

    def crash(self):
        self.tables = self.committed
        self.tickets.clear()
        self.emit("crash")


def write_script(seed, length, restarts=True):
    """It ends with a scan of every table."""
    writer = Writer(seed, restarts)
    for _ in OPTIMIZERS:
        writer.declare()
    writer.commit()
    # Dealt from a deck, not drawn, so that a short script has the rare requests too.
    share = length / sum(writer.odds.values())
    deck = [act for act, odds in writer.odds.items() for _ in range(max(1, round(odds * share)))]
    for index in writer.random.permutation(len(deck)):
        deck[index]()
    for name in writer.tables:
        writer.emit("scan", name=name, since=0, snapshot=None)
    return writer.script
