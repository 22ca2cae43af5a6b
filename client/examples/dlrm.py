"""A DLRM on a Criteo click log, with its 26 tables in embcached.

Under torchrun the tables are sharded, and the ranks share each batch between them.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import embcache
from embcache.torch import (
    Checkpoints,
    EmbeddingBagCollection,
    Optimizer,
    Prefetcher,
    dense_parameters,
    shard_of,
)

if __package__:
    from . import readers
else:
    import readers  # type: ignore[import-not-found,no-redef]

NAMES = [f"C{column + 1}" for column in range(readers.CATEGORIES)]

# Without this floor, a gradient that all but cancels makes any two runs drift apart.
FLOOR = 1e-4


@dataclass
class Batch:
    """This rank's part of a batch of `size` examples."""

    size: int
    labels: torch.Tensor
    counts: torch.Tensor
    ids: dict[str, torch.Tensor]


class PlainTables(nn.Module):
    """What the collection replaces. It starts from the same rows, to be comparable."""

    def __init__(self, tables: list[embcache.Table], ids: readers.Keys) -> None:
        super().__init__()
        self.known = {name: np.unique(column) for name, column in zip(NAMES, ids.T, strict=True)}
        self.bags = nn.ModuleDict()
        for table in tables:
            start = torch.tensor(table.read(self.known[table.name])["weight"])
            self.bags[table.name] = nn.EmbeddingBag(
                len(start), table.dim, mode="sum", sparse=True, _weight=start
            )

    def forward(self, ids: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        device = next(self.parameters()).device
        places = {name: np.searchsorted(self.known[name], ids[name].numpy()) for name in NAMES}
        return {name: self.bags[name](torch.tensor(places[name], device=device)) for name in NAMES}


class DLRM(nn.Module):
    def __init__(self, tables: nn.Module, dim: int) -> None:
        super().__init__()
        self.tables = tables
        self.bottom = nn.Sequential(nn.Linear(readers.COUNTS, 64), nn.SiLU(), nn.Linear(64, dim))
        self.pairs = torch.triu_indices(len(NAMES) + 1, len(NAMES) + 1, 1)
        width = dim + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(width, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, counts: torch.Tensor, ids: dict[str, torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(counts)
        vectors = torch.stack([dense, *self.tables(ids).values()], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: torch.Tensor = self.top(torch.cat([dense, products], dim=1))
        return logits.squeeze(1)


def torch_optimizer(name: str, parameters: Any, lr: float) -> torch.optim.Optimizer:
    if name == "adagrad":
        return torch.optim.Adagrad(parameters, lr=lr, initial_accumulator_value=FLOOR)
    kind = torch.optim.SparseAdam if name == "sparse_adam" else torch.optim.Adam
    return kind(parameters, lr=lr, eps=FLOOR)


class Job:
    def __init__(self, options: argparse.Namespace, client: embcache.Client) -> None:
        self.options = options
        self.group = dist.group.WORLD if dist.is_initialized() else None
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if self.group else (0, 1)
        self.labels, self.counts, self.ids = (
            readers.read_criteo(options.data, options.rows)
            if options.data
            else readers.make_clicks(options.rows or 20_000)
        )
        adagrad = options.optimizer == "adagrad"
        declared = {"optimizer": options.optimizer, "initial_accumulator": FLOOR * adagrad}
        self.tables = [client.table(name, dim=options.dim, **declared) for name in NAMES]

        torch.manual_seed(0)
        self.sparse = (
            PlainTables(self.tables, self.ids)
            if options.plain
            else EmbeddingBagCollection(self.tables, process_group=self.group)
        )
        model = DLRM(self.sparse, options.dim).to(options.device)
        lr = options.lr or (0.02 if adagrad else 0.005)
        layers = [p for part in (model.bottom, model.top) for p in part.parameters()]
        self.optimizers = {
            "dense": torch_optimizer(
                "adagrad" if adagrad else "adam",
                layers if options.plain else dense_parameters(model),
                lr,
            ),
            "sparse": torch_optimizer(options.optimizer, self.sparse.parameters(), lr)
            if options.plain
            else Optimizer(model, lr=lr, eps=None if adagrad else FLOOR),
        }
        self.schedulers = {
            f"{name}_scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=16)
            for name, optimizer in self.optimizers.items()
        }
        self.model: nn.Module = model
        if self.group:
            self.model = DistributedDataParallel(model, gradient_as_bucket_view=options.bucket_view)

    def batches(self, start: int, stop: int) -> list[range]:
        size = self.options.batch
        return [range(first, min(first + size, stop)) for first in range(start, stop, size)]

    def load(self, rows: range) -> Batch:
        own = rows[self.rank :: self.ranks]
        part = slice(own.start, own.stop, own.step)
        ids = torch.from_numpy(self.ids[part]).split(1, dim=1)  # type: ignore[no-untyped-call]
        labels, counts = (torch.from_numpy(column[part]) for column in (self.labels, self.counts))
        device = self.options.device
        return Batch(
            len(rows), labels.to(device), counts.to(device), dict(zip(NAMES, ids, strict=True))
        )

    def announce(self, batch: Batch) -> None:
        if isinstance(self.sparse, EmbeddingBagCollection):
            self.sparse.prefetch(batch.ids)

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        logits = self.model(batch.counts, batch.ids)
        return F.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")

    def over_ranks(self, value: torch.Tensor) -> float:
        total = value.detach().clone()
        if self.group:
            dist.all_reduce(total)
        return total.item()

    def step(self, batch: Batch) -> float:
        self.model.zero_grad()
        loss = self.loss_sum(batch) / batch.size
        # Gradients are averaged over the ranks, and this batch's are to be summed.
        (loss * self.ranks).backward()  # type: ignore[no-untyped-call]
        for optimizer in self.optimizers.values():
            optimizer.step()
        for scheduler in self.schedulers.values():
            scheduler.step()
        return self.over_ranks(loss)

    def fit(self, batches: list[range]) -> list[float]:
        options, checkpoints = self.options, None
        losses: list[float] = []
        if options.checkpoints:
            others: dict[str, Any] = {**self.optimizers, **self.schedulers}
            checkpoints = Checkpoints(options.checkpoints, self.model, **others)
            if progress := checkpoints.restore():
                losses = progress["losses"]
                self.say(f"resuming at step {len(losses)}")
            else:
                checkpoints.save(losses=losses, portable=options.portable)
        loader = Prefetcher(map(self.load, batches[len(losses) : options.steps]), self.announce)
        with tqdm(
            total=len(batches), initial=len(losses), unit="step", disable=self.rank > 0
        ) as bar:
            for batch in loader:
                losses.append(self.step(batch))
                if checkpoints and len(losses) % options.checkpoint_every == 0:
                    checkpoints.save(losses=losses, portable=options.portable)
                bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
                bar.update()
        return losses

    def run(self) -> None:
        count = len(self.labels)
        split = count - count // 5
        losses = self.fit(self.batches(0, split) * self.options.epochs)
        with torch.no_grad():
            held_out = [self.loss_sum(self.load(rows)) for rows in self.batches(split, count)]
        log_loss = sum(map(self.over_ranks, held_out)) / max(count - split, 1)
        self.say(f"{count} examples, {len(losses)} steps, held-out log loss {log_loss:.4f}")
        if not self.options.plain:
            stats = self.tables[0].client.stats()
            self.say(
                f"{stats['rows_written']} rows written to disk, {stats['rows_read']} read back"
            )
        if self.options.record:
            np.savez(str(self.options.record).format(rank=self.rank), losses=losses, **self.rows())

    def rows(self) -> dict[str, Any]:
        """The keys that this rank owns, with their rows."""
        arrays = {}
        for table, column in zip(self.tables, self.ids.T, strict=True):
            keys = np.unique(column)
            arrays[f"{table.name}.keys"] = keys = keys[shard_of(keys, self.ranks) == self.rank]
            if isinstance(self.sparse, PlainTables):
                weight = self.sparse.get_parameter(f"bags.{table.name}.weight")
                arrays[f"{table.name}.weight"] = weight.detach().cpu().numpy()
            else:
                arrays.update({f"{table.name}.{k}": v for k, v in table.read(keys).items()})
        return arrays

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


def join_job(backend: str, seconds: float) -> None:
    timeout = datetime.timedelta(seconds=seconds)
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
    # torchrun's store outlives a restart, and gloo would find the dead ranks' addresses in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)


@contextlib.contextmanager
def connection(options: argparse.Namespace) -> Iterator[embcache.Client]:
    """Joins torchrun's job if there is one, and connects to this rank's daemon."""
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    on_gpu = options.device.startswith("cuda")
    with contextlib.ExitStack() as stack:
        if on_gpu:
            torch.cuda.set_device(local_rank if options.device == "cuda" else options.device)
        if "RANK" in os.environ and not dist.is_initialized():
            join_job("cpu:gloo,cuda:nccl" if on_gpu else "gloo", options.timeout)
            stack.callback(dist.destroy_process_group)
        if options.socket:
            socket = options.socket.format(rank=rank, local_rank=local_rank)
        else:
            device = f"cuda:{torch.cuda.current_device()}" if on_gpu else "auto"
            store = options.store and options.store / str(rank)
            daemon = embcache.launch(cache_size=options.cache, device=device, path=store)
            socket = stack.enter_context(daemon).socket_path
        model = f"{options.model}.{rank}"
        client = stack.enter_context(embcache.connect(socket, model=model, timeout=options.timeout))
        if not options.checkpoints:  # the dense layers start afresh, so the rows must too
            for table in client.tables():
                client.open_table(table.name).drop()
        yield client


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("data", nargs="?", type=Path, help="a Criteo-format file (default: made-up clicks)")
    option("--rows", type=int, help="use only this many examples; they are all held in memory")
    option("--plain", action="store_true", help="train plain torch instead, from the same start")
    option("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="the model's")
    option("--socket", help="a running daemon's socket, with {rank} or {local_rank} filled in")
    option("--model", default="example-dlrm", help="rank R empties MODEL.R, unless it resumes")
    option("--cache", default="256MiB", help="without --socket: the private daemon's cache.size")
    option("--store", type=Path, help="without --socket: keep the private daemons' rows here")
    option("--optimizer", choices=("adagrad", "adam", "sparse_adam"), default="adagrad")
    option("--lr", type=float)
    option("--dim", type=int, default=16)
    option("--batch", type=int, default=128, help="examples a step, over all ranks")
    option("--epochs", type=int, default=1)
    option("--steps", type=int, help="stop after this step")
    option("--checkpoints", type=Path, help="resume from this directory, and save to it")
    option("--checkpoint-every", type=int, default=100, metavar="STEPS")
    option("--portable", action="store_true", help="put the rows in the checkpoints too")
    option("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view")
    option("--timeout", type=float, default=120, help="seconds to wait for a daemon or a rank")
    option(
        "--record", type=Path, help="write losses and final rows to this .npz ({rank} filled in)"
    )
    options = parser.parse_args(arguments)
    for name in ("rows", "batch", "epochs", "checkpoint_every"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    if options.plain and (options.checkpoints or "RANK" in os.environ):
        parser.error("--plain runs in one process, without checkpoints")
    if options.plain and options.optimizer == "adam":
        parser.error("torch's Adam for sparse gradients is --optimizer sparse_adam")
    if options.checkpoints and not (options.socket or options.store or options.portable):
        parser.error(
            "--checkpoints needs rows that outlive the run: --socket, --store or --portable"
        )
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    try:
        with connection(options) as client:
            Job(options, client).run()
    except (embcache.Error, readers.DataError) as error:
        sys.exit(f"dlrm: {error}")


if __name__ == "__main__":
    main()
