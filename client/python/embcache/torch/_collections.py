"""Many features in one request, with TorchRec's types where the caller uses them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

import embcache
from embcache._table import Alterations

from ._bags import Bags, check_weights, integers, read_bags
from ._base import CachedModule, Device
from ._jagged import Jagged, find_feature, full_batch
from ._proxy import Proxy
from ._tracing import eager, leaf

if TYPE_CHECKING:
    from typing_extensions import Unpack

Self = TypeVar("Self", bound="Collection")


@dataclass
class TableConfig:
    """A table and the features that use it; by default, the one feature of the table's name.

    ``rank`` places the whole table on one rank of the process group, where otherwise its rows are
    spread by key. ``name`` is what the collection calls it, if that is not the table's own name.
    """

    table: embcache.Table
    feature_names: Sequence[str] = ()
    pooling: str = "sum"
    rank: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.table, embcache.Table):
            raise embcache.InvalidError(
                f"expected a table, not {type(self.table).__name__}; "
                "from_torchrec() takes TorchRec's configs"
            )
        if self.pooling not in ("sum", "mean"):
            raise embcache.InvalidError(f'pooling must be "sum" or "mean", not {self.pooling!r}')
        names = [self.feature_names] if isinstance(self.feature_names, str) else self.feature_names
        self.name = self.name or self.table.name
        self.feature_names = list(names) or [self.name]

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def num_features(self) -> int:
        return len(self.feature_names)


@dataclass(frozen=True)
class _Feature:
    name: str
    output_name: str  # as TorchRec has it: "feature@table" where several tables serve the feature
    proxy: Proxy
    pooling: str


def initial_values(config: Any) -> dict[str, Any] | None:
    """The arguments of client.table() that draw from a TorchRec config's distribution, if any."""
    function, options = config.init_fn, {}
    if isinstance(function, functools.partial) and not function.args:
        options, function = function.keywords, function.func
    if function is torch.nn.init.uniform_ and options.get("a", 0.0) == -options.get("b", 1.0):
        return {"init": "uniform", "init_scale": options.get("b", 1.0)}
    if function is torch.nn.init.normal_ and not options.get("mean"):
        return {"init": "normal", "init_scale": options.get("std", 1.0)}
    return {"init": "zeros"} if function is torch.nn.init.zeros_ else None


