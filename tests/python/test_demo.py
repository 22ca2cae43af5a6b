"""The C demo, run as `make demo` runs it."""

import os
import re
import subprocess

import numpy as np
import pytest

from harness import builds


def run_demo(data, cache="1MiB"):
    builds.built("embcached")
    command = [builds.ROOT / "client/examples/demo/run", builds.built("demo").parent]
    env = os.environ | {"DATA": str(data), "CACHE": cache, "DEVICE": "cpu"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def results(data, cache="1MiB"):
    run = run_demo(data, cache)
    assert run.returncode == 0, run.stderr
    return dict(re.findall(r"^(\w.*?)  +(\S+)", run.stdout, re.MULTILINE))


def sample_rows():
    random = np.random.default_rng(0)
    rows = []
    for _ in range(50):
        integers = [str(value) for value in random.integers(-1, 500, size=13)]
        ids = [f"{value:08x}" for value in random.integers(40, size=26) * 0x3456789]
        cells = [cell if random.random() < 0.8 else "" for cell in integers + ids]
        rows.append([str(random.integers(2)), *cells])
    return rows


def joined(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def test_criteo_trains_to_the_same_bits_in_a_tiny_cache(test_data):
    tiny, large = (results(test_data("criteo-10k.tsv"), cache) for cache in ("1MiB", "1GiB"))
    assert float(tiny["held-out AUC"]) >= 0.73
    assert float(tiny["held-out log loss"]) < 0.48
    assert int(tiny["rows read from disk"]) > 2000
    assert int(large["rows read from disk"]) == 0
    assert tiny["checksum"] == large["checksum"]


def test_the_generated_log_is_learned_and_outgrows_the_default_cache():
    found = results("", cache="")
    assert float(found["held-out AUC"]) > 0.65
    assert int(found["rows read from disk"]) > 2000


def test_a_log_means_the_same_however_it_was_saved(tmp_path):
    rows = sample_rows()
    header = ["label", *(f"I{i}" for i in range(13)), *(f"C{i}" for i in range(26))]
    decimals = [[c + ".0" if c and i < 14 else c.upper() for i, c in enumerate(r)] for r in rows]

    def checksum(text):
        (tmp_path / "a log").write_bytes(text.encode())
        return results(tmp_path / "a log")["checksum"]

    expected = checksum(joined(rows))
    assert checksum("\ufeff" + joined(rows, end="\r\n") + "\r\n") == expected
    assert checksum(joined([header, *decimals], ",").rstrip("\n")) == expected
    assert checksum(joined([[f'"{cell}"' for cell in row] for row in rows], ";", "\r")) == expected
    rows[3][20] = "abc"
    assert checksum(joined(rows)) != expected


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, "2", 'the label is "2"'),
        (0, "#N/A", 'the label is "#N/A"'),
        (3, "1.500", 'column 4 is "1.500", which is not an integer'),
        (20, "6.8E+12", 'column 21 is "6.8E+12", which is not a hex id'),
        (39, "ab\tcd", "expected 40 columns"),
        (39, "\0", "this is not plain text"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(tmp_path, column, cell, message):
    rows = sample_rows()
    rows[6][column] = cell
    (tmp_path / "log").write_text(joined(rows))
    run = run_demo(tmp_path / "log")
    assert run.returncode == 1
    assert f"log:7: {message}" in run.stderr


def test_a_bad_cache_size_ends_the_demo_with_the_daemons_message():
    run = run_demo("", cache="lots")
    assert run.returncode == 1
    assert "cache.size" in run.stderr
