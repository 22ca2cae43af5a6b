"""Tickets, steps and measures, as the product defines them."""

import numpy as np
import pytest

import embcache
from harness import reference
from harness.daemon import wait_until
from harness.training import counting_table, counts, everything, ones, push_out, train, unpooled


def test_a_ticket_ends_with_its_step_or_its_release(client):
    table = counting_table(client)
    stepped, released = (client.lookup([unpooled(table, [1])]) for _ in range(2))
    evaluated = client.lookup([unpooled(table, [1])], train=False)
    assert client.stats()["tickets"] == 2
    client.step([(stepped, ones(stepped))], lr=1.0)
    released.release()
    assert client.stats()["tickets"] == 0
    for batch in (stepped, released, evaluated):
        with pytest.raises(embcache.Error, match="ticket|train"):
            client.step([(batch, ones(batch))], lr=1.0)
    assert (counts(table, [1]), client.step_count) == ([1], 1)


def test_a_ticket_belongs_to_its_connection(daemon, client):
    other = daemon.connect()
    batch = other.lookup([unpooled(counting_table(other), [1])])
    own = client.lookup([unpooled(counting_table(client), [2])])
    with pytest.raises(embcache.Error):
        client.step([(batch, ones(batch))], lr=1.0)
    other.close()
    wait_until(lambda: client.stats()["tickets"] == 1, "the closed connection's ticket to end")
    assert client.step([(own, ones(own))], lr=1.0) == 1


def test_a_step_with_one_bad_ticket_keeps_the_good_one(client):
    table = counting_table(client)
    good, ended = (client.lookup([unpooled(table, [1])]) for _ in range(2))
    ended.release()
    for second in (ended, good):
        with pytest.raises(embcache.Error):
            client.step([(good, ones(good)), (second, ones(second))], lr=1.0)
    client.step([(good, ones(good))], lr=1.0)
    assert counts(table, [1]) == [1]


def test_tickets_pin_nothing(make_daemon):
    client = make_daemon({"cache.size": "1MiB"}).connect()
    table = counting_table(client)
    keys = np.arange(20_000).reshape(10, -1)
    batches = [client.lookup([unpooled(table, part)]) for part in keys]
    train(client, table, keys[0])
    push_out(client)
    for batch in batches:
        client.step([(batch, ones(batch))], lr=1.0)
    assert counts(table, keys.ravel()) == [2] * 2000 + [1] * 18_000


def test_a_ticket_keeps_the_keys_and_weights_that_it_was_given(client):
    table = counting_table(client)
    keys, weights = client.empty(2, np.int64), client.empty(2, np.float32)
    keys[:], weights[:] = [1, 2], [2, 3]
    batch = client.lookup([embcache.Feature(table, keys, np.array([0, 2]), weights=weights)])
    keys[:], weights[:] = [3, 4], np.nan
    client.step([(batch, ones(batch))], lr=1.0)
    assert counts(table, [1, 2, 3, 4]) == [2, 3, 0, 0]


def test_only_tables_named_by_a_feature_with_a_gradient_count_a_step(client):
    trained, empty, frozen, unnamed = (counting_table(client, name) for name in "abcd")
    none = np.zeros(0, np.int64)
    features = [
        unpooled(trained, [1]),
        unpooled(trained, [2]),
        unpooled(empty, none),
        unpooled(frozen, [1]),
    ]
    batch = client.lookup(features)
    gradients = ones(batch)
    gradients[1] = gradients[3] = None
    assert client.step([(batch, gradients)], lr=1.0, weight_decay=0.5) == 1
    assert [table.step for table in (trained, empty, frozen, unnamed)] == [1, 1, 0, 0]
    assert [len(table) for table in (trained, empty, frozen, unnamed)] == [1, 0, 0, 0]
    batch = client.lookup(features)
    assert client.step([(batch, [None] * 4)], lr=1.0) == 2
    assert trained.step == 1


def test_lookups_without_keys_or_bags_work(client):
    table = counting_table(client, dim=3)
    none = np.zeros(0, np.int64)
    features = [embcache.Feature(table, none, np.zeros(bags + 1, np.int64)) for bags in (0, 2)]
    batch = client.lookup(features)
    assert [output.tolist() for output in batch.outputs] == [[], [[0] * 3] * 2]
    client.step([(batch, ones(batch))], lr=1.0)
    assert (table.step, len(table)) == (1, 0)


