"""Checkpoints: the dense state in a folder, and on every shard the snapshot that matches it.

A folder counts only once it has a manifest, which is written when all ranks have finished and is
the first thing removed. Snapshots are named after the folder, so whatever a crash leaves behind is
found and deleted by the next save.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

import embcache
from embcache._records import spec_of
from embcache._table import Alterations

from ._base import proxies_of_one_model
from ._dense_state import DenseState, Stateful
from ._proxy import Proxy
from ._ranks import Ranks
from ._shards import relabel_shard

_FORMAT = 2  # format 1 has the fields of _Manifest that have no default
_MANIFEST = "embcache.json"
_UNDO = "checkpoint-undo"  # a snapshot that lasts while rows are imported
_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")


@dataclasses.dataclass(frozen=True)
class _Manifest:
    format: int
    step_counts: list[int]  # the model's, on each shard
    tables: dict[str, dict[str, Any]]  # what each was declared with
    portable: bool
    owners: dict[str, int] = dataclasses.field(default_factory=dict)  # of tables that are whole
    by_rank: list[str] | None = None  # the parts of the dense state that differ between ranks
    frozen: list[str] = dataclasses.field(default_factory=list)  # parameters that were left out
    altered: dict[str, Alterations] = dataclasses.field(default_factory=dict)  # over `tables`


class Checkpoints:
    """Saves and restores a model's rows together with everything else that training needs.

    ``others`` are the optimizers, schedulers and scalers, under any names. The last ``keep``
    checkpoints are kept. Without ``save_frozen``, parameters that need no gradient are left out.
    With sharded modules every rank makes the same calls, and ``directory`` must be shared.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: nn.Module,
        *,
        keep: int = 2,
        save_frozen: bool = True,
        **others: Stateful,
    ) -> None:
        if keep < 1:
            raise embcache.InvalidError(f"keep must be 1 or more, not {keep}")
        for name, other in others.items():
            if not hasattr(other, "load_state_dict"):
                raise embcache.InvalidError(f"{name} has no state_dict(); pass it to save()")
        self.directory = Path(directory).absolute()
        self.keep = keep
        self._proxies = proxies_of_one_model(model, "Checkpoints")
        self._client = self._proxies[0].table.client
        self._ranks = self._proxies[0].ranks
        self._dense = DenseState(model, others, self._ranks, save_frozen)

    @staticmethod
    def connect(
        path: str | os.PathLike[str], client: embcache.Client, process_group: Any = None
    ) -> embcache.Client:
        """A read-only connection to a checkpoint's rows, for evaluating while training goes on.

        ``path`` is one checkpoint, or their directory for the newest. ``client`` is connected to
        the trainer's model. Build the model on the result: ``restore()`` then loads that
        checkpoint's dense state, and changes nothing else.
        """
        ranks = Ranks(process_group)
        folder = ranks.gather([Path(path), *_complete_folders(Path(path))][-1])[0]

        def connect_shard() -> embcache.Client:
            shards = len(_read_manifest(folder).step_counts)
            if shards != ranks.size:
                raise embcache.ConflictError(
                    f"checkpoint {folder} is of {shards} shards, so reading it in place needs as "
                    f"many ranks, not {ranks.size}"
                )
            name = _snapshot(folder.resolve(), ranks.rank)
            return embcache.connect(client.socket_path, client.model, snapshot=name)

        return ranks.together(connect_shard)

    def save(self, *, portable: bool = False, **progress: Any) -> Path:
        """Makes a checkpoint, and returns its folder. ``restore()`` gives ``progress`` back.

        A portable one also holds the rows, so it needs neither these stores nor as many ranks.
        """
        ranks, client = self._ranks, self._client
        if client.snapshot_name is not None:
            raise embcache.DeniedError("this model reads a snapshot, so it cannot be saved")
        shards = ranks.gather(ranks.together(self._steps))
        _check_in_step([tables for _, tables in shards])
        folder: Path = self.directory / self._on_first_rank(self._begin)
        specs, altered = ranks.together(self._declarations)

        def save_shard() -> None:
            if not folder.is_dir():
                raise embcache.NotFoundError(f"all ranks must share {self.directory}")
            name = self._snapshot(folder)
            client.snapshot(name)
            if portable:
                client.export(_rows(folder, ranks.rank), snapshot=name, tables=list(specs))

        ranks.together(save_shard)
        by_rank, frozen = self._dense.save(folder, progress)
        counts = [count for count, _ in shards]
        manifest = _Manifest(
            _FORMAT, counts, specs, portable, self._owners(), by_rank, frozen, altered
        )
        self._on_first_rank(lambda: _complete(folder, manifest))
        self._prune()
        return folder

    def restore(self, folder: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
        """Goes back to the newest checkpoint, or to ``folder``, and returns its ``progress``.

        Returns None if there is none and training has not begun.
        """
        if self._client.snapshot_name is not None:
            return self._load_dense_alone(self._client.snapshot_name, folder)
        if folder is None:
            names = self._on_first_rank(lambda: [path.name for path in self.list()])
            if not names:
                self._ranks.together(self._check_untrained)
                return None
            folder = self.directory / names[-1]
        path = Path(folder)
        manifest = self._ranks.together(lambda: _read_manifest(path))
        # All that can be checked or read is, before anything changes.
        self._check_tables(path, manifest)
        load_rows = self._choose_rows(path, manifest)
        shards = len(manifest.step_counts)
        state = self._dense.read(path, shards, manifest.by_rank, manifest.frozen)

        for proxy in self._proxies:
            proxy.grad = None
        load_rows()
        self._ranks.together(self._reopen_tables)
        return self._dense.load(state)

    def _load_dense_alone(
        self, snapshot: str, folder: str | os.PathLike[str] | None
    ) -> dict[str, Any]:
        def find() -> tuple[Path, _Manifest]:
            for path in self.list() if folder is None else [Path(folder).resolve()]:
                if self._snapshot(path) == snapshot:
                    return path, _read_manifest(path)
            raise embcache.ConflictError(
                f'this model reads snapshot "{snapshot}", which is not that of a checkpoint in '
                f"{folder or self.directory}; see Checkpoints.connect()"
            )

        path, manifest = self._ranks.together(find)
        state = self._dense.read(path, len(manifest.step_counts), manifest.by_rank, manifest.frozen)
        state.pop(f"random.{self._ranks.rank}", None)
        return self._dense.load(state)

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        ranks = self._ranks
        return ranks.gather(ranks.together(action if ranks.rank == 0 else lambda: None))[0]

    def _tables(self) -> dict[str, embcache.Table]:
        return {proxy.table.name: proxy.table for proxy in self._proxies}

    def _declarations(self) -> tuple[dict[str, dict[str, Any]], dict[str, Alterations]]:
        """What each table was declared with, and what those that were altered have now."""
        specs, altered = {}, {}
        for name, table in self._tables().items():
            first, now = table.first_spec(), spec_of(table.describe())
            specs[name] = dataclasses.asdict(first)
            if now != first:
                altered[name] = Alterations(
                    ttl_steps=now.ttl_steps, max_rows=now.max_rows, admit_after=now.admit_after
                )
        return specs, altered

    def _owners(self) -> dict[str, int]:
        return {p.table.name: p.owner for p in self._proxies if p.owner is not None}

    def _reopen_tables(self) -> None:
        for proxy in self._proxies:
            proxy.table = self._client.open_table(proxy.table.name)

    def _steps(self) -> tuple[int, dict[str, int]]:
        return self._client.step_count, {name: t.step for name, t in self._tables().items()}

    def _snapshot(self, folder: Path) -> str:
        return _snapshot(folder, self._ranks.rank)

    def _begin(self) -> str:
        folders = _folders(self.directory)
        serial = _serial(folders[-1]) + 1 if folders else 1
        name = f"{serial:06}-{secrets.token_hex(4)}"
        (self.directory / name).mkdir(parents=True)
        return name

    def _prune(self) -> None:
        def retire() -> Any:
            kept = self.list()[-self.keep :]
            retired = [folder for folder in _folders(self.directory) if folder not in kept]
            for folder in retired:
                (folder / _MANIFEST).unlink(missing_ok=True)
                _sync(folder)
            return retired

        def delete_snapshots() -> None:
            prefixes = tuple(f"checkpoint-{folder.name}." for folder in retired)
            for snapshot in self._client.snapshots():
                if snapshot.name.startswith(prefixes):
                    self._client.delete_snapshot(snapshot.name)

        def delete_folders() -> None:
            for folder in retired:
                shutil.rmtree(folder)

        retired = self._on_first_rank(retire)
        self._ranks.together(delete_snapshots)
        self._on_first_rank(delete_folders)

    def _check_untrained(self) -> None:
        for name, step in self._steps()[1].items():
            if step:
                raise embcache.ConflictError(
                    f'{self.directory} has no checkpoint, but table "{name}" is at step {step}, so '
                    "its rows would not match new dense weights. Start again with "
                    "client.drop_model(), and call save() once before the first step"
                )

    def _check_tables(self, folder: Path, manifest: _Manifest) -> None:
        for name, table in self._tables().items():
            if name not in manifest.tables:
                raise embcache.NotFoundError(f'checkpoint {folder} has no table "{name}"')
            saved_last = {**manifest.tables[name], **manifest.altered.get(name, {})}
            if saved_last.items() <= dataclasses.asdict(table.spec).items():
                continue
            first = table.first_spec()
            for field, saved in manifest.tables[name].items():
                if (ours := getattr(first, field)) != saved:
                    raise embcache.ConflictError(
                        f'table "{name}" has {field} {ours}, but in {folder} it has {field} {saved}'
                    )

    def _choose_rows(self, folder: Path, manifest: _Manifest) -> Callable[[], object]:
        """Returns what brings this shard's rows back: its snapshot, or else the portable rows."""
        ranks, name = self._ranks, self._snapshot(folder)
        snapshots = ranks.together(self._client.snapshots)
        found = ranks.gather({s.name: s.step_count for s in snapshots}.get(name))
        moved = [
            p.table.name for p in self._proxies if manifest.owners.get(p.table.name) != p.owner
        ]
        if found == manifest.step_counts and not moved:
            return lambda: ranks.together(lambda: self._client.restore(name))
        if manifest.portable:
            exports = ranks.together(
                lambda: {proxy: self._exports(folder, manifest, proxy) for proxy in self._proxies}
            )
            return lambda: self._import(exports, manifest)
        if len(found) != len(manifest.step_counts):
            raise embcache.ConflictError(
                f"checkpoint {folder} is of {len(manifest.step_counts)} shards, and there are now "
                f"{len(found)}; only one saved with portable=True can change that"
            )
        if moved:
            raise embcache.ConflictError(
                f"checkpoint {folder} has tables {moved} on other ranks than this job has; only "
                "one saved with portable=True can change that"
            )
        faults = [
            f"shard {rank} has no snapshot of it"
            if has is None
            else f"shard {rank} has its snapshot at step {has}, not {wanted}"
            for rank, (has, wanted) in enumerate(zip(found, manifest.step_counts, strict=True))
            if has != wanted
        ]
        raise embcache.NotFoundError(
            f"checkpoint {folder} is not portable, and {'; '.join(faults)}"
        )

    def _exports(self, folder: Path, manifest: _Manifest, proxy: Proxy) -> tuple[Path, ...]:
        """Those of the saved shards that have rows for this rank."""
        rank, size, shards = self._ranks.rank, self._ranks.size, len(manifest.step_counts)
        if proxy.owner not in (None, rank):
            overlapping = range(0)
        elif (former := manifest.owners.get(proxy.table.name)) is not None:
            overlapping = range(former, former + 1)
        elif proxy.owner == rank:
            overlapping = range(shards)
        else:  # shards own ranges of the hash, so only a few of the old ones overlap this one
            overlapping = range(rank * shards // size, -(-(rank + 1) * shards // size))
        for old in overlapping:
            if not _rows(folder, old).is_dir():
                raise embcache.NotFoundError(
                    f"the rows of saved shard {old} are missing: {_rows(folder, old)}"
                )
        return tuple(_rows(folder, old) for old in overlapping)

    def _import(self, exports: dict[Proxy, tuple[Path, ...]], manifest: _Manifest) -> None:
        client, ranks = self._client, self._ranks

        def replace_rows() -> dict[str, int]:
            for table in self._tables().values():
                table.drop()
            relabel_shard(client, self._proxies)
            for proxy, folders in exports.items():
                table = client.table(proxy.table.name, **manifest.tables[proxy.table.name])
                table.alter(**manifest.altered.get(table.name, {}))
                for folder in folders:
                    client.import_(folder, table=proxy.table.name, keep=proxy.owns)
            return {name: client.open_table(name).step for name in self._tables()}

        def count_steps(shards: Sequence[dict[str, int]]) -> None:
            """Also for the tables of which this rank has no rows."""
            for name in self._tables():
                client.open_table(name).advance(max(steps[name] for steps in shards))
            client.advance(manifest.step_counts[0])

        ranks.together(lambda: client.snapshot(_UNDO, replace=True))
        try:
            shards = ranks.gather(ranks.together(replace_rows))
            ranks.together(lambda: count_steps(shards))
        except embcache.Error:
            if client.alive:
                client.restore(_UNDO)
            raise
        finally:
            if client.alive:
                client.delete_snapshot(_UNDO)

    def list(self) -> list[Path]:
        """The complete checkpoints, oldest first."""
        return _complete_folders(self.directory)


def _check_in_step(shards: list[dict[str, int]]) -> None:
    for rank, steps in enumerate(shards):
        if steps != shards[0]:
            raise embcache.ConflictError(
                f"shard {rank} is at steps {steps}, and shard 0 at {shards[0]}; "
                "restore a checkpoint"
            )


def _snapshot(folder: Path, rank: int) -> str:
    return f"checkpoint-{folder.name}.{rank}"


def _rows(folder: Path, rank: int) -> Path:
    return folder / f"rows-{rank}"


def _serial(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _folders(directory: Path) -> list[Path]:
    return sorted((p for p in directory.glob("*") if _FOLDER.fullmatch(p.name)), key=_serial)


def _complete_folders(directory: Path) -> list[Path]:
    return [folder for folder in _folders(directory) if (folder / _MANIFEST).exists()]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _complete(folder: Path, manifest: _Manifest) -> None:
    draft = folder / f"{_MANIFEST}.new"
    draft.write_text(json.dumps(dataclasses.asdict(manifest), indent=2))
    _sync(draft)
    _sync(folder)
    draft.rename(folder / _MANIFEST)
    _sync(folder)
    _sync(folder.parent)


def _read_manifest(folder: Path) -> _Manifest:
    path = folder / _MANIFEST
    if not path.exists():
        raise embcache.NotFoundError(
            f"{folder} is not a complete checkpoint: it has no {_MANIFEST}"
        )
    try:
        fields = json.loads(path.read_text())
        if fields["format"] > _FORMAT:
            raise embcache.VersionError(f"{path} was written by a newer embcache")
        return _Manifest(**fields)
    except (ValueError, TypeError, KeyError) as error:
        raise embcache.CorruptError(f"{path} is damaged: {error!r}") from error
