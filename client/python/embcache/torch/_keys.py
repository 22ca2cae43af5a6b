"""Keys for ids that are strings, as a module takes them."""

from collections.abc import Iterable

import torch

import embcache


def key_of(ids: str | bytes | Iterable[str | bytes]) -> torch.Tensor:
    """``embcache.key_of()`` as an int64 tensor."""
    return torch.as_tensor(embcache.key_of(ids), dtype=torch.int64, device="cpu")
