"""What leaves the disk: rows after compact(), and all that a bounded table has let go.

`make levelling` runs the last test at ten times its length.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.daemon import wait_until
from harness.disks import disk_bytes
from harness.training import counting_table, counts, train, unpooled

SMALL = {"cache.size": "1MiB", "cache.host_size": "1MiB"}
DIM = 64
LENGTH = int(os.environ.get("EMBCACHE_LEVELLING", 1))


def write_marked(table, keys, **options):
    """Each row is full of one value, which no other row or part of a file has."""
    keys = np.asarray(keys)
    table.write(keys, np.repeat(2**23 + keys[:, None], DIM, axis=1), **options)


def marked_keys_on_disk(daemon):
    """Searches every file of the store for two marks in a row, at any offset."""
    found = set()
    for path in daemon.store.rglob("*"):
        try:
            content = b"" if path.is_dir() else path.read_bytes()
        except FileNotFoundError:  # a compaction has moved its rows
            return marked_keys_on_disk(daemon)
        for offset in range(4 if len(content) > 4 else 0):
            words = np.frombuffer(content, np.uint32, (len(content) - offset) // 4, offset)
            marks = words[1:][(words[1:] == words[:-1]) & (words[1:] >> 16 == 0x4B00)]
            found |= set(np.unique(marks & 0xFFFF).tolist())
    return found


def marked_table(client, keys, name="t", **options):
    """Its rows have older versions in several files, and newer ones in both tiers."""
    table = counting_table(client, name, DIM, **options)
    for seed in range(3):
        write_marked(table, np.random.default_rng(seed).permutation(keys))
        client.commit()
    write_marked(table, keys[::3])
    return table


def test_no_file_has_a_deleted_row_after_compact(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    keys = np.arange(20_000)
    table = marked_table(client, keys)
    table.delete(keys[::2])
    client.commit()
    assert marked_keys_on_disk(daemon) & set(keys[::2]), "the search must be able to find them"
    assert client.compact() == 0
    assert marked_keys_on_disk(daemon) == set(keys[1::2])

    table.delete([1])  # this one is in a file that has nothing else to lose
    client.compact()
    daemon.kill()
    assert marked_keys_on_disk(daemon) == set(keys[3::2])
    assert len(daemon.start().connect().open_table("t")) == 9999


def test_no_file_has_an_expired_or_dropped_row_after_compact(make_daemon):
    daemon = make_daemon(SMALL)
    client = daemon.connect()
    bounded = marked_table(client, np.arange(6000), "bounded", max_rows=2000)
    train(client, bounded, [-1])
    marked_table(client, np.arange(10_000, 11_000), "dropped").drop()
    # Its first group of stamps has expired only in part.
    aged = counting_table(client, "aged", DIM, ttl_steps=10_240)
    aged.advance(10)
    write_marked(aged, range(20_000, 20_010), stamps=range(10))
    aged.advance(10_244)
    client.compact()
    kept = np.flatnonzero(counts(bounded, range(6000)))
    assert 1800 <= len(kept) < 2000
    assert marked_keys_on_disk(daemon) == {*kept, *range(20_005, 20_010)}


def test_only_a_snapshot_a_fork_or_an_open_scan_keeps_deleted_rows(daemon, client):
    table = marked_table(client, np.arange(100))
    client.snapshot("s")
    client.fork("other", snapshot="s")
    scan = client.scan()
    table.delete(range(50))
    for let_go in (lambda: client.delete_snapshot("s"), daemon.connect("other").drop_model):
        let_go()
        client.compact()
        assert marked_keys_on_disk(daemon) == set(range(100))
    assert sum(len(rows["keys"]) for rows in scan.rows("t")) == 100
    scan.close()
    client.compact()
    assert marked_keys_on_disk(daemon) == set(range(50, 100))


def test_compact_outwaits_a_reader_that_was_closed_while_it_read(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_STALL": f"read:{stall}"})
    client = daemon.connect()
    table = marked_table(client, np.arange(100))
    client.snapshot("s")
    reader = daemon.connect(snapshot="s")
    client.delete_snapshot("s")
    table.delete(range(50))
    client.compact()
    assert marked_keys_on_disk(daemon) == set(range(100))

    stall.touch()
    reader.prefetch([unpooled(reader.open_table("t"), range(100))])
    daemon.wait_for_log("stalled read in embc-reader")
    reader.close()
    release = threading.Timer(0.5, stall.unlink)
    release.start()
    client.compact()
    found = marked_keys_on_disk(daemon)
    release.join()
    assert found == set(range(50, 100))


def test_training_goes_on_through_compact_and_a_recount(make_daemon):
    daemon = make_daemon(SMALL)
    client, stop = daemon.connect(), threading.Event()
    table = marked_table(client, np.arange(8000))
    trained = counting_table(client, "trained", 256)

    def keep_training():
        own, steps = daemon.connect(), 0
        while steps % 20 or not stop.is_set():
            train(own, own.open_table("trained"), steps % 20 * 300 + np.arange(300))
            steps += 1
        return steps // 20

    with ThreadPoolExecutor(2) as threads:
        trainers = [threads.submit(keep_training) for _ in range(2)]
        try:
            wait_until(lambda: len(trained) == 6000, "a pass over the rows")
            for first in range(0, 3000, 1000):
                table.delete(range(first, first + 1000))
                trained.alter(max_rows=10_000 - first, ttl_steps=1000 - first // 1000)
                client.compact()
        finally:
            stop.set()
    passes = sum(trainer.result() for trainer in trainers)
    assert (len(trained), set(counts(trained, range(6000)))) == (6000, {passes})
    daemon.stop()
    assert marked_keys_on_disk(daemon) == set(range(3000, 8000))


def test_compact_fails_if_it_cannot_read_a_file(daemon, client):
    table = marked_table(client, np.arange(5000))
    client.compact()
    table.delete(range(0, 5000, 10))
    path = max(daemon.store.rglob("*.sst"), key=lambda path: path.stat().st_size)
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(b"damage")
    for _ in range(2):
        with pytest.raises(embcache.Error, match=f"cannot compact.*{path.name}"):
            client.compact()


@pytest.mark.parametrize("pause", [0, 1])
def test_deleted_rows_leave_the_disk_without_compact(daemon, client, pause):
    table = counting_table(client, dim=1024)
    keys = np.random.default_rng(0).permutation(4000)
    table.write(keys, np.ones((4000, 1024)))
    client.compact()
    table.delete(keys[100:])
    time.sleep(pause)  # in which the reclaimer finds nothing to free yet
    client.commit()
    wait_until(lambda: disk_bytes(daemon.store) < 4 * client.stats()["live_bytes"], "compaction")


@pytest.mark.parametrize("way", ["max_rows", "admit_after", "delete"])
@pytest.mark.parametrize("limited", [False, True] if LENGTH > 1 else [False])
def test_disk_and_ram_level_off_with_ever_new_keys(make_daemon, way, limited):
    """The limit is the stated need, with which no step may fail."""
    rows, batch, steps = 10_000, 2000, 200 * LENGTH
    absences = {"max_rows": 0, "admit_after": rows, "delete": 100_000}[way]
    live_bytes = rows * (4 * DIM + 52) + absences * 60
    daemon = make_daemon(SMALL | {"storage.model_limit": limited * (3 * live_bytes + 8 * 2**20)})
    client = daemon.connect()
    options = {"max_rows": rows, "admit_after": 1 + (way == "admit_after")}
    table = counting_table(client, dim=DIM, **({} if way == "delete" else options))

    def keys_of(step, count=batch):
        return (step * batch + np.arange(count)) * 2654435761 % 2**48

    disk, ram = [], []
    for step in range(steps):
        train(client, table, np.r_[keys_of(step), keys_of(step - 1, batch // 2)])
        if way == "delete":
            table.delete(keys_of(step - rows // batch))
        if step % 10 == 9:
            client.commit()
        disk.append(client.stats()["disk_bytes"])
        ram.append(daemon.resident_bytes())
    assert rows // 2 < len(table) <= rows
    assert client.stats()["live_bytes"] <= live_bytes
    # A short run's first half may see no lag in compaction. Keeping all rows would take twice this.
    roomy = (4.5 * live_bytes + 16 * 2**20) / 1024 if LENGTH == 1 else 0
    for name, samples, slack, floor in (("disk", disk, 1.5, roomy), ("RAM", ram, 1.25, 0)):
        peaks = [max(quarter) >> 10 for quarter in np.array_split(samples, 4)]
        print(f"{way}: the most KiB of {name} in each quarter: {[int(peak) for peak in peaks]}")
        assert peaks[3] <= max(slack * max(peaks[:2]), floor)
