"""Running the examples, and comparing what they record.

Under torchrun, this file runs the DLRM once for each list of arguments in its JSON argument.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).resolve().parents[2] / "client" / "examples"
TOLERANCE = 1e-4


def load(name):
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    return importlib.import_module(name)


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


if __name__ == "__main__":
    load("dlrm").join_job("gloo", 120)
    for arguments in json.loads(sys.argv[1]):
        run("dlrm", *arguments)
    torch.distributed.destroy_process_group()
