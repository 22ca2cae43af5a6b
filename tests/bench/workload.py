"""The shapes of the in-cache workloads, and their keys."""

import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
Floats = NDArray[np.float32]

SCATTER = 2654435761
THREADS = len(os.sched_getaffinity(0))


def zipf_keys(random: np.random.Generator, count: int, rows: int, exponent: float) -> Keys:
    """Bounded Zipf over `rows` keys, with the popular ones scattered. Exponent 0 is uniform."""
    power = 1 - exponent
    ranks = (((rows**power - 1) * random.random(count) + 1) ** (1 / power)).astype(np.int64) - 1
    return ranks * SCATTER % rows


@dataclass(frozen=True)
class Shape:
    """Each table has one feature, pooled by sum."""

    tables: int
    rows: int  # in each table
    dim: int
    batch: int
    bag: int  # keys in each; 0 for one key and no pooling
    exponent: float

    @property
    def keys_per_step(self) -> int:
        return self.tables * self.batch * max(self.bag, 1)

    def keys(self, seed: int, steps: int) -> Keys:
        """[steps, tables, batch * bag]"""
        random = np.random.default_rng(seed)
        keys = [
            zipf_keys(random, self.keys_per_step, self.rows, self.exponent) for _ in range(steps)
        ]
        return np.reshape(keys, (steps, self.tables, -1))

    def arrival_order(self) -> Keys:
        """A table's keys in the order in which a long run first meets them, which is the order in
        which a cache fills. Each key's first use comes after an exponential wait."""
        chances = np.abs(np.diff(np.arange(1.0, self.rows + 2) ** (1 - self.exponent)))
        waits = np.random.default_rng(0).exponential(size=self.rows) / chances
        return np.argsort(waits) * SCATTER % self.rows

    def gradients(self) -> Floats:
        """[tables, batch, dim]"""
        random = np.random.default_rng(0)
        return random.standard_normal((self.tables, self.batch, self.dim), np.float32)


HOT = Shape(tables=8, rows=1_000_000, dim=64, batch=2048, bag=10, exponent=1.05)
FBGEMM = Shape(tables=32, rows=100_000, dim=128, batch=512, bag=20, exponent=0)
CRITEO = Shape(tables=26, rows=250_000, dim=64, batch=8192, bag=1, exponent=1.05)
