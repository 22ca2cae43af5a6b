"""A model whose newest commit is damaged serves no rows, but can be mended, restored or dropped."""

import re

import pytest

import embcache
from harness.daemon import wait_until
from harness.training import counting_table, counts, train


@pytest.fixture(params=["commit", "run"])
def damaged(make_daemon, request):
    """Key 1 has a count of 1 in the snapshot, and of 2 in the commit, which lacks a file."""
    daemon = make_daemon({"storage.commit_interval": "1s"})
    client = daemon.connect()
    folder = daemon.store / "models" / "default"
    train(client, counting_table(client), [1])
    client.snapshot("good")
    shared = set(folder.glob("*.sst"))
    train(client, counting_table(client), [1])
    daemon.stop()
    run = min(set(folder.glob("*.sst")) - shared)
    path = folder / "commit" if request.param == "commit" else run
    daemon.lost = path, path.read_bytes()
    path.unlink()
    return daemon.start()


def assert_refused(daemon, client):
    for call in (client.tables, client.commit, lambda: counting_table(client)):
        with pytest.raises(embcache.CorruptError, match=re.escape(str(daemon.lost[0]))):
            call()


def test_a_snapshot_can_be_restored_over_a_damaged_commit(damaged):
    client = damaged.connect()
    assert_refused(damaged, client)
    assert [snapshot.name for snapshot in client.snapshots()] == ["good"]
    assert client.restore("good") == 1
    train(client, counting_table(client), [1, 1])
    assert counts(counting_table(damaged.restart().connect()), [1]) == [3]


def test_a_damaged_model_is_left_as_it_is_and_opens_once_mended(damaged):
    with pytest.raises(embcache.NotFoundError):
        damaged.connect().restore("absent")
    client = damaged.restart().connect()
    assert_refused(damaged, client)
    client.close()
    overview = damaged.connect("")
    wait_until(lambda: overview.stats()["connections"] == 1, "the connection to end")
    path, contents = damaged.lost
    path.write_bytes(contents)
    assert counts(counting_table(damaged.connect()), [1]) == [2]


def test_a_damaged_model_can_be_dropped(damaged):
    damaged.connect().drop_model()
    client = damaged.connect()
    assert (client.tables(), client.snapshots()) == ([], [])
