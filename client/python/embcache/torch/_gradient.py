"""A table's gradient, between backward() and zero_grad().

It is never summed by row here. It stays as the tickets of the lookups that it came through, the
gradients of their outputs, and one factor, which is all that scaling and clipping change.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import embcache

from ._buffers import Buffer, wait_for
from ._ranks import Ranks

# The daemon refuses no step whose summed gradients are all below this.
_SURELY_ACCEPTED = 1e12
_SKIPPED = "no row changed. Call zero_grad() to go on, or let a GradScaler skip such steps"


class Ticket:
    """A training lookup that gradients can be applied through, more than once if need be."""

    def __init__(
        self, client: embcache.Client, features: list[embcache.Feature], batch: embcache.Batch
    ) -> None:
        self.features = features
        self.gradients: dict[str, weakref.ref[Gradient]] = {}
        self._client = client
        self._batch: embcache.Batch | None = batch

    def batch(self) -> embcache.Batch:
        # A step ends the daemon's ticket, but in torch a gradient lasts until zero_grad().
        if self._batch is None:
            self._batch = self._client.lookup(self.features, train=True)
        return self._batch

    def used(self) -> None:
        self._batch = None


class Gradient:
    """With several ranks, all make the same calls here, each for the rows that it owns."""

    def __init__(self, table: embcache.Table, ranks: Ranks) -> None:
        self.table = table
        self.ranks = ranks
        self.terms: dict[Ticket, dict[int, Buffer]] = {}
        self.factor = 1.0
        self.bound = 0.0  # on any element of the sum, before the factor; kept for shards alone
        self.presummed = False  # whether some terms are sums over a row's occurrences
        self.applied = False
        self.norm: float | None = None  # with the factor; None until measured

    def add(self, ticket: Ticket, feature: int, values: Buffer) -> None:
        self._fold_factor()
        self.norm = None
        ticket.gradients[self.table.name] = weakref.ref(self)
        features = self.terms.setdefault(ticket, {})
        if feature in features:
            features[feature].tensor.add_(values.tensor)
        else:
            features[feature] = values

    def _fold_factor(self) -> None:
        if self.factor == 1.0:
            return
        for features in self.terms.values():
            for values in features.values():
                wait_for(values.tensor.device)  # another stream may still be filling it
                values.tensor.mul_(self.factor)
        self.bound *= abs(self.factor)
        self.factor = 1.0

    def multiply(self, factor: float) -> None:
        self.factor *= factor
        if self.norm is not None:
            self.norm = self.norm * abs(factor) if math.isfinite(self.norm) else None
        # The daemon takes a factor that is not finite for a bad argument, not for a bad gradient.
        if not abs(self.factor) <= torch.finfo(torch.float32).max:
            self.factor = math.nan
            self._fold_factor()

    def zero(self) -> None:
        for ticket in self.terms:
            ticket.gradients.pop(self.table.name, None)
        self.terms = {}
        self.factor, self.bound, self.norm = 1.0, 0.0, None
        self.presummed = self.applied = False

    def measure(self) -> float:
        """The L2 norm over all rows and ranks; not finite if a step would be refused."""
        if self.norm is None:
            # Who asks for one table's norm is about to ask for those looked up with it.
            wanted = {self: None}
            for ticket in self.terms:
                wanted.update(
                    {other: None for ref in ticket.gradients.values() if (other := ref())}
                )
            unknown = [gradient for gradient in wanted if gradient.norm is None]
            norms = _Request({gradient: {} for gradient in unknown}).measure()
            if len(unknown) > 1 and not all(map(math.isfinite, norms)):
                unknown, norms = [self], _Request({self: {}}).measure()
            for gradient, norm in zip(unknown, norms, strict=True):
                gradient.norm = norm
        assert self.norm is not None
        return self.norm


class _Request:
    """The arguments of one step or measure, for tables that share a client and ranks."""

    def __init__(self, settings: Mapping[Gradient, Mapping[str, Any]]) -> None:
        self.gradients = list(settings)
        self.client = self.gradients[0].table.client
        self.ranks = self.gradients[0].ranks
        self.per_table: dict[Any, dict[str, Any]] = {}
        self.arrays: dict[Ticket, list[Any]] = {}
        self.devices: set[torch.device] = set()
        for gradient, options in settings.items():
            scale = options.get("grad_scale", 1.0) * gradient.factor / self.ranks.size
            self.per_table[gradient.table] = {**options, "grad_scale": scale}
            for ticket, features in gradient.terms.items():
                if ticket not in self.arrays:
                    self.arrays[ticket] = [None] * len(ticket.features)
                for index, values in features.items():
                    self.arrays[ticket][index] = values.array
                    if values.on_gpu:
                        self.devices.add(values.tensor.device)

    def _pairs(self) -> list[tuple[embcache.Batch, list[Any]]]:
        for device in self.devices:
            wait_for(device)
        pairs = [(ticket.batch(), arrays) for ticket, arrays in self.arrays.items()]
        # In torch, a gradient that is zero and not None still counts as a step.
        idle = [gradient.table for gradient in self.gradients if not gradient.terms]
        if idle:
            keys = np.empty(0, np.int64)
            features = [embcache.Feature(table, keys, None, pooling="none") for table in idle]
            zeros = [np.empty((0, table.dim), np.float32) for table in idle]
            pairs.append((self.client.lookup(features, train=True), zeros))
        return pairs

    def measure(self) -> list[float]:
        squares = self.ranks.together(
            lambda: self.client.measure(self._pairs(), per_table=self.per_table)
        )
        totals = self.ranks.total([squares[gradient.table.name] for gradient in self.gradients])
        return [math.sqrt(total) for total in totals]

    def could_be_refused(self) -> bool:
        """The same answer on every rank. Several lookups may not fit in a cache together."""
        return len(self.arrays) > 1 or not all(
            gradient.bound * abs(self.per_table[gradient.table]["grad_scale"]) < _SURELY_ACCEPTED
            for gradient in self.gradients
        )

    def check(self) -> None:
        if not all(map(math.isfinite, self.measure())):
            raise embcache.NotFiniteError(f"a gradient is NaN, infinite or too large; {_SKIPPED}")

    def step(self) -> None:
        def send() -> None:
            shared = self.per_table[self.gradients[0].table]
            alike = all(options == shared for options in self.per_table.values())
            try:
                if alike:
                    self.client.step(self._pairs(), **shared)
                else:
                    self.client.step(self._pairs(), per_table=self.per_table)
            except embcache.NotFiniteError as error:
                raise embcache.NotFiniteError(f"{error}; {_SKIPPED}") from None
            for ticket in self.arrays:
                ticket.used()

        self.ranks.together(send)
        for gradient in self.gradients:
            gradient.applied = True


def apply_gradients(steps: Sequence[tuple[Gradient, Mapping[str, Any]]]) -> None:
    """Updates the rows of each gradient with its hyperparameters: all of them, or none."""
    grouped: dict[tuple[int, int], dict[Gradient, Mapping[str, Any]]] = {}
    for gradient, options in steps:
        if gradient.presummed and options.get("max_gradient"):
            raise embcache.InvalidError(
                f'max_gradient cannot be applied to table "{gradient.table.name}": with a process '
                'group, mode="max" or learned per_sample_weights, the daemon does not see the '
                "outputs' gradients; clamp them with output.register_hook()"
            )
        key = (id(gradient.table.client), id(gradient.ranks.group))
        grouped.setdefault(key, {})[gradient] = options
    requests = [_Request(settings) for settings in grouped.values()]
    # One daemon refuses a step as a whole. Several must all be asked before any is told.
    for request in requests:
        if len(requests) > 1 or (request.ranks.size > 1 and request.could_be_refused()):
            request.check()
    for request in requests:
        request.step()
