"""Disk space, on real small file systems. `make space` runs the campaign long."""

import contextlib
import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embcache
from harness.daemon import Daemon, wait_until
from harness.disks import disk_bytes, small_disk, take
from harness.tenant import ROW_OVERHEAD, Tenant, check_scan

MIB = 2**20
LONG = "EMBCACHE_SPACE_SEEDS" in os.environ
SEEDS = range(*map(int, os.environ.get("EMBCACHE_SPACE_SEEDS", "0:2").split(":")))
FILE_SYSTEM = os.environ.get("EMBCACHE_SPACE_FS", "tmpfs")


@contextlib.contextmanager
def daemon_on(tmp_path, size, settings):
    with small_disk(tmp_path / "disk", int(size), FILE_SYSTEM) as disk:
        with Daemon(settings | {"storage.path": disk / "store"}) as daemon:
            try:
                yield daemon.start(), disk
            except BaseException:
                print(daemon.log[-3000:])
                if daemon.running:
                    daemon.kill()
                raise


def bound(live, snapshots=0):
    return (3 + 1.1 * snapshots) * live + 8 * MIB


def once_space_is_back(call):
    def attempt():
        try:
            return [call()]
        except embcache.StorageError as error:
            assert "No space left" in str(error)

    wait_until(attempt, "the store to recover", 20)


@pytest.mark.parametrize(("rows", "dim", "cache"), [(50_000, 64, "64MiB"), (15_000, 256, "1MiB")])
def test_full_rewrites_never_fail_on_three_times_the_rows(tmp_path, rows, dim, cache):
    rows = rows if LONG else rows // 2
    size, random = bound(rows * (4 * dim + ROW_OVERHEAD)), np.random.default_rng(0)
    with daemon_on(tmp_path, size, {"cache.size": cache}) as (daemon, _):
        tenant = Tenant(daemon).add("t", dim)
        for _ in range(25 if LONG else 5):
            tenant.train("t", random.permutation(rows))
            tenant.commit()
        tenant.check()
        assert "failed" not in daemon.log


def test_compact_rewrites_a_whole_model_on_three_times_its_rows(tmp_path):
    rows, random = 30_000, np.random.default_rng(0)
    size = bound(rows * (4 * 256 + ROW_OVERHEAD))
    with daemon_on(tmp_path, size, {"cache.size": "4MiB"}) as (daemon, _):
        tenant = Tenant(daemon).add("t", 256)
        for turn in range(4 if LONG else 2):
            tenant.train("t", random.permutation(rows))
            tenant.erase("t", np.arange(turn, rows, 100))
            assert disk_bytes(tenant.folder) < 1.1 * tenant.live_bytes
        tenant.check()


def fill_with(tenant, name, error=embcache.StorageError, cause="No space left"):
    with pytest.raises(error, match=cause):
        for start in range(0, 10**6, 200):
            tenant.step(name, np.arange(start, start + 200))
            if start % 4000 == 0:
                tenant.commit()


@pytest.mark.parametrize("to_the_last_byte", [False, True])
def test_a_table_that_filled_the_disk_is_dropped_and_the_space_comes_back(
    tmp_path, to_the_last_byte
):
    with daemon_on(tmp_path, 24 * MIB, {"cache.size": "1MiB"}) as (daemon, disk):
        tenant = Tenant(daemon).add("small", 16).add("large", 256)
        tenant.train("small", np.arange(1000))
        fill_with(tenant, "large")
        wait_until(lambda: "No space left" in tenant.client.stats()["storage_trouble"], "it", 20)
        if to_the_last_byte:
            take(disk / "filler")
        tenant.drop("large")
        tenant.train("small", np.arange(500))
        tenant.commit()
        wait_until(lambda: disk_bytes(tenant.folder) < MIB, "the space", 20)
        tenant.check()


def test_expired_rows_leave_the_disk_without_new_writes(make_daemon):
    tenant = Tenant(make_daemon()).add("t", 16, ttl=1000)
    tenant.train("t", np.random.default_rng(0).permutation(100_000))
    tenant.commit()
    tenant.advance("t", 900)
    tenant.train("t", np.arange(0, 100_000, 50))
    tenant.advance("t", 500)
    tenant.commit("s")
    assert len(tenant.rows["t"].keys) == 2000
    wait_until(lambda: disk_bytes(tenant.folder) < 4 * tenant.live_bytes, "compaction", 20)
    tenant.check()


