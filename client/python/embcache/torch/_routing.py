"""The first half of a sharded lookup: each key goes to the rank that owns it.

A rank asks each owner for one piece of each feature. A piece is normally distinct keys, answered
with their rows. Long bags would make that far more data than the output, so there the piece is the
owner's part of every bag, answered with partial sums.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

import embcache

from ._bags import Bags, running_total
from ._ranks import Integers, Ranks, shard_of


@dataclass(frozen=True)
class Piece:
    keys: Integers
    offsets: Integers | None

    @property
    def rows(self) -> int:
        """In the answer."""
        return len(self.keys) if self.offsets is None else len(self.offsets) - 1

    def arrays(self) -> list[Integers]:
        return [self.keys] if self.offsets is None else [self.keys, self.offsets]

    def sizes(self) -> tuple[int, int]:
        return len(self.keys), 0 if self.offsets is None else len(self.offsets)


def _owners_pool(bags: Bags, shards: int) -> bool:
    """Whether partial sums are clearly fewer than rows, allowing for duplicate keys."""
    if bags.offsets is None or bags.mode == "max" or bags.weights is not None:
        return False
    return len(bags.keys) >= 2 * shards * (len(bags.offsets) - 1) > 0


def _split(bags: Bags, shards: int) -> tuple[list[Piece], Integers | None]:
    """Returns each owner's piece, and for distinct keys the place of each key among them."""
    if _owners_pool(bags, shards):
        assert bags.offsets is not None
        owners = shard_of(bags.keys, shards)
        # A pass for each owner; a bag has more keys than there are owners.
        positions = (np.flatnonzero(owners == owner) for owner in range(shards))
        return [Piece(bags.keys[at], np.searchsorted(at, bags.offsets)) for at in positions], None
    distinct, places = np.unique(bags.keys, return_inverse=True)
    owners = shard_of(distinct, shards)
    order = np.argsort(owners.astype(np.min_scalar_type(shards)), kind="stable")
    moved_to = np.empty_like(order)
    moved_to[order] = np.arange(len(order))
    ends = np.cumsum(np.bincount(owners, minlength=shards))
    return [Piece(keys, None) for keys in np.split(distinct[order], ends[:-1])], moved_to[places]


class Route:
    """One batch's keys. ``asked[r][f]`` goes to rank r, and ``served[r][f]`` came from it."""

    def __init__(self, ranks: Ranks, features: Sequence[Bags]) -> None:
        self.ranks = ranks
        self.serial = 0  # the same on all ranks once the keys are sent
        self._features = features
        split = [_split(bags, ranks.size) for bags in features]
        self.places = [places for _, places in split]
        self.asked = [[pieces[owner] for pieces, _ in split] for owner in range(ranks.size)]
        self._served: list[list[Piece]] | None = None
        self._arrive: Callable[[], list[list[Piece]]] | None = None

    def is_for(self, features: Sequence[Bags]) -> bool:
        return all(
            (ours.weights is None) == (theirs.weights is None)
            and np.array_equal(ours.keys, theirs.keys)
            and (ours.offsets is None or np.array_equal(ours.offsets, theirs.offsets))  # type: ignore[arg-type]
            for ours, theirs in zip(self._features, features, strict=True)
        )

    def announce(self, call: int) -> Integers | None:
        """Exchanges the sizes of the pieces, and returns them unless all ranks have these keys.

        ``call`` says what this rank is doing, which must be what the others are doing.
        """
        header = [
            [call, self.serial, *(size for piece in pieces for size in piece.sizes())]
            for pieces in self.asked
        ]
        sent = torch.tensor(header, device=self.ranks.carrier())
        received = torch.empty_like(sent)
        each = [1] * self.ranks.size
        self.ranks.start_exchange(received, sent, each, each)()
        theirs: Integers = received.cpu().numpy()
        others = np.flatnonzero(theirs[:, 0] != call).tolist()
        if others:
            raise embcache.InvalidError(
                f"rank {self.ranks.rank} and ranks {others} are not making the same call; all must "
                "call the same sharded modules in the same order, with or without gradients alike"
            )
        if self.serial and (theirs[:, 1] == self.serial).all():
            return None
        return theirs[:, 2:]

    def send(self, sizes: Integers, serial: int) -> None:
        """Starts the exchange of keys, which goes on in the background."""
        ranks = self.ranks
        arrays = [array for pieces in self.asked for piece in pieces for array in piece.arrays()]
        sent = torch.from_numpy(np.concatenate(arrays)).to(ranks.carrier())
        sent_sizes = [sum(sum(piece.sizes()) for piece in pieces) for pieces in self.asked]
        received = sent.new_empty(int(sizes.sum()))
        wait = ranks.start_exchange(received, sent, sizes.sum(axis=1).tolist(), sent_sizes)

        def arrive() -> list[list[Piece]]:
            wait()
            parts = np.split(received.cpu().numpy(), running_total(sizes.reshape(-1))[1:-1])
            pieces = [
                Piece(keys, offsets if len(offsets) else None)
                for keys, offsets in zip(parts[::2], parts[1::2], strict=True)
            ]
            count = len(pieces) // ranks.size
            return [pieces[start : start + count] for start in range(0, len(pieces), count)]

        self.serial, self._served, self._arrive = serial, None, arrive

    @property
    def in_flight(self) -> bool:
        return self._arrive is not None

    @property
    def served(self) -> list[list[Piece]]:
        if self._arrive is not None:
            self._served, self._arrive = self._arrive(), None
        assert self._served is not None
        return self._served

    def requests(self) -> list[embcache.Feature]:
        """What this rank asks of its own daemon: every rank's pieces, in rank order."""
        return [
            embcache.Feature(
                bags.proxy.table,
                piece.keys,
                piece.offsets,
                pooling="none" if piece.offsets is None else "sum",
            )
            for pieces in self.served
            for bags, piece in zip(self._features, pieces, strict=True)
        ]
