"""Plain descriptions of what the daemon has."""

from __future__ import annotations

import datetime
import functools
import itertools
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, NamedTuple

from embcache._arguments import choice, flag, real, whole
from embcache._native import (
    CModelInfo,
    CSnapshotInfo,
    CTableDetails,
    CTableSpec,
    library,
    named_options,
)
from embcache._optimizers import OptimizerTraits, optimizer_traits

_MAX_DIM = 4096
MAX_ADMIT_AFTER = 1_000_000


@functools.cache
def _names(enumeration: str) -> list[str]:
    names = map(getattr(library(), f"{enumeration}_name"), itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


@dataclass(frozen=True)
class TableSpec:
    """What a table is declared with: the keyword arguments of ``Client.table()``."""

    dim: int
    optimizer: str
    dtype: str
    state_dtype: str
    init: str
    init_scale: float
    seed: int
    initial_accumulator: float
    ttl_steps: int
    _: KW_ONLY
    admit_after: int = 1
    max_rows: int = 0
    per_row_step: bool = False


@dataclass(frozen=True)
class TableInfo(TableSpec):
    """A table at one moment: its spec, its step count, and how many rows exist and keys wait."""

    name: str
    step: int
    rows: int
    _: KW_ONLY
    waiting: int = 0


@dataclass(frozen=True)
class ModelInfo:
    name: str
    owner_uid: int
    connections: int
    disk_bytes: int


@dataclass(frozen=True)
class SnapshotInfo:
    """In ``disk_bytes``, files that it shares with other commits count in full."""

    name: str
    step_count: int
    created: datetime.datetime
    disk_bytes: int


class Advice(NamedTuple):
    """The hit rate that recent traffic would get with a cache of this size."""

    cache_bytes: int
    hit_rate: float


@dataclass(frozen=True)
class Transfer:
    """What an export or an import moved, and the model's step count that the files record.

    After the import of a foreign checkpoint, ``used`` and ``left_out`` name all its tensors.
    """

    tables: int
    rows: int
    bytes: int
    step_count: int
    used: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Progress:
    """How far an export or an import is. ``phase`` is "exporting", "checking" or "importing"."""

    phase: str
    table: str
    rows: int
    total_rows: int


def spec_to_c(spec: TableSpec) -> CTableSpec:
    return CTableSpec(
        whole(spec.dim, "dim", 1, _MAX_DIM),
        choice(spec.optimizer, _names("optimizer"), "optimizer"),
        choice(spec.dtype, _names("dtype"), "dtype"),
        choice(spec.state_dtype, _names("dtype"), "state_dtype"),
        choice(spec.init, _names("init"), "init"),
        real(spec.init_scale, "init_scale"),
        whole(spec.seed, "seed", -(2**63)),
        real(spec.initial_accumulator, "initial_accumulator"),
        whole(spec.ttl_steps, "ttl_steps"),
    )


def default_spec(optimizer: str) -> CTableSpec:
    """Of dim 1."""
    spec: CTableSpec = library().default_spec(
        1, choice(optimizer, _names("optimizer"), "optimizer")
    )
    return spec


def options_to_c(spec: TableSpec) -> tuple[Any, int]:
    return named_options(
        admit_after=whole(spec.admit_after, "admit_after", 1, MAX_ADMIT_AFTER),
        max_rows=whole(spec.max_rows, "max_rows"),
        per_row_step=flag(spec.per_row_step, "per_row_step"),
    )


def traits_of(spec: TableSpec) -> OptimizerTraits:
    return optimizer_traits(_names("optimizer").index(spec.optimizer), spec.per_row_step)


def spec_of(info: TableInfo) -> TableSpec:
    return TableSpec(**{field.name: getattr(info, field.name) for field in fields(TableSpec)})


def table_info(details: CTableDetails) -> TableInfo:
    info, spec = details.info, details.info.spec
    options = {option.name: option.count for option in details.options[: details.option_count]}
    return TableInfo(
        spec.dim,
        _names("optimizer")[spec.optimizer],
        _names("dtype")[spec.dtype],
        _names("dtype")[spec.state_dtype],
        _names("init")[spec.init],
        spec.init_scale,
        spec.seed,
        spec.initial_accumulator,
        spec.ttl_steps,
        admit_after=options[b"admit_after"],
        max_rows=options[b"max_rows"],
        per_row_step=bool(options[b"per_row_step"]),
        name=info.name.decode(),
        step=info.step,
        rows=info.rows,
        waiting=details.waiting,
    )


def first_spec(details: CTableDetails) -> TableSpec:
    options = details.first_options[: details.first_option_count]
    return replace(spec_of(table_info(details)), **{o.name.decode(): o.count for o in options})


def model_info(info: CModelInfo) -> ModelInfo:
    return ModelInfo(info.name.decode(), info.owner_uid, info.connections, info.disk_bytes)


def snapshot_info(info: CSnapshotInfo) -> SnapshotInfo:
    created = datetime.datetime.fromtimestamp(info.created_unix_ns / 1e9, datetime.timezone.utc)
    return SnapshotInfo(info.name.decode(), info.step_count, created, info.disk_bytes)
