"""The part of a checkpoint that is not rows, kept by torch.distributed.checkpoint.

That library takes whatever is not a sharded tensor to be the same on all ranks, and keeps one copy.
So the ranks compare digests first, and a part that differs is saved by each under its own number:

    model.KEY, others.NAME, progress    what is the same on all ranks, or is a sharded tensor
    own.RANK                            the rest of those, by the same names
    random.RANK

Loading is in place, but a new optimizer has no tensors to load into. So all but the model's
entries are pickled, and saved as bytes.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import embcache

from ._base import cached_modules
from ._proxy import Proxy
from ._ranks import Ranks
from ._snapshots import plain_markers


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class DenseState:
    """All ranks make the same calls. A part is named "model.KEY", "others.NAME" or "progress"."""

    def __init__(
        self, model: nn.Module, others: Mapping[str, Stateful], ranks: Ranks, save_frozen: bool
    ) -> None:
        self._model = _unwrapped(model)
        self._others, self._ranks, self._save_frozen = others, ranks, save_frozen

    def save(self, folder: Path, progress: dict[str, Any]) -> tuple[list[str], list[str]]:
        """Returns the parts that differ between ranks, and the parameters that were left out."""
        ranks = self._ranks
        frozen = [] if self._save_frozen else self._frozen()
        parts = ranks.together(lambda: self._parts(progress, frozen))
        by_rank = self._differing(parts)
        own = {name: parts.pop(name) for name in by_rank if name in parts}

        def pack() -> dict[str, Any]:
            state = {n: p if n.startswith("model.") else _pack(n, p) for n, p in parts.items()}
            state[f"random.{ranks.rank}"] = _pack("random", _random_state())
            return state | ({f"own.{ranks.rank}": _pack(str(by_rank), own)} if by_rank else {})

        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        self._transfer(save, ranks.together(pack), folder, planner=planner)
        return by_rank, frozen

    def read(
        self, folder: Path, shards: int, by_rank: list[str] | None, frozen: list[str]
    ) -> dict[str, Any]:
        """Reads and checks all parts, and changes nothing. ``by_rank`` is None in format 1."""
        ranks = self._ranks
        if shards != ranks.size and by_rank:
            self._check_resizable(folder, shards, by_rank)
        own = f"own.{ranks.rank if shards == ranks.size else 0}"
        former = self._former_names()
        state = ranks.together(lambda: self._template(folder, own, by_rank or [], frozen, former))
        self._transfer(load, state, folder)

        def unpack() -> dict[str, Any]:
            parts = {n: p if n.startswith("model.") else _unpack(p) for n, p in state.items()}
            parts |= parts.pop(own, {})
            if by_rank is None and shards > 1:
                _check_format_1(folder, parts)
            for name, value in self._model_parts().items():
                saved = parts.get(name, value)
                if isinstance(value, torch.Tensor) and saved.shape != value.shape:
                    raise embcache.ConflictError(
                        f"{name} has shape {value.shape}, but in {folder} it has {saved.shape}"
                    )
                if name.removeprefix("model.") in frozen:
                    parts[name] = value
            return parts

        return ranks.together(unpack)

    def load(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Takes what read() gave, and returns the progress."""
        for name, other in self._others.items():
            _prepare_to_load(other, parts[f"others.{name}"])
        self._model.zero_grad()
        model = {n.removeprefix("model."): p for n, p in parts.items() if n.startswith("model.")}
        self._ranks.together(lambda: self._model.load_state_dict(model))
        for name, other in self._others.items():
            saved = parts[f"others.{name}"]
            with _keyed_groups(other, _is_keyed(other) and "param_groups" in saved):
                other.load_state_dict(saved)
        if generators := parts.get(f"random.{self._ranks.rank}"):
            _set_random_state(generators)
        progress: dict[str, Any] = parts["progress"]
        return progress

    def _model_parts(self) -> dict[str, Any]:
        with plain_markers():
            return {f"model.{key}": value for key, value in self._model.state_dict().items()}

    def _frozen(self) -> list[str]:
        parameters = self._model.named_parameters(remove_duplicate=False)
        return [key for key, p in parameters if not p.requires_grad and not isinstance(p, Proxy)]

    def _former_names(self) -> dict[str, str]:
        return {
            ".".join(filter(None, ("model", path, name))): ".".join(
                filter(None, ("model", path, former))
            )
            for path, module in cached_modules(self._model)
            for name, former in module._former_names.items()
        }

    def _parts(self, progress: dict[str, Any], frozen: Collection[str]) -> dict[str, Any]:
        parts = self._model_parts()
        if self._ranks.size == 1 and any(_is_spread(part) for part in parts.values()):
            raise embcache.InvalidError(
                "this model's dense weights are sharded over several ranks, but its cached "
                "modules have no process_group; give them the same one"
            )
        for key in frozen:
            parts.pop(f"model.{key}", None)
        for name, other in self._others.items():
            with _keyed_groups(other, True):
                parts[f"others.{name}"] = other.state_dict()
        return parts | {"progress": progress}

    def _differing(self, parts: dict[str, Any]) -> list[str]:
        if self._ranks.size == 1:
            return []
        plain = {n: p for n, p in parts.items() if not isinstance(p, DTensor | ShardedTensor)}
        ranks = self._ranks.gather(
            self._ranks.together(lambda: {n: _digest(n, part) for n, part in plain.items()})
        )
        names = sorted({name for digests in ranks for name in digests})
        return [name for name in names if len({digests.get(name) for digests in ranks}) > 1]

    def _check_resizable(self, folder: Path, shards: int, by_rank: list[str]) -> None:
        buffers = {f"model.{key}" for key, _ in self._model.named_buffers(remove_duplicate=False)}
        wanted = {*self._model_parts(), *(f"others.{name}" for name in self._others), "progress"}
        if refused := [name for name in by_rank if name in wanted and name not in buffers]:
            raise embcache.ConflictError(
                f"checkpoint {folder} has {refused} for each of {shards} ranks, since they "
                f"differed, so it cannot be restored on {self._ranks.size}"
            )
        if taken := [name for name in by_rank if name in buffers]:
            warnings.warn(
                f"buffers {taken} differed between the {shards} ranks of checkpoint {folder}; all "
                "ranks take those of rank 0, as under DistributedDataParallel",
                stacklevel=2,
            )

    def _template(
        self,
        folder: Path,
        own: str,
        by_rank: list[str],
        frozen: list[str],
        former: Mapping[str, str],
    ) -> dict[str, Any]:
        metadata = _read_metadata(folder)
        # An entry that is itself a dict is saved as several, with longer names.
        paths = metadata.planner_data.values()
        saved = {
            ".".join(path[:2]) if path[0] in _NESTED_IN_FORMAT_1 else path[0] for path in paths
        }
        omitted = {*by_rank, *(f"model.{key}" for key in frozen)}
        parts = {
            former[name] if former.get(name) in saved else name: value
            for name, value in self._model_parts().items()
        }
        there = saved | omitted
        if unknown := sorted(n for n in there if n.startswith("model.") and n not in parts):
            raise embcache.ConflictError(
                f"checkpoint {folder} has {unknown}, which the model lacks"
            )
        others = [f"others.{name}" for name in self._others]
        if missing := [name for name in (*parts, *others) if name not in there]:
            raise embcache.NotFoundError(f"checkpoint {folder} lacks {missing}")

        state = {
            name: value.clone() if isinstance(value, torch.Tensor) else value
            for name, value in parts.items()
            if name not in omitted
        }
        for name in saved & {*others, "progress", own, f"random.{self._ranks.rank}"}:
            entry = metadata.state_dict_metadata[name]
            assert isinstance(entry, TensorStorageMetadata)
            state[name] = torch.empty(entry.size, dtype=torch.uint8, device="cpu")
        return state

    def _transfer(self, call: Callable[..., Any], state: Any, folder: Path, **options: Any) -> None:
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


