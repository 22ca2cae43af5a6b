"""Publishers and followers as processes, and a trainer that remembers what they may serve."""

import collections
import fcntl
import hashlib
import json
import os
import re
import subprocess
import tempfile

import numpy as np

import embcache
from embcache._native import library
from harness import builds
from harness.daemon import PATIENCE_S, SANITIZER_REPORT
from harness.training import unpooled

KEYS = np.arange(900)
TABLES = {
    "plain": dict(dim=32, optimizer="adam"),
    "expiring": dict(dim=32, optimizer="sgd", ttl_steps=12, seed=1),
    "bounded": dict(dim=16, optimizer="rowwise_adagrad", max_rows=150, admit_after=2, dtype="bf16"),
}


class Embctl:
    """An embctl that runs until it is killed, and may then be started again."""

    def __init__(self, daemon, *arguments, model="default", prefix=(), variant="release"):
        program = builds.built("embctl", variant)
        options = ["--json", "-s", daemon.socket, "-m", model]
        self.command = [*prefix, program, *options, *map(str, arguments)]
        self.output, self.errors = (tempfile.TemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        for file in (self.output, self.errors):  # the process shares the offset that we seek
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=self.output, stderr=self.errors)
        return self

    def kill(self):
        assert self.process.poll() is None, self.log
        self.process.kill()
        self.process.wait()

    def once(self, status=0):
        """Runs it with --once, and gives what it reported."""
        done = subprocess.run([*self.command, "--once"], capture_output=True, timeout=PATIENCE_S)
        assert done.returncode == status, done.stderr
        assert not SANITIZER_REPORT.search(done.stderr.decode()), done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    @property
    def log(self):
        self.errors.seek(0)
        return self.errors.read()

    @property
    def reports(self):
        self.output.seek(0)
        return [json.loads(line) for line in self.output if line.endswith("\n")]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert not SANITIZER_REPORT.search(self.log), self.log


def links(folder):
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def step_of(link):
    return int(re.search(r"-step(\d+)", link.name)[1])


def look_up(client, keys=KEYS):
    """The rows of all tables, from one lookup."""
    features = [unpooled(client.open_table(name), keys) for name in TABLES]
    return np.hstack(client.lookup(features, train=False).outputs)


def digest(rows):
    return hashlib.blake2b(rows.tobytes(), digest_size=16).digest()


class ShardedTrainer:
    """Trains one model on each daemon in lockstep. `states` has the step counts of every state
    that they have been in together."""

    def __init__(self, daemons, seed):
        self.daemons, self.random = daemons, np.random.default_rng(seed)
        self.states = collections.defaultdict(set)
        self.clients = [daemon.connect() for daemon in daemons]
        for client in self.clients:
            for name, spec in TABLES.items():
                client.table(name, **spec)
        self.save()
        self.note()

    def shards(self, keys):
        owners = np.empty_like(keys)
        library().shard_of(keys.ctypes.data, len(keys), len(self.clients), owners.ctypes.data)
        return [(client, keys[owners == i]) for i, client in enumerate(self.clients)]

    def note(self):
        rows = np.empty((len(KEYS), sum(spec["dim"] for spec in TABLES.values())), np.float32)
        for client, keys in self.shards(KEYS):
            rows[keys] = look_up(client, keys)
        self.state = digest(rows)
        self.states[self.state].add(self.clients[0].step_count)

    def step(self):
        for client, keys in self.shards(self.random.choice(KEYS, 120)):
            batch = client.lookup([unpooled(client.open_table(name), keys) for name in TABLES])
            gradients = [self.random.standard_normal(output.shape) for output in batch.outputs]
            client.step([(batch, gradients)], lr=0.1)
        self.note()

    def delete(self):
        name = self.random.choice(list(TABLES))
        for client, keys in self.shards(self.random.choice(KEYS, 60)):
            client.open_table(str(name)).delete(keys)
        self.note()

    def save(self):
        for client in self.clients:
            client.snapshot("saved", replace=True)

    def compact(self):
        self.clients[self.random.integers(len(self.clients))].compact()

    def restore(self):
        for client in self.clients:
            client.restore("saved")
        self.note()

    def crash(self):
        """A whole model goes on from its last commit, and shards from their snapshots."""
        daemon = self.daemons[self.random.integers(len(self.daemons))]
        daemon.kill()
        daemon.start()
        for client in self.clients:
            client.close()
        self.clients = [daemon.connect() for daemon in self.daemons]
        self.restore() if len(self.clients) > 1 else self.note()


class Reader:
    """Looks a follower's rows up, whether or not its daemon has been restarted."""

    def __init__(self, daemon):
        self.daemon, self.client, self.seen = daemon, None, set()

    def look(self):
        """None while it serves nothing."""
        try:
            self.client = self.client or embcache.connect(self.daemon.socket, timeout=PATIENCE_S)
            self.seen.add(state := digest(look_up(self.client)))
            return state
        except (embcache.DisconnectedError, embcache.NotFoundError):
            self.client = None
            return None
