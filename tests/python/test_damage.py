"""Damage in a store with several files in each level. Every reader gives the right rows, or an
error that names the file. `make faults` tries every file."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess

import numpy as np
import pytest

import embcache
from harness import builds
from harness.daemon import wait_until
from harness.disks import disk_bytes
from harness.player import scan_all

EVERY_FILE = os.environ.get("EMBCACHE_FAULT_STRIDE") == "1"
SMALL = {"cache.size": "1MiB"}
ROWS, DIM = 12_000, 32


def table_of(client):
    return client.table("t", dim=DIM, optimizer="sgd", init="zeros")


def write(table, values, keys, value):
    values[keys] = value
    for part in np.array_split(keys, len(keys) // 2000 + 1):
        table.write(part, weight=np.full((len(part), DIM), value, np.float32))


def compact(client):
    """Dropping a table of a small model compacts all of its files."""
    client.table("dropped", dim=1, optimizer="sgd").drop()


def layered_store(daemon):
    """Gives each row's value. There are files in the bottommost level, above it and in level 0."""
    client, values = daemon.connect(), np.zeros(ROWS, np.float32)
    table, random = table_of(client), np.random.default_rng(0)
    write(table, values, random.permutation(ROWS), 1)
    compact(client)
    for value in range(2, 21):
        write(table, values, random.choice(ROWS, 250, replace=False), value)
        client.commit()
    daemon.stop()
    return values


def flip(path, at):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 4]), at)


def check_rows(rows, values):
    assert np.array_equal(np.asarray(rows["keys"]), np.arange(ROWS))
    assert np.array_equal(rows["weight"], np.repeat(values[:, None], DIM, 1))


def by_lookup(daemon, client, values):
    for keys in np.split(np.arange(ROWS), 6):
        feature = embcache.Feature(table_of(client), keys, None, pooling="none")
        assert (client.lookup([feature], train=False).outputs[0] == values[keys, None]).all()


def by_scan(daemon, client, values):
    check_rows(scan_all(table_of(client)), values)


def by_export(daemon, client, values):
    """A backup is a whole export."""
    folder = daemon.folder / "export"
    shutil.rmtree(folder, ignore_errors=True)
    client.export(folder)
    with daemon.connect("copy") as copy:
        copy.import_(folder)
        check_rows(scan_all(table_of(copy)), values)
        copy.drop_model()


def by_compaction(daemon, client, values):
    compact(client)
    by_scan(daemon, client, values)


def test_every_reader_gives_the_right_rows_or_names_the_damaged_file(make_daemon):
    daemon = make_daemon(SMALL)
    values = layered_store(daemon)
    whole = shutil.copytree(daemon.store, daemon.folder / "whole")
    files = sorted((daemon.store / "models" / "default").glob("*.sst"))
    assert len(files) > 12
    refusals = dict.fromkeys([by_lookup, by_scan, by_export, by_compaction], 0)
    for number, path in enumerate(files if EVERY_FILE else files[1::4]):
        size = path.stat().st_size
        for at in (100, size // 2) if EVERY_FILE or number == 0 else (100,):
            flip(path, at)
            client = daemon.start().connect()
            with pytest.raises(embcache.CorruptError, match=path.name):
                client.verify()
            for reader in refusals:
                try:
                    reader(daemon, client, values)
                except embcache.CorruptError as error:
                    assert str(path) in str(error)
                    refusals[reader] += 1
            daemon.kill()
            shutil.rmtree(daemon.store)
            shutil.copytree(whole, daemon.store)
    assert all(refusals.values())


def test_a_portable_checkpoint_of_a_damaged_store_fails(make_daemon, tmp_path):
    if not EVERY_FILE:
        pytest.skip("`make faults` runs this, since importing torch is slow")
    import embcache.torch

    daemon = make_daemon(SMALL)
    layered_store(daemon)
    client = daemon.start().connect()
    module = embcache.torch.Embedding(table_of(client))
    checkpoints = embcache.torch.Checkpoints(tmp_path, module)
    checkpoints.save(portable=True)
    path = sorted((daemon.store / "models" / "default").glob("*.sst"), key=os.path.getsize)[-2]
    flip(path, 100)
    with pytest.raises(embcache.CorruptError, match=path.name):
        checkpoints.save(portable=True)


def test_compaction_goes_round_a_damaged_file_and_says_so(make_daemon):
    daemon = make_daemon(SMALL | {"metrics.listen": "127.0.0.1:0"})
    client, values = daemon.connect(), np.zeros(ROWS, np.float32)
    table, random = table_of(client), np.random.default_rng(0)
    write(table, values, random.permutation(ROWS), 1)
    compact(client)
    client.commit()
    folder, live = daemon.store / "models" / "default", client.stats()["live_bytes"]
    daemon.stop()
    path = sorted(folder.glob("*.sst"), key=os.path.getsize)[-2]
    flip(path, 5000)
    notify = str(daemon.folder / "notify")
    start = len(daemon.log)
    client = daemon.start(env={"NOTIFY_SOCKET": notify}).connect()
    table, unread = table_of(client), []
    for keys in np.split(np.arange(ROWS), 24):
        try:
            table.read(keys)
        except embcache.CorruptError:
            unread = keys
    keys = np.setdiff1d(np.arange(ROWS), unread)
    for value in range(2, 27 if EVERY_FILE else 14):
        write(table, values, random.permutation(keys), value)
        client.commit()
    assert disk_bytes(folder) < 9 * live
    assert all((table.read(k)["weight"] == value).all() for k in np.array_split(keys, 6))
    assert client.stats()["failed_compactions"] > 0
    assert f"{path.name} is damaged" in client.stats()["trouble"]
    port = daemon.wait_for_log(r"metrics at http://127.0.0.1:(\d+)/", start)[1]
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as server:
        server.request("GET", "/metrics")
        assert f'file="{path.name}"}} 1' in server.getresponse().read().decode()
    command = [builds.built("embctl"), "--socket", daemon.socket, "status"]
    assert path.name in subprocess.run(command, capture_output=True, text=True).stdout
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(notify)  # only now, since one that nobody reads would block the daemon
        systemd.settimeout(60)
        while path.name not in systemd.recv(4096).decode():
            pass
    flip(path, 5000)

    def mended():
        write(table, values, random.permutation(keys), 27)
        client.commit()
        return not client.stats()["trouble"]

    wait_until(mended, "the compaction to be tried again")
    by_scan(daemon, client, values)


def test_a_damaged_snapshot_keeps_its_files_until_a_good_copy_is_back(make_daemon):
    daemon = make_daemon(SMALL)
    client, values = daemon.connect(), np.zeros(ROWS, np.float32)
    write(table_of(client), values, np.arange(ROWS), 1)
    client.snapshot("s")
    daemon.stop()
    path = daemon.store / "models" / "default" / "s.snapshot"
    flip(path, 100)
    client = daemon.start().connect()
    for value in range(2, 5):
        write(table_of(client), values.copy(), np.arange(ROWS), value)
        compact(client)
        client.commit()
    with pytest.raises(embcache.CorruptError, match=path.name):
        client.restore("s")
    flip(path, 100)
    client.restore("s")
    by_scan(daemon, client, values)
