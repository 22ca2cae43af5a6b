"""Matrix factorisation on MovieLens ratings, with its two tables in embcached."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import embcache
from embcache.torch import Embedding, Optimizer, Prefetcher

if __package__:
    from . import readers
else:
    import readers  # type: ignore[import-not-found,no-redef]

ACCUMULATOR = 1e-4


class Factorisation(nn.Module):
    """A row is a bias, then the factors."""

    def __init__(self, users: nn.Module, movies: nn.Module, mean: float) -> None:
        super().__init__()
        self.users, self.movies, self.mean = users, movies, mean

    def forward(self, user_keys: torch.Tensor, movie_keys: torch.Tensor) -> torch.Tensor:
        users, movies = self.users(user_keys), self.movies(movie_keys)
        ratings: torch.Tensor = users[:, 0] + movies[:, 0] + (users[:, 1:] * movies[:, 1:]).sum(1)
        return ratings + self.mean


def train(options: argparse.Namespace, client: embcache.Client) -> None:
    users, movies, ratings = (
        readers.read_movielens(options.data) if options.data else readers.make_ratings(50_000)
    )
    tables = [
        client.table(name, dim=options.dim, optimizer="adagrad", initial_accumulator=ACCUMULATOR)
        for name in ("users", "movies")
    ]
    distinct, places = zip(
        *(np.unique(keys, return_inverse=True) for keys in (users, movies)), strict=True
    )
    optimizer: torch.optim.Optimizer
    if options.plain:
        # Plain torch needs keys from 0 to N - 1. It starts from the same rows, to be comparable.
        users, movies = places
        start = [table.read(keys)["weight"] for table, keys in zip(tables, distinct, strict=True)]
        modules = [
            nn.Embedding(len(w), options.dim, sparse=True, _weight=torch.tensor(w)) for w in start
        ]
        model = Factorisation(modules[0], modules[1], float(ratings.mean())).to(options.device)
        optimizer = torch.optim.Adagrad(
            model.parameters(), lr=options.lr, initial_accumulator_value=ACCUMULATOR
        )
    else:
        model = Factorisation(Embedding(tables[0]), Embedding(tables[1]), float(ratings.mean()))
        optimizer = Optimizer(model.to(options.device), lr=options.lr)

    order = np.random.default_rng(0).permutation(len(ratings))
    held_out, training = np.split(order, [len(order) // 10])
    columns = [torch.from_numpy(column) for column in (users, movies, ratings)]
    losses = fit(options, model, optimizer, [column[training] for column in columns])

    squares = 0.0
    with torch.no_grad():
        for batch in batches([column[held_out] for column in columns], options.batch):
            squares += squared_errors(options, model, batch).sum().item()
    rmse = (squares / max(len(held_out), 1)) ** 0.5
    print(f"{len(ratings)} ratings, {len(losses)} steps, held-out RMSE {rmse:.4f}")
    if not options.plain:
        stats = client.stats()
        print(f"{stats['rows_written']} rows written to disk, {stats['rows_read']} read back")
    if options.record:
        rows = [
            modules[i].weight.detach().cpu().numpy()
            if options.plain
            else table.read(keys)["weight"]
            for i, (table, keys) in enumerate(zip(tables, distinct, strict=True))
        ]
        np.savez(options.record, losses=losses, users=rows[0], movies=rows[1])


def batches(columns: list[torch.Tensor], size: int) -> list[tuple[torch.Tensor, ...]]:
    return list(zip(*(torch.split(column, size) for column in columns), strict=True))


def squared_errors(
    options: argparse.Namespace, model: Factorisation, batch: tuple[torch.Tensor, ...]
) -> torch.Tensor:
    # A cached module wants its keys on the host, where they already are.
    keys = [column.to(options.device) if options.plain else column for column in batch[:2]]
    errors: torch.Tensor = model(*keys) - batch[2].to(options.device)
    return errors.square()


def fit(
    options: argparse.Namespace,
    model: Factorisation,
    optimizer: torch.optim.Optimizer,
    columns: list[torch.Tensor],
) -> list[float]:
    def announce(batch: tuple[torch.Tensor, ...]) -> None:
        for module, keys in zip((model.users, model.movies), batch, strict=False):
            if isinstance(module, Embedding):
                module.prefetch(keys)

    losses = []
    loader = Prefetcher(batches(columns, options.batch) * options.epochs, announce)
    for batch in (bar := tqdm(loader, unit="step")):
        optimizer.zero_grad()
        loss = squared_errors(options, model, batch).mean()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return losses


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("data", nargs="?", type=Path, help="a MovieLens ratings file (default: made-up ratings)")
    option("--plain", action="store_true", help="train plain torch instead, from the same start")
    option("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="the model's")
    option("--socket", help="a running daemon's socket (default: start a private daemon)")
    option("--model", default="example-movielens", help="the daemon's model, which is emptied")
    option("--cache", default="256MiB", help="the private daemon's cache.size")
    option("--dim", type=int, default=64)
    option("--batch", type=int, default=512)
    option("--epochs", type=int, default=2)
    option("--lr", type=float, default=0.03)
    option("--record", type=Path, help="write every step's loss and the final rows to this .npz")
    options = parser.parse_args(arguments)
    if min(options.batch, options.epochs) < 1:
        parser.error("--batch and --epochs must be 1 or more")
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    try:
        with contextlib.ExitStack() as stack:
            socket = options.socket
            if socket is None:
                socket = stack.enter_context(embcache.launch(cache_size=options.cache)).socket_path
            client = stack.enter_context(embcache.connect(socket, model=options.model))
            for table in client.tables():
                client.open_table(table.name).drop()
            train(options, client)
    except (embcache.Error, readers.DataError) as error:
        sys.exit(f"movielens: {error}")


if __name__ == "__main__":
    main()
