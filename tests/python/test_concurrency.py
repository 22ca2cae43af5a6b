"""Requests that race: each sees whole steps, and none is lost or refused because of others."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import embcache
from harness.player import scan_all
from harness.training import counting_table, counts, ones, train, unpooled

DIMS = (16, 100)
GROUPS = np.arange(12_000).reshape(12, -1)


@pytest.fixture(
    params=[
        pytest.param(({"cache.host_size": "1MiB"}, None), id="two tiers"),
        pytest.param(({"cache.device": "cuda"}, "check"), id="gpu", marks=pytest.mark.emulator),
    ]
)
def daemon(make_daemon, request):
    settings, variant = request.param
    return make_daemon({"cache.size": "1MiB"} | settings, variant=variant)


def tables_of(client):
    return [counting_table(client, f"t{dim}", dim=dim) for dim in DIMS]


@contextmanager
def trainer(daemon, may_end_with=()):
    """Step n adds 1 to the counts of group n mod 12 in both tables, so a step count tells all rows.

    Gives a list that holds the last step count acknowledged.
    """
    client = daemon.connect()
    tables = tables_of(client)
    acknowledged = [client.step_count]
    stop = threading.Event()

    def run():
        try:
            while not stop.is_set():
                now, ahead = (GROUPS[(acknowledged[0] + n) % len(GROUPS)] for n in (0, 1))
                batch = client.lookup([unpooled(table, now) for table in tables])
                client.prefetch([unpooled(table, ahead) for table in tables])
                acknowledged[0] = client.step([(batch, ones(batch))], lr=1.0)
        except may_end_with:
            pass

    def steps_until(count):
        goal = acknowledged[0] + count
        while acknowledged[0] < goal and not running.done():
            yield acknowledged[0]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield steps_until
        finally:
            stop.set()
        running.result()


def assert_at_step(table, step_count, **options):
    rows = scan_all(table, **options)
    expected = np.repeat((step_count + np.arange(len(GROUPS))[::-1]) // len(GROUPS), 1000)
    np.testing.assert_array_equal(rows.get("keys", []), GROUPS.ravel()[expected > 0])
    assert (rows.get("weight", 0) == -expected[expected > 0, None]).all(), f"step {step_count}"


def test_a_lookup_sees_whole_steps_and_all_that_were_acknowledged(daemon):
    reader = daemon.connect()
    features = [unpooled(table, GROUPS[0]) for table in tables_of(reader)]
    with trainer(daemon) as steps_until:
        for acknowledged in steps_until(30):
            seen = np.unique(np.hstack(reader.lookup(features, train=False).outputs))
            assert len(seen) == 1
            assert -seen[0] >= (acknowledged + 11) // 12


def test_a_scan_is_one_cut_while_steps_go_on(daemon):
    table = tables_of(daemon.connect())[1]
    with trainer(daemon) as steps_until:
        for acknowledged in steps_until(30):
            rows = scan_all(table)
            if rows:
                step_count = int(rows["stamps"].max())
                assert step_count >= acknowledged
                stamps = step_count - (step_count - 1 - rows["keys"].astype(int) // 1000) % 12
                assert len(stamps) == 1000 * min(step_count, 12)
                np.testing.assert_array_equal(rows["stamps"], stamps)
                assert (rows["weight"] == -((stamps[:, None] + 11) // 12)).all()


def test_snapshots_that_race_steps_and_each_other_are_whole_steps(daemon):
    names = (f"s{index}" for index in itertools.count())
    clients = [daemon.connect(), daemon.connect()]
    taken = {}
    with trainer(daemon) as steps_until, ThreadPoolExecutor(2) as pool:
        for acknowledged in steps_until(30):
            pair = list(itertools.islice(names, 2))
            taken |= zip(pair, pool.map(embcache.Client.snapshot, clients, pair))
            assert min(taken[name] for name in pair) >= acknowledged
    for name in list(taken)[-4:]:
        for table in tables_of(clients[0]):
            assert_at_step(table, taken[name], snapshot=name)


def test_a_commit_that_raced_steps_is_what_a_crash_goes_back_to(daemon):
    for _ in range(2):
        client = daemon.connect()
        with trainer(daemon, embcache.DisconnectedError) as steps_until:
            committed = [client.commit() for _ in steps_until(15)][-1]
            daemon.kill()
        client = daemon.start().connect()
        assert client.step_count == committed
        for table in tables_of(client):
            assert_at_step(table, committed)
            assert len(table) == 1000 * min(committed, 12)


def test_a_restore_that_races_steps_leaves_none_of_them(daemon):
    client = daemon.connect()
    with trainer(daemon) as steps_until:
        step_count = [client.snapshot("s", replace=True) for _ in steps_until(15)][-1]
    for _ in range(3):
        with trainer(daemon, embcache.StaleError) as steps_until:
            for _ in steps_until(5):
                client.stats()
            assert client.restore("s") == step_count
        for table in tables_of(client):
            assert_at_step(table, step_count)


def test_resizes_that_race_steps_and_commits_lose_nothing(daemon):
    client = daemon.connect()
    sizes = itertools.cycle([("8MiB", 0), ("1MiB", "8MiB"), ("3MiB", "1MiB"), ("1MiB", 0)])
    with trainer(daemon) as steps_until, ThreadPoolExecutor(1) as pool:
        for _, (size, host_size) in zip(steps_until(40), sizes):
            commit = pool.submit(client.commit)
            assert "reloaded" in daemon.reload({"cache.size": size, "cache.host_size": host_size})
            commit.result()
    for table in tables_of(client):
        assert_at_step(table, client.step_count)


def test_requests_that_each_fill_the_cache_take_turns_and_lose_no_update(daemon):
    def run(worker):
        client = daemon.connect()
        dim = DIMS[worker % 2]
        random = np.random.default_rng(worker)
        keys = [random.permutation(400_000 // dim)[: 180_000 // dim] for _ in range(3)]
        for part in keys:
            train(client, tables_of(client)[worker % 2], part)
        return np.bincount(np.concatenate(keys), minlength=400_000 // dim)

    with ThreadPoolExecutor(6) as pool:
        trained = list(pool.map(run, range(6)))
    client = daemon.connect()
    assert client.step_count == 18
    for index, table in enumerate(tables_of(client)):
        expected = sum(trained[index::2])
        assert counts(table, np.arange(len(expected))) == expected.tolist()
        assert len(table) == np.count_nonzero(expected)


def test_drops_that_race_requests_fail_those_alone(daemon):
    for doomed in ("table", "model") * 2:
        client = daemon.connect()
        with trainer(daemon, (embcache.NotFoundError, embcache.StaleError)) as steps_until:
            for _ in steps_until(14):
                client.stats()
            tables_of(client)[1].drop() if doomed == "table" else client.drop_model()
        assert_at_step(tables_of(daemon.connect())[1], 0)


def test_passes_that_all_threads_share_move_rows_through_every_tier(make_daemon):
    settings = {"cache.size": "4MiB", "cache.host_size": "4MiB", "server.threads": 4}
    client = make_daemon(settings).connect()
    table = counting_table(client, dim=16, ttl_steps=1000)
    batches = np.random.default_rng(0).integers(300_000, size=(30, 15_000))
    for step in range(-12, len(batches)):
        for ahead in batches[step + 12 : step + 13]:
            client.prefetch([unpooled(table, ahead)])
        if step >= 0:
            train(client, table, batches[step])
        if step % 10 == 9:
            client.commit()
    stats = client.stats()
    assert min(stats[name] for name in ("host_hits", "host_evictions", "rows_read")) > 10_000
    expected = np.bincount(batches.ravel())
    assert counts(table, np.arange(len(expected))) == list(expected)
    assert len(table) == np.count_nonzero(expected)


def test_counts_stay_exact_while_all_that_changes_a_bounded_table_races(daemon, tmp_path):
    """Loads make steps recount the table, and a scan fails if it finds another count than that."""
    client = daemon.connect()
    other = counting_table(client, "other", dim=16)
    train(client, other, GROUPS[0])
    client.export(tmp_path / "rows")
    table = counting_table(client, dim=16, admit_after=2, max_rows=500)
    actions = [
        lambda client, table, keys: train(client, table, keys[:300]),
        lambda client, table, keys: train(client, table, keys[:3]),
        lambda client, table, keys: table.write(keys, np.ones((len(keys), 16))),
        lambda client, table, keys: table.delete(keys[:500]),
        lambda client, table, keys: table.alter(
            max_rows=400 + keys[0] % 200, ttl_steps=keys[1] % 99
        ),
        lambda client, table, keys: table.advance(table.step + 3),
        lambda client, table, keys: client.compact(),
        lambda client, table, keys: client.import_(tmp_path / "rows"),
        lambda client, table, keys: scan_all(table),
    ]
    rounds = [0] * len(actions)
    failed = threading.Event()

    def repeat(number):
        own, random = daemon.connect(), np.random.default_rng(number)
        try:
            while min(rounds) < 6 and not failed.is_set():
                actions[number](own, own.open_table("counts"), random.integers(5000, size=2000))
                rounds[number] += 1
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(len(actions)) as pool:
        list(pool.map(repeat, range(len(actions))))
    train(client, table, [1])
    stats, waiting = client.stats(), table.describe().waiting
    assert (
        stats["rows_admitted"] - stats["rows_expired"] - stats["rows_deleted"] == len(table) + 1000
    )
    table.alter(ttl_steps=100)
    assert (len(table), table.describe().waiting) == (len(scan_all(table)["keys"]), waiting)


def test_restore_ends_a_compaction_that_another_connection_waits_for(daemon):
    client = daemon.connect()
    table = counting_table(client)
    table.write(GROUPS.ravel(), np.ones((GROUPS.size, 64)))
    client.snapshot("whole")
    began = threading.Event()

    def keep_erasing():
        own = daemon.connect()
        for key in itertools.count():
            own.open_table("counts").delete([key])
            began.set()
            own.compact()

    with ThreadPoolExecutor(1) as pool:
        erasing = pool.submit(keep_erasing)
        assert began.wait(60)
        client.restore("whole")
        with pytest.raises(embcache.StaleError):
            erasing.result()
    client.compact()
    assert len(scan_all(table)["keys"]) == GROUPS.size
