"""Real small file systems."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

import pytest


@contextlib.contextmanager
def small_disk(folder, size, kind="tmpfs", options="defaults"):
    """A file system with `size` bytes free, which only its holder's /proc entry reaches. Any kind
    but tmpfs needs root."""
    folder.mkdir(exist_ok=True)
    command, mount = ["unshare", "--mount"], f"-o loop,{options} {folder}.image"
    if kind == "tmpfs":
        command, mount = [*command, "--map-root-user"], f"-t tmpfs -o size={size} none"
    else:
        with open(f"{folder}.image", "wb") as image:
            image.truncate(size * 5 // 4 + 2**26)
        subprocess.run([f"mkfs.{kind}", "-q", "-m0", "-b4096", image.name], check=True)
    command += ["sh", "-c", f'mount {mount} "$0" && echo mounted && exec cat', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"this machine allows no private mounts of {kind}")
        disk = Path(f"/proc/{holder.pid}/root{folder}")
        take(disk / "excess", free_bytes(disk) - size)
        yield disk
    Path(f"{folder}.image").unlink(missing_ok=True)


def free_bytes(disk):
    about = os.statvfs(disk)
    return about.f_bavail * about.f_frsize


def take(path, size=2**60):
    """Adds `size` bytes to a file, or as many as there is space for."""
    with path.open("ab") as file:
        step = 2**24
        while size >= 4096 and step >= 4096:
            step = min(step, size) // 4096 * 4096
            try:
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, step)
                size -= step
            except OSError as error:
                assert error.errno == errno.ENOSPC
                step //= 2


def disk_bytes(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
