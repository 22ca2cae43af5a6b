"""Sharded modules under gloo, against plain torch on the joined batches.

Each scenario runs on every rank, with a model of its own on one daemon.
"""

import contextlib
import datetime
import math
import os
import signal
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import embcache
from embcache.torch import (
    Checkpoints,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    Optimizer,
    Prefetcher,
    TableConfig,
    clip_grad_norm_,
    shard_of,
)
from harness.ranks import run_ranks
from harness.twins import (
    DIM,
    FLOOR,
    ROWS,
    Trainer,
    assert_close,
    assert_same,
    declare,
    keys_for,
    loss_of,
    plain_optimizer,
    rows_of,
)


def world():
    return dist.group.WORLD


def everyone():
    return range(dist.get_world_size())


def owned(count=ROWS):
    return torch.from_numpy(shard_of(np.arange(count), dist.get_world_size()) == dist.get_rank())


def assert_shard_matches(table, weight):
    assert_close(rows_of(table)[owned()], weight.detach()[owned()])
    stamps = table.read(np.arange(ROWS), stamps=True)["stamps"]
    assert (stamps[~owned().numpy()] == embcache.ABSENT).all()


def bags_for(seed, rank, length):
    """Uneven bags in uneven batches, of which some are empty."""
    random = torch.Generator().manual_seed(seed * 100 + rank)
    lengths = torch.randint(2 * length, (3 * ((seed + rank) % 3),), generator=random)
    keys = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    return keys, F.pad(lengths.cumsum(0), (1, 0))


def assert_trains_alike(ours, theirs, arguments_for):
    optimizers = Optimizer(ours, 0.05), plain_optimizer("adagrad", theirs.parameters(), 0.05)
    for seed in range(4):
        outputs = [theirs(*arguments_for(seed, rank)) for rank in everyone()]
        output = ours(*arguments_for(seed, dist.get_rank()))
        assert_close(output, outputs[dist.get_rank()])
        for loss, optimizer in zip(
            (loss_of(output), sum(map(loss_of, outputs)) / len(outputs)), optimizers
        ):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_shard_matches(ours.table, theirs.weight)
    assert ours.table.step == 4


def bags_of_every_mode_and_length(client):
    for mode in ("sum", "mean", "max"):
        for length in (2, 30):
            table = declare(client, f"{mode} {length}")
            options = {"mode": mode, "include_last_offset": True, "padding_idx": 7}
            assert_trains_alike(
                EmbeddingBag(table, process_group=world(), **options),
                nn.EmbeddingBag(ROWS, DIM, _weight=rows_of(table), **options),
                lambda seed, rank, length=length: bags_for(seed, rank, length),
            )


def weighted_bags(client):
    table = declare(client)
    assert_trains_alike(
        EmbeddingBag(table, process_group=world()),
        nn.EmbeddingBag(ROWS, DIM, mode="sum", _weight=rows_of(table)),
        lambda seed, rank: (keys_for(seed + rank), None, torch.linspace(-1, 2, 18).view(6, 3)),
    )


def pretrained_rows_with_padding(client):
    weights = torch.arange(ROWS * DIM).view(ROWS, DIM).sin()
    options = {"freeze": False, "padding_idx": 3}
    assert_trains_alike(
        Embedding.from_pretrained(declare(client), weights, process_group=world(), **options),
        nn.Embedding.from_pretrained(weights, **options),
        lambda seed, rank: (F.pad(keys_for(seed + rank), (0, 1), value=3),),
    )


def shard_without_keys_counts_the_step(client):
    embedding = Embedding(declare(client, optimizer="sgd", init="zeros", dim=1), world())
    embedding(torch.tensor([0] * dist.get_rank(), dtype=torch.int64)).sum().backward()
    Optimizer(embedding, 1.0).step()
    assert (client.step_count, embedding.table.step) == (1, 1)
    assert len(embedding.table) == int(owned(1))
    assert_close(rows_of(embedding.table, 1).item(), -np.mean(everyone()).item() * int(owned(1)))


