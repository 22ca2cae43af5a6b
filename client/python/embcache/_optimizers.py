"""What the C library knows of each optimizer. Python keeps no description of its own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from embcache._native import library


@dataclass(frozen=True)
class OptimizerTraits:
    states: Mapping[str, bool]  # each state's name, in order, and whether it is row-wise
    defaults: Mapping[str, Any]  # the fields of embc_hyperparameters
    has_betas: bool

    def state_shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        """Each state array's shape for one row. That of a row-wise scalar is empty."""
        return {name: () if rowwise else (dim,) for name, rowwise in self.states.items()}


@functools.cache
def optimizer_traits(optimizer: int, per_row_step: bool = False) -> OptimizerTraits:
    """``optimizer`` is a value of the C enumeration embc_optimizer."""
    lib = library()
    names = itertools.takewhile(bool, (lib.state_name(optimizer, s) for s in itertools.count()))
    defaults = lib.default_hyperparameters(optimizer, 0.0)
    states = {name.decode(): lib.state_is_rowwise(optimizer, s) for s, name in enumerate(names)}
    return OptimizerTraits(
        states={**states, "step": True} if per_row_step else states,
        defaults={name: getattr(defaults, name) for name, _ in defaults._fields_},
        has_betas=lib.optimizer_has_betas(optimizer),
    )
