"""Seeing who uses the daemon, and ending a client."""

import json
import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness import builds, wire
from harness.daemon import wait_until
from harness.training import counting_table, counts, push_out, train, unpooled
from harness.users import OWNER, STRANGER, acting_as, needs_root, run_as


def embctl(daemon, *arguments, status=0, uid=None):
    prefix = [] if uid is None else run_as(uid)
    command = [*prefix, builds.built("embctl"), "-s", daemon.socket, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "-j" in arguments else done.stdout


@pytest.fixture
def shared(make_daemon):
    """A daemon that every user may reach."""
    daemon = make_daemon({"server.socket_mode": "0666"})
    daemon.folder.chmod(0o755)
    daemon.connect("").close()  # loads the library, which other users may be unable to reach
    return daemon


def test_clients_shows_what_each_holds_and_disconnect_frees_it(daemon):
    hoarder, other = daemon.connect("hoard"), daemon.connect("other")
    table = counting_table(hoarder)
    train(hoarder, table, [1])
    batches = [hoarder.lookup([unpooled(table, [key])]) for key in range(3)]
    first, second = embctl(daemon, "-j", "clients")
    assert (first["model"], first["tickets"]) == ("hoard", len(batches))
    assert (first["pid"], first["uid"]) == (os.getpid(), os.geteuid())
    assert first["buffer_bytes"] > 0 and first["age_seconds"] > first["idle_seconds"] > 0
    assert (second["model"], second["requests"], second["buffer_bytes"]) == ("other", 1, 0)
    heading, line = embctl(daemon, "clients", "-m", "other").splitlines()
    assert heading.split()[:2] == ["CLIENT", "PID"]
    assert line.split()[:2] == [str(second["id"]), str(os.getpid())]

    embctl(daemon, "disconnect", first["id"], status=2)
    assert embctl(daemon, "-j", "disconnect", "-y", first["id"])["model"] == "hoard"
    with pytest.raises(embcache.DisconnectedError):
        hoarder.commit()
    assert [client["id"] for client in embctl(daemon, "-j", "clients")] == [second["id"]]
    assert other.stats()["request_bytes"] == 0
    assert counts(counting_table(daemon.connect("hoard")), [1]) == [1]
    again = embctl(daemon, "-j", "disconnect", "-y", first["id"], status=1)
    assert again["error"]["code"] == "not_found"


def test_a_client_that_waits_for_the_disk_can_be_ended(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    env = {"EMBC_FAULT_STALL": f"write:{stall}"}
    daemon = make_daemon({"cache.size": "1MiB"}, variant="asan", env=env)
    client = daemon.connect()
    stall.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            training = pool.submit(push_out, client, 8)
            daemon.wait_for_log("stalled write")
            embctl(daemon, "disconnect", "-y", embctl(daemon, "-j", "clients")[0]["id"])
            assert isinstance(training.exception(), embcache.DisconnectedError)
        finally:
            stall.unlink()
    overview = daemon.connect("")
    wait_until(lambda: overview.stats()["request_bytes"] == 0, "what it held to be freed")


@needs_root
def test_a_user_sees_and_ends_only_their_own_clients(shared):
    with acting_as(OWNER):
        client = shared.connect()
    (listed,) = embctl(shared, "-j", "clients", uid=OWNER)
    for command in ("clients", "usage"):
        assert embctl(shared, "-j", command, uid=STRANGER) == []
    with acting_as(STRANGER):
        stranger = wire.Wire(shared.socket, "")
    with stranger:
        answers = stranger.ask(
            (wire.Type.END_CLIENT, wire.handle(listed["id"])),
            (wire.Type.CREATE_MODEL, wire.text("m") + struct.pack("<I", OWNER)),
        )
        assert stranger.call(wire.Type.USAGE).body == wire.array([])
    assert [answer.status for answer in answers] == [wire.Status.DENIED] * 2
    assert client.step_count == 0
    embctl(shared, "disconnect", "-y", listed["id"], uid=OWNER)


@needs_root
def test_a_model_that_root_replaces_with_a_backup_keeps_its_owner(shared, tmp_path):
    with acting_as(OWNER):
        client = shared.connect()
    train(client, counting_table(client), [1])
    client.snapshot("s")
    train(client, counting_table(client), [1])
    embctl(shared, "backup", "s", tmp_path / "backup")
    embctl(shared, "restore", "--from", tmp_path / "backup", "--replace", "-y")
    shared.restart()
    assert [model["owner_uid"] for model in embctl(shared, "-j", "models")] == [OWNER]
    with acting_as(OWNER):
        client = shared.connect()
    assert counts(counting_table(client), [1]) == [1]


def test_a_models_status_has_the_daemons_totals_under_their_own_heading(daemon, client):
    own, totals = embctl(daemon, "status", "-m", "default").split("The whole daemon")
    for label in ("\nCache  ", "\nRequests  ", "disk written", "waiting for writes"):
        assert label in totals and label not in own
    assert "hit rate" in own and "hit rate" not in totals


def test_usage_tells_the_cache_and_the_hit_rate_by_model_and_by_table(make_daemon):
    daemon = make_daemon({"cache.size": "1MiB", "cache.host_size": "8MiB"})
    daemon.connect("closed").commit()
    daemon.restart()
    ranker, hog = daemon.connect("ranker"), daemon.connect("hog")
    for _ in range(4):
        train(ranker, counting_table(ranker, "users"), np.arange(100))
    train(ranker, counting_table(ranker, "items", dim=16), np.arange(10))
    tables = {row["name"]: row for row in embctl(daemon, "-j", "usage", "-m", "ranker")}
    assert [tables[name]["cache_bytes"] for name in ("users", "items")] == [100 * 256, 10 * 64]
    assert [tables[name]["hit_rate"] for name in ("users", "items")] == [0.75, 0]
    assert "75.0%" in embctl(daemon, "usage", "-m", "ranker")

    push_out(hog, 3)
    hog.commit()
    models = {row["name"]: row for row in embctl(daemon, "-j", "usage")}
    held = {name: row["cache_bytes"] + row["host_bytes"] for name, row in models.items()}
    assert held == {"closed": 0, "hog": 3 << 20, "ranker": 100 * 256 + 10 * 64}
    assert models["hog"]["disk_bytes"] > 3 << 20 and models["closed"]["hit_rate"] is None
    stats = hog.stats()
    assert stats["model_cache_bytes"] == models["hog"]["cache_bytes"] <= 1 << 20
    assert stats["model_host_bytes"] == models["hog"]["host_bytes"]


def test_a_slow_request_is_logged_with_the_stage_that_held_it_up(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    settings = {"cache.size": "1MiB", "log.slow_request": 0}
    daemon = make_daemon(settings, variant="check", env={"EMBC_FAULT_STALL": f"write:{stall}"})
    client, overview = daemon.connect("ranker"), daemon.connect("")
    push_out(client, 2)
    assert "slow" not in daemon.reload({"log.slow_request": "200ms"}) + daemon.log
    long = overview.stats()["back_pressure_seconds"] + 0.5
    stall.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            training = pool.submit(push_out, client, 8)
            wait_until(lambda: overview.stats()["back_pressure_seconds"] > long, "back pressure")
        finally:
            stall.unlink()
    training.result()
    line = (
        rf'slow lookup of model "ranker" for client \d+ \(process {os.getpid()}\): (\S+) ms; (.*)'
    )
    total, listed = max(re.findall(line, daemon.log), key=lambda match: float(match[0]))
    stages = {name: float(ms) for name, ms in map(str.split, listed.split(", "))}
    assert max(stages, key=stages.get) == "room"
    assert sum(stages.values()) == pytest.approx(float(total), abs=1)
