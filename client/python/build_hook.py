"""Puts libembcache, embcached, embctl and the examples into the wheel. pyproject.toml names it.

On a machine that has the daemon's libraries, or an installed embcache, the programs are built
against the system. Otherwise, and for `make wheel`, they are built with conda-forge's compiler and
carry their libraries, so that they need glibc alone.
"""

import asyncio
import ctypes.util
import functools
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libembcache.so.0"
PROGRAMS = [LIBRARY, "embctl", "embcached"]
CLIENT_HEADERS = {LIBRARY: ["xxhash.h"], "embctl": ["xxhash.h", "jansson.h"]}
SHARED_FILES = ["add-user", "*.service", "embcached.toml", "alerts.yml", "dashboard.json"]
GLIBC = (2, 28)
# The packages whose headers or static libraries are compiled into the programs.
COMPILED_IN = ("tomlplusplus", "xxhash")

NOTICES_HEADING = """\
The programs of this wheel use what follows, each under its own licence. The folders beside this
file have the texts. The libraries in embcache/lib are conda-forge's builds, unchanged, and may be
replaced. Each package's feedstock at conda-forge names its source and has its recipe.

"""
CUDA_NOTICE = "The CUDA runtime, by NVIDIA: CUDA Toolkit EULA (docs.nvidia.com/cuda/eula)\n"

# The command on PATH. It does not import the package, which would load NumPy.
LAUNCHER = """#!python
import importlib.util, os, signal, sys

program = os.path.join(os.path.dirname(importlib.util.find_spec("embcache").origin), "bin", {!r})
for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored_by_python, signal.SIG_DFL)
os.execv(program, [program, *sys.argv[1:]])
"""


def has_headers(headers: list[str]) -> bool:
    probe = "".join(f"#if !__has_include(<{header}>)\n#error\n#endif\n" for header in headers)
    command = "${CC:-cc} $CPPFLAGS -E -"
    done = subprocess.run(command, shell=True, input=probe.encode(), capture_output=True)
    return done.returncode == 0


def dynamic_section(path: Path, conda: Path) -> str:
    return subprocess.check_output([conda / "bin/readelf", "-dVW", path], text=True)


def make_environment(root: Path, prefix: Path) -> None:
    """As configs/setup would, but pip's user may have no conda tool, so this uses a library."""
    import rattler

    arch = platform.machine().removeprefix("x86_")
    lines = (root / "configs/conda.txt").read_text().replace("ARCH", arch).splitlines()
    specs = [line for line in lines if not line.startswith("#")]

    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    asyncio.run(install())


class Bundle:
    """The libraries that programs need from a conda environment, and their notices."""

    def __init__(self, conda: Path) -> None:
        self._conda = conda
        self._records = [json.loads(path.read_text()) for path in conda.glob("conda-meta/*.json")]
        self._used = {r["name"]: r for r in self._records if r["name"] in COMPILED_IN}
        self.files: dict[str, Path] = {}  # by their places in the package

    def add_needs_of(self, path: Path) -> None:
        described = dynamic_section(path, self._conda)
        for major, minor in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", described):
            if (int(major), int(minor)) > GLIBC:
                raise RuntimeError(f"{path.name} needs glibc {major}.{minor}")
        for place in (f"lib/{name}" for name in re.findall(r"NEEDED.*\[(.*)\]", described)):
            record = next((r for r in self._records if place in r["files"]), None)
            if record is not None and place not in self.files:
                self._used[record["name"]] = record
                # The environment's own copy may have this machine's paths written into it.
                self.files[place] = Path(record["extracted_package_dir"], place).resolve()
                self.add_needs_of(self.files[place])

    def add_notices(self, index: Path, with_cuda: bool) -> None:
        lines = [NOTICES_HEADING]
        for name, record in sorted(self._used.items()):
            lines.append(f"{name} {record['version']} ({record['build']}): {record['license']}\n")
            package = Path(record["extracted_package_dir"])
            for folder in (package / "info/licenses", package / "share/licenses"):
                for text in filter(Path.is_file, folder.rglob("*")):
                    self.files[f"notices/{name}/{text.relative_to(folder)}"] = text
        index.write_text("".join(lines) + CUDA_NOTICE * with_cuda)
        self.files["notices/README"] = index


