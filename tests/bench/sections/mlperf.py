"""MLPerf's DLRM-v2 tables with Adagrad, beside torch with everything in RAM.

Tables above a million rows are cut to a 64th. Our cache holds a tenth of the rows, and the RAM tier
the rest.
"""

from contextlib import ExitStack

import numpy as np

from bench.peers import torch
from bench.report import Report, alternate
from bench.trainer import EPS, LR, Trainer, row_bytes, step_seconds
from bench.workload import SCATTER, THREADS, Keys, Shape, zipf_keys
from harness.daemon import Daemon

# fmt: off
ROWS = [
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209,
    11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
]
# fmt: on
BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DIM, STEPS, ROUNDS = 128, 6, 4


def make_keys(seed: int, sizes: list[int], batch: int) -> Keys:
    """[STEPS + 1, all of a step's keys]. A bag's other ids are a fixed function of its first."""
    random, features = np.random.default_rng(seed), []
    for rows, bag in zip(sizes, BAGS):
        first = zipf_keys(random, (STEPS + 1) * batch, rows, 1.05)[:, None]
        mixed = (first * bag + np.arange(bag)) * SCATTER % 2**31
        others = ((mixed ^ mixed >> 15) * SCATTER >> 16) % rows
        features.append(np.where(np.arange(bag), others, first).reshape(STEPS + 1, -1))
    return np.concatenate(features, axis=1)


class TorchTables:
    def __init__(self, sizes: list[int], shape: Shape) -> None:
        self.bags = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.full((rows, DIM), 0.01), freeze=False, mode="sum", sparse=True
            )
            for rows in sizes
        ]
        self.optimizer = torch.optim.Adagrad([bag.weight for bag in self.bags], lr=LR, eps=EPS)
        self.gradients = list(torch.from_numpy(shape.gradients()))
        self.counts = [shape.batch * bag for bag in BAGS]

    def run(self, keys: Keys) -> np.ndarray:
        for step in torch.from_numpy(keys):
            features = zip(self.bags, step.split(self.counts), BAGS)
            outputs = [bag(own.view(-1, length)) for bag, own, length in features]
            torch.autograd.backward(outputs, self.gradients)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return np.array([output.detach().numpy() for output in outputs])


def trainer(stack: ExitStack, sizes: list[int], shape: Shape, threads: int) -> Trainer:
    table_bytes = sum(sizes) * row_bytes("adagrad", DIM)
    settings = {"cache.size": table_bytes // 10, "cache.host_size": table_bytes}
    settings |= {"server.threads": threads}
    daemon = stack.enter_context(Daemon(settings | {"cache.device": "cpu"}, variant="release"))
    client = daemon.start().connect()
    stack.callback(client.drop_model)
    weight = np.full((1 << 16, DIM), 0.01, np.float32)
    for number, rows in enumerate(sizes):
        table = client.table(str(number), dim=DIM, optimizer="adagrad")
        for keys in np.array_split(np.arange(rows), -(-rows // len(weight))):
            table.write(keys, weight=weight[: len(keys)])
    made = Trainer(daemon.socket, "default", shape, BAGS)
    stack.callback(made.close)
    return made


def run(report: Report) -> None:
    times = 16 if report.quick else 1
    sizes = [-(-(rows // 64 if rows > 10**6 else rows) // times) for rows in ROWS]
    shape = Shape(tables=len(sizes), rows=0, dim=DIM, batch=2048 // times, bag=1, exponent=1.05)
    with ExitStack() as stack:
        ours = {threads: trainer(stack, sizes, shape, threads) for threads in {1, THREADS}}
        peer = TorchTables(sizes, shape)
        first = make_keys(ROUNDS + 1, sizes, shape.batch)[:3]
        expected = peer.run(first)
        for each in ours.values():
            np.testing.assert_allclose(each.outputs(first), expected, atol=1e-3)
        keys = [make_keys(number, sizes, shape.batch) for number in range(ROUNDS + 1)]
        runs = {"torch": peer.run} | {str(threads): each.run for threads, each in ours.items()}
        took = alternate(
            {name: lambda n, run=run: step_seconds(run, keys[n]) for name, run in runs.items()},
            ROUNDS,
        )
    report.ratio("torch with everything in RAM ÷ ours", took["torch"], took[str(THREADS)])
    if THREADS == 2:
        report.ratio("gain from a second thread", took["1"], took["2"], at_least=1.7)
