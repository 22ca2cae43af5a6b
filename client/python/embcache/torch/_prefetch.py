"""Reading a few batches ahead, so that their rows are on the way while the trainer works."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import embcache

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Yields a loader's batches in order, and calls ``announce`` on each ``depth`` batches early.

    ``announce(batch)`` calls ``prefetch()`` on the modules, with what their ``forward()`` will get.
    It runs in the process that iterates, so a DataLoader's workers never use the connection.
    """

    def __init__(
        self, loader: Iterable[T], announce: Callable[[T], object], depth: int = 2
    ) -> None:
        if depth < 1:
            raise embcache.InvalidError(f"depth must be 1 or more, not {depth}")
        self.loader = loader
        self.announce = announce
        self.depth = depth

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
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
            self.announce(ahead[-1])
            if len(ahead) > self.depth:
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()
