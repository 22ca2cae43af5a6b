"""The "hot" step through embcache.torch, beside the same step through the C library.

Both use one daemon and the same rows, with Adam. The torch side is a forward, a backward from a
loss that costs nothing, step() and zero_grad(). It starts from ordinary tensors, whereas the C
trainer's gradients lie in shared memory already.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.report import Report, alternate
from bench.trainer import EPS, LR, Cached, cached, step_seconds
from bench.workload import HOT, Keys, Shape
from embcache.torch import EmbeddingBag, EmbeddingBagCollection, Optimizer

STEPS = 12  # in a round


class Loss(torch.autograd.Function):
    """Stands for a dense model that takes no time, and gives the outputs fixed gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.gradients


class TorchTrainer:
    def __init__(self, model: Cached, shape: Shape, together: bool) -> None:
        self.names = [table.name for table in model.tables]
        self.collection = EmbeddingBagCollection(model.tables) if together else None
        self.bags = [] if together else [EmbeddingBag(table) for table in model.tables]
        self.optimizer = Optimizer(self.collection or self.bags, LR, eps=EPS)
        self.offsets = torch.arange(shape.batch) * shape.bag
        self.gradients = list(torch.from_numpy(shape.gradients()))

    def step(self, keys: Keys) -> list[torch.Tensor]:
        features = [(torch.from_numpy(own), self.offsets) for own in keys]
        if self.collection is not None:
            outputs = list(self.collection(dict(zip(self.names, features))).values())
        else:
            outputs = [bag(*feature) for bag, feature in zip(self.bags, features)]
        Loss.apply(self.gradients, *outputs).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return outputs

    def run(self, keys: Keys) -> None:
        for step in keys:
            self.step(step)


def check(shape: Shape) -> None:
    """From the same rows, all three ways give the same bits."""
    small = dataclasses.replace(shape, rows=10_000)
    keys, outputs = small.keys(0, 3), []
    for together in (None, True, False):
        with cached(small, "sparse_adam") as model:
            if together is None:
                outputs.append(model.trainer.outputs(keys))
            else:
                trainer = TorchTrainer(model, small, together)
                trainer.run(keys[:-1])
                outputs.append(torch.stack(trainer.step(keys[-1])).detach().numpy())
    assert all(np.array_equal(outputs[0], other) for other in outputs[1:])


def run(report: Report) -> None:
    shape = dataclasses.replace(HOT, rows=HOT.rows // 8) if report.quick else HOT
    check(shape)
    seeds = iter(range(1, 1 << 30))

    def timed(trainer: Callable[[Keys], None]) -> Callable[[int], float]:
        return lambda _: step_seconds(trainer, shape.keys(next(seeds), STEPS + 1))

    with cached(shape, "sparse_adam") as model:
        contenders = {
            "collection": timed(TorchTrainer(model, shape, together=True).run),
            "C": timed(model.trainer.run),
            "bags": timed(TorchTrainer(model, shape, together=False).run),
        }
        report.data = times = alternate(contenders, 3 if report.quick else 11)
    report.ratio(
        "EmbeddingBagCollection ÷ C library", times["collection"], times["C"], at_most=1.15
    )
    report.ratio(
        "an EmbeddingBag for each table ÷ C library", times["bags"], times["C"], at_most=1.5
    )
