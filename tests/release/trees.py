"""The two trees that are compared, each with its programs, library and Python package."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.builds import ROOT
from harness.daemon import Daemon

SMALL_CACHE = {"cache.size": "1MiB"}


def output(*command, env=None, cwd=None):
    env = os.environ | {name: str(value) for name, value in (env or {}).items()}
    run = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert run.returncode == 0, f"{command}:\n{run.stdout[-8000:]}{run.stderr[-8000:]}"
    return run.stdout


@dataclass(frozen=True)
class Tree:
    root: Path

    def built(self, name):
        return self.root / "build" / name

    def daemon(self, settings=None):
        return Daemon(SMALL_CACHE | (settings or {}), program=self.built("embcached"))

    def embctl(self, daemon, *arguments):
        command = self.built("embctl"), "--socket", daemon.socket, "--json", *arguments
        return json.loads(output(*command))

    def job(self, daemon, *calls):
        """Has this tree's package and library run functions of job.py, and gives their results."""
        package = self.root / "client/python"
        path = [package, RELEASE.root / "tests", RELEASE.root / "tests/python"]
        env = {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "EMBCACHE_LIBRARY": self.built("libembcache.so"),
            "EMBCACHE_SOCKET": daemon.socket,
        }
        job = Path(__file__).with_name("job.py")
        answer = output(sys.executable, job, json.dumps(calls, default=str), env=env)
        imported, *results = json.loads(answer)
        assert Path(imported).is_relative_to(package)
        return results


TODAY = Tree(ROOT)
RELEASE = Tree(ROOT / os.environ["EMBCACHE_RELEASED"])
