"""What ``state_dict()`` holds in place of a table's rows: enough to tell whether they are the same.

A marker is int64 [step count, digest, keys...]. The step count alone cannot tell two runs apart,
so the digest covers a few rows that were trained last. A shard has no digest (0), because every
rank must load the same state.

One that also names a snapshot is [step count, ~digest, the snapshot's number, keys...]. Both have
the same length, so either serves as a template to load the other into.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

import embcache

from ._proxy import Proxy
from ._ranks import Integers

_WITNESSES = 16
MARKER_SHAPE = (2 + _WITNESSES,)
SNAPSHOT_PREFIX = "state_dict-"


class Marker(NamedTuple):
    step: int
    digest: int
    keys: Integers
    snapshot: str | None


def snapshot_name(number: int) -> str:
    return f"{SNAPSHOT_PREFIX}{number:016x}"


def note_keys(proxy: Proxy, keys: npt.ArrayLike) -> None:
    array = np.asarray(keys)
    if len(array):
        proxy.witnesses = array[:: -(-len(array) // _WITNESSES)].copy()


def _digest(proxy: Proxy, keys: Integers) -> int:
    if proxy.ranks.size > 1:
        return 0
    return 1 + zlib.crc32(proxy.table.read(keys)["weight"].tobytes())


def make_marker(proxy: Proxy, snapshot: str | None = None) -> torch.Tensor:
    known = proxy.witnesses is not None and proxy.ranks.size == 1
    keys = np.resize(proxy.witnesses, _WITNESSES) if known else np.arange(_WITNESSES)
    if snapshot is None:
        rest = [_digest(proxy, keys), *keys.tolist()]
    else:
        number = int(snapshot.removeprefix(SNAPSHOT_PREFIX), 16)
        rest = [~_digest(proxy, keys[:-1]), number, *keys[:-1].tolist()]
    return torch.tensor([proxy.table.step, *rest], device="cpu")


def read_marker(entry: object) -> Marker | None:
    """None for anything that make_marker() did not make."""
    if not isinstance(entry, torch.Tensor) or entry.is_meta:
        return None
    if (entry.dtype, entry.shape) != (torch.int64, MARKER_SHAPE):
        return None
    step, digest, *rest = entry.tolist()
    if digest >= 0:
        return Marker(step, digest, np.array(rest, np.int64), None)
    return Marker(step, ~digest, np.array(rest[1:], np.int64), snapshot_name(rest[0]))


def check_marker(proxy: Proxy, marker: Marker) -> None:
    """Raises if the table differs from when the marker was made."""
    check_step(proxy, marker.step, marker.snapshot)
    if marker.digest and _digest(proxy, marker.keys) not in (0, marker.digest):
        raise embcache.ConflictError(
            f'table "{proxy.table.name}" is at step {marker.step}, but has other rows than when '
            f"this state was saved. {_advice(marker.snapshot)}"
        )
    proxy.witnesses = marker.keys


def check_step(proxy: Proxy, saved_step: int, snapshot: str | None = None) -> None:
    if saved_step != proxy.table.step:
        shard = f"shard {proxy.ranks.rank} of " if proxy.ranks.size > 1 else ""
        raise embcache.ConflictError(
            f'this state was saved with table "{proxy.table.name}" at step {saved_step}, but '
            f"{shard}the table is at step {proxy.table.step}. {_advice(snapshot)}"
        )


def _advice(snapshot: str | None) -> str:
    which = "that goes with it" if snapshot is None else f'"{snapshot}"'
    return (
        f"Restore the snapshot {which} first only if training is to go back to it, as "
        "snapshot_on_save() and Checkpoints do: that ends every other user of this model. To "
        "evaluate while it trains on, build the model on embcache.connect(snapshot=...) or on "
        "Checkpoints.connect(), and load this state there"
    )
