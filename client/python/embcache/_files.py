"""Export and import."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embcache._arguments import INT64, PathLike, listed, path, text, whole
from embcache._connection import Connection, catching
from embcache._errors import InvalidError
from embcache._memory import array_at
from embcache._native import (
    CChoice,
    CExportOptions,
    CImportOptions,
    CProgress,
    CTensorReport,
    CTransfer,
    Hook,
    named_options,
)
from embcache._records import Progress, Transfer, default_spec
from embcache._table import Table

Watcher = Callable[[Progress], object]
Chooser = Callable[[NDArray[np.int64]], ArrayLike]

_PHASES = ("exporting", "checking", "importing")


def _hook(connection: Connection, given: Any, what: str, work: Callable[[Any, int], None]) -> Any:
    if given is None:
        return Hook()
    if not callable(given):
        raise InvalidError(f"{what} must be a function, not {type(given).__name__}")
    return Hook(catching(connection.raised, lambda address: work(given, address)))


def _report(watcher: Watcher, address: int) -> None:
    now = CProgress.from_address(address)
    watcher(Progress(_PHASES[now.phase], now.table.decode(), now.rows, now.total_rows))


def _choose(chooser: Chooser, address: int) -> None:
    choice = CChoice.from_address(address)
    shape = (choice.count,)
    mask = np.asarray(chooser(array_at(choice.keys, shape, INT64.str, None).copy()))
    if mask.dtype != bool or mask.shape != shape:
        raise InvalidError(
            f"keep must return {choice.count} booleans, not {mask.dtype} of shape {mask.shape}"
        )
    array_at(choice.keep, shape, mask.dtype.str, None)[:] = mask


def _name(table: Table | str) -> bytes:
    return text(table.name if isinstance(table, Table) else table, "a table's name")


def _transfer(connection: Connection, function: str, where: bytes, *options: object) -> Transfer:
    moved = CTransfer()
    connection.call(getattr(connection.lib, function), connection.handle, where, *options, moved)
    return Transfer(moved.tables, moved.rows, moved.bytes, moved.step_count)


def _decoded(names: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(name.decode(errors="backslashreplace") for name in names)


def export(
    connection: Connection,
    folder: PathLike,
    snapshot: str | None,
    tables: Iterable[Table | str] | None,
    after: PathLike | None,
    after_snapshot: str | None,
    since: int,
    state: bool,
    dtype: str,
    shard_bytes: int,
    progress: Watcher | None,
) -> Transfer:
    options = CExportOptions(
        snapshot=None if snapshot is None else text(snapshot, "a snapshot's name"),
        since_step=whole(since, "since"),
        weights_only=not state,
        shard_bytes=whole(shard_bytes, "shard_bytes", 1),
        progress=_hook(connection, progress, "progress", _report),
    )
    if tables is not None:
        chosen = [tables] if isinstance(tables, Table | str) else listed(tables, "tables")
        options.tables = (ctypes.c_char_p * (len(chosen) + 1))(*map(_name, chosen))
        options.table_count = len(chosen)
    named = named_options(
        dtype=text(dtype, "dtype"),
        after=None if after is None else path(after, "after"),
        after_snapshot=None if after_snapshot is None else text(after_snapshot, "after_snapshot"),
    )
    return _transfer(connection, "export_with", path(folder, "folder"), options, *named)


def import_(
    connection: Connection,
    source: PathLike | Sequence[PathLike],
    table: Table | str | None,
    tensor: str | None,
    optimizer: str | None,
    state: bool,
    replace: bool,
    keep: Chooser | None,
    progress: Watcher | None,
) -> Transfer:
    options = CImportOptions(
        table=None if table is None else _name(table),
        tensor=None if tensor is None else text(tensor, "tensor"),
        spec=None if optimizer is None else ctypes.pointer(default_spec(optimizer)),
        weights_only=not state,
        choose=_hook(connection, keep, "keep", _choose),
        progress=_hook(connection, progress, "progress", _report),
    )
    report = ctypes.POINTER(CTensorReport)()
    sources = source if isinstance(source, list | tuple) and source else [source]
    first, *others = (path(each, "path") for each in sources)
    also = (ctypes.c_char_p * len(sources))(*others)
    named = named_options(
        tensors=ctypes.c_void_p(ctypes.addressof(report)),
        replace=bool(replace),
        also=ctypes.c_void_p(ctypes.addressof(also)),
    )
    moved = _transfer(connection, "import_with", first, options, *named)
    if not report:
        return moved
    try:
        names = report.contents
        used, left_out = names.used[: names.used_count], names.left_out[: names.left_out_count]
        return dataclasses.replace(moved, used=_decoded(used), left_out=_decoded(left_out))
    finally:
        connection.lib.free_list(report)
