"""Long work yields between slices, and nobody sees any of it half done."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.training import counting_table, counts, ones, train, unpooled

SHORT_TURNS = {"EMBC_FAULT_SABOTAGE": "turns"}


@pytest.mark.parametrize("host_size", [0, "4MiB"])
def test_lookups_and_snapshots_have_whole_steps_of_another_connection(make_daemon, host_size):
    settings = {"cache.size": "8MiB", "cache.host_size": host_size}
    daemon = make_daemon(settings, variant="check", env=SHORT_TURNS)
    trainer, reader, crowd = daemon.connect(), daemon.connect(), daemon.connect("crowd")
    keys, table = np.arange(20_000), counting_table(reader)

    def steps():
        for step in range(12):
            train(trainer, counting_table(trainer), keys)
            train(crowd, counting_table(crowd), keys + step % 2 * len(keys))

    snapshots = []
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(steps)
        while not training.done() or not snapshots:
            output = reader.lookup([unpooled(table, keys)], train=False).outputs[0]
            assert output.min() == output.max()
            if len(snapshots) < 6:
                snapshots.append(f"s{len(snapshots)}")
                reader.snapshot(snapshots[-1])
        training.result()
    for name in snapshots:
        reader.restore(name)
        assert set(counts(counting_table(reader), keys)) == {reader.step_count}


def test_a_small_lookup_is_answered_while_a_large_one_is_under_way(make_daemon):
    daemon = make_daemon({"cache.size": "32MiB"}, variant="check", env=SHORT_TURNS)
    large, small = daemon.connect(), daemon.connect()
    table, one = counting_table(large, dim=1), [unpooled(counting_table(small, dim=1), [0])]
    small.lookup(one, train=False)

    def passes(attempt):
        many = [unpooled(table, np.arange(200_000) + 200_000 * attempt)]
        before, passed = small.stats(), 0
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(large.lookup, many, train=False)
            for answered in itertools.count(before["lookups"] + 1):
                small.lookup(one, train=False)
                stats = small.stats()
                # Its misses are counted once it has looked for its rows, and it once it has ended.
                passed += stats["misses"] > before["misses"] + 1 and stats["lookups"] == answered
                if running.done():
                    return passed

    # This thread may be held up for as long as one large lookup takes.
    assert any(passes(attempt) > 1 for attempt in range(5))


def test_a_step_over_tickets_of_other_tables_equals_one_over_a_single_ticket(client):
    random = np.random.default_rng(0)
    keys = random.integers(3000, size=(4, 6000))
    offsets, weights = np.arange(0, 6001, 3), random.random(6000, np.float32)
    gradients = list(random.standard_normal((4, 2000, 8), np.float32))
    rows = []
    for name, groups in {"one": [[0, 1, 2, 3]], "three": [[0], [1, 2], [3]]}.items():
        a, b, c = (client.table(name + n, dim=8, optimizer="adam", init="zeros") for n in "abc")
        features = [
            embcache.Feature(a, keys[0], offsets),
            embcache.Feature(b, keys[1], offsets, pooling="mean"),
            embcache.Feature(b, keys[2], offsets),
            embcache.Feature(c, keys[3], offsets, weights=weights),
        ]
        work = [
            (client.lookup([features[i] for i in g]), [gradients[i] for i in g]) for g in groups
        ]
        client.step(work, lr=0.1)
        rows.append([table.read(np.arange(3000))["exp_avg"] for table in (a, b, c)])
    np.testing.assert_array_equal(*rows)


def rows_brought_in(make_daemon, batches, depth, memory):
    client = make_daemon({"cache.size": "1MiB", "server.request_memory": memory}).connect()
    table = counting_table(client)
    for step in range(-depth, len(batches)):
        if step + depth < len(batches) and depth:
            client.prefetch([unpooled(table, batches[step + depth])])
        if step >= 0:
            batch = client.lookup([unpooled(table, batches[step])])
            client.step([(batch, ones(batch))], lr=1.0)
    stats = client.stats()
    assert counts(table, np.arange(8000)) == list(np.bincount(batches.ravel(), minlength=8000))
    return stats["misses"] + stats["prefetched_rows"], stats


def test_a_deep_prefetch_saves_reads_even_if_memory_holds_only_its_rows(make_daemon):
    batches = np.random.default_rng(0).integers(8000, size=(400, 100)).repeat(50, axis=1)
    blind, _ = rows_brought_in(make_daemon, batches, 0, "1GiB")
    deep, stats = rows_brought_in(make_daemon, batches, 300, "1GiB")
    assert deep < 0.65 * blind and stats["plans_reused"] == len(batches)
    thin, stats = rows_brought_in(make_daemon, batches, 300, "16MiB")
    assert thin < 0.65 * blind and stats["plans_reused"] < len(batches)
    assert stats["misses"] < blind / 20


def test_a_prefetch_that_is_being_planned_makes_no_lookup_fail(make_daemon):
    """Over these sizes, request memory goes from holding two plans in the making to only one."""
    settings = {"cache.size": "8MiB", "server.request_memory": "32MiB"}
    client = make_daemon(settings, variant="check", env=SHORT_TURNS).connect()
    table = counting_table(client, dim=1)
    for count in (200_000, 250_000, 300_000):
        ours, other = (
            [embcache.Feature(table, np.arange(count) + first, [0, count])] for first in (0, 1)
        )
        client.prefetch(other)
        assert client.lookup(ours).outputs[0] == 0
