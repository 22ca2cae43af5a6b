"""The "hot" workload on 2 ranks over gloo, beside TorchRec's sharded EmbeddingBagCollection.

Each rank takes half of every batch and has half the threads, and ours has its own daemon. All take
the same KeyedJaggedTensor through DistributedModelParallel, and we use row-wise Adagrad. TorchRec
runs fused and without bounds checks, with whole tables on each rank and by rows. The target is
against the fastest of its plans, with row-wise Adagrad or with SGD, which is far faster on some
CPUs. Bytes are those that the ranks' TCP sockets received.
"""

import contextlib
import dataclasses
import functools
import os
import socket
import statistics
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import bench.fbgemm  # noqa: F401
import embcache
from bench.report import Report, alternate
from bench.trainer import EPS, FILL_KEYS, LR, row_bytes
from bench.workload import HOT, THREADS, Shape
from embcache.torch import shard_of
from harness.daemon import Daemon
from harness.ranks import run_ranks

RANKS = 2
RANK_THREADS = max(THREADS // RANKS, 1)
STEPS = 12  # in a round
CHECKED_STEPS = 4
TOLERANCE = 1e-4
BYTES_RECEIVED = struct.Struct("128xQ")  # in struct tcp_info

Step = Callable[[Any], torch.Tensor]


class Way(NamedTuple):
    by_rows: bool
    sgd: bool = False


WAYS = {
    "ours": Way(False),
    "ours by rows": Way(True),
    "TorchRec": Way(False),
    "TorchRec with SGD": Way(False, sgd=True),
    "TorchRec by rows": Way(True),
    "TorchRec by rows with SGD": Way(True, sgd=True),
}
# The peers of each of ours. A race has its own daemons, which keeps the memory down.
RACES = {
    "ours": [name for name in WAYS if name.startswith("TorchRec")],
    "ours by rows": ["TorchRec by rows"],
}


def tcp_bytes() -> int:
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            probe = socket.socket(fileno=descriptor)
            try:
                info = probe.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size)
                total += BYTES_RECEIVED.unpack(info)[0]
            finally:
                probe.detach()
    return total


