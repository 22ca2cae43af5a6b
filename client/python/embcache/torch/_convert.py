"""Replacing the embedding modules of a model with cached ones."""

from __future__ import annotations

import collections
import enum
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

import embcache

from ._base import CachedModule
from ._collections import cached_like, copy_options, declare_config, torchrec_tables
from ._modules import Embedding, EmbeddingBag, check_torch_options
from ._pretrained import adopt_weights, take_over_tables
from ._proxy import Proxy

Model = TypeVar("Model", bound=nn.Module)

_UNMATCHED = ("max_norm", "scale_grad_by_freq")
_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook"),
)


class _Default(enum.Enum):
    WORLD = "all ranks, if there is a process group"


def convert(
    model: Model,
    client: embcache.Client,
    optimizer: str = "adagrad",
    min_rows: int = 0,
    *,
    process_group: dist.ProcessGroup | None | _Default = _Default.WORLD,
    **table_options: Any,
) -> Model:
    """Replaces each embedding module that has ``min_rows`` rows or more, and returns the model.

    A table is named after its module's path, or after its TorchRec config. It gets the module's
    weights unless it has been trained. ``table_options`` go to ``client.table()``. Once
    ``torch.distributed`` is initialised, all ranks call this, and the rows are spread over them.
    """
    if isinstance(process_group, _Default):
        process_group = dist.group.WORLD if dist.is_initialized() else None
    chosen = _choose(model, min_rows)
    converter = _Converter(client, {"optimizer": optimizer, **table_options}, process_group)
    replacements = {module: converter.replacement(paths[0], module) for module, paths in chosen}
    take_over_tables(replacements.values())
    for module, paths in chosen:
        for path in paths:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replacements[module])
    return model


def _kinds() -> tuple[type[nn.Module], ...]:
    """A model cannot hold TorchRec's collections unless that has been imported."""
    kinds: tuple[type[nn.Module], ...] = nn.Embedding, nn.EmbeddingBag
    if torchrec := sys.modules.get("torchrec"):
        kinds += torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection
    return kinds


def _candidates(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, _kinds()):
        yield path, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _candidates(child, f"{path}.{name}" if path else name)


def _weights(module: nn.Module) -> list[nn.Parameter]:
    parts = module.modules()
    return [part.weight for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag)]  # type: ignore[misc]


def _is_plain(module: nn.Module) -> bool:
    """Whether it computes what its base class does, from its weights alone."""
    forwards = [kind.forward for kind in _kinds()]
    weights, parameters = _weights(module), list(module.parameters())
    return type(module).forward in forwards and {*map(id, weights)} == {*map(id, parameters)}


def _choose(model: nn.Module, min_rows: int) -> list[tuple[nn.Module, list[str]]]:
    """The modules to replace, each with all its paths. Raises before anything has changed."""
    found: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for path, module in _candidates(model, ""):
        if sum(map(len, _weights(module))) >= min_rows:
            found[module].append(path)
    if model in found:
        raise embcache.InvalidError(
            "convert() replaces the modules inside a model; put this one in an nn.Sequential"
        )
    chosen = {module: paths for module, paths in found.items() if _is_plain(module)}
    while True:  # a weight that stays in torch keeps there all the modules that are tied to it
        inside = {part for module in chosen for part in module.modules()}
        staying = {p for m in model.modules() if m not in inside for p in m.parameters(False)}
        tied = [module for module in chosen if not staying.isdisjoint(module.parameters())]
        if not tied:
            break
        chosen = {module: paths for module, paths in chosen.items() if module not in tied}
    for module, paths in chosen.items():
        options = {name: value for name, value in vars(module).items() if name in _UNMATCHED}
        check_torch_options(paths[0], options)
        if any(type(weight) is not nn.Parameter for weight in _weights(module)):
            raise embcache.InvalidError(
                f"the weight of {paths[0]} is not a plain parameter; call convert() before the "
                "model is sharded or quantised"
            )
        if any(w._backward_hooks or w._post_accumulate_grad_hooks for w in _weights(module)):
            raise embcache.InvalidError(
                f"the weight of {paths[0]} has a hook, which cannot see the gradient of a table; "
                "register it on the module's output"
            )
    if left := [paths[0] for module, paths in found.items() if module not in chosen]:
        warnings.warn(
            f"convert() leaves {left} in torch: each has a forward() or parameters of its own, or "
            "shares its weight with a module that needs all of it, such as an output layer",
            stacklevel=3,
        )
    return list(chosen.items())


@dataclass
class _Converter:
    client: embcache.Client
    table_options: Mapping[str, Any]
    process_group: dist.ProcessGroup | None
    tables: dict[nn.Parameter, embcache.Table] = field(default_factory=dict)
    proxies: dict[nn.Parameter, Proxy] = field(default_factory=dict)

    def replacement(self, path: str, old: nn.Module) -> CachedModule:
        weights = _weights(old)
        if isinstance(old, nn.Embedding | nn.EmbeddingBag):
            new: CachedModule = self._single(path, old)
        else:
            new = self._collection(path, old)
        for (name, proxy), weight in zip(new._proxies.items(), weights, strict=True):
            if weight not in self.proxies:
                adopt_weights(self.proxies.setdefault(weight, proxy), weight)
            elif proxy is not self.proxies[weight]:  # frozen modules do not share by themselves
                new._parameters[name] = new._proxies[name] = self.proxies[weight]
                new._produce(weight.new_empty(0, dtype=new.dtype))
            new.get_parameter(name).requires_grad_(weight.requires_grad)
        for hooks in _HOOKS:
            setattr(new, hooks, getattr(old, hooks))
        return new.train(old.training)

    def _free_name(self, name: str, path: str) -> str:
        taken = any(table.name == name for table in self.tables.values())
        return f"{path}.{name}" if taken else name

    def _single(self, path: str, old: nn.Embedding | nn.EmbeddingBag) -> Embedding | EmbeddingBag:
        weight: Any = old.weight
        if weight not in self.tables:
            initial = {} if "init" in self.table_options else {"init": "normal", "init_scale": 1.0}
            self.tables[weight] = self.client.table(
                self._free_name(path, path), old.embedding_dim, **{**initial, **self.table_options}
            )
        options: dict[str, Any] = {
            "process_group": self.process_group,
            "padding_idx": old.padding_idx,
            "device": weight.device,
            "dtype": weight.dtype,
            "_freeze": not weight.requires_grad,
        }
        if isinstance(old, nn.EmbeddingBag):
            options |= {"mode": old.mode, "include_last_offset": old.include_last_offset}
        kind = EmbeddingBag if isinstance(old, nn.EmbeddingBag) else Embedding
        new: Embedding | EmbeddingBag = kind(self.tables[weight], **options)
        new.num_embeddings = old.num_embeddings  # type: ignore[assignment]
        if not weight.is_meta:
            new._check_padding(weight)
        return new

    def _collection(self, path: str, old: nn.Module) -> CachedModule:
        tables = []
        for config, weight in torchrec_tables(old):
            tied = self.tables.get(weight)
            if tied is None:
                name = self._free_name(config.name, path)
                options = copy_options(config, weight, self.table_options)
            else:
                name, options = tied.name, asdict(tied.spec)
            tables.append(declare_config(self.client, config, name, options))
            self.tables[weight] = tables[-1].table
        return cached_like(old, tables, self.process_group, _weights(old)[0].device)