def feature_with_a_gradient_on_one_rank_alone(client):
    tables = [declare(client, name, "sgd", init="zeros", dim=1) for name in "abc"]
    collection = EmbeddingBagCollection(
        [TableConfig(tables[0], ["a", "again"]), *tables[1:]], process_group=world()
    )
    outputs = collection(dict.fromkeys(("a", "again", "b", "c"), torch.arange(ROWS).view(-1, 1)))
    used = ["a", "again"] + ["b"] * (dist.get_rank() == 1)
    sum(outputs[name].sum() for name in used).backward()
    Optimizer(collection, 1.0).step()
    assert [table.step for table in tables] == [1, 1, 0]
    for table, value in zip(tables, (-2.0, -1 / len(everyone()), 0.0)):
        assert_shard_matches(table, torch.full((ROWS, 1), value))


def scaling_clipping_and_accumulation_under_ddp(client):
    for view in (False, True):
        table = declare(client, f"view {view}")
        ours, theirs = Trainer.cached(table, process_group=world()), Trainer.plain(table)
        wrapped = DistributedDataParallel(ours.model, gradient_as_bucket_view=view)
        seen = []
        for t, model, ranks in (
            (ours, wrapped, [dist.get_rank()]),
            (theirs, theirs.model, everyone()),
        ):
            scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            seen.append([])
            for seed, poison in enumerate((1, math.inf, 1, 1, math.nan, 1)):
                t.zero_grad(set_to_none=seed % 2 == 0)
                for part in (0, 1):
                    quiet = model is wrapped and part == 0
                    with wrapped.no_sync() if quiet else contextlib.nullcontext():
                        loss = sum(
                            model(keys_for(seed + 10 * r + part, bags=r + 1))
                            * (poison if r == 1 else 1)
                            for r in ranks
                        )
                        scaler.scale(loss / len(ranks)).backward()
                scaler.unscale_(t.sparse)
                scaler.unscale_(t.dense)
                norm = clip_grad_norm_(model, 2.0)
                scaler.step(t.sparse)
                scaler.step(t.dense)
                scaler.update()
                seen[-1].append((norm.nan_to_num(-1, -1), scaler.get_scale()))
        assert_close(*seen)
        assert_close(ours.weights()[1:], theirs.weights()[1:])
        assert_shard_matches(table, theirs.model.bag.weight)
        assert table.step == 4


def bad_gradient_for_one_shard_refuses_the_step_on_all(client):
    embedding = Embedding(declare(client), world())
    optimizer = Optimizer(embedding, 0.1)
    for poison in (math.nan, math.inf, 1e30, 1.0):
        optimizer.zero_grad()
        output = embedding(torch.arange(ROWS))
        (output.sum() + output[0, 0] * (poison if dist.get_rank() == 1 else 1)).backward()
        if poison != 1:
            with pytest.raises(embcache.NotFiniteError, match="zero_grad"):
                optimizer.step()
            assert (embedding.table.step, len(embedding.table)) == (0, 0)
    optimizer.step()
    assert embedding.table.step == 1


def prefetching_changes_no_bits(client):
    rows = []
    for way in ("none", "right", "wrong on one rank"):
        bag = EmbeddingBag(declare(client, way, init="zeros"), "sum", world())
        optimizer = Optimizer(bag, 0.1)
        batches = [keys_for(seed + dist.get_rank(), length=1 + 4 * seed) for seed in range(6)]
        shift = int(way != "right" and dist.get_rank() == 1)
        if way != "none":
            batches = Prefetcher(batches, lambda keys, b=bag, s=shift: b.prefetch(keys + s))
        before = client.stats()["plans_reused"]
        for keys in batches:
            optimizer.zero_grad()
            loss_of(bag(keys)).backward()
            optimizer.step()
        assert way != "right" or client.stats()["plans_reused"] > before
        rows.append(rows_of(bag.table))
    assert rows[0].any()
    assert_same(rows[1:], rows[:1] * 2)


def keys_go_with_the_announcement_while_batches_keep_their_size(client):
    bags = [EmbeddingBag(declare(client, name), "sum", world()) for name in "ab"]
    exchanges = []
    for sizes in [(2, 9)] * 3 + [(2, 90), (2, 90), (0, 9), (2, 9)]:
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            for bag, size in zip(bags, sizes):
                keys = keys_for(0, bags=size if dist.get_rank() == 1 else 0, length=20)
                assert_close(bag(keys), rows_of(bag.table)[keys].sum(1))
        exchanges.append(spy.call_count)
    assert exchanges == [6, 5, 4, 5, 4, 4, 5]


