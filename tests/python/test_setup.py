"""configs/setup, on a machine made of stand-in commands that install nothing."""

import shutil
import subprocess

import pytest

from harness.builds import ROOT

DEBIAN = 'ID=debian\nVERSION_ID="{}"\n'
FEDORA = "ID=fedora\n"


@pytest.fixture
def setup(tmp_path):
    def run(os_release, uid, lacking, *, tools=(), may_sudo=True, arguments=("build",)):
        (tmp_path / "os-release").write_text(os_release)
        script = (ROOT / "configs/setup").read_text().replace("/etc/", f"{tmp_path}/")
        (tmp_path / "configs").mkdir()
        (tmp_path / "configs/setup").write_text(script)
        shutil.copy(ROOT / "configs/conda.txt", tmp_path / "configs")
        commands = {"cc": "", "make": "", "id": f"echo {uid}"}
        commands["c++"] = f"! grep -q '<{lacking}>'"
        commands["sudo"] = 'printf "as root: "; exec "$@"' if may_sudo else "exit 1"
        commands |= {name: f'echo "ran {name} $*"' for name in ("apt-get", *tools)}
        for name, body in commands.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        for name in ("dirname", "grep", "sort", "env"):
            (tmp_path / name).symlink_to(shutil.which(name))
        command = [shutil.which("bash"), tmp_path / "configs/setup", *arguments]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("release", "uid", "prefix"), [(12, 0, ""), (13, 1000, "as root: ")])
def test_debian_installs_just_what_it_lacks_and_says_so(setup, release, uid, prefix):
    run = setup(DEBIAN.format(release), uid, "uv.h", tools=["conda"])
    said, updated, installed = run.stdout.splitlines()
    assert run.returncode == 0
    assert said.endswith("apt-get: libuv1-dev")
    assert updated.startswith(f"{prefix}ran apt-get update")
    assert installed.startswith(f"{prefix}ran apt-get install")
    assert installed.endswith("--no-install-recommends libuv1-dev")


@pytest.mark.parametrize(
    ("os_release", "tools"),
    [(FEDORA, ["micromamba", "conda"]), (FEDORA, ["mamba"]), (DEBIAN.format(13), ["conda"])],
)
def test_elsewhere_or_without_root_the_first_conda_tool_is_used(setup, tmp_path, os_release, tools):
    run = setup(os_release, 1000, "uv.h", tools=tools, may_sudo=False)
    _, created = run.stdout.splitlines()
    assert run.returncode == 0
    assert created.startswith(f"ran {tools[0]} create --yes --quiet --prefix {tmp_path}/.conda ")
    assert "--override-channels --channel conda-forge sysroot_linux-" in created
    assert {"libuv", "gxx=14"} < set(created.split()) and "#" not in created


def test_without_a_conda_tool_one_line_says_how_to_get_one(setup):
    run = setup(FEDORA, 0, "uv.h")
    (line,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (1, "")
    assert "micromamba" in line and line.endswith(": libuv1-dev")


def test_a_check_installs_nothing(setup):
    run = setup(DEBIAN.format(12), 0, "uv.h", arguments=["--check", "build"])
    assert (run.returncode, run.stdout, run.stderr) == (1, "", "")


def test_a_complete_machine_is_left_alone(setup):
    run = setup(FEDORA, 1000, "nothing")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
