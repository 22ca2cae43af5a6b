"""Forks, and connections to a snapshot."""

import json
import os
import random
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness import builds
from harness.daemon import wait_until
from harness.training import counting_table, counts, everything, push_out, train, unpooled

KEYS = np.arange(3000)


def folders(daemon):
    return sorted(os.listdir(daemon.store / "models"))


def trained(client, snapshot="one"):
    table = counting_table(client)
    train(client, table, KEYS)
    client.snapshot(snapshot)
    return table


def test_a_reader_keeps_its_rows_whatever_becomes_of_the_snapshot_and_the_model(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB"})
    client = daemon.connect()
    table = trained(client)
    expected, reader = everything(client), daemon.connect(snapshot="one")
    for event in (
        lambda: train(client, table, KEYS),
        lambda: client.snapshot("one", replace=True),
        lambda: client.restore("one"),
        lambda: client.delete_snapshot("one"),
        lambda: [(train(client, table, KEYS), client.commit()) for _ in range(20)],
        client.drop_model,
    ):
        event()
        push_out(daemon.connect("other"), 2)
        assert counts(counting_table(reader), KEYS) == [1] * len(KEYS)
        assert everything(reader) == expected
    assert reader.verify() > 0
    reader.close()
    wait_until(lambda: folders(daemon) == ["other"], "the reader's folder to go")


def test_a_reader_refuses_every_change_and_goes_on(daemon, client, tmp_path):
    trained(client)
    client.export(tmp_path / "rows")
    reader = daemon.connect(snapshot="one")
    table, expected = reader.open_table("counts"), everything(client)
    for change in (
        lambda: train(reader, table, [1]),
        lambda: table.write([1], np.ones((1, 64))),
        lambda: table.delete([1]),
        lambda: table.alter(max_rows=1),
        lambda: table.advance(9),
        lambda: reader.advance(9),
        lambda: reader.table("new", dim=1, optimizer="sgd"),
        lambda: reader.import_(tmp_path / "rows"),
        lambda: reader.snapshot("two"),
        lambda: reader.restore("one"),
        lambda: reader.delete_snapshot("one"),
        table.drop,
        reader.commit,
        reader.compact,
        reader.drop_model,
    ):
        with pytest.raises(embcache.DeniedError, match='"one".* read-only'):
            change()
    assert (reader.lookup([unpooled(table, [1])]).outputs[0] == -1).all()
    reader.export(tmp_path / "again")
    (copy := daemon.connect("copy")).import_(tmp_path / "again")
    assert everything(reader) == everything(client) == everything(copy) == expected
    assert [model.name for model in client.models()] == ["copy", "default"]


def test_what_is_missing_or_taken_is_named_and_leaves_nothing_behind(daemon, client):
    trained(client)
    daemon.connect("closed")
    daemon.restart()
    client = daemon.connect()
    for error, words, call in [
        (embcache.NotFoundError, '"two"', lambda: daemon.connect(snapshot="two")),
        (embcache.NotFoundError, '"nobody"', lambda: daemon.connect("nobody", snapshot="one")),
        (embcache.InvalidError, "snapshot name", lambda: daemon.connect(snapshot="")),
        (embcache.InvalidError, "model name", lambda: daemon.connect("", snapshot="one")),
        (embcache.NotFoundError, '"two"', lambda: client.fork("new", "two")),
        (embcache.InvalidError, "model name", lambda: client.fork("../new", "one")),
        (embcache.ConflictError, '"default"', lambda: client.fork("default", "one")),
        (embcache.ConflictError, '"closed"', lambda: client.fork("closed", "one")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert folders(daemon) == ["closed", "default"]


def test_of_those_who_race_for_a_name_one_gets_it(daemon, client):
    trained(client)

    def fork(client):
        try:
            return client.fork("new", "one") or "won"
        except embcache.ConflictError:
            return "lost"

    with ThreadPoolExecutor(6) as pool:
        assert Counter(pool.map(fork, [daemon.connect() for _ in range(6)])) == dict(won=1, lost=5)
    assert folders(daemon) == ["default", "new"]


def test_a_fork_copies_no_row_and_counts_the_shared_files_in_full(daemon, client):
    trained(client)
    client.fork("new", snapshot="one")
    source, fork = (
        {path.stat().st_ino: path.stat().st_size for path in folder.glob("*.sst")}
        for folder in (daemon.store / "models/default", daemon.store / "models/new")
    )
    assert fork == source and sum(fork.values()) > len(KEYS) * 256
    assert all(model.disk_bytes >= sum(fork.values()) for model in client.models())
    assert everything(daemon.connect("new")) == everything(client)
    assert daemon.connect("new").snapshots() == []


def test_a_readers_files_go_at_a_stop_and_after_a_crash(daemon, client):
    trained(client)
    daemon.connect(snapshot="one")
    assert len(folders(daemon)) == 2
    daemon.stop()
    assert folders(daemon) == ["default"]
    daemon.start()
    daemon.connect(snapshot="one")
    daemon.kill()
    daemon.start()
    assert folders(daemon) == ["default"]


@pytest.mark.parametrize("point", ["fork.linking", "model.drafted", "model.renamed"])
def test_a_crash_leaves_all_of_a_fork_or_none(make_daemon, point):
    daemon = make_daemon(variant="check")
    trained(daemon.connect())
    expected = everything(daemon.connect())
    daemon.restart(env={"EMBC_FAULT_KILL": f"{point}:1"})
    with pytest.raises(embcache.DisconnectedError):
        daemon.connect().fork("new", "one")
    daemon.wait()
    daemon.start(env={})
    assert folders(daemon) == ["default", "new"][: 1 + (point == "model.renamed")]
    assert all(everything(daemon.connect(name)) == expected for name in folders(daemon))


def test_a_family_of_forks_stays_whole_while_files_are_recycled_and_members_go(make_daemon):
    daemon, dice = make_daemon({"cache.size": "1MiB"}), random.Random(0)
    trained(daemon.connect("m0"))
    family = {"m0": np.ones(len(KEYS))}
    for number in range(1, 25):
        name = dice.choice(sorted(family))
        client = daemon.connect(name)
        for _ in range(dice.choice([1, 8])):
            keys = dice.sample(range(len(KEYS)), 2000)
            train(client, counting_table(client), keys)
            family[name][keys] += 1
            client.snapshot("one", replace=True)
        if len(family) < 4:
            client.fork(f"m{number}", "one")
            family[f"m{number}"] = family[name].copy()
        if dice.random() < 0.4:
            client.drop_model()
            del family[name]
        if dice.random() < 0.2:
            daemon.kill()
            daemon.start()
    for name, expected in family.items():
        client = daemon.connect(name)
        assert counts(counting_table(client), KEYS) == expected.tolist()
        client.verify()


def test_embctl_forks_and_reads_a_snapshot(daemon, client):
    def embctl(*arguments):
        command = [builds.built("embctl"), "--socket", daemon.socket, "--json", *arguments]
        return json.loads(subprocess.check_output(command))

    train(client, trained(client), [7, len(KEYS)])
    assert embctl("get", "counts", "7", "--snapshot", "one")[0]["weight"][0] == -1
    assert embctl("tables", "--snapshot", "one")[0]["rows"] == len(KEYS)
    assert embctl("fork", "new", "--snapshot", "one")["fork"] == "new"
    assert embctl("-m", "new", "get", "counts", "7")[0]["weight"][0] == -1
    daemon.connect(snapshot="one")
    assert [c["model"] for c in embctl("clients", "-m", "default")] == ["default", "default@one"]
