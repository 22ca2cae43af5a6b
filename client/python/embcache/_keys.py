"""Keys for ids that are strings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from embcache._arguments import address, listed
from embcache._errors import InvalidError
from embcache._native import library


@overload
def key_of(ids: str | bytes) -> int: ...  # type: ignore[overload-overlap]
@overload
def key_of(ids: Iterable[str | bytes]) -> NDArray[np.int64]: ...
def key_of(ids: Any) -> int | NDArray[np.int64]:
    """The key of each id: XXH3-64 of its UTF-8, as int64. It is the same in every release.

    Bytes are hashed as they are. One id gives one int, and an array gives one of its shape.
    """
    if isinstance(ids, str | bytes):
        return int(key_of([ids])[0])
    if isinstance(ids, np.ndarray):
        return key_of(ids.ravel().tolist()).reshape(ids.shape)
    encoded = [_encode(id) for id in listed(ids, "ids")]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    keys = np.empty(len(encoded), np.int64)
    library().keys_of(b"".join(encoded), address(offsets), len(keys), address(keys))
    return keys


def _encode(id: object) -> bytes:
    try:
        if isinstance(id, str | bytes):
            return id.encode() if isinstance(id, str) else id
    except UnicodeError:
        pass
    raise InvalidError(f"an id must be bytes or a str of valid Unicode, not {id!r}")
