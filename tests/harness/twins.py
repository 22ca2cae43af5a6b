"""One model built twice from the same start: on a cached table, and in plain torch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import embcache.torch as cached

ROWS, DIM = 50, 8
# Keeps a gradient that all but cancels from driving any two runs apart.
FLOOR = 1e-4

torch.sparse.check_sparse_tensor_invariants.disable()


def declare(client, name="rows", optimizer="adagrad", dim=DIM, **options):
    floor = FLOOR if "adagrad" in optimizer else 0.0
    return client.table(
        name, dim=dim, optimizer=optimizer, init_scale=0.5, initial_accumulator=floor, **options
    )


def rows_of(table, count=ROWS, array="weight"):
    return torch.tensor(table.read(np.arange(count))[array])


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def assert_same(ours, theirs):
    assert_close(ours, theirs, 0)


def keys_for(seed, bags=6, length=3):
    return torch.randint(ROWS, (bags, length), generator=torch.Generator().manual_seed(seed))


def loss_of(output):
    """Gives each element a gradient of its own."""
    return (
        (output.flatten().float() - torch.arange(output.numel()).cos().to(output.device))
        .square()
        .sum()
    )


def plain_optimizer(kind, parameters, lr, **options):
    if kind == "adagrad":
        return torch.optim.Adagrad(parameters, lr, initial_accumulator_value=FLOOR, **options)
    if kind == "sgd":
        return torch.optim.SGD(parameters, lr, **options)
    kinds = {"sparse_adam": torch.optim.SparseAdam, "adam": torch.optim.AdamW}
    return kinds[kind](parameters, lr, eps=FLOOR, **options)


def cached_optimizer(kind, modules, lr, **options):
    return cached.Optimizer(modules, lr, eps=FLOOR if "adam" in kind else None, **options)


class Model(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag = bag
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.head = nn.Linear(DIM, 2)

    def forward(self, *arguments):
        return loss_of(self.head(self.bag(*arguments)))


@dataclass
class Trainer:
    model: Model
    sparse: torch.optim.Optimizer
    dense: torch.optim.Optimizer

    @classmethod
    def cached(cls, table, lr=0.05, process_group=None, **options):
        model = Model(cached.EmbeddingBag(table, process_group=process_group))
        dense = plain_optimizer("adagrad", cached.dense_parameters(model), 0.05)
        return cls(model, cached_optimizer(table.optimizer, model, lr, **options), dense)

    @classmethod
    def plain(cls, table, lr=0.05, **options):
        # Torch cannot clip a sparse gradient, and a dense one moves no other rows under Adagrad.
        sparse = table.optimizer == "sparse_adam"
        model = Model(nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=sparse, _weight=rows_of(table)))
        dense = plain_optimizer("adagrad", model.head.parameters(), 0.05)
        optimizer = plain_optimizer(table.optimizer, model.bag.parameters(), lr, **options)
        return cls(model, optimizer, dense)

    def zero_grad(self, **options):
        self.sparse.zero_grad(**options)
        self.dense.zero_grad(**options)

    def step(self):
        self.sparse.step()
        self.dense.step()

    def train(self, seeds):
        losses = []
        for seed in seeds:
            self.zero_grad()
            loss = self.model(keys_for(seed))
            loss.backward()
            self.step()
            losses.append(loss.detach())
        return losses

    def weights(self):
        bag = self.model.bag
        rows = bag.weight if isinstance(bag, nn.EmbeddingBag) else rows_of(bag.table)
        return [tensor.detach().cpu().clone() for tensor in (rows, *self.model.head.parameters())]


def assert_loop_matches(table, loop, tolerance=1e-5, **options):
    """Runs `loop(trainer)` on both twins, and compares what it returns and all weights."""
    theirs, ours = Trainer.plain(table, **options), Trainer.cached(table, **options)
    start = rows_of(table)
    assert_close(loop(ours), loop(theirs), tolerance)
    assert_close(ours.weights(), theirs.weights(), tolerance)
    assert (rows_of(table) - start).abs().max() > 5 * tolerance, "the loop trained nothing"
