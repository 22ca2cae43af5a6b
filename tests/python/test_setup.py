"""configs/setup, on a machine made of stand-in commands that install nothing."""

import shutil
import subprocess

import pytest

from harness.builds import ROOT

DEBIAN = 'ID=debian\nVERSION_ID="12"\n'


@pytest.fixture
def setup(tmp_path):
    def run(os_release, uid, lacking):
        (tmp_path / "os-release").write_text(os_release)
        script = (ROOT / "configs/setup").read_text().replace("/etc/", f"{tmp_path}/")
        (tmp_path / "setup").write_text(script)
        commands = {"cc": "", "make": "", "pkg-config": "", "id": f"echo {uid}"}
        commands["c++"] = f"! grep -q '<{lacking}>'"
        commands["apt-get"] = 'echo "ran apt-get $*"'
        commands["sudo"] = 'printf "as root: "; exec "$@"'
        for name, body in commands.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        for name in ("dirname", "grep", "sort", "env"):
            (tmp_path / name).symlink_to(shutil.which(name))
        command = [shutil.which("bash"), tmp_path / "setup", "build"]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("uid", "prefix"), [(0, ""), (1000, "as root: ")])
def test_debian_12_installs_just_what_it_lacks_and_says_so(setup, uid, prefix):
    run = setup(DEBIAN, uid, "uv.h")
    said, updated, installed = run.stdout.splitlines()
    assert run.returncode == 0
    assert said.endswith("apt-get: libuv1-dev")
    assert updated.startswith(f"{prefix}ran apt-get update")
    assert installed.startswith(f"{prefix}ran apt-get install")
    assert installed.endswith("--no-install-recommends libuv1-dev")


def test_another_system_gets_a_list(setup):
    run = setup("ID=fedora\n", 0, "uv.h")
    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.endswith(": libuv1-dev\n")


def test_a_complete_machine_is_left_alone(setup):
    run = setup("ID=fedora\n", 1000, "nothing")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
