"""The way back stays open until something new is used, and old clients are never misled."""

import subprocess

import numpy as np
import pytest
from trees import RELEASE, TODAY

import embcache
from harness.daemon import StartFailed
from harness.training import counting_table, counts, everything, train

NEW_TABLES = {
    "ftrl": {"optimizer": "ftrl"},
    "per_row_step": {"optimizer": "adam", "per_row_step": True},
    "admit_after": {"optimizer": "sgd", "admit_after": 2},
    "max_rows": {"optimizer": "sgd", "max_rows": 100},
}


def run_as(tree, daemon):
    daemon.stop()
    daemon.program = tree.built("embcached")
    return daemon.start()


def test_release_opens_what_today_trained_forked_exported_and_imported(tmp_path):
    with RELEASE.daemon() as daemon, RELEASE.daemon() as alone:
        *_, expected = RELEASE.job(alone.start(), ["train", 50], ["contents"])
        RELEASE.job(daemon.start(), ["train", 4])
        TODAY.job(run_as(TODAY, daemon), *[["train", 2], ["call", "commit"]] * 20)
        client = daemon.connect()
        client.snapshot("taken")
        client.fork("fork", "taken")
        client.export(tmp_path / "rows")
        daemon.connect("copy").import_(tmp_path / "rows")
        daemon.connect(snapshot="taken")
        assert RELEASE.job(run_as(RELEASE, daemon), ["train", 6], ["contents"])[1] == expected
        RELEASE.embctl(daemon, "-m", "old-copy", "import", tmp_path / "rows")
        for model in ("default", "fork", "copy"):
            assert RELEASE.embctl(daemon, "-m", model, "verify")["bytes"] > 0


def test_deltas_keep_the_way_back_and_never_miss_what_the_release_changed(tmp_path):
    with RELEASE.daemon() as daemon:
        RELEASE.job(daemon.start(), ["train", 4], ["call", "snapshot", "old"])
        TODAY.job(run_as(TODAY, daemon), *[["train", 2], ["call", "commit"]] * 20)
        assert daemon.connect().export(tmp_path / "delta", after_snapshot="old").rows > 0
        run_as(RELEASE, daemon).connect().verify()
        assert run_as(TODAY, daemon).connect().export(tmp_path / "a", after=tmp_path / "delta")
        RELEASE.job(run_as(RELEASE, daemon), *[["train", 2], ["call", "commit"]] * 20)
        with pytest.raises(AssertionError, match="export format 2"):
            RELEASE.embctl(daemon, "-m", "copy", "import", tmp_path / "delta")
        client, copy = run_as(TODAY, daemon).connect(), daemon.connect("copy")
        with pytest.raises(embcache.ConflictError, match="export all"):
            client.export(tmp_path / "refused", after=tmp_path / "delta")
        client.export(tmp_path / "full")
        TODAY.job(daemon, ["train", 1])
        client.export(tmp_path / "next", after=tmp_path / "full")
        copy.import_([tmp_path / "full", tmp_path / "next"])
        assert everything(copy) == everything(client)


CLOSE_THE_WAY = {
    **{name: lambda c, s=spec: c.table("new", dim=2, **s) for name, spec in NEW_TABLES.items()},
    "delete": lambda client: counting_table(client).delete([1]),
    "alter": lambda client: counting_table(client).alter(ttl_steps=5),
}


@pytest.mark.parametrize("use", CLOSE_THE_WAY)
def test_release_refuses_a_store_once_something_new_is_committed(use):
    with TODAY.daemon() as daemon:
        client = daemon.start().connect()
        train(client, counting_table(client), [1])
        CLOSE_THE_WAY[use](client)
        with pytest.raises(StartFailed, match="format 2, which is newer"):
            run_as(RELEASE, daemon)


@pytest.mark.parametrize("kind", NEW_TABLES)
def test_old_client_trains_beside_a_new_table_and_cannot_back_it_up(kind, tmp_path):
    with TODAY.daemon() as daemon:
        client = daemon.start().connect()
        train(client, client.table("new", dim=2, **NEW_TABLES[kind]), [1])
        RELEASE.job(daemon, ["train", 2], ["call", "tables"], ["call", "snapshot", "s"])
        client.export(tmp_path / "today")
        old = [RELEASE.built("embctl"), "--socket", daemon.socket]
        for arguments, words in [
            (["backup", "s", tmp_path / "old"], "upgrade the library"),
            (["-m", "copy", "import", tmp_path / "today"], "export format 2"),
        ]:
            run = subprocess.run([*old, *arguments], capture_output=True, text=True)
            assert run.returncode == 1 and words in run.stderr
        assert not (tmp_path / "old").exists()


def test_todays_library_trains_on_the_old_daemon_and_says_what_that_lacks(tmp_path):
    with RELEASE.daemon() as daemon:
        client = daemon.start().connect()
        table = counting_table(client)
        train(client, table, np.arange(3))
        client.snapshot("s")
        client.export(tmp_path / "rows")
        for call in (
            lambda: client.table("new", dim=2, optimizer="sgd", max_rows=5),
            lambda: train(client, table, [1], l1=0.5),
            lambda: table.delete([1]),
            lambda: client.fork("fork", "s"),
            lambda: daemon.connect(snapshot="s"),
        ):
            with pytest.raises(embcache.VersionError):
                call()
        assert counts(table, np.arange(3)) == [1, 1, 1]
