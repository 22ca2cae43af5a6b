"""The collections, against torch's modules and against TorchRec's."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn

import embcache
from embcache.torch import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    TableConfig,
    clip_grad_norm_,
    dense_parameters,
)
from harness.ranks import run_ranks
from harness.twins import (
    FLOOR,
    ROWS,
    Trainer,
    assert_close,
    declare,
    keys_for,
    loss_of,
    plain_optimizer,
    rows_of,
)

ADAGRAD = {"optimizer": "adagrad", "initial_accumulator": FLOOR}


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec")


def test_features_of_any_width_and_batch_share_one_request_and_match_torch(client):
    tables = [declare(client, f"d{dim}", dim=dim) for dim in (1, 3, 17)]
    ours = EmbeddingBagCollection(
        [tables[0], TableConfig(tables[1], ["a", "b"], "mean"), TableConfig(tables[2], "unused")]
    )
    theirs = nn.ModuleList(
        nn.EmbeddingBag(ROWS, table.dim, mode=mode, _weight=rows_of(table))
        for table, mode in zip(tables, ("sum", "mean", "sum"))
    )
    optimizers = Optimizer(ours, 0.1), plain_optimizer("adagrad", theirs.parameters(), 0.1)
    for seed in range(3):
        batch = {
            "d1": (keys_for(seed).flatten(), torch.tensor([0, 5, 5]), torch.linspace(0, 1, 18)),
            "a": (keys_for(seed + 1, bags=2),),
            "b": (keys_for(seed + 2),),
            "unused": (keys_for(seed + 3),),
        }
        expected = {name: theirs[i](*batch[name]) for i, name in zip((0, 1, 1, 2), batch)}
        outputs = ours({**batch, "b": batch["b"][0]})
        assert_close(outputs, expected)
        for found, optimizer in zip((outputs, expected), optimizers):
            optimizer.zero_grad()
            sum(loss_of(found[name]) for name in ("d1", "a", "b")).backward()
        assert_close(clip_grad_norm_(ours, 1.0), clip_grad_norm_(theirs, 1.0))
        for optimizer in optimizers:
            optimizer.step()
    assert_close([rows_of(table) for table in tables], [bag.weight.detach() for bag in theirs])
    assert [table.step for table in tables] == [3, 3, 0]
    assert (client.stats()["lookups"], client.step_count) == (3, 3)


def test_large_gradients_all_reach_their_tables(client):
    tables = [declare(client, name, "sgd", init="zeros", dim=256) for name in "abc"]
    collection, gradients = EmbeddingCollection(tables), torch.randn(3, 256, 512).mT
    outputs = collection(dict.fromkeys("abc", torch.arange(512)))
    with mock.patch("torch.get_num_threads", return_value=2):
        torch.autograd.backward(list(outputs.values()), list(gradients))
    Optimizer(collection, 1.0).step()
    assert_close([rows_of(table, 512) for table in tables], list(-gradients), 0)


def test_tables_of_one_collection_may_have_an_optimizer_each(client):
    tables = [declare(client, name, "sgd", init="zeros", dim=1) for name in "ab"]
    collection = EmbeddingCollection(tables)
    outputs = collection({"a": torch.tensor([[0, 0]]), "b": torch.tensor(0)})
    assert [output.shape for output in outputs.values()] == [(1, 2, 1), (1,)]
    sum(output.sum() for output in outputs.values()).backward()
    for parameter, lr in zip(collection.parameters(), (1.0, 5.0)):
        Optimizer(parameter, lr).step()
    assert [rows_of(table, 1).item() for table in tables] == [-2, -5]


def test_bad_collections_and_batches_are_named(daemon, client):
    table, foreign = declare(client), declare(daemon.connect("other"), "foreign")
    collection = EmbeddingBagCollection([TableConfig(table, ["a", "b"])])
    good, bad = keys_for(0), (torch.arange(3), torch.tensor([0, 3, 2]))
    refused = {
        'no feature "b", only': lambda: collection({"a": good}),
        r'"b": offsets\[1\] is 3': lambda: collection({"a": good, "b": bad}),
        '"b" must be keys, or': lambda: collection({"a": good, "b": ()}),
        "must be a dict or a KeyedJaggedTensor": lambda: collection([good, good]),
        "listed 2 times": lambda: EmbeddingCollection([table, table]),
        "all of one client": lambda: EmbeddingCollection([table, foreign]),
        "one or more tables": lambda: EmbeddingCollection([]),
        "pooling must be": lambda: TableConfig(table, pooling="max"),
    }
    for message, call in refused.items():
        with pytest.raises(embcache.InvalidError, match=message):
            call()


def look_up_without_torchrec(socket):
    EmbeddingBagCollection([declare(embcache.connect(socket))])({"rows": keys_for(0)})
    assert "torchrec" not in sys.modules


def test_torchrec_is_not_imported_unless_its_types_are_used(daemon):
    run_ranks(1, look_up_without_torchrec, daemon.socket)


def jagged(torchrec, names, seed, batch=6, weighted=False):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(names) * batch,), generator=random)
    keys = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    weights = torch.rand(len(keys), generator=random) if weighted else None
    return torchrec.KeyedJaggedTensor(names, keys, weights, lengths.int())


def bag_configs(torchrec, pooling="MEAN", dims=(4, 12)):
    pooling = torchrec.PoolingType[pooling]
    return [
        torchrec.EmbeddingBagConfig(ROWS, dims[0], "t0", feature_names=["a", "both"]),
        torchrec.EmbeddingBagConfig(ROWS, dims[1], "t1", feature_names=["both"], pooling=pooling),
    ]


def weights_of(collection):
    return [parameter.detach() for parameter in collection.parameters()]


def start_alike(ours, theirs):
    for table, weight in zip(ours.tables.values(), weights_of(theirs), strict=True):
        weight.copy_(rows_of(table))
    return Optimizer(ours, 0.05), plain_optimizer("adagrad", theirs.parameters(), 0.05)


def assert_same_rows(ours, theirs):
    assert_close([rows_of(table) for table in ours.tables.values()], weights_of(theirs))
    assert all(len(table) for table in ours.tables.values())


@pytest.mark.parametrize("weighted", [False, True])
def test_bag_collection_matches_torchrecs(torchrec, client, weighted):
    configs = bag_configs(torchrec, "SUM" if weighted else "MEAN")
    ours = EmbeddingBagCollection.from_torchrec(client, configs, ADAGRAD, is_weighted=weighted)
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    assert ours.tables["t0"].spec.init_scale == pytest.approx(ROWS**-0.5)
    optimizers = start_alike(ours, theirs)
    for seed in range(3):
        batch = jagged(torchrec, ["both", "ignored", "a"], seed, weighted=weighted)
        ours.prefetch(batch)
        outputs = ours(batch), theirs(batch)
        assert type(outputs[0]) is torchrec.KeyedTensor
        assert outputs[0].keys() == outputs[1].keys()
        assert_close(outputs[0].to_dict(), outputs[1].to_dict())
        for output, optimizer in zip(outputs, optimizers):
            optimizer.zero_grad()
            loss_of(output.values()).backward()
            optimizer.step()
    assert_same_rows(ours, theirs)


def test_bag_collection_takes_torchrecs_deduplicated_batches(torchrec, client):
    configs = bag_configs(torchrec)
    ours = EmbeddingBagCollection.from_torchrec(client, configs, ADAGRAD)
    theirs = torchrec.EmbeddingBagCollection(configs)
    start_alike(ours, theirs)
    batch = torchrec.KeyedJaggedTensor(
        ["a", "both"],
        torch.arange(7),
        lengths=torch.tensor([2, 1, 0, 3, 1]),
        stride_per_key_per_rank=[[2], [3]],
        inverse_indices=(["a", "both"], torch.tensor([[0, 1, 1, 0], [2, 0, 1, 1]])),
    )
    assert_close(ours(batch).values(), theirs(batch).values())


def test_malformed_jagged_tensors_are_named(torchrec, client):
    tables = [declare(client, name) for name in "ab"]
    pooled, unpooled = EmbeddingBagCollection(tables), EmbeddingCollection(tables)
    ones, good = torch.ones(5, dtype=torch.int64), torch.tensor([2, 1, 1, 1])

    def batch(names="ab", values=torch.arange(5), **parts):  # noqa: B008
        return torchrec.KeyedJaggedTensor(list(names), values, **parts)

    def variable(*inverse):
        sizes = [[1], [3]]
        return batch(lengths=good, stride_per_key_per_rank=sizes, inverse_indices=inverse or None)

    malformed = {
        "5 lengths, but 2 features": batch(lengths=ones),
        r"4 lengths, .* \[1, 1\]": batch(lengths=good, stride=1),
        "but there are 5 keys": batch(lengths=ones[:4]),
        "that bag ends at": batch(lengths=torch.tensor([3, -1, 2, 1])),
        r"offsets\[0\] is 1": batch(offsets=torch.tensor([1, 3, 6])),
        "its offsets disagree": batch(lengths=good, offsets=torch.tensor([0, 1, 2, 3, 5])),
        "length_per_key disagree": batch(lengths=good, length_per_key=[2, 3]),
        'feature "a" twice': batch("aaba", lengths=good),
        "keys must be 1-D": batch(values=torch.arange(5).view(5, 1), lengths=good),
    }
    for message, features in malformed.items():
        for collection in (pooled, unpooled):
            with pytest.raises(embcache.InvalidError, match=message):
                collection(features)
    malformed = {
        "needs inverse_indices": variable(),
        'lack feature "b"': variable(["a"], torch.tensor([[0, 0]])),
        '"a" go beyond its 1 bags': variable(["a", "b"], torch.tensor([[0, -1], [0, 2]])),
        '"b" go beyond its 3 bags': variable(["a", "b"], torch.tensor([[0, 0], [0, 3]])),
    }
    for message, features in malformed.items():
        with pytest.raises(embcache.InvalidError, match=message):
            pooled(features)
    for weights in (None, torch.ones(6)):
        with pytest.raises(embcache.InvalidError, match="per_sample_weights must be"):
            EmbeddingBagCollection(tables, True)(batch(lengths=good, weights=weights))


def test_optimizer_steps_inside_torchrecs_combined_optimizer(torchrec, client):
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

    table = declare(client)
    theirs, ours = Trainer.plain(table), Trainer.cached(table)
    combined = CombinedOptimizer(
        [
            KeyedOptimizerWrapper(dict(ours.model.head.named_parameters()), lambda _: ours.dense),
            KeyedOptimizerWrapper(dict(ours.model.bag.named_parameters()), lambda _: ours.sparse),
        ]
    )
    ours.step, ours.zero_grad = combined.step, combined.zero_grad
    assert_close(ours.train(range(3)), theirs.train(range(3)))
    assert_close(ours.weights(), theirs.weights())


def test_parameters_are_named_after_their_tables_and_former_names_still_load(client):
    tables = [declare(client, name) for name in ("users", "a.b", "a_b")]
    collection = EmbeddingCollection(tables)
    assert list(dict(collection.named_parameters())) == ["users_rows", "a_b_rows", "a_b_rows_"]
    assert collection.rows_1 is collection.a_b_rows
    state = {f"rows_{i}": marker for i, marker in enumerate(collection.state_dict().values())}
    collection.load_state_dict(state)
    tables[1].advance(1)
    with pytest.raises(embcache.ConflictError, match='table "a.b" at step 0'):
        collection.load_state_dict(state)


def test_unpooled_collection_matches_torchrecs(torchrec, client):
    configs = [
        torchrec.EmbeddingConfig(ROWS, 4, "t0", feature_names=["a", "both"]),
        torchrec.EmbeddingConfig(ROWS, 4, "t1", feature_names=["both"]),
    ]
    ours = EmbeddingCollection.from_torchrec(client, configs, ADAGRAD, need_indices=True)
    theirs = torchrec.EmbeddingCollection(configs, need_indices=True)
    optimizers = start_alike(ours, theirs)
    for seed in range(3):
        batch, seen = jagged(torchrec, ["both", "a"], seed), []
        for collection, optimizer in zip((ours, theirs), optimizers):
            outputs = collection(batch)
            assert {type(output) for output in outputs.values()} == {torchrec.JaggedTensor}
            seen.append({n: (o.values(), o.lengths(), o.weights()) for n, o in outputs.items()})
            optimizer.zero_grad()
            sum(loss_of(output.values()) for output in outputs.values()).backward()
            optimizer.step()
        assert_close(*seen)
    assert_same_rows(ours, theirs)


def test_torchrecs_dlrm_trains_with_our_collection_as_with_its_own(torchrec, client):
    from torchrec.models.dlrm import DLRM

    names = ["a", "b", "c"]
    configs = [torchrec.EmbeddingBagConfig(ROWS, 8, name, feature_names=[name]) for name in names]
    ours = EmbeddingBagCollection.from_torchrec(client, configs, ADAGRAD)
    theirs = torchrec.EmbeddingBagCollection(configs)
    curves = []
    for collection, sparse in zip((ours, theirs), start_alike(ours, theirs)):
        torch.manual_seed(0)
        model = DLRM(collection, 5, [16, 8], [16, 1])
        own = set(collection.parameters())
        layers = [parameter for parameter in dense_parameters(model) if parameter not in own]
        dense = plain_optimizer("adagrad", layers, 0.05)
        curves.append([])
        for seed in range(40):
            batch = jagged(torchrec, names, seed % 4, batch=16)
            labels = (batch["a"].lengths() > 1).float()
            logits = model(torch.ones(16, 5), batch).squeeze(1)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
            model.zero_grad()
            loss.backward()
            sparse.step()
            dense.step()
            curves[-1].append(loss.item())
    assert_close(*curves)
    assert_same_rows(ours, theirs)
    assert sum(curves[0][-4:]) < sum(curves[0][:4]) / 2
