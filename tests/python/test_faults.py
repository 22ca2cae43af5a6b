"""Failing disks and allocations, a full file system, and damaged files."""

import itertools
import os
import re
import struct
from pathlib import Path

import pytest

import embcache
from harness import builds, disks
from harness.daemon import Daemon, StartFailed, wait_until
from harness.ledger import History, Job
from harness.training import counting_table, train

SMALL = {"cache.size": "1MiB"}
# `make faults` sets 1, which tries every N.
STRIDE = int(os.environ.get("EMBCACHE_FAULT_STRIDE", "0"))
CAUSES = {
    "alloc": "memory",
    "read": "Input/output",
    "write": "Input/output",
    "sync": "Input/output",
}
FAILURES = (embcache.StorageError, embcache.NoMemoryError, embcache.LimitError)


class Trainer:
    def __init__(self, daemon, job):
        self.daemon, self.history = daemon, History(job)
        self.client = daemon.connect()

    def step(self):
        job, seed = self.history.job, self.history.steps
        assert job.train(self.client, job.tables(self.client), seed) == seed + 1
        self.history = self.history.then(seed)

    def steps(self, count):
        for _ in range(count):
            self.step()
        return self.history

    def crash_and_check(self, history):
        self.daemon.kill()
        self.client, self.history = self.daemon.start().connect(), history
        assert self.client.step_count == history.steps
        history.check(self.client)


def eventually(call, cause):
    """Repeats a call for as long as it fails cleanly."""

    def attempt():
        try:
            return [call()]
        except FAILURES as error:
            assert cause in str(error)
            return None

    return wait_until(attempt, "the fault to pass")[0]


def start_failing(daemon, kind, nth):
    try:
        daemon.start(env={"EMBC_FAULT_FAIL": f"{kind}:{nth}"})
    except StartFailed as failure:
        assert failure.returncode == 1 and CAUSES[kind] in failure.log
        daemon.start()


def small_run(daemon, kind, nth):
    """A start, evictions, commits, a restore and scans. Says whether the fault was reached."""
    cause, job = CAUSES[kind], Job(rows=40, batch=20, dims=(("adagrad", 4096),))
    start_failing(daemon, kind, nth)
    client = None

    def done(call):
        """With no memory for a frame, the daemon can only close the connection and log why."""
        nonlocal client
        try:
            client = client or eventually(daemon.connect, cause)
            eventually(call, cause)
        except embcache.DisconnectedError:
            assert daemon.running and "warning: out of memory" in daemon.log
            client = daemon.connect()
            call()

    def reach(step):
        while (seed := client.step_count) < step:
            job.train(client, job.tables(client), seed)

    # The steps after the restore differ from those that it undoes.
    def branch():
        if client.step_count == 3:
            job.train(client, job.tables(client), 99)

    done(lambda: reach(3))
    done(lambda: client.snapshot("s", replace=True))
    done(lambda: reach(4))
    done(lambda: History(job, (0, 1, 2, 3)).check(client))
    try:
        client.restore("s")
    except (*FAILURES, embcache.DisconnectedError) as error:
        assert cause in f"{error} {daemon.log}"
        client = daemon.connect()
        client.restore("s")
    done(branch)
    done(lambda: client.commit())
    # A clean stop lets the sanitizer look for leaks. Its own commit may be what fails.
    assert daemon.stop(expect=None) in (0, 1)
    History(job, (0, 1, 2, 99)).check(daemon.start().connect())
    return f"fault: {kind} {nth}\n" in daemon.log


def erasing_run(daemon, kind, nth):
    """A delete, the recounts of an alteration and of a step, and compact()."""
    cause = CAUSES[kind]
    start_failing(daemon, kind, nth)

    def done(call):
        def attempt():
            with embcache.connect(daemon.socket) as client:
                call(client, counting_table(client, admit_after=2))

        try:
            eventually(attempt, cause)
        except embcache.DisconnectedError:
            assert daemon.running and "warning: out of memory" in daemon.log
            attempt()

    done(lambda _, table: table.write(range(50), [[1.5] * 64] * 50))
    done(lambda client, _: client.commit())
    done(lambda _, table: table.alter(max_rows=100))
    done(lambda _, table: table.delete(range(50)))
    done(lambda _, table: table.write(range(100, 1100), [[2.5] * 64] * 1000))
    done(lambda client, table: table.step or train(client, table, [7]))
    done(lambda client, _: client.compact())
    daemon.stop()
    stored = b"".join(path.read_bytes() for path in daemon.store.rglob("*.sst"))
    assert struct.pack("f", 1.5) * 64 not in stored
    info = daemon.start().connect().open_table("counts").describe()
    assert 90 <= info.rows == stored.count(struct.pack("f", 2.5) * 64) <= 100 and info.waiting == 1
    return f"fault: {kind} {nth}\n" in daemon.log


