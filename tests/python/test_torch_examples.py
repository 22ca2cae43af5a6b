"""The examples against plain torch on real data, and the files that they read."""

import gzip
import re

import numpy as np
import pytest

from harness import examples
from harness.examples import assert_runs_match, recorded

readers = examples.load("readers")


@pytest.mark.parametrize(
    ("example", "data", "options"),
    [
        ("dlrm", "criteo-10k.tsv", ["--optimizer", "adagrad"]),
        ("dlrm", "criteo-10k.tsv", ["--optimizer", "sparse_adam", "--rows", 2500]),
        ("movielens", "movielens/ratings.csv", []),
    ],
)
def test_example_with_the_smallest_cache_follows_plain_torch(
    daemon, test_data, tmp_path, capsys, example, data, options
):
    common = [example, test_data(data), "--cache", "1MiB", *options]
    examples.run(*common, "--record", tmp_path / "ours.npz")
    written, read = re.search(r"(\d+) rows written .* (\d+) read", capsys.readouterr().out).groups()
    assert int(written) > 1000 and int(read) > 100
    examples.run(*common, "--record", tmp_path / "plain.npz", "--plain", "--socket", daemon.socket)
    assert_runs_match(recorded(tmp_path / "ours.npz"), recorded(tmp_path / "plain.npz"))


@pytest.mark.parametrize(
    "arguments", [["dlrm", "--rows", 3000], ["movielens", "--batch", 1024, "--lr", 0.1]]
)
def test_example_learns_from_made_up_data_and_can_be_run_again(daemon, tmp_path, arguments):
    runs = []
    for _ in range(2):
        examples.run(*arguments, "--socket", daemon.socket, "--record", tmp_path / "run.npz")
        runs.append(recorded(tmp_path / "run.npz"))
    assert runs[0]["losses"][-5:].mean() < 0.95 * runs[0]["losses"][:5].mean()
    assert_runs_match(*runs, tolerance=0)


def test_ngram_example_follows_plain_torch_and_its_delta_holds_what_changed(
    make_daemon, tmp_path, capsys
):
    pytest.importorskip("transformers")
    daemon = make_daemon({"cache.size": "1MiB"})
    common = ["ngrams", "--rows", 60_001, "--steps", 30, "--socket", daemon.socket]
    examples.run(*common, "--record", tmp_path / "ours.npz", "--delta", tmp_path / "delta")
    read, written = re.search(r"(\d+) rows read .* (\d+) written", capsys.readouterr().out).groups()
    assert int(read) > 10_000 and int(written) > 1000
    examples.run(*common, "--record", tmp_path / "plain.npz", "--plain")
    ours = recorded(tmp_path / "ours.npz")
    assert_runs_match(ours, recorded(tmp_path / "plain.npz"))
    assert ours["losses"][-5:].mean() < 0.95 * ours["losses"][:5].mean()

    base, copy, keys = daemon.connect("example-ngrams"), daemon.connect("copy"), np.arange(60_001)
    changed = (base.open_table("ngrams").read(keys)["weight"] != ours["weight"]).any(1).sum()
    base.export(tmp_path / "base", snapshot="pretrained")
    copy.import_(tmp_path / "base")
    # A sequence's last token predicts nothing, so its rows are stepped without a change.
    assert 0 < changed <= copy.import_(tmp_path / "delta").rows < 1.1 * changed < len(keys)
    np.testing.assert_array_equal(copy.open_table("ngrams").read(keys)["weight"], ours["weight"])


CLICK = ["1", "3.0", "", *["-1"] * 11, "ffffffffffffffff", "", *["0a"] * 24]


def test_click_log_is_read_however_it_was_saved(tmp_path):
    header = ["label", *(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))]
    for content in (
        ("\t".join(CLICK) + "\n").encode(),
        gzip.compress("\t".join(CLICK).encode()),
        f"{','.join(header)}\r\n\r\n{','.join(CLICK)}\r\n".encode("utf-8-sig"),
        ";".join(f'"{cell}"' for cell in CLICK).encode("utf-16"),
    ):
        (tmp_path / "log").write_bytes(content)
        labels, counts, ids = readers.read_criteo(tmp_path / "log")
        assert labels.tolist() == [1]
        np.testing.assert_allclose(counts, [[np.log(4), *[0] * 12]], rtol=1e-6)
        assert ids.tolist() == [[-1, readers.NO_ID, *[10] * 24]]


def test_ratings_are_read_in_every_movielens_format(tmp_path):
    for text in (
        "userId,movieId,rating,timestamp\n7,31,2.5,1260759144\n",
        "# from pandas\n7.0,31.0,2.5\n",
        "7::31::2.5::978300760\n",
        "7\t31\t2.5\t881250949",
        "rating;user;item\r\n2,5;7;31\r\n",
    ):
        (tmp_path / "ratings").write_text(text)
        columns = readers.read_movielens(tmp_path / "ratings")
        assert [column.tolist() for column in columns] == [[7], [31], [2.5]]


@pytest.mark.parametrize(
    ("example", "text", "message"),
    [
        ("dlrm", None, "data: No such file"),
        ("dlrm", "", "has no rows"),
        ("dlrm", "\t".join(CLICK) + "\n1\t2\n", "data:2: expected a label, 13 counts and 26 ids"),
        ("dlrm", "\t".join(["2", *CLICK[1:]]), 'data:1: the label must be 0 or 1, not "2"'),
        ("dlrm", "\t".join([*CLICK[:-1], "xyz"]), "an id must be a hexadecimal number"),
        ("dlrm", "\t".join(["1", "1.382", *CLICK[2:]]), 'without separators, not "1.382"'),
        ("dlrm", "\t".join(["#DIV/0!", *CLICK[1:]]), 'data:1: the label .* not "#DIV/0!"'),
        ("movielens", "1,2,3\n#N/A,2,3\n", 'data:2: the user .* not "#N/A"'),
        ("movielens", "1,2,3\n1,2,nan\n", 'data:2: the rating must be a plain number, not "nan"'),
        ("movielens", "user,rating\n", "the header must name one movie column"),
    ],
)
def test_bad_file_ends_the_example_with_its_line(daemon, tmp_path, example, text, message):
    if text is not None:
        (tmp_path / "data").write_text(text)
    with pytest.raises(SystemExit, match=message):
        examples.run(example, tmp_path / "data", "--socket", daemon.socket)
