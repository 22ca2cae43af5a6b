"""The store of format 2 in tests/fixtures/, with a chain of exports, which every later build must
open. `python -m harness.kept_store_2` made them. Never write them again."""

import shutil

import numpy as np

import embcache
from harness.builds import ROOT
from harness.daemon import Daemon
from harness.player import scan_all

FOLDER = ROOT / "tests" / "fixtures" / "format-2"
TABLES = {
    "ftrl": {"optimizer": "ftrl", "dim": 3, "initial_accumulator": 0.1},
    "per row": {"optimizer": "partial_rowwise_adam", "dim": 5, "per_row_step": True},
    "admitting": {"optimizer": "sgd", "dim": 1, "admit_after": 3, "ttl_steps": 6},
    "bounded": {"optimizer": "adagrad", "dim": 2, "dtype": "bf16", "max_rows": 20},
    "altered": {"optimizer": "sgd", "dim": 2, "max_rows": 1000},
}
SNAPSHOT_STEP, LAST_STEP, LATER_STEP = 5, 9, 13
CHAIN = ["link-0", "link-1"]


def train(client, until):
    """Each step's keys and gradients follow from the step count alone."""
    tables = [client.table(name, **spec) for name, spec in TABLES.items()]
    for step in range(client.step_count, until):
        keys = (np.arange(14) * (step % 3 + 1) + step) % 40 - 3
        batch = client.lookup([embcache.Feature(t, keys, None, pooling="none") for t in tables])
        gradients = [np.full(o.shape, 1 / (step + 2), np.float32) for o in batch.outputs]
        client.step([(batch, gradients)], lr=0.125, l1=0.01)


def contents(client, label):
    found = {}
    for info in client.tables():
        numbers = (
            info.step,
            info.rows,
            info.waiting,
            info.ttl_steps,
            info.max_rows,
            info.admit_after,
        )
        rows = scan_all(client.open_table(info.name)) | {"numbers": np.array(numbers)}
        found |= {f"{label}/{info.name}/{array}": values for array, values in rows.items()}
    return found


def expect(client, label, trained=False):
    """Values that were `trained` here may be rounded as another instruction set does."""
    found = contents(client, label)
    with np.load(FOLDER / "rows.npz") as expected:
        assert sorted(found) == sorted(name for name in expected if name.startswith(f"{label}/"))
        for name, values in found.items():
            if trained and values.dtype == np.float32:
                np.testing.assert_allclose(values, expected[name], 1e-2, 1e-6, err_msg=name)
            else:
                assert values.tobytes() == expected[name].tobytes(), name


def check(daemon, scratch):
    client, copy = daemon.connect("kept"), daemon.connect("copy")
    assert client.step_count == LAST_STEP and client.verify() > 0
    expect(client, "commit")
    expect(daemon.connect("kept", snapshot="earlier"), "earlier")
    copy.import_([FOLDER / link for link in CHAIN], replace=True)
    expect(copy, "commit")
    # The counts of waiting keys, the watermarks and the history show in what comes next.
    train(client, LATER_STEP)
    expect(client, "later", trained=True)
    client.export(scratch / "next", after=FOLDER / CHAIN[-1])
    client.export(scratch / "since-earlier", after_snapshot="earlier")
    follower = daemon.connect("follower")
    follower.import_(scratch / "since-earlier")
    copy.import_(scratch / "next")
    for replica in (copy, follower):
        np.testing.assert_equal(contents(replica, ""), contents(client, ""))


def make():
    FOLDER.mkdir()
    with Daemon() as daemon:
        client = daemon.start().connect("kept")
        for step in range(1, LAST_STEP + 1):
            train(client, step)
            if step in (2, 7):
                for name in TABLES:
                    client.open_table(name).delete([1, 4, 9, -1])
            if step == 3:
                client.compact()
                client.open_table("altered").alter(ttl_steps=4, max_rows=None, admit_after=2)
            if step == SNAPSHOT_STEP:
                client.snapshot("earlier")
                client.export(FOLDER / CHAIN[0], snapshot="earlier")
                rows = contents(client, "earlier")
            client.commit()
        client.export(FOLDER / CHAIN[1], after=FOLDER / CHAIN[0])
        follower = daemon.connect("follower")
        follower.import_(FOLDER / CHAIN[0], replace=True)
        rows |= contents(client, "commit")
        daemon.stop()
        shutil.copytree(daemon.store, FOLDER / "store")
        train(client := daemon.start().connect("kept"), LATER_STEP)
        np.savez_compressed(FOLDER / "rows.npz", **rows, **contents(client, "later"))


if __name__ == "__main__":
    make()
