"""libembcache through ctypes: where it is, and the declarations of embcache.h."""

import ctypes
import functools
import os
import struct
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from embcache._errors import Error, VersionError

RELEASE = "0.1.0"
SONAME = "libembcache.so.0"
MAX_STATES = 2


class CError(ctypes.Structure):
    _fields_ = [("status", c_int), ("message", c_char * 1024)]


# Serves for every callback: each has a pointer first, and we need none of their contexts.
Hook = ctypes.CFUNCTYPE(c_bool, c_void_p)


class COptions(ctypes.Structure):
    _fields_ = [
        ("timeout", c_double),
        ("create", c_bool),
        ("interrupted", Hook),
        ("context", c_void_p),
    ]


class CDaemonInfo(ctypes.Structure):
    _fields_ = [
        ("socket_path", c_char_p),
        ("release", c_char * 32),
        ("device", c_char * 128),
        ("device_buffers", c_bool),
        ("gpu_uuid", c_uint8 * 16),
    ]


class CTableSpec(ctypes.Structure):
    _fields_ = [
        ("dim", c_uint32),
        ("optimizer", c_int),
        ("dtype", c_int),
        ("state_dtype", c_int),
        ("init", c_int),
        ("init_scale", c_double),
        ("seed", c_uint64),
        ("initial_accumulator", c_double),
        ("ttl_steps", c_uint64),
    ]


class CTableInfo(ctypes.Structure):
    _fields_ = [
        ("id", c_uint32),
        ("name", c_char * 256),
        ("spec", CTableSpec),
        ("step", c_uint64),
        ("rows", c_uint64),
    ]


class COption(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("kind", c_int),
        ("count", c_uint64),
        ("real", c_double),
        ("text", c_char_p),
        ("pointer", c_void_p),
    ]


class CTableDetails(ctypes.Structure):
    _fields_ = [
        ("info", CTableInfo),
        ("options", POINTER(COption)),
        ("option_count", c_size_t),
        ("waiting", c_uint64),
        ("first_options", POINTER(COption)),
        ("first_option_count", c_size_t),
    ]


def named_options(
    **values: int | float | bytes | c_void_p | None,
) -> "tuple[ctypes.Array[COption], int]":
    """The two arguments of a call that takes options. Those that are None are left out."""
    kinds = (int, "count"), (float, "real"), (bytes, "text"), (c_void_p, "pointer")
    options = [
        COption(name.encode(), kind, **{field: value})
        for name, value in values.items()
        for kind, (of_type, field) in enumerate(kinds)
        if isinstance(value, of_type)
    ]
    return (COption * len(options))(*options), len(options)


