"""Arrays over the library's memory, which lasts as long as any view of it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embcache._arguments import FLOAT32, listed, whole
from embcache._connection import Connection, Local
from embcache._errors import InvalidError

Shape = int | Sequence[int]

_MAX_BYTES = 2**46


class _Window:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def array_at(address: int, shape: tuple[int, ...], typestr: str, owner: object) -> NDArray[Any]:
    """A writable array that keeps ``owner`` alive."""
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}
    return np.asarray(_Window(interface, owner))


class _Allocation:
    def __init__(self, connection: Connection, allocate: Any, size: int) -> None:
        self._memory = ctypes.c_void_p()
        # The library keeps the handle good for us, so this need not keep the connection open.
        self._handle, self._free = connection.handle, connection.lib.free
        connection.call(allocate, self._handle, whole(size, "bytes", 0, _MAX_BYTES), self._memory)
        self.address = self._memory.value or 0

    def __del__(self) -> None:
        self._free(self._handle, self._memory)


def _shape(shape: Shape) -> tuple[int, ...]:
    if type(shape) is int and 0 <= shape <= _MAX_BYTES:
        return (shape,)
    sizes = [shape] if isinstance(shape, int | np.integer) else listed(shape, "shape")
    return tuple(whole(size, "each size in shape", 0, _MAX_BYTES) for size in sizes)


def host_array(connection: Connection, shape: Shape, dtype: DTypeLike) -> NDArray[Any]:
    try:
        element = np.dtype(dtype)
    except (TypeError, ValueError):
        element = np.dtype(object)
    if element.kind not in "fiu":
        raise InvalidError(f"dtype must be a type of integers or floats, not {dtype!r}")
    shape = _shape(shape)
    memory = _Allocation(connection, connection.lib.alloc, math.prod(shape) * element.itemsize)
    return array_at(memory.address, shape, element.str, memory)


class DeviceArray(Local):
    """Contiguous float32 values on the daemon's GPU, for outputs and gradients.

    ``torch.as_tensor()`` and CuPy take it without a copy. Your own work on it must have finished
    before a request names it, and before it is collected.
    """

    def __init__(self, owner: object, address: int, shape: tuple[int, ...]) -> None:
        self._owner = owner
        self.address = address
        self.shape = shape

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if math.prod(self.shape) else 0, False)
        return {"version": 2, "data": data, "shape": self.shape, "typestr": FLOAT32.str}

    def view(self, start: int, shape: Shape) -> DeviceArray:
        """The values from number ``start`` on, in another shape."""
        shape = _shape(shape)
        start = whole(start, "start", 0, math.prod(self.shape) - math.prod(shape))
        return DeviceArray(self._owner, self.address + start * FLOAT32.itemsize, shape)

    def __repr__(self) -> str:
        return f"<embcache.DeviceArray of shape {self.shape}>"


def device_array(connection: Connection, shape: Shape) -> DeviceArray:
    shape = _shape(shape)
    size = math.prod(shape) * FLOAT32.itemsize
    memory = _Allocation(connection, connection.lib.alloc_device, size)
    return DeviceArray(memory, memory.address, shape)


def device_address(array: DeviceArray, shape: tuple[int, ...], client: object, what: str) -> int:
    """The library takes another connection's device pointer for host memory, so check that."""
    if array.shape != shape:
        raise InvalidError(f"{what} must have shape {shape}, not {array.shape}")
    if getattr(array._owner, "_handle", None) is not client:
        raise InvalidError(f"{what} is a DeviceArray of another connection")
    return array.address
