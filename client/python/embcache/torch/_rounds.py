"""Work that one rank asks for and all ranks do, while the others are busy with something else.

Each rank has a thread that watches the process group's key-value store, and the threads talk
through that store alone. So they never disturb the order of the job's own collectives.
"""

from __future__ import annotations

import pickle
import secrets
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

import embcache

from ._ranks import Ranks

T = TypeVar("T")

_POLL_S = 0.05
_POLLS_PER_SECOND = 5000  # of all ranks together, at most
_LINGER_S = 20  # how long a rank whose program has ended waits for the others to end too


class _StoreRanks(Ranks):
    """The same ranks, exchanging through the store. It polls: a wait would lock the connection."""

    def __init__(self, group: dist.ProcessGroup | None, store: Any) -> None:
        super().__init__(group)
        self._store = store
        self._serial = 0
        self.poll_s = self.size / _POLLS_PER_SECOND

    def gather(self, value: T) -> list[T]:
        store = self._store
        self._serial += 1
        keys = [f"{self._serial}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], pickle.dumps(value))
        deadline = time.monotonic() + store.timeout.total_seconds()
        while True:
            hopeless = store.check(["ended"]) or time.monotonic() > deadline
            if store.check(keys):
                break
            if hopeless:
                raise RuntimeError("no answer came")
            time.sleep(self.poll_s)
        store.delete_key(f"{self._serial - 1}/{self.rank}")
        return [pickle.loads(store.get(key)) for key in keys]

    def total(self, values: Sequence[float] | npt.NDArray[Any]) -> list[float]:
        return [float(total) for total in np.sum(self.gather(list(values)), axis=0)]


class Rounds(Generic[T]):
    """Runs ``action`` on all ranks whenever any of them asks. All ranks make this together.

    ``action`` gets the ranks to agree with, and must fail on all of them or on none.
    """

    def __init__(self, client: embcache.Client, ranks: Ranks, action: Callable[[Ranks], T]) -> None:
        assert ranks.group is not None
        # The store can outlive a restart of the job.
        prefix = f"embcache/{ranks.gather(secrets.token_hex(8))[0]}"
        store = dist.distributed_c10d._get_process_group_store(ranks.group)
        self._store = PrefixStore(prefix, store)
        self._ranks = _StoreRanks(ranks.group, self._store)
        self._client, self._action = client, action
        self._served = 0  # requests are numbered from 1, over all ranks
        self._waiting: dict[int, Future[T]] = {}
        self._ended: embcache.Error | None = None
        self._lock = threading.Lock()
        self._asked = threading.Event()
        threading.Thread(target=self._serve, name="embcache-rounds").start()

    def run(self) -> T:
        """Returns this rank's result of a round that began after this call did."""
        result: Future[T] = Future()
        with self._lock:
            if self._ended is not None:
                raise self._ended
            number = self._store.add("requests", 1)
            self._waiting[number] = result
            self._store.set(f"request/{number}", "")
        self._asked.set()
        return result.result()

    def _serve(self) -> None:
        cause = "its client is closed, or its program has ended"
        try:
            while self._client.alive and threading.main_thread().is_alive():
                self._poll()
            if not hasattr(sys, "last_value"):  # a program that failed must not delay its restart
                self._linger()
        except RuntimeError as error:
            cause = str(error)
        finally:
            with self._lock:
                self._ended = embcache.DisconnectedError(
                    f"a rank died, hung or ended, and cannot take part in a snapshot ({cause})"
                )
                for result in self._waiting.values():
                    result.set_exception(self._ended)

    def _linger(self) -> None:
        """The last thing that a job does is often a save by rank 0 alone."""
        leaving = [f"leaving/{rank}" for rank in range(self._ranks.size)]
        self._store.set(leaving[self._ranks.rank], "")
        deadline = time.monotonic() + _LINGER_S
        while not self._store.check(leaving):
            if not self._client.alive or time.monotonic() > deadline:
                self._store.set("ended", "")
                return
            self._poll()
        if self._ranks.rank == 0:  # the store may end with this process: let the others see first
            time.sleep(3 * max(_POLL_S, self._ranks.poll_s))

    def _poll(self) -> None:
        self._asked.clear()
        if not self._store.check([f"request/{self._served + 1}"]):
            self._asked.wait(max(_POLL_S, self._ranks.poll_s))
            return
        # One round answers all the requests that every rank knew of before it began.
        self._served = min(self._ranks.gather(self._store.add("requests", 0)))
        outcome: Future[T] = Future()
        try:
            outcome.set_result(self._action(self._ranks))
        except (embcache.Error, OSError) as error:
            outcome.set_exception(error)
        with self._lock:
            for number in [number for number in self._waiting if number <= self._served]:
                result = self._waiting.pop(number)
                if failure := outcome.exception():
                    result.set_exception(failure)
                else:
                    result.set_result(outcome.result())
