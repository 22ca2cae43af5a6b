"""Limits of the cgroup, from stand-in files in a mount namespace of the daemon's own."""

import os
import re
import subprocess

import numpy as np
import pytest

from harness import builds
from harness.daemon import StartFailed
from harness.training import counting_table, train
from harness.users import needs_root

MIB = 1 << 20
NO_LIMIT_V1 = 2**63 - 4096

# What /proc/self/cgroup says, and the files. Each allows 1 GiB and one CPU.
LAYOUTS = {
    "a unit under v2": (
        "0::/a.slice/b.service",
        {"a.slice/b.service/memory.max": 1024 * MIB, "a.slice/b.service/cpu.max": "50000 100000"},
    ),
    "its slice": (
        "0::/a.slice/b:c.service",
        {
            "a.slice/b:c.service/memory.max": 2048 * MIB,
            "a.slice/b:c.service/cpu.max": "max 100000",
            "a.slice/memory.max": "max",
            "a.slice/memory.high": 1024 * MIB,
            "a.slice/cpu.max": "100000 100000",
        },
    ),
    "a container under v2": ("0::/", {"memory.max": 1024 * MIB, "cpu.max": "1000 1000"}),
    "a Slurm job under v1": (
        "5:cpuset:/other\n4:memory:/job/step\n3:cpuacct,cpu:/job/step\n0::/",
        {
            "memory/job/step/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/job/memory.limit_in_bytes": 1024 * MIB,
            "memory/other/memory.limit_in_bytes": MIB,
            "cpu/job/step/cpu.cfs_quota_us": -1,
            "cpu/job/step/cpu.cfs_period_us": 100000,
            "cpu/job/cpu.cfs_quota_us": 100000,
            "cpu/job/cpu.cfs_period_us": 100000,
        },
    ),
    "a container under v1": (
        "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f",
        {
            "memory/memory.limit_in_bytes": 1024 * MIB,
            "cpu/cpu.cfs_quota_us": 100,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def limited(make_daemon, tmp_path):
    def make(settings, membership, files):
        (tmp_path / "membership").write_text(membership + "\n")
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        mounts = 'mount --bind "$0" /sys/fs/cgroup && mount --bind "$0/membership" /proc/$$/cgroup'
        prefix = ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', tmp_path]
        return make_daemon({"cache.device": "cpu", "server.threads": 0, **settings}, prefix=prefix)

    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return make


@needs_root
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_lowest_limit_sizes_a_percentage_and_the_threads(limited, layout):
    stats = limited({"cache.size": "50%"}, *LAYOUTS[layout]).connect("").stats()
    assert (stats["cache_bytes"], stats["threads"]) == (512 * MIB, 1)


@needs_root
def test_without_limits_the_machine_sizes_them(limited):
    daemon = limited({"cache.size": "1%"}, "0::/", {"memory.max": "max", "cpu.max": "max 100000"})
    stats = daemon.connect("").stats()
    assert stats["threads"] == len(os.sched_getaffinity(0))
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert stats["cache_bytes"] == ram // 100 // MIB * MIB


@needs_root
@pytest.mark.parametrize(
    "settings",
    [{"cache.size": "60%"}, {"cache.host_size": "1g"}, {"storage.write_buffer_size": "1g"}],
)
def test_a_config_that_cannot_fit_is_refused_at_the_start(limited, settings):
    with pytest.raises(StartFailed, match="needs .* of RAM or more, but the cgroup's memory limit"):
        limited(settings, "0::/", {"memory.max": 200_000_000})


@needs_root
def test_a_reload_is_held_to_the_limit_of_that_moment(limited, tmp_path):
    daemon = limited({}, "0::/", {"memory.max": 200_000_000})
    assert "the cgroup's memory limit is" in daemon.reload({"cache.size": "1GiB"})
    assert daemon.connect("").stats()["cache_bytes"] == 16 * MIB
    (tmp_path / "memory.max").write_text(f"{1300 * MIB}\n")
    assert re.search("usually take .* may be killed.*reloaded", daemon.reload(), re.DOTALL)


def test_the_realistic_figure_of_check_config_is_near_what_a_full_daemon_takes(make_daemon):
    daemon = make_daemon({"cache.size": "128MiB", "cache.device": "cpu"}, variant="release")
    command = [builds.built("embcached"), "--config", daemon.config_path, "--check-config"]
    printed = subprocess.check_output(command, text=True)
    expected = float(re.search(r"expect about ([\d.]+) MiB", printed)[1]) * MIB
    client = daemon.connect()
    table = counting_table(client, dim=64)
    for first in range(0, 900_000, 30_000):
        train(client, table, np.arange(first, first + 30_000))
    assert client.stats()["evictions"] > 0
    assert 0.6 * expected < daemon.resident_bytes() < 1.15 * expected
