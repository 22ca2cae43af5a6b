"""Many features in one request, with TorchRec's types where the caller uses them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import embcache

from ._bags import Bags, check_offsets, check_weights, integers, read_bags, running_total
from ._base import CachedModule, Device, eager
from ._proxy import Proxy
from ._ranks import Integers

Self = TypeVar("Self", bound="_Collection")


@dataclass
class TableConfig:
    """A table and the features that use it; by default, the one feature of the table's name."""

    table: embcache.Table
    feature_names: Sequence[str] = ()
    pooling: str = "sum"

    def __post_init__(self) -> None:
        if not isinstance(self.table, embcache.Table):
            raise embcache.InvalidError(
                f"expected a table, not {type(self.table).__name__}; "
                "from_torchrec() takes TorchRec's configs"
            )
        if self.pooling not in ("sum", "mean"):
            raise embcache.InvalidError(f'pooling must be "sum" or "mean", not {self.pooling!r}')
        names = [self.feature_names] if isinstance(self.feature_names, str) else self.feature_names
        self.feature_names = list(names) or [self.table.name]

    @property
    def name(self) -> str:
        return self.table.name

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


class _Jagged:
    """A KeyedJaggedTensor, copied to the host once and cut up by feature."""

    def __init__(self, tensor: Any) -> None:
        if not hasattr(tensor, "stride_per_key"):
            raise embcache.InvalidError(
                f"features must be a dict or a KeyedJaggedTensor, not {type(tensor).__name__}"
            )
        self._keys = integers(tensor.values(), "keys")
        self._offsets = running_total(integers(tensor.lengths(), "lengths"))
        check_offsets(self._offsets, len(self._keys), "KeyedJaggedTensor")
        self.bags: dict[str, slice] = {}
        start = 0
        for name, stride in zip(tensor.keys(), tensor.stride_per_key(), strict=True):
            self.bags[name] = slice(start, start + stride)
            start += stride

    def span(self, name: str) -> slice:
        bags = _find(self.bags, name)
        return slice(int(self._offsets[bags.start]), int(self._offsets[bags.stop]))

    def keys(self, name: str) -> Integers:
        return self._keys[self.span(name)]

    def offsets(self, name: str) -> Integers:
        bags = _find(self.bags, name)
        offsets: Integers = self._offsets[bags.start : bags.stop + 1] - self._offsets[bags.start]
        return offsets


def _find(features: Mapping[str, Any], name: str) -> Any:
    if name not in features:
        raise embcache.InvalidError(f'the batch has no feature "{name}", only {list(features)}')
    return features[name]


def _initial_values(config: Any) -> dict[str, Any]:
    """The arguments of client.table() that draw from the distribution of a TorchRec config."""
    function = config.init_fn
    if isinstance(function, functools.partial) and function.func is torch.nn.init.uniform_:
        low, high = function.keywords.get("a"), function.keywords.get("b")
        if high is not None and low == -high:
            return {"init": "uniform", "init_scale": high}
    raise embcache.InvalidError(
        f'table "{config.name}" is not initialised uniformly around 0; pass init and init_scale'
    )


class _Collection(CachedModule):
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
        named = {f"rows_{index}": config.table for index, config in enumerate(configs)}
        super().__init__(named, process_group, device, dtype)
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
        tables = []
        for config in configs:
            declared = {"dim": config.embedding_dim, "dtype": config.data_type.value.lower()}
            if "init" not in table_options:
                declared.update(_initial_values(config))
            table = client.table(config.name, **{**declared, **table_options})
            pooling = config.pooling.value.lower() if hasattr(config, "pooling") else "sum"
            tables.append(TableConfig(table, config.feature_names, pooling))
        return cls(tables, **options)

    @property
    def tables(self) -> dict[str, embcache.Table]:
        return {proxy.table.name: proxy.table for proxy in self._proxies.values()}

    def _read(self, features: Any) -> Iterator[Bags]:
        raise NotImplementedError

    def _look_up(self, features: Any) -> dict[str, torch.Tensor]:
        outputs = self._fetch(list(self._read(features)))
        return {f.output_name: output for f, output in zip(self._features, outputs, strict=True)}

    @eager
    def prefetch(self, features: Any) -> None:
        """Names the argument of a coming forward(). It changes speed and nothing else."""
        self._source.prefetch(list(self._read(features)))

    def extra_repr(self) -> str:
        return f"{len(self._configs)} tables, {len(self._features)} features"


class EmbeddingBagCollection(_Collection):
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
                given = _find(features, f.name)
                parts = given if isinstance(given, tuple | list) else (given,)
                if not 1 <= len(parts) <= 3:
                    raise embcache.InvalidError(
                        f'"{f.name}" must be keys, or (keys, offsets, per_sample_weights)'
                    )
                yield read_bags(f.proxy, f.pooling, *parts, include_last_offset=last, name=f.name)
            return
        jagged = _Jagged(features)
        for f in self._features:
            weights = None
            if self._is_weighted:
                check_weights(features.weights(), features.values(), f.pooling)
                weights = features.weights()[jagged.span(f.name)]
            yield Bags(f.proxy, jagged.keys(f.name), jagged.offsets(f.name), f.pooling, weights)

    @eager
    def forward(self, features: Any) -> Any:
        outputs = self._look_up(features)
        if isinstance(features, Mapping):
            return outputs
        from torchrec.sparse.jagged_tensor import KeyedTensor

        pooled = list(outputs.values())
        if (inverse := features.inverse_indices_or_none()) is not None:
            indices = dict(zip(inverse[0], inverse[1].to(self.device), strict=True))
            pooled = [out[indices[f.name]] for f, out in zip(self._features, pooled, strict=True)]
        widths = [output.shape[1] for output in pooled]
        return KeyedTensor(list(outputs), widths, torch.cat(pooled, dim=1))


class EmbeddingCollection(_Collection):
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
                yield Bags(f.proxy, integers(_find(features, f.name), f'"{f.name}"'))
        else:
            jagged = _Jagged(features)
            for f in self._features:
                yield Bags(f.proxy, jagged.keys(f.name))

    @eager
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
