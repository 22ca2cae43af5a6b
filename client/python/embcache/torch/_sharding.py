"""The second half of a sharded lookup: rows go back to who asked, and gradients to the owners.

Every exchange is made by the calling thread, in forward(), backward() or prefetch(). So all ranks
issue them in the same order, on the one process group that DistributedDataParallel also uses.
"""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

import embcache

from ._bags import Bags
from ._buffers import Buffer, aligned
from ._gradient import Ticket
from ._lookup import Lookup
from ._parts import look_up_in_parts
from ._ranks import Ranks
from ._routing import Piece, Route

_MOST_PREFETCHED = 2048  # as many as the daemon keeps
_ABSENT = -1.0  # in a gradient's header, in place of its bound
_PREFETCH, _EVALUATE, _TRAIN = range(3)


class _Layout:
    """Places pieces in a flat array. Each rank has a block: a float per feature, then its pieces.

    This rank's own block comes last, and is left out of the exchange.
    """

    def __init__(self, own: int, rows: tuple[tuple[int, ...], ...], dims: tuple[int, ...]) -> None:
        self.headers = [0] * len(rows)
        self.parts: list[list[tuple[int, int, int]]] = [[] for _ in rows]  # start, rows, dim
        self.sizes = [0] * len(rows)
        end = 0
        for rank in [*range(own), *range(own + 1, len(rows)), own]:
            self.headers[rank] = end
            end += aligned(len(dims))
            for count, dim in zip(rows[rank], dims, strict=True):
                self.parts[rank].append((end, count, dim))
                end += aligned(count * dim)
            self.sizes[rank] = 0 if rank == own else end - self.headers[rank]
        self.exchanged = self.headers[own]
        self.total = end

    def view(self, flat: torch.Tensor, rank: int, feature: int) -> torch.Tensor:
        at, rows, dim = self.parts[rank][feature]
        return flat.as_strided((rows, dim), (dim, 1), flat.storage_offset() + at)

    def buffers(self, flat: Buffer) -> list[Buffer]:
        return [flat.part(*part) for parts in self.parts for part in parts]


# Where owners pool, one step's layout is the next one's.
_known_layout = functools.lru_cache(64)(_Layout)


def _layout(ranks: Ranks, pieces: list[list[Piece]], dims: tuple[int, ...]) -> _Layout:
    rows = tuple([tuple([piece.rows for piece in own]) for own in pieces])
    return _known_layout(ranks.rank, rows, dims)


class Sharded:
    """The source of a module whose rows are spread over the ranks."""

    def __init__(self, ranks: Ranks, tables: Sequence[embcache.Table]) -> None:
        self.ranks = ranks
        self._name = zlib.crc32("\0".join(table.name for table in tables).encode())
        self._prefetched: collections.deque[Route] = collections.deque(maxlen=_MOST_PREFETCHED)
        self._serial = 0

    def prefetch(self, features: Sequence[Bags]) -> None:
        self.pass_on_prefetches(features[0].proxy.table.client)
        features = [replace(bags, keys=bags.keys.copy()) for bags in features]
        route = Route(self.ranks, features)
        self.send_keys(route, _PREFETCH)
        self._prefetched.append(route)

    def plan(self, features: Sequence[Bags], device: torch.device) -> Lookup:
        route = next((route for route in self._prefetched if route.is_for(features)), None)
        if route is None:
            route = Route(self.ranks, features)
        else:
            self._prefetched.remove(route)
        return _ShardedLookup(self, route, features, device)

    def send_keys(self, route: Route, call: int) -> None:
        route.send(self._name << 2 | call, self._serial + 1, urgent=call != _PREFETCH)
        self._serial += 1

    def pass_on_prefetches(self, client: embcache.Client) -> None:
        """Tells the daemon of the keys that have come since this was last called."""
        for route in self._prefetched:
            if route.in_flight:
                client.prefetch(route.requests())


