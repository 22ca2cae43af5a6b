"""What TorchRec's planner is told of cached tables, and how its plan is carried out."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.types import ModuleSharder

import embcache
from embcache.torch._collections import cached_like, copy_options, declare_config, torchrec_tables
from embcache.torch._pretrained import adopt_weights, take_over_tables

from ._modules import ShardedCollection
from ._optimizer import read_fused

# The planner would refuse tables that exceed the memory, so it sees at most this many rows of each.
_ROWS_FOR_PLANNER = 4096


class _OnRequest(str):
    """A sharding type that the planner uses only for a table whose constraints name it.

    TorchRec treats just one type so, and recognises it by ``!= "grid_shard"``.
    """

    def __ne__(self, other: object) -> bool:
        return other != "grid_shard" and str(self) != other


class Sharder(ModuleSharder):  # type: ignore[misc]
    """Puts the tables of ``EmbeddingBagCollection`` and ``EmbeddingCollection`` into ``client``.

    Each rank has a client with a model of its own. ``fused_params`` is as for TorchRec's sharders,
    and ``table_options`` go to ``client.table()``.
    """

    def __init__(
        self,
        client: embcache.Client,
        fused_params: Mapping[str, Any] | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(client, embcache.Client):
            raise embcache.InvalidError(
                f"Sharder takes what embcache.connect() returns, not {type(client).__name__}"
            )
        self.client = client
        self.fused_params = dict(fused_params or {})
        self._table_options = table_options
        self._paths: dict[str, str | None] = {}  # of the collection that first had each table name
        self._module_type = torchrec.EmbeddingBagCollection
        # The two share everything else.
        self.unpooled = copy.copy(self)
        self.unpooled._module_type = torchrec.EmbeddingCollection
        _list_both_sharders()

    @property
    def module_type(self) -> Any:
        return self._module_type

    def shardable_parameters(self, module: Any) -> dict[str, nn.Parameter]:
        return {
            config.name: nn.Parameter(torch.empty_like(weight[:_ROWS_FOR_PLANNER], device="meta"))
            for config, weight in torchrec_tables(module)
        }

    def sharding_types(self, compute_device_type: str) -> list[str]:
        on_request = "data_parallel", "column_wise", "table_column_wise", "table_row_wise"
        return ["table_wise", "row_wise", *map(_OnRequest, on_request)]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["dense" if sharding_type == "data_parallel" else "fused"]

    def shard(
        self,
        module: Any,
        params: Mapping[str, Any],
        env: Any,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedCollection:
        if env.process_group is not None and env.process_group.size() != env.world_size:
            raise embcache.InvalidError("cached tables cannot be replicated, as 2D sharding does")
        device = device or torch.device("cpu")
        tables = torchrec_tables(module)
        ours = [pair for pair in tables if params[pair[0].name].sharding_type != "data_parallel"]
        theirs = [pair for pair in tables if params[pair[0].name].sharding_type == "data_parallel"]
        fused = [
            read_fused(config.name, weight, self.fused_params, device) for config, weight in ours
        ]
        owners = [
            _owner(config, params[config.name], own.table_options["optimizer"])
            for (config, _), own in zip(ours, fused, strict=True)
        ]
        configs = []
        for (config, weight), own, owner in zip(ours, fused, owners, strict=True):
            first = self._paths.setdefault(config.name, module_fqn) == module_fqn
            name = config.name if first else f"{module_fqn}.{config.name}"
            options = copy_options(config, weight, {**self._table_options, **own.table_options})
            configs.append(declare_config(self.client, config, name, options))
            configs[-1].rank = owner
        cached = cached_like(module, configs, env.process_group, device) if ours else None
        for proxy, (_, weight) in zip(
            cached._proxies.values() if cached else (), ours, strict=True
        ):
            adopt_weights(proxy, weight)
        take_over_tables([cached] if cached else [])
        replicated = _replica(module, theirs, device) if theirs else None
        return ShardedCollection(module, [c for c, _ in tables], cached, fused, replicated)


def _owner(config: Any, sharding: Any, optimizer: str) -> int | None:
    """A table that the plan gives to one rank is whole there. Any other is spread by key."""
    if sharding.compute_kernel == "dense":
        raise embcache.InvalidError(
            f'the plan has the dense optimizer train table "{config.name}", which must then be '
            "data_parallel; give it a fused compute kernel"
        )
    shards = getattr(sharding.sharding_spec, "shards", ())
    if "rowwise" in optimizer and any(s.shard_sizes[1] < config.embedding_dim for s in shards):
        raise embcache.InvalidError(
            f'the plan splits the columns of table "{config.name}", so TorchRec would keep a '
            f"{optimizer} state for each part, and we keep one; make it table_wise or row_wise"
        )
    ranks: set[int] = set(sharding.ranks)
    return ranks.pop() if len(ranks) == 1 else None


def _replica(module: Any, tables: list[tuple[Any, nn.Parameter]], device: torch.device) -> Any:
    configs = [config for config, _ in tables]
    if isinstance(module, torchrec.EmbeddingBagCollection):
        replica = torchrec.EmbeddingBagCollection(configs, module.is_weighted(), device)
    else:
        replica = torchrec.EmbeddingCollection(configs, device, module.need_indices())
    for (_, new), (_, old) in zip(torchrec_tables(replica), tables, strict=True):
        if not old.is_meta:
            new.detach().copy_(old.detach())
    return replica


@functools.cache
def _list_both_sharders() -> None:
    """TorchRec finds a sharder by its one module_type, but a job lists ours once for both types.

    So the two calls that take such a list add ``unpooled`` to it. Other lists pass unchanged.
    """

    def with_both(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(function).bind(*args, **kwargs)
            if bound.arguments.get("sharders"):
                bound.arguments["sharders"] = [
                    each
                    for one in bound.arguments["sharders"]
                    for each in (one, getattr(one, "unpooled", None))
                    if each is one or isinstance(each, Sharder)
                ]
            return function(*bound.args, **bound.kwargs)

        return call

    DistributedModelParallel.__init__ = with_both(DistributedModelParallel.__init__)
    EmbeddingShardingPlanner.plan = with_both(EmbeddingShardingPlanner.plan)
