"""What callers pass, checked and turned into what C takes. An array that fits is not copied."""

import ctypes
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embcache._errors import InvalidError

FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)

PathLike = str | os.PathLike[str]

_first_byte: Any = ctypes.c_char.from_buffer

# For empty arrays: NULL would mean that there is no array.
_NOTHING = ctypes.c_uint64()
_NOWHERE = ctypes.addressof(_NOTHING)


def address(array: NDArray[Any]) -> int:
    if not array.size:
        return _NOWHERE
    try:
        return ctypes.addressof(_first_byte(array))  # the fastest way, where it works
    except (TypeError, ValueError):  # read-only
        return array.ctypes.data


def _array(value: Any, what: str) -> NDArray[Any]:
    try:
        if hasattr(value, "detach"):  # torch's, which may need a gradient, be on a GPU or be bf16
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(f"{what} cannot be read as an array: {error}") from None


def integers(value: Any, what: str) -> NDArray[Any]:
    """One dimension of 64-bit integers, signed or not."""
    if type(value) is np.ndarray and value.ndim == 1:
        dtype, flags = value.dtype, value.flags
        if (dtype is INT64 or dtype is UINT64) and flags.c_contiguous and flags.aligned:
            return value
    array = _array(value, what)
    if array.ndim != 1:
        raise InvalidError(f"{what} must have one dimension, not shape {array.shape}")
    if array.dtype.kind in "iu" or not array.size:
        return np.require(array, UINT64 if array.dtype.kind == "u" else INT64, ("C", "A"))
    # NumPy makes floats of a list that has both -1 and 2**63.
    if isinstance(value, list | tuple) and all(isinstance(v, int | np.integer) for v in value):
        return np.array([whole(v, what, -(2**63)) % 2**64 for v in value], UINT64)
    raise InvalidError(f"{what} must be integers, not {array.dtype}")


def floats(value: Any, shape: tuple[int, ...], what: str) -> NDArray[np.float32]:
    array = value if type(value) is np.ndarray else _array(value, what)
    if array.shape != shape:
        raise InvalidError(f"{what} must have shape {shape}, not {array.shape}")
    flags = array.flags
    if array.dtype is FLOAT32 and flags.c_contiguous and flags.aligned:
        return array
    if array.dtype.kind not in "fiu":
        raise InvalidError(f"{what} must be real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):  # an infinity is refused later, by name
        return np.require(array, FLOAT32, ("C", "A"))


def whole(value: Any, what: str, low: int = 0, high: int = 2**64 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = low - 1
    if isinstance(value, bool) or not low <= number <= high:
        raise InvalidError(f"{what} must be an integer from {low} to {high}, not {value!r}")
    return number


def real(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InvalidError(f"{what} must be a number, not {value!r}")


def flag(value: object, what: str) -> bool:
    if value not in (True, False):
        raise InvalidError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def choice(value: object, names: Sequence[str], what: str) -> int:
    if isinstance(value, str) and value in names:
        return names.index(value)
    raise InvalidError(f"{what} must be one of {', '.join(names)}, not {value!r}")


def text(value: object, what: str) -> bytes:
    try:
        if isinstance(value, str) and "\0" not in value:
            return value.encode()
    except UnicodeError:
        pass
    raise InvalidError(f"{what} must be a str of valid Unicode without NUL, not {value!r}")


def path(value: Any, what: str) -> bytes:
    try:
        if b"\0" not in (encoded := os.fsencode(value)):
            return encoded
    except (TypeError, UnicodeError):
        pass
    raise InvalidError(f"{what} must be a path, not {value!r}")


def listed(value: Any, what: str) -> Sequence[Any]:
    if type(value) is list or type(value) is tuple:
        return value
    try:
        return list(value)
    except TypeError:
        raise InvalidError(f"{what} must be a list, not {type(value).__name__}") from None
