"""The tensors of a checkpoint that torch wrote, read a few rows at a time.

Under FakeTensorMode, torch.load() reads no values and tells where each tensor's lie in the file.
torch.distributed.checkpoint saves each shard of a tensor in that same format, inside its files.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.utils import _create_file_view

import embcache


@dataclass(frozen=True)
class _Shard:
    path: Path
    start_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    origin: tuple[int, ...]  # in the whole tensor

    def rows(self, start: int, stop: int) -> torch.Tensor:
        shape = (stop - start, *self.shape[1:])
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, self.strides))
        values = torch.empty(count * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start_bytes + start * self.strides[0] * self.dtype.itemsize)
            if file.readinto(values.numpy().data) != len(values):
                raise embcache.CorruptError(f"{self.path} is cut short")
        return values.view(self.dtype).as_strided(shape, self.strides)


@dataclass(frozen=True)
class SavedTensor:
    """A single number counts as one row."""

    shape: tuple[int, ...]
    shards: list[_Shard]

    def rows(self, start: int, stop: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        whole = torch.empty(stop - start, *self.shape[1:], dtype=dtype, device="cpu")
        for shard in self.shards:
            top = shard.origin[0]
            first, end = max(start, top), min(stop, top + shard.shape[0])
            if first < end:
                others = (slice(at, at + n) for at, n in zip(shard.origin[1:], shard.shape[1:]))
                place = slice(first - start, end - start), *others
                whole[place] = shard.rows(first - top, end - top)
        return whole


def _load_lazily(file: IO[bytes]) -> Any:
    with FakeTensorMode():
        return torch.load(file, map_location="cpu", weights_only=True)


def _shard(path: Path, base_bytes: int, fake: Any, origin: tuple[int, ...]) -> _Shard:
    within = fake.untyped_storage()._checkpoint_offset + fake.storage_offset() * fake.dtype.itemsize
    shape, strides = tuple(fake.shape) or (1,), fake.stride() or (1,)
    return _Shard(path, base_bytes + within, fake.dtype, shape, strides, origin or (0,))


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping | list):
        yield name, value
        return
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _flatten(inner, f"{name}.{key}" if name else str(key))


class SavedState:
    """A file of torch.save(), or a folder of torch.distributed.checkpoint.

    ``shapes`` has every entry, by its keys joined with dots; that of a plain value is None.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            if self.path.is_dir():
                self._metadata = FileSystemReader(self.path).read_metadata()
                self._entries: dict[str, Any] = self._metadata.state_dict_metadata
            else:
                with self.path.open("rb") as file:
                    self._entries = dict(_flatten(_load_lazily(file), ""))
        except FileNotFoundError as error:
            raise embcache.NotFoundError(f"there is no checkpoint at {path}: {error}") from error
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise embcache.CorruptError(
                f"{path} is neither a folder of torch.distributed.checkpoint nor a file that "
                f"torch.load(weights_only=True) takes: {error}"
            ) from error
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        for name, entry in self._entries.items():
            size = entry.size if isinstance(entry, TensorStorageMetadata) else None
            size = entry.shape if isinstance(entry, FakeTensor) else size
            self.shapes[name] = None if size is None else tuple(size)

    def tensor(self, name: str) -> SavedTensor:
        entry = self._entries[name]
        if isinstance(entry, FakeTensor):
            whole = _shard(self.path, 0, entry, (0,) * entry.dim())
            return SavedTensor(whole.shape, [whole])
        shards = []
        for chunk in (chunk for chunk in entry.chunks if chunk.sizes.numel()):
            path, base_bytes, fake = self._stored(MetadataIndex(name, chunk.offsets))
            shards.append(_shard(path, base_bytes, fake, tuple(chunk.offsets)))
        return SavedTensor(tuple(entry.size) or (1,), shards)

    def number(self, name: str) -> int:
        """TorchRec repeats a step count for each shard of its table."""
        if self.shapes[name] is not None:
            return int(self.tensor(name).rows(0, 1, torch.float64).item())
        return int(
            self._stored(MetadataIndex(name))[2] if self.path.is_dir() else self._entries[name]
        )

    def _stored(self, index: MetadataIndex) -> tuple[Path, int, Any]:
        place = self._metadata.storage_data[index]
        path = self.path / place.relative_path
        try:
            with path.open("rb") as file:
                view: Any = _create_file_view(file, place.offset, place.length)
                return path, place.offset, _load_lazily(view)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise embcache.CorruptError(f"{path}: {index.fqn} cannot be read: {error}") from error
