"""Saving and restoring on several ranks, where state differs between them."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import embcache
from embcache.torch import (
    Checkpoints,
    Combined,
    EmbeddingBag,
    EmbeddingCollection,
    Optimizer,
    TableConfig,
    clip_grad_norm_,
    convert,
    dense_parameters,
    snapshot_on_save,
)
from harness.ranks import run_ranks
from harness.twins import (
    DIM,
    FLOOR,
    ROWS,
    Trainer,
    assert_close,
    assert_same,
    declare,
    keys_for,
    loss_of,
    rows_of,
)


def connect(socket, job):
    return embcache.connect(socket, f"{job}.{dist.get_rank()}")


def own_seeds(first, count=3):
    return [10 * seed + dist.get_rank() for seed in range(first, first + count)]


def resume_under_fsdp2(socket, folder):
    def job(width):
        torch.manual_seed(0)
        table = declare(connect(socket, f"fsdp{width}"), optimizer="adam")
        bag = EmbeddingBag(table, process_group=dist.group.WORLD)
        model = nn.Sequential(bag, nn.Linear(DIM, width), nn.Tanh(), nn.Linear(width, width - 2))
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model, mesh=mesh, ignored_params=set(bag.parameters()))
        model.register_forward_hook(lambda module, keys, output: loss_of(output))
        t = Trainer(model, Optimizer(model, 0.05), torch.optim.Adam(dense_parameters(model), 0.05))
        return t, Checkpoints(folder / str(width), model, sparse=t.sparse, dense=t.dense)

    # At 3, rank 1 has less of the first layer and none of the second.
    for width in (4, 3):
        t, checkpoints = job(width)
        t.train(own_seeds(0))
        checkpoints.save()
        expected = t.train(own_seeds(3))
        t, checkpoints = job(width)
        checkpoints.restore()
        assert_same(t.train(own_seeds(3)), expected)


def port_to_fsdp2(socket, folder):
    def job(client):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 3))
        if client:
            snapshot_on_save(convert(model, client))
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        tables = set(model.parameters()) - set(dense_parameters(model))
        fully_shard(model, mesh=mesh, ignored_params=tables)
        dense = torch.optim.Adagrad(dense_parameters(model), 0.1, eps=FLOOR)
        return model, Combined(dense, Optimizer(model, 0.1, eps=FLOOR)) if client else dense

    def train(model, optimizer, first):
        seen = []
        for seed in own_seeds(first):
            optimizer.zero_grad()
            (loss := loss_of(model(keys_for(seed)))).backward()
            seen += [loss.detach(), clip_grad_norm_(model, 0.5)]
            optimizer.step()
        return seen

    ours, theirs = job(connect(socket, "ported")), job(None)
    assert_close(train(*ours, 0), train(*theirs, 0), 1e-4)
    checkpoint.save(dict(zip("mo", get_state_dict(*ours))), checkpoint_id=folder / "ported")
    expected = train(*ours, 3)
    ours = job(connect(socket, "ported"))
    checkpoint.load(
        state := dict(zip("mo", get_state_dict(*ours))), checkpoint_id=folder / "ported"
    )
    set_state_dict(*ours, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same(train(*ours, 3), expected)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its FSDP2 on gloo does not average")
def test_converted_model_under_fsdp2_clips_as_the_plain_one_and_resumes(daemon, tmp_path):
    run_ranks(2, port_to_fsdp2, daemon.socket, tmp_path)


def test_job_under_fsdp2_repeats_its_losses_on_every_rank(daemon, tmp_path):
    run_ranks(2, resume_under_fsdp2, daemon.socket, tmp_path)


class Position:
    value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def placed_model(client, owners):
    configs = [TableConfig(declare(client, name), rank=rank) for name, rank in zip("ab", owners)]
    model = nn.Sequential(EmbeddingCollection(configs, process_group=dist.group.WORLD))
    model.register_buffer("seen", torch.zeros(1))
    return model


def all_rows(model):
    return model(dict.fromkeys("ab", torch.arange(ROWS)))


def save_what_differs(socket, folder):
    rank, position = dist.get_rank(), Position()
    model = placed_model(connect(socket, "job"), (1, None))
    sum(map(loss_of, all_rows(model).values())).backward()
    Optimizer(model, 0.1).step()
    model.seen += 5 + rank
    position.value = torch.tensor(rank)
    checkpoints = Checkpoints(folder / "own", model, position=position)
    checkpoints.save(portable=True, position=100 + rank)
    Checkpoints(folder / "alike", model).save(portable=True, position=100)
    Checkpoints(folder / "fixed", model).save()
    model.seen.zero_()
    position.value = None
    assert checkpoints.restore() == {"position": 100 + rank}
    assert (position.value, model.seen) == (rank, 5 + rank)

    with torch.no_grad():
        rows = all_rows(model)
        moved = placed_model(model[0].tables["a"].client, (None, 0))
        with pytest.raises(embcache.ConflictError, match=r"\['a', 'b'\] on other ranks"):
            Checkpoints(folder / "fixed", moved).restore()
        Checkpoints(folder / "alike", moved).restore()
        assert_same(all_rows(moved), rows)
        assert [table.step for table in moved[0].tables.values()] == [1, 1]
    return {name: tensor.tolist() for name, tensor in rows.items()}


def restore_alone(socket, folder, rows):
    model = placed_model(connect(socket, "alone"), (None, None))
    with pytest.raises(embcache.ConflictError, match=r"\['others.position', 'progress'\] for each"):
        Checkpoints(folder / "own", model, position=Position()).restore()
    with pytest.warns(UserWarning, match=r"buffers \['model.seen'\] differed"):
        assert Checkpoints(folder / "alike", model).restore() == {"position": 100}
    assert {name: tensor.tolist() for name, tensor in all_rows(model).items()} == rows


def test_each_rank_gets_its_own_state_and_only_what_was_alike_is_resized(daemon, tmp_path):
    rows, _ = run_ranks(2, save_what_differs, daemon.socket, tmp_path)
    run_ranks(1, restore_alone, daemon.socket, tmp_path, rows)


def save_alone_and_together(socket, folder):
    rank, client = dist.get_rank(), connect(socket, "job")
    torch.manual_seed(rank)
    plain = nn.Sequential(nn.Embedding(ROWS, DIM))
    first = [plain[0].weight.detach()]
    dist.broadcast_object_list(first)
    assert_same(convert(plain, client)(torch.arange(ROWS)), first[0])

    t = Trainer.cached(table := declare(client), process_group=dist.group.WORLD)
    snapshot_on_save(t.model)
    t.train(own_seeds(0))
    expected = rows_of(table)
    if rank == 0:
        torch.save(t.model.state_dict(), folder / "state")
        for shard in range(2):
            assert len(embcache.connect(socket, f"job.{shard}").snapshots()) == 1
    t.train(own_seeds(3))
    states = [None, None]
    dist.all_gather_object(states, copy.deepcopy(t.model.state_dict())["bag.rows"])
    assert_same(*states)
    assert len(client.snapshots()) == 2
    t.model.load_state_dict(torch.load(folder / "state"))
    assert_same(rows_of(table), expected)

    t.train(own_seeds(6, 1))
    if rank == 0:
        time.sleep(0.3)  # by when the other's program has ended
        t.model.state_dict()


def test_one_rank_may_save_alone_even_after_the_others_have_finished(daemon, tmp_path):
    run_ranks(2, save_alone_and_together, daemon.socket, tmp_path)
    for shard in range(2):
        assert daemon.connect(f"job.{shard}").snapshots()[-1].step_count == 4


def save_without_a_shard(socket):
    t = Trainer.cached(declare(client := connect(socket, "job")), process_group=dist.group.WORLD)
    snapshot_on_save(t.model)
    if dist.get_rank() == 1:
        client.close()
    else:
        with pytest.raises(embcache.DisconnectedError):
            t.model.state_dict()
    dist.barrier()


def test_save_raises_if_a_shard_cannot_take_part(daemon):
    run_ranks(2, save_without_a_shard, daemon.socket)
    assert not daemon.connect("job.0").snapshots()
