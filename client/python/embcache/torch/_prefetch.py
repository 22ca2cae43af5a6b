"""Reading ahead, so that the daemon knows which rows to fetch, and which to keep."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch.utils._pytree import tree_leaves

import embcache

T = TypeVar("T")

_DEEP = 16


def _leave_shared_memory(batch: object) -> None:
    """Each tensor from a DataLoader's worker holds a file descriptor, and room in /dev/shm."""
    for leaf in tree_leaves(batch):
        if (
            isinstance(leaf, torch.Tensor)
            and leaf.is_cpu
            and leaf.layout == torch.strided
            and leaf.is_shared()  # type: ignore[no-untyped-call]
        ):
            leaf.data = leaf.detach().clone()


class Prefetcher(Generic[T]):
    """Yields a loader's batches in order, and calls ``announce`` on each ``depth`` batches early.

    ``announce(batch)`` calls ``prefetch()`` on the modules, with what their ``forward()`` will get.
    It runs in the process that iterates, so a DataLoader's workers never use the connection.

    The batches between wait as the loader gave them. To hold none, pass ``keys``: a second iterable
    with an item for each batch, in the same order. ``announce`` then gets those items.
    """

    def __init__(
        self,
        loader: Iterable[T],
        announce: Callable[[Any], object],
        depth: int = 2,
        *,
        keys: Iterable[Any] | None = None,
    ) -> None:
        if depth < 1:
            raise embcache.InvalidError(f"depth must be 1 or more, not {depth}")
        self.loader = loader
        self.announce = announce
        self.depth = depth
        self.keys = keys

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        return self._holding_batches() if self.keys is None else self._beside(iter(self.keys))

    def _beside(self, keys: Iterator[Any]) -> Iterator[T]:
        for item in itertools.islice(keys, self.depth):
            self.announce(item)
        for batch in self.loader:
            for item in itertools.islice(keys, 1):
                self.announce(item)
            yield batch

    def _holding_batches(self) -> Iterator[T]:
        ahead: collections.deque[T] = collections.deque()
        batches = iter(self.loader)
        while True:
            try:
                ahead.append(next(batches))
            except StopIteration:
                break
            except Exception:
                # A loader's failure comes in its turn, after the batches before it.
                yield from ahead
                raise
            if self.depth > _DEEP:
                _leave_shared_memory(ahead[-1])
            self.announce(ahead[-1])
            if len(ahead) > self.depth:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()