def adagrad_on_a_sharded_dtensor(client):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh = dist.init_device_mesh("cpu", (len(everyone()),))
    table = declare(client)
    weight = nn.Parameter(distribute_tensor(rows_of(table), mesh, [Shard(0)]))
    theirs = torch.optim.Adagrad([weight], 0.05, initial_accumulator_value=FLOOR, foreach=True)
    embedding = Embedding(table, world())
    ours = Optimizer(embedding, 0.05)
    for seed in range(6):
        keys = torch.stack([keys_for(10 * seed + rank) for rank in everyone()])
        outputs = F.embedding(DTensor.from_local(keys, mesh, [Replicate()]), weight).full_tensor()
        output = embedding(keys[dist.get_rank()])
        assert_close(output, outputs[dist.get_rank()])
        losses = loss_of(output), sum(map(loss_of, outputs)) / len(outputs)
        for loss, optimizer in zip(losses, (ours, theirs)):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_shard_matches(table, weight.full_tensor())
    sums = theirs.state[weight]["sum"].full_tensor()
    assert_close(rows_of(table, array="sum")[owned()], sums[owned()])


def mistakes_raise_on_every_rank(client):
    rank, table = dist.get_rank(), declare(client)
    first, second = Embedding(table, world()), Embedding(declare(client, "second"), world())
    for module in (first, second):
        module(keys_for(0))
    with pytest.raises(embcache.InvalidError, match="not making the same call"):
        (first if rank else second)(keys_for(0))
    both = EmbeddingBagCollection([table, second.table], process_group=world())
    both(features := dict.fromkeys(both.tables, keys_for(0)))
    with pytest.raises(embcache.InvalidError, match="not making the same call"):
        both(features) if rank else first(keys_for(0))
    with pytest.raises(embcache.InvalidError, match="alike"), torch.set_grad_enabled(rank == 0):
        first(keys_for(0))
    with pytest.raises(embcache.InvalidError, match="give the module the same process_group"):
        DistributedDataParallel(Embedding(declare(client, "unsharded")))(keys_for(0))
    with pytest.raises(embcache.InvalidError, match="empty batches"):
        with (wrapped := DistributedDataParallel(first)).join():
            wrapped(keys_for(0))
    with pytest.raises(embcache.ConflictError, match="shard 1 declares other tables"):
        Embedding(declare(client, "odd", dim=1 + (rank == 1)), world())(keys_for(0))
    ahead = declare(client, "ahead")
    ahead.advance(5 * (rank == 1))
    with pytest.raises(embcache.ConflictError, match="at step 5 on shard 1"):
        Embedding(ahead, world())(keys_for(0))
    with pytest.raises(embcache.ConflictError, match="ranks 0 and 1 use the same model"):
        Embedding(declare(embcache.connect(client.socket_path, "same")), world())(keys_for(0))
    wide = Embedding(declare(client, "wide", dim=4096), world())
    keys = np.arange(4000)
    with pytest.raises(embcache.CacheTooSmallError, match=r"^shard 1: .*cache\.size"):
        wide(torch.from_numpy(keys[shard_of(keys, len(everyone())) == 1]))
    assert_same(first(keys_for(rank)), rows_of(table)[keys_for(rank)])


def ranks_that_swap_shards_are_refused(client):
    Embedding(declare(client), world())(keys_for(0))
    neighbour = client.model[:-1] + str((dist.get_rank() + 1) % len(everyone()))
    with pytest.raises(embcache.ConflictError, match="shard 0: .* holds shard 1 of"):
        Embedding(declare(embcache.connect(client.socket_path, neighbour)), world())(keys_for(0))


def shard_without_its_process_group_is_refused(client):
    table = declare(client)
    Embedding(table, world())(keys_for(0))
    alone = Embedding(table)
    for call in (alone, alone.prefetch):
        with pytest.raises(embcache.ConflictError, match="holds shard . of 3, .* no process_group"):
            call(keys_for(0))


