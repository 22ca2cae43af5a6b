"""Training loops as torch's users write them: each matches torch, or raises."""

import gc
import math
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import embcache
from embcache.torch import Embedding, EmbeddingBag, Optimizer, clip_grad_norm_, dense_parameters
from harness.daemon import wait_until
from harness.ranks import FULL
from harness.twins import (
    DIM,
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


@pytest.fixture
def table(client):
    return declare(client)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sgd", {"lr": 0.005}),
        ("adagrad", {}),
        ("adagrad", {"lr_decay": 0.1}),
        ("sparse_adam", {}),
        ("sparse_adam", {"betas": (0.5, 0.9)}),
    ],
)
def test_optimizer_matches_its_namesake(client, kind, options):
    assert_loop_matches(declare(client, optimizer=kind), lambda t: t.train(range(8)), **options)


def test_adam_matches_adamw_when_every_row_is_touched(client):
    def loop(t):
        for seed in range(5):
            t.zero_grad()
            t.model(torch.arange(ROWS).roll(seed).view(-1, 2)).backward()
            t.step()

    assert_loop_matches(declare(client, optimizer="adam"), loop, weight_decay=0.1)


def test_rows_change_in_step_alone(table):
    trainer, start = Trainer.cached(table), rows_of(table)
    trainer.model(keys_for(0)).backward()
    trainer.dense.step()
    assert_same(rows_of(table), start)
    trainer.zero_grad()
    trainer.step()
    assert (table.step, len(table)) == (0, 0)


@pytest.mark.parametrize("lookups", [[[7, 7]], [[7], [7]]])
def test_key_seen_twice_is_updated_once(client, lookups):
    table = client.table("t", dim=1, optimizer="adagrad", init="zeros")
    embedding = Embedding(table)
    sum(embedding(torch.tensor(keys)).sum() for keys in lookups).backward()
    Optimizer([embedding], lr=0.1).step()
    row = table.read([7])
    assert (row["weight"].item(), row["sum"].item()) == (pytest.approx(-0.1), 4)


def test_two_backward_passes_equal_the_joined_batch(client):
    rows = []
    for name, parts in (("joined", 1), ("split", 2)):
        bag = EmbeddingBag(declare(client, name, "adam", init="zeros"))
        for keys in keys_for(0).chunk(parts):
            (bag(keys) - keys[:, :1]).square().sum().backward()
        Optimizer(bag, 0.1).step()
        rows.append(rows_of(bag.table, array="exp_avg"))
    assert rows[0].any()
    assert_close(*rows)


def accumulation(t):
    for seed in range(9):
        t.model(keys_for(seed)).backward()
        if seed % 3 == 2:
            t.step()
            t.zero_grad()


def several_calls_in_one_forward(t):
    for seed in range(3):
        t.zero_grad()
        unused = t.model(keys_for(99))
        (t.model(keys_for(seed)) + 0.5 * t.model(keys_for(seed + 1, bags=2))).backward()
        t.step()
    return unused


def zero_grad_discards(t):
    for zero_grad in (t.zero_grad, t.model.zero_grad):
        for set_to_none in (True, False):
            t.model(keys_for(0)).backward()
            zero_grad(set_to_none=set_to_none)
            t.model(keys_for(1)).backward()
            t.step()


def zero_grad_between_forward_and_backward(t):
    for seed in range(3):
        loss = t.model(keys_for(seed))
        t.zero_grad()
        loss.backward()
        t.step()


def no_zero_grad(t):
    for seed in range(3):
        t.model(keys_for(seed)).backward()
        t.step()


def zero_gradient_counts_as_a_step(t):
    for set_to_none in (True, False):
        t.train([0])
        t.zero_grad(set_to_none=set_to_none)
        t.step()
    return t.train([1])


def retained_graph(t):
    loss = t.model(keys_for(0))
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    t.step()


def backward_after_a_step(t):
    early = loss_of(t.model.bag(keys_for(0)))
    t.train([1])
    t.zero_grad()
    early.backward()
    t.step()


def backward_to_dense_inputs_alone(t):
    t.model(keys_for(0)).backward(inputs=list(t.model.head.parameters()))
    gradients = torch.autograd.grad(t.model(keys_for(1)), list(t.model.head.parameters()))
    t.model(keys_for(2)).backward()
    t.step()
    return gradients


