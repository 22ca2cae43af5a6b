"""Our side of the in-cache workloads: a daemon that holds every row, and a trainer in C."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

import embcache
from bench.native import call
from bench.workload import THREADS, Floats, Keys, Shape
from harness.daemon import Daemon

LR = 0.01
EPS = 1e-4  # large enough that whole runs can be compared with a peer's
FILL_KEYS = 1 << 17


def row_bytes(optimizer: str, dim: int) -> int:
    """With its padding to whole cache lines."""
    values = {"sgd": dim, "adagrad": 2 * dim, "rowwise_adagrad": dim + 1}.get(optimizer, 3 * dim)
    return -(-values // 16) * 64


def step_seconds(run: Callable[[Keys], object], keys: Keys) -> float:
    """The mean time of a step. The first is not timed: it takes the CPU's caches and threads over
    from whoever ran before."""
    run(keys[:1])
    start = time.perf_counter()
    run(keys[1:])
    return (time.perf_counter() - start) / (len(keys) - 1)


class Trainer:
    """Steps through the C library, on the tables "0", "1" and so on of a model."""

    def __init__(self, socket: str, model: str, shape: Shape, bags: Sequence[int] = ()) -> None:
        """`bags` gives each table a length of its own. Unpooled tables have gradients of zero."""
        self.shape = shape
        sizes = (shape.tables, shape.batch, np.array(bags or [shape.bag] * shape.tables))
        arguments = (socket, model, *sizes, shape.gradients() if shape.bag else 0, LR, EPS)
        self.handle: int = call("trainer", "trainer_open", ctypes.c_void_p, *arguments)

    def share(self, keys: Keys) -> Keys:
        """A copy that the daemon reads in place. It lasts until close()."""
        pointer = ctypes.POINTER(ctypes.c_int64)
        memory = call("trainer", "trainer_share", pointer, self.handle, keys.nbytes)
        shared: Keys = np.ctypeslib.as_array(memory, keys.shape)
        shared[:] = keys
        return shared

    def run(self, keys: Keys, depth: int = 0) -> None:
        call("trainer", "trainer_run", None, self.handle, keys, len(keys), depth, 0)

    def outputs(self, keys: Keys) -> Floats:
        """Runs the steps, and gives the last one's outputs."""
        outputs = np.empty((self.shape.tables, self.shape.batch, self.shape.dim), np.float32)
        call("trainer", "trainer_run", None, self.handle, keys, len(keys), 0, outputs)
        return outputs

    def close(self) -> None:
        call("trainer", "trainer_close", None, self.handle)


class Cached:
    """A model whose rows all exist, in the cache, and a trainer for it."""

    def __init__(self, daemon: Daemon, shape: Shape, optimizer: str) -> None:
        self.daemon = daemon
        self.client: embcache.Client = daemon.connect()
        self.tables = [
            self.client.table(str(i), dim=shape.dim, optimizer=optimizer)
            for i in range(shape.tables)
        ]
        zeros = [np.zeros((1, shape.dim), np.float32)] * shape.tables
        steps = -(-shape.tables * shape.rows // FILL_KEYS)
        for keys in np.array_split(shape.arrival_order(), steps):
            bags = [embcache.Feature(t, keys, np.array([0, len(keys)])) for t in self.tables]
            self.client.step([(self.client.lookup(bags, train=True), zeros)], lr=0.0)
        self.trainer = Trainer(daemon.socket, "default", shape)


@contextmanager
def cached(shape: Shape, optimizer: str, threads: int = THREADS) -> Iterator[Cached]:
    """Fails at its end if any lookup missed."""
    size = int(shape.tables * shape.rows * row_bytes(optimizer, shape.dim) * 1.05) + (64 << 20)
    settings = {"cache.size": size, "cache.device": "cpu", "server.threads": threads}
    with Daemon(settings, variant="release") as daemon:
        model = Cached(daemon.start(), shape, optimizer)
        try:
            misses = model.client.stats()["misses"]
            yield model
            assert model.client.stats()["misses"] == misses, "some rows were not in the cache"
        finally:
            model.trainer.close()
            model.client.drop_model()  # or the daemon would commit it
