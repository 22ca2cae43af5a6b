"""A private daemon, for notebooks and tests."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from embcache import _arguments
from embcache._arguments import PathLike
from embcache._client import Client, connect
from embcache._connection import Local
from embcache._errors import DisconnectedError, Error, InvalidError, NotFoundError, StorageError
from embcache._native import find_program

# The shell becomes the daemon, and leaves a watcher on our pipe. If that closes without a line,
# this process has died: the watcher stops the daemon, with which it shares a process group of
# their own, and cleans up.
_WATCHED = """
exec 3<&0 </dev/null
(
    trap '' TERM
    read -r _ <&3 && exit
    kill -TERM 0
    while [ -e /proc/$$/exe ]; do sleep 0.1; done
    rm -rf -- "$0"
) &
exec "$@" 3<&-
"""
# A service's own variables would make the daemon report to systemd in its name.
_NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")


def launch(
    cache_size: int | str | None = None,
    *,
    device: str | None = None,
    path: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
) -> Daemon:
    """Starts a daemon that lasts until ``stop()``, or until this process ends.

    The arguments are cache.size, cache.device and storage.path; ``settings`` has any other keys of
    the config, such as ``{"server.threads": 2}``. Without a path, the store is temporary.
    """
    program = find_program("embcached", "EMBCACHE_DAEMON") or shutil.which("embcached")
    if program is None:
        raise NotFoundError(
            "there is no embcached in this package or on PATH; install the daemon, or the wheel "
            "that `make wheel` builds"
        )
    store = None if path is None else os.path.abspath(os.fsdecode(_arguments.path(path, "path")))
    named = {"cache.size": cache_size, "cache.device": device, "storage.path": store}
    given = [*(settings or {}).items(), *named.items()]
    try:
        return Daemon(program, {key: value for key, value in given if value is not None})
    except OSError as error:
        raise StorageError(f"cannot start embcached: {error}") from error


def _toml(settings: Mapping[str, object]) -> bytes:
    try:
        lines = [
            f"{key} = {json.dumps(value, default=os.fspath, ensure_ascii=False)}\n"
            for key, value in settings.items()
        ]
        return "".join(lines).encode()
    except (TypeError, ValueError) as error:
        raise InvalidError(f"a setting must be a number, a text or a path: {error}") from None


class Daemon(Local):
    """What ``launch()`` returns. As a context manager, it stops at the end of the block."""

    def __init__(self, program: str, settings: Mapping[str, object]) -> None:
        self._owner = os.getpid()
        self._temporary = "storage.path" not in settings
        self._folder = Path(tempfile.mkdtemp(prefix="embcache-"))
        self._process: subprocess.Popen[bytes] | None = None
        self._last_log = ""
        settings = {
            "server.socket": self._folder / "socket",
            "storage.path": self._folder / "store",
            **({"storage.commit_interval": 0} if self._temporary else {}),
            **settings,
        }
        self.socket_path = str(settings["server.socket"])
        try:
            self._start(program, settings)
        except BaseException:
            self._end(kill=True)
            raise
        atexit.register(self.stop)

    def _start(self, program: str, settings: Mapping[str, object]) -> None:
        config = self._folder / "embcached.toml"
        config.write_bytes(_toml(settings))
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, self._folder, program, "--config", config],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={name: v for name, v in os.environ.items() if name not in _NOT_INHERITED},
                start_new_session=True,  # so that Ctrl-C reaches this process alone
            )
        self.pid = self._process.pid
        while self._process.poll() is None:
            with contextlib.suppress(DisconnectedError):
                self.connect("").close()
                return
            time.sleep(0.005)
        raise Error(f"embcached did not start: {self.log.strip()}")

    def connect(
        self, model: str = "default", timeout: float | None = 60.0, *, snapshot: str | None = None
    ) -> Client:
        return connect(self.socket_path, model, timeout, snapshot=snapshot)

    @property
    def log(self) -> str:
        """All that the daemon has printed."""
        with contextlib.suppress(FileNotFoundError):
            self._last_log = (self._folder / "log").read_text(errors="replace")
        return self._last_log

    def stop(self) -> None:
        """Commits and stops, or with a temporary store removes it. In a forked child, nothing."""
        if self._process is None or os.getpid() != self._owner:
            return
        atexit.unregister(self.stop)
        status = self._end(kill=self._temporary)
        if status and not self._temporary:
            raise StorageError(f"embcached ended with status {status}: {self.log[-2000:].strip()}")

    def _end(self, kill: bool) -> int:
        status = 0
        if (process := self._process) is not None:
            (process.kill if kill else process.terminate)()
            status = process.wait()
            assert process.stdin is not None
            with process.stdin, contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
        self._process, self._last_log = None, self.log
        shutil.rmtree(self._folder, ignore_errors=True)
        return status

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<embcache.Daemon at {self.socket_path}{'' if self._process else ', stopped'}>"
