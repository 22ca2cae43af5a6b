"""Putting a matrix into a table as keys 0 to N - 1, a few rows at a time."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator

import numpy as np
import torch

from ._base import CachedModule
from ._proxy import Proxy

_ELEMENTS_PER_WRITE = 1 << 21

_stand_ins: weakref.WeakSet[CachedModule] = weakref.WeakSet()  # for modules of torch or TorchRec


def spans(rows: int, dim: int) -> Iterator[tuple[int, int]]:
    stride = _ELEMENTS_PER_WRITE // dim
    return ((start, min(start + stride, rows)) for start in range(0, rows, stride))


def write_owned(proxy: Proxy, start: int, **arrays: torch.Tensor) -> None:
    """Writes those of the rows from key ``start`` on that this rank owns."""
    keys = np.arange(start, start + len(arrays["weight"]))
    if (owned := proxy.owns(keys)).any():
        rows = {n: a.detach().to("cpu", torch.float32).numpy()[owned] for n, a in arrays.items()}
        proxy.table.write(keys[owned], **rows)


def write_weights(proxy: Proxy, weights: torch.Tensor) -> None:
    """Every rank has the same ``weights``."""
    for start, stop in spans(len(weights), proxy.table.dim):
        write_owned(proxy, start, weight=weights[start:stop])


def take_over_tables(modules: Collection[CachedModule]) -> None:
    """Earlier modules lose the untrained tables that these now have, which got new weights."""
    taken = {
        (id(p.table.client), p.table.name): p.table for m in modules for p in m._proxies.values()
    }
    for earlier in _stand_ins:
        for proxy in earlier._proxies.values():
            table = taken.get((id(proxy.table.client), proxy.table.name))
            if table is not None and not table.step:
                earlier._lost_table = table.name
    _stand_ins.update(modules)


def adopt_weights(proxy: Proxy, weights: torch.Tensor) -> None:
    """Copies rank 0's weights, as DistributedDataParallel does, unless the table is trained."""
    ranks = proxy.ranks
    shards = ranks.gather((ranks.together(lambda: proxy.table.step), weights.is_meta))
    if trained := max(step for step, _ in shards):
        proxy.mismatch = (
            f"has the rows and optimizer state of an earlier run, at step {trained}, but no "
            "checkpoint was loaded to go with them. Resume from one, or start afresh with "
            "client.drop_model() or another model name"
        )
    if trained or shards[0][1]:
        return
    for start, stop in spans(len(weights), proxy.table.dim):
        part = weights.detach()[start:stop]
        part = ranks.from_first(torch.empty_like(part, device="cpu") if part.is_meta else part)
        ranks.together(lambda: write_owned(proxy, start, weight=part))  # noqa: B023