def tables_that_are_whole_on_one_rank(client):
    class Whole(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.table = config.table
            self.bags = EmbeddingBagCollection([config], False, world(), include_last_offset=True)

        def forward(self, *arguments):
            return self.bags({self.table.name: arguments})[self.table.name]

    for owner, mode in enumerate(("sum", "mean")):
        table = declare(client, mode)
        theirs = nn.EmbeddingBag(ROWS, DIM, mode=mode, include_last_offset=True)
        theirs.weight.data = rows_of(table)
        mine = torch.full((ROWS,), dist.get_rank() == owner)
        with mock.patch(f"{__name__}.owned", return_value=mine):
            assert_trains_alike(
                Whole(TableConfig(table, pooling=mode, rank=owner)),
                theirs,
                lambda seed, rank: bags_for(seed, rank, 2),
            )
        for other in (None, 2):
            with pytest.raises(embcache.ConflictError, match="is placed .* Keep the job's plan"):
                Whole(TableConfig(table, rank=other))(keys_for(0))


def evaluation_may_be_larger_than_the_cache(client):
    table = declare(client, dim=4096)
    with torch.no_grad():
        assert_same(Embedding(table, world())(torch.arange(700)), rows_of(table, 700))


SCENARIOS = [
    shard_without_its_process_group_is_refused,
    tables_that_are_whole_on_one_rank,
    evaluation_may_be_larger_than_the_cache,
    bags_of_every_mode_and_length,
    weighted_bags,
    pretrained_rows_with_padding,
    shard_without_keys_counts_the_step,
    feature_with_a_gradient_on_one_rank_alone,
    scaling_clipping_and_accumulation_under_ddp,
    bad_gradient_for_one_shard_refuses_the_step_on_all,
    prefetching_changes_no_bits,
    keys_go_with_the_announcement_while_batches_keep_their_size,
    adagrad_on_a_sharded_dtensor,
    mistakes_raise_on_every_rank,
    ranks_that_swap_shards_are_refused,
]


def play(socket, scenario):
    with embcache.connect(socket, f"job.{dist.get_rank()}") as client:
        scenario(client)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sharded(daemon, scenario):
    run_ranks(3, play, daemon.socket, scenario)


def test_owner_of_a_key_never_changes_and_owners_are_even():
    def documented(key, shards):
        key %= 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        return ((key ^ key >> 31) >> 32) * shards >> 32

    keys = [0, 1, 2, 2**32, -1, -(2**63), 2**63 - 1]
    for shards in (1, 2, 3, 1024):
        assert shard_of(keys, shards).tolist() == [documented(key, shards) for key in keys]
    unsigned = np.array(keys).view(np.uint64)[::-1]
    assert shard_of(unsigned, 3).tolist() == [documented(key, 3) for key in keys[::-1]]
    with pytest.raises(embcache.InvalidError, match="shards must be an integer from 1"):
        shard_of(keys, 0)
    for stride in (1, 7, 2**32):
        counts = np.bincount(shard_of(np.arange(70_000) * stride, 7))
        assert abs(counts - 10_000).max() < 500


def lose_a_shard(socket, folder):
    client = embcache.connect(socket, f"job.{dist.get_rank()}")
    t = Trainer.cached(declare(client), process_group=world())
    checkpoints = Checkpoints(folder, t.model, sparse=t.sparse)
    t.train([0])
    checkpoints.save()
    t.train([1])
    (name,) = (snapshot.name for snapshot in client.snapshots())
    if dist.get_rank() == 1:
        client.snapshot(name, replace=True)
    with pytest.raises(embcache.NotFoundError, match="shard 1 has its snapshot at step 2, not 1"):
        checkpoints.restore()
    if dist.get_rank() == 1:
        client.delete_snapshot(name)
    with pytest.raises(embcache.NotFoundError, match="shard 1 has no snapshot"):
        checkpoints.restore()
    assert client.step_count == 2
    if dist.get_rank() == 1:
        client.close()
    with pytest.raises(embcache.DisconnectedError, match="shard 1: "):
        checkpoints.save()
    assert len(checkpoints.list()) == 1


def test_shard_that_is_missing_or_at_another_step_is_named(daemon, tmp_path):
    run_ranks(2, lose_a_shard, daemon.socket, tmp_path)
    checkpoints = Checkpoints(tmp_path, Trainer.cached(declare(daemon.connect("job.0"))).model)
    with pytest.raises(embcache.ConflictError, match="of 2 shards, and there are now 1"):
        checkpoints.restore()


def outlive_a_stopped_rank(socket):
    embedding = Embedding(declare(embcache.connect(socket, f"job.{dist.get_rank()}")), world())
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    embedding(keys_for(0))
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5), world())
    try:
        with pytest.raises(embcache.DisconnectedError, match="another rank died, hung"):
            embedding(keys_for(0))
    finally:
        os.kill(pids[1], signal.SIGKILL)


def test_rank_that_hangs_fails_the_others_at_the_timeout(daemon):
    run_ranks(2, outlive_a_stopped_rank, daemon.socket, dying=[1])
