"""How rows reach the disk, the store's format, and the space that it takes."""

import fcntl
import os
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import forbid, kept_store, kept_store_2
from harness.daemon import Daemon, StartFailed, wait_until
from harness.disks import disk_bytes, small_disk
from harness.ledger import History, Job
from harness.training import counting_table, counts, train

SMALL = {"cache.size": "1MiB"}


def bytes_through_plain_calls(daemon):
    """The kernel counts read() and write() and their kin here, and not io_uring."""
    counters = dict(re.findall(r"(\w+): (\d+)", Path(f"/proc/{daemon.pid}/io").read_text()))
    return np.array([int(counters["rchar"]), int(counters["wchar"])])


def evict_and_read_back(daemon):
    """Gives the stats, and the bytes that plain calls read and wrote, as shares of the rows'."""
    client = daemon.connect()
    table, keys = counting_table(client, dim=256), np.arange(8192)
    before = bytes_through_plain_calls(daemon)
    for part in np.split(np.tile(keys, 2), 32):
        train(client, table, part)
    assert counts(table, keys) == [2] * len(keys)
    plain, stats = bytes_through_plain_calls(daemon) - before, client.stats()
    assert min(stats["rows_read"], stats["rows_written"]) > len(keys)
    return stats, plain / (1024 * np.array([stats["rows_read"], stats["rows_written"]]))


@pytest.mark.skipif(not forbid.has_io_uring(), reason="this machine forbids io_uring")
def test_evicted_rows_are_written_and_misses_read_through_io_uring(make_daemon):
    stats, plain = evict_and_read_back(make_daemon(SMALL))
    assert stats["io_uring"]
    assert stats["ring_writes"] > 0
    assert stats["ring_reads"] >= stats["rows_read"] // 32
    assert (plain < 0.05).all()


def test_plain_calls_take_over_where_io_uring_is_forbidden(make_daemon):
    daemon = make_daemon(SMALL, prefix=forbid.prefix("io_uring"))
    stats, plain = evict_and_read_back(daemon)
    assert (stats["io_uring"], stats["ring_reads"], stats["ring_writes"]) == (0, 0, 0)
    assert (plain >= 1).all()
    assert "io_uring is not available (Operation not permitted)" in daemon.log


def test_the_page_cache_takes_over_where_direct_io_is_refused(make_daemon):
    daemon = make_daemon(SMALL, prefix=forbid.prefix("direct"))
    stats, _ = evict_and_read_back(daemon)
    assert not stats["direct_io"]
    assert "refuses direct I/O" in daemon.log


@pytest.mark.skipif(os.geteuid() != 0, reason="a loop mount needs root")
@pytest.mark.parametrize(("mode", "direct"), [("ordered", 1), ("journal", 0)])
def test_direct_io_is_reported_only_where_the_page_cache_stays_empty(tmp_path, mode, direct):
    with small_disk(tmp_path / "disk", 2**24, "ext4", f"data={mode}") as disk:
        with Daemon({"storage.path": disk / "store"}) as daemon:
            assert daemon.start().connect().stats()["direct_io"] == direct


def test_a_store_that_another_host_has_locked_is_refused(daemon):
    """Of another host's locks, NFS shows only those on regular files."""
    daemon.stop()
    with (daemon.store / "lock").open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(StartFailed, match="in use by another daemon"):
            daemon.start()


def test_open_scans_stay_within_request_memory(make_daemon):
    daemon = make_daemon({"server.request_memory": "32MiB"})
    client = daemon.connect()
    for number in range(1000):
        counting_table(client, f"t{number}", ttl_steps=10)
    client.snapshot("s")
    scans, before = [client.scan("s")], daemon.resident_bytes()
    with pytest.raises(embcache.LimitError, match="server.request_memory"):
        for _ in range(80):
            scans.append(daemon.connect().scan("s"))
    assert len(scans) > 16
    assert daemon.resident_bytes() - before < (32 + 64) * 2**20  # with the allocator's share
    for scan in scans:
        scan.close()
    wait_until(lambda: client.stats()["request_bytes"] < 4 * 2**20, "the scans' memory")


def stored_evenly(daemon, rows):
    """Even keys have the weight `key`, on disk alone, in several SST files."""
    client, keys = daemon.connect(), np.random.default_rng(0).permutation(rows) * 2
    table = counting_table(client, dim=1)
    for part in np.array_split(keys, 3):
        table.write(part, weight=part[:, None].astype(np.float32))
        client.commit()
    client = daemon.restart().connect()
    return client, counting_table(client, dim=1)


