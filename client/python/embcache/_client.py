"""A connection to one model."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from embcache import _files, _lookup, _records, _step
from embcache._arguments import PathLike, path, real, text, whole
from embcache._connection import Connection, Local
from embcache._lookup import Batch, Feature, Output
from embcache._memory import DeviceArray, Shape, device_array, host_array
from embcache._native import CAdvice, CModelInfo, CSnapshotInfo, CStat, CTableDetails
from embcache._records import Advice, ModelInfo, SnapshotInfo, TableInfo, TableSpec, Transfer
from embcache._scan import Scan
from embcache._step import Backwards, Hyperparameters, PerTable
from embcache._table import Table

if TYPE_CHECKING:
    from typing_extensions import Unpack


def connect(
    socket_path: PathLike | None = None,
    model: str = "default",
    timeout: float | None = 60.0,
    *,
    create: bool = True,
    snapshot: str | None = None,
) -> Client:
    """Connects to a model, which is created if need be unless ``create`` is false.

    Without a path, the socket is $EMBCACHE_SOCKET or the daemon's default. The model "" is none,
    which is enough for ``stats()``, ``models()`` and ``advise()``. A call fails once the daemon has
    given no sign of progress for ``timeout`` seconds; with None it waits for ever.

    With ``snapshot``, the connection reads that snapshot of the model, and can change nothing.
    """
    connection = Connection(
        None if socket_path is None else path(socket_path, "socket_path"),
        text(model, "a model's name"),
        math.inf if timeout is None else real(timeout, "timeout"),
        bool(create),
        None if snapshot is None else text(snapshot, "a snapshot's name"),
    )
    return Client(connection, model, snapshot)


def _stat(stat: CStat) -> tuple[str, Any]:
    values = stat.count, stat.real, stat.text.decode(errors="replace")
    return stat.name.decode(), values[stat.kind]


class Client(Local):
    """What ``connect()`` returns. Any thread may call it, and several at once.

    It never reconnects: after a timeout, an interrupt or the daemon's end, every call fails.
    ``device`` describes the daemon's back end, and ``snapshot_name`` is None unless it reads one.
    """

    def __init__(self, connection: Connection, model: str, snapshot: str | None = None) -> None:
        self._connection = connection
        self._lib = connection.lib
        self._handle = connection.handle
        daemon = self._lib.daemon(self._handle).contents
        self.model = model
        self.snapshot_name = snapshot
        self.socket_path = os.fsdecode(daemon.socket_path)
        self.device: str = daemon.device.decode(errors="replace")

    def __repr__(self) -> str:
        state = "" if self.alive else ", dead"
        part = "" if self.snapshot_name is None else f"snapshot {self.snapshot_name!r} of "
        return f"<embcache.Client of {part}model {self.model!r} at {self.socket_path}{state}>"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the connection and its tickets, and does not commit. Outputs stay valid."""
        self._lib.disconnect(self._handle)

    @property
    def alive(self) -> bool:
        """False once the connection is known to be dead. It asks the daemon nothing."""
        return bool(self._lib.alive(self._handle))

    def table(
        self,
        name: str,
        dim: int,
        optimizer: str,
        *,
        dtype: str = "fp32",
        state_dtype: str = "fp32",
        init: str = "uniform",
        init_scale: float = 0.01,
        seed: int = 0,
        initial_accumulator: float = 0.0,
        ttl_steps: int | None = None,
        admit_after: int = 1,
        max_rows: int | None = None,
        per_row_step: bool = False,
    ) -> Table:
        """Creates the table, or attaches to it. A difference from its declaration is refused."""
        rest = init, init_scale, seed, initial_accumulator, 0 if ttl_steps is None else ttl_steps
        spec = TableSpec(
            dim,
            optimizer,
            dtype,
            state_dtype,
            *rest,
            admit_after=admit_after,
            max_rows=0 if max_rows is None else max_rows,
            per_row_step=per_row_step,
        )
        declared = _records.spec_to_c(spec), *_records.options_to_c(spec)
        return self._table(self._lib.declare_table_with, name, *declared)

    def open_table(self, name: str) -> Table:
        """Attaches to a table that exists, however it was declared."""
        return self._table(self._lib.open_table, name)

    def _table(self, function: Any, name: str, *spec: object) -> Table:
        handle = ctypes.c_void_p()
        self._connection.call(function, self._handle, text(name, "a table's name"), *spec, handle)
        return Table(self, name, handle.value or 0)

    def tables(self) -> list[TableInfo]:
        return self._connection.items(
            self._lib.describe_details, CTableDetails, _records.table_info, None
        )

    def prefetch(self, features: Iterable[Feature]) -> None:
        """Names a coming lookup, and does not wait. It changes speed and nothing else."""
        _lookup.prefetch(self._connection, features)

    def lookup(
        self,
        features: Iterable[Feature],
        train: bool = True,
        *,
        outputs: Iterable[Output | None] | None = None,
    ) -> Batch:
        """Looks up all features in one request. With ``train``, the batch can go to ``step()``.

        ``outputs`` are arrays to fill in place of new ones, such as those of ``device_empty()``.
        """
        return _lookup.lookup(self._connection, features, train, outputs)

    def step(
        self,
        batches: Backwards,
        *,
        per_table: PerTable | None = None,
        **hyperparameters: Unpack[Hyperparameters],
    ) -> int:
        """Updates each row once, whole or not at all, and returns the model's new step count.

        ``batches`` pairs each batch with its outputs' gradients, where None leaves a feature out.
        ``per_table`` maps a table, or its name, to hyperparameters that replace the shared ones.
        """
        return _step.step(self._connection, batches, per_table, hyperparameters)

    def measure(
        self,
        batches: Backwards,
        *,
        per_table: PerTable | None = None,
        **hyperparameters: Unpack[Hyperparameters],
    ) -> dict[str, float]:
        """The squared norm of the summed gradients, by the name of each table that has any.

        It takes the arguments of ``step()``, where ``lr`` may be left out, and changes nothing.
        A norm is not finite if the step would be refused.
        """
        return _step.measure(self._connection, batches, per_table, hyperparameters)

    @property
    def step_count(self) -> int:
        """The model's."""
        return self._connection.number(self._lib.step_count)

    def advance(self, step_count: int) -> None:
        """Raises the model's step count. It never lowers it."""
        step_count = whole(step_count, "step_count")
        self._connection.call(self._lib.advance, self._handle, None, step_count)

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """An array that the daemon reads in place: keys and gradients in it are not copied."""
        return host_array(self._connection, shape, dtype)

    def device_empty(self, shape: Shape) -> DeviceArray:
        """The same on the daemon's GPU, for outputs and gradients."""
        return device_array(self._connection, shape)

    def device_ordinal(self) -> int:
        """The CUDA ordinal of the daemon's GPU in this process; DeviceError if it shares none."""
        ordinal = ctypes.c_int()
        self._connection.call(self._lib.device_ordinal, self._handle, ordinal)
        return ordinal.value

    def scan(self, snapshot: str | None = None) -> Scan:
        """Opens a consistent view of the whole model: the snapshot, or the model as it is now."""
        return Scan(self._connection, snapshot)

    def export(
        self,
        folder: PathLike,
        *,
        snapshot: str | None = None,
        tables: Iterable[Table | str] | None = None,
        after: PathLike | None = None,
        after_snapshot: str | None = None,
        since: int = 0,
        state: bool = True,
        dtype: str = "fp32",
        shard_bytes: int = 2**30,
        progress: _files.Watcher | None = None,
    ) -> Transfer:
        """Writes a consistent view, or a snapshot, as safetensors files into a new or empty folder.

        With ``after``, an earlier export, or with ``after_snapshot``, it is a delta of all that has
        changed since. ``ConflictError`` then means that only an export of all will do.
        ``since`` leaves out the rows with a lower stamp. ``dtype`` is that of the weights:
        "fp32", "bf16", "fp16", or without ``state`` "int8" or "int4". Training goes on meanwhile.
        """
        chosen = snapshot, tables, after, after_snapshot, since, state, dtype, shard_bytes, progress
        return _files.export(self._connection, folder, *chosen)

    def import_(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        table: Table | str | None = None,
        tensor: str | None = None,
        optimizer: str | None = None,
        state: bool = True,
        replace: bool = False,
        keep: _files.Chooser | None = None,
        progress: _files.Watcher | None = None,
    ) -> Transfer:
        """Writes an export, a safetensors file or a Hugging Face folder over the model's.

        An export declares the tables that are missing, and with ``state`` brings its stamps and
        step counts; ``table`` takes just that one from it. Another file's ``tensor`` goes into
        ``table`` as keys 0 to N - 1, and ``optimizer`` declares that table if it is missing. A
        ``tensor`` with ``*`` takes all that match, in natural order.
        ``keep`` gets int64 keys, and returns a mask of those to import.

        With ``replace``, the rows that a full export lacks are removed. An import is atomic, also
        of a list of paths, so a bad file changes nothing. It does not commit.
        """
        chosen = table, tensor, optimizer, state, replace, keep, progress
        self._connection.rewrites += 1
        return _files.import_(self._connection, path, *chosen)

    def commit(self) -> int:
        """Makes all steps so far durable, and returns their count."""
        return self._connection.number(self._lib.commit)

    def compact(self) -> int:
        """Commits as ``commit()`` does, and erases deleted, expired and dropped rows from the disk.

        An earlier snapshot, fork or open scan still holds them, even one from after the deletion.
        """
        return self._connection.number(self._lib.compact)

    def snapshot(self, name: str, replace: bool = False) -> int:
        """A commit with a name, kept until it is deleted. Returns its step count."""
        return self._connection.number(self._lib.snapshot, text(name, "a snapshot's name"), replace)

    def restore(self, name: str) -> int:
        """Takes the model back to a snapshot, and returns its step count.

        That ends all tickets, removes the tables declared since, and fails other connections.
        """
        self._connection.rewrites += 1
        return self._connection.number(self._lib.restore, text(name, "a snapshot's name"))

    def snapshots(self) -> list[SnapshotInfo]:
        """Oldest first."""
        return self._connection.items(self._lib.snapshots, CSnapshotInfo, _records.snapshot_info)

    def delete_snapshot(self, name: str) -> None:
        encoded = text(name, "a snapshot's name")
        self._connection.call(self._lib.delete_snapshot, self._handle, encoded)

    def fork(self, name: str, snapshot: str) -> None:
        """Makes a new model from a snapshot, and copies no row. A name in use is refused."""
        names = text(name, "a model's name"), text(snapshot, "a snapshot's name")
        self._connection.call(self._lib.fork, self._handle, *names)

    def models(self) -> list[ModelInfo]:
        """The models that this user may open."""
        return self._connection.items(self._lib.models, CModelInfo, _records.model_info)

    def drop_model(self) -> None:
        """Removes this model, with its snapshots."""
        self._connection.call(self._lib.drop_model, self._handle)

    def verify(self) -> int:
        """Checks every checksum in the model's store, and returns how many bytes that was."""
        return self._connection.number(self._lib.verify)

    def stats(self) -> dict[str, Any]:
        """The model's counters since the daemon started; the daemon's if there is no model."""
        return dict(self._connection.items(self._lib.stats, CStat, _stat))

    def advise(self) -> list[Advice]:
        """The hit rate that recent traffic would get at other cache sizes, by rising size."""
        return self._connection.items(
            self._lib.advise, CAdvice, lambda point: Advice(point.cache_bytes, point.hit_rate)
        )
