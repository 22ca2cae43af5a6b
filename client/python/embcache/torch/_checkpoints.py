"""Checkpoints: the dense state in a folder, and on every shard the snapshot that matches it.

A folder counts only once it has a manifest, which is written when all ranks have finished and is
the first thing removed. Snapshots are named after the folder, so whatever a crash leaves behind is
found and deleted by the next save.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
import pickle
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.nn.parallel import DistributedDataParallel

import embcache

from ._base import proxies_in
from ._ranks import shard_of
from ._shards import relabel_shard

_FORMAT = 1
_MANIFEST = "embcache.json"
_UNDO = "checkpoint-undo"  # a snapshot that lasts while rows are imported
_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


@dataclasses.dataclass(frozen=True)
class _Manifest:
    format: int
    step_counts: list[int]  # the model's, on each shard
    tables: dict[str, dict[str, Any]]  # what each was declared with
    portable: bool


class Checkpoints:
    """Saves and restores a model's rows together with everything else that training needs.

    ``others`` are the optimizers, schedulers and scalers, under any names. The last ``keep``
    checkpoints are kept. With sharded modules every rank makes the same calls, and ``directory``
    must be shared between them.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: nn.Module,
        *,
        keep: int = 2,
        **others: Stateful,
    ) -> None:
        if keep < 1:
            raise embcache.InvalidError(f"keep must be 1 or more, not {keep}")
        for name, other in others.items():
            if not hasattr(other, "load_state_dict"):
                raise embcache.InvalidError(f"{name} has no state_dict(); pass it to save()")
        self.directory = Path(directory).absolute()
        self.keep = keep
        self._model = _unwrapped(model)
        self._others = others
        self._proxies = proxies_in(model)
        if len({(id(p.table.client), id(p.ranks.group)) for p in self._proxies}) != 1:
            raise embcache.InvalidError(
                "Checkpoints needs a model with cached modules, all of one client and process_group"
            )
        self._client = self._proxies[0].table.client
        self._ranks = self._proxies[0].ranks

    def save(self, *, portable: bool = False, **progress: Any) -> Path:
        """Makes a checkpoint, and returns its folder. ``restore()`` gives ``progress`` back.

        A portable one also holds the rows, so it needs neither these stores nor as many ranks.
        """
        ranks, client = self._ranks, self._client
        shards = ranks.gather(ranks.together(self._steps))
        _check_in_step([tables for _, tables in shards])
        folder: Path = self.directory / self._on_first_rank(self._begin)
        specs = {name: dataclasses.asdict(table.spec) for name, table in self._tables().items()}

        def save_shard() -> None:
            if not folder.is_dir():
                raise embcache.NotFoundError(f"all ranks must share {self.directory}")
            name = self._snapshot(folder)
            client.snapshot(name)
            if portable:
                client.export(_rows(folder, ranks.rank), snapshot=name, tables=list(specs))

        ranks.together(save_shard)
        state = ranks.together(lambda: self._dense_state(progress))
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        self._dense(save, state, folder, planner=planner)
        manifest = _Manifest(_FORMAT, [count for count, _ in shards], specs, portable)
        self._on_first_rank(lambda: _complete(folder, manifest))
        self._prune()
        return folder

    def restore(self, folder: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
        """Goes back to the newest checkpoint, or to ``folder``, and returns its ``progress``.

        Returns None if there is none and training has not begun.
        """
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
        state = self._ranks.together(lambda: self._template(path, len(manifest.step_counts)))
        self._dense(load, state, path)

        for proxy in self._proxies:
            proxy.grad = None
        load_rows()
        self._ranks.together(self._reopen_tables)
        self._model.zero_grad()
        self._ranks.together(lambda: self._model.load_state_dict(state["model"]))
        for name, other in self._others.items():
            other.load_state_dict(_unpack(state["others"][name]))
        for generators in state["random"].values():
            _set_random_state(_unpack(generators))
        progress: dict[str, Any] = _unpack(state["progress"])
        return progress

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        ranks = self._ranks
        return ranks.gather(ranks.together(action if ranks.rank == 0 else lambda: None))[0]

    def _tables(self) -> dict[str, embcache.Table]:
        return {proxy.table.name: proxy.table for proxy in self._proxies}

    def _reopen_tables(self) -> None:
        for proxy in self._proxies:
            proxy.table = self._client.open_table(proxy.table.name)

    def _steps(self) -> tuple[int, dict[str, int]]:
        return self._client.step_count, {name: t.step for name, t in self._tables().items()}

    def _snapshot(self, folder: Path) -> str:
        return f"checkpoint-{folder.name}.{self._ranks.rank}"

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

    def _dense(self, call: Callable[..., Any], state: Any, folder: Path, **options: Any) -> None:
        alone = self._ranks.size == 1
        group = None if alone else self._ranks.group
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                call(state, checkpoint_id=folder, process_group=group, no_dist=alone, **options)
            except CheckpointException as error:
                causes = "; ".join(
                    f"rank {r}: {cause!r}" for r, (cause, _) in error.failures.items()
                )
                raise embcache.StorageError(f"checkpoint {folder}: {causes}") from error

    def _dense_state(self, progress: dict[str, Any]) -> dict[str, Any]:
        try:
            packed_progress = _pack(progress)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise embcache.InvalidError(f"progress cannot be saved: {error}") from error
        # Loading is in place, but a new optimizer has no tensors to load into: so those are packed.
        return {
            "model": self._model.state_dict(),
            "others": {name: _pack(other.state_dict()) for name, other in self._others.items()},
            "random": {str(self._ranks.rank): _pack(_random_state())},
            "progress": packed_progress,
        }

    def _template(self, folder: Path, shards: int) -> dict[str, Any]:
        try:
            saved = FileSystemReader(folder).read_metadata().state_dict_metadata
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise embcache.CorruptError(f"checkpoint {folder}: .metadata: {error}") from error

        def packed(key: str) -> torch.Tensor:
            entry = saved[key]
            assert isinstance(entry, TensorStorageMetadata)
            return torch.empty(entry.size, dtype=torch.uint8, device="cpu")

        names = {key.removeprefix("others.") for key in saved if key.startswith("others.")}
        if missing := sorted(self._others.keys() - names):
            raise embcache.NotFoundError(f"checkpoint {folder} has {sorted(names)}, not {missing}")
        model = self._model.state_dict()
        for key, value in model.items():
            model[key] = value.clone() if isinstance(value, torch.Tensor) else value
        own = [str(self._ranks.rank)] if self._ranks.rank < shards else []
        return {
            "model": model,
            "others": {name: packed(f"others.{name}") for name in self._others},
            "random": {rank: packed(f"random.{rank}") for rank in own},
            "progress": packed("progress"),
        }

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
            for field, saved in manifest.tables[name].items():
                if (ours := getattr(table.spec, field)) != saved:
                    raise embcache.ConflictError(
                        f'table "{name}" has {field} {ours}, but in {folder} it has {field} {saved}'
                    )

    def _choose_rows(self, folder: Path, manifest: _Manifest) -> Callable[[], object]:
        """Returns what brings this shard's rows back: its snapshot, or else the portable rows."""
        ranks, name = self._ranks, self._snapshot(folder)
        snapshots = ranks.together(self._client.snapshots)
        found = ranks.gather({s.name: s.step_count for s in snapshots}.get(name))
        if found == manifest.step_counts:
            return lambda: ranks.together(lambda: self._client.restore(name))
        if manifest.portable:
            exports = ranks.together(lambda: self._exports(folder, len(manifest.step_counts)))
            return lambda: self._import(exports)
        if len(found) != len(manifest.step_counts):
            raise embcache.ConflictError(
                f"checkpoint {folder} is of {len(manifest.step_counts)} shards, and there are now "
                f"{len(found)}; only one saved with portable=True can change that"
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

    def _exports(self, folder: Path, shards: int) -> tuple[Path, ...]:
        """Shards own ranges of the hash, so only a few of the old ones overlap this one."""
        rank, size = self._ranks.rank, self._ranks.size
        overlapping = range(rank * shards // size, -(-(rank + 1) * shards // size))
        for old in overlapping:
            if not _rows(folder, old).is_dir():
                raise embcache.NotFoundError(
                    f"the rows of saved shard {old} are missing: {_rows(folder, old)}"
                )
        return tuple(_rows(folder, old) for old in overlapping)

    def _import(self, exports: tuple[Path, ...]) -> None:
        client, ranks = self._client, self._ranks

        def owned(keys: Any) -> Any:
            return shard_of(keys, ranks.size) == ranks.rank

        def replace_rows() -> None:
            for table in self._tables().values():
                if table.step or len(table):
                    table.drop()
            relabel_shard(client, ranks)
            for export in exports:
                client.import_(export, keep=owned)

        ranks.together(lambda: client.snapshot(_UNDO, replace=True))
        try:
            ranks.together(replace_rows)
        except embcache.Error:
            if client.alive:
                client.restore(_UNDO)
            raise
        finally:
            if client.alive:
                client.delete_snapshot(_UNDO)

    def list(self) -> list[Path]:
        """The complete checkpoints, oldest first."""
        return [folder for folder in _folders(self.directory) if (folder / _MANIFEST).exists()]


def _unwrapped(model: nn.Module) -> nn.Module:
    """Wrappers put a prefix on every name, which would tie a checkpoint to how it was run."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(compiled) if (compiled := getattr(model, "_orig_mod", None)) else model


def _check_in_step(shards: list[dict[str, int]]) -> None:
    for rank, steps in enumerate(shards):
        if steps != shards[0]:
            raise embcache.ConflictError(
                f"shard {rank} is at steps {steps}, and shard 0 at {shards[0]}; "
                "restore a checkpoint"
            )


def _rows(folder: Path, rank: int) -> Path:
    return folder / f"rows-{rank}"


def _serial(folder: Path) -> int:
    return int(folder.name.partition("-")[0])


def _folders(directory: Path) -> list[Path]:
    return sorted((p for p in directory.glob("*") if _FOLDER.fullmatch(p.name)), key=_serial)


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


def _pack(value: object) -> torch.Tensor:
    packed = io.BytesIO()
    torch.save(value, packed)
    return torch.from_numpy(np.frombuffer(packed.getbuffer(), np.uint8))


def _unpack(packed: torch.Tensor) -> Any:
    # No less safe than torch.distributed.checkpoint's own metadata, which is a pickle too.
    return torch.load(io.BytesIO(packed.numpy().data), map_location="cpu", weights_only=False)


def _random_state() -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def _set_random_state(state: dict[str, torch.Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