def closure(t):
    def evaluate():
        t.zero_grad()
        loss = t.model(keys_for(0))
        loss.backward()
        return loss

    return [t.sparse.step(evaluate) for _ in range(2)]


def frozen_for_a_while(t):
    for seed in range(4):
        t.model.bag.requires_grad_(seed % 2 == 0)
        t.train([seed])


def scaling_by_hand(t):
    t.model(keys_for(0)).backward()
    for parameter in t.model.parameters():
        parameter.grad /= 3
        parameter.grad.data.mul_(torch.tensor(0.5))
    t.model(keys_for(1)).backward()
    torch._foreach_mul_([parameter.grad for parameter in t.model.parameters()], -0.7)
    t.step()


def activation_checkpointing(t):
    for reentrant in (False, True):
        t.zero_grad()
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda s: s * t.model(keys_for(0)), scale, use_reentrant=reentrant).backward()
        t.step()


def hook_on_the_output(t):
    output = t.model.bag(keys_for(0))
    output.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    loss_of(output).backward()
    t.step()


def test_loops_match_torch(client, subtests):
    for loop in (
        accumulation,
        several_calls_in_one_forward,
        zero_grad_discards,
        zero_grad_between_forward_and_backward,
        no_zero_grad,
        zero_gradient_counts_as_a_step,
        retained_graph,
        backward_after_a_step,
        backward_to_dense_inputs_alone,
        closure,
        frozen_for_a_while,
        scaling_by_hand,
        activation_checkpointing,
        hook_on_the_output,
    ):
        with subtests.test(loop.__name__):
            # With lr_decay, a wrong step count shows in the rows.
            assert_loop_matches(declare(client, loop.__name__), loop, lr_decay=0.3)


def test_modules_on_one_table_train_as_tied_weights(table):
    ours = nn.ModuleList([Embedding(table), EmbeddingBag(table, "mean")])
    theirs = nn.ModuleList([nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, mode="mean")])
    theirs[0].weight = theirs[1].weight = nn.Parameter(rows_of(table))
    for modules in (ours, theirs):
        sum(loss_of(module(keys_for(0))) for module in modules).backward()
    Optimizer(list(ours), 0.1).step()
    plain_optimizer("adagrad", theirs.parameters(), 0.1).step()
    assert_close(rows_of(table), theirs[0].weight.detach())


def test_parameter_groups_have_their_own_settings_and_share_one_step(client):
    ours = [Embedding(declare(client, name, "sparse_adam")) for name in "abc"]
    theirs = [nn.Embedding(ROWS, DIM, sparse=True, _weight=rows_of(m.table)) for m in ours]
    settings = [{}, {"lr": 0.3}, {"betas": (0.1, 0.5)}]
    for kind, modules in ((Optimizer, ours), (torch.optim.SparseAdam, theirs)):
        groups = [{"params": m.parameters(), **s} for m, s in zip(modules, settings)]
        optimizer = kind(groups[:2], lr=0.02, eps=1e-4)
        optimizer.add_param_group(groups[2])
        for seed in range(4):
            optimizer.zero_grad()
            sum(loss_of(module(keys_for(seed))) for module in modules).backward()
            optimizer.step()
    assert_close([rows_of(m.table) for m in ours], [m.weight.detach() for m in theirs])
    assert [client.step_count, *(m.table.step for m in ours)] == [4] * 4


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=8),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.filterwarnings("error")
def test_schedulers(client, name):
    def loop(t):
        scheduler = SCHEDULERS[name](t.sparse)
        for seed in range(7):
            t.train([seed])
            scheduler.step()

    assert_loop_matches(declare(client, optimizer="sparse_adam"), loop)


@pytest.mark.parametrize("foreach", [None, True, False])
def test_stock_clipping_uses_the_norm_of_dense_and_cached_together(table, foreach):
    def loop(t):
        norms = []
        for seed, limit in enumerate((0.01, 1.0, 1e6)):
            t.zero_grad()
            t.model(keys_for(seed)).backward()
            t.model(keys_for(seed + 1)).backward()
            norms.append(nn.utils.clip_grad_norm_(t.model.parameters(), limit, foreach=foreach))
            norms.append(clip_grad_norm_(t.model, 1e6))
            t.step()
        return norms

    assert_loop_matches(table, loop)


