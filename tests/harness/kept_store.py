"""The store of format 1 in tests/fixtures/, which every later build must open, and how the first
release made it. Never write it again: a new format gets a folder and a module of its own."""

import shutil
import sys
from pathlib import Path

import numpy as np

import embcache
from harness.builds import ROOT
from harness.daemon import Daemon
from harness.player import scan_all

FOLDER = ROOT / "tests" / "fixtures" / "format-1"
MODEL = "kept"
KEYS = np.array([0, 1, 2**32, 2**63, 2**64 - 1, *range(100, 119)], np.uint64)
TABLES = {
    "sgd": {"optimizer": "sgd", "dim": 1},
    "adagrad": {"optimizer": "adagrad", "dim": 3, "dtype": "fp16", "initial_accumulator": 0.5},
    "rowwise": {"optimizer": "rowwise_adagrad", "dim": 17, "dtype": "bf16", "init": "normal"},
    "adam": {"optimizer": "adam", "dim": 8, "ttl_steps": 1000},
    "partial": {"optimizer": "partial_rowwise_adam", "dim": 5, "state_dtype": "bf16", "seed": 7},
    "sparse é": {"optimizer": "sparse_adam", "dim": 2, "dtype": "bf16", "state_dtype": "bf16"},
}
SNAPSHOT_STEP, LAST_STEP = 5, 7


def all_rows(client):
    return {
        f"{snapshot or 'commit'}/{name}/{array}": values
        for snapshot in (None, "earlier")
        for name, spec in TABLES.items()
        for array, values in scan_all(client.table(name, **spec), snapshot=snapshot).items()
    }


def check(client):
    assert [info.name for info in client.tables()] == list(TABLES)
    assert client.step_count == LAST_STEP
    assert [(s.name, s.step_count) for s in client.snapshots()] == [("earlier", SNAPSHOT_STEP)]
    assert client.verify() > 0
    found = all_rows(client)
    with np.load(FOLDER / "rows.npz") as expected:
        assert sorted(found) == sorted(expected)
        for name, values in found.items():
            assert values.tobytes() == expected[name].tobytes(), name
        for name in TABLES:
            table = client.open_table(name)
            assert (len(table), table.step) == (len(KEYS), LAST_STEP)
            for array, values in table.read(np.sort(KEYS)).items():
                assert values.tobytes() == expected[f"commit/{name}/{array}"].tobytes()


def make(folder):
    """It has merged runs, runs on top of them, a snapshot and a dropped table."""
    random = np.random.default_rng(0)
    with Daemon() as daemon:
        client = daemon.start().connect(MODEL)
        dropped = client.table("dropped", dim=4, optimizer="sgd")
        dropped.write(KEYS, weight=np.ones((len(KEYS), 4)))
        tables = [client.table(name, **spec) for name, spec in TABLES.items()]
        for step in range(1, LAST_STEP + 1):
            keys = KEYS[:: 1 if step < 3 else step]
            batch = client.lookup([embcache.Feature(t, keys, None, pooling="none") for t in tables])
            gradients = [random.standard_normal(o.shape, np.float32) for o in batch.outputs]
            client.step([(batch, gradients)], lr=0.1)
            if step == 3:
                dropped.drop()
            if step == SNAPSHOT_STEP:
                client.snapshot("earlier")
            client.commit()
        folder.mkdir(parents=True)
        np.savez_compressed(folder / "rows.npz", **all_rows(client))
        daemon.stop()
        shutil.copytree(daemon.store, folder / "store")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
