"""Inputs that have broken other systems for embedding tables, with the right outcome of each."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import reference
from harness.daemon import wait_until
from harness.training import counting_table, counts, everything, ones, push_out, train, unpooled


def test_empty_bags_around_a_key_give_zeros_under_mean(client):
    table = client.table("t", dim=4, optimizer="sgd")
    feature = embcache.Feature(table, np.array([5]), np.array([0, 0, 1, 1]), pooling="mean")
    row = reference.Table("t", 4, "sgd").read([5])["weight"][0]
    assert row.all()
    np.testing.assert_array_equal(client.lookup([feature]).outputs[0], [0 * row, row, 0 * row])


@pytest.mark.parametrize(
    ("offsets", "position"), [([0, 3, 2], 2), ([0, 3, 2, 3], 2), ([0, 1, 2], 2), ([1, 2, 3], 0)]
)
def test_bad_offsets_are_refused_by_feature_and_position(client, offsets, position):
    table = counting_table(client)
    train(client, table, [1, 2, 3])
    before = everything(client)
    with pytest.raises(embcache.InvalidError) as refusal:
        bad = embcache.Feature(table, np.array([1, 2, 3]), np.array(offsets))
        client.lookup([unpooled(table, [1]), bad])
    assert re.search(rf"features?[ \[]1\b.*offsets?[ \[]{position}\b", str(refusal.value))
    assert everything(client) == before


def test_dims_1_3_and_17_in_one_lookup_match_the_reference(client):
    model = reference.Model()
    keys, offsets = np.array([4, 9, 4, 1, 7]), np.array([0, 2, 5])
    specs = {f"t{dim}": dict(dim=dim, optimizer="adam") for dim in (1, 3, 17)}
    ours = [embcache.Feature(client.table(n, **s), keys, offsets) for n, s in specs.items()]
    theirs = [reference.Feature(model.table(n, **s), keys, offsets) for n, s in specs.items()]
    for _ in range(2):
        batch = client.lookup(ours)
        for output, expected in zip(batch.outputs, model.lookup(theirs), strict=True):
            np.testing.assert_allclose(output, expected, atol=1e-6, strict=True)
        client.step([(batch, ones(batch))], lr=0.1)
        model.step([(theirs, ones(batch))], lr=0.1)
    for mine, plain in zip(ours, theirs, strict=True):
        reference.assert_rows_close(mine.table.read(keys), plain.table, keys)


def test_no_key_is_reserved_even_after_eviction(make_daemon):
    client = make_daemon({"cache.size": "1MiB"}).connect()
    table = counting_table(client)
    keys = reference.as_keys([0, 2**32, 2**63, -1, -2, -3])
    train(client, table, np.repeat(keys, [1, 2, 3, 4, 5, 6]))
    push_out(client)
    rows_read = client.stats()["rows_read"]
    output = client.lookup([unpooled(table, keys.view(np.int64))], train=False).outputs[0]
    assert client.stats()["rows_read"] == rows_read + 6
    assert (-output[:, 0]).tolist() == counts(table, keys) == [1, 2, 3, 4, 5, 6]
    assert len(table) == 6


def test_every_row_updates_in_a_cache_of_more_than_2_to_the_31_elements(make_daemon):
    available_kib = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
    if available_kib < 7 << 20:
        pytest.skip("needs 7 GiB of free memory")
    client = make_daemon({"cache.size": "4200MiB"}).connect()
    table = counting_table(client, dim=4096, dtype="fp16")
    keys = np.arange(2**31 // 4096 + 1024)
    feature = embcache.Feature(table, keys, np.arange(0, len(keys) + 1, 1024))
    batch = client.lookup([feature])
    client.step([(batch, ones(batch))], lr=1.0)
    assert (client.lookup([feature], train=False).outputs[0] == -1024).all()
    assert counts(table, keys[-1:]) == [1]
    assert client.stats()["rows_written"] == 0
    client.drop_model()


@pytest.mark.parametrize("lookups", [[[7, 7]], [[7], [7]]], ids=["one lookup", "two lookups"])
def test_a_repeated_key_is_updated_once_with_the_summed_gradient(client, lookups):
    table = client.table("t", dim=1, optimizer="adagrad", init="zeros")
    batches = [client.lookup([unpooled(table, keys)]) for keys in lookups]
    client.step([(batch, ones(batch)) for batch in batches], lr=0.1)
    row = table.read(np.array([7]))
    assert row["weight"].item() == pytest.approx(-0.1, rel=1e-6)
    assert row["sum"].item() == 4


def test_two_backward_passes_equal_the_joined_batch(daemon):
    random = np.random.default_rng(0)
    keys = random.integers(20, size=200)
    gradient = random.standard_normal((200, 8), np.float32)
    models = []
    for name, parts in [("joined", 1), ("split", 2)]:
        client = daemon.connect(name)
        table = client.table("t", dim=8, optimizer="adam")
        batches = [client.lookup([unpooled(table, part)]) for part in np.split(keys, parts)]
        client.step([(b, [g]) for b, g in zip(batches, np.split(gradient, parts))], lr=0.1)
        models.append(everything(client))
    assert models[0] == models[1]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_one_bad_gradient_value_refuses_the_whole_step(client, value):
    tables = [client.table(name, dim=33, optimizer="adam") for name in "ab"]
    train(client, tables[0], [1, 2])
    before = everything(client)
    batch = client.lookup([unpooled(table, np.arange(500)) for table in tables])
    gradients = ones(batch)
    gradients[1][-1, -1] = value
    assert not np.isfinite(client.measure([(batch, gradients)])["b"])
    with pytest.raises(embcache.NotFiniteError, match='"b"'):
        client.step([(batch, gradients)], lr=0.1)
    assert everything(client) == before
    assert client.step([(batch, ones(batch))], lr=0.1) == 2


def test_dropped_lookups_and_a_killed_client_leave_nothing_behind(daemon):
    program = """if True:
        import sys, embcache, numpy as np
        client = embcache.connect(sys.argv[1])
        table = client.table("t", dim=16, optimizer="adam")
        feature = embcache.Feature(table, np.arange(200), None, pooling="none")
        held = [client.lookup([feature]) for _ in range(10)]
        for count in (1000, 10_000):
            for _ in range(count):
                client.lookup([feature])
            print(client.stats()["tickets"], flush=True)
            sys.stdin.readline()
    """
    watcher, overview = daemon.connect(), daemon.connect("")
    idle = overview.stats()["request_bytes"]
    command = [sys.executable, "-c", program, daemon.socket]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert int(child.stdout.readline()) == 10
            resident = daemon.resident_bytes()
            os.write(child.stdin.fileno(), b"\n")
            assert int(child.stdout.readline()) == 10
            assert daemon.resident_bytes() - resident < 4 << 20
        finally:
            child.kill()
    wait_until(lambda: watcher.stats()["tickets"] == 0, "the tickets to end")
    wait_until(lambda: overview.stats()["request_bytes"] == idle, "its memory to come back")


@pytest.mark.parametrize("save", ["commit", "snapshot"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_three_steps_a_restart_and_three_more_equal_six(daemon, save, dtype):
    def run(model, steps):
        client = daemon.connect(model)
        table = client.table("t", dim=9, optimizer="adam", dtype=dtype, state_dtype=dtype)
        for step in steps:
            train(client, table, np.arange(step, step + 50), 0.3 - 0.1 * step, lr=0.01)
        return client

    expected = everything(run("straight", range(6)))
    client = run("resumed", range(3))
    client.commit() if save == "commit" else client.snapshot("three")
    run("resumed", [40, 41])
    if save == "commit":
        daemon.kill()
        daemon.start()
    else:
        daemon.restart().connect("resumed").restore("three")
    assert everything(run("resumed", range(3, 6))) == expected


def test_one_step_over_two_tables_has_one_bias_correction(client):
    tables = [client.table(name, dim=2, optimizer="adam", init="zeros") for name in "ab"]
    for step in (1, 2, 3):
        batch = client.lookup([unpooled(table, [1]) for table in tables])
        client.step([(batch, ones(batch))], lr=0.1)
        for table in tables:
            assert table.step == step
            np.testing.assert_allclose(table.read(np.array([1]))["weight"], -0.1 * step, rtol=1e-5)


@pytest.mark.parametrize("training", [False, True])
def test_a_key_never_seen_reads_as_its_initial_value_and_is_not_created(daemon, training):
    client = daemon.connect()
    table = client.table("t", dim=6, optimizer="adam", init="normal", seed=3)
    train(client, table, [1])
    output = client.lookup([unpooled(table, [99])], train=training).outputs[0]
    expected = reference.Table("t", 6, "adam", init="normal", seed=3).read([99])["weight"]
    np.testing.assert_array_equal(output, expected)
    assert len(table) == 1
    assert len(daemon.restart().connect().open_table("t")) == 1


def test_a_forked_child_neither_uses_nor_ends_its_parents_connection(daemon):
    program = """if True:
        import os, sys, embcache, numpy as np
        client = embcache.connect(sys.argv[1])
        table = client.table("t", dim=2, optimizer="sgd", init="zeros")
        features = [embcache.Feature(table, np.array([1]), None, pooling="none")]
        batch = client.lookup(features)
        if os.fork() == 0:
            try:
                client.lookup(features)
            except embcache.Error as error:
                print("fork" in str(error), embcache.connect(sys.argv[1]).step_count)
            sys.exit()  # with every destructor
        os.wait()
        print(client.step([(batch, [np.ones((1, 2), np.float32)])], lr=1.0))
    """
    output = subprocess.check_output([sys.executable, "-c", program, daemon.socket], text=True)
    assert output.split() == ["True", "0", "1"]
