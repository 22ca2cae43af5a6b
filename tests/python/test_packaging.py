"""What `make install` and `make deb` give. `make test-debian` tries both in a clean root."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import embcache
from harness import builds
from harness.training import counts, push_out

UNITS = [
    "embcached.service",
    "embcached@.service",
    "embcache-publish@.service",
    "embcache-follow@.service",
]


def needs(program):
    """For Debian's tools, which configs/setup cannot get from conda-forge."""
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def output(*command, **options):
    run = subprocess.run(command, capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout + run.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    builds.make("install", f"PREFIX={folder}", check=True)
    return folder


def test_destdir_stages_an_installation_and_an_edited_config_stays(tmp_path):
    config = tmp_path / "a b/etc/embcached/embcached.toml"
    config.parent.mkdir(parents=True)
    config.write_text("edited")
    builds.make("install", f"DESTDIR={tmp_path}/a b", "PREFIX=/usr", check=True)
    assert config.read_text() == "edited"
    usr = tmp_path / "a b/usr"
    assert {path.name for path in (usr / "bin").iterdir()} == {"embcached", "embctl"}
    assert (usr / "lib/pkgconfig/embcache.pc").read_text().startswith("prefix=/usr\n")
    unit = (usr / "lib/systemd/system/embcached.service").read_text()
    assert "ExecStart=/usr/bin/embcached --config /etc/embcached/embcached.toml\n" in unit


def test_uninstall_removes_all_but_the_config(tmp_path):
    for target in ("install", "uninstall"):
        builds.make(target, f"DESTDIR={tmp_path}/a b", "PREFIX=/usr", check=True)
    assert [path.name for path in tmp_path.rglob("*") if not path.is_dir()] == ["embcached.toml"]


def test_the_version_names_the_commit_rocksdb_and_cuda(prefix):
    program = prefix / "bin/embcached"
    said = dict(line.split(" ", 1) for line in output(program, "--version").splitlines())
    assert list(said) == ["embcached", "commit", "RocksDB", "CUDA"]
    if (builds.ROOT / ".git").exists():
        head = output("git", "rev-parse", "HEAD", cwd=builds.ROOT)
        assert head.startswith(said["commit"].removesuffix("-dirty"))
    (linked,) = re.findall(r"librocksdb\.so\.([\d.]+)\]", output("readelf", "-d", program))
    assert re.fullmatch(r"\d+\.\d+\.\d+", said["RocksDB"]) and said["RocksDB"].startswith(linked)
    nvcc = builds.toolkit() and output(builds.toolkit() / "bin/nvcc", "--version")
    assert f"release {said['CUDA']}," in nvcc if nvcc else said["CUDA"] == "none"


def test_an_old_nvcc_gives_a_cpu_build_and_says_why(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'\n")
    nvcc.chmod(0o755)
    arguments = ["--dry-run", f"NVCC={nvcc}", f"OUT={tmp_path}", f"{tmp_path}/embcached"]
    plan = builds.make(*arguments, capture_output=True, text=True, check=True).stdout
    assert "is release 12.4, and 12.5 or later is needed" in plan
    assert "kernels/cuda/absent.c" in plan and "cudart" not in plan


def test_bash_completes_commands_options_and_the_daemons_names(prefix, daemon, tmp_path):
    client = daemon.connect("ranker")
    for name in ("users", f"$(touch {tmp_path}/obeyed)"):
        client.table(name, dim=1, optimizer="sgd")
    client.snapshot("monday")
    script = """. "$0/share/bash-completion/completions/$1"
    COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
    "_$1" "$0/bin/$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}" """
    for line, expected in {
        "embctl --json snap": "snapshots snapshot",
        "embctl export --s": "--snapshot --since --shard-mib --socket",
        "embctl -m ": "ranker",
        "embctl -m ranker get ": "users",
        "embctl drop --model = ranker snapshot ": "monday",
        "embctl restore -m ranker --from ": "",
        "embctl disconnect ": "2",
        "embcached --ch": "--check-config",
        "embcached --set cache.h": "cache.host_size=",
    }.items():
        env = os.environ | {"EMBCACHE_SOCKET": daemon.socket}
        assert output("bash", "-c", script, prefix, *line.split(" "), env=env) == expected + "\n"
    assert not (tmp_path / "obeyed").exists()


def test_the_library_has_a_soname_needs_libc_alone_and_exports_its_header(prefix):
    dynamic = output("readelf", "-d", prefix / "lib/libembcache.so")
    assert "soname: [libembcache.so.0]" in dynamic
    assert set(re.findall(r"NEEDED.*\[(lib.*)\]", dynamic)) - builds.GLIBC_PARTS == {"libc.so.6"}
    header = output("cc", "-E", "-P", prefix / "include/embcache.h")
    declared = set(re.findall(r"\b(embc_\w+)\(", header))
    for options in (["-D", prefix / "lib/libembcache.so"], ["-g", prefix / "lib/libembcache.a"]):
        assert set(output("nm", "--defined-only", "-j", *options).split()) == declared


@pytest.mark.parametrize(("language", "linking"), [("c", []), ("c++", ["-static"])])
def test_a_program_builds_with_pkg_config_alone(prefix, daemon, tmp_path, language, linking):
    source = """#include <embcache.h>
    int main(void) { embc_client *client; return embc_connect(0, "built", 0, &client, 0); }"""
    env = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = output(
        "pkg-config", "--cflags", "--libs", *["--static"] * len(linking), "embcache", env=env
    )
    compiler = ["cc", "-Wall", "-Wextra", "-Werror", "-x", language, "-", "-o", tmp_path / "a"]
    output(*compiler, *linking, *flags.split(), input=source)
    env = {"LD_LIBRARY_PATH": f"{prefix}/lib", "EMBCACHE_SOCKET": daemon.socket}
    output(tmp_path / "a", env=env)
    assert [model.name for model in daemon.connect("").models()] == ["built"]


def test_the_daemon_takes_the_containers_arguments_and_the_pod_agrees_with_them(prefix):
    image, pod = (
        (prefix / "share/embcache" / name).read_text()
        for name in ("Containerfile", "kubernetes.yml")
    )
    arguments = re.findall(r"--set=[^\s\"\]]+", image.split("ENTRYPOINT")[1] + pod)
    printed = output(prefix / "bin/embcached", *arguments, "--check-config")
    settings = dict(re.findall(r'^([\w.]+) = "(.*)"', printed, re.MULTILINE))
    assert settings["cache.size"] == "60%"
    assert f"value: {settings['server.socket']}}}" in pod
    assert f"mountPath: {settings['storage.path']}}}" in pod
    assert f"containerPort: {settings['metrics.listen'].removeprefix('0.0.0.0:')}}}" in pod


@needs("man")
def test_the_man_pages_render_without_warnings(prefix):
    pages = sorted((prefix / "share/man").glob("*/*"))
    assert [page.name for page in pages] == [
        "embctl.1",
        "libembcache.3",
        "embcached.toml.5",
        "embcached.8",
    ]
    for page in pages:
        run = subprocess.run(["man", "--warnings", "-l", page], capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (0, "")
        assert f"embcache {embcache.__version__}" in run.stdout


@needs("systemd-analyze")
@pytest.mark.parametrize("unit", UNITS)
def test_systemd_accepts_a_unit_and_scores_it_3_or_lower(prefix, unit):
    path = prefix / "lib/systemd/system" / unit
    env = os.environ | {"MANPATH": f"{prefix}/share/man"}
    assert "embcached" not in output("systemd-analyze", "verify", path, env=env)
    report = output("systemd-analyze", "security", "--offline=true", path)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


def test_the_two_units_are_hardened_alike_and_not_so_as_to_break_cuda():
    plain, template = (
        (builds.ROOT / "configs" / unit).read_text().split("StateDirectoryMode")[1]
        for unit in UNITS[:2]
    )
    assert plain == template
    assert not re.search("^(PrivateDevices|ProtectClock|ProcSubset)", plain, re.MULTILINE)


def test_the_templates_publish_and_follow_the_model_that_they_are_named_for(
    prefix, daemon, tmp_path
):
    daemon.connect("trained").advance(7)
    for verb, model in (("publish", "trained"), ("follow", "served")):
        unit = (prefix / f"lib/systemd/system/embcache-{verb}@.service").read_text()
        command = re.search(r"^ExecStart=(.*)", unit.replace("%i", model), re.MULTILINE)[1]
        settings = {"FOLDER": str(tmp_path), "OPTIONS": f"--once --socket {daemon.socket}"}
        output("sh", "-c", command, env=os.environ | settings)
    assert daemon.connect("served").step_count == 7


def test_the_template_gives_each_gpu_its_own_socket_and_store(prefix):
    unit = (prefix / "lib/systemd/system/embcached@.service").read_text().replace("%i", "1")
    settings = dict(re.findall(r"^(\w+)=(.*)", unit.replace("\\\n", ""), re.MULTILINE))
    assert "cache.device=cuda:1" in settings["ExecStart"]
    command = settings["ExecStart"].replace("$OPTIONS", "--set cache.device=cpu --check-config")
    printed = output(*command.split())
    assert f'server.socket = "/run/{settings["RuntimeDirectory"]}/' in printed
    assert f'storage.path = "/var/lib/{settings["StateDirectory"]}"' in printed
    assert settings["RuntimeDirectory"] == settings["StateDirectory"] == "embcached-1"


@needs("systemd-analyze")
def test_the_units_filter_allows_every_system_call_that_the_daemon_makes(make_daemon, tmp_path):
    def expand(name):
        if not name.startswith("@"):
            return {name}
        return set().union(*map(expand, re.findall(r"^ +([@\w-]+)$", groups[name], re.MULTILINE)))

    listing = output("systemd-analyze", "syscall-filter")
    groups = {group.split()[0]: group for group in listing.split("\n\n") if group.strip()}
    unit = (builds.ROOT / "configs/embcached.service").read_text()
    (allowed,) = re.findall("^SystemCallFilter=(.*)", unit, re.MULTILINE)

    trace = tmp_path / "trace"
    settings = {"cache.size": "1MiB", "cache.host_size": "1MiB", "metrics.listen": "127.0.0.1:0"}
    settings["server.socket_group"] = os.getegid()
    daemon = make_daemon(settings, prefix=["strace", "-Dfqq", f"-o{trace}"])
    client = daemon.connect()
    push_out(client, 4)
    client.snapshot("s")
    daemon.reload({"cache.size": "2MiB"})
    client.restore("s")
    assert set(counts(client.open_table("filler"), np.arange(4096))) == {1}
    client.drop_model()
    daemon.stop()
    made = set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.MULTILINE))
    assert {"memfd_create", "io_uring_setup"} <= made
    assert made - set().union(*map(expand, allowed.split())) == set()


@needs("lintian")
@pytest.mark.skipif((builds.ROOT / ".conda").exists(), reason="the build is conda-forge's")
def test_lintian_finds_no_error_in_the_package():
    builds.make("deb", check=True)
    (package,) = (builds.ROOT / "build").glob(f"embcache_{embcache.__version__}_*.deb")
    output("lintian", "--fail-on", "error", package)
    assert "librocksdb" in output("dpkg-deb", "--field", package, "Depends")
