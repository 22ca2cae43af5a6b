"""Commits, snapshots and restores, as a client sees them."""

import os
import signal

import numpy as np
import pytest

import embcache
from harness.daemon import wait_until
from harness.training import counting_table, counts, everything, ones, push_out, train, unpooled


def crash(daemon):
    daemon.kill()
    return daemon.start().connect()


@pytest.mark.parametrize("host_size", [0, "1MiB"])
def test_a_crash_goes_back_to_the_commit_though_newer_rows_reached_the_disk(make_daemon, host_size):
    daemon = make_daemon({"cache.size": "1MiB", "cache.host_size": host_size})
    client = daemon.connect()
    push_out(client)
    client.commit()
    committed = everything(client)
    push_out(client)
    train(client, counting_table(client, "declared since"), [1])
    assert everything(crash(daemon)) == committed


def test_commits_happen_on_the_interval(make_daemon):
    daemon = make_daemon({"storage.commit_interval": "1s"})
    client = daemon.connect()
    for step in (1, 2):
        train(client, counting_table(client), [1])
        wait_until(lambda s=step: client.stats()["committed_step_count"] == s, "a commit")
    assert counts(counting_table(crash(daemon)), [1]) == [2]


def test_changes_other_than_steps_are_committed_too(daemon):
    counting_table(daemon.connect(), dim=1)
    table = daemon.restart().connect().open_table("counts")
    table.write(np.array([1]), weight=np.full((1, 1), -5, np.float32))
    table = daemon.restart().connect().open_table("counts")
    assert counts(table, [1]) == [5]
    table.drop()
    assert daemon.restart().connect().tables() == []


def test_snapshots_are_kept_until_deleted(daemon, client):
    for name in ("z", "a", "m"):
        train(client, counting_table(client), [1])
        client.snapshot(name)
    client.delete_snapshot("a")
    client = crash(daemon)
    assert [(s.name, s.step_count) for s in client.snapshots()] == [("z", 1), ("m", 3)]
    assert client.step_count == 3
    client.delete_snapshot("m")
    for call in (client.restore, client.delete_snapshot):
        with pytest.raises(embcache.NotFoundError, match='"m"'):
            call("m")
    assert counts(counting_table(crash(daemon)), [1]) == [3]


def test_a_name_in_use_is_refused_unless_replaced(client):
    table = counting_table(client)
    client.snapshot("s")
    train(client, table, [1])
    with pytest.raises(embcache.ConflictError, match='"s"'):
        client.snapshot("s")
    assert [snapshot.step_count for snapshot in client.snapshots()] == [0]
    client.snapshot("s", replace=True)
    train(client, table, [1])
    assert client.restore("s") == 1
    assert counts(table, [1]) == [1]


def test_a_restore_is_itself_a_commit_and_keeps_later_snapshots(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB"})
    client = daemon.connect()
    states = {}
    for name in ("early", "late"):
        push_out(client, 2)
        client.snapshot(name)
        states[name] = everything(client)
    for name in ("early", "late", "early"):
        push_out(client, 2)
        client.restore(name)
        assert everything(client) == states[name]
        client = crash(daemon)
        assert everything(client) == states[name]


def test_a_restore_ends_tickets_and_newer_tables_and_other_connections(daemon, client):
    table = counting_table(client)
    client.snapshot("s")
    newer = counting_table(client, "newer")
    train(client, newer, [1])
    batch = client.lookup([unpooled(table, [1])])
    other, bystander = daemon.connect(), daemon.connect("bystander")
    theirs = counting_table(other)
    train(bystander, counting_table(bystander), [1])
    held = bystander.lookup([unpooled(counting_table(bystander), [1])])
    client.restore("s")

    with pytest.raises(embcache.Error, match="ticket"):
        client.step([(batch, ones(batch))], lr=1.0)
    counting_table(client, "newest", dim=8)
    with pytest.raises(embcache.NotFoundError):
        newer.read(np.array([1]))
    for _ in range(2):
        with pytest.raises(embcache.StaleError, match="restored"):
            other.lookup([unpooled(theirs, [1])])
    assert counts(counting_table(client, "newer", dim=3), [1]) == [0]
    bystander.step([(held, ones(held))], lr=1.0)
    assert counts(counting_table(bystander), [1]) == [2]


def test_a_refused_restore_disturbs_nothing(daemon, client):
    other = daemon.connect()
    batch = client.lookup([unpooled(counting_table(client), [1])])
    with pytest.raises(embcache.NotFoundError):
        client.restore("absent")
    client.step([(batch, ones(batch))], lr=1.0)
    assert other.step_count == 1


def test_a_restore_brings_a_dropped_table_back(client):
    train(client, counting_table(client), [1])
    client.snapshot("s")
    counting_table(client).drop()
    train(client, counting_table(client, dim=5), [1, 1])
    client.commit()
    client.restore("s")
    assert counts(counting_table(client), [1]) == [1]


def test_a_prefetch_from_before_a_restore_gives_no_newer_rows(client):
    table = counting_table(client)
    client.snapshot("s")
    train(client, table, [1, 2])
    client.prefetch([unpooled(table, [1, 2])])
    client.restore("s")
    assert not client.lookup([unpooled(table, [1, 2])]).outputs[0].any()


def test_a_client_does_not_carry_on_across_a_restart(daemon, client):
    table = counting_table(client)
    daemon.restart()
    for _ in range(2):
        with pytest.raises(embcache.DisconnectedError):
            train(client, table, [1])


def test_after_a_timeout_the_step_count_tells_whether_the_step_was_applied(daemon):
    daemon.connect().close()  # making a model may take longer
    client = daemon.connect(timeout=2.0)
    batch = client.lookup([unpooled(counting_table(client), [1])])
    gradients = client.empty((1, 64))
    gradients[:] = 1
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        with pytest.raises(embcache.TimeoutError):
            client.step([(batch, [gradients])], lr=1.0)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    with pytest.raises(embcache.DisconnectedError):
        client.tables()
    again = daemon.connect()
    step_count = again.step_count
    wait_until(lambda: again.stats()["connections"] == 1, "the dead connection to go")
    assert counts(counting_table(again), [1]) == [step_count] == [again.step_count]
