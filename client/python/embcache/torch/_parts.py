"""A lookup without a ticket, which need not fit in the cache: it is halved until its parts do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import embcache


def output_shape(feature: embcache.Feature) -> tuple[int, int]:
    rows = np.size(feature.keys) if feature.offsets is None else np.size(feature.offsets) - 1
    return rows, feature.table.dim


def look_up_in_parts(
    client: embcache.Client, features: Sequence[embcache.Feature], outputs: Sequence[Any]
) -> None:
    """Fills ``outputs``. A bag is never split, since that would change the order of its sum."""
    try:
        client.lookup(features, train=False, outputs=outputs)
        return
    except (embcache.CacheTooSmallError, embcache.LimitError):
        if len(features) == 1 and output_shape(features[0])[0] <= 1:
            raise
    if len(features) == 1:
        rows = output_shape(features[0])[0]
        spans = (0, rows // 2), (rows // 2, rows)
        outputs = [_output_rows(outputs[0], *span) for span in spans]
        features = [_feature_rows(features[0], *span) for span in spans]
    half = len(features) // 2
    look_up_in_parts(client, features[:half], outputs[:half])
    look_up_in_parts(client, features[half:], outputs[half:])


def _output_rows(output: Any, start: int, stop: int) -> Any:
    if isinstance(output, embcache.DeviceArray):
        dim = output.shape[1]
        return output.view(start * dim, (stop - start, dim))
    return output[start:stop]


def _feature_rows(feature: embcache.Feature, start: int, stop: int) -> embcache.Feature:
    """The part of a feature that gives these rows of its output."""
    offsets = None
    if feature.offsets is not None:
        offsets = np.asarray(feature.offsets)[start : stop + 1]
        start, stop = offsets[0], offsets[-1]
        offsets = offsets - start
    keys = np.asarray(feature.keys)[start:stop]
    weights = None if feature.weights is None else np.asarray(feature.weights)[start:stop]
    return replace(feature, keys=keys, offsets=offsets, weights=weights)