class CHyperparameters(ctypes.Structure):
    _fields_ = [
        ("lr", c_double),
        ("lr_decay", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("eps", c_double),
        ("weight_decay", c_double),
        ("grad_scale", c_double),
        ("max_gradient", c_double),
        ("max_norm", c_double),
        ("decay_mode", c_int),
        ("bias_correction", c_bool),
    ]


class CModelInfo(ctypes.Structure):
    _fields_ = [
        ("name", c_char * 129),
        ("owner_uid", c_uint32),
        ("connections", c_uint32),
        ("disk_bytes", c_uint64),
    ]


class CSnapshotInfo(ctypes.Structure):
    _fields_ = [
        ("name", c_char * 129),
        ("step_count", c_uint64),
        ("created_unix_ns", c_int64),
        ("disk_bytes", c_uint64),
    ]


class CStat(ctypes.Structure):
    _fields_ = [
        ("name", c_char * 64),
        ("kind", c_int),
        ("count", c_uint64),
        ("real", c_double),
        ("text", c_char * 128),
    ]


class CAdvice(ctypes.Structure):
    _fields_ = [("cache_bytes", c_uint64), ("hit_rate", c_double)]


class CRowBuffers(ctypes.Structure):
    _fields_ = [("weight", c_void_p), ("states", c_void_p * MAX_STATES), ("stamps", c_void_p)]


class CRows(ctypes.Structure):
    _fields_ = [
        ("count", c_size_t),
        ("keys", c_void_p),
        ("weight", c_void_p),
        ("states", c_void_p * MAX_STATES),
        ("stamps", c_void_p),
    ]


class CProgress(ctypes.Structure):
    _fields_ = [("phase", c_int), ("table", c_char_p), ("rows", c_uint64), ("total_rows", c_uint64)]


class CChoice(ctypes.Structure):
    _fields_ = [("table", c_char_p), ("keys", c_void_p), ("keep", c_void_p), ("count", c_size_t)]


class CTensorReport(ctypes.Structure):
    _fields_ = [
        ("used", POINTER(c_char_p)),
        ("used_count", c_size_t),
        ("left_out", POINTER(c_char_p)),
        ("left_out_count", c_size_t),
    ]


class CTransfer(ctypes.Structure):
    _fields_ = [
        ("tables", c_uint64),
        ("rows", c_uint64),
        ("bytes", c_uint64),
        ("step_count", c_uint64),
        ("whole", c_bool),
        ("snapshot", c_char * 129),
    ]


class CExportOptions(ctypes.Structure):
    _fields_ = [
        ("snapshot", c_char_p),
        ("tables", POINTER(c_char_p)),
        ("table_count", c_size_t),
        ("since_step", c_uint64),
        ("weights_only", c_bool),
        ("shard_bytes", c_uint64),
        ("progress", Hook),
        ("context", c_void_p),
    ]


class CImportOptions(ctypes.Structure):
    _fields_ = [
        ("table", c_char_p),
        ("tensor", c_char_p),
        ("spec", POINTER(CTableSpec)),
        ("weights_only", c_bool),
        ("choose", Hook),
        ("progress", Hook),
        ("context", c_void_p),
    ]


# What each step sends is packed with struct, which is several times faster than ctypes.
FEATURE = struct.Struct("PPNPNPPi0P")
BACKWARD = struct.Struct("PP")
POINTER_BYTES = struct.Struct("P")
HYPERPARAMETERS = struct.Struct("9di?0d")
OPTION_LIST = struct.Struct("PN")

_P = c_void_p
_OUT = POINTER(c_void_p)
_COUNT = POINTER(c_uint64)
_SIZE = POINTER(c_size_t)
_OPTIONS = POINTER(COption), c_size_t

# These return a status, take an embc_error last, and release the GIL.
_REQUESTS: dict[str, list[Any]] = {
    "connect_with": [c_char_p, c_char_p, POINTER(COptions), *_OPTIONS, _OUT],
    "alloc": [_P, c_size_t, _OUT],
    "alloc_device": [_P, c_size_t, _OUT],
    "device_ordinal": [_P, POINTER(c_int)],
    "declare_table_with": [_P, c_char_p, POINTER(CTableSpec), *_OPTIONS, _OUT],
    "open_table": [_P, c_char_p, _OUT],
    "describe_details": [_P, _P, _OUT, _SIZE],
    "alter": [_P, *_OPTIONS],
    "drop_table": [_P],
    "lookup": [_P, c_char_p, c_size_t, c_bool, _OUT],
    "prefetch": [_P, c_char_p, c_size_t],
    "step_with": [_P, c_char_p, c_size_t, c_char_p, c_size_t],
    "measure": [_P, c_char_p, c_size_t, c_char_p, c_size_t, _P],
    "step_count": [_P, _COUNT],
    "advance": [_P, _P, c_uint64],
    "read_with": [_P, _P, c_size_t, POINTER(CRowBuffers), *_OPTIONS],
    "write_with": [_P, POINTER(CRows), *_OPTIONS],
    "delete": [_P, _P, c_size_t],
    "scan_open": [_P, c_char_p, _OUT],
    "scan_table": [_P, c_char_p, c_uint64, c_bool],
    "scan_next": [_P, POINTER(CRows)],
    "export_with": [_P, c_char_p, POINTER(CExportOptions), *_OPTIONS, POINTER(CTransfer)],
    "import_with": [_P, c_char_p, POINTER(CImportOptions), *_OPTIONS, POINTER(CTransfer)],
    "commit": [_P, _COUNT],
    "compact": [_P, _COUNT],
    "snapshot": [_P, c_char_p, c_bool, _COUNT],
    "restore": [_P, c_char_p, _COUNT],
    "snapshots": [_P, _OUT, _SIZE],
    "delete_snapshot": [_P, c_char_p],
    "fork": [_P, c_char_p, c_char_p],
    "models": [_P, _OUT, _SIZE],
    "drop_model": [_P],
    "verify": [_P, _COUNT],
    "stats": [_P, _OUT, _SIZE],
    "advise": [_P, _OUT, _SIZE],
}

# These never wait. They keep the GIL, which can take milliseconds to get back from a busy thread.
_IMMEDIATE: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_char_p, []),
    "status_name": (c_char_p, [c_int]),
    "optimizer_name": (c_char_p, [c_int]),
    "dtype_name": (c_char_p, [c_int]),
    "init_name": (c_char_p, [c_int]),
    "default_spec": (CTableSpec, [c_uint32, c_int]),
    "default_hyperparameters": (CHyperparameters, [c_int, c_double]),
    "optimizer_has_betas": (c_bool, [c_int]),
    "state_is_rowwise": (c_bool, [c_int, c_uint32]),
    "state_name": (c_char_p, [c_int, c_uint32]),
    "alive": (c_bool, [_P]),
    "disconnect": (None, [_P]),
    "close": (None, [_P]),
    "daemon": (POINTER(CDaemonInfo), [_P]),
    "free": (None, [_P, _P]),
    "batch_outputs": (_OUT, [_P]),
    "batch_step_count": (c_uint64, [_P]),
    "batch_release": (None, [_P]),
    "batch_free": (None, [_P]),
    "scan_step_count": (c_uint64, [_P]),
    "scan_details": (POINTER(CTableDetails), [_P, _SIZE]),
    "scan_array": (_P, [_P, c_char_p]),
    "scan_close": (None, [_P]),
    "keys_of": (None, [c_char_p, _P, c_size_t, _P]),
    "shard_of": (None, [_P, c_size_t, c_uint32, _P]),
    "split_bags": (None, [_P, _P, _P, c_size_t, c_uint32, _P, _P]),
}


