"""All that the release stored opens whole today, and training goes on with the same bits."""

import shutil
from types import SimpleNamespace

import pytest
from trees import RELEASE, TODAY

CONTENTS, GO_ON = ["contents"], ["train", 8]
COMMIT = ["call", "commit"]


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """A folder of what the release wrote, and what the release itself read from it."""
    folder = tmp_path_factory.mktemp("kept")
    with RELEASE.daemon() as daemon:
        daemon.start()
        RELEASE.job(daemon, ["call", "table", "dropped", 4, "sgd"], ["train", 2], COMMIT)
        first_runs = set(daemon.store.rglob("*.sst"))
        RELEASE.embctl(daemon, "drop", "table", "dropped", "--yes")
        *_, early = RELEASE.job(daemon, *[["train", 2], COMMIT] * 20, CONTENTS)
        RELEASE.embctl(daemon, "snapshot", "early")
        *_, early_later, _ = RELEASE.job(daemon, GO_ON, CONTENTS, ["train", 30])
        last, _ = RELEASE.job(daemon, CONTENTS, ["call", "export", folder / "export"])
        RELEASE.embctl(daemon, "backup", "early", folder / "backup", "--shard-mib", "1")

        stats = daemon.connect().stats()
        assert min(stats["evictions"], stats["rows_read"]) > 1000
        assert first_runs - set(daemon.store.rglob("*.sst")), "no compaction has replaced a run"
        assert 0 < last["expiring"]["keys"][0][0] < last["wide"]["keys"][0][0] / 2

        daemon.stop()
        shutil.copytree(daemon.store, folder / "stopped")
        _, last_later = RELEASE.job(daemon.start(), GO_ON, CONTENTS)
        daemon.kill()
        shutil.copytree(daemon.store, folder / "killed")
    return SimpleNamespace(
        folder=folder, early=[early, None, early_later], last=[last, None, last_later]
    )


@pytest.fixture
def today():
    with TODAY.daemon() as daemon:
        yield daemon


def now_and_later(daemon):
    return TODAY.job(daemon, CONTENTS, GO_ON, CONTENTS)


@pytest.mark.parametrize("end", ["stopped", "killed"])
def test_store_and_its_snapshot(kept, today, end):
    shutil.copytree(kept.folder / end, today.store)
    assert today.start().connect().verify() > 0
    assert now_and_later(today) == kept.last
    TODAY.embctl(today, "restore", "early", "--yes")
    assert now_and_later(today) == kept.early


def test_backup(kept, today):
    TODAY.embctl(today.start(), "restore", "--from", kept.folder / "backup")
    assert now_and_later(today) == kept.early


def test_export(kept, today):
    TODAY.job(today.start(), ["call", "import_", kept.folder / "export"])
    assert now_and_later(today) == kept.last


def test_the_release_opens_a_store_that_got_a_bulk_import_today(kept, today):
    today.start({"server.request_memory": "8MiB"})  # for many small files
    TODAY.job(today, ["call", "import_", kept.folder / "export"])
    assert today.connect().stats()["pending_compaction_bytes"] == 0
    today.stop()
    with RELEASE.daemon() as daemon:
        shutil.copytree(today.store, daemon.store)
        assert RELEASE.job(daemon.start(), CONTENTS, GO_ON, CONTENTS) == kept.last


@pytest.mark.parametrize("kind", ["snapshot", "portable"])
def test_torch_checkpoint(today, tmp_path, kind):
    with RELEASE.daemon() as daemon:
        resume = ["torch_job", tmp_path, 3]
        saved, expected = RELEASE.job(daemon.start(), [*resume, kind], resume)
        daemon.stop()
        if kind == "snapshot":
            shutil.copytree(daemon.store, today.store)
    assert expected[0] == {"steps": 3} and expected[1] != saved[1]
    assert TODAY.job(today.start(), resume) == [expected]
