"""Train embedding tables that live in an embcached daemon.

    client = embcache.connect()
    users = client.table("users", dim=64, optimizer="adam")
    batch = client.lookup([embcache.Feature(users, keys, offsets)])
    client.step([(batch, [gradient])], lr=0.01)

``embcache.torch`` has the PyTorch modules, and docs/clients.md is the manual.
"""

from embcache._client import Client, connect
from embcache._errors import (
    CacheTooSmallError,
    ConflictError,
    CorruptError,
    DeniedError,
    DeviceError,
    DisconnectedError,
    Error,
    InterruptedError,
    InvalidError,
    LimitError,
    NoMemoryError,
    NotFiniteError,
    NotFoundError,
    ProtocolError,
    StaleError,
    StorageError,
    TimeoutError,
    VersionError,
)
from embcache._keys import key_of
from embcache._launch import Daemon, launch
from embcache._lookup import Batch, Feature
from embcache._memory import DeviceArray
from embcache._native import RELEASE as __version__
from embcache._records import (
    Advice,
    ModelInfo,
    Progress,
    SnapshotInfo,
    TableInfo,
    TableSpec,
    Transfer,
)
from embcache._scan import Scan
from embcache._step import Hyperparameters
from embcache._table import ABSENT, Table

__all__ = [
    "ABSENT",
    "Advice",
    "Batch",
    "CacheTooSmallError",
    "Client",
    "ConflictError",
    "CorruptError",
    "Daemon",
    "DeniedError",
    "DeviceArray",
    "DeviceError",
    "DisconnectedError",
    "Error",
    "Feature",
    "Hyperparameters",
    "InterruptedError",
    "InvalidError",
    "LimitError",
    "ModelInfo",
    "NoMemoryError",
    "NotFiniteError",
    "NotFoundError",
    "Progress",
    "ProtocolError",
    "Scan",
    "SnapshotInfo",
    "StaleError",
    "StorageError",
    "Table",
    "TableInfo",
    "TableSpec",
    "TimeoutError",
    "Transfer",
    "VersionError",
    "__version__",
    "connect",
    "key_of",
    "launch",
]
