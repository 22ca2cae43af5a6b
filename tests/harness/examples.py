"""Running the examples, and comparing what they record."""

import importlib
import sys

import numpy as np
import torch

from harness import builds

FOLDER = builds.ROOT / "client" / "examples"
TOLERANCE = 1e-4


def load(name):
    if str(FOLDER.parent) not in sys.path:
        sys.path.append(str(FOLDER.parent))
    return importlib.import_module(f"examples.{name}")


def run(name, *arguments):
    torch.set_num_threads(1)  # on a busy machine, its threads spend their time waiting
    load(name).main([str(argument) for argument in arguments])


def recorded(pattern, ranks=1):
    """The arrays of --record, with the shards' rows joined in the order of their keys."""
    shards = [dict(np.load(str(pattern).format(rank=rank))) for rank in range(ranks)]
    joined = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
    for name, keys in [item for item in joined.items() if item[0].endswith(".keys")]:
        order = np.argsort(keys)
        for array in [array for array in joined if array.startswith(name.removesuffix("keys"))]:
            joined[array] = joined[array][order]
    return joined | {"losses": shards[0]["losses"]}


def assert_runs_match(ours, reference, tolerance=TOLERANCE):
    assert len(reference["losses"]) > 1 and len(reference) > 2
    for name, values in reference.items():
        np.testing.assert_allclose(
            ours[name], values, rtol=0, atol=tolerance, equal_nan=False, err_msg=name
        )
