"""One model's trouble with its disk is no other model's."""

import contextlib
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.daemon import wait_until
from harness.disks import disk_bytes, small_disk
from harness.tenant import Tenant

MIB = 2**20
SETTINGS = {"cache.size": "4MiB"}


def write_until_refused(tenant, error, cause):
    with pytest.raises(error, match=cause):
        for start in range(0, 10**6, 200):
            tenant.step("t", np.arange(start, start + 200))


def train_with_misses(tenant):
    for _ in range(2):
        tenant.train("t", np.arange(6000))
    assert tenant.client.stats()["rows_read"] > 0
    tenant.commit()
    assert tenant.client.stats()["trouble"] == ""


@pytest.mark.parametrize("fault", ["removed", "full"])
def test_only_the_model_whose_folder_fails_is_refused(make_daemon, tmp_path, fault):
    daemon = make_daemon(SETTINGS)
    daemon.connect("a")
    daemon.stop()
    folder = daemon.store / "models" / "a"
    with small_disk(tmp_path / "disk", 4 * MIB) as disk:
        shutil.move(folder, disk / "a")
        folder.symlink_to(disk / "a")
        daemon.start()
        a, b = Tenant(daemon, "a").add("t", 256), Tenant(daemon, "b").add("t", 256)
        if fault == "removed":
            shutil.rmtree(disk / "a")
        write_until_refused(a, embcache.Error, "models/a")
        train_with_misses(b)
        with pytest.raises(embcache.Error, match="models/a"):
            a.commit()
        b.train("t", np.arange(3000))
        assert daemon.stop(expect=None) == 1
    daemon.start()
    b.reconnect(b.rows)
    b.check()


def test_a_model_limit_stops_only_that_model_and_is_reloaded(make_daemon):
    daemon = make_daemon(SETTINGS | {"storage.model_limit": "28MiB"})
    a, b = Tenant(daemon, "a").add("t", 256), Tenant(daemon, "b").add("t", 256)
    write_until_refused(a, embcache.LimitError, '"a" has reached storage.model_limit')
    assert 14 * MIB < disk_bytes(a.folder) <= 28 * MIB
    train_with_misses(b)
    assert not b.client.stats()["storage_failing"]
    daemon.reload({"storage.model_limit": 0})
    a.train("t", np.arange(40_000, 50_000))
    a.commit()
    a.check()


def test_many_verifies_of_one_model_hold_up_no_other(make_daemon, tmp_path):
    switch = tmp_path / "stall"
    daemon = make_daemon(variant="check", env={"EMBC_FAULT_STALL": f"read:{switch}"})
    other, clients = daemon.connect("other"), [daemon.connect() for _ in range(40)]
    watcher = daemon.connect("")
    before, polls = watcher.stats()["requests"], itertools.count(1)
    switch.touch()
    with ThreadPoolExecutor(40) as threads, contextlib.ExitStack() as stack:
        stack.callback(switch.unlink)
        verifies = [threads.submit(client.verify) for client in clients]
        wait_until(lambda: watcher.stats()["requests"] - next(polls) >= before + 40, "all to ask")
        assert other.snapshots() == []
        assert not any(verify.done() for verify in verifies)
    assert all(verify.result() > 0 for verify in verifies)
