"""A cached collection, in the form in which TorchRec's wrappers and pipelines drive it.

The exchanges between ranks are those of embcache.torch. What TorchRec calls the input's
distribution is our prefetch, and the rest is our forward().
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torchrec
from torch import nn
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import LazyNoWait, NoWait, NullShardedModuleContext, ShardedModule
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule

import embcache
from embcache._table import Alterations
from embcache.torch._collections import Collection

from ._optimizer import Fused, InBackward

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ShardedCollection(ShardedModule, FusedOptimizerModule):  # type: ignore[misc]
    """``cached`` has our tables. ``replicated`` is a plain collection of the data-parallel ones."""

    def __init__(
        self,
        original: Any,
        configs: Sequence[Any],
        cached: Collection | None,
        fused: Sequence[Fused],
        replicated: Any,
    ) -> None:
        super().__init__()
        self._original_type: type[nn.Module] = type(original)
        self._pooled = isinstance(original, torchrec.EmbeddingBagCollection)
        self.cached = cached
        self._optimizer = EmptyFusedOptimizer()
        if cached is not None:
            pairs = zip(cached._proxies.items(), fused, strict=True)
            self._optimizer = InBackward({f"cached.{n}": (p, own) for (n, p), own in pairs})
            cached._after_backward = self._optimizer.update_rows
        # Only the replica's tables are children, so they keep their names as dense parameters.
        self._parts: list[Any] = [part for part in (cached, replicated) if part is not None]
        for name, child in replicated.named_children() if replicated is not None else ():
            self.add_module(name, child)

        names = get_embedding_names_by_table(configs)
        self._output_names = [name for own in names for name in own]
        ours = {config.name for config in cached._configs} if cached is not None else set()
        # Those of the cached tables, and then of the others.
        self._names_as_computed = [
            name
            for is_ours in (True, False)
            for config, own in zip(configs, names, strict=True)
            if (config.name in ours) == is_ours
            for name in own
        ]

    @property
    def fused_optimizer(self) -> Any:
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._original_type

    def delete(self, table: str, keys: Any) -> None:
        """As the collections of embcache.torch do."""
        self._ours().delete(table, keys)

    def alter(self, table: str | None = None, **changes: Unpack[Alterations]) -> None:
        """As the collections of embcache.torch do."""
        self._ours().alter(table, **changes)

    def _ours(self) -> Collection:
        if self.cached is None:
            raise embcache.NotFoundError("all tables of this collection are data_parallel")
        return self.cached

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        return (f"{prefix}.{name}" if prefix else name for name in self._optimizer.params)

    def create_context(self) -> Any:
        return NullShardedModuleContext()

    def _follow_weights(self, features: Any) -> None:
        """Once sharded, TorchRec weighs bags if the batch has weights, whatever is_weighted is."""
        if self._pooled and hasattr(features, "weights_or_none"):
            weights = features.weights_or_none()
            for part in self._parts:
                part._is_weighted = weights is not None and weights.is_floating_point()

    def input_dist(self, ctx: Any, features: Any) -> Any:
        self._follow_weights(features)
        if self.cached is not None:
            self.cached.prefetch(features)
        return KJTListSplitsAwaitable([NoWait(NoWait(features))], ctx)

    def compute(self, ctx: Any, dist_input: Any) -> Any:
        self._follow_weights(dist_input[0])
        outputs = [part(dist_input[0]) for part in self._parts]
        if len(outputs) == 1:
            return outputs[0]
        if self._pooled:
            outputs = [out.values().split(out.length_per_key(), dim=1) for out in outputs]
        else:
            outputs = [out.values() for out in outputs]
        found = dict(zip(self._names_as_computed, [*outputs[0], *outputs[1]], strict=True))
        ordered = [found[name] for name in self._output_names]
        if not self._pooled:
            return dict(zip(self._output_names, ordered, strict=True))
        widths = [output.shape[1] for output in ordered]
        return torchrec.KeyedTensor(self._output_names, widths, torch.cat(ordered, dim=1))

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return LazyNoWait(output)

    def forward(self, features: Any) -> Any:
        """Outside a pipeline there is nothing to look ahead to."""
        return self.compute_and_output_dist(self.create_context(), KJTList([features]))
