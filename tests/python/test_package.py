"""embcache.launch(), and the wheel."""

import os
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import embcache
from harness import builds
from harness.daemon import wait_until
from harness.training import counting_table, counts, train


@pytest.fixture(autouse=True)
def programs():
    builds.built("libembcache.so")
    builds.built("embcached")


def test_a_launched_daemon_has_its_settings_and_leaves_nothing():
    with embcache.launch("2MiB", device="cpu", settings={"server.threads": 1}) as daemon:
        client = daemon.connect()
        train(client, counting_table(client), [1])
        assert (client.stats()["cache_bytes"], client.stats()["threads"]) == (2 * 2**20, 1)
    assert not Path(daemon.socket_path).parent.exists() and not Path(f"/proc/{daemon.pid}").exists()
    assert "listening" in daemon.log
    with pytest.raises(embcache.DisconnectedError):
        client.commit()


def test_a_launched_daemon_with_a_path_commits_when_it_stops(tmp_path):
    for expected in (1, 2):
        with embcache.launch("1MiB", device="cpu", path=tmp_path / 'my "störe" 😀') as daemon:
            client = daemon.connect()
            train(client, counting_table(client), [1])
            assert counts(counting_table(client), [1]) == [expected]


def test_a_launch_that_fails_gives_the_daemons_reason():
    with pytest.raises(embcache.Error, match='did you mean "cache.size"'):
        embcache.launch(settings={"cache.szie": 1})


@pytest.mark.parametrize("end", ["sys.exit()", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_launched_daemon_outlives_ctrl_c_and_children_but_not_its_owner(end):
    program = f"""if True:
        import os, signal, sys, embcache
        daemon = embcache.launch("1MiB", device="cpu")
        os.fork() or sys.exit()
        os.wait()
        signal.signal(signal.SIGINT, lambda *_: None)
        os.killpg(0, signal.SIGINT)
        print(daemon.connect().step_count, daemon.pid, daemon.socket_path, flush=True)
        {end}
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    assert done.returncode in (0, -signal.SIGKILL)
    _, pid, socket_path = done.stdout.split()
    wait_until(lambda: not Path(socket_path).parent.exists(), "the daemon's folder to go")
    assert not os.path.exists(f"/proc/{pid}/exe")


def test_the_wheel_trains_outside_the_checkout_with_numpy_alone(tmp_path):
    builds.built("embctl")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    locked = ["flock", "--close", builds.ROOT / "Makefile"]  # as builds.make() is
    subprocess.run([*locked, *pip, "wheel", *offline, "-w", tmp_path, builds.ROOT], check=True)
    (wheel,) = tmp_path.glob(f"embcache-{embcache.__version__}-py3-none-*linux_*.whl")
    assert {"embcache/py.typed", "embcache/torch/__init__.py", "embcache/examples/dlrm.py"} < set(
        zipfile.ZipFile(wheel).namelist()
    )
    venv.create(tmp_path / "env", symlinks=True)
    programs = tmp_path / "env" / "bin"
    env = {k: v for k, v in os.environ.items() if not k.startswith(("EMBCACHE_", "PYTHON"))}
    install = [*pip, "--python", programs / "python", "install", *offline, wheel]
    subprocess.run(install, env=env, check=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    program = """if True:
        import os, subprocess, embcache
        with embcache.launch("1MiB", device="cpu") as daemon:
            client = daemon.connect()
            table = client.table("t", dim=1, optimizer="sgd", init="zeros")
            batch = client.lookup([embcache.Feature(table, [7], [0, 1])])
            client.step([(batch, [[[2.0]]])], lr=1.0)
            print(os.readlink(f"/proc/{daemon.pid}/exe"), flush=True)
            subprocess.run(["embctl", "-js", daemon.socket_path, "get", "t", "7"])
    """
    env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
    output = subprocess.check_output(["python", "-c", program], env=env, cwd=tmp_path, text=True)
    assert output.splitlines() == [
        str(packages.resolve() / "embcache/bin/embcached"),
        '[{"key": 7, "stamp": 1, "weight": [-2.0]}]',
    ]
