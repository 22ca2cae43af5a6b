"""Features, lookups and batches."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from embcache._arguments import FLOAT32, address, choice, floats, integers, listed
from embcache._connection import Connection, Local
from embcache._errors import InvalidError
from embcache._memory import DeviceArray, array_at, device_address
from embcache._native import FEATURE
from embcache._table import Table

_POOLINGS = ("sum", "mean", "none")
_FLOAT32 = FLOAT32.str

Output = NDArray[np.float32] | DeviceArray


@dataclass(slots=True, eq=False)
class Feature:
    """Bags of keys in one table. Bag ``i`` is ``keys[offsets[i]:offsets[i + 1]]``.

    ``offsets`` runs from 0 to ``len(keys)``. ``pooling`` is "sum", "mean" or "none"; with "none"
    there are no offsets, and each key gives a row of the output. ``weights`` scales each key's row.
    """

    table: Table
    keys: ArrayLike
    offsets: ArrayLike | None = None
    pooling: str = "sum"
    weights: ArrayLike | None = None


class _Owner(ctypes.c_void_p):
    """An embc_batch, which lasts as long as its Batch or any view of its outputs."""

    free: Any

    def __del__(self) -> None:
        if self:
            self.free(self)


class Batch(Local):
    """A lookup's ``outputs``, one for each feature, and with ``train`` its ticket for a step.

    The outputs are yours to keep and to overwrite. The ticket ends when the batch is collected.
    """

    __slots__ = ("outputs", "_owner", "_tables", "_shapes", "_release", "__weakref__")

    outputs: list[Any]
    _owner: _Owner
    _tables: list[Table]
    _shapes: list[tuple[int, int]]
    _release: Any

    def release(self) -> None:
        """Ends the ticket, unless a step has. The outputs stay."""
        self._release(self._owner)

    __del__ = release

    def __repr__(self) -> str:
        return f"<embcache.Batch with outputs of shapes {self._shapes}>"


def _output_address(connection: Connection, output: object, shape: tuple[int, int]) -> int:
    if isinstance(output, DeviceArray):
        return device_address(output, shape, connection.handle, "its output")
    if not isinstance(output, np.ndarray) or output.dtype != FLOAT32 or not output.flags.carray:
        raise InvalidError("its output must be a writable, contiguous float32 array")
    return address(floats(output, shape, "its output"))


def _pack(
    connection: Connection, features: Sequence[Feature], outputs: Sequence[Output | None] | None
) -> tuple[bytes, list[Table], list[tuple[int, int]], list[object]]:
    """The embc_features, their tables, their outputs' shapes, and the arrays that they point to."""
    packed, tables, shapes = [], [], []
    arrays: list[object] = []
    try:
        for index, feature in enumerate(features):
            if not isinstance(feature, Feature):
                raise InvalidError(f"expected an embcache.Feature, not {type(feature).__name__}")
            table = feature.table
            if not isinstance(table, Table):
                raise InvalidError(f"its table must be a Table, not {type(table).__name__}")
            pooling = choice(feature.pooling, _POOLINGS, "pooling")
            keys = integers(feature.keys, "keys")
            arrays.append(keys)
            bags = count = len(keys)
            offsets_at = weights_at = output_at = 0
            if feature.offsets is not None:
                offsets = integers(feature.offsets, "offsets")
                arrays.append(offsets)
                offsets_at, bags = address(offsets), len(offsets) - 1
                if bags < 0:
                    raise InvalidError("offsets has one entry more than there are bags, not none")
            if feature.weights is not None:
                weights = floats(feature.weights, (count,), "weights")
                arrays.append(weights)
                weights_at = address(weights)
            shape = (bags, table.dim)
            if outputs is not None and outputs[index] is not None:
                output_at = _output_address(connection, outputs[index], shape)
            fields = address(keys), count, offsets_at, bags, weights_at, output_at, pooling
            packed.append(FEATURE.pack(table._handle, *fields))
            tables.append(table)
            shapes.append(shape)
    except InvalidError as error:
        raise InvalidError(f"feature {len(packed)}: {error}") from None
    return b"".join(packed), tables, shapes, arrays


def _views(owner: _Owner, addresses: list[int], shapes: list[tuple[int, int]]) -> list[Any]:
    """The outputs lie in one block, and views of one array are quicker to make than arrays."""
    if len(shapes) == 1:
        return [array_at(addresses[0], shapes[0], _FLOAT32, owner)]
    start, (rows, dim) = addresses[0], shapes[-1]
    block = array_at(start, ((addresses[-1] - start) // 4 + rows * dim,), _FLOAT32, owner)
    return [np.ndarray(shape, FLOAT32, block, at - start) for at, shape in zip(addresses, shapes)]


def lookup(
    connection: Connection,
    features: Iterable[Feature],
    train: bool,
    outputs: Iterable[Output | None] | None,
) -> Batch:
    features = listed(features, "features")
    count = len(features)
    given = None if outputs is None else listed(outputs, "outputs")
    if given is not None and len(given) != count:
        raise InvalidError(f"there are {count} features, but {len(given)} outputs")
    packed, tables, shapes, _arrays = _pack(connection, features, given)
    lib = connection.lib
    owner = _Owner()
    owner.free = lib.batch_free
    connection.call(lib.lookup, connection.handle, packed, count, train, owner)
    batch = Batch()
    batch._owner, batch._release = owner, lib.batch_release
    batch._tables, batch._shapes = tables, shapes
    addresses = lib.batch_outputs(owner)[:count]
    if given is None and count:
        batch.outputs = _views(owner, addresses, shapes)
    else:
        batch.outputs = [
            array_at(at, shape, _FLOAT32, owner) if output is None else output
            for output, at, shape in zip(given or (), addresses, shapes)
        ]
    return batch


def prefetch(connection: Connection, features: Iterable[Feature]) -> None:
    packed, tables, _, _arrays = _pack(connection, listed(features, "features"), None)
    connection.call(connection.lib.prefetch, connection.handle, packed, len(tables))
