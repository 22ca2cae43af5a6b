"""delete, admit_after, max_rows and alter, each by the words of the manual."""

import numpy as np
import pytest

import embcache
from harness.player import scan_all
from harness.replicas import Embctl

SMALL = {"cache.size": "1MiB", "cache.host_size": "1MiB"}


def feature(table, keys):
    return embcache.Feature(table, np.asarray(keys, np.int64), None, pooling="none")


def step(client, table, keys, batch=None):
    """Adds 1 to each use of a row."""
    batch = batch or client.lookup([feature(table, keys)])
    client.step([(batch, [np.full((len(keys), table.dim), -1, np.float32)])], lr=1)


def counting(client, name="t", dim=4, **options):
    return client.table(name, dim, "sgd", init="zeros", **options)


def values(table, keys):
    return table.read(keys)["weight"][:, 0].tolist()


def keys_of(table, **options):
    return scan_all(table, **options).get("keys", np.zeros(0)).astype(np.int64)


def load(table, keys, **options):
    table.write(keys, np.ones((len(keys), table.dim), np.float32), **options)


# ---- delete ----


def test_deleted_row_reads_as_its_initial_value_and_leaves_len_and_scans(client):
    table = client.table("t", 8, "adam")
    initial = table.read([1, 2])
    step(client, table, [1, 2, 3])
    table.delete([1, 2, 2, 99])
    rows = table.read([1, 2], stamps=True)
    assert rows.pop("stamps").tolist() == [embcache.ABSENT] * 2
    np.testing.assert_equal(rows, initial)
    assert (len(table), keys_of(table).tolist()) == (1, [3])
    assert client.stats()["rows_deleted"] == 2


def test_ticket_and_prefetch_from_before_a_delete_find_a_new_key(client):
    table = counting(client)
    step(client, table, [1, 1, 1, 2])
    earlier = client.lookup([feature(table, [1, 2])])
    client.prefetch([feature(table, [2, 1])])
    table.delete([1])
    assert client.lookup([feature(table, [2, 1])], train=False).outputs[0][:, 0].tolist() == [1, 0]
    step(client, table, [1, 2], earlier)
    assert values(table, [1, 2]) == [1, 2]


