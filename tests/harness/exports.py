"""Reading an export as a user would, with json and the safetensors library."""

import json

import numpy as np
from safetensors.numpy import load_file


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def exported(folder, table):
    """A table's rows."""
    shards = [
        load_file(folder / s["file"]) for s in manifest(folder)["shards"] if s["table"] == table
    ]
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}


def absent_keys(folder, table):
    """The count of each key that waits, and 0 for each that was deleted."""
    files = [
        load_file(folder / f["file"]) for f in manifest(folder)["key_files"] if f["table"] == table
    ]
    return {int(k): int(c) for f in files for k, c in zip(f["keys"], f["counts"], strict=True)}
