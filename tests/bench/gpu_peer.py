"""The "gpu" workload's peer: torch's sparse EmbeddingBag with SparseAdam.

As a program it takes DEVICE SHRINK STEPS, and prints a line as tests/bench/gpu/ does. On the CPU
that line has no figure.
"""

import statistics
import sys
import time

import numpy as np
import torch

from bench.workload import Shape

ROUNDS = 5
NAME = "all on the GPU: torch's EmbeddingBag with SparseAdam"


def step_seconds(device: str, shrink: int, steps: int) -> list[float]:
    """Its keys are on the device beforehand. As with ours, each output is its own gradient."""
    shape = Shape(10, 1_677_721 // shrink, 128, 104_857 // shrink, bag=1, exponent=1.05)
    bags = [
        torch.nn.EmbeddingBag(shape.rows, shape.dim, mode="sum", sparse=True, device=device)
        for _ in range(shape.tables)
    ]
    optimizer = torch.optim.SparseAdam([bag.weight for bag in bags], lr=1e-6)
    seconds = []
    for number in range(ROUNDS + 1):
        keys = torch.from_numpy(shape.keys(number, steps // ROUNDS)[..., np.newaxis]).to(device)
        keys[-1, -1, -1].item()  # waits for the device
        start = time.perf_counter()
        for step in keys:
            optimizer.zero_grad()
            outputs = [bag(own) for bag, own in zip(bags, step)]
            torch.autograd.backward(outputs, [output.detach() for output in outputs])
            optimizer.step()
        bags[-1].weight[0, 0].item()
        seconds.append((time.perf_counter() - start) / len(keys))
    return seconds[1:]


if __name__ == "__main__":
    times = [1e3 * step for step in step_seconds(sys.argv[1], *map(int, sys.argv[2:]))]
    median, samples = f"{statistics.median(times):.4g}", " ".join(f"{t:.6g}" for t in times)
    if sys.argv[1] == "cpu":
        median, samples = "not measured", ""
    print(NAME, median, "ms", "", samples, sep="\t")
