"""What the cache keeps, what the advice says, and what a miss costs, through a real daemon."""

import itertools

import numpy as np
import pytest

from bench.cold.keys import LRU, MIB, Shape, Stream, ageing, churn, steady
from harness.daemon import wait_until
from harness.training import unpooled

SHAPE = Shape(rows=160_000, cache_bytes=4 * MIB, bags=80)


class Reader:
    def __init__(self, make_daemon, cache_bytes=SHAPE.cache_bytes):
        self.client = make_daemon({"cache.size": cache_bytes}).connect()
        self.table = self.client.table("rows", dim=SHAPE.dim, optimizer="adam", init="zeros")

    def look_up(self, batches):
        """Gives the hits and the misses."""
        before = self.client.stats()
        for keys in batches:
            self.client.lookup([unpooled(self.table, keys)], train=False)
        after = self.client.stats()
        return after["hits"] - before["hits"], after["misses"] - before["misses"]

    def settled_hit_rate(self, batches):
        self.look_up(batches[:-200])
        hits, misses = self.look_up(batches[-200:])
        return hits / (hits + misses)


@pytest.mark.parametrize("drift", [steady, churn])
def test_advice_is_within_3_points_at_a_quarter_of_the_size_and_at_four_times(make_daemon, drift):
    batches = Stream(SHAPE, drift).take(800)
    advisor = Reader(make_daemon)
    present = advisor.settled_hit_rate(batches)
    advice = dict(advisor.client.advise())
    for size in (SHAPE.cache_bytes // 4, SHAPE.cache_bytes * 4):
        measured = Reader(make_daemon, size).settled_hit_rate(batches)
        print(f"{size // MIB} MiB: advised {advice[size]:.3f}, measured {measured:.3f}")
        assert abs(measured - present) > 0.08, "these sizes are too alike to test advice"
        assert abs(advice[size] - measured) <= 0.03


@pytest.mark.parametrize(("drift", "most"), [(steady, 0.85), (ageing, 1), (churn, 1)])
def test_the_daemon_misses_less_than_lru(make_daemon, drift, most):
    batches = Stream(SHAPE, drift).take(500)
    lru = LRU(SHAPE.rows, SHAPE.cache_rows)
    lru_misses = [lru.lookup(keys) for keys in batches]
    reader = Reader(make_daemon)
    reader.look_up(batches[:300])
    assert reader.look_up(batches[300:])[1] <= most * sum(lru_misses[300:])


def test_the_lru_that_misses_are_held_to_agrees_with_a_plain_one():
    lru, plain = LRU(300, 50), {}
    for keys in np.random.default_rng(0).integers(300, size=(200, 40)):
        assert lru.lookup(keys) == len(set(keys) - set(plain))
        for key in keys:
            plain[key] = plain.pop(key, None)
        plain = dict.fromkeys(list(plain)[-50:])


@pytest.mark.parametrize("by", ["lookups", "a read", "a write"])
def test_one_pass_over_the_whole_table_does_not_flush_the_cache(make_daemon, by):
    reader, stream = Reader(make_daemon), Stream(SHAPE)
    reader.look_up(stream.take(300))
    _, misses_before = reader.look_up(stream.take(5))
    keys = np.arange(SHAPE.rows // 4 if by == "a write" else SHAPE.rows)
    if by == "lookups":
        reader.look_up(keys.reshape(-1, SHAPE.keys_per_step))
    elif by == "a read":
        reader.table.read(keys)
    else:
        reader.table.write(keys, weight=np.ones((len(keys), SHAPE.dim), np.float32))
    _, misses_after = reader.look_up(stream.take(5))
    _, misses_when_empty = Reader(make_daemon).look_up(stream.take(5))
    assert misses_after < 1.15 * misses_before < misses_when_empty / 1.3


def test_keys_that_were_never_stored_cost_next_to_no_disk_reads(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB"})
    table = daemon.connect().table("rows", dim=64, optimizer="sgd")
    # The stored keys are even and come in any order, so every run spans the odd ones.
    stored = 2 * np.random.default_rng(0).permutation(40_000)
    table.write(stored, weight=np.ones((len(stored), 64), np.float32))
    client = daemon.restart().connect()
    table = client.open_table("rows")

    def bytes_read_for(keys):
        before = client.stats()["disk_read_bytes"]
        for batch in keys.reshape(-1, 1000):
            client.lookup([unpooled(table, batch)], train=False)
        return client.stats()["disk_read_bytes"] - before

    bytes_read_for(stored[:10_000])  # brings the guides in
    row_bytes = 10_000 * 256
    assert bytes_read_for(stored[10_000:20_000]) >= row_bytes
    # Merges that the restart interrupted read too, until they end.
    absent = itertools.cycle(stored.reshape(-1, 10_000) + 1)
    wait_until(lambda: bytes_read_for(next(absent)) < row_bytes / 20, "absent keys to be cheap")
