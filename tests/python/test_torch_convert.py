"""convert() and Combined: a model and an optimizer that other code can take as torch's."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint.state_dict as distributed
from torch import nn

import embcache
from embcache.torch import (
    Combined,
    Embedding,
    Optimizer,
    convert,
    dense_parameters,
    snapshot_on_save,
)
from harness.twins import (
    DIM,
    FLOOR,
    ROWS,
    Trainer,
    assert_close,
    assert_loop_matches,
    assert_same,
    declare,
    keys_for,
    loss_of,
    plain_optimizer,
    rows_of,
)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded = nn.Embedding(ROWS, DIM, padding_idx=-1)
        self.padded.weight.data[-1] = 7
        self.padded.register_forward_hook(lambda module, arguments, output: output * 3)
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode=m) for m in ("mean", "max"))
        self.bags[1].weight = self.bags[0].weight
        self.again = self.padded
        self.frozen = nn.Embedding(ROWS, DIM).requires_grad_(False)
        self.small = nn.Embedding(3, DIM)

    def forward(self, keys):
        parts = [self.padded, *self.bags, self.again, self.frozen]
        return sum(loss_of(part(keys)) for part in parts) + loss_of(self.small(keys % 3))


def train(model, optimizer, seeds):
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        losses.append(model(nn.functional.pad(keys_for(seed), (0, 1), value=ROWS - 1)))
        losses[-1].backward()
        optimizer.step()
    return losses


def test_converted_model_keeps_modes_padding_tying_hooks_and_weights(client):
    theirs = Zoo()
    start = copy.deepcopy(theirs)
    ours = convert(copy.deepcopy(start), client, min_rows=4, initial_accumulator=FLOOR)
    assert {table.name for table in client.tables()} == {"padded", "bags.0", "frozen"}
    assert ours.again is ours.padded and type(ours.small) is nn.Embedding
    dense = plain_optimizer("adagrad", dense_parameters(ours), 0.05)
    assert_close(
        train(ours, Combined(dense, Optimizer(ours, 0.05)), range(4)),
        train(theirs, plain_optimizer("adagrad", theirs.parameters(), 0.05), range(4)),
    )
    restarted = convert(start, client, min_rows=4, initial_accumulator=FLOOR)
    for name in ("padded", "bags.1", "frozen"):
        weight = theirs.get_submodule(name).weight.detach()
        assert_close(rows_of(restarted.get_submodule(name).table), weight)


def test_model_on_the_meta_device_has_no_weights_to_copy(client):
    model = convert(nn.Sequential(nn.Embedding(10**12, DIM, device="meta")), client, "adam")
    rows = model.to_empty(device="cpu")(torch.arange(1000))
    assert len(model[0].table) == 0 and rows.std().item() == pytest.approx(1, abs=0.05)


def test_what_cannot_be_converted_is_left_or_refused_by_name(client):
    class Scaled(nn.Embedding):
        def forward(self, keys):
            return super().forward(keys) * 2

    model = nn.Sequential(*(kind(ROWS, DIM) for kind in (nn.Embedding, Scaled, nn.Embedding)))
    model.head = nn.Linear(DIM, ROWS)
    model.head.weight = model[0].weight
    model.limited = nn.Embedding(ROWS, DIM, max_norm=1.0)
    with pytest.raises(embcache.InvalidError, match="limited: max_norm=1.0 is not supported"):
        convert(model, client)
    assert not client.tables()
    del model.limited
    with pytest.warns(UserWarning, match=r"leaves \['0', '1'\] in torch"):
        convert(model, client)
    assert model.head.weight is model[0].weight and isinstance(model[2], Embedding)
    with pytest.raises(embcache.InvalidError, match="nn.Sequential"):
        convert(nn.Embedding(ROWS, DIM), client)


def tower(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(ROWS, DIM), nn.Linear(DIM, 1))


def step(model, loss):
    loss.sum().backward()
    Optimizer(model, 0.1).step()
    model.zero_grad()


def test_model_whose_table_a_later_convert_has_taken_raises(client):
    teacher, student = (convert(tower(seed), client) for seed in range(2))
    assert_same(student(keys_for(0)), tower(1)(keys_for(0)))
    with pytest.raises(embcache.ConflictError, match='table "0" has since been given to another'):
        teacher(keys_for(0))


@pytest.mark.filterwarnings("error")
def test_training_on_an_earlier_runs_rows_warns_unless_its_state_is_loaded(client):
    snapshot_on_save(first := convert(tower(0), client))
    step(first, first(keys_for(0)))
    state = first.state_dict()
    snapshot_on_save(resumed := convert(tower(0), client))
    resumed.load_state_dict(state)
    step(resumed, resumed(keys_for(1)))
    again = convert(tower(0), client)
    with pytest.warns(UserWarning, match="earlier run, at step 2, but no checkpoint"):
        step(again, again(keys_for(0)))
    step(again, again(keys_for(1)))


def test_loading_one_tower_warns_that_the_other_went_back_too(client):
    snapshot_on_save(model := convert(nn.ModuleList(map(tower, range(2))), client))
    state = copy.deepcopy(model[0].state_dict())
    step(model, sum(part(keys_for(0)) for part in model))
    model[0].load_state_dict(state)
    with pytest.warns(UserWarning, match='table "1.0" went back'):
        step(model, model[0](keys_for(1)))


def test_weight_with_a_hook_is_refused(client):
    (model := tower(0))[0].weight.register_hook(torch.neg)
    with pytest.raises(embcache.InvalidError, match="the weight of 0 has a hook"):
        convert(model, client)
    assert client.tables() == []


def test_tied_weights_stay_tied_when_they_are_frozen(client):
    model = nn.ModuleList(map(tower, range(2)))
    model[1][0].weight = model[0][0].weight.requires_grad_(False)
    convert(model, client)
    assert model[0][0].rows is model[1][0].rows
    assert len(Optimizer(model, 0.1).param_groups[0]["params"]) == 1


def test_combined_optimizer_runs_its_hooks_and_refuses_what_it_cannot_do(client):
    model, calls = convert(tower(0), client), []
    optimizer = Combined(torch.optim.SGD(dense_parameters(model), 0.1), Optimizer(model, 0.1))
    hooks = ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
    for hook in hooks:
        getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == hooks and not optimizer.optimizers[0].state
    with pytest.raises(AttributeError):
        optimizer.state.clear()
    with pytest.raises(embcache.InvalidError, match="LBFGS"):
        Combined(torch.optim.LBFGS(dense_parameters(model)), Optimizer(model, 0.1))


def test_combined_optimizer_is_scheduled_scaled_and_clipped_as_one(client):
    def loop(t):
        optimizer = Combined(t.dense, t.sparse)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        scaler, norms = torch.amp.GradScaler("cpu"), []
        for seed, poison in enumerate((1, 1, math.inf, 1, 1, 1)):
            optimizer.zero_grad()
            scaler.scale(t.model(keys_for(seed)) * poison).backward()
            scaler.unscale_(optimizer)
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            norms.append(nn.utils.clip_grad_norm_(parameters, 1.0).nan_to_num(-1, -1))
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert t.sparse.param_groups[0]["lr"] == 0.05 / 8
        return norms

    assert_loop_matches(declare(client), loop)


def test_combined_step_that_the_tables_refuse_changes_nothing(client):
    t = Trainer.cached(declare(client))
    start, calls = t.weights(), []

    def closure():
        calls.append((t.model(keys_for(0)) * math.nan).backward())

    with pytest.raises(embcache.NotFiniteError):
        Combined(t.dense, t.sparse).step(closure)
    assert_same((t.weights(), len(calls)), (start, 1))
    with pytest.raises(embcache.InvalidError, match="in two of these optimizers"):
        Combined(torch.optim.SGD(t.model.parameters()), t.sparse)
    with pytest.raises(embcache.InvalidError, match="3 tensors.*warm_start"):
        plain = torch.optim.Adagrad(t.model.parameters())
        Combined(t.dense, t.sparse).load_state_dict(plain.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.SGD])
def test_combined_optimizer_resumes_through_torchs_distributed_checkpoints(client, tmp_path, dense):
    def job():
        t = Trainer.cached(declare(client, optimizer="adam"))
        t.dense = dense(dense_parameters(t.model), 0.05)
        snapshot_on_save(t.model)
        return t, Combined(t.dense, t.sparse)

    def state_of(t, optimizer):
        return dict(zip("mo", distributed.get_state_dict(t.model, optimizer)))

    t, optimizer = job()
    t.train(range(3))
    torch.distributed.checkpoint.save(state_of(t, optimizer), checkpoint_id=tmp_path)
    expected = t.train(range(3, 6))
    t, optimizer = job()
    torch.distributed.checkpoint.load(state := state_of(t, optimizer), checkpoint_id=tmp_path)
    assert client.step_count == 6
    distributed.set_state_dict(
        t.model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    assert_same(t.train(range(3, 6)), expected)
