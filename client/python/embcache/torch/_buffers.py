"""Memory that the daemon and torch both see: on the trainer's GPU if they share it, else in RAM."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import embcache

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
    return _daemon_gpus[client] == ordinal


def wait_for(device: torch.device) -> None:
    """Waits for the trainer's queued work, since the daemon's streams know nothing of it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@dataclass(frozen=True)
class Buffer:
    """One float32 array, as the client takes it and as torch does."""

    array: Any
    tensor: torch.Tensor

    @classmethod
    def empty(cls, client: embcache.Client, shape: tuple[int, ...], near: torch.device) -> Buffer:
        if math.prod(shape) and shares_gpu(client, near):
            on_device = client.device_empty(shape)
            return cls(on_device, _on_gpu(on_device, near))
        on_host = client.empty(shape)
        return cls(on_host, torch.from_numpy(on_host))

    def part(self, start: int, rows: int, dim: int) -> Buffer:
        """A [rows, dim] view of a flat buffer."""
        end = start + rows * dim
        tensor = self.tensor[start:end].view(rows, dim)
        if isinstance(self.array, np.ndarray):
            return Buffer(self.array[start:end].reshape(rows, dim), tensor)
        return Buffer(self.array.view(start, (rows, dim)), tensor)