class Workload:
    """Random use of one model, whose live rows never take more than `live` bytes."""

    def __init__(self, tenant, live, most_holders, random):
        self.tenant, self.most_holders, self.random = tenant, most_holders, random
        self.scans, self.next_key, self.names = [], 0, 0
        self.shares = dict(zip("abc", random.dirichlet([1, 1, 1]) * live))
        for name in self.shares:
            self.add(name)

    def add(self, name):
        dim = int(self.random.choice([8, 64, 256, 1024]))
        self.tenant.add(name, dim, ttl=200 if name == "c" else 0)

    def capacity(self, name):
        return int(self.shares[name] // (4 * self.tenant.rows[name].dim + ROW_OVERHEAD))

    def grow(self, name):
        count = self.capacity(name) - len(self.tenant.rows[name].keys)
        keys = self.next_key + np.arange(int(count * self.random.choice([0.3, 1, 1])))
        self.next_key += len(keys)
        scattered = self.random.random() < 0.5
        self.tenant.train(name, keys * 2654435761 % 2**40 + 2**41 if scattered else keys)

    def rewrite(self, name):
        self.tenant.train(name, self.random.permutation(self.tenant.rows[name].keys))

    def rewrite_all(self, _):
        for name in self.shares:
            self.rewrite(name)

    def hot_spot(self, name):
        keys = self.tenant.rows[name].keys
        start = self.random.integers(len(keys) + 1)
        for _ in range(6):
            self.tenant.train(name, keys[start : start + len(keys) // 8])
            if self.random.random() < 0.5:
                self.tenant.commit()

    def expire(self, _):
        self.tenant.advance("c", int(self.random.integers(200)))

    def drop(self, name):
        self.tenant.drop(name)
        self.add(name)

    def erase(self, name):
        keys = self.tenant.rows[name].keys
        self.tenant.erase(name, keys[self.random.random(len(keys)) < self.random.random() ** 3])

    def commit(self, _):
        self.tenant.commit()

    def commit_while_training(self, name):
        with self.tenant.daemon.connect(self.tenant.name) as other, ThreadPoolExecutor(1) as thread:
            committing = thread.submit(other.commit)
            self.rewrite(name)
            committing.result()
        self.tenant.commit()

    def let_go(self):
        """Makes room for one more snapshot or scan."""
        snapshots = self.tenant.snapshots
        if self.scans and len(self.scans) + len(snapshots) >= self.most_holders:
            scan, tables = self.scans.pop(0)
            check_scan(scan, tables)
            scan.close()
        elif snapshots and len(snapshots) >= self.most_holders:
            self.tenant.client.delete_snapshot(name := next(iter(snapshots)))
            del snapshots[name]

    def snapshot(self, _):
        if self.most_holders:
            self.let_go()
            self.names += 1
            self.tenant.commit(f"s{self.names}")

    def scan(self, _):
        if self.most_holders:
            self.let_go()
            self.scans.append((self.tenant.client.scan(), copy.deepcopy(self.tenant.rows)))

    def act(self):
        actions = [self.grow, self.rewrite, self.rewrite_all, self.commit] * 3
        actions += [self.hot_spot, self.expire, self.erase, self.drop, self.commit_while_training]
        actions += [self.snapshot, self.snapshot, self.scan]
        self.random.choice(actions)(self.random.choice(list(self.shares)))

    def close_scans(self):
        while self.scans:
            scan, tables = self.scans.pop()
            check_scan(scan, tables)
            scan.close()


def squeeze(workload, disk, size):
    """Another program takes space for a while. Calls that fail meanwhile change nothing."""
    take(disk / "filler", size)
    with contextlib.suppress(embcache.StorageError):
        for name in workload.shares:
            workload.rewrite(name)
            workload.tenant.commit()
    (disk / "filler").unlink()
    once_space_is_back(workload.tenant.commit)


@pytest.mark.parametrize("seed", SEEDS)
def test_space_campaign(tmp_path, seed):
    random = np.random.default_rng(seed)
    live = int(random.choice([6, 20, 48] if LONG else [10])) * MIB
    models, holders = int(random.choice([1, 1, 2])), int(random.choice([0, 0, 1, 3]))
    settings = {"cache.size": str(random.choice(["1MiB", "4MiB", "128MiB"]))}
    with daemon_on(tmp_path, bound(live, holders), settings) as (daemon, disk):
        tenants = [Tenant(daemon, f"m{number}") for number in range(models)]
        workloads = [Workload(tenant, live / models, holders, random) for tenant in tenants]
        for workload in workloads:
            for name in workload.shares:
                workload.grow(name)
        for turn in range(1, 61 if LONG else 21):
            workload = random.choice(workloads)
            workload.act()
            if turn % 15 == 0:
                squeeze(workload, disk, int(random.choice([live, 2**60])))
            if turn % 20 == 0:
                for workload in workloads:
                    workload.close_scans()
                    workload.tenant.commit()
                daemon.kill()
                daemon.start()
                for tenant in tenants:
                    tenant.reconnect(tenant.committed)
                for tenant in tenants:
                    tenant.check()
