"""Programs that were written against the release work with today's daemon and library."""

import re
import sys

import pytest
from trees import RELEASE, TODAY, output

LIBRARIES = pytest.mark.parametrize("library", [RELEASE, TODAY], ids=["old_library", "new_library"])
SUITES = "client embctl files model steps tables torch_modules".split()


@LIBRARIES
@pytest.mark.parametrize("suite", SUITES)
def test_release_passes_its_own_suites_against_todays_daemon(suite, library, tmp_path):
    """They run the release's Python package and its embctl, and take programs from one folder."""
    programs = {"embcached": TODAY, "embctl": RELEASE, "include": library}
    programs |= {"libembcache.so": library, "libembcache.a": library}
    for name, tree in programs.items():
        (tmp_path / name).symlink_to(tree.built(name))
    # Some tests ask for a daemon into which they can inject faults.
    (tmp_path / "asan").mkdir()
    (tmp_path / "asan/embcached").symlink_to(TODAY.built("check/embcached"))
    (tmp_path / "asan/embctl").symlink_to(RELEASE.built("embctl"))
    chosen = "-m", "not emulator", f"tests/python/test_{suite}.py"
    command = sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen
    env = {"EMBCACHE_BUILD": tmp_path, "PYTHONPATH": ""}
    print(output(*command, env=env, cwd=RELEASE.root))


def demo_checksum(tree, library):
    demo, env = RELEASE.built("shared-demo"), {"LD_LIBRARY_PATH": library.built("")}
    assert str(library.built("libembcache.so")) in output("ldd", demo, env=env)
    with tree.daemon({"cache.size": "16MiB"}) as daemon:
        report = output(demo, env=env | {"EMBCACHE_SOCKET": daemon.start().socket})
    return re.search(r"checksum +(.+)", report)[1]


@pytest.fixture(scope="module")
def released_checksum():
    return demo_checksum(RELEASE, RELEASE)


@LIBRARIES
def test_c_binary_trains_to_the_same_bits(library, released_checksum):
    assert demo_checksum(TODAY, library) == released_checksum
