"""The daemon's life: its command line, reloads, its stop, and what it tells systemd."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness import builds
from harness.daemon import PATIENCE_S, StartFailed, wait_until
from harness.training import counting_table, counts, push_out, train, unpooled
from harness.users import OWNER, acting_as, needs_root, run_as

MIB = 1 << 20


def embcached(*arguments, prefix=(), **options):
    command = [*prefix, builds.built("embcached"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def checked(*arguments, **options):
    """The settings that --check-config prints."""
    run = embcached("--check-config", *arguments, **options)
    assert run.returncode == 0, run.stderr
    return dict(re.findall(r"^([\w.]+) = (.*)$", run.stdout, re.MULTILINE))


# ---- The command line ----


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "Usage: embcached"),
        (["--version"], 0, f"embcached {embcache.__version__}"),
        (["--conf1g"], 2, "--help"),
        (["embcached.toml"], 2, "a file follows --config"),
        (["--config", "/nonexistent/e.toml"], 1, "/nonexistent/e.toml: No such file"),
        (["--config", "/"], 1, "Is a directory"),
        (["--config", "/dev/zero"], 1, "64 KiB at most"),
        (["--set", "cache.size"], 1, "KEY=VALUE"),
        (["--set", "cache.szie=1g"], 1, 'did you mean "cache.size"'),
        (["--set", "cache.size=900TiB"], 1, "cache.size is 900 TiB, but"),
        (["--set", "cache.device=cuda:200"], 1, "(?i)cuda"),
    ],
)
def test_the_exit_status_and_message_tell_what_is_wrong(arguments, status, message):
    run = embcached("--check-config", *arguments)
    assert run.returncode == status
    assert re.search(message, run.stderr if status else run.stdout)


def test_check_config_touches_nothing_and_prints_a_config_that_reads_back(make_daemon, tmp_path):
    daemon = make_daemon({"cache.size": "1.5 gb", "cache.host_size": "8g"}, start=False)
    before = set(daemon.folder.iterdir())
    arguments = ["--config", daemon.config_path, "--set", "cache.host_size=64 MiB"]
    settings = checked(*arguments)
    assert (settings["cache.size"], settings["cache.host_size"]) == ("1500000000", '"64MiB"')
    assert set(daemon.folder.iterdir()) == before
    printed = embcached("--check-config", *arguments).stdout
    (tmp_path / "printed.toml").write_text(printed)
    assert checked("--config", tmp_path / "printed.toml") == settings
    *parts, total = map(int, re.findall(r"\((\d+) bytes\)", printed))
    assert parts[:2] == [1_500_000_000, 64 * MIB] and sum(parts) <= total <= sum(parts) + 128 * MIB


def test_the_packaged_file_and_the_manuals_have_every_key_with_its_default():
    packaged = builds.ROOT / "configs/embcached.toml"
    settings = checked("--config", packaged)
    paths = {key: settings[key] for key in ("server.socket", "storage.path")}
    assert settings == checked(env={"HOME": "/nonexistent"}) | paths
    assert len(re.findall(r"^\w+ = ", packaged.read_text(), re.MULTILINE)) == len(settings)
    page = (builds.ROOT / "configs/man/embcached.toml.5").read_text().replace("\\(dq", '"')
    manual = (builds.ROOT / "docs/configuration.md").read_text()
    for key, default in settings.items():
        assert f'.BR {key} " = {default}' in page
        assert f"| `{key}` | `{default}` |" in manual


@needs_root
def test_an_ordinary_user_needs_no_file_and_clients_find_the_socket(make_daemon, monkeypatch):
    daemon = make_daemon(start=False)
    home = daemon.folder
    os.chown(home, OWNER, OWNER)
    user = {"prefix": run_as(OWNER), "env": {"PATH": os.environ["PATH"]}}
    assert "HOME is not set" in embcached("--check-config", **user).stderr
    user["env"]["HOME"] = str(home)
    assert checked(**user)["server.socket"] == f'"{home}/.local/state/embcached/embcached.sock"'
    user["env"]["XDG_RUNTIME_DIR"] = f"{home}/run"
    settings = checked(**user)
    assert settings["server.socket"] == f'"{home}/run/embcached/embcached.sock"'
    assert settings["storage.path"] == f'"{home}/.local/share/embcached"'

    daemon.prefix, daemon.env = run_as(OWNER), user["env"] | {"XDG_DATA_HOME": None}
    daemon.start(dict.fromkeys(daemon.settings), wait=False).wait_for_log("is listening")
    embcache.connect(f"{home}/run/embcached/embcached.sock", "").close()
    monkeypatch.delenv("EMBCACHE_SOCKET")
    monkeypatch.setenv("XDG_RUNTIME_DIR", f"{home}/run")
    with acting_as(OWNER), embcache.connect() as client:
        client.commit()
    assert (home / ".local/share/embcached/models/default").is_dir()


# ---- Reloads ----


def test_reloads_resize_both_tiers_under_load_and_change_no_result(make_daemon):
    daemon = make_daemon({"cache.size": "2MiB", "storage.write_buffer_size": "2MiB"})
    client, overview = daemon.connect(), daemon.connect("")
    table, expected, stop = counting_table(client), np.zeros(20_000), threading.Event()

    def keep_training():
        random = np.random.default_rng(0)
        while not stop.is_set():
            keys = random.integers(len(expected), size=2000)
            train(client, table, keys)
            np.add.at(expected, keys, 1)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            for size, host_size in [(16, 0), (1, 8), (4, 2), (1, 0), (3, 16)]:
                goal = table.step + 10
                wait_until(lambda goal=goal: table.step > goal or training.done(), "more steps")
                sizes = {"cache.size": size * MIB, "cache.host_size": host_size * MIB}
                assert "reloaded" in daemon.reload(sizes)
                stats = overview.stats()
                assert (stats["cache_bytes"], stats["host_bytes"]) == tuple(sizes.values())
                assert stats["cache_used_bytes"] <= stats["cache_bytes"]
        finally:
            stop.set()
    training.result()
    assert counts(table, np.arange(len(expected))) == expected.tolist()
    assert stats["rows_read"] > 0 and stats["host_hits"] > 0


def test_shrinking_gives_the_memory_back(make_daemon):
    daemon = make_daemon({"cache.size": "128MiB"})
    client = daemon.connect()
    client.lookup([unpooled(counting_table(client, dim=1024), np.arange(30_000))], train=False)
    client.close()
    overview = daemon.connect("")
    wait_until(lambda: overview.stats()["request_bytes"] == 0, "its buffers to go")
    before = daemon.resident_bytes()
    daemon.reload({"cache.size": "4MiB"})
    assert daemon.resident_bytes() < before - 64 * MIB


def test_a_reload_applies_the_other_live_keys(daemon, client):
    train(client, counting_table(client), [1])
    changes = {"server.request_memory": "1g", "storage.commit_interval": "10ms"}
    daemon.reload(changes | {"log.level": "error"})
    assert client.stats()["request_limit_bytes"] == 1 << 30
    wait_until(lambda: client.stats()["committed_step_count"] == 1, "a commit")
    assert daemon.connect("quiet").step_count == 0 and "quiet" not in daemon.log


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cache.host_szie = 0", r'embcached.toml:\d+: unknown key.*did you mean "cache.host_size"'),
        ("cache.host_size = 8 GiB", r"embcached.toml:\d+: not valid TOML"),
        ('cache.host_size = "900TiB"', "host_size"),
        (None, "cannot read.*No such file"),
    ],
)
def test_a_bad_file_leaves_the_old_config_running(daemon, client, line, message):
    daemon.configure({"cache.size": "4MiB"})
    if line:
        daemon.config_path.write_text(daemon.config_path.read_text() + line)
    else:
        daemon.config_path.unlink()
    assert re.search(f"reload failed, and the old config stays: .*{message}", daemon.reload())
    assert client.stats()["cache_bytes"] == 16 * MIB
    assert "reloaded" in daemon.reload({"cache.size": "8MiB"})
    assert client.stats()["cache_bytes"] == 8 * MIB


def test_keys_that_need_a_restart_are_named_and_the_rest_applied(daemon, client):
    elsewhere = daemon.folder / "elsewhere"
    changes = {"server.threads": 1, "storage.path": elsewhere, "cache.size": "4MiB"}
    for _ in range(2):
        assert "server.threads, storage.path needs a restart" in daemon.reload(changes)
    assert (client.stats()["threads"], client.stats()["cache_bytes"]) == (2, 4 * MIB)
    assert not elsewhere.exists()


def test_a_config_from_a_pipe_is_not_taken_for_an_empty_one(make_daemon):
    piped = ["bash", "-c", 'exec "$0" --config <(cat "$2")']
    daemon = make_daemon(prefix=piped)
    assert "not a regular file" in daemon.reload()
    assert daemon.connect().stats()["cache_bytes"] == 16 * MIB


@pytest.mark.parametrize("then_stop", [False, True])
def test_signals_during_a_slow_reload_wait_for_it(make_daemon, tmp_path, then_stop):
    stall = tmp_path / "stall"
    settings = {"storage.write_buffer_size": "1MiB"}
    daemon = make_daemon(settings, variant="asan", env={"EMBC_FAULT_STALL": f"write:{stall}"})
    client = daemon.connect()
    push_out(client, 12)
    stall.touch()
    try:
        daemon.reload({"cache.size": "1MiB"}, until="stalled write")
        daemon.configure({"cache.size": "2MiB"})
        daemon.process.send_signal(signal.SIGHUP)
        if then_stop:
            daemon.process.terminate()
            daemon.wait_for_log("stopping")
        assert "reloaded" not in daemon.log
    finally:
        stall.unlink()
    if then_stop:
        assert daemon.wait() == 0
        client = daemon.start().connect()
    wait_until(lambda: client.stats()["cache_bytes"] == 2 * MIB, "the newest file")
    assert set(counts(client.open_table("filler"), np.arange(0, 12 * 1024, 13))) == {1}


# ---- Stopping ----


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_commits_however_many_signals_follow(daemon, client, stop):
    train(client, counting_table(client), [1])
    daemon.process.send_signal(stop)
    while daemon.running:
        for number in (stop, signal.SIGHUP):
            daemon.process.send_signal(number)
    assert daemon.wait() == 0
    assert daemon.start().connect().step_count == 1


def test_a_stop_whose_commit_fails_exits_with_1(make_daemon, tmp_path):
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_WHILE": f"write:{tmp_path}/full"})
    client = daemon.connect()
    train(client, counting_table(client), [1])
    (tmp_path / "full").touch()
    daemon.stop(expect=1)
    assert "a commit failed" in daemon.log


# ---- systemd ----


class Manager:
    """systemd's side of the notify socket."""

    def __init__(self, daemon):
        path = str(daemon.folder / "notify")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(path)
        self.heard = []
        self.taken = 0
        daemon.env |= {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": 80_000}
        self.listener = threading.Thread(target=self._listen)
        self.listener.start()

    def _listen(self):
        while message := self.socket.recv(4096):
            self.heard.append(dict(line.split("=", 1) for line in message.decode().splitlines()))

    def expect(self, name):
        """The next message that sets `name`."""
        while True:
            wait_until(lambda: len(self.heard) > self.taken, name)
            self.taken += 1
            if name in self.heard[self.taken - 1]:
                return self.heard[self.taken - 1]

    def skip_heard(self):
        self.taken = len(self.heard)

    def is_silent(self):
        """For many periods of the watchdog."""
        count = len(self.heard)
        time.sleep(0.4)
        return len(self.heard) == count

    def close(self):
        self.socket.shutdown(socket.SHUT_RD)
        self.listener.join()
        self.socket.close()


@pytest.fixture
def managed(make_daemon):
    managers = []

    def make(settings=None, **options):
        daemon = make_daemon(settings, start=False, **options)
        managers.append(Manager(daemon))
        return daemon, managers[-1]

    yield make
    for manager in managers:
        manager.close()


def test_systemd_hears_of_the_start_the_watchdog_reloads_and_the_stop(managed):
    daemon, systemd = managed()
    daemon.start(wait=False)
    assert systemd.expect("READY") == {"READY": "1", "STATUS": "serving"}
    client = daemon.connect()
    train(client, counting_table(client), [1])
    for _ in range(3):
        assert systemd.expect("WATCHDOG") == {"WATCHDOG": "1"}

    for size, status in [("4MiB", "serving"), ("4\nSTOPPING=1", "reload failed")]:
        daemon.configure({"cache.size": size})
        sent_us = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        reloading = systemd.expect("RELOADING")
        assert sent_us <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        ready = systemd.expect("READY")
        assert ready["STATUS"].startswith(status) and "STOPPING" not in ready
        assert client.stats()["cache_bytes"] == 4 * MIB

    daemon.stop()
    assert systemd.expect("STOPPING")["STATUS"] == "committing"


@pytest.mark.parametrize("key", ["cache.size", "storage.path", "server.socket"])
def test_a_failed_start_is_never_ready_and_says_why(managed, key):
    daemon, systemd = managed(variant="asan")
    with pytest.raises(StartFailed) as failure:
        daemon.start({key: f"{daemon.config_path}/x"})
    assert failure.value.returncode == 1
    assert "embcached.toml/x" in systemd.expect("STATUS")["STATUS"]
    assert not any("READY" in message for message in systemd.heard)


def test_the_watchdog_goes_unfed_while_work_is_stuck(managed, tmp_path):
    stall = tmp_path / "stall"
    daemon, systemd = managed(variant="check", env={"EMBC_FAULT_STALL": f"sync:{stall}"})
    client, overview = daemon.start().connect(), daemon.connect("")
    train(client, counting_table(client), [1])
    stall.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            commit = pool.submit(client.commit)
            daemon.wait_for_log("stalled sync")
            wait_until(systemd.is_silent, "the watchdog to go unfed", 30)
            daemon.wait_for_log(r'commit \(model "default"\) waits for the disk')
            assert overview.stats()["connections"] == 2, "the loop itself runs"
            systemd.skip_heard()
        finally:
            stall.unlink()
    assert commit.result() == 1
    systemd.expect("WATCHDOG")


def test_the_watchdog_is_fed_on_a_full_disk_as_a_kill_would_lose_steps(managed, tmp_path):
    full = tmp_path / "full"
    options = {"variant": "check", "env": {"EMBC_FAULT_WHILE": f"write:{full}"}}
    daemon, systemd = managed({"cache.size": "1MiB", "storage.commit_interval": "50ms"}, **options)
    client = daemon.start().connect()
    full.touch()
    try:
        with pytest.raises(embcache.StorageError):
            push_out(client, 8)
        systemd.skip_heard()
        for _ in range(10):
            systemd.expect("WATCHDOG")
    finally:
        full.unlink()
    wait_until(lambda: not client.stats()["storage_failing"], "the disk to recover")


def test_a_long_last_commit_asks_for_more_time_only_while_it_gets_on(managed, tmp_path):
    stall = tmp_path / "stall"
    daemon, systemd = managed(variant="check", env={"EMBC_FAULT_STALL": f"sync:{stall}"})
    push_out(daemon.start().connect(), 4)
    stall.touch()
    try:
        daemon.process.terminate()
        assert int(systemd.expect("STOPPING")["EXTEND_TIMEOUT_USEC"]) > 0
        assert int(systemd.expect("EXTEND_TIMEOUT_USEC")["EXTEND_TIMEOUT_USEC"]) > 0
        daemon.wait_for_log("stalled sync")
        wait_until(systemd.is_silent, "the extensions to end", 30)
    finally:
        stall.unlink()
    assert daemon.wait() == 0


def test_lines_carry_priorities_in_the_journal_and_times_elsewhere(make_daemon):
    daemon = make_daemon(start=False)
    log = daemon.log_path.stat()
    daemon.start(env={"JOURNAL_STREAM": f"{log.st_dev}:{log.st_ino}"}).wait_for_log("is listening")
    assert daemon.reload({"server.threads": 1}).startswith("<4>a change to server.threads")
    forged = daemon.reload({"log.level": "\n<0>\x1b[2J"})
    assert re.fullmatch(r"<3>reload failed.*\\x0a<0>\\x1b\[2J.*\n", forged)
    assert re.search("^<6>embcached .* is listening", daemon.log, re.MULTILINE)
    daemon.restart({"log.level": "info"}, env={"JOURNAL_STREAM": "1:1"})
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ reloaded", daemon.reload().splitlines()[-1])