@pytest.mark.parametrize("run", [small_run, erasing_run])
@pytest.mark.parametrize(
    ("kind", "stride"), [("alloc", 149), ("read", 47), ("write", 7), ("sync", 11)]
)
def test_failing_the_nth_operation_gives_a_clean_error_or_the_right_result(run, kind, stride):
    builds.built("libembcache.so")
    settings = SMALL | {"storage.write_buffer_size": "4MiB"}
    variant = "asan" if kind == "alloc" else "check"
    for nth in itertools.count(1, STRIDE or stride):
        with Daemon(settings, variant=variant) as daemon:
            try:
                if not run(daemon, kind, nth):
                    break
            except BaseException as error:
                error.add_note(f"failing {kind} {nth}:\n{daemon.log[-4000:]}")
                raise
    print(f"\n{kind}: the run has fewer than {nth}")
    assert nth > stride


@pytest.mark.parametrize("kind", ["read", "write", "sync"])
def test_a_failing_disk_loses_no_update_and_the_daemon_carries_on(make_daemon, tmp_path, kind):
    switch = tmp_path / "failing"
    daemon = make_daemon(SMALL, variant="check", env={"EMBC_FAULT_WHILE": f"{kind}:{switch}"})
    trainer = Trainer(daemon, Job())
    trainer.steps(20)
    switch.touch()
    if kind != "sync":
        with pytest.raises(
            embcache.StorageError, match=rf"cannot {kind} .*\.sst: Input/output error"
        ):
            trainer.steps(100)
    with pytest.raises(embcache.StorageError, match="Input/output error"):
        trainer.client.commit()
    switch.unlink()
    eventually(trainer.step, "Input/output")
    trainer.client.commit()
    trainer.crash_and_check(trainer.history)


@pytest.fixture
def small_disk(tmp_path):
    with disks.small_disk(tmp_path / "disk", 32 * 2**20) as disk:
        yield disk


def fill(disk):
    disks.take(disk / "filler")


def train_until_full(trainer, disk):
    """Compaction may free space meanwhile, so it is taken again and again."""
    with pytest.raises(embcache.StorageError, match="No space left on device"):
        for _ in range(200):
            fill(disk)
            trainer.step()
    with pytest.raises(embcache.StorageError, match="No space left on device"):
        for _ in range(200):
            fill(disk)
            trainer.client.commit()
            trainer.committed = trainer.history
            trainer.step()


def test_a_full_disk_loses_no_update_and_a_later_commit_is_whole(small_disk, make_daemon):
    daemon = make_daemon(SMALL | {"storage.path": small_disk / "store"})
    trainer = Trainer(daemon, Job())
    for _ in range(2):
        trainer.steps(20)
        train_until_full(trainer, small_disk)
        (small_disk / "filler").unlink()
        eventually(trainer.step, "No space left")
        trainer.history.check(trainer.client)
    trainer.client.commit()
    trainer.crash_and_check(trainer.history)
    assert not trainer.client.stats()["storage_failing"]


def test_a_model_opens_on_a_full_disk_so_that_space_can_be_freed(small_disk, make_daemon):
    daemon = make_daemon(SMALL | {"storage.path": small_disk / "store"})
    trainer = Trainer(daemon, Job())
    trainer.steps(20)
    trainer.client.snapshot("old")
    trainer.committed = trainer.steps(20)
    trainer.client.commit()
    train_until_full(trainer, small_disk)
    daemon.kill()
    fill(small_disk)
    client = daemon.start().connect()
    trainer.committed.check(client)
    client.delete_snapshot("old")
    client.drop_model()
    assert Trainer(daemon, Job()).steps(1).steps == daemon.connect().commit()


def test_a_stop_that_cannot_commit_says_so_and_leaves_the_last_commit(make_daemon, tmp_path):
    switch = tmp_path / "failing"
    daemon = make_daemon(SMALL, variant="check", env={"EMBC_FAULT_WHILE": f"write:{switch}"})
    trainer = Trainer(daemon, Job())
    committed = trainer.steps(1)
    trainer.client.commit()
    trainer.step()
    switch.touch()
    assert daemon.stop(expect=None) > 0
    assert "Input/output error" in daemon.log
    switch.unlink()
    committed.check(daemon.start().connect())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gives_an_error_that_names_it(make_daemon, damage):
    daemon = make_daemon()
    history = Trainer(daemon, Job(rows=256)).steps(2)
    other = Job(rows=8, batch=8)
    other.train(client := daemon.connect("other"), other.tables(client), 0)
    daemon.stop()
    files = [daemon.store / "format", *(daemon.store / "models" / "default").iterdir()]
    assert {path.suffix or path.name for path in files} == {"format", "owner", "commit", ".sst"}
    for path in files:
        whole = path.read_bytes()
        DAMAGE[damage](path)
        with pytest.raises((embcache.CorruptError, StartFailed), match=re.escape(str(path))):
            history.check(daemon.start().connect())
        if daemon.running:
            History(other).then(0).check(daemon.connect("other"))
            daemon.kill()
        path.write_bytes(whole)
    history.check(daemon.start().connect())