def test_deleted_row_comes_back_from_no_tier_file_or_restart(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    table = counting(client, dim=256)
    keys = np.arange(6000)
    load(table, keys)
    client.commit()
    load(table, keys[3000:])  # so that some are in each tier, and dirty
    table.delete(keys[::2])
    for _ in range(2):
        assert values(table, keys) == [0, 1] * 3000
    assert client.stats()["host_evictions"] > 0
    client.commit()
    daemon.kill()
    daemon.start()
    table = daemon.connect().open_table("t")
    assert values(table, keys) == [0, 1] * 3000
    assert len(table) == 3000


def test_only_a_delete_that_finds_a_row_closes_the_way_back_to_format_1(daemon, client):
    table = counting(client, ttl_steps=2)
    for key in range(5):
        step(client, table, [key])
    table.delete([0, 77])
    table.alter(ttl_steps=2)
    client.compact()
    assert "format 1" in (daemon.store / "format").read_text()
    table.delete([4])
    client.commit()
    assert "format 2" in (daemon.store / "format").read_text()


# ---- admit_after ----


def test_key_is_trained_from_its_nth_step_however_often_a_step_has_it(client):
    table = counting(client, admit_after=3)
    for waiting, expected in [(1, 0), (1, 0), (0, 5), (0, 10)]:
        step(client, table, [7] * 5)
        assert values(table, [7]) == [expected]
        assert (len(table), table.describe().waiting) == (1 - waiting, waiting)
        assert client.stats()["waiting_keys"] == waiting
    assert client.stats()["rows_admitted"] == 1


def test_only_a_step_that_is_made_and_has_a_gradient_counts(client):
    table = counting(client, admit_after=2)
    ones = np.ones((1, 4), np.float32)
    batch = client.lookup([feature(table, [1]), feature(table, [2])])
    assert client.measure([(batch, [ones, ones])]) == {"t": 8}
    with pytest.raises(embcache.NotFiniteError):
        client.step([(batch, [ones, ones * np.nan])], lr=1)
    client.step([(batch, [ones, None])], lr=1)
    step(client, table, [1, 2])
    assert values(table, [1, 2]) == [1, 0]


def test_write_admits_at_once_and_delete_clears_a_count(client):
    table = counting(client, admit_after=2)
    step(client, table, [1, 2, 3])
    load(table, [1])
    table.delete([2])
    assert table.describe().waiting == 1
    step(client, table, [1, 2, 3])
    assert values(table, [1, 2, 3]) == [2, 0, 1]


def test_counts_are_exact_beyond_the_cache_and_no_weights_reach_the_disk(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    table = counting(client, dim=256, admit_after=3)
    batches = np.arange(8000).reshape(16, -1)
    for keys in [*batches, *batches[:4]]:
        step(client, table, keys)
    client.commit()
    stats = client.stats()
    assert stats["rows_written"] == 0 and stats["disk_bytes"] < 8000 * 1024 / 4
    daemon.kill()
    daemon.start()
    client = daemon.connect()
    table = client.open_table("t")
    for keys in batches:
        step(client, table, keys)
    assert keys_of(table).tolist() == list(range(2000))
    assert table.describe().waiting == 6000


def test_count_goes_past_a_byte(client):
    table = counting(client, admit_after=300)
    for _ in range(301):
        step(client, table, [5])
    assert values(table, [5]) == [2]


def test_counts_expire_as_rows_do_and_an_expired_row_must_wait_again(client):
    table = counting(client, admit_after=2, ttl_steps=2)
    for keys in ([1, 2, 3], [1], [2], [4], [1, 3, 4]):
        step(client, table, keys)
    assert values(table, [1, 2, 3, 4]) == [0, 0, 0, 1]
    assert table.describe().waiting == 2


# ---- max_rows ----


def assert_newest_stay(table, stamps, bound):
    """`stamps` has the step that last changed each key, and loses those that have expired."""
    kept = set(keys_of(table).tolist())
    assert len(table) == len(kept) <= bound
    assert len(kept) >= min(len(stamps), 0.9 * bound)
    gone = [stamps.pop(key) for key in stamps.keys() - kept]
    assert kept == stamps.keys() and max(gone, default=0) <= min(stamps.values())


@pytest.mark.parametrize("ttl_steps", [None, 10**6])
def test_oldest_rows_expire_and_nine_tenths_stay(client, ttl_steps):
    table = counting(client, max_rows=1000, ttl_steps=ttl_steps)
    random, stamps = np.random.default_rng(0), {}
    for at in range(1, 401):
        keys = random.integers(3000, size=500 if at == 150 else 9)
        step(client, table, keys)
        stamps |= dict.fromkeys(keys.tolist(), at)
        assert len(table) <= 1000
        if len(table) < len(stamps):
            assert_newest_stay(table, stamps, 1000)
    stats = client.stats()
    assert stats["rows_admitted"] - stats["rows_expired"] == len(table) < stats["rows_expired"]


def test_rows_of_the_step_itself_never_expire(client):
    table = counting(client, max_rows=100)
    step(client, table, [-1])
    step(client, table, range(20_000))
    assert keys_of(table).tolist() == list(range(20_000))
    step(client, table, [-2])
    assert 90 <= len(table) <= 100 and values(table, [-1, -2]) == [0, 1]


@pytest.mark.parametrize("bound", [200, 20_000])
def test_bulk_load_expires_by_a_function_of_the_keys(make_daemon, bound):
    survivors = []
    for config, order in (({}, 1), (SMALL, -1)):
        client = make_daemon(config).connect()
        table = counting(client, max_rows=bound)
        load(table, np.arange(100_000)[::order])
        assert len(table) == 100_000
        for key in range(-20, 0):
            step(client, table, [key])
            assert 0.9 * bound <= len(table) <= bound
        survivors.append(keys_of(table))
    np.testing.assert_array_equal(*survivors)
    assert 0.3 < np.mean(survivors[0] < 50_000) < 0.7


def test_rows_written_with_their_own_stamps_expire_in_that_order(client):
    table = counting(client, max_rows=500)
    table.advance(10_000)
    stamps = np.random.default_rng(0).integers(10_000, size=4000)
    load(table, np.arange(4000), stamps=stamps)
    step(client, table, [-1])
    assert_newest_stay(table, dict(enumerate(stamps.tolist())) | {-1: 10_001}, 500)


def test_waiting_keys_are_bounded_apart_from_the_rows(client):
    table = counting(client, admit_after=2, max_rows=500)
    load(table, np.arange(-400, 0))
    for first in range(0, 2000, 4):
        step(client, table, range(first, first + 4))
    assert len(table) == 400 and 450 <= table.describe().waiting <= 500
    step(client, table, [0, 1999])
    assert values(table, [0, 1999]) == [0, 1]


def test_step_of_many_waiting_keys_does_not_empty_a_bulk_load(client):
    table = counting(client, admit_after=2, max_rows=500)
    load(table, np.arange(-5000, 0))
    step(client, table, range(3000))
    assert 450 <= len(table) <= 500


# ---- alter ----


def test_alter_takes_effect_from_the_next_step_and_revives_nothing(daemon, client):
    table = counting(client)
    for key in range(10):
        step(client, table, [key])
    table.alter(ttl_steps=3)
    assert len(table) == len(keys_of(table)) == 10
    step(client, table, [10])
    assert (len(table), keys_of(table).tolist()) == (3, [8, 9, 10])
    table.alter(ttl_steps=None)
    step(client, table, [7])
    daemon.restart()
    table = daemon.connect().open_table("t")
    assert values(table, [6, 7, 8]) == [0, 1, 1] and len(table) == 4


def test_an_import_into_an_empty_table_does_not_undo_its_alteration(daemon, client, tmp_path):
    source, table = counting(daemon.connect("source"), ttl_steps=3), counting(client, ttl_steps=3)
    load(source, range(100))
    source.client.export(tmp_path)
    table.alter(ttl_steps=None)
    client.import_(tmp_path)
    table.advance(10)
    assert (table.describe().ttl_steps, len(table)) == (0, 100)


def test_the_stats_follow_rows_that_expire_by_a_written_stamp_or_a_recount(client):
    table, long = counting(client, ttl_steps=3), counting(client, "long", ttl_steps=10240)
    for _ in range(5):
        step(client, table, [1, 2])
    load(table, [2, 3, 4], stamps=[0, 0, 0])
    assert [client.stats()[f"rows_{fate}"] for fate in ("admitted", "expired")] == [2, 1]
    load(long, range(10))
    long.advance(10241)
    assert len(long) == 10
    long.alter(ttl_steps=None)
    assert [client.stats()[f"rows_{fate}"] for fate in ("admitted", "expired")] == [12, 11]


def test_a_recount_whose_client_dies_leaves_the_table_as_it_was_or_altered(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    daemon = make_daemon(SMALL, variant="asan", env={"EMBC_FAULT_STALL": f"read:{stall}"})
    client = daemon.connect()
    load(table := counting(client), range(9000))
    client.commit()
    stall.touch()
    try:
        with Embctl(daemon, "alter", "t", "--max-rows", 500):
            daemon.wait_for_log("stalled read in (?!embc-)")  # not one of storage's own threads
    finally:
        stall.unlink()
    step(client, table, [0])
    assert len(table) == len(keys_of(table))
    assert 450 <= len(table) <= 500 if table.describe().max_rows else len(table) == 9000


def test_lifting_a_long_ttl_leaves_an_exact_count(client):
    table = counting(client, ttl_steps=10_240)
    for key in range(10):
        step(client, table, [key])
    table.advance(10_245)
    table.alter(ttl_steps=None)
    assert len(table) == len(keys_of(table)) == 5


def test_max_rows_can_be_set_lowered_and_lifted_on_a_live_table(client):
    table = counting(client)
    stamps = {}
    for at, first in enumerate(range(0, 30_000, 1000), 1):
        step(client, table, range(first, first + 1000))
        stamps |= dict.fromkeys(range(first, first + 1000), at)
    for at, bound in enumerate([12_345, 250], 31):
        table.alter(max_rows=bound)
        assert len(table) == len(stamps)
        step(client, table, [-at])
        assert_newest_stay(table, stamps := stamps | {-at: at}, bound)
    table.alter(max_rows=None)
    step(client, table, range(-1000, -100))
    assert len(table) == len(keys_of(table)) == len(stamps) + 900


def test_counts_outlast_a_change_of_admit_after(client):
    table = counting(client, admit_after=5, ttl_steps=100)
    for keys in ([1], [1, 2, 3]):
        step(client, table, keys)
    table.alter(admit_after=3)
    step(client, table, [1, 2])
    table.alter(admit_after=1)
    step(client, table, [3, 4])
    assert values(table, [1, 2, 3, 4]) == [1, 0, 1, 1]
    assert (table.describe().waiting, table.spec.ttl_steps) == (1, 100)


def test_declaring_again_attaches_with_the_first_values_or_the_present_ones(daemon, client):
    table = counting(client, ttl_steps=9, admit_after=2)
    table.alter(ttl_steps=5)
    table.alter(max_rows=7, admit_after=1)
    daemon.restart()
    client = daemon.connect()
    table = counting(client, ttl_steps=9, admit_after=2)
    assert table == counting(client, ttl_steps=5, max_rows=7)
    assert (table.spec.ttl_steps, table.spec.max_rows, table.spec.admit_after) == (5, 7, 1)
    with pytest.raises(embcache.ConflictError, match="admit_after 1, but 2"):
        counting(client, ttl_steps=5, admit_after=2)


@pytest.mark.parametrize(
    "bad",
    [
        {"admit_after": 0},
        {"admit_after": None},
        {"admit_after": 10**6 + 1},
        {"max_rows": -1},
        {"max_rows": 1.5},
        {"ttl_steps": -1},
        {"dim": 8},
    ],
)
def test_bad_alteration_is_refused_by_name_and_changes_nothing(client, bad):
    table = counting(client, ttl_steps=4)
    before = table.describe()
    with pytest.raises(embcache.InvalidError, match=next(iter(bad))):
        table.alter(**{"max_rows": 10} | bad)
    assert table.describe() == before