def copy_options(config: Any, weight: torch.Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
    """Where there are weights to copy, it does not matter how TorchRec made them."""
    unknown = initial_values(config) is None and not weight.is_meta
    return {"init": "zeros", **options} if unknown else dict(options)


def declare_config(
    client: embcache.Client, config: Any, name: str, table_options: Mapping[str, Any]
) -> TableConfig:
    """Declares the table of one of TorchRec's configs, under ``name``."""
    initial = {} if "init" in table_options else initial_values(config)
    if initial is None:
        raise embcache.InvalidError(
            f'table "{config.name}" is not initialised uniformly or normally around 0; pass init '
            "and init_scale"
        )
    declared = {"dim": config.embedding_dim, "dtype": config.data_type.value.lower(), **initial}
    table = client.table(name, **{**declared, **table_options})
    pooling = config.pooling.value.lower() if hasattr(config, "pooling") else "sum"
    return TableConfig(table, config.feature_names, pooling, name=config.name)


def _parameter_names(configs: Sequence[TableConfig]) -> list[str]:
    names: dict[str, None] = {}
    for config in configs:
        name = f"{config.name.replace('.', '_')}_rows"
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


class Collection(CachedModule):
    def __init__(
        self,
        tables: Sequence[embcache.Table | TableConfig],
        process_group: dist.ProcessGroup | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        configs = [t if isinstance(t, TableConfig) else TableConfig(t) for t in tables]
        for name, count in collections.Counter(config.name for config in configs).items():
            if count > 1:
                raise embcache.InvalidError(
                    f'table "{name}" is listed {count} times; give one TableConfig all its features'
                )
        named = dict(zip(_parameter_names(configs), configs, strict=True))
        owners = {name: config.rank for name, config in named.items()}
        super().__init__(
            {name: c.table for name, c in named.items()},
            process_group,
            device,
            dtype,
            False,
            owners,
        )
        self._former_names = {name: f"rows_{index}" for index, name in enumerate(named)}
        uses = collections.Counter(name for config in configs for name in config.feature_names)
        self._configs = configs
        self._features = [
            _Feature(name, f"{name}@{c.name}" if uses[name] > 1 else name, proxy, c.pooling)
            for c, proxy in zip(configs, self._proxies.values(), strict=True)
            for name in c.feature_names
        ]

    @classmethod
    def from_torchrec(
        cls: type[Self],
        client: embcache.Client,
        configs: Sequence[Any],
        table_options: Mapping[str, Any],
        **options: Any,
    ) -> Self:
        """Declares a table for each of TorchRec's configs, and returns the collection of them.

        ``table_options`` go to ``client.table()``, and must name the optimizer.
        """
        tables = [declare_config(client, config, config.name, table_options) for config in configs]
        return cls(tables, **options)

    @property
    def tables(self) -> dict[str, embcache.Table]:
        return {proxy.table.name: proxy.table for proxy in self._proxies.values()}

    def delete(self, table: str, keys: Any) -> None:
        """As ``Table.delete()``. All ranks call it, and each may name the keys of any shard."""
        self._delete(self._proxy_named(table), keys)

    def alter(self, table: str | None = None, **changes: Unpack[Alterations]) -> None:
        """As ``Table.alter()``, for that table or else for all. All ranks call it alike."""
        every = list(self._proxies.values())
        self._alter(every if table is None else [self._proxy_named(table)], changes)

    def _proxy_named(self, table: str) -> Proxy:
        """By the name of its config, or else by the table's own."""
        proxies = self._proxies.values()
        named = {proxy.table.name: proxy for proxy in proxies}
        named |= {config.name: proxy for config, proxy in zip(self._configs, proxies, strict=True)}
        if table not in named:
            raise embcache.NotFoundError(f"this collection has no cached table {table!r}")
        return named[table]

    def _read(self, features: Any) -> Iterator[Bags]:
        raise NotImplementedError

    def _look_up(self, features: Any) -> dict[str, torch.Tensor]:
        outputs = self._fetch(list(self._read(features)))
        return {f.output_name: output for f, output in zip(self._features, outputs, strict=True)}

    @eager
    def prefetch(self, features: Any) -> None:
        """Names the argument of a coming forward(). It changes speed and nothing else."""
        self._prefetch(list(self._read(features)))

    def extra_repr(self) -> str:
        return f"{len(self._configs)} tables, {len(self._features)} features"


class EmbeddingBagCollection(Collection):
    """Pooled lookups of many features, in one request.

    Given a KeyedJaggedTensor it returns a KeyedTensor, as TorchRec's module does. Given a dict, it
    returns a dict of [B, dim] tensors. There a feature is a 2-D tensor of keys, or a tuple of the
    arguments of ``nn.EmbeddingBag.forward()``.
    """

    def __init__(
        self,
        tables: Sequence[embcache.Table | TableConfig],
        is_weighted: bool = False,
        process_group: dist.ProcessGroup | None = None,
        *,
        include_last_offset: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, process_group, device, dtype)
        self._is_weighted = is_weighted
        self.include_last_offset = include_last_offset

    def embedding_bag_configs(self) -> list[TableConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _read(self, features: Any) -> Iterator[Bags]:
        if isinstance(features, Mapping):
            last = self.include_last_offset
            for f in self._features:
                given = find_feature(features, f.name)
                parts = given if isinstance(given, tuple | list) else (given,)
                if not 1 <= len(parts) <= 3:
                    raise embcache.InvalidError(
                        f'"{f.name}" must be keys, or (keys, offsets, per_sample_weights)'
                    )
                yield read_bags(f.proxy, f.pooling, *parts, include_last_offset=last, name=f.name)
            return
        jagged = Jagged(features)
        for f in self._features:
            weights = None
            if self._is_weighted:
                check_weights(features.weights_or_none(), features.values(), f.pooling)
                weights = features.weights()[jagged.span(f.name)]
            yield Bags(f.proxy, jagged.keys(f.name), jagged.offsets(f.name), f.pooling, weights)

    @leaf
    def forward(self, features: Any) -> Any:
        outputs = self._look_up(features)
        if isinstance(features, Mapping):
            return outputs
        from torchrec.sparse.jagged_tensor import KeyedTensor

        pooled = full_batch(features, [f.name for f in self._features], list(outputs.values()))
        widths = [output.shape[1] for output in pooled]
        return KeyedTensor(list(outputs), widths, torch.cat(pooled, dim=1))


class EmbeddingCollection(Collection):
    """Unpooled lookups of many features, in one request.

    Given a KeyedJaggedTensor it returns a dict of JaggedTensor, as TorchRec's module does. Given a
    dict of key tensors, it returns a dict of tensors with one more dimension.
    """

    def __init__(
        self,
        tables: Sequence[embcache.Table | TableConfig],
        need_indices: bool = False,
        process_group: dist.ProcessGroup | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tables, process_group, device, dtype)
        self._need_indices = need_indices

    def embedding_configs(self) -> list[TableConfig]:
        return self._configs

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        dims = {config.embedding_dim for config in self._configs}
        if len(dims) > 1:
            raise embcache.InvalidError(f"the tables have different dims: {sorted(dims)}")
        return dims.pop()

    def _read(self, features: Any) -> Iterator[Bags]:
        if isinstance(features, Mapping):
            for f in self._features:
                yield Bags(f.proxy, integers(find_feature(features, f.name), f'"{f.name}"'))
        else:
            jagged = Jagged(features)
            for f in self._features:
                yield Bags(f.proxy, jagged.keys(f.name))

    @leaf
    def forward(self, features: Any) -> dict[str, Any]:
        pairs = zip(self._features, self._look_up(features).values(), strict=True)
        if isinstance(features, Mapping):
            return {
                f.output_name: rows.view(*features[f.name].shape, rows.shape[1])
                for f, rows in pairs
            }
        from torchrec.sparse.jagged_tensor import JaggedTensor

        given = features.to_dict()
        return {
            f.output_name: JaggedTensor(
                values=rows,
                lengths=given[f.name].lengths().to(self.device),
                weights=given[f.name].values().to(self.device) if self._need_indices else None,
            )
            for f, rows in pairs
        }


def torchrec_tables(collection: Any) -> list[tuple[Any, torch.nn.Parameter]]:
    """The config and the weight of each table in one of TorchRec's collections."""
    if hasattr(collection, "embedding_bags"):
        configs, modules = collection.embedding_bag_configs(), collection.embedding_bags
    else:
        configs, modules = collection.embedding_configs(), collection.embeddings
    return [(config, modules[config.name].weight) for config in configs]


def cached_like(
    collection: Any,
    tables: Sequence[TableConfig],
    process_group: dist.ProcessGroup | None,
    device: Device,
) -> Collection:
    """Our collection of these tables, with the kind and the options of one of TorchRec's."""
    if hasattr(collection, "embedding_bags"):
        weighted = collection.is_weighted()
        return EmbeddingBagCollection(tables, weighted, process_group, device=device)
    return EmbeddingCollection(tables, collection.need_indices(), process_group, device=device)
