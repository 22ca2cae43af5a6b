"""The peers of the in-cache workloads, each with its best settings."""

import os
import sys
from pathlib import Path
from typing import Any, Protocol

from bench.trainer import EPS, LR
from bench.workload import THREADS, Floats, Keys, Shape
from harness import builds

# Huge pages for torch's tensors, as our rows have. torch reads this once.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
# DeepSpeed compiles its optimizer for this CPU when it is first used, with the ninja beside Python.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(builds.folder() / "bench" / "extensions"))
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
os.environ["DS_ACCELERATOR"] = "cpu"

import torch  # noqa: E402

torch.set_num_threads(THREADS)
torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]


class Peer(Protocol):
    def weights(self, table: int) -> Floats:
        """[rows, dim], where the peer keeps them."""

    def step(self, keys: Keys) -> Floats | list[Floats]:
        """A lookup and a backward. Gives each table's output."""


class TorchBags:
    """nn.EmbeddingBag(sparse=True) with torch.optim's SparseAdam or Adagrad."""

    def __init__(self, shape: Shape, optimizer: str, steps_taken: int = 0) -> None:
        self.bags = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.full((shape.rows, shape.dim), 0.01), freeze=False, mode="sum", sparse=True
            )
            for _ in range(shape.tables)
        ]
        kind = {"sparse_adam": torch.optim.SparseAdam, "adagrad": torch.optim.Adagrad}[optimizer]
        self.optimizer = kind([bag.weight for bag in self.bags], lr=LR, eps=EPS)
        for bag in self.bags if optimizer == "sparse_adam" else []:
            moments = {name: torch.zeros_like(bag.weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[bag.weight] = {"step": steps_taken, **moments}
        self.offsets = torch.arange(shape.batch) * shape.bag
        self.gradients = list(torch.from_numpy(shape.gradients()))

    def weights(self, table: int) -> Floats:
        return self.bags[table].weight.detach().numpy()

    def step(self, keys: Keys) -> list[Floats]:
        outputs = [bag(torch.from_numpy(own), self.offsets) for bag, own in zip(self.bags, keys)]
        torch.autograd.backward(outputs, self.gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [output.detach().numpy() for output in outputs]


class Fbgemm:
    """FBGEMM's CPU table-batched embedding, with no bounds checks."""

    def __init__(self, shape: Shape, optimizer: str = "EXACT_ROWWISE_ADAGRAD") -> None:
        import bench.fbgemm  # noqa: F401, I001
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        self.shape = shape
        spec = (shape.rows, shape.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * shape.tables,
            optimizer=tbe.OptimType[optimizer],
            learning_rate=LR,
            eps=EPS,
            stochastic_rounding=False,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
            device="cpu",
        )
        self.offsets = torch.arange(shape.tables * shape.batch + 1) * shape.bag
        self.gradient = torch.cat(list(torch.from_numpy(shape.gradients())), dim=1)

    def weights(self, table: int) -> Floats:
        weights: Floats = self.module.split_embedding_weights()[table].numpy()
        return weights

    def sums(self, table: int) -> Floats:
        sums: Floats = self.module.split_optimizer_states()[table][0].numpy()
        return sums

    def step(self, keys: Keys) -> Floats:
        output = self.module(torch.from_numpy(keys.ravel()), self.offsets)
        output.backward(self.gradient)
        by_bag: Floats = output.detach().numpy().reshape(self.shape.batch, self.shape.tables, -1)
        return by_bag.swapaxes(0, 1)


class DeepSpeedAdam:
    """DeepSpeedCPUAdam on one dense array. It changes nothing of the caller's."""

    def __init__(self, weights: Floats, **settings: Any) -> None:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        self.parameter = torch.nn.Parameter(torch.from_numpy(weights).clone())
        self.optimizer = DeepSpeedCPUAdam([self.parameter], **settings)

    def set_gradient(self, gradient: Floats) -> None:
        self.parameter.grad = torch.from_numpy(gradient).clone()

    def step(self) -> None:
        self.optimizer.step()

    def arrays(self) -> dict[str, Floats]:
        state = self.optimizer.state[self.parameter]
        moments = {name: state[name].numpy() for name in ("exp_avg", "exp_avg_sq")}
        return {"weight": self.parameter.detach().numpy(), **moments}
