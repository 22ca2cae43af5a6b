"""Cached modules under torch's tracers and transforms, and on the meta device."""

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import embcache
from embcache.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    dense_parameters,
)
from harness.twins import DIM, assert_same, declare, keys_for, rows_of


class Caller(nn.Module):
    def __init__(self, inner, call=lambda inner, keys: inner(keys)):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, keys):
        return self.call(self.inner, keys) * 2


def every_kind(table):
    def by_name(collection, keys):
        return collection({table.name: keys})[table.name]

    return [
        Caller(Embedding(table)),
        Caller(EmbeddingBag(table)),
        Caller(EmbeddingBagCollection([table]), by_name),
        Caller(EmbeddingCollection([table]), by_name),
        Caller(Embedding(table), lambda inner, keys: inner(torch.tensor([3])) + keys.sum()),
    ]


def test_module_is_a_leaf_for_fx_and_the_traced_model_trains(client):
    table = declare(client)
    for model in every_kind(table):
        traced = fx.symbolic_trace(model)
        assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["inner"]
        traced(keys_for(0)).sum().backward()
        optimizer = Optimizer(traced, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        assert_same(traced(keys_for(1)), model(keys_for(1)))
    assert table.step == 5


TRACERS = {
    "torch.export": lambda model, keys: torch.export.export(model, (keys,), strict=False),
    "make_fx": lambda model, keys: make_fx(model)(keys),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has neither
    TRACERS["jit.trace"] = torch.jit.trace
    TRACERS["jit.script"] = lambda model, keys: torch.jit.script(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("frozen", [False, True])
def test_tracers_that_would_keep_the_examples_rows_raise(client, frozen):
    models = every_kind(declare(client))
    for model in models:
        model.requires_grad_(not frozen)
        for name, trace in TRACERS.items():
            with pytest.raises(embcache.InvalidError, match=f"{name}.* cannot record"):
                trace(model, keys_for(0))
    for model in models[:4]:
        with pytest.raises(embcache.InvalidError, match="vmap"):
            torch.vmap(model)(keys_for(0).view(2, 3, 3))


BINDINGS = {
    "to_empty": lambda model, state: model.to_empty(device="cpu"),
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
}


@pytest.mark.parametrize("way", BINDINGS)
def test_module_is_built_on_the_meta_device_and_bound_later(client, way):
    tables = [declare(client, name, "sgd") for name in "ab"]
    state, start = Caller(EmbeddingCollection(tables)).state_dict(), rows_of(tables[1])
    with torch.device("meta"):
        model = Caller(EmbeddingCollection(tables), lambda c, k: c({"a": k, "b": k})["b"])
    assert all(tensor.is_meta for tensor in [*model.parameters(), *model.state_dict().values()])
    assert not list(dense_parameters(model))
    optimizer = Optimizer(model, 0.5)
    with pytest.raises(embcache.InvalidError, match="on the meta device; call to_empty"):
        model(torch.tensor([0]))
    BINDINGS[way](model, state)
    model(torch.tensor([0])).sum().backward()
    optimizer.step()
    assert_same(rows_of(tables[1])[0], start[0] - torch.ones(DIM))
