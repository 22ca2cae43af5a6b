"""embcache.torchrec.Sharder, against TorchRec's own sharders and its unsharded modules.

Each rank spends seconds importing TorchRec, so a job checks many things. `make test-jobs` runs
them on more ranks, and for longer.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn

import embcache
from embcache.torch import Checkpoints, Optimizer, convert, warm_start
from harness.ranks import FULL, run_ranks
from harness.twins import (
    FLOOR,
    ROWS,
    assert_close,
    assert_same,
    loss_of,
    plain_optimizer,
    rows_of,
)

torchrec = pytest.importorskip("torchrec")

from torch.distributed.optim import _apply_optimizer_in_backward as in_backward  # noqa: E402
from torchrec.distributed import DistributedModelParallel  # noqa: E402
from torchrec.distributed.planner import (  # noqa: E402
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
)
from torchrec.distributed.sharding_plan import (  # noqa: E402
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan  # noqa: E402
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper  # noqa: E402

from embcache.torchrec import Sharder  # noqa: E402
from harness.torchrec_job import Job, read_clicks  # noqa: E402

TOLERANCE = 1e-4


def connect(socket, job):
    return embcache.connect(socket, f"{job}.{dist.get_rank()}")


def follow_torchrec(socket, data, folder, optimizer):
    batches, rows = read_clicks(data)
    batches = batches if FULL else batches[:12]
    first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    plain = Job(rows, None, optimizer)
    plain.save(folder / "start")
    expected = plain.train(first)
    plain.save(folder / "half")
    expected += plain.train(second)

    ours = Job(rows, client := connect(socket, "job"), optimizer)
    warm_start(ours.model, folder / "start")
    losses = ours.train(first)
    ours.save(folder / "ours")
    losses += ours.train(second)
    assert_close(losses, expected, TOLERANCE)
    stats = client.stats()
    assert stats["prefetches"] >= len(batches) - 2 and stats["rows_read"] > 0

    resumed = Job(rows, connect(socket, "job"), optimizer)
    resumed.load(folder / "ours")
    assert_same(resumed.train(second), losses[len(first) :])

    moved = Job(rows, connect(socket, "moved"), optimizer)
    warm_start(moved.model, folder / "half")
    moved.load(folder / "half", partly=True)
    assert_close(moved.train(second), expected[len(first) :], TOLERANCE)


class Both(nn.Module):
    """Both collections, each with a table named "big", and a feature that two tables serve."""

    def __init__(self, device, weighted=False):
        super().__init__()
        pooling = torchrec.PoolingType["SUM" if weighted else "MEAN"]
        self.bags = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(ROWS, 4, "small", feature_names=["a"]),
                torchrec.EmbeddingBagConfig(ROWS, 8, "big", feature_names=["a", "b"]),
                torchrec.EmbeddingBagConfig(ROWS, 4, "whole", feature_names=["b"], pooling=pooling),
            ],
            weighted,
            torch.device(device),
        )
        self.rows = torchrec.EmbeddingCollection(
            [
                torchrec.EmbeddingConfig(ROWS, 4, name, feature_names=["a"])
                for name in ("small", "big", "whole")
            ],
            torch.device(device),
        )

    def forward(self, features):
        pooled, rows = self.bags(features), self.rows(features)
        outputs = [pooled[name] for name in ("a@small", "a@big", "b@big", "b@whole")]
        outputs += [rows[f"a@{name}"].values() for name in ("small", "big", "whole")]
        return sum(loss_of(output) * (1 + at) for at, output in enumerate(outputs))


def batch_for(seed, variable, weighted=False):
    random = torch.Generator().manual_seed(seed)
    sizes = [2 + seed % 3, 4] if variable else [3 + seed % 2] * 2
    lengths = torch.randint(5, (sum(sizes),), generator=random)
    keys = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
    parts = {"lengths": lengths}
    if weighted:
        parts |= {"weights": torch.rand(len(keys), generator=random)}
    if variable:
        inverse = torch.stack([torch.randint(size, (6,), generator=random) for size in sizes])
        parts |= {"stride_per_key_per_rank": [[size] for size in sizes]}
        parts |= {"inverse_indices": (["a", "b"], inverse)}
    return torchrec.KeyedJaggedTensor(["a", "b"], keys, **parts)


def mix_placements(socket, folder):
    size, rank = dist.get_world_size(), dist.get_rank()
    for weighted in (False, True):
        torch.manual_seed(0)
        theirs = Both("cpu", weighted)
        model, client = copy.deepcopy(theirs), connect(socket, f"mixed{weighted}")
        in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.05, "eps": FLOOR})
        types = {"small": "data_parallel", "big": "row_wise", "whole": "table_wise"}
        constraints = {name: ParameterConstraints([kind]) for name, kind in types.items()}
        planner = EmbeddingShardingPlanner(Topology(size, "cpu"), constraints=constraints)
        sharders = [Sharder(client, max_rows=10 * ROWS)]
        plan = planner.collective_plan(model, sharders, dist.group.WORLD)
        ours = DistributedModelParallel(model, plan=plan, sharders=sharders)
        names = {table.name for table in client.tables() if not table.name.startswith("embcache")}
        assert names == {"big", "whole", "rows.big", "rows.whole"}
        assert "bags.embedding_bags.small.weight" in ours.state_dict()

        # As in TorchRec, it takes no step() to train the fused tables.
        dense = torch.optim.Adagrad(ours.parameters(), 0.05, eps=FLOOR)
        reference = torch.optim.Adagrad(theirs.parameters(), 0.05, eps=FLOOR)
        checkpoints = Checkpoints(folder / f"mixed{weighted}", ours, dense=dense)
        for seed in range(6):
            losses = [theirs(batch_for(10 * seed + r, seed % 2, weighted)) for r in range(size)]
            loss = ours(batch_for(10 * seed + rank, seed % 2, weighted))
            assert_close(loss, losses[rank], TOLERANCE)
            for total, optimizer in ((loss, dense), (sum(losses) / size, reference)):
                optimizer.zero_grad()
                total.backward()
                optimizer.step()
            if seed == 4:
                checkpoints.save()
        checkpoints.restore()
        assert_same(ours(batch_for(50 + rank, True, weighted)), loss)

        ours.module.bags.delete("whole", range(rank, ROWS, size))
        ours.module.rows.alter("big", admit_after=2)
        tables = {table.name: table for table in client.tables()}
        assert tables["big"].rows > tables["whole"].rows == 0
        assert (tables["rows.big"].admit_after, tables["rows.big"].max_rows) == (2, 10 * ROWS)


def take_every_table_or_refuse_by_name(socket):
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

    model, client = Both("meta"), connect(socket, "default")
    huge = torchrec.EmbeddingBagConfig(10**13, 64, "huge", feature_names=["a"])
    model.huge = torchrec.EmbeddingBagCollection([huge], device=torch.device("meta"))
    ours = DistributedModelParallel(model, sharders=[Sharder(client)])
    assert len(ours.fused_optimizer.params) == len(list(ours.parameters())) == 7

    refused = {
        "LAMB": (torchrec.optim.LAMB, {}),
        "RMSprop": (torch.optim.RMSprop, {}),
        "momentum=0.9": (torch.optim.SGD, {"momentum": 0.9}),
        "weight_decay in EXACT_ADAGRAD": (torch.optim.Adagrad, {"weight_decay": 0.1}),
        "mode L2, on cpu": (
            torchrec.optim.RowWiseAdagrad,
            {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2},
        ),
        "max_norm=1": (torchrec.optim.RowWiseAdagrad, {"max_norm": 1}),
        "COUNTER": (torchrec.optim.RowWiseAdagrad, {"weight_decay_mode": WeightDecayMode.COUNTER}),
    }
    for message, (kind, options) in refused.items():
        in_backward(kind, (model := Both("meta")).parameters(), options)
        with pytest.raises(embcache.InvalidError, match=f'"small" is trained with .*{message}'):
            DistributedModelParallel(model, sharders=[Sharder(client)])


def match_fused_optimizers(socket, folder):
    """Both sides are sharded alike, and start from TorchRec's checkpoint after two steps."""
    ways = [
        (torchrec.optim.RowWiseAdagrad, {"eps": FLOOR}),
        (torch.optim.SGD, {}),
        (torch.optim.Adagrad, {"eps": FLOOR}),
    ]
    if dist.get_world_size() == 1:
        ways += [(torchrec.optim.SGD, {"gradient_clipping": True, "max_gradient": 0.5})]

    def build(kind, options, sharders):
        model = Both("meta")
        model.bags.embedding_bag_configs()[-1].pooling = torchrec.PoolingType.SUM
        in_backward(kind, model.parameters(), {"lr": 0.01, **options})
        plans = {}
        for path, module in model.named_children():
            places = {
                name.split(".")[1]: row_wise() if "bags.big" in name else table_wise(0)
                for name, _ in module.named_parameters()
            }
            plans[path] = construct_module_sharding_plan(module, places, device_type="cpu")
        return DistributedModelParallel(model, plan=ShardingPlan(plans), sharders=sharders)

    def train(model, seeds):
        losses = []
        for seed in seeds:
            losses.append(model(batch_for(10 * seed + 2 * dist.get_rank(), False, seed % 2)))
            losses[-1].backward()
        return losses

    for number, way in enumerate(ways if FULL else ways[:1]):
        theirs = build(*way, None)
        train(theirs, range(2))
        state = {"model": theirs.state_dict(), "optimizer": theirs.fused_optimizer.state_dict()}
        checkpoint.save(state, checkpoint_id=folder / f"fused{number}")
        ours = build(*way, [Sharder(connect(socket, f"fused{number}"))])
        warm_start(ours, folder / f"fused{number}")
        assert_close(train(ours, range(2, 8)), train(theirs, range(2, 8)), 1e-5)


