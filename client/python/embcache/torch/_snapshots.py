"""The snapshots that ``state_dict()`` takes and ``load_state_dict()`` restores.

Loaders call ``state_dict()`` too, for a template, and at that moment nothing tells such a call from
a save. So the newest snapshot is undecided, and displaces no other, until one of these happens:

- Training goes on, or another snapshot is taken. It was a save.
- A state is loaded, and its markers were overwritten. It was a template, and is deleted.
- A state is loaded otherwise. It may be either, so it stays but does not count towards ``keep``.
"""

from __future__ import annotations

import contextlib
import contextvars
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import embcache

from ._marker import SNAPSHOT_PREFIX, make_marker, read_marker, snapshot_name
from ._proxy import Proxy
from ._ranks import Ranks
from ._rounds import Rounds

_plain = contextvars.ContextVar("plain", default=False)
_warned: weakref.WeakSet[embcache.Client] = weakref.WeakSet()

_NOT_LOADED = (
    "went back to the snapshot of a state that was loaded into another part of the model, since a "
    "snapshot has all tables. Load the whole model's state"
)


@contextlib.contextmanager
def plain_markers() -> Iterator[None]:
    """For a caller of state_dict() that takes the snapshot itself."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def save_marker(proxy: Proxy, snapshots: Snapshots | None, state: dict[str, Any], key: str) -> None:
    if _plain.get():
        state[key] = make_marker(proxy)
    elif snapshots is not None:
        snapshots.save(proxy, state, key)
    else:
        _warn_if_unsaved(proxy.table)
        state[key] = make_marker(proxy)


def _warn_if_unsaved(table: embcache.Table) -> None:
    client = table.client
    if client in _warned or not len(table):
        return
    if client.step_count not in (snapshot.step_count for snapshot in client.snapshots()):
        _warned.add(client)
        warnings.warn(
            f'state_dict() does not hold the rows of table "{table.name}", and they are in no '
            "snapshot, so this state cannot be loaded once training goes on. Call "
            "embcache.torch.snapshot_on_save(model) first, or use embcache.torch.Checkpoints",
            stacklevel=2,
        )


class Snapshots:
    """Those of one model. With several ranks, each has one of these, and all decide alike."""

    def __init__(self, client: embcache.Client, ranks: Ranks, keep: int) -> None:
        self.keep = keep
        self.proxies: list[Proxy] = []
        self._client, self._ranks = client, ranks
        self._lock = threading.Lock()  # for the two below, which the thread of _rounds also changes
        self._undecided: str | None = None
        self._uncounted: set[str] = set()
        self._same_as: tuple[str, object] | None = None  # a snapshot, while _version() is this
        self._given: list[tuple[str, torch.Tensor, str]] = []  # key, marker and its snapshot
        self._rounds = Rounds(client, ranks, self._take) if ranks.size > 1 else None

    def save(self, proxy: Proxy, state: dict[str, Any], key: str) -> None:
        """Puts into ``state`` a marker that names a snapshot of the rows as they are."""
        if self._given and key not in state and state.get(self._given[-1][0]) is self._given[-1][1]:
            name = self._given[-1][2]  # the same call of state_dict() has reached another table
        else:
            name = self._take(self._ranks) if self._rounds is None else self._rounds.run()
        state[key] = make_marker(proxy, name)
        self._given.append((key, state[key], name))

    def restore(self, name: str) -> None:
        """All ranks call it."""
        client, ranks = self._client, self._ranks
        kept_markers = self._undecided in self._named_by_given().values()
        self._given = []

        def describe() -> Mapping[str, Any]:
            found = name in (snapshot.name for snapshot in client.snapshots())
            there = self._same_as == (name, self._version())
            return {"name": name, "found": found, "there": there, "kept": kept_markers}

        shards = ranks.gather(ranks.together(describe))
        if any(shard["name"] != name for shard in shards):
            raise embcache.ConflictError("all ranks must load the same state")
        if lacking := [rank for rank, shard in enumerate(shards) if not shard["found"]]:
            where = f" on shards {lacking}" if ranks.size > 1 else ""
            raise embcache.NotFoundError(
                f'the rows of this state were in snapshot "{name}", which model "{client.model}" '
                f"does not have{where}. snapshot_on_save(keep={self.keep}) keeps only the last "
                f"{self.keep}, so this state is older than those, or is of another model"
            )

        def go_back() -> None:
            with self._lock:
                if not all(shard["there"] for shard in shards):
                    client.restore(name)
                    self._same_as = name, self._version()
                    for proxy in self.proxies:
                        proxy.mismatch = _NOT_LOADED
                if self._undecided is None or self._undecided == name:
                    return
                if any(shard["kept"] for shard in shards):
                    self._uncounted.add(self._undecided)
                else:
                    client.delete_snapshot(self._undecided)
                self._undecided = None

        ranks.together(go_back)

    def before_step(self) -> None:
        if not self._given and self._undecided is None:
            return
        named = self._named_by_given()
        skipped = any(named[at] not in (None, name) for at, (*_, name) in enumerate(self._given))
        self._given = []
        if skipped:
            raise embcache.ConflictError(
                "a checkpoint was read into the tensors of state_dict(), which restores the dense "
                "weights but not the rows; pass that state to load_state_dict() too"
            )
        with self._lock:
            self._prune()

    def _named_by_given(self) -> dict[int, str | None]:
        """The snapshot that each marker names now, after whatever was read into it."""
        markers = (read_marker(tensor) for _, tensor, _ in self._given)
        return {at: marker.snapshot if marker else None for at, marker in enumerate(markers)}

    def _version(self) -> object:
        """Differs after any change of the model. The stats show writes by other connections."""
        client = self._client
        stats = client.stats()
        written = stats["steps"], stats["dirty_rows"], stats["rows_written"]
        return client._connection.rewrites, written, client.step_count, client.tables()

    def _take(self, ranks: Ranks) -> str:
        client = self._client

        def unchanged_since() -> str | None:
            name = self._undecided
            if name is None or self._same_as != (name, self._version()):
                return None
            return name if name in (snapshot.name for snapshot in client.snapshots()) else None

        def take() -> tuple[int, object]:
            self._prune()
            return client.snapshot(name), self._version()

        with self._lock:
            shards = ranks.gather((ranks.together(unchanged_since), secrets.randbits(63)))
            if (name := shards[0][0] or "") and all(shard[0] == name for shard in shards):
                return name
            name = snapshot_name(shards[0][1])
            try:
                step_count, version = ranks.together(take)
                if len(set(steps := ranks.gather(step_count))) > 1:
                    raise embcache.ConflictError(
                        f"the shards are at steps {steps}; one rank may call state_dict() alone "
                        "between steps, but not between backward() and step()"
                    )
            except embcache.Error:
                with contextlib.suppress(embcache.Error):
                    client.delete_snapshot(name)
                raise
            self._undecided, self._same_as = name, (name, version)
            return name

    def _prune(self) -> None:
        """Counts the undecided snapshot as a save."""
        self._undecided = None
        names = [s.name for s in self._client.snapshots() if s.name.startswith(SNAPSHOT_PREFIX)]
        kept = [name for name in names if name not in self._uncounted][-self.keep :]
        recent = names[names.index(kept[0]) :] if len(kept) == self.keep else names
        kept += [name for name in recent if name in self._uncounted][-self.keep :]
        for name in names:
            if name not in kept:
                self._client.delete_snapshot(name)
                self._uncounted.discard(name)
