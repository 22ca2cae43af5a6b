"""Embedding and EmbeddingBag, against torch's own."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import embcache
from embcache.torch import Embedding, EmbeddingBag, Optimizer
from harness.twins import (
    DIM,
    ROWS,
    assert_close,
    assert_same,
    declare,
    keys_for,
    loss_of,
    plain_optimizer,
    rows_of,
)

KEYS = torch.tensor([5, 7, 7, 0, 49, 3, 7, 3, 12])
OFFSETS = torch.tensor([0, 0, 1, 4, 4, 9])


def assert_trains_alike(ours, theirs, *arguments, **named):
    table, lr = ours.table, 0.05
    optimizers = Optimizer([ours], lr), plain_optimizer("adagrad", theirs.parameters(), lr)
    for _ in range(3):
        outputs = ours(*arguments, **named), theirs(*arguments, **named)
        assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers):
            optimizer.zero_grad()
            loss_of(output).backward()
            optimizer.step()
    assert_close(rows_of(table), theirs.weight.detach())
    assert_close(rows_of(table, array="sum"), optimizers[1].state[theirs.weight]["sum"], 1e-4)
    assert table.step == 3


def bags(table, **options):
    return EmbeddingBag(table, **options), nn.EmbeddingBag(
        ROWS, DIM, _weight=rows_of(table), **options
    )


BAG_CALLS = {
    "offsets": ({}, (KEYS, OFFSETS)),
    "two_dimensions": ({}, (keys_for(0),)),
    "last_offset": ({"include_last_offset": True}, (KEYS, OFFSETS)),
    "padding": ({"padding_idx": 7}, (KEYS, OFFSETS)),
    "only_padding": ({"padding_idx": 7}, (torch.tensor([[7, 7], [7, 1]]),)),
    "int32": ({}, (KEYS.int(), OFFSETS.int())),
    "transposed": ({}, (keys_for(1).t(),)),
    "strided": ({}, (KEYS.repeat_interleave(2)[::2], OFFSETS.repeat_interleave(3)[::3])),
    "expanded": ({}, (torch.tensor([[4, 9]]).expand(5, 2),)),
    "no_keys": ({}, (KEYS[:0], torch.tensor([0, 0]))),
}


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bag_takes_every_form_of_input_as_torch_does(client, subtests, mode):
    for name, (options, arguments) in BAG_CALLS.items():
        with subtests.test(name):
            assert_trains_alike(*bags(declare(client, name), mode=mode, **options), *arguments)


def test_bag_takes_a_nested_tensor(client):
    nested = torch.nested.nested_tensor_from_jagged(KEYS, OFFSETS)
    assert_trains_alike(*bags(declare(client), mode="sum"), nested)


def test_batch_of_no_bags_gives_no_outputs_and_counts_as_a_step(client):
    bag = EmbeddingBag(declare(client))
    output = bag(KEYS[:0], OFFSETS[:0])
    output.sum().backward()
    Optimizer(bag, 0.1).step()
    assert (output.shape, bag.table.step, len(bag.table)) == ((0, DIM), 1, 0)


def test_mean_of_an_empty_bag_is_zeros(client):
    table = declare(client)
    bag = EmbeddingBag(table, "mean", include_last_offset=True)
    output = bag(torch.tensor([5]), torch.tensor([0, 0, 1, 1]))
    assert_same(output, torch.stack([torch.zeros(DIM), rows_of(table)[5], torch.zeros(DIM)]))


@pytest.mark.parametrize("padding_idx", [None, 7])
def test_fixed_per_sample_weights(client, padding_idx):
    ours, theirs = bags(declare(client), mode="sum", padding_idx=padding_idx)
    assert_trains_alike(ours, theirs, KEYS, OFFSETS, per_sample_weights=torch.linspace(-1, 2, 9))


@pytest.mark.parametrize("padding_idx", [None, 7])
@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_get_their_own_gradient(client, padding_idx, frozen):
    ours, theirs = bags(declare(client), mode="sum", padding_idx=padding_idx)
    gradients = []
    for bag in (ours, theirs):
        weights = torch.linspace(-1, 2, 9, requires_grad=True)
        loss_of(bag.requires_grad_(not frozen)(KEYS, OFFSETS, weights)).backward()
        gradients.append(weights.grad)
    assert_close(*gradients)
    if not frozen:
        assert_trains_alike(ours, theirs, KEYS, OFFSETS, weights)


def test_embedding_takes_keys_of_any_shape(client, subtests):
    shapes = [KEYS[0], KEYS, KEYS[:0], keys_for(0).int().t(), keys_for(1).view(3, 2, 3)]
    for index, keys in enumerate(shapes):
        with subtests.test(str(keys.shape)):
            table = declare(client, str(index))
            theirs = nn.Embedding(ROWS, DIM, sparse=True, _weight=rows_of(table))
            assert_trains_alike(Embedding(table), theirs, keys)


def test_padding_key_reads_as_zeros_and_never_moves(client):
    table = declare(client)
    ours = Embedding(table, padding_idx=7)
    output = ours(KEYS)
    assert_same(output, rows_of(table)[KEYS] * (KEYS != 7).unsqueeze(1))
    output.sum().backward()
    Optimizer(ours, 0.1).step()
    assert len(table) == len(KEYS.unique()) - 1


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_from_pretrained_trains_as_torch_does(client, kind):
    weights = torch.randn(ROWS, DIM)
    options = {"freeze": False, "padding_idx": 7 - ROWS}
    options |= {"mode": "mean"} if kind == "EmbeddingBag" else {}
    ours = getattr(embcache.torch, kind).from_pretrained(declare(client), weights, **options)
    assert_trains_alike(
        ours, getattr(nn, kind).from_pretrained(weights, **options), KEYS.view(3, 3)
    )


def test_from_pretrained_is_frozen_by_default(client):
    weights = torch.randn(ROWS, DIM)
    frozen = Embedding.from_pretrained(declare(client), weights)
    assert not frozen(KEYS).requires_grad
    assert_same(frozen(KEYS), weights[KEYS])
    with pytest.raises(embcache.InvalidError, match=r"shape \[N, 8\], not \[50, 3\]"):
        Embedding.from_pretrained(frozen.table, weights[:, :3])


def test_extreme_keys_are_separate_rows(client):
    table = declare(client, optimizer="sgd", init="zeros", dim=1)
    keys = torch.tensor([0, 2**32, -(2**63), -1, -2, -3])
    embedding = Embedding(table)
    (embedding(keys).squeeze(1) * torch.arange(1.0, 7.0)).sum().backward()
    Optimizer(embedding, 1.0).step()
    assert embedding(keys.view(torch.uint64)).flatten().tolist() == [-1, -2, -3, -4, -5, -6]


def test_inputs_may_be_reused_and_outputs_changed_before_backward(client):
    ours, theirs = bags(declare(client), mode="sum")
    keys = keys_for(0)
    loss_of(theirs(keys.clone()).relu_()).backward()
    output = ours(keys).relu_()
    keys.zero_()
    loss_of(output).backward()
    # The second step has no ticket, and must ask for the same keys again.
    for optimizer in Optimizer(ours, 0.1), plain_optimizer("adagrad", theirs.parameters(), 0.1):
        optimizer.step()
        optimizer.step()
    assert_close(rows_of(ours.table), theirs.weight.detach())


def test_outputs_outlive_later_lookups_and_the_daemon(daemon, client):
    embedding = Embedding(declare(client))
    expected = rows_of(embedding.table)
    outputs = [embedding(torch.tensor([key])) for key in range(ROWS)]
    daemon.kill()
    with pytest.raises(embcache.DisconnectedError):
        embedding(KEYS)
    assert_same(torch.cat(outputs), expected)


def test_evaluation_creates_no_rows(client):
    embedding = Embedding(declare(client))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_same(embedding(KEYS), rows_of(embedding.table)[KEYS])
    assert len(embedding.table) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_the_model_casts_outputs_and_leaves_rows_as_declared(client, dtype):
    table = declare(client, optimizer="sgd")
    model = nn.Sequential(Embedding(table))
    optimizer, start = Optimizer(model, 2.0**-20), rows_of(table)
    output = model.to(dtype)(torch.arange(ROWS))
    assert_same(output, start.to(dtype))
    output.sum().backward()
    optimizer.step()
    assert_same(rows_of(table), start - 2.0**-20)


BAD_CALLS = [
    ((KEYS[:3], torch.tensor([0, 3, 2])), r'"rows": offsets\[1\] is 3, but that bag ends at 2'),
    ((KEYS, torch.tensor([0, 4])), r"offsets\[1\] is 4, but there are 9 keys"),
    ((KEYS, torch.tensor([1, 9])), r"offsets\[0\] is 1"),
    ((KEYS, OFFSETS[:0]), "offsets cannot be empty"),
    ((KEYS, OFFSETS.view(2, 3)), "offsets must be 1-D"),
    ((KEYS,), "1-D with offsets or 2-D without"),
    ((KEYS.view(3, 3), OFFSETS), "1-D with offsets or 2-D without"),
    ((KEYS.float(), OFFSETS), "keys must be int32 or int64, not torch.float32"),
    (([1, 2], OFFSETS), "keys must be a tensor, not list"),
    ((KEYS, OFFSETS, torch.ones(8)), "per_sample_weights must be floats of the keys' shape"),
    ((KEYS, OFFSETS, [1.0] * 9), "per_sample_weights must be a tensor"),
]


def test_bad_input_is_named_and_the_module_goes_on(client):
    ours, theirs = bags(declare(client), mode="sum", include_last_offset=True)
    for arguments, message in BAD_CALLS:
        with pytest.raises(embcache.InvalidError, match=message):
            ours(*arguments)
    assert_trains_alike(ours, theirs, KEYS, OFFSETS)


def test_what_cannot_match_torch_raises(client):
    table = declare(client)
    bag = EmbeddingBag(table, "mean")
    refused = {
        "max_norm=1 is not supported": lambda: Embedding(table, max_norm=1),
        "scale_grad_by_freq": lambda: EmbeddingBag(table, scale_grad_by_freq=True),
        "sparse=False": lambda: Embedding(table, sparse=False),
        "expected a table": lambda: EmbeddingBag(100, 8),
        "mode must be": lambda: EmbeddingBag(table, "median"),
        'need mode="sum"': lambda: bag(KEYS, OFFSETS, torch.ones(9)),
        "cannot be copied or pickled": lambda: copy.deepcopy(bag),
        "save it with": lambda: pickle.dumps(bag),
        "no weight tensor": lambda: setattr(bag, "weight", nn.Parameter(torch.ones(1))),
        "a hook cannot see": lambda: bag.rows.register_hook(print),
        "cannot see the gradient": lambda: bag.rows.register_post_accumulate_grad_hook(print),
        "was replaced": lambda: torch.func.functional_call(
            bag, {"rows": torch.ones(1)}, (KEYS, OFFSETS)
        ),
    }
    for message, call in refused.items():
        with pytest.raises(embcache.InvalidError, match=message):
            call()
    with pytest.raises(AttributeError, match="table.read"):
        _ = bag.weight


def test_embedding_takes_a_nested_tensor(client):
    table = declare(client)
    nested = torch.nested.nested_tensor_from_jagged(KEYS, OFFSETS)
    output = Embedding(table)(nested)
    assert output.shape[:2] == nested.shape
    assert_same(output.values(), rows_of(table)[KEYS])
    holes = torch.nested.nested_tensor_from_jagged(KEYS, OFFSETS, torch.tensor([0, 1, 1, 0, 2]))
    for module in (Embedding(table), EmbeddingBag(table)):
        with pytest.raises(embcache.InvalidError, match="nested keys must be contiguous"):
            module(holes)


def test_table_takes_tensors_of_any_float_type(client):
    table, weights = declare(client), torch.randn(ROWS, DIM).bfloat16().requires_grad_()
    table.write(torch.arange(ROWS), weights)
    assert_same(rows_of(table), weights.detach().float())


def test_padding_row_that_would_expire_is_refused(client):
    table, sevens = declare(client, ttl_steps=3), torch.full((ROWS, DIM), 7.0)
    with pytest.raises(embcache.InvalidError, match="padding row .* ttl_steps"):
        Embedding.from_pretrained(table, sevens, freeze=False, padding_idx=7)
    assert len(table) == 0
    table.write([7], sevens[:1])
    with pytest.raises(embcache.InvalidError, match="padding row .* ttl_steps"):
        Embedding(table, padding_idx=7)(KEYS)


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_lookup_without_gradients_may_be_larger_than_the_cache(make_daemon, client, mode):
    keys = torch.arange(3000).view(-1, 6)
    weights = [torch.linspace(0, 1, 3000).view(-1, 6)] * (mode == "sum")
    outputs = []
    for own in (client, make_daemon({"cache.size": "1MiB"}).connect()):
        table = declare(own, dim=256)
        table.write(keys.flatten(), torch.arange(3000 * 256).view(-1, 256).sin())
        with torch.no_grad():
            outputs.append(
                EmbeddingBag(table, mode)(keys, None, *weights) if mode else Embedding(table)(keys)
            )
    assert_same(*outputs)


def test_lookup_larger_than_the_cache_is_refused_with_the_size_needed(make_daemon):
    embedding = Embedding(declare(make_daemon({"cache.size": "1MiB"}).connect(), dim=256))
    with pytest.raises(embcache.Error, match="cache.size"):
        embedding(torch.arange(2000))
    assert np.array_equal(embedding(KEYS).detach(), embedding.table.read(KEYS.numpy())["weight"])