_NESTED_IN_FORMAT_1 = ("model", "others", "random")


def _is_keyed(other: object) -> bool:
    """Whether it is one of TorchRec's optimizers."""
    return hasattr(other, "save_param_groups") and hasattr(other, "init_state")


@contextlib.contextmanager
def _keyed_groups(other: Any, wanted: bool) -> Iterator[None]:
    """TorchRec's optimizers leave out their groups, and so their lr, unless they are told."""
    if not _is_keyed(other):
        yield
        return
    before = "param_groups" in other.state_dict()
    other.save_param_groups(wanted)
    try:
        yield
    finally:
        other.save_param_groups(before)


def _prepare_to_load(other: Any, saved: Any) -> None:
    """They also load only into a state that exists. The step that makes it may change weights."""
    if _is_keyed(other) and saved["state"].keys() - other.state_dict()["state"].keys():
        other.init_state()


def _read_metadata(folder: Path) -> Metadata:
    try:
        return FileSystemReader(folder).read_metadata()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise embcache.CorruptError(f"checkpoint {folder}: .metadata: {error}") from error


def _unwrapped(model: nn.Module) -> nn.Module:
    """Wrappers put a prefix on every name, which would tie a checkpoint to how it was run."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(compiled) if (compiled := getattr(model, "_orig_mod", None)) else model


def _is_spread(value: object) -> bool:
    if isinstance(value, DTensor):
        return value.device_mesh.size() > 1 and not all(p.is_replicate() for p in value.placements)
    return isinstance(value, ShardedTensor) and len(value.metadata().shards_metadata) > 1


def _check_format_1(folder: Path, parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        if name.startswith("others.") and any(map(_is_spread, tree_leaves(part))):
            raise embcache.VersionError(
                f"checkpoint {folder} is of format 1, which kept only rank 0's shard of {name}; "
                "restore it with a Checkpoints that does not name that object"
            )


class _Digester(pickle.Pickler):
    """Pickles a tensor's values without its device, which differs between ranks that agree."""

    def persistent_id(self, value: Any) -> object:
        if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
            return None
        flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return f"{value.dtype} {value.shape} {hashlib.sha256(flat.numpy().data).hexdigest()}"


def _pickled(name: str, dump: Callable[[io.BytesIO], None]) -> memoryview:
    pickled = io.BytesIO()
    try:
        dump(pickled)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise embcache.InvalidError(f"{name} cannot be saved: {error}") from error
    return pickled.getbuffer()


def _digest(name: str, value: object) -> bytes:
    return hashlib.sha256(_pickled(name, lambda file: _Digester(file).dump(value))).digest()


def _pack(name: str, value: object) -> torch.Tensor:
    pickled = _pickled(name, lambda file: torch.save(value, file))
    return torch.from_numpy(np.frombuffer(pickled, np.uint8))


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
