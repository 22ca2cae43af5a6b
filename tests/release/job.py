"""A trainer that runs under either tree's package, always with the release's test helpers.

Its argument is a JSON list of calls, each a function's name and arguments. It prints their results.
"""

import hashlib
import json
import sys

import numpy as np

import embcache
from harness.kept_store import TABLES
from harness.player import scan_all

# Wide rows overflow the cache, and the rows of "expiring" last for only a few steps.
SPECS = TABLES | {
    "wide": {"optimizer": "adam", "dim": 128},
    "expiring": {"optimizer": "adagrad", "dim": 16, "dtype": "fp16", "ttl_steps": 4},
}
TABLE_FIELDS = (
    "dim optimizer dtype state_dtype init init_scale seed initial_accumulator ttl_steps step"
).split()


def train(steps):
    """Each step's keys and gradients follow from the step count alone."""
    tables = [client.table(name, **spec) for name, spec in SPECS.items()]
    for _ in range(steps):
        random = np.random.default_rng(client.step_count)
        keys = random.integers(6000, size=300).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        batch = client.lookup([embcache.Feature(t, keys, None, pooling="none") for t in tables])
        gradients = [random.standard_normal(o.shape, np.float32) for o in batch.outputs]
        client.step([(batch, gradients)], lr=0.1)


def contents():
    """Each table's declaration and step count, and the shape and a digest of each of its arrays."""
    found = {"step count": client.step_count}
    for info in client.tables():
        table = client.open_table(info.name)
        rows = scan_all(table)
        # A scan reads whole files, but a read finds each row through the indexes.
        rows |= {f"read {n}": a for n, a in table.read(rows["keys"]).items()}
        found[info.name] = {
            **{field: getattr(info, field) for field in TABLE_FIELDS},
            **{n: [a.shape, hashlib.sha256(a.tobytes()).hexdigest()] for n, a in rows.items()},
        }
    return found


def call(method, *arguments):
    getattr(client, method)(*arguments)


def torch_job(folder, steps, save=None):
    """Resumes if it can, trains, and gives the progress that it found and all weights and state."""
    from test_torch_checkpoints import Run

    run = Run(embcache.connect(model="torch"), folder)
    progress = run.checkpoints.restore()
    run.train(steps)
    if save:
        run.checkpoints.save(portable=save == "portable", steps=steps)
    return progress, [np.asarray(part).tobytes().hex() for part in run.state()]


if __name__ == "__main__":
    client = embcache.connect()
    results = [globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]
    print(json.dumps([embcache.__file__, *results]))
