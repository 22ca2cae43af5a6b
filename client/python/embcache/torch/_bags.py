"""One feature's input, checked and on the host, from any of the forms that torch accepts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

import embcache

from ._proxy import Proxy
from ._ranks import Integers

_INTEGERS = (torch.int64, torch.int32, torch.uint64)


@dataclass(slots=True)
class Bags:
    proxy: Proxy
    keys: Integers  # may be the caller's memory: whoever keeps them makes a copy
    offsets: Integers | None = None  # our own, B + 1 of them; None with mode "none"
    mode: str = "none"
    weights: torch.Tensor | None = None

    def without(self, key: int) -> Bags:
        kept = self.keys != key
        if kept.all():
            return self
        offsets = None if self.offsets is None else running_total(kept)[self.offsets]
        weights = None if self.weights is None else self.weights[torch.from_numpy(kept)]
        return replace(self, keys=self.keys[kept], offsets=offsets, weights=weights)

    def pool(self, rows: torch.Tensor, places: Integers) -> torch.Tensor:
        """Makes the output here, from distinct rows and the place of each key among them."""
        index = torch.from_numpy(places).to(rows.device)
        if not _sums_in_order(rows.device):
            rows = cast(torch.Tensor, _Gather.apply(rows, index))
            if self.offsets is None:
                return rows
            index = torch.arange(len(index), device=rows.device)  # no gradient below has two terms
        if self.offsets is None:
            return F.embedding(index, rows)
        return F.embedding_bag(
            index,
            rows,
            torch.from_numpy(self.offsets[:-1]).to(rows.device),
            mode=self.mode,
            per_sample_weights=None if self.weights is None else self.weights.to(rows),
        )


def _sums_in_order(device: torch.device) -> bool:
    """Whether torch's own backward adds a row's gradients in a fixed order. CUDA's uses atomics."""
    return device.type == "cpu"


class _Gather(torch.autograd.Function):
    """``rows[index]``, whose backward adds each row's gradients in the order of its uses."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.index, ctx.count = index, len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        used, uses = torch.sort(ctx.index, stable=True)
        starts = torch.searchsorted(used, torch.arange(ctx.count, device=used.device))
        return F.embedding_bag(uses, gradient.contiguous(), starts, mode="sum"), None


def running_total(counts: np.typing.NDArray[np.integer | np.bool_]) -> Integers:
    """Turns lengths into offsets."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=totals[1:])
    return totals


def integers(tensor: torch.Tensor, what: str) -> Integers:
    """A tensor of any shape, strides and device as a flat array, copied only if need be."""
    if not isinstance(tensor, torch.Tensor):
        raise embcache.InvalidError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _INTEGERS:
        raise embcache.InvalidError(f"{what} must be int32 or int64, not {tensor.dtype}")
    try:
        array = (tensor if tensor.is_cpu else tensor.cpu()).numpy()
    except (RuntimeError, TypeError) as error:
        raise embcache.InvalidError(
            f"{what} must be a plain tensor that holds its values, which those under vmap, on the "
            f"meta device, or of a sparse or nested layout are not ({error})"
        ) from None
    return array.astype(np.int64, copy=False).ravel()


def unnest(nested: Any, what: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and offsets of a nested tensor."""
    jagged = getattr(nested, "layout", None) == torch.jagged
    if not jagged or nested.lengths() is not None or nested._ragged_idx != 1:
        raise embcache.InvalidError(f"nested {what} must be contiguous, with layout=torch.jagged")
    return nested.values(), nested.offsets()


def check_offsets(offsets: Integers, key_count: int, name: str) -> None:
    falls = offsets[1:] < offsets[:-1]
    if len(offsets) == 0:
        fault = "where the last offset is included, offsets cannot be empty"
    elif offsets[0] != 0:
        fault = f"offsets[0] is {offsets[0]}, and must be 0"
    elif np.count_nonzero(falls):
        at = int(falls.argmax())
        fault = f"offsets[{at}] is {offsets[at]}, but that bag ends at {offsets[at + 1]}"
        fault += f" (offsets[{at + 1}])" if at + 2 < len(offsets) else ""
    elif offsets[-1] != key_count:
        fault = f"offsets[{len(offsets) - 1}] is {offsets[-1]}, but there are {key_count} keys"
    else:
        return
    raise embcache.InvalidError(f'"{name}": {fault}')


def check_weights(weights: torch.Tensor, keys: torch.Tensor, mode: str) -> None:
    if not isinstance(weights, torch.Tensor):
        raise embcache.InvalidError(
            f"per_sample_weights must be a tensor, not {type(weights).__name__}"
        )
    if mode != "sum":
        raise embcache.InvalidError(f'per_sample_weights need mode="sum", not "{mode}"')
    if weights.shape != keys.shape or not weights.is_floating_point():
        raise embcache.InvalidError(
            f"per_sample_weights must be floats of the keys' shape, {tuple(keys.shape)}, "
            f"not {weights.dtype} of shape {tuple(weights.shape)}"
        )


def read_bags(
    proxy: Proxy,
    mode: str,
    keys: torch.Tensor,
    offsets: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    *,
    include_last_offset: bool,
    name: str,
) -> Bags:
    """Takes the arguments of nn.EmbeddingBag.forward()."""
    if getattr(keys, "is_nested", False) and offsets is None:
        (keys, offsets), include_last_offset = unnest(keys, "keys"), True
        if weights is not None:
            weights, own_offsets = unnest(weights, "per_sample_weights")
            if not torch.equal(own_offsets, offsets):
                raise embcache.InvalidError("per_sample_weights must be nested as the keys are")
    flat = integers(keys, "keys")
    if weights is not None:
        check_weights(weights, keys, mode)
        weights = weights.reshape(-1)
    if keys.dim() == 2 and offsets is None:
        bounds = np.arange(keys.shape[0] + 1, dtype=np.int64) * keys.shape[1]
    elif keys.dim() == 1 and offsets is not None:
        given = integers(offsets, "offsets")
        if offsets.dim() != 1:
            raise embcache.InvalidError(f'"{name}": offsets must be 1-D, not {offsets.dim()}-D')
        bounds = np.empty(len(given) + (not include_last_offset), np.int64)
        bounds[len(given) :] = len(flat)
        bounds[: len(given)] = given
        check_offsets(bounds, len(flat), name)
    else:
        raise embcache.InvalidError(
            f'"{name}": keys must be 1-D with offsets or 2-D without, but they are '
            f"{keys.dim()}-D {'without' if offsets is None else 'with'}"
        )
    return Bags(proxy, flat, bounds, mode, weights)