def adam_in_backward(socket):
    """FBGEMM has no Adam on CPUs. Where a step touches every row, its Adam is torch's AdamW."""
    torch.manual_seed(0)
    config = torchrec.EmbeddingConfig(ROWS, 4, "t", feature_names=["a"])
    model = copy.deepcopy(theirs := torchrec.EmbeddingCollection([config]))
    options = {"lr": 0.05, "eps": FLOOR, "weight_decay": 0.2}
    in_backward(torchrec.optim.Adam, model.parameters(), {**options, "beta1": 0.5, "beta2": 0.8})
    ours = DistributedModelParallel(model, sharders=[Sharder(connect(socket, "adam"))])
    ours.fused_optimizer.update_hyper_parameters({"beta2": 0.7})
    with pytest.raises(embcache.InvalidError, match="lower_bound"):
        ours.fused_optimizer.update_hyper_parameters({"lower_bound": 0.1})
    with pytest.raises(embcache.InvalidError, match="is at step 0, not 9"):
        ours.fused_optimizer.set_optimizer_step(9)
    reference = torch.optim.AdamW(theirs.parameters(), betas=(0.5, 0.7), **options)
    batch = torchrec.KeyedJaggedTensor(["a"], torch.arange(ROWS), lengths=torch.tensor([ROWS]))
    for _ in range(4):
        losses = [loss_of(collection(batch)["a"].values()) for collection in (ours, theirs)]
        assert_close(*losses)
        reference.zero_grad()
        sum(losses).backward()
        reference.step()