def test_a_row_that_a_guide_names_by_chance_is_not_taken_for_the_key(daemon):
    client, table = stored_evenly(daemon, 200_000)
    keys = np.arange(200_000) * 2 + 1
    assert not table.read(keys[:20_000])["weight"].any()  # brings the hash indexes in
    before = client.stats()["disk_read_bytes"]
    assert not table.read(keys[20_000:])["weight"].any()
    assert client.stats()["disk_read_bytes"] > before, "no tag matched by chance"


def test_rows_are_found_when_their_guides_do_not_fit_in_ram(make_daemon):
    client, table = stored_evenly(make_daemon({"storage.index_size": "1MiB"}), 200_000)
    keys = np.random.default_rng(1).integers(400_000, size=10_000)
    assert (table.read(keys)["weight"][:, 0] == np.where(keys % 2, 0, keys)).all()
    assert 2**19 < client.stats()["index_bytes"] <= 2**20


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def test_a_newer_format_is_refused_untouched(daemon):
    client = daemon.connect()
    train(client, counting_table(client), [1])
    daemon.stop()
    (daemon.store / "format").write_text("embcache store, format 3\n")
    (daemon.store / "models" / ".new-leftover").mkdir()
    before = contents(daemon.store), daemon.store.stat().st_mtime_ns
    with pytest.raises(StartFailed, match="format 3, which is newer than this build's 2"):
        daemon.start()
    assert (contents(daemon.store), daemon.store.stat().st_mtime_ns) == before


def test_the_kept_store_of_format_1_opens_with_every_row(make_daemon):
    daemon = make_daemon(start=False)
    shutil.copytree(kept_store.FOLDER / "store", daemon.store)
    kept_store.check(daemon.start().connect(kept_store.MODEL))


def test_the_kept_store_of_format_2_opens_with_every_row_count_and_deletion(make_daemon, tmp_path):
    daemon = make_daemon(start=False)
    shutil.copytree(kept_store_2.FOLDER / "store", daemon.store)
    kept_store_2.check(daemon.start(), tmp_path)


def test_the_store_is_private_to_the_daemons_user(make_daemon):
    daemon = make_daemon(prefix=["sh", "-c", 'umask 0 && exec "$@"', "sh"])
    client = daemon.connect()
    train(client, counting_table(client), [1])
    client.snapshot("s")
    paths = [daemon.store, *daemon.store.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_a_snapshot_costs_its_dirty_rows_and_not_the_table(daemon):
    client = daemon.connect()
    table = counting_table(client, dim=256)
    train(client, table, np.arange(4096))
    client.snapshot("all")
    before = disk_bytes(daemon.store)
    train(client, table, np.arange(10))
    client.snapshot("more")
    assert before > 4096 * 1024
    assert disk_bytes(daemon.store) - before < 32 * 1024


def test_disk_use_levels_off_with_ever_new_keys_and_expiry(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    ttl, rows, steps = 8, 256, 200
    table, sizes = counting_table(client, dim=256, ttl_steps=ttl), []
    for step in range(steps):
        train(client, table, step * rows + np.arange(rows))
        if step % 20 == 0:
            client.commit()
        sizes.append(disk_bytes(daemon.store))
    # Without expiry this would be 22 times the live rows.
    assert np.median(sizes[-steps // 4 :]) < 12 * ttl * rows * 1024
    recent = np.arange((steps - ttl - 1) * rows, steps * rows)
    assert counts(table, recent) == [0] * rows + [1] * (ttl * rows)


def test_rewriting_the_same_rows_does_not_fill_the_disk(make_daemon):
    daemon = make_daemon(SMALL)
    client, job = daemon.connect(), Job()
    history, tables = History(job), job.tables(client)
    for seed in range(100):
        job.train(client, tables, seed)
        history = history.then(seed)
    assert client.stats()["rows_written"] > 5 * 2 * job.rows
    wait_until(lambda: disk_bytes(daemon.store) < 3 * 3 * 2**20, "compaction")
    history.check(client)


def test_a_copy_made_with_hard_links_is_never_written_over(make_daemon):
    daemon, job = make_daemon(SMALL), Job()
    for seed in range(60):
        if seed in (0, 20):
            client = daemon.connect()
        job.train(client, job.tables(client), seed)
        if seed == 19:
            daemon.stop()
            copy = make_daemon(start=False)
            shutil.copytree(daemon.store, copy.store, copy_function=os.link)
            daemon.start()
        elif seed % 5 == 0:
            client.commit()
    assert any(path.stat().st_nlink == 1 for path in copy.store.rglob("*.sst"))
    History(job, tuple(range(20))).check(copy.start().connect())