def find_program(name: str, variable: str) -> str | None:
    """The file that the variable names, or else the package's own, or else the checkout's."""
    package = Path(__file__).resolve().parent
    places = [package / "bin" / name]
    if package.parts[-3:] == ("client", "python", "embcache"):
        places.append(package.parents[2] / "build" / name)
    return os.environ.get(variable) or next((str(p) for p in places if p.exists()), None)


class _Library:
    """Has each function of embcache.h, without its prefix."""


@functools.cache
def library() -> Any:
    path = find_program(SONAME, "EMBCACHE_LIBRARY") or SONAME
    try:
        releasing, holding = ctypes.CDLL(path), ctypes.PyDLL(path)
    except OSError as error:
        raise Error(f"cannot load libembcache ({error}); run make, or pip install .") from None
    declarations = [
        *((releasing, n, c_int, [*types, POINTER(CError)]) for n, types in _REQUESTS.items()),
        *((holding, n, result, types) for n, (result, types) in _IMMEDIATE.items()),
    ]
    functions = _Library()
    for source, name, result, types in declarations:
        function = getattr(source, f"embc_{name}", None)
        if function is None:
            raise VersionError(f"{path} has no embc_{name}: it is not of release {RELEASE}")
        function.restype, function.argtypes = result, types
        setattr(functions, name, function)
    vars(functions)["free_list"] = holding.free
    holding.free.restype, holding.free.argtypes = None, [_P]
    return functions
