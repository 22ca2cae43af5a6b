"""Kills a daemon again and again, and holds what it then opens to what it had promised."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embcache
from harness.daemon import StartFailed
from harness.ledger import SPREAD, History, Job

# Each named point, and the latest visit of it at which to kill.
POINTS = {
    "writeback.writing": 24,
    "writeback.written": 24,
    "writeback.ingested": 24,
    "compaction.reading": 2,
    "compaction.installed": 3,
    "compaction.done": 3,
    "reclaim.compacted": 3,
    "reclaim.replaced": 3,
    "recycler.reused": 6,
    "recycler.deleted": 6,
    "commit.captured": 6,
    "commit.written": 3,
    "commit.syncing": 30,
    "commit.drafted": 3,
    "commit.renamed": 3,
    "commit.durable": 3,
    "snapshot.drafted": 2,
    "snapshot.renamed": 2,
    "restore.checked": 1,
    "restore.promoted": 1,
    "start.formatted": 1,
    "open.sweeping": 1,
    "open.swept": 1,
    "open.ingesting": 2,
    "model_opened": 1,
    "evict_rows": 20,
    "checkpoint_begun": 6,
    "checkpoint_sweeping": 6,
    "checkpoint_rows_put": 6,
    "commit_unacknowledged": 3,
    "restore_promoted": 1,
    "restore_closed": 1,
    "compact_rewritten": 1,
    "compact_committed": 1,
    "recount_scanning": 1,
}
# A point can be out of reach, as when there is nothing to sweep.
MOST_ACTIONS = 40
# Builds of the daemon that take the store in random turns, as from `make test-rocksdb`.
DAEMONS = os.environ.get("EMBCACHE_DAEMONS", "").split()


class Promise:
    """What one commit or snapshot may hold: the last acknowledged, or any begun since."""

    def __init__(self, history):
        self.keep(history)

    def keep(self, history):
        self.allowed = [history]

    def allow(self, history):
        self.allowed.append(history)

    def settle(self, step, check):
        """Finds which it is. `step` is None for a snapshot that is not there."""
        matches = [h for h in self.allowed if (h and h.steps) == step]
        assert matches, f"it is at step {step}, not one of {[h and h.steps for h in self.allowed]}"
        # After a restore, a delete or an alteration, two histories can be of one length.
        for number, history in enumerate(matches, 1):
            try:
                history = history and history.worked_out()
                if history:
                    check(history)
                self.keep(history)
                return history
            except AssertionError:
                if history is None or number == len(matches):
                    raise


class Campaign:
    def __init__(self, daemon, seed, power=None):
        self.daemon, self.power = daemon, power
        self.random = random.Random(seed)
        self.job = Job(
            rows=448,
            batch=64,
            dims=(("sgd", 1024), ("adagrad", 128)),
            retention={"admit_after": 2, "max_rows": 300, "ttl_steps": 0},
        )
        self.now = History(self.job)
        self.commit = Promise(self.now)
        self.snapshots = {name: Promise(None) for name in "ab"}
        self.kills, self.points = Counter(), []
        self.checks = self.rows_read = self.losses = 0

    def run(self, kills):
        """With `power`, only the kills that come with a power loss count. Timing decides what a
        few kills come upon, so it makes up to 50 more until they have tested something."""
        while (self.losses if self.power else self.kills.total()) < kills + 50 * self.is_trivial():
            self.kills[self.live_and_die()] += 1
            # Some kills come with no power loss, so that what they left unsynced meets a later one.
            if self.power and self.random.random() < 0.8:
                self.losses += 1
                chance = self.random.choice([0, 0.5])
                self.power.cut(lambda *_, chance=chance: self.random.random() < chance)
        self.daemon.start()
        with self.daemon.connect() as client:
            self.check(client)

    def is_trivial(self):
        named = set(self.kills) - {"a random time"}
        return not (named and self.rows_read and all(h.steps for h in self.commit.allowed))

    def choose_end(self):
        """A named point or None; every point has its turn."""
        if self.random.random() < 0.35:
            return None
        self.points = self.points or self.random.sample(sorted(POINTS), len(POINTS))
        return self.points.pop()

    def live_and_die(self):
        point, daemon = self.choose_end(), self.daemon
        kill = point and f"{point}:{self.random.randint(1, POINTS[point])}"
        daemon.log_path.write_text("")
        daemon.program = self.random.choice(DAEMONS) if DAEMONS else daemon.program
        # With a limit that is only just enough, the commit and the snapshots are shrunk too.
        is_short = self.random.random() < 0.3 or (point or "").startswith("reclaim")
        daemon.configure({"storage.model_limit": "14MiB" if is_short else 0})
        try:
            daemon.start(env={"EMBC_FAULT_KILL": kill})
        except StartFailed as failure:
            assert failure.returncode == -signal.SIGKILL, failure
            return point
        timer = threading.Timer(self.random.uniform(0, 0.3), daemon.process.kill)
        early = point is None and self.random.random() < 0.15
        try:
            if early:
                timer.start()
            with embcache.connect(daemon.socket, timeout=120) as client:
                self.check(client)
                if point is None and not early:
                    timer.start()
                self.work(client, point)
        except embcache.DisconnectedError:
            returncode = daemon.wait()
            assert returncode == -signal.SIGKILL, f"it ended with {returncode}:\n{daemon.log}"
        else:
            daemon.kill()
        finally:
            timer.cancel()
        return point if f"fault: {point} " in daemon.log else "a random time"

    def check(self, client):
        # The kill may have come between a step that was committed and the look at its outcome.
        last = self.commit.allowed[-1]
        if last.steps and last.steps == client.step_count:
            self.job.note_sizes(client, last.seeds[-1])
        self.now = self.commit.settle(client.step_count, lambda history: history.check(client))
        steps = {snapshot.name: snapshot.step_count for snapshot in client.snapshots()}
        for name, promise in self.snapshots.items():
            thorough = len(promise.allowed) > 1 or self.random.random() < 0.2
            promise.settle(steps.get(name), lambda h, n=name, t=thorough: t and h.check(client, n))
        self.checks += 1
        self.rows_read += client.stats()["rows_read"]

    def work(self, client, point):
        actions = [self.save, self.save, self.save_while_training, self.snapshot, self.restore]
        actions += [self.delete, self.alter, self.compact]
        if point and point.startswith(("snapshot", "restore")):
            actions += [self.snapshot, self.restore] * 2
        for _ in range(2 if point and point.startswith("open") else MOST_ACTIONS):
            self.train(client, self.random.randint(1, 5))
            self.random.choice(actions)(client)

    def train(self, client, steps, sending=lambda history: None):
        tables = self.job.tables(client)
        for _ in range(steps):
            seed = self.random.getrandbits(48)
            self.now = self.now.then(seed)
            sending(self.now)
            assert self.job.train(client, tables, seed) == self.now.steps

    def save(self, client):
        self.commit.allow(self.now)
        assert client.commit() == self.now.steps
        self.commit.keep(self.now)

    def delete(self, client):
        keys = np.array(self.random.sample(range(self.job.rows), 100), np.uint64) * SPREAD
        self.job.bounded_table(client).delete(keys)
        self.now = self.now.edit("delete", keys=keys)

    def alter(self, client):
        choices = {"admit_after": [1, 2, 3], "max_rows": [0, 100, 300], "ttl_steps": [0, 0, 12]}
        changes = {name: self.random.choice(values) for name, values in choices.items()}
        self.job.bounded_table(client).alter(**changes)
        self.now = self.now.edit("alter", **changes)

    def compact(self, client):
        self.commit.allow(self.now)
        assert client.compact() == self.now.steps
        self.commit.keep(self.now)

    def save_while_training(self, client):
        earliest = self.now.steps
        self.commit.allow(self.now)
        with embcache.connect(self.daemon.socket, timeout=120) as other:
            with ThreadPoolExecutor(1) as thread:
                saving = thread.submit(other.commit)
                try:
                    self.train(client, self.random.randint(2, 5), self.commit.allow)
                finally:
                    if saving.exception() is None:
                        assert saving.result() >= earliest
                        self.commit.keep(self.now.until(saving.result()))
            saving.result()

    def snapshot(self, client):
        name = self.random.choice(sorted(self.snapshots))
        promise = self.snapshots[name]
        if promise.allowed[0] and self.random.random() < 0.2:
            promise.allow(None)
            client.delete_snapshot(name)
            promise.keep(None)
            return
        promise.allow(self.now)
        self.commit.allow(self.now)
        assert client.snapshot(name, replace=True) == self.now.steps
        promise.keep(self.now)
        self.commit.keep(self.now)

    def restore(self, client):
        name = self.random.choice(sorted(self.snapshots))
        if history := self.snapshots[name].allowed[0]:
            self.commit.allow(history)
            assert client.restore(name) == history.steps
            self.commit.keep(history)
            self.now = history
