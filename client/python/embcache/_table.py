"""Tables, and their rows by key."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embcache._arguments import address, floats, integers, whole
from embcache._connection import Local
from embcache._errors import InvalidError
from embcache._native import MAX_STATES, CRowBuffers, CRows, CTableDetails, named_options
from embcache._records import (
    MAX_ADMIT_AFTER,
    TableInfo,
    TableSpec,
    first_spec,
    spec_of,
    table_info,
    traits_of,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from embcache._client import Client

ABSENT = 2**64 - 1
"""The stamp of a row that does not exist."""


class Alterations(TypedDict, total=False):
    """What ``Table.alter()`` takes. None or 0 removes a ``ttl_steps`` or a ``max_rows``."""

    ttl_steps: int | None
    max_rows: int | None
    admit_after: int


def checked_alterations(changes: Mapping[str, object]) -> dict[str, int]:
    values = {}
    for name, value in changes.items():
        if name not in Alterations.__annotations__:
            raise InvalidError(
                f"only ttl_steps, max_rows and admit_after can be altered, not {name}"
            )
        if name == "admit_after":
            values[name] = whole(value, name, 1, MAX_ADMIT_AFTER)
        else:
            values[name] = whole(0 if value is None else value, name)
    return values


class Table(Local):
    """A handle from ``Client.table()``. Those of one table on one connection are equal."""

    def __init__(self, client: Client, name: str, handle: int) -> None:
        self.client = client
        self.name = name
        self._connection = client._connection
        self._lib = self._connection.lib
        self._handle = handle
        self.spec = spec_of(self.describe())
        self._traits = traits_of(self.spec)
        self._states = self._traits.state_shapes(self.spec.dim)
        self.dim = self.spec.dim
        self.optimizer = self.spec.optimizer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and other._handle == self._handle

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<embcache.Table {self.name!r}: dim {self.dim}, {self.optimizer}>"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """How many rows exist."""
        return self.describe().rows

    @property
    def step(self) -> int:
        """The table's step count."""
        return self.describe().step

    def describe(self) -> TableInfo:
        function = self._lib.describe_details
        return self._connection.items(function, CTableDetails, table_info, self._handle)[0]

    def first_spec(self) -> TableSpec:
        """What the table was declared with, before any ``alter()``."""
        function = self._lib.describe_details
        return self._connection.items(function, CTableDetails, first_spec, self._handle)[0]

    def read(self, keys: ArrayLike, *, stamps: bool = False) -> dict[str, NDArray[Any]]:
        """``"weight"`` and each state array, as float32, and ``"stamps"`` if asked for.

        A row that does not exist reads as its initial value, and has the stamp ``ABSENT``.
        """
        keys = integers(keys, "keys")
        rows: dict[str, NDArray[Any]] = {"weight": np.empty((len(keys), self.dim), np.float32)}
        buffers = CRowBuffers(address(rows["weight"]))
        for name, shape in self._states.items():
            rows[name] = np.empty((len(keys), *shape), np.float32)
        options = self._point_at_states(buffers, rows)
        if stamps:
            rows["stamps"] = np.empty(len(keys), np.uint64)
            buffers.stamps = address(rows["stamps"])
        self._connection.call(
            self._lib.read_with, self._handle, address(keys), len(keys), buffers, *options
        )
        return rows

    def write(
        self,
        keys: ArrayLike,
        weight: ArrayLike | None = None,
        *,
        stamps: ArrayLike | None = None,
        **state: ArrayLike,
    ) -> None:
        """Sets whole rows. State left out is reset, and stamps left out are the table's step count.

        All values are checked before the first is written, but a large write is not atomic.
        """
        if weight is None:
            raise InvalidError("a write needs weight")
        if unknown := sorted(state.keys() - self._states.keys()):
            raise InvalidError(
                f'table "{self.name}" has no state "{unknown[0]}": '
                f"{self.optimizer} keeps {' and '.join(self._states) or 'none'}"
            )
        keys = integers(keys, "keys")
        count = len(keys)
        weight = floats(weight, (count, self.dim), "weight")
        rows = CRows(count, address(keys), address(weight))
        arrays = {}
        for name, shape in self._states.items():
            if name in state:
                if not shape and getattr(state[name], "shape", None) == (count, 1):
                    shape = (1,)
                arrays[name] = floats(state[name], (count, *shape), name)
        options = self._point_at_states(rows, arrays)
        if stamps is not None:
            stamps = integers(stamps, "stamps")
            if len(stamps) != count:
                raise InvalidError(f"there are {count} keys, but {len(stamps)} stamps")
            rows.stamps = address(stamps)
        self._connection.rewrites += 1
        self._connection.call(self._lib.write_with, self._handle, rows, *options)

    def delete(self, keys: ArrayLike) -> None:
        """Removes these keys' rows, and their counts if they wait. A key with no row is no error.

        Their bytes stay on disk until ``Client.compact()``. A large delete is not atomic.
        """
        keys = integers(keys, "keys")
        self._connection.rewrites += 1
        self._connection.call(self._lib.delete, self._handle, address(keys), len(keys))

    def alter(self, **changes: Unpack[Alterations]) -> None:
        """Changes ``ttl_steps``, ``max_rows`` or ``admit_after``, from the table's next step on.

        Those not named stay, and no row that has expired comes back.
        """
        options = named_options(**checked_alterations(changes))
        self._connection.rewrites += 1
        self._connection.call(self._lib.alter, self._handle, *options)
        self.spec = spec_of(self.describe())

    def _point_at_states(
        self, rows: CRows | CRowBuffers, arrays: Mapping[str, NDArray[Any]]
    ) -> tuple[Any, int]:
        """Gives the options for the states that the struct has no room for."""
        names = list(self._states)
        for index, name in enumerate(names[:MAX_STATES]):
            rows.states[index] = address(arrays[name]) if name in arrays else None
        others = (name for name in names[MAX_STATES:] if name in arrays)
        return named_options(**{name: ctypes.c_void_p(address(arrays[name])) for name in others})

    def scan(
        self, *, since: int = 0, state: bool = True, snapshot: str | None = None
    ) -> Iterator[dict[str, NDArray[Any]]]:
        """All rows as they are now, or in a snapshot: see ``Scan.rows()``."""
        return self.client.scan(snapshot).rows(self.name, since=since, state=state)

    def advance(self, step: int) -> None:
        """Raises the table's step count to ``step``. It never lowers it."""
        handles = self._connection.handle, self._handle
        self._connection.call(self._lib.advance, *handles, whole(step, "step"))

    def drop(self) -> None:
        """Removes the table and its rows."""
        self._connection.call(self._lib.drop_table, self._handle)
