"""admit_after, max_rows, delete and alter in the PyTorch modules, on one rank and on several."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import embcache
from embcache.torch import (
    Checkpoints,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    Optimizer,
    TableConfig,
    convert,
)
from harness.player import scan_all
from harness.ranks import run_ranks
from harness.training import everything

KEYS, BAGS = 600, 12


def keys_of(table):
    return scan_all(table).get("keys", np.zeros(0)).astype(np.int64).tolist()


def batch_for(seed):
    """Its keys repeat, within a rank's part of it and between those."""
    keys = np.random.default_rng(seed).random((BAGS, 8)) ** 2 * KEYS
    return torch.from_numpy(keys.astype(np.int64))


def connect(socket, job):
    """With this process's client come its group, its rank and the group's size."""
    if not dist.is_initialized():
        return embcache.connect(socket, f"{job}.alone"), None, 0, 1
    rank, size = dist.get_rank(), dist.get_world_size()
    return embcache.connect(socket, f"{job}.{rank}-of-{size}"), dist.group.WORLD, rank, size


def train(module, seeds, rank, size):
    optimizer = Optimizer(module, 0.1)
    for seed in seeds:
        optimizer.zero_grad()
        module(batch_for(seed)[rank::size]).sum().backward()
        optimizer.step()


def admit_delete_and_alter(socket):
    client, group, rank, size = connect(socket, "admits")
    table = client.table("t", 4, "adagrad", admit_after=3, ttl_steps=6)
    module = EmbeddingBag(table, process_group=group)
    train(module, range(8), rank, size)
    module.delete(torch.arange(60)[rank::size])
    module.alter(admit_after=2, ttl_steps=None)
    if size > 1:
        with pytest.raises(embcache.ConflictError, match="different alterations"):
            module.alter(max_rows=rank + 1)
    with pytest.raises(embcache.InvalidError, match="keys must be integers"):
        module.delete([0.5] if rank == 0 else [70])
    train(module, range(8, 11), rank, size)
    return keys_of(table), table.describe().waiting


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_admit_the_same_keys_as_one_process(daemon, size):
    keys, waiting = admit_delete_and_alter(daemon.socket)
    shards = run_ranks(size, admit_delete_and_alter, daemon.socket)
    assert sorted(key for own, _ in shards for key in own) == keys
    assert sum(own for _, own in shards) == waiting
    assert min(len(keys), waiting) > 30


def alter_one_shard_and_start_again(socket):
    client, group, rank, size = connect(socket, "uneven")
    table = client.table("t", 4, "sgd", max_rows=1000)
    if rank:
        table.alter(max_rows=500)
    train(EmbeddingBag(table, process_group=group), range(2), rank, size)
    other = client.table("u", 4, "sgd", max_rows=1000 + rank)
    with pytest.raises(embcache.ConflictError, match='in "u", max_rows is 1001, not 1000'):
        train(EmbeddingBag(other, process_group=group), range(2), rank, size)
    return table.step


def test_shards_may_be_altered_apart_but_not_declared_apart(daemon):
    assert run_ranks(2, alter_one_shard_and_start_again, daemon.socket) == [2, 2]


def go_on_from_a_portable_checkpoint(socket, folder, job):
    client, group, rank, size = connect(socket, job)
    first = {"admit_after": 3, "max_rows": 10_000}
    module = EmbeddingBag(client.table("t", 4, "adagrad", **first), process_group=group)
    checkpoints = Checkpoints(folder, module)
    if checkpoints.restore() is None:
        module.alter(admit_after=2, ttl_steps=5)
        train(module, range(8), rank, size)
        module.delete(range(20))
        checkpoints.save(portable=True)
    train(module, range(8, 10), rank, size)
    return keys_of(client.table("t", 4, "adagrad", **first))


def test_portable_checkpoint_keeps_counts_and_alterations_on_other_ranks(daemon, tmp_path):
    shards = run_ranks(2, go_on_from_a_portable_checkpoint, daemon.socket, tmp_path, "first")
    moved = go_on_from_a_portable_checkpoint(daemon.socket, tmp_path, "moved")
    assert moved == sorted(key for own in shards for key in own)


def test_bounded_table_goes_on_from_a_portable_checkpoint_with_the_same_bits(daemon, tmp_path):
    def go_on(model):
        table = daemon.connect(model).table("t", 4, "adagrad", admit_after=2, max_rows=150)
        module = EmbeddingBag(table)
        checkpoints = Checkpoints(tmp_path, module)
        if checkpoints.restore() is None:
            train(module, range(20), 0, 1)
            checkpoints.save(portable=True)
        train(module, range(20, 25), 0, 1)
        assert table.client.stats()["rows_expired"]
        return everything(table.client), module.table.describe()

    assert go_on("first") == go_on("second")


def test_collection_deletes_and_alters_by_table(client):
    tables = [client.table(name, 4, "sgd") for name in "ab"]
    module = EmbeddingBagCollection([TableConfig(tables[0], name="first"), tables[1]])
    for table in tables:
        table.write([1, 2], np.ones((2, 4)))
    module.delete("first", torch.tensor([1]))
    module.alter("b", max_rows=5)
    module.alter(admit_after=4)
    assert [keys_of(table) for table in tables] == [[2], [1, 2]]
    assert [(t.max_rows, t.admit_after) for t in client.tables()] == [(0, 4), (5, 4)]
    with pytest.raises(embcache.NotFoundError, match="'c'"):
        module.delete("c", [1])


def test_convert_passes_the_options_on_and_attaches_again_after_an_alteration(client):
    for max_rows in (50, 20):
        model = convert(nn.Sequential(nn.Embedding(30, 4)), client, admit_after=2, max_rows=50)
        assert (model[0].table.spec.admit_after, model[0].table.spec.max_rows) == (2, max_rows)
        model[0].alter(max_rows=20)


def test_padding_row_that_max_rows_would_take_is_refused(client):
    table = client.table("t", 4, "sgd", max_rows=10)
    with pytest.raises(embcache.InvalidError, match="so max_rows would turn it to zeros"):
        Embedding.from_pretrained(table, torch.ones(3, 4), freeze=False, padding_idx=0)


@pytest.mark.parametrize("option", ["ttl_steps", "max_rows"])
def test_alteration_that_would_take_the_padding_row_is_refused(client, option):
    table = client.table("t", 4, "sgd")
    module = Embedding.from_pretrained(table, torch.ones(3, 4), freeze=False, padding_idx=0)
    with pytest.raises(embcache.InvalidError, match=f"so {option} would turn it to zeros"):
        module.alter(**{option: 1})
    module.alter(admit_after=2, **{option: None})
    assert module(torch.tensor([0])).tolist() == [[1] * 4]
