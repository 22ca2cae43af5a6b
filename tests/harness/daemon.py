"""A real embcached in a temporary folder."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from harness import builds

PATIENCE_S = 120.0
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|runtime error: ")


def wait_until(condition, what, timeout=PATIENCE_S):
    """Polls until `condition()` is true, and returns what it gave."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.005)
    return result


class StartFailed(Exception):
    """The daemon ended before it listened."""

    def __init__(self, returncode, log):
        super().__init__(f"embcached exited with {returncode}:\n{log}")
        self.returncode = returncode
        self.log = log


class Daemon:
    """`settings` are config keys, such as {"cache.size": "1MiB"}; a value of None drops a key.

    `prefix` is a command to run the daemon under, which must exec it. The variant and the device
    default to EMBCACHE_TEST_VARIANT and EMBCACHE_TEST_DEVICE, or else to release and cpu. In
    the other variants, the device "cuda" is the emulated GPU. In `env`, None unsets a variable.
    `program` is an embcached to run in place of this tree's.
    """

    def __init__(self, settings=None, *, variant=None, env=None, prefix=(), program=None):
        self.program = program
        self.variant = variant or os.environ.get("EMBCACHE_TEST_VARIANT", "release")
        self.env = dict(env or {})
        self.prefix = list(prefix)
        # Not pytest's tmp_path, whose long names do not fit in a socket address.
        self.folder = Path(tempfile.mkdtemp(prefix="embc-"))
        self.config_path = self.folder / "embcached.toml"
        self.log_path = self.folder / "log"
        self.log_path.touch()
        self.settings = {
            "server.socket": str(self.folder / "socket"),
            "server.threads": 2,
            "cache.device": os.environ.get("EMBCACHE_TEST_DEVICE", "cpu"),
            "cache.size": "16MiB",
            "storage.path": str(self.folder / "store"),
            "storage.commit_interval": 0,
        }
        self.process = None
        self.clients = []
        self.configure(settings)

    @property
    def socket(self):
        return str(self.settings["server.socket"])

    @property
    def store(self):
        return Path(self.settings["storage.path"])

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        """All that the daemon has printed, over all its starts."""
        return self.log_path.read_text(errors="replace")

    def configure(self, settings=None):
        """Changes these keys in the config file."""
        self.settings.update(settings or {})
        lines = [
            f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}\n"
            for key, value in self.settings.items()
            if value is not None
        ]
        self.config_path.write_text("".join(lines))

    def start(self, settings=None, *, env=None, wait=True):
        """`settings` stay for later starts; `env` is for this one alone."""
        assert self.process is None, "stop(), kill() or wait() comes first"
        if settings:
            self.configure(settings)
        program = self.program or builds.built("embcached", self.variant)
        emulated = self.variant != "release" and self.settings["cache.device"] == "cuda"
        defaults = {"EMBCACHE_EMULATE_GPU": "1"} if emulated else {}
        env = {**os.environ, **defaults, **self.env, **(env or {})}
        with self.log_path.open("ab") as log:
            offset = log.tell()
            self.process = subprocess.Popen(
                [*self.prefix, program, "--config", self.config_path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={name: str(value) for name, value in env.items() if value is not None},
            )
        if wait:
            wait_until(lambda: self._listening() or not self.running, "the daemon to listen")
            if not self.running:
                log = self.log_path.read_bytes()[offset:].decode(errors="replace")
                raise StartFailed(self.wait(), log)
        return self

    def _listening(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0

    def connect(self, model="default", timeout=PATIENCE_S, **options):
        """A client, which is closed with the daemon."""
        import embcache

        self.clients.append(embcache.connect(self.socket, model=model, timeout=timeout, **options))
        return self.clients[-1]

    def wait(self, timeout=PATIENCE_S):
        """For an end that the test expects: gives the exit status, or minus the signal."""
        returncode = self.process.wait(timeout)
        self.process = None
        return returncode

    def stop(self, expect=0):
        """SIGTERM. With `expect=None`, any exit status will do."""
        assert self.running, f"the daemon had ended with {self.wait()}:\n{self.log[-8000:]}"
        self.process.terminate()
        returncode = self.wait()
        assert expect in (None, returncode), f"exit status {returncode}:\n{self.log[-8000:]}"
        return returncode

    def kill(self):
        self.process.kill()
        returncode = self.wait()
        assert returncode == -signal.SIGKILL, f"it had ended with {returncode}:\n{self.log[-8000:]}"

    def restart(self, settings=None, *, env=None):
        self.stop()
        return self.start(settings, env=env)

    def wait_for_log(self, pattern, start=0):
        """Waits for a match of `pattern` at or after character `start` of the log."""

        def found():
            alive = self.running
            match = re.compile(pattern).search(self.log, start)
            assert match or alive, f"the daemon ended before {pattern!r}:\n{self.log[-8000:]}"
            return match

        return wait_until(found, f"{pattern!r} in the log")

    def reload(self, settings=None, *, until=r"reloaded|reload failed"):
        """SIGHUP. Returns what was logged by the time that `until` matched."""
        if settings:
            self.configure(settings)
        start = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        self.wait_for_log(until, start)
        return self.log[start:]

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def close(self):
        """Cleans up, and fails if the daemon crashed, cannot stop cleanly or was reported on."""
        try:
            for client in self.clients:
                client.close()
            if self.process is not None:
                self.stop()
            log = self.log
            report = SANITIZER_REPORT.search(log)
            assert report is None, log[report.start() :][:12000]
        finally:
            if self.process is not None:
                self.process.kill()
                self.wait()
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
