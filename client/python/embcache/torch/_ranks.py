"""The ranks that share a model's rows: who owns which key, and how they agree."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

import embcache
from embcache._arguments import address, whole
from embcache._native import library

T = TypeVar("T")
Integers = npt.NDArray[np.int64]

# By process group, the GPU that its cached modules were last moved to.
_gpus: weakref.WeakKeyDictionary[object, torch.device] = weakref.WeakKeyDictionary()


def shard_of(keys: npt.ArrayLike, shards: int) -> Integers:
    """Returns the rank that owns each key. Stores depend on this function, so it never changes.

    It is SplitMix64's output function, whose top 32 bits are then scaled to ``shards``.
    """
    flat = np.ascontiguousarray(keys).astype(np.int64, copy=False)
    owners = np.empty_like(flat)
    shards = whole(shards, "shards", 1, 2**32 - 1)
    library().shard_of(address(flat), flat.size, shards, address(owners))
    return owners


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise embcache.DisconnectedError(
            "another rank died, hung or made different calls; restart the job from its last "
            f"checkpoint ({error})"
        ) from error


class Ranks:
    """A process group, or with None this process alone, for which nothing is exchanged."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        config = "cpu:gloo" if group is None else dist.get_backend_config(group)
        self._backends = dict(entry.split(":") for entry in config.split(","))

    def carrier(self, wanted: torch.device | None = None) -> torch.device:
        """The device, nearest to the one wanted, whose tensors this group can exchange."""
        if wanted is not None and wanted.type == "cuda" and self._backends.get("cuda") == "nccl":
            return wanted
        if "cpu" in self._backends:
            return torch.device("cpu")
        known = getattr(self.group, "bound_device_id", None) or _gpus.get(self.group)
        return known or torch.device("cuda", torch.cuda.current_device())

    def note_device(self, device: torch.device) -> None:
        """Says where a module is, so that an NCCL-only group needs no torch.cuda.set_device()."""
        if self.group is not None and device.type == "cuda":
            _gpus[self.group] = device

    def start_exchange(
        self,
        received: torch.Tensor,
        sent: torch.Tensor,
        received_sizes: list[int],
        sent_sizes: list[int],
    ) -> Callable[[], None]:
        """Starts an all-to-all, and returns the function that waits for it."""
        with _collective():
            work = dist.all_to_all_single(
                received, sent, received_sizes, sent_sizes, group=self.group, async_op=True
            )
        assert work is not None

        def wait() -> None:
            with _collective():
                work.wait()

        return wait

    def total(self, values: Sequence[float] | npt.NDArray[Any]) -> list[float]:
        """Adds up the values of all ranks."""
        if self.size == 1:
            return [float(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.float64, device=self.carrier())
        with _collective():
            dist.all_reduce(tensor, group=self.group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            carrier = self.carrier()  # objects travel by way of the current device
            with _collective(), torch.cuda.device(carrier if carrier.type == "cuda" else -1):
                dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns rank 0's tensor, on the host. The others give one of the same shape."""
        if self.size > 1:
            assert self.group is not None
            tensor = tensor.to(self.carrier(), copy=True, memory_format=torch.contiguous_format)
            with _collective():
                dist.broadcast(tensor, dist.get_global_rank(self.group, 0), self.group)
        return tensor.cpu()

    def together(self, action: Callable[[], T]) -> T:
        """Runs ``action`` on every rank, and raises on all of them if it fails on one."""
        if self.size == 1:
            return action()
        failure = None
        try:
            result = action()
        except (embcache.Error, OSError) as error:
            failure = error
        if self.total([failure is not None])[0]:
            self.raise_everywhere(failure)
        return result

    def raise_everywhere(self, failure: Exception | None) -> None:
        """Called by all ranks once they know that one has failed, each with its own failure."""
        reports = self.gather(None if failure is None else (type(failure), str(failure)))
        failed = {rank: report for rank, report in enumerate(reports) if report is not None}
        kind = next(iter(failed.values()))[0]
        message = "; ".join(f"shard {rank}: {text}" for rank, (_, text) in failed.items())
        raise (kind if issubclass(kind, embcache.Error) else OSError)(message) from failure