def test_a_zero_gradient_still_touches_its_row(client):
    table = client.table("t", dim=4, optimizer="adam")
    initial = table.read(np.array([1, 2]))["weight"]
    train(client, table, [1], 0.0, weight_decay=0.5)
    np.testing.assert_array_equal(table.read(np.array([1, 2]))["weight"], initial * [[0.5], [1]])
    assert len(table) == 1


@pytest.mark.parametrize("weight", [np.nan, np.inf, 1e38])
def test_a_bad_per_key_weight_refuses_the_step(client, weight):
    table = client.table("t", dim=4, optimizer="adagrad")
    weights = np.array([1, weight], np.float32)
    feature = embcache.Feature(table, np.array([1, 2]), np.array([0, 2]), weights=weights)
    batch = client.lookup([feature])
    with pytest.raises(embcache.NotFiniteError):
        client.step([(batch, ones(batch))], lr=0.1)
    assert (len(table), client.step_count) == (0, 0)


@pytest.mark.parametrize("optimizer", reference.OPTIMIZERS)
def test_no_accepted_step_leaves_a_value_that_is_not_finite(client, optimizer):
    table = client.table("t", dim=64, optimizer=optimizer)
    keys = np.array([1] * 300 + [2])
    accepted = 0
    for gradient in [0.0, *(10.0**power for power in range(-44, 39, 2))]:
        for extreme in (
            {},
            {"grad_scale": 1e10},
            {"lr": 1e20},
            {"eps": 1e-60},
            {"weight_decay": 1e20, "decay_mode": "l2"},
            {"max_norm": 1e-30},
        ):
            table.write(keys[-2:], weight=np.ones((2, 64), np.float32))
            for _ in range(3):
                try:
                    train(client, table, keys, gradient, **extreme)
                    accepted += 1
                except (embcache.NotFiniteError, embcache.InvalidError):
                    pass
            rows = table.read(keys[-2:])
            assert all(np.isfinite(array).all() for array in rows.values()), (gradient, extreme)
    assert accepted > 200


def test_bad_hyperparameters_are_refused_by_name(client):
    table = client.table("t", dim=4, optimizer="adam")
    batch = client.lookup([unpooled(table, [1])])
    for name, values in dict(
        lr=[-1, np.nan, np.inf],
        lr_decay=[-1],
        betas=[(1.0, 0.9), (0.9, 1.0), (-0.1, 0.9), (np.nan, 0.9)],
        eps=[0, -1],
        weight_decay=[-1, np.nan],
        decay_mode=["l1"],
        grad_scale=[np.nan],
        max_gradient=[-1],
        max_norm=[-1],
    ).items():
        for value in values:
            with pytest.raises(embcache.Error, match=name.removesuffix("s")):
                client.step([(batch, ones(batch))], **{"lr": 0.1, name: value})
    assert client.step([(batch, ones(batch))], lr=0.1) == 1


def test_measure_gives_the_norm_of_the_summed_gradients_and_changes_nothing(client):
    first, second = counting_table(client, "a", dim=2), counting_table(client, "b", dim=3)
    batch = client.lookup([unpooled(first, [1, 1, 2]), unpooled(first, [1]), unpooled(second, [1])])
    before = everything(client)
    norms = client.measure([(batch, ones(batch))], grad_scale=2.0)
    assert norms == {"a": 2 * (6**2 + 2**2), "b": 3 * 2**2}
    assert everything(client) == before
    client.step([(batch, ones(batch))], lr=1.0)


def test_a_request_may_have_4096_features_over_1000_tables(client):
    tables = [counting_table(client, f"t{index}", dim=1 + index % 5) for index in range(1000)]
    batch = client.lookup([unpooled(tables[index % 1000], [7]) for index in range(4096)])
    client.step([(batch, ones(batch))], lr=1.0)
    assert [counts(table, [7])[0] for table in tables] == [5] * 96 + [4] * 904


def test_a_request_may_have_16_million_keys(client):
    table = counting_table(client, dim=1)
    keys = np.arange(1 << 24) & 4095
    batch = client.lookup([embcache.Feature(table, keys, np.array([0, len(keys)]))])
    client.step([(batch, ones(batch))], lr=1.0)
    assert counts(table, np.arange(4096)) == [4096] * 4096