class NativeHook(BuildHookInterface[BuilderConfig]):
    @functools.cached_property
    def _can_build_daemon(self) -> bool:
        return subprocess.run(["configs/setup", "--check", "build"], cwd=self.root).returncode == 0

    @functools.cached_property
    def _portable(self) -> bool:
        if os.environ.get("EMBCACHE_PORTABLE") or Path(self.root, ".conda").exists():
            return True
        return not self._can_build_daemon and not ctypes.util.find_library("embcache")

    @property
    def _given_environment(self) -> Path | None:
        prefix = Path(self.root, os.environ.get("EMBCACHE_CONDA") or ".conda")
        return prefix if prefix.exists() else None

    def dependencies(self) -> list[str]:
        return ["py-rattler>=0.30"] if self._portable and not self._given_environment else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        self._build_data = build_data
        editable = version == "editable"  # the package then finds the checkout's build/ by itself
        conda = self._environment(editable) if self._portable else None
        out = Path(self.root, "build/wheel" if conda and not editable else "build")
        names = self._build(conda, out)
        if editable:
            return
        for example in Path(self.root, "client", "examples").glob("*.py"):
            self._include(example, f"examples/{example.name}")
        for pattern in SHARED_FILES:
            for path in Path(self.root, "configs").glob(pattern):
                self._include(path, f"share/{path.name}")
        staged = [self._stage(out / name, conda) for name in names]
        if conda:
            version_text = subprocess.check_output([out / "embcached", "--version"], text=True)
            self._bundle(staged, conda, with_cuda="CUDA none" not in version_text)
        system = "manylinux_{}_{}".format(*GLIBC) if conda else "linux"
        build_data.update(pure_python=False, tag=f"py3-none-{system}_{platform.machine()}")

    def _environment(self, editable: bool) -> Path:
        if self._given_environment:
            return self._given_environment
        prefix = Path(self.root, ".conda" if editable else "build/wheel/conda")
        self.app.display_info(f"installing a compiler and libraries from conda-forge into {prefix}")
        make_environment(Path(self.root), prefix)
        return prefix

    def _build(self, conda: Path | None, out: Path) -> list[str]:
        names = PROGRAMS
        if not conda and not self._can_build_daemon:  # what is left out is installed already
            possible = CLIENT_HEADERS if shutil.which("make") else {}
            names = [name for name, headers in possible.items() if has_headers(headers)]
        if names:
            out = out.relative_to(self.root)
            make = str(conda / "bin/make") if conda else "make"
            options = ["VARIANT=release", f"OUT={out}", f"EMBCACHE_CONDA={conda or ''}"]
            env = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MAKELEVEL")}
            command = [make, *options, *(str(out / name) for name in names)]
            subprocess.run(command, cwd=self.root, env=env, check=True)
        return names

    def _include(self, path: Path, place: str) -> None:
        self._build_data["force_include"][str(path)] = f"embcache/{place}"

    def _stage(self, built: Path, conda: Path | None) -> Path:
        staged = Path(self._staging.name, built.name)
        strip = str(conda / "bin/strip") if conda else "strip"
        subprocess.run([strip, "--strip-debug", "-o", staged, built], check=True)
        self._include(staged, f"bin/{built.name}")
        if built.name != LIBRARY:
            launcher = staged.with_suffix(".launcher")
            launcher.write_text(LAUNCHER.format(built.name))
            launcher.chmod(0o755)
            self._build_data["shared_scripts"][str(launcher)] = built.name
        return staged

    def _bundle(self, programs: list[Path], conda: Path, with_cuda: bool) -> None:
        """Only libembcache enters the trainer's process, and it can reach nothing that is bundled.

        The others get an RPATH, which unlike a RUNPATH comes before the job's LD_LIBRARY_PATH.
        """
        bundle = Bundle(conda)
        for program in programs:
            own_path = ["--force-rpath", "--set-rpath", "$ORIGIN/../lib"]
            change = ["--remove-rpath"] if program.name == LIBRARY else own_path
            subprocess.run([conda / "bin/patchelf", *change, program], check=True)
            bundle.add_needs_of(program)
        bundle.add_notices(Path(self._staging.name, "notices"), with_cuda)
        for place, path in bundle.files.items():
            self._include(path, place)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
