"""The "cold" workload's sizes, its streams of keys, and the LRU cache that misses are held to."""

from dataclasses import dataclass, replace

import numpy as np

from bench.workload import zipf_keys

MIB = 2**20
BAG_KEYS = 10
EXPONENT = 1.05


@dataclass(frozen=True)
class Shape:
    rows: int = 8_000_000
    dim: int = 64
    cache_bytes: int = 192 * MIB
    bags: int = 4096

    @property
    def row_bytes(self):
        """Weights and Adam's two arrays, in fp32."""
        return 12 * self.dim

    @property
    def table_bytes(self):
        return self.rows * self.row_bytes

    @property
    def cache_rows(self):
        return self.cache_bytes // self.row_bytes

    @property
    def keys_per_step(self):
        return self.bags * BAG_KEYS

    def smaller(self, times):
        """The table, the cache and the batch stay in proportion."""
        return replace(
            self,
            rows=self.rows // times,
            cache_bytes=self.cache_bytes // times,
            bags=self.bags // times,
        )


def shape_for(report):
    return Shape().smaller(32 if report.quick else 1)


def keys_of(ranks, rows):
    return ranks % rows * 2654435761 % rows


def scramble(values):
    """Non-negative int64 that look random."""
    values = np.atleast_1d(values).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (values >> np.uint64(24)).astype(np.int64)


# A drift says by how many ranks each key is moved at a step.


def steady(keys, step):
    return 0


def ageing(keys, step):
    """New keys enter at the top, one for each 25 that are looked up, and push the others down."""
    return -step * (len(keys) // 25)


def churn(keys, step):
    """Each rank goes to another key every 300 steps, at a moment of its own."""
    return scramble((step + scramble(keys) % 300) // 300)


def jump(keys, step):
    """All ranks go to other keys at once, every 100 steps."""
    return scramble(step // 100)


class Stream:
    """Bounded Zipf keys. Two streams with the same arguments give the same keys."""

    def __init__(self, shape, drift=steady, seed=1):
        self.shape = shape
        self.drift = drift
        self.random = np.random.default_rng(seed)
        self.step = 0

    def take(self, steps):
        """int64 [steps, keys_per_step]."""
        rows = self.shape.rows
        batches = np.empty((steps, self.shape.keys_per_step), np.int64)
        for batch in batches:
            keys = zipf_keys(self.random, len(batch), rows, EXPONENT)
            batch[:] = (keys + keys_of(self.drift(keys, self.step), rows)) % rows
            self.step += 1
        return batches


class LRU:
    """Exact and fully associative. No row of a batch is evicted for another of that batch."""

    def __init__(self, rows, capacity):
        self.capacity = capacity
        self.last_use = np.full(rows, -1)  # -1: not cached
        self.uses = np.zeros(0, np.int64)  # the keys of the latest uses, oldest first
        self.time = 0
        self.size = 0

    def lookup(self, keys):
        """Gives the number of distinct keys that missed."""
        times = self.time + np.arange(len(keys))
        absent = self.last_use[keys] < 0
        np.maximum.at(self.last_use, keys, times)
        misses = int((absent & (self.last_use[keys] == times)).sum())
        self.uses = np.concatenate([self.uses, keys])
        self.time += len(keys)
        self.size += misses
        while self.size > self.capacity:
            oldest = self.uses[: self.size - self.capacity]
            times = self.time - len(self.uses) + np.arange(len(oldest))
            victims = oldest[self.last_use[oldest] == times]
            self.last_use[victims] = -1
            self.size -= len(victims)
            self.uses = self.uses[len(oldest) :]
        return misses
