"""An import is atomic. test_files.py has what it reads."""

import itertools
import os
import signal
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import embcache
from harness import wire
from harness.daemon import StartFailed, wait_until
from harness.disks import disk_bytes
from harness.player import scan_all
from harness.training import counting_table, counts, everything, ones, train, unpooled

# Its batches have 256 KiB, so a few MiB of rows make a bulk load.
SMALL = {"cache.size": "1MiB", "server.request_memory": "8MiB"}
STRIDE = int(os.environ.get("EMBCACHE_FAULT_STRIDE", "0"))


def rows_file(path, keys, value, dim=64):
    """A file that gives a counting table these counts."""
    keys = np.asarray(keys, np.int64)
    weight = np.broadcast_to(-np.float32(value).reshape(-1, 1), (len(keys), dim))
    save_file({"keys": keys, "weight": weight.copy()}, path)
    return path


def held(table):
    rows = scan_all(table)
    assert len(table) == len(rows["keys"])
    return dict(zip(rows["keys"].tolist(), (-rows["weight"][:, 0]).tolist(), strict=True))


@pytest.mark.parametrize("host_size", [0, "1MiB"])
@pytest.mark.parametrize("size", [300, 12_000])
def test_imports_and_steps_take_turns_on_rows_in_every_tier(make_daemon, tmp_path, host_size, size):
    daemon = make_daemon(SMALL | {"cache.host_size": host_size})
    client, random, expected = daemon.connect(), np.random.default_rng(size), {}
    table = counting_table(client)
    for turn in range(3):
        for keys in random.choice(50_000, (4, 2000), replace=False):
            train(client, table, keys)
            expected |= {key: expected.get(key, 0) + 1 for key in keys.tolist()}
        files = []
        for part in range(2):
            keys = np.r_[keys[:100], random.choice(50_000, size, replace=False)]
            keys = random.permutation(np.unique(keys)) if turn % 2 else np.unique(keys)
            files.append(rows_file(tmp_path / str(part), keys, keys % 7 + 10 * turn + part))
            expected |= {key: key % 7 + 10 * turn + part for key in keys.tolist()}
        client.import_(files, table=table)
        assert counts(table, list(expected)[::-5]) == list(expected.values())[::-5]
        assert len(table) == len(expected)
    daemon.restart()
    assert held(daemon.connect().open_table("counts")) == expected
    assert "format 1" in (daemon.store / "format").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.emulator)])
def test_lookups_see_all_of_an_import_or_none(make_daemon, tmp_path, device):
    settings = {"cache.size": "1MiB", "cache.host_size": "1MiB", "cache.device": device}
    daemon = make_daemon(settings, variant="check" if device == "cuda" else None)
    source, importer, keys = daemon.connect("source"), daemon.connect(), np.arange(6000)
    for value in range(2):
        for name in "ab":
            counting_table(source, name).write(keys, np.full((len(keys), 64), value))
        source.export(tmp_path / str(value))
    importer.import_(tmp_path / "0")
    seen_by, done = ([], []), threading.Event()

    def look(seed):
        seen = seen_by[seed]
        client, random = daemon.connect(), np.random.default_rng(seed)
        tables = [client.open_table(name) for name in "ab"]
        batches = ([unpooled(t, random.choice(keys, 400)) for t in tables] for _ in iter(int, 1))
        ahead = next(batches)
        while not done.is_set():
            features, ahead = ahead, next(batches)
            client.prefetch(ahead)
            seen.append(np.unique(client.lookup(features, train=False).outputs).tolist())
            seen.append(np.unique(tables[0].read(keys[::3])["weight"]).tolist())

    threads = [threading.Thread(target=look, args=(seed,)) for seed in range(2)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 8):
            importer.import_(tmp_path / str(turn % 2), replace=turn % 3 == 0)
            for seen in seen_by:
                begun = len(seen) + 1
                wait_until(lambda seen=seen, begun=begun: len(seen) > begun, "a lookup")
                assert seen[begun] == [turn % 2]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert all(len(values) == 1 for seen in seen_by for values in seen)


