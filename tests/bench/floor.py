"""The floor under a step's time: floor.c, on the distinct rows of the same keys."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench.native import call
from bench.trainer import row_bytes
from bench.workload import Keys, Shape

PREFETCH_CHOICES = (1024, 2048, 4096, 8192, 16384)


class Floor:
    def __init__(self, shape: Shape, handle: int) -> None:
        self.shape = shape
        self.handle = handle
        self.positions = np.argsort(shape.arrival_order())  # so that rows lie as in the daemon
        self.bytes_in_flight = min(PREFETCH_CHOICES, key=self._trial)

    def _trial(self, bytes_in_flight: int) -> float:
        self.bytes_in_flight = bytes_in_flight
        return self.step_seconds(self.shape.keys(bytes_in_flight, 4))

    def _distinct_rows(self, keys: Keys) -> Keys:
        """In the order of their first use, as a plan has them."""
        rows = (
            self.positions[keys] + np.arange(self.shape.tables)[:, None] * self.shape.rows
        ).ravel()
        return rows[np.sort(np.unique(rows, return_index=True)[1])]

    def step_seconds(self, keys: Keys) -> float:
        """As trainer.step_seconds(). Finding the distinct rows is not timed."""
        ends = []
        for rows in [self._distinct_rows(step) for step in keys]:
            call("floor", "floor_step", None, self.handle, rows, len(rows), self.bytes_in_flight)
            ends.append(time.perf_counter())
        return (ends[-1] - ends[0]) / (len(keys) - 1)


@contextmanager
def floor(shape: Shape, optimizer: str, threads: int) -> Iterator[Floor]:
    sizes = (shape.tables * shape.rows, row_bytes(optimizer, shape.dim), 4 * shape.dim)
    handle = call("floor", "floor_open", ctypes.c_void_p, *sizes, threads)
    try:
        yield Floor(shape, handle)
    finally:
        call("floor", "floor_close", None, handle)
