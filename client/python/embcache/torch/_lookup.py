"""A lookup as a node of autograd's graph, and the lookup that one daemon serves by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

import embcache

from ._bags import Bags
from ._buffers import Buffer, copy_arrays, fill, shares_gpu
from ._gradient import Ticket
from ._marker import note_keys
from ._parts import look_up_in_parts, output_shape
from ._proxy import Proxy
from ._ranks import Integers

# With fewer, a second copy of them costs less than an allocation of shared memory.
_KEYS_WORTH_SHARING = 1 << 16


class Lookup(Protocol):
    # For each feature: None if its output is final. Otherwise the output is distinct rows, and
    # this is the place of each key among them.
    places: list[Integers | None]
    proxies: list[Proxy]

    def run(self, train: bool) -> list[torch.Tensor]:
        """Returns each feature's output, in float32."""

    def backward(self, gradients: list[torch.Tensor | None]) -> None:
        """Adds the gradients of those outputs to the proxies' pending ones."""


class Source(Protocol):
    """Where a module's rows come from."""

    def prefetch(self, features: Sequence[Bags]) -> None: ...

    def plan(self, features: Sequence[Bags], device: torch.device) -> Lookup: ...


def fetch(
    source: Source,
    features: Sequence[Bags],
    device: torch.device,
    after_backward: Callable[[], None] | None,
) -> list[torch.Tensor]:
    """Returns each feature's output, in float32 on ``device``, joined to autograd's graph."""
    lookup = source.plan(features, device)
    trained = {id(proxy): proxy for proxy in lookup.proxies if proxy.requires_grad}
    if trained and torch.is_grad_enabled():
        if torch._C._are_functorch_transforms_active():
            raise embcache.InvalidError(
                "vmap and the other transforms of torch.func cannot train a cached table; look "
                "its rows up outside them"
            )
        outputs = _Rows.apply(lookup, after_backward, *trained.values())
    else:
        outputs = lookup.run(train=False)
    if outputs[0].device != device:
        outputs = [output.to(device) for output in outputs]
    return [
        output if places is None else bags.pool(output, places)
        for bags, output, places in zip(features, outputs, lookup.places, strict=True)
    ]


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: Lookup, after_backward: Callable[[], None] | None, *trained: Proxy
    ) -> tuple[torch.Tensor, ...]:
        outputs = lookup.run(train=True)
        ctx.lookup, ctx.after_backward, ctx.trained = lookup, after_backward, trained
        ctx.set_materialize_grads(False)
        if len(trained) < len(outputs):
            pairs = zip(outputs, lookup.proxies, strict=True)
            ctx.mark_non_differentiable(*(out for out, proxy in pairs if not proxy.requires_grad))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        lookup: Lookup | None = ctx.lookup
        if lookup is None:
            raise embcache.InvalidError(
                "backward() went through this lookup a second time; "
                "pass retain_graph=True the first time"
            )
        # A loss that is kept for logging keeps this node, but must not keep the ticket.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.lookup = None
        wanted = {
            id(proxy)
            for proxy, (node, _) in zip(ctx.trained, ctx.next_functions, strict=True)
            if proxy.requires_grad and _accumulates(node, proxy)
        }
        pairs = zip(gradients, lookup.proxies, strict=True)
        lookup.backward([values if id(proxy) in wanted else None for values, proxy in pairs])
        if ctx.after_backward is not None:
            ctx.after_backward()
        # DistributedDataParallel wants a gradient for every parameter that was used.
        replicated = dist.is_initialized()
        return (None, None, *(torch.zeros_like(p) if replicated else None for p in ctx.trained))


def _accumulates(node: Any, proxy: Proxy) -> bool:
    """Whether this backward pass is to add to ``proxy.grad``; ``inputs=`` can leave it out."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError as error:
        raise embcache.InvalidError(
            f'torch.autograd.grad() cannot return the gradient of table "{proxy.table.name}"; '
            "call backward(), or ask only for embcache.torch.dense_parameters(model)"
        ) from error


class Unsharded:
    """The source of a module whose daemon has all the rows."""

    def prefetch(self, features: Sequence[Bags]) -> None:
        client, asked = features[0].proxy.table.client, [_ask_for(bags)[0] for bags in features]
        _share_keys(client, asked)
        client.prefetch(asked)

    def plan(self, features: Sequence[Bags], device: torch.device) -> Lookup:
        return _DirectLookup(features, device)


def _ask_for(bags: Bags) -> tuple[embcache.Feature, Integers | None]:
    table, weights = bags.proxy.table, bags.weights
    if bags.mode == "max" or (weights is not None and weights.requires_grad):
        distinct, places = np.unique(bags.keys, return_inverse=True)
        return embcache.Feature(table, distinct, None, pooling="none"), places
    array = None if weights is None else weights.to("cpu", torch.float32, copy=True).numpy()
    return embcache.Feature(table, bags.keys, bags.offsets, pooling=bags.mode, weights=array), None


def _share_keys(client: embcache.Client, features: Sequence[embcache.Feature]) -> bool:
    """Gives the features a copy of their keys that the daemon reads in place, if they are many."""
    keys: list[Any] = [feature.keys for feature in features]
    count, end = sum(map(len, keys)), 0
    if count < _KEYS_WORTH_SHARING:
        return False
    shared = client.empty(count, np.int64)
    for feature, own in zip(features, keys, strict=True):
        start, end = end, end + len(own)
        feature.keys = shared[start:end]
    copy_arrays([(feature.keys, own) for feature, own in zip(features, keys, strict=True)])
    return True


class _DirectLookup:
    def __init__(self, features: Sequence[Bags], device: torch.device) -> None:
        asked = [_ask_for(bags) for bags in features]
        self.places = [places for _, places in asked]
        self.proxies = [bags.proxy for bags in features]
        self._features = [feature for feature, _ in asked]
        self._client = self.proxies[0].table.client
        self._device = device

    def run(self, train: bool) -> list[torch.Tensor]:
        client, features = self._client, self._features
        if not _share_keys(client, features) and train:
            for feature in features:  # the ticket needs keys that the caller cannot change
                feature.keys = np.array(feature.keys)
        if train and not shares_gpu(client, self._device):
            batch = client.lookup(features, train=True)
            self._ticket = Ticket(client, features, batch)
            return [torch.from_numpy(output) for output in batch.outputs]
        buffers = Buffer.several(client, [output_shape(f) for f in features], self._device)
        arrays = [buffer.array for buffer in buffers]
        if train:
            self._ticket = Ticket(client, features, client.lookup(features, outputs=arrays))
        else:
            look_up_in_parts(client, features, arrays)
        # To autograd, views of one tensor could not be changed in place.
        return [buffer.tensor.data for buffer in buffers]

    def backward(self, gradients: list[torch.Tensor | None]) -> None:
        given = {index: values for index, values in enumerate(gradients) if values is not None}
        buffers = Buffer.several(self._client, [v.shape for v in given.values()], self._device)
        fill(buffers, list(given.values()))
        for index, buffer in zip(given, buffers, strict=True):
            proxy = self.proxies[index]
            gradient = proxy.accumulator()
            gradient.add(self._ticket, index, buffer)
            gradient.presummed |= self.places[index] is not None
            note_keys(proxy, self._features[index].keys)
