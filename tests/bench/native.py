"""Calling the benchmarks' C code."""

import ctypes
import functools
from typing import Any

import numpy as np

from harness import builds


@functools.cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(builds.built(f"bench/{name}.so")))


def call(name: str, function: str, returns: Any, *arguments: Any) -> Any:
    """An int is passed as 64 bits, a float as a double, and an array as its address."""

    def converted(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            return ctypes.c_void_p(value.ctypes.data)
        if isinstance(value, str):
            return value.encode()
        return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_uint64(value)

    entry = getattr(library(name), function)
    entry.restype = returns
    return entry(*map(converted, arguments))
