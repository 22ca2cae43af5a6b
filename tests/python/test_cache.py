"""What the cache and request memory promise, seen from a client."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.daemon import PATIENCE_S, wait_until
from harness.training import counting_table, counts, ones, push_out, train, unpooled

SMALL = {"cache.size": "1MiB"}


def size_needed(refusal):
    return re.search(r"needs (?:a cache\.size of )?([\d.]+ ?[KMG]iB)", str(refusal.value))[1]


def change(client, name, action):
    before = client.stats()[name]
    action()
    return client.stats()[name] - before


def evaluate(client, table, keys):
    return client.lookup([unpooled(table, keys)], train=False).outputs[0]


@pytest.mark.parametrize(
    "rows_by_dim",
    [{64: 5000}, {1: 80_000}, {4096: 70}, {3: 9000, 100: 9000, 1000: 3000}, {64: 70_000}]
    + [{dim: 1 for dim in range(16, 4097, 16)}],
    ids=["usual", "narrow", "wide", "mixed", "far too many", "many sizes"],
)
def test_a_lookup_too_large_is_refused_with_a_size_that_then_works(make_daemon, rows_by_dim):
    def features(client):
        tables = {counting_table(client, f"t{d}", dim=d): n for d, n in rows_by_dim.items()}
        return [embcache.Feature(t, np.arange(n), np.array([0, n])) for t, n in tables.items()]

    daemon = make_daemon(SMALL | {"storage.write_buffer_size": "64MiB"})
    client = daemon.connect()
    with pytest.raises(embcache.CacheTooSmallError, match=r"cache\.size") as refusal:
        client.lookup(features(client))
    for resize in (daemon.reload, daemon.restart):
        resize({"cache.size": size_needed(refusal)})
        client = daemon.connect()
        batch = client.lookup(features(client))
        client.step([(batch, ones(batch))], lr=1.0)
    for dim, rows in rows_by_dim.items():
        assert counts(client.open_table(f"t{dim}"), [0, rows - 1]) == [2, 2]


def test_a_step_too_large_is_refused_whole_and_its_tickets_stay(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    table = counting_table(client)
    batches = [client.lookup([unpooled(table, keys)]) for keys in np.arange(9000).reshape(3, -1)]
    work = [(batch, ones(batch)) for batch in batches]
    with pytest.raises(embcache.CacheTooSmallError) as refusal:
        client.step(work, lr=1.0)
    assert (len(table), client.step_count) == (0, 0)
    daemon.reload({"cache.size": size_needed(refusal)})
    client.step(work, lr=1.0)
    assert counts(table, np.arange(9000)) == [1] * 9000


def test_only_distinct_rows_with_a_gradient_have_to_fit(make_daemon):
    client = make_daemon(SMALL).connect()
    table = counting_table(client)
    keys = np.arange(3000)
    batches = [client.lookup([unpooled(table, keys), unpooled(table, keys)]) for _ in range(3)]
    frozen = client.lookup([unpooled(table, keys + 3000)])
    client.step([(frozen, [None]), *((batch, ones(batch)) for batch in batches)], lr=1.0)
    assert counts(table, keys) == [6] * 3000


def test_hits_and_misses_count_a_lookups_distinct_rows(client):
    table = counting_table(client)
    train(client, table, [1, 1, 2, 3])
    evaluate(client, table, [3, 3, 3, 2, 4])
    stats = client.stats()
    assert [stats[name] for name in ("hits", "misses", "rows_read", "rows_written")] == [2, 4, 0, 0]


def test_no_clean_row_is_written(make_daemon):
    daemon = make_daemon(SMALL)
    keys = np.arange(30_000).reshape(30, -1)
    client = daemon.connect()
    for part in keys:
        train(client, counting_table(client), part)
    client = daemon.restart().connect()
    table = counting_table(client)
    for part in [*keys, *(keys + keys.size)]:
        batch = client.lookup([unpooled(table, part)])
        client.step([(batch, [None])], lr=1.0)
    client.commit()
    assert client.stats()["rows_read"] == keys.size
    assert client.stats()["rows_written"] == 0


def test_the_cost_of_a_snapshot_follows_the_dirty_rows(client):
    table = counting_table(client)
    train(client, table, np.arange(20_000))
    client.commit()
    client.commit()
    train(client, table, np.arange(10))
    assert change(client, "rows_written", lambda: client.snapshot("s")) == 10


def test_the_ram_tier_spares_the_disk(make_daemon):
    client = make_daemon(SMALL | {"cache.host_size": "32MiB"}).connect()
    table = counting_table(client)
    for part in np.tile(np.arange(30_000).reshape(30, -1), (2, 1)):
        train(client, table, part)
    stats = client.stats()
    assert stats["misses"] > 50_000
    assert (stats["rows_read"], stats["rows_written"]) == (0, 0)
    assert counts(table, np.arange(30_000)) == [2] * 30_000


def test_pages_move_to_the_row_size_in_demand(make_daemon):
    client = make_daemon({"cache.size": "4MiB"}).connect()
    for dim in (16, 256, 64, 16):
        table = counting_table(client, f"t{dim}", dim=dim)
        # Three quarters of the cache, in requests too small to force anything.
        parts = np.arange((3 << 20) // (4 * dim)).reshape(48, -1)
        for _ in range(12):
            misses = [change(client, "misses", lambda: train(client, table, p)) for p in parts]  # noqa: B023
        assert sum(misses) < parts.size / 20, f"dim {dim}"


def test_a_prefetch_brings_rows_in_and_its_plan_is_reused(make_daemon):
    client = make_daemon(SMALL).connect()
    table = counting_table(client)
    keys = np.arange(1000)
    train(client, table, keys)
    push_out(client)
    rows_read = client.stats()["rows_read"]
    client.prefetch([unpooled(table, keys)])
    wait_until(lambda: client.stats()["rows_read"] == rows_read + 1000, "the prefetch")
    assert (evaluate(client, table, keys) == -1).all()
    assert client.stats()["rows_read"] == rows_read + 1000
    assert [client.stats()[name] for name in ("plans_reused", "prefetched_rows")] == [1, 1000]


def test_a_lookup_that_differs_from_its_prefetch_gets_its_own_answer(client):
    table, other = counting_table(client, dim=1), counting_table(client, "other", dim=1)
    keys = np.arange(4000)
    table.write(keys, weight=keys[:, None].astype(np.float32) % 7)
    usual = dict(table=table, keys=keys, offsets=np.array([0, 10, 4000]), pooling="sum")
    usual["weights"] = np.ones(4000, np.float32)
    for difference in [
        {"table": other},
        {"keys": np.where(keys == 2345, 1, keys)},
        {"offsets": np.array([0, 11, 4000])},
        {"pooling": "mean"},
        {"weights": np.where(keys == 2346, 2, 1).astype(np.float32)},
    ]:
        features = [embcache.Feature(**usual | difference)]
        expected = client.lookup(features).outputs[0].copy()
        client.prefetch([embcache.Feature(**usual)])
        np.testing.assert_array_equal(client.lookup(features).outputs[0], expected)
        assert (client.lookup([embcache.Feature(**usual)]).outputs[0] != expected).any()


@pytest.mark.parametrize("stalled", ["read", "write", "sync"])
def test_cached_rows_train_while_the_disk_stands_still(make_daemon, tmp_path, stalled):
    switch = tmp_path / "stall"
    daemon = make_daemon(SMALL, variant="check", env={"EMBC_FAULT_STALL": f"{stalled}:{switch}"})
    client = daemon.connect()
    train(client, counting_table(client, "cold"), np.arange(500))
    slow, quick = daemon.restart().connect(), daemon.connect()
    cold, hot = counting_table(slow, "cold"), counting_table(quick, "hot")
    for _ in range(20):
        train(quick, hot, np.arange(50))
    switch.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(
                (lambda: train(slow, cold, np.arange(500))) if stalled == "read" else slow.commit
            )
            daemon.wait_for_log("read in embc-reader" if stalled == "read" else "fault: stalled")
            for _ in range(20):
                train(quick, hot, np.arange(50))
            assert not waiting.done()
        finally:
            switch.unlink()
        waiting.result(PATIENCE_S)
    assert counts(hot, [0]) == [40]


def test_request_memory_refuses_a_hoarder_and_comes_back(make_daemon):
    daemon = make_daemon({"server.request_memory": "32MiB"})
    client = daemon.connect()
    table = counting_table(client, dim=1)
    feature = embcache.Feature(table, np.arange(50_000), np.array([0, 50_000]))
    held = []
    with pytest.raises(embcache.LimitError, match="request_memory"):
        for _ in range(1000):
            held.append(client.lookup([feature]))
    assert len(held) > 3
    assert daemon.connect("").stats()["request_bytes"] <= 32 << 20
    del held[1:]
    client.step([(held[0], ones(held[0]))], lr=1.0)
    assert client.lookup([feature]).outputs[0].item() == -50_000


def test_prefetches_never_use_up_request_memory(make_daemon):
    daemon = make_daemon({"server.request_memory": "32MiB"})
    client, other = daemon.connect(), daemon.connect("other")
    table = counting_table(client, dim=1)
    keys, offsets = np.arange(50_000), np.array([0, 50_000])
    for shift in range(100):
        client.prefetch([embcache.Feature(table, keys + shift, offsets)])
    for each in (other, client):
        train(each, counting_table(each, dim=1), np.arange(100_000))
    assert len(table) == 100_000


def test_outputs_outlast_request_memory_and_the_daemon(make_daemon):
    daemon = make_daemon({"server.request_memory": "32MiB"})
    client = daemon.connect()
    table = counting_table(client, dim=256)
    outputs = []
    for _ in range(60):
        train(client, table, [1])
        outputs.append(evaluate(client, table, np.ones(1024, np.int64)))
    daemon.kill()
    client.close()
    assert all((output == -step).all() for step, output in enumerate(outputs, 1))


def test_a_test_build_aborts_when_a_dirty_count_is_wrong(make_daemon):
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_SABOTAGE": "dirty-count"})
    client = daemon.connect()
    with pytest.raises(embcache.Error):
        train(client, counting_table(client), [1])
        client.stats()
    assert daemon.wait() == -signal.SIGABRT
    assert "invariant 2 is broken" in daemon.log