def test_steps_during_an_import_are_neither_lost_nor_miscounted(make_daemon, tmp_path):
    daemon = make_daemon(SMALL)
    trainer, importer = daemon.connect(), daemon.connect()
    table, steps = counting_table(trainer), iter(range(10**6))
    path = rows_file(tmp_path / "f", range(0, 20_000, 2), 5)

    def step(_):
        number = next(steps)
        train(trainer, table, [2 * number, 2 * number + 1])
        assert counts(table, [2 * number]) == [1]

    importer.import_(path, table="counts", progress=step)
    trained = {2 * number + 1: 1 for number in range(next(steps))}
    assert len(trained) > 3
    assert held(table) == dict.fromkeys(range(0, 20_000, 2), 5) | trained


@pytest.mark.parametrize("replace", [False, True])
def test_tickets_and_prefetches_go_on_with_the_imported_rows(daemon, client, tmp_path, replace):
    table = counting_table(client)
    train(client, table, [1, 2, 3])
    batch = client.lookup([unpooled(table, [1, 3, 4])])
    client.prefetch([unpooled(table, [2, 3])])
    path = rows_file(tmp_path / "f", [1, 2, 4], 7)
    daemon.connect().import_(path, table="counts", replace=replace)
    kept = 0 if replace else 1
    assert (-client.lookup([unpooled(table, [2, 3])]).outputs[0][:, 0]).tolist() == [7, kept]
    client.step([(batch, ones(batch))], lr=1.0)
    assert held(table) == {1: 8, 2: 7, 3: kept + 1, 4: 8}


def test_rows_that_an_import_leaves_alone_stay_cached(client, tmp_path):
    table = counting_table(client)
    train(client, table, range(5000))
    client.import_(rows_file(tmp_path / "f", range(100), 3), table=table)
    before = client.stats()["rows_read"]
    assert counts(table, range(5000)) == [3] * 100 + [1] * 4900
    assert 100 <= client.stats()["rows_read"] - before < 120


def test_imported_rows_expire_by_their_stamps_and_the_count_follows(daemon, client, tmp_path):
    copy = daemon.connect("copy")
    ours, theirs = (counting_table(each, ttl_steps=4) for each in (client, copy))
    for key in range(6):
        train(client, ours, [key])
    for keys in ([3], [10], [11], [2, 12]):
        train(copy, theirs, keys)
    client.export(tmp_path)
    copy.import_(tmp_path)
    for keys in ({2, 3, 4, 5, 11, 12}, {3, 4, 5, 12}, {4, 5}):
        assert set(held(theirs)) == keys
        theirs.advance(theirs.step + 1)


def test_replace_makes_the_model_equal_to_the_export(daemon, client, tmp_path):
    train(client, counting_table(client, "same"), [1, 2])
    train(client, client.table("changed", dim=3, optimizer="adam"), [1])
    train(client, counting_table(client, "new"), [9])
    client.export(tmp_path / "all")
    client.export(tmp_path / "one", tables=["same"])
    client.export(tmp_path / "recent", since=1)
    copy = daemon.connect("copy")
    same, changed, gone = (counting_table(copy, name) for name in ("same", "changed", "gone"))
    for table in (same, same, changed, gone, gone):
        train(copy, table, range(2, 9000))
    before = everything(copy)
    for part in (tmp_path / "recent", next((tmp_path / "all").glob("same*"))):
        with pytest.raises(embcache.InvalidError, match="only a full export"):
            copy.import_(part, replace=True)
    assert everything(copy) == before
    copy.import_(tmp_path / "one", replace=True)
    assert everything(copy) == before | {"same": everything(client)["same"]}
    daemon.connect("copy").import_(tmp_path / "all", replace=True)
    assert everything(copy) == everything(client)
    assert counts(same, [1, 2, 3]) == [1, 1, 0]
    for table in (changed, gone):
        with pytest.raises(embcache.NotFoundError):
            table.read([1])
    copy.commit()
    assert copy.stats()["live_bytes"] == client.stats()["live_bytes"]
    wait_until(lambda: copy.stats()["disk_bytes"] < 100_000, "the old rows to leave the disk")
    daemon.restart()
    assert everything(daemon.connect("copy")) == everything(daemon.connect())


