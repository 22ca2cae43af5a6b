"""embctl, under ASan and UBSan, against a real daemon."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import embcache
from harness import builds
from harness.daemon import PATIENCE_S, SANITIZER_REPORT, wait_until
from harness.training import counting_table, counts, everything, push_out, train, unpooled

HOSTILE = "a\x1b[2J\n\x9b\u202e界"
SHOWN = "a\\x1b[2J\\x0a\\x9b\\u{202e}界"


def embctl(*arguments, status=0, prefix=(), **options):
    command = [*prefix, builds.built("embctl", "asan"), *map(str, arguments)]
    defaults = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    done = subprocess.run(command, **{**defaults, **options}, text=True, timeout=PATIENCE_S)
    assert not SANITIZER_REPORT.search(done.stderr or ""), done.stderr
    assert done.returncode == status, done.stderr
    return done


def answer(*arguments, **options):
    return json.loads(embctl("--json", *arguments, **options).stdout)


@contextlib.contextmanager
def running(*arguments, **options):
    command = [builds.built("embctl", "asan"), *map(str, arguments)]
    # A shell's background job inherits an ignored SIGINT, which embctl would respect.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def on_a_terminal(*arguments, typed="", status=0):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal:
        with running(*arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            terminal.write(typed.encode())
            shown = b""
            with contextlib.suppress(OSError):  # which is how a terminal ends
                while more := terminal.read(4096):
                    shown += more
            assert process.wait() == status, shown
    return shown.decode()


@pytest.fixture
def daemon(make_daemon, monkeypatch):
    daemon = make_daemon({"cache.size": "1MiB"})
    monkeypatch.setenv("EMBCACHE_SOCKET", daemon.socket)
    return daemon


@pytest.mark.skipif(not shutil.which("man"), reason="man is not installed")
def test_the_help_the_man_page_and_the_docs_have_every_command_and_option():
    overview = embctl("--help").stdout
    commands = re.findall(r"^  ([a-z]+) ", overview, re.M)
    helps = [embctl(command, "--help").stdout for command in commands]
    options = set(re.findall(r"--[a-z-]+", "".join(helps)))
    assert len(commands) >= 14 and {"--watch", "--since", "--json"} < options
    assert embctl("help", commands[0]).stdout == helps[0]
    man = ["man", "--warnings", "-l", builds.ROOT / "configs/man/embctl.1"]
    page = subprocess.run(
        man, capture_output=True, text=True, env={**os.environ, "MANWIDTH": "999"}
    )
    assert page.stderr == ""
    for text in (page.stdout, (builds.ROOT / "docs/embctl.md").read_text()):
        assert [word for word in [*commands, *options] if word not in text] == []
    assert embctl("--version").stdout == f"embctl {embcache.__version__}\n"


def test_delete_alter_and_compact_are_durable_and_refuse_bad_input(daemon, client, tmp_path):
    def ask(*arguments, **options):
        return embctl("-s", daemon.socket, *arguments, **options)

    train(client, counting_table(client, "t"), range(-5, 5))
    keys = tmp_path / "keys.txt"
    for content, message in ((b"1\nid\n", "line 2"), ("1".encode("utf-16"), "UTF-8")):
        keys.write_bytes(content)
        assert message in ask("delete", "t", "--keys", keys, "-y", status=1).stderr
    assert "--yes" in ask("delete", "t", 1, status=2).stderr
    assert "--keys" in ask("delete", "t", status=2).stderr
    assert "--admit-after" in ask("alter", "t", "--admit-after", 0, status=2).stderr
    assert len(client.open_table("t")) == 10

    keys.write_bytes("\ufeff2\r\n\r\n -3 \r\n0x4".encode())
    ask("delete", "t", -1, 99, "--keys", keys, "-y")
    client.open_table("t").write(embcache.key_of(["zoë ", "7"]), np.ones((2, 64)))
    assert "changed at step 1" in ask("get", "t", "--text", "7").stdout
    ask("delete", "t", "--text", "7", "--keys", "-", "-y", stdin=None, input="zoë \r\n")
    assert len(client.open_table("t")) == 6
    ask("alter", "t", "--max-rows", 50, "--ttl-steps", 7, "--admit-after", 2)
    ask("alter", "t", "--ttl-steps", "none")
    daemon.kill()
    daemon.start()
    assert "at step 1." in ask("compact").stdout
    table = daemon.connect().open_table("t")
    assert counts(table, range(-5, 5)) == [1, 1, 0, 1, 0, 1, 1, 0, 1, 0]
    assert (table.spec.max_rows, table.spec.ttl_steps, table.spec.admit_after) == (50, 0, 2)


def test_delete_passes_over_no_string_id_in_silence(daemon, client, tmp_path):
    def delete(content, *flags, **options):
        (path := tmp_path / "ids.txt").write_bytes(content)
        arguments = "delete", "t", "--text", "--keys", path, "-y", *flags
        return embctl("-s", daemon.socket, *arguments, **options)

    table = counting_table(client, "t")
    train(client, table, embcache.key_of(["ann", "zoë", "bob", "eve"]))
    assert "line 2: it is not UTF-8" in delete("ann\nzoë\n".encode("cp1252"), status=1).stderr
    assert len(table) == 4
    assert "Deleted 2 of the 3 keys" in delete('ann\rzoë\r"bob"\r'.encode()).stdout
    report = json.loads(delete(b"ann\nbob", "--json").stdout)
    assert (report["keys"], report["deleted"], len(table)) == (2, 1, 1)


def test_wrong_usage_exits_with_2_and_names_the_cause():
    for line, message in {
        "": "a command is needed",
        "stats": 'no command "stats"',
        "status --wach": "no option --wach",
        "status -qx": "no option -qx",
        "status --socket": "--socket needs a value",
        "status extra": 'no use for "extra"',
        "status --since 1": "does not take --since",
        "status --timeout 0": "seconds above 0",
        "tables --model=": "needs a name",
        "get t": "needs TABLE KEY",
        "get t 1.5": 'not "1.5"',
        "get t 18446744073709551616": "64-bit",
        "get t -9223372036854775809": "64-bit",
        "export out --since -1": "whole number",
        "restore": "either a snapshot or --from",
        "restore a --from b": "either a snapshot or --from",
        "publish f --every 5x": "time in ms, s, m or h",
        "publish f --shard 0/2": "needs --every-steps",
        "publish f --shard 2/2 --every-steps 1": "takes I/N",
        "disconnect me": "a number from embctl clients",
        "drop row 1": "model, table or snapshot",
        "drop model a --model b": "two models",
        "import f --optimizer lion": "one of sgd, adagrad",
    }.items():
        done = embctl(*line.split(), status=2)
        assert message in done.stderr and "--help" in done.stderr and not done.stdout


def test_an_absent_or_silent_daemon_exits_with_3(daemon, tmp_path):
    error = answer("status", "-s", tmp_path / "none", status=3)["error"]
    assert error["code"] == "disconnected" and str(tmp_path / "none") in error["message"]
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        assert answer("models", "--timeout", 0.2, status=3)["error"]["code"] == "timeout"
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def test_a_failure_exits_with_1_and_creates_no_model(daemon, tmp_path):
    (tmp_path / "bad").write_text("not a tensor in sight")
    for line in (
        ["tables"],
        ["status", "-m", "typo"],
        ["export", tmp_path / "out"],
        ["import", tmp_path / "bad", "-t", "t"],
        ["restore", "--from", tmp_path],
    ):
        assert embctl(*line, status=1).stderr.startswith("embctl: ")
    assert answer("models") == [] and not (tmp_path / "out").exists()
    with open("/dev/full", "w") as full:
        assert "No space left" in embctl("models", stdout=full, status=1).stderr


def test_status_shows_the_counters_and_watch_follows_them(daemon, client):
    table = counting_table(client)
    for _ in range(4):
        train(client, table, range(1000))
    model, whole = answer("status", "-m", "default"), answer("status")
    assert (model["model"], model["step_count"], model["hits"]) == ("default", 4, 3000)
    assert (whole["model"], whole["cache_bytes"], whole["misses"]) == (None, 2**20, 1000)
    text = embctl("status", "-m", "default").stdout
    assert re.search(r"hit rate +75.0%\n", text) and "of 1 MiB, 1,000 rows" in text
    assert embctl("status", "-w", "--count", 3, "--interval", 0.01).stdout.count(" NOW\n") == 2
    client.snapshot("four")
    with running("status", "-wjm", "default", "--interval=0.01", stdout=subprocess.PIPE) as watch:
        samples = (json.loads(line)["step_count"] for line in watch.stdout)
        assert next(samples) == 4
        train(client, table, [1])
        assert 5 in samples
        client.restore("four")
        assert 4 in samples
        watch.send_signal(signal.SIGINT)
        watch.communicate()
        assert watch.returncode == -signal.SIGINT


def test_lists_agree_with_the_library_and_names_stay_text(daemon):
    client = daemon.connect("ranker")
    table = client.table(HOSTILE, dim=3, optimizer="adam", init_scale=1 / 3, seed=-2, ttl_steps=9)
    counting_table(client, "b")
    train(client, table, range(1234))
    assert answer("snapshot", "first", "-m", "ranker")["step_count"] == 1
    listed = {info["name"]: info for info in answer("-m", "ranker", "tables")}
    assert listed[HOSTILE] == {**asdict(table.describe()), "seed": -2, "max_rows": None}
    lines = embctl("-m", "ranker", "tables").stdout.splitlines()
    assert sorted(lines[1:]) == [
        f"{SHOWN}  1,234     1    3  adam       fp32   fp32     9",
        f"b{' ' * len(SHOWN)}      0     0   64  sgd        fp32   fp32     -",
    ]
    train(other := daemon.connect(), counting_table(other, max_rows=70, admit_after=2), [1, 2, 3])
    assert [line.split()[-3:] for line in embctl("tables").stdout.splitlines()] == [
        ["MAX_ROWS", "ADMIT_AFTER", "WAITING"],
        ["70", "2", "3"],
    ]
    other.drop_model()
    assert SHOWN + "?" in embctl("get", HOSTILE + "?", 1, "-m", "ranker", status=1).stderr
    assert "\\xff" in answer("verify", os.fsdecode(b"\xff"), status=1)["error"]["message"]
    (model,) = answer("models")
    assert (model["name"], model["owner_uid"]) == ("ranker", os.getuid())
    (snapshot,) = answer("snapshots", "-m", "ranker")
    assert snapshot["created"] == f"{client.snapshots()[0].created:%Y-%m-%dT%H:%M:%SZ}"
    assert re.search(r"\nfirst +1  20", embctl("snapshots", "-m", "ranker").stdout)


def test_get_prints_exact_rows_for_keys_of_any_spelling(client):
    table = client.table("t", dim=3, optimizer="partial_rowwise_adam")
    train(client, table, [-12, 10])
    rows = answer("get", "t", -12, 2**64 - 12, "0xA", "010", 3, "--state")
    assert [(r["key"], r["stamp"]) for r in rows] == [(-12, 1)] * 2 + [(10, 1)] * 2 + [(3, None)]
    for name, values in table.read([-12, -12, 10, 10, 3]).items():
        assert np.float32([row[name] for row in rows]).tolist() == values.tolist()
    text = embctl("get", "t", 10, 3).stdout
    assert "changed at step 1" in text and "does not exist" in text and "exp_avg" not in text
    assert f"{rows[2]['weight'][0]:g}" in text


def test_commit_and_drop_are_durable(daemon, client):
    train(client, counting_table(client), [1])
    counting_table(client, "unwanted")
    assert embctl("commit").stdout == 'Committed model "default" at step 1.\n'
    daemon.kill()
    daemon.start()
    assert embctl("drop", "table", "unwanted", "--yes", "--quiet").stdout == ""
    daemon.kill()
    daemon.start()
    assert [(table["name"], table["rows"]) for table in answer("tables")] == [("counts", 1)]


def test_what_cannot_be_undone_is_asked_about_first(daemon, client):
    train(client, counting_table(client), [1])
    embctl("snapshot", "one")
    assert answer("snapshot", "one", status=1)["error"]["code"] == "conflict"
    embctl("snapshot", "one", "--replace")
    train(client, counting_table(client), [1])
    before = everything(client)
    for line in ("restore one", "drop snapshot one", "drop table counts", "drop model default"):
        assert "add --yes" in embctl(*line.split(), status=2).stderr
        assert "Go on? [y/N]" in on_a_terminal(*line.split(), typed="\n", status=1)
    assert everything(client) == before and len(client.snapshots()) == 1
    on_a_terminal("restore", "one", typed="y\n")
    assert counts(counting_table(daemon.connect()), [1]) == [1]
    embctl("drop", "snapshot", "one", "-y")
    assert answer("snapshots") == []
    embctl("drop", "model", "default", "-y")
    assert answer("models") == []


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


def test_verify_names_a_damaged_file(daemon, client):
    push_out(client)
    client.commit()
    assert answer("verify")["bytes"] > 4 * 2**20
    daemon.stop()  # which leaves only the files of the commit
    largest = max(daemon.store.rglob("*.sst"), key=lambda path: path.stat().st_size)
    flip_a_bit(largest)
    daemon.start()
    error = answer("verify", status=1)["error"]
    assert error["code"] == "corrupt" and largest.name in error["message"]


def test_a_backup_restores_its_snapshot_in_another_daemon(make_daemon, client, tmp_path):
    table = client.table(HOSTILE, dim=64, optimizer="adam", dtype="bf16")
    for first in range(0, 4000, 1000):
        train(client, table, range(first, first + 1000))
    client.snapshot("night")
    then = everything(client)
    train(client, table, [1])
    made = answer("backup", "night", tmp_path, "--shard-mib", 1)
    assert (made["rows"], made["step_count"], made["whole"]) == (4000, 4, True)
    assert answer("verify", tmp_path, "--socket", tmp_path / "none") == made
    other = make_daemon()
    assert answer("restore", "--from", tmp_path, "-s", other.socket, "-m", "new") == made
    other.kill()
    restored = other.start().connect("new")
    assert everything(restored) == then
    assert [(s.name, s.step_count) for s in restored.snapshots()] == [("night", 4)]


def test_only_a_sound_and_whole_backup_replaces_a_model(daemon, client, tmp_path):
    train(client, counting_table(client), range(100))
    then = everything(client)
    for name, options in {"good": [], "damaged": [], "part": ["--since", 1]}.items():
        embctl("export", tmp_path / name, *options)
    flip_a_bit(next((tmp_path / "damaged").glob("*.safetensors")))
    train(client, counting_table(client, "newer"), [1])
    now = everything(client)
    assert "--replace" in embctl("restore", "--from", tmp_path / "good", status=1).stderr
    embctl("restore", "--replace", "--from", tmp_path / "good", status=2)
    replace = "restore", "--replace", "--yes", "--from"
    assert "checksum" in embctl(*replace, tmp_path / "damaged", status=1).stderr
    assert "no backup" in embctl(*replace, tmp_path / "part", status=1).stderr
    embctl("verify", tmp_path / "damaged", status=1)
    assert everything(client) == now
    embctl(*replace, tmp_path / "good")
    assert everything(daemon.connect()) == then


def test_a_replaced_model_loses_its_snapshots_and_its_trainers_notice(daemon, client, tmp_path):
    train(client, table := counting_table(client), [1])
    client.snapshot("kept")
    embctl("backup", "kept", tmp_path / "backup")
    train(client, table, [1, 2])
    client.snapshot("later")
    embctl("restore", "--replace", "--yes", "--from", tmp_path / "backup")
    with pytest.raises(embcache.StaleError, match="restored"):
        train(client, table, [1])
    client = daemon.connect()
    assert [(s.name, s.step_count) for s in client.snapshots()] == [("kept", 1)]
    for key in (3, 4):
        save_file({"keys": np.array([key]), "weight": -np.ones((1, 64))}, tmp_path / str(key))
    embctl("import", "--replace", "--table", "counts", tmp_path / "3", tmp_path / "4")
    assert counts(client.open_table("counts"), range(5)) == [0, 0, 0, 1, 1]


def test_a_damaged_model_can_be_replaced_by_its_backup(daemon, client, tmp_path):
    train(client, counting_table(client), range(100))
    then = everything(client)
    embctl("export", tmp_path)
    daemon.stop()
    for path in daemon.store.rglob("*.sst"):
        path.unlink()
    daemon.start()
    assert answer("tables", status=1)["error"]["code"] == "corrupt"
    embctl("restore", "--replace", "--yes", "--from", tmp_path)
    assert everything(daemon.connect()) == then


def test_export_and_import_take_their_options_and_an_import_is_durable(daemon, client, tmp_path):
    for name in "abc":
        table = client.table(name, dim=2, optimizer="adam")
        train(client, table, [1, 2])
        train(client, table, [2, 3])
    client.snapshot("s")
    train(client, client.open_table("a"), [4])
    out = tmp_path / "out"
    options = "--snapshot s -t a -t b --since 2 --weights-only".split()
    assert embctl("export", out, *options).stdout.startswith("Exported 4 rows of 2 tables")
    rows = load_file(next(out.glob("a-*")))
    assert (rows["keys"].tolist(), set(rows)) == ([2, 3], {"keys", "stamps", "weight"})
    save_file({"x": np.float32([[1], [2]]), "y": np.float32([[3], [4]])}, tmp_path / "w")
    embctl("import", out, "-m", "copy", "--table", "b")
    embctl("import", tmp_path / "w", *"-m copy -t w --tensor y --optimizer Adagrad".split())
    daemon.kill()
    daemon.start()
    tables = {t["name"]: (t["rows"], t["optimizer"]) for t in answer("tables", "-m", "copy")}
    assert tables == {"b": (2, "adam"), "w": (2, "adagrad")}
    assert answer("get", "w", 1, "-m", "copy")[0]["weight"] == [4]


def test_progress_shows_on_a_terminal_or_on_request(client, tmp_path):
    push_out(client)
    assert re.search(
        r"\rexporting 100%\|[█#]+\| 4,096 rows", on_a_terminal("export", tmp_path / "a")
    )
    assert embctl("export", tmp_path / "b").stderr == ""
    assert on_a_terminal("export", tmp_path / "c", "--quiet") == ""
    log = embctl("import", tmp_path / "a", "--progress").stderr
    assert "checking 100%" in log and "importing 100%" in log and "\x1b" not in log


def test_an_import_names_the_tensors_that_it_used_and_left_out(client, tmp_path):
    parts = {f"t.{n}.weight": np.full((1, 2), n, np.float32) for n in range(18)}
    save_file({**parts, HOSTILE: np.ones((2, 2), np.float32)}, tmp_path / "model.safetensors")
    command = ["import", tmp_path, "--tensor", "t.*.weight", "-t", "t", "--optimizer", "sgd"]
    report = answer(*command)
    assert (report["used"], report["left_out"]) == (list(parts), [HOSTILE])
    assert [line.split() for line in embctl(*command).stdout.splitlines()[1:]] == [
        ["Used:", "t.0.weight"],
        *([name] for name in list(parts)[1:16]),
        "and 2 more, which --json lists".split(),
        ["Left", "out:", SHOWN],
    ]
    assert answer("verify", tmp_path, "--tensor", "t.1*")["rows"] == 9
    assert "--weights-only" in embctl("export", tmp_path / "out", "--dtype=int8", status=1).stderr
    embctl("export", tmp_path / "out", "--dtype", "int8", "--weights-only")
    assert load_file(tmp_path / "out/t-00000.safetensors")["weight"].shape == (18, 10)
    assert answer("verify", tmp_path / "out")["rows"] == 18


def test_an_export_that_cannot_be_written_says_so_and_leaves_nothing(client, tmp_path):
    push_out(client)
    done = embctl("export", tmp_path / "out", prefix=["prlimit", "--fsize=1000000"], status=1)
    assert re.search(r"filler-00000.safetensors: cannot write it: File too large", done.stderr)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_ends_an_export_that_waits_and_leaves_nothing(make_daemon, tmp_path):
    stall = tmp_path / "stall"
    daemon = make_daemon(variant="asan", env={"EMBC_FAULT_STALL": f"write:{stall}"})
    push_out(daemon.connect())
    stall.touch()
    try:
        with running("export", tmp_path / "out", "-s", daemon.socket) as process:
            wait_until((tmp_path / "out").exists, "the export to begin")
            daemon.wait_for_log("stalled write")
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_S) == -signal.SIGINT
    finally:
        stall.unlink()
    assert not list(tmp_path.iterdir())


def test_advise_draws_the_daemons_curve(client):
    assert "no advice yet" in embctl("advise").stdout
    table = counting_table(client)
    for keys in np.random.default_rng(0).integers(12_000, size=(100, 1000)):
        client.lookup([unpooled(table, keys)], train=False)
    curve = client.advise()
    assert answer("advise") == {
        "cache_bytes": 2**20,
        "curve": [pytest.approx(point._asdict(), abs=1e-5) for point in curve],
    }
    lines = embctl("advise", env={**os.environ, "LC_ALL": "C"}).stdout.splitlines()[1:]
    for line, point in zip(lines, curve, strict=True):
        bar = line.split("|")[1]
        assert f"{point.hit_rate:.1%}" in line
        assert abs(bar.count("#") - point.hit_rate * len(bar)) < 0.6
        assert ("as now" in line) == (point.cache_bytes == 2**20)
    assert curve[-1].hit_rate > curve[0].hit_rate + 0.5
