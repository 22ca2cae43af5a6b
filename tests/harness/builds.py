"""Where the built programs are, and bringing them up to date."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Names a folder that is built already, and is used as it is.
PREBUILT = os.environ.get("EMBCACHE_BUILD")

# Set by the GPU bundle, whose test variant has the real CUDA back end in place of the emulated one.
REAL_GPU = bool(os.environ.get("EMBCACHE_REQUIRE_GPU"))

# Before 2.34, glibc has these beside libc.
GLIBC_PARTS = {"libdl.so.2", "libpthread.so.0", "librt.so.1"}


def folder(variant="release"):
    base = Path(PREBUILT).resolve() if PREBUILT else ROOT / "build"
    return base if variant == "release" else base / variant


def make(*arguments, **options):
    # The flags of an enclosing make name a job server that this process cannot reach.
    env = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS")}
    # Tests run side by side, and two makes must not write the same file.
    command = ["flock", "--close", "Makefile", "make", "-s", *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, **options)


@functools.cache
def built(name, variant="release"):
    """The path of build/[VARIANT/]NAME, brought up to date."""
    path = folder(variant) / name
    if not PREBUILT:
        make(f"VARIANT={variant}", str(path.relative_to(ROOT)), check=True)
    return path


def toolkit():
    """The CUDA toolkit's folder, or None."""
    nvcc = shutil.which(os.environ.get("NVCC", "nvcc"))
    return nvcc and Path(nvcc).resolve().parents[1]


def has_emulator():
    """Whether the test variants have the CUDA back end, which needs the toolkit's headers."""
    return bool(PREBUILT or toolkit())
