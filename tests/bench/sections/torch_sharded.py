"""The "hot" workload on 2 ranks over gloo, beside TorchRec's sharded EmbeddingBagCollection.

Each rank takes half of every batch and has half the threads, and ours has its own daemon. Both
sides use row-wise Adagrad and take the same KeyedJaggedTensor. TorchRec runs fused, without bounds
checks, and sharded by table, the plan that exchanges least. Bytes are those that the ranks' TCP
sockets received.
"""

import contextlib
import dataclasses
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
from bench.workload import HOT, THREADS, Shape
from embcache.torch import EmbeddingBagCollection, Optimizer, shard_of
from harness.daemon import Daemon
from harness.ranks import run_ranks

RANKS = 2
RANK_THREADS = max(THREADS // RANKS, 1)
STEPS = 12  # in a round
TOLERANCE = 1e-4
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
    """All of this rank's rows exist, in the cache."""
    tables = [client.table(f"t{i}", shape.dim, "rowwise_adagrad") for i in range(shape.tables)]
    owned = np.flatnonzero(shard_of(np.arange(shape.rows), RANKS) == dist.get_rank())
    for table in tables:
        for keys in np.array_split(owned, -(-shape.rows // FILL_KEYS)):
            batch = client.lookup([embcache.Feature(table, keys, np.array([0, len(keys)]))])
            client.step([(batch, [np.zeros((1, shape.dim), np.float32)])], lr=0.0)
    return tables


def torchrec_collection(shape: Shape, names: list[str]) -> Any:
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
        name: sharding_plan.table_wise(i * RANKS // len(names), compute_kernel="fused")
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


def check(shape: Shape, tables: list[embcache.Table], peer: Any, steps: list[Step]) -> None:
    """From the same rows, both give the same outputs after several updates."""
    keys, state = shape.keys(0, 4), peer.state_dict()
    for i, table in enumerate(tables):
        touched = np.unique(keys[:, i])
        for shard in state[f"embedding_bags.{table.name}.weight"].local_shards():
            shard.tensor[touched] = torch.from_numpy(table.read(touched)["weight"])
    for batch in batches(shape, [table.name for table in tables], 0, 4):
        torch.testing.assert_close(*(step(batch) for step in steps), atol=TOLERANCE, rtol=0)


def rank_main(sockets: list[str], shape: Shape, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(RANK_THREADS)
    client = embcache.connect(sockets[dist.get_rank()])
    tables = our_tables(client, shape)
    names = [table.name for table in tables]
    ours = EmbeddingBagCollection(tables, process_group=dist.group.WORLD)
    optimizer = Optimizer(ours, LR, eps=EPS)
    peer = torchrec_collection(shape, names)
    gradient = torch.cat(list(torch.from_numpy(shape.gradients())), 1).chunk(RANKS)[dist.get_rank()]

    def their_step(batch: Any) -> torch.Tensor:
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

    check(shape, tables, peer, [our_step, their_step])
    received: dict[str, float] = {}
    misses = client.stats()["misses"]
    steps = {"ours": our_step, "TorchRec": their_step}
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
    for name in times:
        total = sum(rank["bytes"][name] for rank in ranks)
        report.add(f"2 ranks: exchanged in a step, {name}", total / 1e6, "MB")
