"""Fixtures for every pytest suite. docs/development.md describes them."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from harness import builds
from harness.daemon import Daemon

# The package under test is the one in this tree, in child processes too.
PACKAGE = str(builds.ROOT / "client" / "python")
sys.path.insert(0, PACKAGE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGE, os.environ.get("PYTHONPATH")]))
os.environ["EMBCACHE_LIBRARY"] = str(builds.folder() / "libembcache.so")
os.environ["EMBCACHE_DAEMON"] = str(builds.folder() / "embcached")
# No test may reach a daemon that it did not start.
os.environ["EMBCACHE_SOCKET"] = "/nonexistent/embcached.sock"

pytest.register_assert_rewrite("harness.reference")


def pytest_configure(config):
    config.addinivalue_line("markers", "emulator: needs the emulated CUDA back end")


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and not builds.has_emulator():
        pytest.skip("the CUDA toolkit is not installed")


@pytest.fixture
def make_daemon():
    """make_daemon(settings, variant=, env=, prefix=, start=True) gives a harness.daemon.Daemon."""
    builds.built("libembcache.so")
    with contextlib.ExitStack() as stack:

        def make(settings=None, *, start=True, **options):
            daemon = stack.enter_context(Daemon(settings, **options))
            # pytest shows what was printed only if the test failed.
            stack.callback(lambda: print(daemon.log[-8000:]))
            return daemon.start() if start else daemon

        yield make


@pytest.fixture
def daemon(make_daemon):
    return make_daemon()


@pytest.fixture
def client(daemon):
    return daemon.connect()


@pytest.fixture
def test_data():
    """test_data(name) gives the path of a real data set, or skips the test."""

    def find(name):
        folder = os.environ.get("EMBCACHE_TEST_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"EMBCACHE_TEST_DATA does not name a folder with {name}")
        return Path(folder).resolve() / name

    return find
