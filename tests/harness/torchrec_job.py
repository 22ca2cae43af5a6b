"""A TorchRec job of the usual shape, which runs plain or, given a client, on cached tables."""

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import embcache.torchrec
from harness import examples
from harness.twins import FLOOR

NAMES = [f"c{number}" for number in range(26)]
DIM, BATCH = 32, 48  # a batch is for one rank


def read_clicks(path):
    """The batches of this rank, and the rows of each table."""
    labels, counts, ids = examples.load("readers").read_criteo(path)
    ids = np.stack([np.unique(column, return_inverse=True)[1] for column in ids.T])
    batches = []
    for start in range(
        0, len(labels) - BATCH * dist.get_world_size(), BATCH * dist.get_world_size()
    ):
        own = slice(first := start + BATCH * dist.get_rank(), first + BATCH)
        keys = torch.from_numpy(ids[:, own].ravel())
        features = torchrec.KeyedJaggedTensor(NAMES, keys, lengths=torch.ones_like(keys))
        batches.append(Batch(torch.tensor(counts[own]), features, torch.tensor(labels[own])))
    return batches, (ids.max(axis=1) + 1).tolist()


class Job:
    def __init__(self, rows, client=None, optimizer=torch.optim.Adagrad):
        configs = [
            torchrec.EmbeddingBagConfig(count, DIM, f"t_{name}", feature_names=[name])
            for name, count in zip(NAMES, rows)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        torch.manual_seed(0)
        model = DLRMTrain(DLRM(tables, 13, [32, DIM], [32, 1]))
        apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.02, "eps": FLOOR})

        # Left to itself, TorchRec would have the dense optimizer train the small tables.
        whole = {c.name: ParameterConstraints(sharding_types=["table_wise"]) for c in configs}
        sharders = [
            embcache.torchrec.Sharder(client) if client else EmbeddingBagCollectionSharder()
        ]
        planner = EmbeddingShardingPlanner(
            Topology(dist.get_world_size(), "cpu"), BATCH, constraints=None if client else whole
        )
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        # Otherwise DDP reorders its buckets after a start, and with them a sum of three or more.
        steady = DefaultDataParallelWrapper(static_graph=False, find_unused_parameters=True)
        wrapper = steady if dist.get_world_size() > 2 else None
        self.model = DistributedModelParallel(
            model, plan=plan, sharders=sharders, data_parallel_wrapper=wrapper
        )
        if client:
            embcache.torch.snapshot_on_save(self.model)

        dense = KeyedOptimizerWrapper(
            dict(in_backward_optimizer_filter(self.model.named_parameters())),
            lambda parameters: torch.optim.Adagrad(parameters, 0.02, eps=1e-2),
        )
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])
        self.warm_up = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda n: min(n + 1, 8) / 8
        )
        self.pipeline = TrainPipelineSparseDist(self.model, self.optimizer, torch.device("cpu"))

    def train(self, batches):
        losses, loader = [], iter(batches)
        for _ in batches:
            losses.append(self.pipeline.progress(loader)[0])
            self.warm_up.step()
        return losses

    def state(self):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": torch.tensor([self.warm_up.last_epoch, rates[-1]], dtype=torch.float64),
        }

    def save(self, folder):
        checkpoint.save(self.state(), checkpoint_id=folder)

    def load(self, folder, partly=False):
        state = self.state()
        planner = checkpoint.DefaultLoadPlanner(allow_partial_load=partly)
        checkpoint.load(state, checkpoint_id=folder, planner=planner)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.warm_up.last_epoch = int(state["schedule"][0])
        for group in self.optimizer.param_groups:
            group["lr"] = state["schedule"][1].item()
