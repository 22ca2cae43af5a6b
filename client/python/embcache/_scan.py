"""Reading all rows of one consistent view."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from embcache._arguments import FLOAT32, UINT64, text, whole
from embcache._connection import Connection, Local
from embcache._errors import InvalidError
from embcache._memory import array_at
from embcache._native import CRows
from embcache._records import table_info, traits_of


class Scan(Local):
    """A consistent view of a whole model, from ``Client.scan()``. Later training is not in it.

    ``step_count`` and ``tables`` are those of the view. It keeps disk space from being freed until
    it is closed or collected.
    """

    def __init__(self, connection: Connection, snapshot: str | None) -> None:
        self._handle = ctypes.c_void_p()
        self._lock = threading.RLock()
        self._connection = connection
        self._lib = lib = connection.lib
        self._table: str | None = None
        name = None if snapshot is None else text(snapshot, "a snapshot's name")
        connection.call(lib.scan_open, connection.handle, name, self._handle)
        count = ctypes.c_size_t()
        tables = lib.scan_details(self._handle, count)
        self.tables = [table_info(tables[index]) for index in range(count.value)]
        self.step_count: int = lib.scan_step_count(self._handle)

    def rows(
        self, table: str, *, since: int = 0, state: bool = True
    ) -> Iterator[dict[str, NDArray[Any]]]:
        """The rows stamped ``since`` or later, by rising unsigned key, a few MiB at a time.

        Each chunk is yours to keep. It has ``"keys"`` and ``"stamps"`` as uint64, and the arrays of
        ``Table.read()``. A scan reads one table at a time, and each once.
        """
        arguments = text(table, "a table's name"), whole(since, "since"), bool(state)
        with self._lock:
            self._connection.call(self._lib.scan_table, self._open_handle(), *arguments)
            self._table = table
        spec = next(info for info in self.tables if info.name == table)
        shapes = traits_of(spec).state_shapes(spec.dim)
        return self._chunks(table, spec.dim, shapes if state else {})

    def _chunks(
        self, table: str, dim: int, states: dict[str, tuple[int, ...]]
    ) -> Iterator[dict[str, NDArray[Any]]]:
        rows = CRows()
        while True:
            with self._lock:
                if self._table != table:
                    raise InvalidError(f'the scan has left table "{table}" for "{self._table}"')
                self._connection.call(self._lib.scan_next, self._open_handle(), rows)
                if not rows.count:
                    return
                columns = [
                    ("keys", rows.keys, (), UINT64.str),
                    ("stamps", rows.stamps, (), UINT64.str),
                    ("weight", rows.weight, (dim,), FLOAT32.str),
                    *((n, self._array(n), shape, FLOAT32.str) for n, shape in states.items()),
                ]
                chunk = {
                    name: array_at(at, (rows.count, *shape), typestr, None).copy()
                    for name, at, shape, typestr in columns
                }
            yield chunk

    def _array(self, name: str) -> Any:
        return self._lib.scan_array(self._handle, name.encode())

    def _open_handle(self) -> ctypes.c_void_p:
        if not self._handle:
            raise InvalidError("the scan is closed")
        return self._handle

    def close(self) -> None:
        with self._lock:
            handle, self._handle.value = self._handle.value, None
            self._lib.scan_close(handle)

    def __del__(self) -> None:
        self._lib.scan_close(self._handle)

    def __enter__(self) -> Scan:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