def resume_keyed_optimizers(socket, folder):
    """TorchRec's optimizers need a state to load into, and do not save their lr by themselves."""

    def job():
        configs = [torchrec.EmbeddingBagConfig(ROWS, 4, n, feature_names=[n]) for n in "ab"]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        for kind, weight in zip((torch.optim.SGD, torch.optim.Adagrad), bags.parameters()):
            in_backward(kind, [weight], {"lr": 0.1})
        model = nn.ModuleDict({"bags": bags, "head": nn.Linear(8, 1)})
        model.forward = lambda batch: model.head(model.bags(batch).values())
        sharded = DistributedModelParallel(model, sharders=[Sharder(connect(socket, "keyed"))])
        dense = KeyedOptimizerWrapper(dict(model.head.named_parameters()), torch.optim.Adam)
        optimizer = CombinedOptimizer([sharded.fused_optimizer, dense])
        assert len(optimizer.param_groups) == 3
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step():
            optimizer.zero_grad()
            batch = torchrec.KeyedJaggedTensor(
                list("ab"), torch.arange(4), lengths=torch.tensor([2, 2])
            )
            (loss := loss_of(sharded(batch))).backward()
            optimizer.step()
            scheduler.step()
            return loss

        return step, Checkpoints(folder / "keyed", sharded, optimizer=optimizer, lr=scheduler)

    step, checkpoints = job()
    step()
    checkpoints.save()
    expected = [step() for _ in range(3)]
    step, checkpoints = job()
    checkpoints.restore()
    assert_same([step() for _ in range(3)], expected)


def whole_job(socket, data, folder, optimizer):
    mix_placements(socket, folder)
    match_fused_optimizers(socket, folder)
    adam_in_backward(socket)
    resume_keyed_optimizers(socket, folder)
    take_every_table_or_refuse_by_name(socket)
    follow_torchrec(socket, data, folder, optimizer)


JOBS = {2: torch.optim.Adagrad}
if FULL:
    JOBS |= {1: torch.optim.Adagrad, 3: torchrec.optim.RowWiseAdagrad}


@pytest.mark.parametrize("ranks", JOBS)
def test_job_follows_torchrec_resumes_and_warm_starts(make_daemon, test_data, tmp_path, ranks):
    # With Adagrad the tables take 11 MB.
    daemon, data = make_daemon({"cache.size": "1MiB"}), test_data("criteo-10k.tsv")
    run_ranks(ranks, whole_job, daemon.socket, data, tmp_path, JOBS[ranks])


def test_convert_replaces_torchrecs_collections_and_a_pipeline_trains_them(client):
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import TrainPipelineSparseDist

    class Train(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.bags, self.rows = inner.bags, inner.rows

        def forward(self, batch):
            features = batch.sparse_features
            loss = self.bags(features).values().sum() + self.rows(features)["a@big"].values().sum()
            return loss, loss

    theirs = Train(Both("cpu"))
    ours = convert(copy.deepcopy(theirs), client, initial_accumulator=FLOOR)
    batches = [Batch(torch.ones(1), batch_for(seed, False), torch.ones(1)) for seed in range(3)]
    optimizers = Optimizer(ours, 0.05), plain_optimizer("adagrad", theirs.parameters(), 0.05)
    pipeline, loader = (
        TrainPipelineSparseDist(ours, optimizers[0], torch.device("cpu")),
        iter(batches),
    )
    for batch in batches:
        optimizers[1].zero_grad()
        (loss := theirs(batch)[0]).backward()
        optimizers[1].step()
        assert_close(pipeline.progress(loader), loss)
    weight = theirs.rows.embeddings["big"].weight.detach()
    assert_close(rows_of(ours.rows.tables["rows.big"]), weight)
