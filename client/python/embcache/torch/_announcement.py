"""The first exchange of each sharded call: what the ranks are doing, and mostly their keys too.

An all-to-all must know its sizes beforehand, and one that only tells them costs almost as much as
one with the keys. So each announcement has room for a little more than was needed the last time
that the job was at this point. Keys that do not fit follow in an exchange of their own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import embcache

from ._bags import running_total
from ._ranks import Integers, Ranks

_CALL, _SERIAL, _LENGTH, _LONGEST, _HEADER = range(5)


@dataclass
class _Forecast:
    """The same on all ranks of a group, since it follows from what all have heard."""

    last_call: int = 0
    room_after: dict[int, int] = field(default_factory=dict)  # by the call before


_forecasts: weakref.WeakKeyDictionary[object, _Forecast] = weakref.WeakKeyDictionary()


def announce(
    ranks: Ranks, call: int, serial: int, blocks: list[list[Integers]], urgent: bool
) -> Callable[[], list[Integers]] | None:
    """Sends each other rank its block of arrays, and returns what waits for theirs, each joined.

    ``call`` must be the same on all ranks. If they also give the same ``serial`` and it is not 0,
    they have these blocks already, and the result is None. Blocks that are not ``urgent`` are left
    to travel in the background.
    """
    forecast = _forecasts.setdefault(ranks.group, _Forecast())
    room = forecast.room_after.get(forecast.last_call, 0)
    lengths = [sum(map(len, block)) for block in blocks]
    longest = max(lengths)
    sent = np.zeros((len(blocks), _HEADER + room), np.int64)
    for row, block, length in zip(sent, blocks, lengths, strict=True):
        row[:_HEADER] = call, serial, length, longest
        if not serial and longest <= room:
            np.concatenate(block, out=row[_HEADER : _HEADER + length])
    each = [_HEADER + room] * len(blocks)
    received = _start(ranks, sent.ravel(), each, each)().reshape(sent.shape)

    calls, serials, their_lengths, their_longest = received[:, :_HEADER].T.tolist()
    others = [at + (at >= ranks.rank) for at, theirs in enumerate(calls) if theirs != call]
    if others:
        raise embcache.InvalidError(
            f"rank {ranks.rank} and ranks {others} are not making the same call; all must "
            "call the same sharded modules in the same order, with or without gradients alike"
        )
    known = serial != 0 and all(theirs == serial for theirs in serials)
    needed = max(longest, *their_longest)
    forecast.room_after[forecast.last_call] = needed * 9 // 8 if urgent and not known else 0
    forecast.last_call = call
    if known:
        return None
    if needed <= room and not serial and not any(serials):
        return lambda: [row[_HEADER:][:length] for row, length in zip(received, their_lengths)]
    joined = np.concatenate([array for block in blocks for array in block])
    wait = _start(ranks, joined, lengths, their_lengths)
    return lambda: np.split(wait(), running_total(np.array(their_lengths))[1:-1])


def _start(
    ranks: Ranks, values: Integers, sent_sizes: list[int], received_sizes: list[int]
) -> Callable[[], Integers]:
    """An all-to-all whose sizes leave out this rank."""
    sent = torch.from_numpy(values).to(ranks.carrier())
    received = sent.new_empty(sum(received_sizes))
    sizes = ([*own[: ranks.rank], 0, *own[ranks.rank :]] for own in (received_sizes, sent_sizes))
    wait = ranks.start_exchange(received, sent, *sizes)

    def arrive() -> Integers:
        wait()
        return received.cpu().numpy()

    return arrive
