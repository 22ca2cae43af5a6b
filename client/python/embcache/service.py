"""Installs this package's daemon as a systemd service: ``python -m embcache.service install``."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_PROGRAMS = ("embcached", "embctl")
_UNITS = (
    "embcache-publish@.service",
    "embcache-follow@.service",
    "embcached.service",
    "embcached@.service",
)
_INSTANCES = [name.replace("@", "@*") for name in _UNITS]
_BIN = Path("/usr/local/bin")
_UNIT_FOLDER = Path("/usr/local/lib/systemd/system")
_CONFIG = Path("/etc/embcached/embcached.toml")
# The units' hardening hides these from the daemon.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def _systemctl(*arguments: str) -> None:
    if Path("/run/systemd/system").is_dir():
        subprocess.run(["systemctl", *arguments], check=True)


def _install() -> None:
    daemon = _PACKAGE / "bin" / "embcached"
    if not daemon.exists():
        sys.exit(f"{_PACKAGE} has no daemon; install the wheel that `make wheel` builds")
    closed = [folder for folder in daemon.parents if not folder.stat().st_mode & 0o001]
    if closed or any(map(daemon.is_relative_to, _HIDDEN)):
        sys.exit(
            f"the service cannot reach {daemon}; install the package where every user can read "
            "it, outside /home and /tmp, such as in a virtual environment at /opt/embcache"
        )
    os.umask(0o022)
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    subprocess.run(["sh", _PACKAGE / "share/add-user"], env={"PATH": path}, check=True)
    for folder in (_BIN, _UNIT_FOLDER, _CONFIG.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for name in _PROGRAMS:
        (_BIN / name).unlink(missing_ok=True)
        (_BIN / name).symlink_to(_PACKAGE / "bin" / name)
    for name in _UNITS:
        unit = (_PACKAGE / "share" / name).read_text()
        unit = re.sub("(?m)^Documentation=.*\n", "", unit)  # a wheel has no man pages
        (_UNIT_FOLDER / name).write_text(unit.replace("/usr/bin/emb", f"{_BIN}/emb"))
    if not _CONFIG.exists():
        shutil.copyfile(_PACKAGE / "share" / _CONFIG.name, _CONFIG)
    _systemctl("daemon-reload")
    print("Installed. Start the daemon with: systemctl enable --now embcached")


def _uninstall() -> None:
    if (_BIN / "embcached").resolve() != _PACKAGE / "bin" / "embcached":
        sys.exit("the service was not installed from this package")
    _systemctl("stop", *_INSTANCES)
    for pattern in _INSTANCES:
        for link in Path("/etc/systemd/system").glob(f"*.wants/{pattern}"):
            link.unlink()
    for path in [*(_BIN / name for name in _PROGRAMS), *(_UNIT_FOLDER / name for name in _UNITS)]:
        path.unlink(missing_ok=True)
    _systemctl("daemon-reload")
    print("Removed. The config, the stores and their user stay.")


def main() -> None:
    actions = {"install": _install, "uninstall": _uninstall}
    parser = argparse.ArgumentParser(prog="python -m embcache.service", description=__doc__)
    parser.add_argument("action", choices=actions)
    action = parser.parse_args().action
    if os.geteuid() != 0:
        sys.exit("this needs root; without it, run embcached yourself, or use embcache.launch()")
    try:
        actions[action]()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot {action} the service: {error}")


if __name__ == "__main__":
    main()
