"""Making sure that each rank has its own shard, and that the shards belong together.

A rank with another's model would silently read initial values. So the model that holds a shard
says which, in the name of an empty table. Another such label names each table that it holds whole.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import embcache

from ._proxy import Proxy
from ._ranks import Ranks

_LABEL = "embcache.torch: "
_SHARD = f"{_LABEL}shard "
_LONGEST_NAME_BYTES = 255


def _labels(client: embcache.Client, prefix: str = _LABEL) -> set[str]:
    return {table.name for table in client.tables() if table.name.startswith(prefix)}


def _shard_label(ranks: Ranks) -> str:
    return f"{_SHARD}{ranks.rank} of {ranks.size}"


def _whole_label(table: embcache.Table) -> str:
    label = f"{_LABEL}all of {table.name}".encode()
    if len(label) > _LONGEST_NAME_BYTES:
        label = b"%b %08x" % (label[: _LONGEST_NAME_BYTES - 9], zlib.crc32(label))
    return label.decode(errors="ignore")


def _add_label(client: embcache.Client, label: str) -> None:
    client.table(label, dim=1, optimizer="sgd")


def claim_shard(proxies: Sequence[Proxy]) -> None:
    """Labels what has no label and is untrained. A wrong label may yet be replaced by a restore."""
    client, ranks = proxies[0].table.client, proxies[0].ranks
    if ranks.size > 1 and not _labels(client, _SHARD):
        _add_label(client, _shard_label(ranks))
    for proxy in proxies:
        if proxy.owner == ranks.rank and not proxy.table.step:
            _add_label(client, _whole_label(proxy.table))


def relabel_shard(client: embcache.Client, proxies: Sequence[Proxy]) -> None:
    """For a model whose tables are about to be filled again, as these proxies place them."""
    ranks = proxies[0].ranks
    whole = {_whole_label(proxy.table) for proxy in proxies}
    for label in _labels(client):
        if label in whole or label.startswith(_SHARD):
            client.open_table(label).drop()
    if ranks.size > 1:
        _add_label(client, _shard_label(ranks))
    for proxy in proxies:
        if proxy.owner == ranks.rank:
            _add_label(client, _whole_label(proxy.table))


def _check_labels(proxies: Sequence[Proxy]) -> None:
    client, ranks = proxies[0].table.client, proxies[0].ranks
    labels = _labels(client)
    for label in labels - {_shard_label(ranks)}:
        if label.startswith(_SHARD):
            this = f"is rank {ranks.rank} of {ranks.size}"
            raise embcache.ConflictError(
                f'model "{client.model}" holds {label.removeprefix(_LABEL)}, and this '
                f"{this if ranks.size > 1 else 'module has no process_group of several ranks'}. "
                "Keep each rank with its store, or restore a portable checkpoint"
            )
    for proxy in proxies:
        table, was_whole = proxy.table, _whole_label(proxy.table) in labels
        if was_whole == (proxy.owner == ranks.rank):
            continue
        if table.step or len(table):
            now = "spread by key" if proxy.owner is None else f"whole on rank {proxy.owner}"
            raise embcache.ConflictError(
                f'table "{table.name}" is placed {now}, but model "{client.model}" '
                f"{'holds' if was_whole else 'does not hold'} all of its rows. Keep the job's "
                "plan, or restore a portable checkpoint"
            )
        if was_whole:
            client.open_table(_whole_label(table)).drop()
        else:
            _add_label(client, _whole_label(table))


class _Declared(NamedTuple):
    name: str
    owner: int | None
    first_spec: embcache.TableSpec
    spec: embcache.TableSpec
    step: int


def _check_alike(rank: int, own: _Declared, other: _Declared) -> None:
    """Compares a shard's table with shard 0's. One may have been altered by itself."""
    if own.spec != other.spec and own.first_spec != other.first_spec:
        theirs = asdict(other.spec)
        differences = ", ".join(
            f"{field} is {value!r}, not {theirs[field]!r}"
            for field, value in asdict(own.spec).items()
            if value != theirs[field]
        )
        raise embcache.ConflictError(
            f'shard {rank} declares other tables than shard 0: in "{own.name}", {differences}'
        )
    if own.step != other.step:
        raise embcache.ConflictError(
            f'table "{own.name}" is at step {own.step} on shard {rank}, and at step {other.step} '
            "on shard 0; restore a checkpoint"
        )


def check_shards(proxies: Sequence[Proxy]) -> None:
    client, ranks = proxies[0].table.client, proxies[0].ranks
    if ranks.size == 1:
        _check_labels(proxies)
        return

    def describe() -> tuple[object, list[_Declared]]:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        socket = os.stat(client.socket_path)
        place = (boot, socket.st_dev, socket.st_ino, client.model)
        return place, [
            _Declared(p.table.name, p.owner, p.table.first_spec(), p.table.spec, p.table.step)
            for p in proxies
        ]

    shards = ranks.gather(ranks.together(describe))
    seen: dict[object, int] = {}
    for rank, (place, _) in enumerate(shards):
        if seen.setdefault(place, rank) != rank:
            raise embcache.ConflictError(
                f"ranks {seen[place]} and {rank} use the same model of the same daemon; give each "
                'its own, as in connect(model=f"job.{rank}")'
            )
    ranks.together(lambda: _check_labels(proxies))
    for rank, (_, declared) in enumerate(shards):
        if [entry[:2] for entry in declared] != [entry[:2] for entry in shards[0][1]]:
            raise embcache.ConflictError(f"shard {rank} declares other tables than shard 0")
        for own, other in zip(declared, shards[0][1], strict=True):
            _check_alike(rank, own, other)