def test_grad_scaler_skips_unscales_and_clips_as_with_torch(table):
    def loop(t):
        scaler, seen = torch.amp.GradScaler("cpu", growth_interval=2), []
        for seed, poison in enumerate((1, math.inf, 1, 1, math.nan, 1, 1)):
            t.zero_grad()
            scaler.scale(t.model(keys_for(seed))).backward()
            scaler.scale(t.model(keys_for(seed + 1)) * poison).backward()
            if seed > 2:
                scaler.unscale_(t.sparse)
                scaler.unscale_(t.dense)
                clip_grad_norm_(t.model, 5.0)
            scaler.step(t.sparse)
            scaler.step(t.dense)
            scaler.update()
            seen.append(scaler.get_scale())
        return seen

    assert_loop_matches(table, loop, lr_decay=0.3)
    assert table.step == 5


def test_loss_scaled_by_65536_gives_the_same_bits(daemon):
    rows = []
    for model, scaled in (("plain", False), ("scaled", True)):
        t = Trainer.cached(declare(daemon.connect(model), optimizer="adam"))
        scaler = torch.amp.GradScaler("cpu", init_scale=65536, enabled=scaled)
        for seed in range(4):
            t.zero_grad()
            scaler.scale(t.model(keys_for(seed))).backward()
            scaler.step(t.sparse)
            scaler.update()
        assert t.model.bag.table.step == 4
        rows.append(t.weights())
    assert_same(*rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(table, dtype):
    def loop(t):
        with torch.autocast("cpu", dtype):
            rows, loss = t.model.bag(keys_for(0)), t.model(keys_for(0))
        loss.backward()
        t.step()
        return rows, loss

    assert_loop_matches(table, loop)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_non_finite_gradient_refuses_the_step_of_every_table_and_daemon(make_daemon, poison):
    first, second = make_daemon().connect(), make_daemon().connect()
    modules = [Embedding(declare(*table)) for table in ((first, "a"), (second, "b"), (second, "c"))]
    for trained in (modules, modules[1:]):
        optimizer = Optimizer(trained, 0.1)
        optimizer.zero_grad()
        outputs = [module(keys_for(0)) for module in trained]
        (sum(map(loss_of, outputs)) + outputs[-1][0, 0, 0] * poison).backward()
        with pytest.raises(embcache.NotFiniteError, match="zero_grad"):
            optimizer.step()
        assert [(module.table.step, len(module.table)) for module in modules] == [(0, 0)] * 3
    optimizer.zero_grad()
    loss_of(modules[1](keys_for(0))).backward()
    optimizer.step()
    assert [module.table.step for module in modules] == [0, 1, 0]


def test_max_gradient_and_max_norm_reach_the_daemon(client):
    embedding = Embedding(declare(client, optimizer="sgd", init="zeros", dim=4))
    for options, expected in (({"max_gradient": 2.0}, -2.0), ({"max_norm": 1.0}, -0.5)):
        embedding.zero_grad()
        (5 * embedding(torch.tensor([0]))).sum().backward()
        Optimizer(embedding, 1.0, **options).step()
        assert_close(rows_of(embedding.table, 1), torch.full((1, 4), expected))


def test_table_in_a_torch_optimizer_raises_before_anything_moves(table):
    t = Trainer.cached(table)
    start = t.weights()
    t.model(keys_for(0)).backward()
    with pytest.raises(embcache.InvalidError, match=r"AdamW cannot update.*dense_parameters"):
        torch.optim.AdamW(t.model.parameters()).step()
    assert_same(t.weights(), start)


def test_what_cannot_be_done_to_the_gradient_raises(table):
    t = Trainer.cached(table)
    t.model(keys_for(0)).backward()
    proxy, parameters = t.model.bag.rows, list(t.model.parameters())
    for call in (
        lambda: nn.utils.clip_grad_value_(parameters, 0.1),
        lambda: nn.utils.clip_grad_value_(parameters, 0.1, foreach=True),
        lambda: nn.utils.clip_grad_norm_(parameters, 0.1, norm_type=math.inf),
        lambda: proxy.grad.add_(1),
        lambda: proxy.grad.data.clamp_(0, 1),
        lambda: proxy.grad * 2,
        lambda: proxy.grad.item(),
        lambda: torch.cat([parameter.grad.flatten() for parameter in parameters]),
        lambda: setattr(proxy, "grad", torch.ones(1)),
    ):
        with pytest.raises(embcache.InvalidError, match="gradient of a cached table"):
            call()
    with pytest.raises(embcache.InvalidError, match="cannot return the gradient"):
        torch.autograd.grad(t.model(keys_for(0)), parameters)


def test_taking_the_parameter_for_the_rows_raises(table):
    t = Trainer.cached(table)
    penalty = sum(parameter.square().sum() for parameter in t.model.parameters())
    (t.model(keys_for(0)) + penalty).backward()
    with pytest.raises(embcache.InvalidError, match="was used in the loss"):
        t.step()
    for parameter in t.model.parameters():
        nn.init.normal_(parameter)
    with pytest.raises(embcache.InvalidError, match="was written to"):
        t.train([0])
    assert table.step == 0


def test_group_that_is_added_later_gets_the_given_betas(client):
    optimizer = Optimizer(Embedding(declare(client)), 0.1, betas=(0.5, 0.9))
    later = Embedding(declare(client, "later", "adam", dim=1))
    optimizer.add_param_group({"params": later})
    later(torch.tensor([0])).sum().backward()
    optimizer.step()
    row = later.table.read([0])
    assert (row["exp_avg"].item(), row["exp_avg_sq"].item()) == pytest.approx((0.5, 0.1))


@pytest.mark.parametrize("zero_grad", ["model", "dense"])
def test_table_that_never_steps_is_warned_of_once(table, zero_grad):
    t = Trainer.cached(table)
    with pytest.warns(UserWarning, match=r"\['rows'\] have had gradients but no step") as seen:
        for seed in range(12):
            getattr(t, zero_grad).zero_grad()
            t.model(keys_for(seed)).backward()
            t.dense.step()
    assert len(seen) == 1


def test_table_that_steps_less_often_is_not_warned_of(table):
    t = Trainer.cached(table)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for seed in range(12):
            t.model(keys_for(seed)).backward()
            t.dense.step()
            if seed == 3:
                t.sparse.step()
    assert table.step == 1


@pytest.mark.parametrize(("kind", "named"), [("adagrad", "holds 'sum'"), ("sgd", "another")])
def test_state_of_a_torch_optimizer_is_refused_by_name(client, kind, named):
    table = declare(client, optimizer=kind)
    with pytest.raises(embcache.InvalidError, match=f"{named}.*warm_start"):
        Trainer.cached(table).sparse.load_state_dict(Trainer.plain(table).sparse.state_dict())


def test_bad_optimizer_arguments_are_named(table):
    model = Trainer.cached(table).model
    refused = {
        "given a Linear without one": lambda: Optimizer([model.head], 0.1),
        "given a Parameter without one": lambda: Optimizer(model.parameters(), 0.1),
        "at least one cached module": lambda: Optimizer([], 0.1),
        "lr must be 0 or more": lambda: Optimizer(model, -1),
        "no momentum": lambda: Optimizer([{"params": model, "momentum": 0.9}], 0.1),
        "one parameter group": lambda: Optimizer([{"params": model}, {"params": model}], 0.1),
    }
    for message, call in refused.items():
        with pytest.raises(embcache.InvalidError, match=message):
            call()
    assert list(dense_parameters(model)) == list(model.head.parameters())


def test_nothing_is_held_once_torch_would_hold_nothing(client, table):
    def assert_tickets(count):
        wait_until(lambda: client.stats()["tickets"] == count, f"{count} tickets", timeout=10)

    t = Trainer.cached(table)
    gc.disable()
    try:
        with torch.no_grad():
            kept = [t.model(keys_for(0))]
        for _ in range(10_000 if FULL else 500):
            t.model.bag(torch.zeros(1, 1, dtype=torch.int64))
        assert_tickets(0)
        kept.append(t.model(keys_for(0)))
        kept[-1].backward()
        assert_tickets(1)
        t.zero_grad()
        assert_tickets(0)
    finally:
        gc.enable()


def test_compiled_model_trains_as_torch_does(table):
    def loop(t):
        ours = isinstance(t.sparse, Optimizer)
        model = torch.compile(t.model, backend=count_graphs) if ours else t.model
        for seed in range(4):
            t.zero_grad()
            model(keys_for(seed)).backward()
            t.step()

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    # Inductor takes half a minute to start.
    graphs, backend = [], "inductor" if FULL else "aot_eager"
    assert_loop_matches(table, loop)
    assert len(graphs) == 1, "the dense part is compiled, and once"