class _ShardedLookup:
    def __init__(
        self, source: Sharded, route: Route, features: Sequence[Bags], device: torch.device
    ) -> None:
        self.places = route.places
        self.proxies = [bags.proxy for bags in features]
        self._source, self._route, self._features = source, route, features
        self._ranks = source.ranks
        self._client = self.proxies[0].table.client
        self._device = self._ranks.carrier(device)

    def run(self, train: bool) -> list[torch.Tensor]:
        ranks, route = self._ranks, self._route
        self._source.send_keys(route, _TRAIN if train else _EVALUATE)
        dims = tuple([proxy.table.dim for proxy in self.proxies])
        self._asked = _layout(ranks, route.asked, dims)
        self._served = _layout(ranks, route.served, dims)

        answers, failure = self._serve(train)
        answers[self._served.headers] = float(failure is not None)
        received = answers.new_empty(self._asked.exchanged)
        sent = answers[: self._served.exchanged]
        ranks.start_exchange(received, sent, self._asked.sizes, self._served.sizes)()
        theirs = [at for rank, at in enumerate(self._asked.headers) if rank != ranks.rank]
        if failure is not None or received[theirs].any():
            ranks.raise_everywhere(failure)
        # Only now, so that the reads for later batches do not hold up this one.
        self._source.pass_on_prefetches(self._client)

        by_owner = self._pieces(received, answers)
        return [self._join(index, pieces) for index, pieces in enumerate(by_owner)]

    def _serve(self, train: bool) -> tuple[torch.Tensor, embcache.Error | None]:
        """Looks up every rank's pieces. A rank that fails still takes part, to tell the others."""
        try:
            answers = Buffer.empty(self._client, self._served.total, self._device)
            outputs = [buffer.array for buffer in self._served.buffers(answers)]
            requests = self._route.requests()
            if train:
                batch = self._client.lookup(requests, outputs=outputs)
                self._ticket = Ticket(self._client, requests, batch)
            else:
                look_up_in_parts(self._client, requests, outputs)
        except embcache.Error as error:
            return torch.zeros(self._served.total, dtype=torch.float32, device=self._device), error
        return answers.tensor.to(self._device), None

    def _pieces(self, asked: torch.Tensor, served: torch.Tensor) -> list[list[torch.Tensor]]:
        """For each feature, the piece that each of its owners has of it."""
        own, everyone = self._ranks.rank, range(self._ranks.size)
        return [
            [
                self._served.view(served, rank, index)
                if rank == own
                else self._asked.view(asked, rank, index)
                for rank in (everyone if proxy.owner is None else (proxy.owner,))
            ]
            for index, proxy in enumerate(self.proxies)
        ]

    def _join(self, index: int, pieces: list[torch.Tensor]) -> torch.Tensor:
        if self.places[index] is not None:
            return torch.cat(pieces)
        if len(pieces) == 1:
            # To autograd, views of one tensor could not be changed in place.
            return self._average(index, pieces[0].data)
        output = pieces[0] + pieces[1]
        for piece in pieces[2:]:
            output += piece
        return self._average(index, output)

    def _average(self, index: int, sums: torch.Tensor) -> torch.Tensor:
        bags = self._features[index]
        if bags.mode != "mean" or bags.offsets is None:
            return sums
        lengths = np.maximum(np.diff(bags.offsets), 1)
        return sums / torch.from_numpy(lengths).to(sums).unsqueeze(1)

    def _scatter(self, index: int, values: torch.Tensor, pieces: Sequence[torch.Tensor]) -> float:
        """The reverse of _join(). Returns a bound on what it adds to any row's gradient."""
        if self.places[index] is not None:
            parts = values.split_with_sizes([len(piece) for piece in pieces])
            for piece, part in zip(pieces, parts, strict=True):
                piece.copy_(part)
            return float(torch.linalg.vector_norm(values))
        first = pieces[0].copy_(self._average(index, values))
        for piece in pieces[1:]:
            piece.copy_(first)
        return float(torch.linalg.vector_norm(first)) * len(self._features[index].keys)

    def backward(self, gradients: list[torch.Tensor | None]) -> None:
        ranks, count = self._ranks, len(gradients)
        arrived = Buffer.empty(self._client, self._served.total, self._device)
        received = arrived.tensor.to(self._device)
        sent = received.new_empty(self._asked.exchanged)
        bounds = [
            _ABSENT if values is None else self._scatter(index, values.to_dense(), pieces)
            for index, (values, pieces) in enumerate(
                zip(gradients, self._pieces(sent, received), strict=True)
            )
        ]
        header = received.new_tensor(bounds)
        for rank in range(ranks.size):
            flat, layout = (received, self._served) if rank == ranks.rank else (sent, self._asked)
            flat[layout.headers[rank] :][:count] = header
        exchanged = received[: self._served.exchanged]
        ranks.start_exchange(exchanged, sent, self._served.sizes, self._asked.sizes)()
        if received is not arrived.tensor:
            arrived.tensor.copy_(received)

        # Every owner hears every rank's bounds, so all agree on which tables have a gradient.
        heard = torch.cat([received[at : at + count] for at in self._served.headers]).tolist()
        buffers = self._served.buffers(arrived)
        for index, (bound, buffer) in enumerate(zip(heard, buffers, strict=True)):
            if bound != _ABSENT:
                gradient = self.proxies[index % count].accumulator()
                gradient.add(self._ticket, index, buffer)
                gradient.bound += bound
                gradient.presummed = True
