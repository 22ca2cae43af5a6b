"""A KeyedJaggedTensor, checked, copied to the host once and cut up by feature.

TorchRec checks none of its parts against the others, so all of that is done here.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

import embcache

from ._bags import check_offsets, integers, running_total
from ._ranks import Integers


def find_feature(features: Mapping[str, Any], name: str) -> Any:
    if name not in features:
        raise embcache.InvalidError(f'the batch has no feature "{name}", only {list(features)}')
    return features[name]


def _malformed(fault: str) -> NoReturn:
    raise embcache.InvalidError(f'"KeyedJaggedTensor": {fault}')


def _flat(tensor: torch.Tensor, what: str) -> Integers:
    array = integers(tensor, what)
    if tensor.dim() != 1:
        _malformed(f"its {what} must be 1-D, not {tensor.dim()}-D")
    return array


def _read_offsets(tensor: Any) -> Integers:
    lengths, offsets = tensor.lengths_or_none(), tensor.offsets_or_none()
    if offsets is None:
        if lengths is None:
            _malformed("it has neither lengths nor offsets")
        return running_total(integers(lengths, "lengths"))
    given = _flat(offsets, "offsets").copy()
    if lengths is not None and not np.array_equal(np.diff(given), integers(lengths, "lengths")):
        _malformed("its lengths and its offsets disagree")
    return given


class Jagged:
    def __init__(self, tensor: Any) -> None:
        if not hasattr(tensor, "stride_per_key"):
            raise embcache.InvalidError(
                f"features must be a dict or a KeyedJaggedTensor, not {type(tensor).__name__}"
            )
        self._keys = _flat(tensor.values(), "keys")
        self._offsets = _read_offsets(tensor)
        check_offsets(self._offsets, len(self._keys), "KeyedJaggedTensor")
        names, strides = tensor.keys(), tensor.stride_per_key()
        if len(strides) != len(names) or sum(strides) != len(self._offsets) - 1:
            _malformed(
                f"it has {len(self._offsets) - 1} lengths, but {len(names)} features with batch "
                f"sizes {strides}"
            )
        if min(strides, default=0) < 0:
            _malformed(f"its batch sizes are {strides}")
        starts = list(itertools.accumulate(strides, initial=0))
        self._bags = dict(zip(names, itertools.pairwise(starts), strict=True))
        if len(self._bags) != len(names):
            _malformed(
                f'it lists feature "{collections.Counter(names).most_common(1)[0][0]}" twice'
            )
        counts = tensor.length_per_key_or_none()
        if counts is not None and list(counts) != np.diff(self._offsets[starts]).tolist():
            _malformed("its lengths and its length_per_key disagree")

    def span(self, name: str) -> slice:
        first, end = find_feature(self._bags, name)
        return slice(int(self._offsets[first]), int(self._offsets[end]))

    def keys(self, name: str) -> Integers:
        return self._keys[self.span(name)]

    def offsets(self, name: str) -> Integers:
        first, end = find_feature(self._bags, name)
        offsets: Integers = self._offsets[first : end + 1] - self._offsets[first]
        return offsets


def full_batch(tensor: Any, names: Sequence[str], pooled: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gives each example its bag, where a batch holds each distinct bag of a feature only once."""
    inverse = tensor.inverse_indices_or_none()
    if inverse is None:
        if len({len(output) for output in pooled}) > 1:
            _malformed("its features differ in batch size, so it needs inverse_indices")
        return pooled
    listed, indices = inverse
    if indices.dim() != 2 or len(indices) != len(listed):
        _malformed(f"its inverse_indices name {len(listed)} features, but are {indices.shape}")
    on_host = integers(indices, "inverse_indices").reshape(indices.shape)
    places = {name: place for place, name in enumerate(listed)}
    outputs = []
    for name, output in zip(names, pooled, strict=True):
        if name not in places:
            _malformed(f'its inverse_indices lack feature "{name}"')
        own = on_host[places[name]]
        if len(own) and not 0 <= own.min() <= own.max() < len(output):
            _malformed(f'the inverse_indices of "{name}" go beyond its {len(output)} bags')
        outputs.append(output.index_select(0, indices[places[name]].to(output.device)))
    return outputs
