"""The "hot" workload on 2 ranks over gloo, beside TorchRec's sharded EmbeddingBagCollection.

Each rank takes half of every batch and has half the threads, and ours has its own daemon. Both
sides use row-wise Adagrad and take the same KeyedJaggedTensor. TorchRec runs fused and without
bounds checks. The target is against its fastest plan, whole tables on each rank. Its plan by rows
spreads a table as we do. Bytes are those that the ranks' TCP sockets received.
"""

import contextlib
import dataclasses
import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import bench.fbgemm  # noqa: F401
import embcache
from bench.report import Report, alternate
from bench.trainer import EPS, FILL_KEYS, LR, row_bytes
from bench.workload import HOT, THREADS, Keys, Shape
from embcache.torch import EmbeddingBagCollection, Optimizer, shard_of
from harness.daemon import Daemon
from harness.ranks import run_ranks

RANKS = 2
RANK_THREADS = max(THREADS // RANKS, 1)
STEPS = 12  # in a round
CHECKED_STEPS = 4
TOLERANCE = 1e-4
PEERS = {"TorchRec": False, "TorchRec by rows": True}
BYTES_RECEIVED = struct.Struct("128xQ")  # in struct tcp_info

Step = Callable[[Any], torch.Tensor]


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


def our_tables(client: embcache.Client, shape: Shape) -> list[embcache.Table]:
    """All of this rank's rows exist, in the cache, which is filled as in the other sections."""
    tables = [client.table(f"t{i}", shape.dim, "rowwise_adagrad") for i in range(shape.tables)]
    arrivals = shape.arrival_order()
    owned = arrivals[shard_of(arrivals, RANKS) == dist.get_rank()]
    zeros = [np.zeros((1, shape.dim), np.float32)] * shape.tables
    for keys in np.array_split(owned, -(-shape.tables * len(owned) // FILL_KEYS)):
        bags = [embcache.Feature(table, keys, np.array([0, len(keys)])) for table in tables]
        client.step([(client.lookup(bags), zeros)], lr=0.0)
    return tables


def torchrec_collection(shape: Shape, names: list[str], by_rows: bool) -> Any:
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    configs = [
        torchrec.EmbeddingBagConfig(
            shape.rows, shape.dim, name, feature_names=[name], init_fn=torch.nn.init.zeros_
        )
        for name in names
    ]
    whole = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(
        fused_params={
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "learning_rate": LR,
            "eps": EPS,
            "stochastic_rounding": False,
            "bounds_check_mode": BoundsCheckMode.NONE,
        }
    )
    places = {
        name: sharding_plan.row_wise(compute_kernel="fused")
        if by_rows
        else sharding_plan.table_wise(i * RANKS // len(names), compute_kernel="fused")
        for i, name in enumerate(names)
    }
    plan = sharding_plan.construct_module_sharding_plan(
        whole, places, sharder, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    return DistributedModelParallel(
        whole, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def batches(shape: Shape, names: list[str], seed: int, steps: int) -> list[Any]:
    """This rank's half of each step."""
    from torchrec import KeyedJaggedTensor

    keys = np.split(shape.keys(seed, steps), RANKS, axis=2)[dist.get_rank()]
    lengths = torch.full((shape.tables * shape.batch // RANKS,), shape.bag, dtype=torch.int32)
    return [KeyedJaggedTensor(names, torch.tensor(own).ravel(), lengths=lengths) for own in keys]


def copy_rows(tables: list[embcache.Table], keys: Keys, peer: Any) -> None:
    """Gives the peer our values of the rows that these steps use."""
    state = peer.state_dict()
    for i, table in enumerate(tables):
        for shard in state[f"embedding_bags.{table.name}.weight"].local_shards():
            first, used = shard.metadata.shard_offsets[0], np.unique(keys[:, i])
            used = used[(first <= used) & (used < first + len(shard.tensor))]
            shard.tensor[used - first] = torch.from_numpy(table.read(used)["weight"])


def rank_main(sockets: list[str], shape: Shape, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(RANK_THREADS)
    client = embcache.connect(sockets[dist.get_rank()])
    tables = our_tables(client, shape)
    names = [table.name for table in tables]
    ours = EmbeddingBagCollection(tables, process_group=dist.group.WORLD)
    optimizer = Optimizer(ours, LR, eps=EPS)
    peers = {name: torchrec_collection(shape, names, by_rows) for name, by_rows in PEERS.items()}
    gradient = torch.cat(list(torch.from_numpy(shape.gradients())), 1).chunk(RANKS)[dist.get_rank()]

    def their_step(peer: Any, batch: Any) -> torch.Tensor:
        output: torch.Tensor = peer(batch).values()
        output.backward(gradient)
        return output

    def our_step(batch: Any) -> torch.Tensor:
        output: torch.Tensor = ours(batch).values()
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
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

    steps: dict[str, Step] = {"ours": our_step}
    for name, peer in peers.items():
        copy_rows(tables, shape.keys(0, CHECKED_STEPS), peer)
        steps[name] = functools.partial(their_step, peer)
    for batch in batches(shape, names, 0, CHECKED_STEPS):
        output, *theirs = (step(batch) for step in steps.values())
        torch.testing.assert_close([output] * len(theirs), theirs, atol=TOLERANCE, rtol=0)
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
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(Daemon(settings, variant="release")) for _ in range(RANKS)]
        sockets = [daemon.start().socket for daemon in daemons]
        ranks = run_ranks(RANKS, rank_main, sockets, shape, 3 if report.quick else 11)
    report.data = times = ranks[0]["seconds"]
    report.ratio("2 ranks: TorchRec ÷ ours", times["TorchRec"], times["ours"], at_least=1)
    report.ratio("2 ranks: TorchRec by rows ÷ ours", times["TorchRec by rows"], times["ours"])
    for name in times:
        total = sum(rank["bytes"][name] for rank in ranks)
        report.add(f"2 ranks: exchanged in a step, {name}", total / 1e6, "MB")
