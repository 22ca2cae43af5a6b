"""Memory that the daemon and torch both see: on the trainer's GPU if they share it, else in RAM."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import embcache

_ALIGNMENT = 16  # floats: a cache line, and enough for the GPU's wide loads
_BYTES_FOR_A_THREAD = 1 << 20
_MOST_THREADS = 4

_daemon_gpus: weakref.WeakKeyDictionary[embcache.Client, int | None] = weakref.WeakKeyDictionary()


def _ordinal(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def _on_gpu(array: embcache.DeviceArray, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(array, device=device)  # no copy, and it keeps the array alive


def shares_gpu(client: embcache.Client, device: torch.device) -> bool:
    """Whether the daemon can make buffers on this device."""
    if (ordinal := _ordinal(device)) is None:
        return False
    if client not in _daemon_gpus:
        try:
            _daemon_gpus[client] = client.device_ordinal()
        except embcache.DeviceError:
            _daemon_gpus[client] = None
        if _daemon_gpus[client] != ordinal and (name := client.stats()["device"]).startswith(
            "cuda"
        ):
            warnings.warn(
                f"this module is on {device}, but its daemon is on another GPU, which it calls "
                f"{name}, so outputs and gradients go through the host. Give each rank a daemon "
                'on its own GPU, such as by embcache.launch(device=f"cuda:{local_rank}")',
                stacklevel=2,
            )
    return _daemon_gpus[client] == ordinal


def wait_for(device: torch.device) -> None:
    """Waits for the trainer's work on every stream, since the daemon's streams know nothing of it.

    The current stream would not do: torch's record_stream() ignores memory that is not its own, so
    nothing tells which streams have used a buffer.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


class Buffer:
    """One float32 array, as the client takes it and as torch does."""

    __slots__ = ("array", "_tensor")

    def __init__(self, array: Any, tensor: torch.Tensor | None = None) -> None:
        self.array = array
        self._tensor = tensor  # given on a GPU; on the host, made when it is first needed

    @classmethod
    def empty(cls, client: embcache.Client, count: int, near: torch.device) -> Buffer:
        if count and shares_gpu(client, near):
            on_device = client.device_empty(count)
            wait_for(near)  # kernels may still be using what this memory last held
            return cls(on_device, _on_gpu(on_device, near))
        return cls(client.empty(count))

    @classmethod
    def several(
        cls, client: embcache.Client, shapes: Sequence[Sequence[int]], near: torch.device
    ) -> list[Buffer]:
        """A buffer of each shape, [rows, dim], in one allocation."""
        if len(shapes) == 1 and not shares_gpu(client, near):
            rows, dim = shapes[0]
            return [cls(client.empty(rows * dim).reshape(rows, dim))]
        starts = [0]
        for rows, dim in shapes:
            starts.append(starts[-1] + aligned(rows * dim))
        flat = cls.empty(client, starts.pop(), near)
        return [flat.part(start, *shape) for start, shape in zip(starts, shapes, strict=True)]

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.array, embcache.DeviceArray)

    @property
    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            self._tensor = torch.from_numpy(self.array)
        return self._tensor

    def part(self, start: int, rows: int, dim: int) -> Buffer:
        """A [rows, dim] view of a flat buffer."""
        end = start + rows * dim
        if self.on_gpu:
            tensor = self.tensor[start:end].view(rows, dim)
            return Buffer(self.array.view(start, (rows, dim)), tensor)
        return Buffer(self.array[start:end].reshape(rows, dim))


@functools.cache
def _other_threads(pid: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves them behind."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "embcache-copy")


def _copy(pairs: Sequence[tuple[Any, Any]]) -> None:
    for target, source in pairs:
        target[...] = source


def copy_arrays(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Takes (target, source) pairs. torch's threads would go on to spin on the daemon's CPUs."""
    threads = min(sum([target.nbytes for target, _ in pairs]) // _BYTES_FOR_A_THREAD, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, torch.get_num_threads())) < 2:
        return _copy(pairs)

    def share(thread: int) -> list[tuple[Any, Any]]:
        spans = [
            slice(len(t) * thread // threads, len(t) * (thread + 1) // threads) for t, _ in pairs
        ]
        return [(target[span], source[span]) for (target, source), span in zip(pairs, spans)]

    others = [_other_threads(os.getpid()).submit(_copy, share(n)) for n in range(1, threads)]
    _copy(share(0))
    for other in others:
        other.result()


def fill(buffers: Sequence[Buffer], tensors: Sequence[torch.Tensor]) -> None:
    pairs = []
    for buffer, tensor in zip(buffers, tensors, strict=True):
        values = tensor.to_dense() if tensor.is_sparse else tensor
        if values.is_cpu and not buffer.on_gpu:
            pairs.append((buffer.array, values.numpy(force=True)))
        else:
            buffer.tensor.copy_(values)
    copy_arrays(pairs)