def fill(tables: list[embcache.Table], shape: Shape, by_rows: bool) -> None:
    """All of this rank's rows exist, in the cache, which is filled as in the other sections."""
    rank, owned = dist.get_rank(), shape.arrival_order()
    if by_rows:
        owned = owned[shard_of(owned, RANKS) == rank]
    zeros = [np.zeros((1, shape.dim), np.float32)] * shape.tables
    for keys in np.array_split(owned, -(-shape.tables * shape.rows // RANKS // FILL_KEYS)):
        parts = [
            keys if by_rows or owner(i, shape) == rank else keys[:0] for i in range(len(tables))
        ]
        bags = [embcache.Feature(t, own, np.array([0, len(own)])) for t, own in zip(tables, parts)]
        tables[0].client.step([(tables[0].client.lookup(bags), zeros)], lr=0.0)


def owner(table: int, shape: Shape) -> int:
    return table * RANKS // shape.tables


def collection(shape: Shape, names: list[str], way: Way, client: embcache.Client | None) -> Any:
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    from embcache.torchrec import Sharder

    configs = [
        torchrec.EmbeddingBagConfig(
            shape.rows, shape.dim, name, feature_names=[name], init_fn=torch.nn.init.zeros_
        )
        for name in names
    ]
    whole = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    fused = {
        "optimizer": EmbOptimType.EXACT_SGD if way.sgd else EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": LR,
        "eps": EPS,
        "stochastic_rounding": False,
        "bounds_check_mode": BoundsCheckMode.NONE,
    }
    theirs = EmbeddingBagCollectionSharder(fused_params=fused)
    places = {
        name: sharding_plan.row_wise(compute_kernel="fused")
        if way.by_rows
        else sharding_plan.table_wise(owner(i, shape), compute_kernel="fused")
        for i, name in enumerate(names)
    }
    plan = sharding_plan.construct_module_sharding_plan(
        whole, places, theirs, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    sharder = theirs if client is None else Sharder(client, fused)
    return DistributedModelParallel(
        whole, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def batches(shape: Shape, names: list[str], seed: int, steps: int) -> list[Any]:
    """This rank's half of each step."""
    from torchrec import KeyedJaggedTensor

    keys = np.split(shape.keys(seed, steps), RANKS, axis=2)[dist.get_rank()]
    lengths = torch.full((shape.tables * shape.batch // RANKS,), shape.bag, dtype=torch.int32)
    return [KeyedJaggedTensor(names, torch.tensor(own).ravel(), lengths=lengths) for own in keys]


def rank_main(sockets: list[str], shape: Shape, rounds: int, ours: str) -> dict[str, Any]:
    torch.set_num_threads(RANK_THREADS)
    client, by_rows = embcache.connect(sockets[dist.get_rank()]), WAYS[ours].by_rows
    names = [f"t{i}" for i in range(shape.tables)]
    ways = {name: WAYS[name] for name in (ours, *RACES[ours])}
    models = {
        n: collection(shape, names, way, client if n == ours else None) for n, way in ways.items()
    }
    fill([client.open_table(name) for name in names], shape, by_rows)
    gradient = torch.cat(list(torch.from_numpy(shape.gradients())), 1).chunk(RANKS)[dist.get_rank()]

    def train(model: Any, batch: Any) -> torch.Tensor:
        output: torch.Tensor = model(batch).values()
        output.backward(gradient)
        return output

    def timed(name: str, step: Step) -> Callable[[int], float]:
        def measure(number: int) -> float:
            first, *rest = batches(shape, names, 1 + number, STEPS + 1)
            step(first)
            before = tcp_bytes()
            dist.barrier()
            start = time.perf_counter()
            for batch in rest:
                step(batch)
            dist.barrier()
            seconds = time.perf_counter() - start
            received[name] = (tcp_bytes() - before) / STEPS
            dist.barrier()
            return seconds / STEPS

        return measure

    steps: dict[str, Step] = {name: functools.partial(train, m) for name, m in models.items()}
    for batch in batches(shape, names, 0, CHECKED_STEPS):
        outputs = {name: step(batch) for name, step in steps.items()}
        alike = [output for name, output in outputs.items() if not ways[name].sgd]
        torch.testing.assert_close(alike, alike[:1] * len(alike), atol=TOLERANCE, rtol=0)
    assert outputs[ours].abs().max() > 100 * TOLERANCE, "the rows have not been trained"
    received: dict[str, float] = {}
    misses = client.stats()["misses"]
    times = alternate({name: timed(name, step) for name, step in steps.items()}, rounds)
    assert client.stats()["misses"] == misses, "some rows were not in the cache"
    client.drop_model()  # or the daemon would commit it
    return {"seconds": times, "bytes": received}


def run(report: Report) -> None:
    shape = dataclasses.replace(HOT, rows=HOT.rows // 8) if report.quick else HOT
    size = shape.tables * shape.rows * row_bytes("rowwise_adagrad", shape.dim) // RANKS
    settings = {
        "cache.size": int(size * 1.05) + (64 << 20),
        "cache.device": "cpu",
        "server.threads": RANK_THREADS,
    }
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages for TorchRec's rows, as ours have
    report.data = {}
    for ours, peers in RACES.items():
        with contextlib.ExitStack() as stack:
            sockets = [
                stack.enter_context(Daemon(settings, variant="release")).start().socket
                for _ in range(RANKS)
            ]
            ranks = run_ranks(RANKS, rank_main, sockets, shape, 3 if report.quick else 11, ours)
        report.data[ours] = times = ranks[0]["seconds"]
        if len(peers) > 1:
            best = min((times[name] for name in peers), key=statistics.median)
            report.ratio("2 ranks: TorchRec at its best ÷ ours", best, times[ours], at_least=1.2)
        for name in peers:
            report.ratio(f"2 ranks: {name} ÷ {ours}", times[name], times[ours])
        for name in (ours, peers[0]):
            total = sum(rank["bytes"][name] for rank in ranks)
            report.add(f"2 ranks: exchanged in a step, {name}", total / 1e6, "MB")
