"""Making sure that each rank has its own shard, and that the shards belong together.

A rank with another's model would silently read initial values. So the model that holds a shard
says which, in the name of an empty table.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import embcache

from ._ranks import Ranks

_LABEL = "embcache.torch: "


def _labels(client: embcache.Client) -> list[str]:
    return [table.name for table in client.tables() if table.name.startswith(_LABEL)]


def _label(ranks: Ranks) -> str:
    return f"{_LABEL}shard {ranks.rank} of {ranks.size}"


def claim_shard(client: embcache.Client, ranks: Ranks) -> None:
    """Labels a model that has no label. A wrong one may yet be replaced by a restore."""
    if ranks.size > 1 and not _labels(client):
        client.table(_label(ranks), dim=1, optimizer="sgd")


def relabel_shard(client: embcache.Client, ranks: Ranks) -> None:
    for label in _labels(client):
        client.open_table(label).drop()
    claim_shard(client, ranks)


def check_shards(ranks: Ranks, tables: Sequence[embcache.Table]) -> None:
    client = tables[0].client

    def describe() -> tuple[object, list[tuple[str, object, int]]]:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        socket = os.stat(client.socket_path)
        place = (boot, socket.st_dev, socket.st_ino, client.model)
        return place, [(table.name, table.spec, table.step) for table in tables]

    def check_label() -> None:
        for label in set(_labels(client)) - {_label(ranks)}:
            raise embcache.ConflictError(
                f'model "{client.model}" holds {label.removeprefix(_LABEL)}, and this is rank '
                f"{ranks.rank} of {ranks.size}. Keep each rank with its store, or restore a "
                "portable checkpoint"
            )

    shards = ranks.gather(ranks.together(describe))
    seen: dict[object, int] = {}
    for rank, (place, _) in enumerate(shards):
        if seen.setdefault(place, rank) != rank:
            raise embcache.ConflictError(
                f"ranks {seen[place]} and {rank} use the same model of the same daemon; give each "
                'its own, as in connect(model=f"job.{rank}")'
            )
    ranks.together(check_label)
    for rank, (_, declared) in enumerate(shards):
        if [entry[:2] for entry in declared] != [entry[:2] for entry in shards[0][1]]:
            raise embcache.ConflictError(f"shard {rank} declares other tables than shard 0")
        for (name, _, step), (_, _, first) in zip(declared, shards[0][1], strict=True):
            if step != first:
                raise embcache.ConflictError(
                    f'table "{name}" is at step {step} on shard {rank}, and at step {first} on '
                    "shard 0; restore a checkpoint"
                )
