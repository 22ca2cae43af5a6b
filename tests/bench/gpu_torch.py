"""The "gpu" workloads through embcache.torch, from a forward to the next, planning included.

As a program it takes DEVICE SHRINK STEPS and one of PARTS, and prints a line as tests/bench/gpu/
does. Keys start on the host, and gradients in tensors of their own on DEVICE.
"""

import dataclasses
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

import embcache
from bench.gpu_peer import CACHED, ROUNDS, TIERED_ROWS, print_figure, shrunk
from bench.workload import Keys, Shape
from embcache.torch import EmbeddingCollection, Optimizer, Prefetcher, shard_of
from harness.ranks import run_ranks

LR = 1e-6
MIB = 1 << 20
RANKS = 2
RANKS_SHRINK = 8  # two ranks on one GPU exchange rows through the host, which is slow
PARTS = {
    "cached": ("all on the GPU: a step from embcache.torch, planning included", "<= 3"),
    "tiered": ("80% on the GPU: a step from embcache.torch, planning included", "<= 9"),
    "ranks": (f"{RANKS} ranks on one GPU, over gloo: a step of 1/{RANKS_SHRINK} of the keys", ""),
}


def touched_bytes(shape: Shape, keys: Keys) -> int:
    seen = np.zeros((shape.tables, shape.rows), bool)
    for table in range(shape.tables):
        seen[table, keys[:, table]] = True
    return int(np.count_nonzero(seen)) * 3 * 4 * shape.dim


def check_moments(table: embcache.Table, keys: Keys, owned: Keys, ranks: int) -> None:
    """Every gradient is 1, so a row's first moment follows from how often its key was used."""
    assert len(owned)
    for key, moment in zip(owned, table.read(owned)["exp_avg"], strict=True):
        expected = 0.0
        for uses in np.tile(np.count_nonzero(keys == key, axis=1), 2):
            expected = 0.9 * expected + 0.1 * uses / ranks if uses else expected
        np.testing.assert_allclose(moment, expected, rtol=1e-3)


def train(socket: str, shape: Shape, steps: int, device: str) -> list[float]:
    """A first pass over the steps makes their rows exist, and the second is timed."""
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
    keys = shape.keys(0, steps)
    own = torch.from_numpy(np.array_split(keys, ranks, axis=2)[rank])
    with embcache.connect(socket, f"rank{rank}") as client:
        tables = [client.table(str(t), shape.dim, "adam") for t in range(shape.tables)]
        module = EmbeddingCollection(tables, process_group=group, device=device)
        optimizer = Optimizer(module, LR)
        gradients = list(torch.ones(*own.shape[1:], shape.dim, device=device))
        batches = [{table.name: row for table, row in zip(tables, step)} for step in own]
        ends = []
        # Those at the end are only prefetched, so that each timed step includes one plan.
        for batch in Prefetcher(batches * 3, module.prefetch, depth=2):
            torch.autograd.backward(list(module(batch).values()), gradients)
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
            if len(ends) == 2 * steps:
                break
        first = np.unique(keys[0, 0, :32])
        check_moments(tables[0], keys[:, 0], first[shard_of(first, ranks) == rank], ranks)
    each = steps // ROUNDS
    return list(np.diff(ends[steps - 1 :: each]) / each)


def step_seconds(device: str, shrink: int, steps: int, part: str) -> Sequence[float]:
    shape = dataclasses.replace(CACHED, rows=TIERED_ROWS) if part == "tiered" else CACHED
    shape = shrunk(shape, shrink * (RANKS_SHRINK if part == "ranks" else 1))
    size = touched_bytes(shape, shape.keys(0, steps))
    cache, host = (size // 5 * 4, size // 4) if part == "tiered" else (size + size // 16, 0)
    settings = {
        "cache.host_size": host and host + host // 16 + MIB,
        "server.request_memory": "16GiB",
    }
    with embcache.launch(cache + MIB, device="cuda", settings=settings) as daemon:
        arguments = daemon.socket_path, shape, steps, device
        if part != "ranks":
            return train(*arguments)
        return list(np.max(run_ranks(RANKS, train, *arguments), axis=0))


if __name__ == "__main__":
    device, shrink, steps, part = sys.argv[1:]
    print_figure(*PARTS[part], step_seconds(device, int(shrink), int(steps), part), device)
