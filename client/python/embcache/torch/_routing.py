"""The first half of a sharded lookup: each key goes to the rank that owns it.

A rank asks each owner for one piece of each feature. A piece is normally distinct keys, answered
with their rows. Long bags would make that far more data than the output, so there the piece is the
owner's part of every bag, answered with partial sums. For a table that is whole on one rank, that
part is the whole bag, and the other ranks' pieces are empty.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import embcache
from embcache._arguments import address
from embcache._native import library

from ._announcement import announce
from ._bags import Bags
from ._ranks import Integers, Ranks, shard_of


@dataclass(frozen=True)
class Piece:
    keys: Integers
    offsets: Integers | None

    @property
    def rows(self) -> int:
        """In the answer."""
        return len(self.keys) if self.offsets is None else len(self.offsets) - 1


def _pack(pieces: list[Piece]) -> list[Integers]:
    """Each piece's keys and offsets, after the lengths of them all."""
    arrays = [a for p in pieces for a in (p.keys, p.keys[:0] if p.offsets is None else p.offsets)]
    return [np.array([len(array) for array in arrays], np.int64), *arrays]


def _unpack(block: Integers, count: int) -> list[Piece]:
    ends = itertools.accumulate(block[: 2 * count].tolist(), initial=2 * count)
    arrays = [block[start:end] for start, end in itertools.pairwise(ends)]
    return [
        Piece(keys, offsets if len(offsets) else None)
        for keys, offsets in zip(arrays[::2], arrays[1::2], strict=True)
    ]


def _owners_pool(bags: Bags, shards: int) -> bool:
    """Whether partial sums are clearly fewer than rows, allowing for duplicate keys."""
    if bags.offsets is None or bags.mode == "max" or bags.weights is not None:
        return False
    if bags.proxy.owner is not None:
        return True
    return len(bags.keys) >= 2 * shards * (len(bags.offsets) - 1) > 0


def _split_bags(keys: Integers, offsets: Integers, shards: int) -> list[Piece]:
    given = keys, shard_of(keys, shards), offsets
    split_keys, split_offsets = np.empty_like(keys), np.empty((shards, len(offsets)), np.int64)
    library().split_bags(
        *map(address, given), len(offsets) - 1, shards, address(split_keys), address(split_offsets)
    )
    spans = itertools.pairwise(itertools.accumulate(split_offsets[:, -1].tolist(), initial=0))
    return [Piece(split_keys[start:end], own) for (start, end), own in zip(spans, split_offsets)]


def _split(bags: Bags, shards: int) -> tuple[list[Piece], Integers | None]:
    """Returns each owner's piece, and for distinct keys the place of each key among them."""
    if _owners_pool(bags, shards):
        assert bags.offsets is not None
        if bags.proxy.owner is None:
            return _split_bags(bags.keys, bags.offsets, shards), None
        pieces = [Piece(bags.keys[:0], None)] * shards
        pieces[bags.proxy.owner] = Piece(bags.keys.copy(), bags.offsets)
        return pieces, None
    distinct, places = np.unique(bags.keys, return_inverse=True)
    owners = bags.proxy.owners(distinct)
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

    def send(self, call: int, serial: int, urgent: bool) -> None:
        """Starts the exchange of keys and names it ``serial``, unless all ranks have these keys."""
        rank, count = self.ranks.rank, len(self._features)
        blocks = [_pack(pieces) for owner, pieces in enumerate(self.asked) if owner != rank]
        wait = announce(self.ranks, call, self.serial, blocks, urgent)
        if wait is None:
            return
        own = self.asked[rank]

        def arrive() -> list[list[Piece]]:
            served = [_unpack(block, count) for block in wait()]
            return [*served[:rank], own, *served[rank:]]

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
