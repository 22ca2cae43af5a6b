"""The "gpu" workload's peer: torch's sparse EmbeddingBag with SparseAdam.

As a program it takes DEVICE SHRINK STEPS, and prints a line as tests/bench/gpu/ does. On the CPU
that line has no figure.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch

from bench.workload import Shape

ROUNDS = 5
NAME = "all on the GPU: torch's EmbeddingBag with SparseAdam"
CACHED = Shape(tables=10, rows=1_677_721, dim=128, batch=104_857, bag=1, exponent=1.05)
TIERED_ROWS = 26_843_545


def shrunk(shape: Shape, shrink: int) -> Shape:
    return dataclasses.replace(shape, rows=shape.rows // shrink, batch=shape.batch // shrink)


def print_figure(name: str, target: str, seconds: Sequence[float], device: str) -> None:
    times = [1e3 * step for step in seconds]
    median, samples = f"{statistics.median(times):.4g}", " ".join(f"{t:.6g}" for t in times)
    if device == "cpu":
        median, samples = "not measured", ""
    print(name, median, "ms", target, samples, sep="\t")


def step_seconds(device: str, shrink: int, steps: int) -> list[float]:
    """Its keys are on the device beforehand, and its gradients are tensors of their own."""
    shape = shrunk(CACHED, shrink)
    bags = [
        torch.nn.EmbeddingBag(shape.rows, shape.dim, mode="sum", sparse=True, device=device)
        for _ in range(shape.tables)
    ]
    optimizer = torch.optim.SparseAdam([bag.weight for bag in bags], lr=1e-6)
    gradients = list(torch.ones(shape.tables, shape.batch, shape.dim, device=device))
    seconds = []
    for number in range(ROUNDS + 1):
        keys = torch.from_numpy(shape.keys(number, steps // ROUNDS)[..., np.newaxis]).to(device)
        keys[-1, -1, -1].item()  # waits for the device
        start = time.perf_counter()
        for step in keys:
            optimizer.zero_grad()
            outputs = [bag(own) for bag, own in zip(bags, step)]
            torch.autograd.backward(outputs, gradients)
            optimizer.step()
        bags[-1].weight[0, 0].item()
        seconds.append((time.perf_counter() - start) / len(keys))
    return seconds[1:]


if __name__ == "__main__":
    print_figure(NAME, "", step_seconds(sys.argv[1], *map(int, sys.argv[2:])), sys.argv[1])