def test_two_imports_may_declare_one_table_at_the_same_time(daemon, client, tmp_path):
    files = [rows_file(tmp_path / str(key), [key], key) for key in (1, 2)]
    other, once = daemon.connect(), threading.Lock()

    def overtake(now):
        if now.phase == "importing" and once.acquire(False):
            other.import_(files[1], table="t", optimizer="sgd")

    client.import_(files[0], table="t", optimizer="sgd", progress=overtake)
    assert held(client.open_table("t")) == {1: 1, 2: 2}


def test_a_bulk_load_is_written_once(make_daemon, tmp_path):
    client = make_daemon(SMALL).connect()
    train(client, counting_table(client, "other"), [1])
    save_file({"weight": (weight := np.ones((40_000, 128), np.float32))}, tmp_path / "f")
    client.import_(tmp_path / "f", table="t", optimizer="rowwise_adagrad")
    client.commit()
    stats = client.stats()
    assert stats["pending_compaction_bytes"] < weight.nbytes / 100
    assert weight.nbytes < stats["disk_written_bytes"] < 1.2 * weight.nbytes
    assert stats["disk_read_bytes"] < weight.nbytes


def test_a_client_that_dies_changes_nothing_and_its_files_go(make_daemon, tmp_path):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    train(client, counting_table(client), [1])
    before = everything(client)
    program = """if True:
        import os, sys, embcache
        die = lambda now: now.phase == "importing" and now.rows > 15_000 and os.kill(os.getpid(), 9)
        embcache.connect(sys.argv[1]).import_(sys.argv[2], table="counts", progress=die)
    """
    path = rows_file(tmp_path / "f", range(20_000), 2)
    died = subprocess.run([sys.executable, "-c", program, daemon.socket, path], check=False)
    assert died.returncode == -signal.SIGKILL
    assert client.stats()["disk_written_bytes"] > 2**21
    wait_until(lambda: client.stats()["disk_bytes"] < 2**18, "the staged files to go")
    assert everything(client) == before
    client.import_(path, table="counts")
    assert len(client.open_table("counts")) == 20_000


@pytest.mark.parametrize("event", ["restore", "drop_model", "drop_table", "stop"])
def test_an_import_ends_cleanly_when_its_model_changes_under_it(make_daemon, tmp_path, event):
    daemon = make_daemon(SMALL)
    client, once = daemon.connect(), threading.Lock()
    train(client, table := counting_table(client), [1])
    client.snapshot("s")
    deed, failure = {
        "restore": (lambda: client.restore("s"), embcache.StaleError),
        "drop_model": (client.drop_model, embcache.StaleError),
        "drop_table": (table.drop, embcache.NotFoundError),
        "stop": (daemon.restart, embcache.DisconnectedError),
    }[event]

    def meddle(now):
        if now.phase == "importing" and now.rows > 5000 and once.acquire(False):
            deed()

    path = rows_file(tmp_path / "f", range(10_000), 2)
    with pytest.raises(failure):
        daemon.connect().import_(path, table="counts", progress=meddle)
    assert [info.rows for info in daemon.connect().tables()] == ([] if "drop" in event else [1])


def test_an_import_beyond_the_models_limit_is_refused_and_training_goes_on(make_daemon, tmp_path):
    daemon = make_daemon(SMALL | {"storage.model_limit": "12MiB"})
    client = daemon.connect()
    train(client, table := counting_table(client), [1])
    with pytest.raises(embcache.LimitError, match="storage.model_limit"):
        client.import_(rows_file(tmp_path / "f", range(50_000), 2), table=table)
    assert disk_bytes(daemon.store / "models") < 12 * 2**20
    client.import_(rows_file(tmp_path / "f", range(2, 8000), 2), table=table)
    train(client, table, [1])
    client.commit()
    assert held(table) == dict.fromkeys(range(1, 8000), 2)


