"""Models, tables, keys and rows, as the product defines them."""

import numpy as np
import pytest

import embcache
from harness import reference
from harness.player import scan_all
from harness.training import counting_table, counts, everything, push_out, train, unpooled


@pytest.mark.parametrize("name", ["a", "_", "0.-_x", "m" * 128])
def test_good_names_serve_for_models_and_snapshots(daemon, name):
    client = daemon.connect(name)
    train(client, counting_table(client), [1])
    client.snapshot(name)
    assert daemon.restart().connect(name).restore(name) == 1


def test_bad_names_are_refused_for_models_and_snapshots(daemon, client):
    for name in [".", "..", ".a", "-a", "a/b", "../a", "a b", "é", "a\n", "a\0b", "m" * 129]:
        with pytest.raises(embcache.InvalidError):
            daemon.connect(name)
        with pytest.raises(embcache.InvalidError):
            client.snapshot(name)
    assert [model.name for model in client.models()] == ["default"]
    assert client.snapshots() == []


def test_a_table_name_is_any_utf8_of_up_to_255_bytes(daemon, client):
    names = ["../../x", "a\nb", '"%s%n\\', "用户", "é" * 127 + "x", "A", "a", " "]
    for times, name in enumerate(names, 1):
        train(client, counting_table(client, name), [1] * times)
    with pytest.raises(embcache.InvalidError, match="255"):
        counting_table(client, "é" * 128)
    client = daemon.restart().connect()
    assert [counts(client.open_table(name), [1])[0] for name in names] == list(range(1, 9))


def test_declaring_again_attaches_and_a_difference_is_named(daemon, client):
    spec = dict(dim=8, optimizer="adagrad")
    train(client, client.table("t", **spec), [1])
    differences = dict(
        dim=16,
        optimizer="rowwise_adagrad",
        dtype="bf16",
        state_dtype="bf16",
        init="normal",
        init_scale=0.02,
        seed=1,
        initial_accumulator=0.1,
        ttl_steps=5,
    )
    other = daemon.restart().connect()
    for name, value in differences.items():
        with pytest.raises(embcache.ConflictError, match=rf'"t".* {name} .*{value}'):
            other.table("t", **spec | {name: value})
    assert len(other.table("t", **spec)) == 1


def test_a_bad_declaration_is_refused_by_name(client):
    for name, values in dict(
        dim=[0, -1, 4097, 2**32 + 4],
        optimizer=["lamb"],
        dtype=["fp8"],
        state_dtype=["fp16"],
        init=["xavier"],
        init_scale=[-1, np.nan, np.inf],
        initial_accumulator=[-1, np.nan],
    ).items():
        for value in values:
            with pytest.raises(embcache.InvalidError, match=name):
                client.table("t", **dict(dim=4, optimizer="adagrad") | {name: value})
    assert client.tables() == []


def test_models_share_no_rows_and_never_roll_each_other_back(daemon):
    first, second = daemon.connect("first"), daemon.connect("second")
    train(first, counting_table(first), [1])
    train(second, counting_table(second), [1, 1])
    first.commit()
    assert counts(counting_table(second), [1]) == [2]
    daemon.kill()
    daemon.start()
    assert counts(counting_table(daemon.connect("first")), [1]) == [1]
    assert daemon.connect("second").step_count == 0


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("init", ["uniform", "normal", "zeros"])
def test_initial_values_follow_their_definition_bit_for_bit(client, init, dtype):
    spec = dict(dim=37, optimizer="adagrad", init=init, dtype=dtype, state_dtype="bf16")
    spec |= dict(init_scale=0.7, seed=2**64 - 3, initial_accumulator=0.1)
    keys = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    table = client.table("ü", **spec)
    expected = reference.Table("ü", **spec).read(keys)
    reference.assert_same_bits(table.read(keys), expected)
    output = client.lookup([unpooled(table, keys)], train=False).outputs[0]
    np.testing.assert_array_equal(output, expected["weight"])


def test_written_values_round_to_nearest_and_fp16_saturates(client):
    weight = np.array([[1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1e6, -1e6]], "f")
    expected = {
        "fp16": [1, 1 + 2**-9, 1 + 2**-8, 1 + 3 * 2**-8, 65504, -65504],
        "bf16": [1, 1, 1, 1 + 2**-6, 999424, -999424],
    }
    for dtype, values in expected.items():
        table = client.table(dtype, dim=6, optimizer="sgd", dtype=dtype)
        table.write(np.array([1]), weight=weight)
        assert table.read(np.array([1]))["weight"].tolist() == [values]
    train(client, client.open_table("fp16"), [2], -1e6)
    assert counts(client.open_table("fp16"), [2]) == [-65504]


