"""Puts libembcache, embcached, embctl and the examples into the wheel. pyproject.toml names it."""

import ctypes.util
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libembcache.so.0"
# The headers that each needs, beside the library's own.
NEEDS = {
    LIBRARY: ["xxhash.h"],
    "embctl": ["jansson.h"],
    "embcached": [
        "rocksdb/db.h",
        "liburing.h",
        "uv.h",
        "toml++/toml.h",
        "microhttpd.h",
    ],
}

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


class NativeHook(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        names = self._build()
        if version == "editable":  # the package finds the checkout's build/ by itself
            return
        for example in Path(self.root, "client", "examples").glob("*.py"):
            build_data["force_include"][str(example)] = f"embcache/examples/{example.name}"
        for name in names:
            self._add(name, build_data)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def _build(self) -> list[str]:
        """Builds what this machine has the headers for. The rest may be installed on it."""
        possible = shutil.which("make") and has_headers(NEEDS[LIBRARY])
        names = [name for name, headers in NEEDS.items() if possible and has_headers(headers)]
        if not names and not ctypes.util.find_library("embcache"):
            raise RuntimeError(
                "embcache needs make, a C compiler and xxhash.h, or else an installed libembcache. "
                "On Debian, run configs/setup, or: apt-get install make gcc libxxhash-dev"
            )
        for name in NEEDS.keys() - names:
            self.app.display_warning(f"{name} is left out; configs/setup installs what it needs")
        if names:
            # A newer compiler's new warning must not stop an install.
            command = ["make", "WARNINGS=-Wall", *(f"build/{name}" for name in names)]
            env = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MAKELEVEL")}
            subprocess.run([*command, "VARIANT=release"], cwd=self.root, env=env, check=True)
        return names

    def _add(self, name: str, build_data: dict[str, Any]) -> None:
        stripped = Path(self._staging.name, name)
        built = Path(self.root, "build", name)
        subprocess.run(["strip", "--strip-debug", "-o", stripped, built], check=True)
        build_data["force_include"][str(stripped)] = f"embcache/bin/{name}"
        if name != LIBRARY:
            launcher = stripped.with_suffix(".launcher")
            launcher.write_text(LAUNCHER.format(name))
            launcher.chmod(0o755)
            build_data["shared_scripts"][str(launcher)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
