"""What ``state_dict()`` holds in place of a table's rows: enough to tell whether they are the same.

A marker is int64 [step count, digest, keys...]. The step count alone cannot tell two runs apart,
so the digest covers a few rows that were trained last. A shard has no digest (0), because every
rank must load the same state.
"""

from __future__ import annotations

import zlib

import numpy as np
import numpy.typing as npt
import torch

from ._proxy import Proxy
from ._ranks import Integers

_WITNESSES = 16


def note_keys(proxy: Proxy, keys: npt.ArrayLike) -> None:
    array = np.asarray(keys)
    if len(array):
        proxy.witnesses = array[:: -(-len(array) // _WITNESSES)].copy()


def _digest(proxy: Proxy, keys: Integers) -> int:
    if proxy.ranks.size > 1:
        return 0
    return 1 + zlib.crc32(proxy.table.read(keys)["weight"].tobytes())


def make_marker(proxy: Proxy) -> torch.Tensor:
    known = proxy.witnesses is not None and proxy.ranks.size == 1
    keys = np.resize(proxy.witnesses, _WITNESSES) if known else np.arange(_WITNESSES)
    return torch.tensor([proxy.table.step, _digest(proxy, keys), *keys.tolist()], device="cpu")


def marker_mismatch(proxy: Proxy, marker: object) -> str | None:
    """Says how the table differs from when the marker was made, if it does."""
    table = proxy.table
    shape = (2 + _WITNESSES,)
    if not isinstance(marker, torch.Tensor) or (marker.dtype, marker.shape) != (torch.int64, shape):
        return f'the entry for table "{table.name}" was not written by state_dict()'
    step, digest, *listed = marker.tolist()
    keys = np.array(listed, np.int64)
    if step != table.step:
        return out_of_step(proxy, step)
    if digest and _digest(proxy, keys) not in (0, digest):
        return (
            f'table "{table.name}" is at step {step}, but has other rows than when this state was '
            "saved. Restore the snapshot that goes with it first, or use embcache.torch.Checkpoints"
        )
    proxy.witnesses = keys
    return None


def out_of_step(proxy: Proxy, saved_step: int) -> str:
    shard = f"shard {proxy.ranks.rank} of " if proxy.ranks.size > 1 else ""
    return (
        f'this state was saved with table "{proxy.table.name}" at step {saved_step}, but {shard}'
        f"the table is at step {proxy.table.step}. Restore the snapshot that goes with it first, "
        "or use embcache.torch.Checkpoints"
    )