def test_a_write_resets_the_state_that_it_leaves_out(client):
    table = client.table("t", dim=2, optimizer="adagrad", initial_accumulator=0.5)
    train(client, table, [1])
    table.write(np.array([1]), weight=np.ones((1, 2), np.float32))
    assert table.read(np.array([1]))["sum"].tolist() == [[0.5, 0.5]]
    assert (len(table), table.step, client.step_count) == (1, 1, 1)


def test_the_last_of_a_repeated_key_wins_in_a_write(client):
    table = counting_table(client, dim=1)
    table.write(np.arange(3000) % 3, weight=-np.arange(3000, dtype=np.float32)[:, None])
    assert counts(table, [0, 1, 2]) == [2997, 2998, 2999]
    assert len(table) == 3


def test_a_write_of_values_that_would_poison_a_row_is_refused(client):
    table = client.table("t", dim=2, optimizer="adam")
    good = np.ones((2, 2), np.float32)
    for name in ("weight", "exp_avg", "exp_avg_sq"):
        for value in (np.nan, np.inf):
            with pytest.raises(embcache.NotFiniteError):
                table.write(np.array([1, 2]), **{"weight": good, name: good * np.float32(value)})
    with pytest.raises(embcache.Error, match="exp_avg_sq"):
        table.write(np.array([1, 2]), weight=good, exp_avg_sq=-good)
    assert len(table) == 0


def test_read_write_and_scan_exceed_both_the_cache_and_request_memory(make_daemon):
    client = make_daemon({"cache.size": "1MiB", "server.request_memory": "16MiB"}).connect()
    table = counting_table(client, dim=128)
    keys = np.arange(50_000, dtype=np.uint64) * 7
    weight = np.random.default_rng(0).standard_normal((len(keys), 128), np.float32)
    table.write(keys, weight=weight)
    np.testing.assert_array_equal(table.read(keys[::-1])["weight"], weight[::-1])
    rows = scan_all(table)
    np.testing.assert_array_equal(rows["keys"], keys)
    np.testing.assert_array_equal(rows["weight"], weight)
    assert len(table) == len(keys)


def test_a_row_is_stamped_with_the_step_of_its_last_change(client):
    table, other = counting_table(client), counting_table(client, "other")
    train(client, table, [1, 2])
    train(client, other, [1])
    train(client, table, [2])
    table.write(np.array([3]), weight=np.zeros((1, 64), np.float32))
    client.lookup([unpooled(table, [1, 4])])
    rows = scan_all(table)
    assert (rows["keys"].tolist(), rows["stamps"].tolist()) == ([1, 2, 3], [1, 2, 2])
    assert scan_all(table, since=2)["keys"].tolist() == [2, 3]


@pytest.mark.parametrize("where", ["cache", "disk", "restart"])
def test_a_row_reads_as_new_once_ttl_steps_have_passed_it_by(make_daemon, where):
    daemon = make_daemon({"cache.size": "1MiB"})
    client = daemon.connect()
    table = counting_table(client, ttl_steps=3)
    for keys in ([1], [2], [3], [3]):
        train(client, table, keys)
    if where == "disk":
        push_out(client)
    elif where == "restart":
        client = daemon.restart().connect()
        table = client.open_table("counts")
    assert counts(table, [1, 2, 3]) == [0, 1, 2]
    assert client.lookup([unpooled(table, [1, 2])]).outputs[0][:, 0].tolist() == [0, -1]
    assert scan_all(table)["keys"].tolist() == [2, 3]
    train(client, table, [1, 2])
    assert counts(table, [1, 2, 3]) == [1, 2, 2]


def test_a_dropped_table_comes_back_empty(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB"})
    client = daemon.connect()
    table = counting_table(client)
    train(client, table, [1])
    push_out(client)
    train(client, table, [2])
    batch = client.lookup([unpooled(table, [1])])
    table.drop()
    again = counting_table(client)
    before = everything(client)
    with pytest.raises(embcache.NotFoundError):
        client.step([(batch, [np.ones((1, 64), np.float32)])], lr=1.0)
    assert everything(client) == before
    assert (counts(again, [1, 2]), len(again), again.step) == ([0, 0], 0, 0)
    assert counts(counting_table(daemon.restart().connect()), [1, 2]) == [0, 0]


def test_a_dropped_model_is_gone_with_its_disk_space(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB"})
    client, other, kept = daemon.connect("m"), daemon.connect("m"), daemon.connect("kept")
    train(kept, counting_table(kept), [1])
    push_out(client)
    client.snapshot("s")
    client.drop_model()
    with pytest.raises(embcache.StaleError):
        other.tables()
    assert [model.name for model in kept.models()] == ["kept"]
    assert sum(path.stat().st_size for path in daemon.store.rglob("*")) < 1 << 20
    fresh = daemon.connect("m")
    assert (everything(fresh), fresh.snapshots()) == ({"step count": 0}, [])
    assert counts(counting_table(kept), [1]) == [1]