def test_imports_never_fail_on_a_disk_of_the_stated_size(make_daemon, tmp_path):
    rows, random = 12_000, np.random.default_rng(0)
    live = rows * (256 * 4 + 52)
    client = make_daemon(SMALL | {"storage.model_limit": 3 * live + 2**23 + live}).connect()
    table, expected = counting_table(client, dim=256), np.zeros(rows)
    for turn in range(8):
        size = rows if turn % 6 in (0, 5) else random.integers(1, rows // 2)
        keys = np.sort(random.choice(rows, size, replace=False))
        path = rows_file(tmp_path / "f", keys, turn, dim=256)
        client.import_(path, table=table, replace=turn % 6 == 0)
        client.commit()
        expected[keys] = turn
    assert held(table) == dict(enumerate(expected))


def test_a_stage_that_is_misused_is_refused_and_changes_nothing(daemon, client):
    open_stage, stage_table, stage_rows, switch, close_stage = range(42, 47)
    train(client, counting_table(client), [1])
    before = everything(client)
    with wire.Wire(daemon.socket) as raw:
        keys, good, bad = (raw.share(a) for a in ([1], np.ones(64, "f"), np.full(64, np.inf, "f")))

        def table(stage, action=0, dim=64):
            spec = struct.pack("<5IdQdQ", dim, 0, 0, 0, 2, 0.01, 0, 0.0, 0)
            head = struct.pack("<QI", stage, action) + wire.text("counts") + spec
            return stage_table, head + bytes(4 + 8 + 4 + 1 + 8)

        def refuses(why, kind, body):
            with pytest.raises(wire.Refused, match=why):
                raw.call(kind, body)

        stage, *_, last = (raw.call(open_stage).handle for _ in range(8))
        refuses("8 imports", open_stage, b"")
        raw.call(close_stage, wire.handle(last))
        refuses("no stage", *table(last))
        refuses("none of those", *table(stage, action=9))
        refuses("has dim 64", *table(stage, dim=8))
        refuses("no table 0", stage_rows, wire.rows(0, keys, good, stage + 1))
        raw.call(*table(stage))
        refuses("staged already", *table(stage))
        raw.call(stage_rows, wire.rows(0, keys, good, stage))
        refuses("finite", stage_rows, wire.rows(0, keys, bad, stage))
        refuses("has failed", switch, wire.handle(stage) + bytes(8 + 2 + 8))
        assert everything(client) == before


@pytest.fixture
def two_states(make_daemon, tmp_path):
    """A stopped daemon with a committed model, and what that is before and after an import."""
    daemon = make_daemon(SMALL, variant="check")
    source, client = daemon.connect("source"), daemon.connect()
    for each, first in ((source, 1000), (client, 0)):
        counting_table(each).write(range(first, first + 7000), np.full((7000, 64), first))
        train(each, counting_table(each, str(first)), [first])
    source.export(tmp_path)
    source.close()
    client.compact()
    client.snapshot("before")
    states = [everything(client)]
    client.import_(tmp_path)
    states.append(everything(client))
    client.restore("before")
    daemon.stop()
    return daemon, *states


def test_a_crash_leaves_all_of_an_import_or_none(two_states, tmp_path):
    daemon, before, after = two_states
    for point, state in {
        "stage.written:2": before,
        "stage.prepared:1": before,
        "import_switched:1": before,
        "commit.written:1": before,
        "commit_unacknowledged:1": after,
    }.items():
        client = daemon.start(env={"EMBC_FAULT_KILL": point}).connect()
        with pytest.raises(embcache.DisconnectedError):
            client.import_(tmp_path)
            client.commit()
        assert daemon.wait() == -signal.SIGKILL
        assert everything(daemon.start().connect()) == state
        daemon.stop()


@pytest.mark.parametrize(("kind", "stride"), [("alloc", 37), ("read", 53), ("write", 5)])
def test_failing_the_nth_operation_of_an_import_changes_nothing(two_states, tmp_path, kind, stride):
    daemon, before, after = two_states
    refusals = 0
    for nth in itertools.count(1, STRIDE or stride):
        start, client, state = len(daemon.log), None, before
        try:
            client = daemon.start(env={"EMBC_FAULT_FAIL": f"{kind}:{nth}"}).connect()
            client.import_(tmp_path)
            state = after
        except (embcache.Error, StartFailed):
            refusals += client is not None
        if f"fault: {kind}" not in daemon.log[start:]:
            break
        if client:
            client.close()
            assert everything(daemon.connect()) == state
        if daemon.running:
            daemon.kill()
    daemon.kill()
    assert refusals and state == after
