"""The optimizers against PyTorch's own, and the fairness of stochastic rounding."""

import numpy as np
import pytest
import torch

import embcache
from embcache.torch import Embedding, Optimizer, key_of
from harness.training import train

ROWS, DIM = 40, 19
BETAS = dict(betas=(0.8, 0.95), eps=1e-4)
L2 = dict(weight_decay=0.1, decay_mode="l2")
# Ours, its hyperparameters, torch's, and whether torch's needs every row to be touched.
PAIRS = [
    ("sgd", {}, torch.optim.SGD, False),
    ("sgd", L2, torch.optim.SGD, True),
    ("adagrad", {}, torch.optim.Adagrad, False),
    ("adagrad", dict(lr_decay=0.1, eps=1e-3), torch.optim.Adagrad, False),
    ("adagrad", L2, torch.optim.Adagrad, True),
    ("sparse_adam", {}, torch.optim.SparseAdam, False),
    ("sparse_adam", BETAS, torch.optim.SparseAdam, False),
    ("adam", {}, torch.optim.Adam, True),
    ("adam", BETAS | L2, torch.optim.Adam, True),
    ("adam", BETAS | dict(weight_decay=0.1), torch.optim.AdamW, True),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("name", "hyperparameters", "theirs", "dense"), PAIRS)
def test_optimizer_equals_torchs(client, name, hyperparameters, theirs, dense):
    accumulator = 0.01 if name == "adagrad" else 0.0
    table = client.table(
        "t", dim=DIM, optimizer=name, init_scale=0.5, initial_accumulator=accumulator
    )
    every_key = np.arange(ROWS)
    weight = torch.tensor(table.read(every_key)["weight"], requires_grad=True)
    options = {key: value for key, value in hyperparameters.items() if key != "decay_mode"}
    if accumulator:
        options["initial_accumulator_value"] = accumulator
    optimizer = theirs([weight], lr=0.05, **options)

    random = np.random.default_rng(0)
    for step in range(21):
        keys = np.concatenate([random.integers(ROWS, size=30), every_key[: ROWS * dense]])
        offsets = np.array([0, *np.sort(random.integers(len(keys), size=11)), len(keys)])
        pooling, weighted = [("sum", False), ("mean", False), ("sum", True)][step % 3]
        weights = random.uniform(0.5, 2, len(keys)).astype(np.float32) if weighted else None
        gradient = random.standard_normal((12, DIM), np.float32)

        output = torch.nn.functional.embedding_bag(
            torch.tensor(keys),
            weight,
            torch.tensor(offsets),
            mode=pooling,
            sparse=not dense,
            per_sample_weights=torch.tensor(weights) if weighted else None,
            include_last_offset=True,
        )
        optimizer.zero_grad()
        output.backward(torch.tensor(gradient))
        optimizer.step()
        batch = client.lookup([embcache.Feature(table, keys, offsets, pooling, weights)])
        np.testing.assert_allclose(batch.outputs[0], output.detach(), rtol=0, atol=3e-5)
        client.step([(batch, [gradient])], lr=0.05, **hyperparameters)

    expected = {"weight": weight.detach(), **optimizer.state[weight]}
    rows = table.read(every_key)
    assert rows.keys() == expected.keys() - {"step", "momentum_buffer"}
    for array, values in rows.items():
        np.testing.assert_allclose(values, expected[array], rtol=1e-5, atol=1e-5, err_msg=array)


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.5, 0.9])
@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [
        ("bf16", 1.0, 2.0**-7),
        ("bf16", -1.5, 2.0**-7),
        ("fp16", 1.0, 2.0**-10),
        ("fp16", 0, 2.0**-24),
    ],
)
def test_a_step_rounds_up_as_often_as_it_is_near(client, dtype, start, gap, fraction):
    table = client.table("t", dim=256, optimizer="sgd", dtype=dtype)
    keys = np.arange(1024)
    table.write(keys, weight=np.full((1024, 256), start, np.float32))
    train(client, table, keys, -fraction * gap)
    ups = (table.read(keys)["weight"].astype(np.float64) - start) / gap
    assert set(np.unique(ups)) == {0, 1}
    deviation = np.sqrt(fraction * (1 - fraction))
    assert abs(ups.mean() - fraction) < 5 * deviation / np.sqrt(ups.size)
    # Noise that rows or elements shared would show as a wider spread of their means.
    for axis in (0, 1):
        assert ups.mean(axis).std() == pytest.approx(deviation / ups.shape[axis] ** 0.5, rel=0.25)


def test_updates_far_below_one_ulp_add_up_in_weights_and_state(client):
    spec = dict(dim=256, optimizer="adagrad", dtype="bf16", state_dtype="bf16")
    table = client.table("t", **spec, initial_accumulator=1.0)
    keys = np.arange(64)
    table.write(keys, weight=np.full((64, 256), 1.5, np.float32))
    for _ in range(200):
        train(client, table, keys, 0.02, lr=0.02)
    sums = 1 + 0.02**2 * np.arange(1, 201)
    rows = table.read(keys)
    assert rows["sum"].mean() == pytest.approx(sums[-1], abs=1e-3)
    assert rows["weight"].mean() == pytest.approx(1.5 - (0.02**2 / np.sqrt(sums)).sum(), abs=1e-3)
    # Noise that steps shared would move a few values all the way, and arrays would move together.
    assert rows["sum"].std() < 0.03
    assert abs(np.corrcoef(rows["sum"].ravel(), rows["weight"].ravel())[0, 1]) < 0.05


def test_ftrl_takes_its_hyperparameters_from_the_group_and_string_ids_serve_as_keys(client):
    tables = [client.table(name, dim=8, optimizer="ftrl", init="zeros") for name in "ab"]
    module, keys = Embedding(tables[0]), key_of(["alice", "bob"])
    optimizer = Optimizer(module, lr=0.1, l1=0.5, ftrl_beta=1.0)
    optimizer.param_groups[0]["l2"] = 0.25
    gradient = torch.linspace(-1, 1, 16).view(2, 8)
    module(keys).backward(gradient)
    optimizer.step()
    batch = client.lookup([embcache.Feature(tables[1], keys, pooling="none")])
    client.step([(batch, [gradient])], lr=0.1, l1=0.5, l2=0.25, ftrl_beta=1.0)
    ours, direct = (table.read(embcache.key_of(["alice", "bob"]))["weight"] for table in tables)
    assert (ours == direct).all() and 0 < (ours == 0).sum() < 16
