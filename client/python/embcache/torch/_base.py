"""What all modules share: their proxies, their device and dtype, and their state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import embcache
from embcache._arguments import integers
from embcache._table import Alterations, checked_alterations

from ._bags import Bags
from ._lookup import Source, Unsharded, fetch
from ._marker import MARKER_SHAPE, check_marker, read_marker
from ._proxy import Proxy, Unbound, proxy_for
from ._ranks import Ranks
from ._sharding import Sharded
from ._shards import check_shards, claim_shard
from ._snapshots import Snapshots, save_marker
from ._tracing import refuse_tracer

Device = torch.device | str | int | None

_NO_WEIGHT = (
    "a cached module has no weight tensor: its rows are in the daemon. Use table.read() and "
    "table.write(), and tie two modules by giving them the same table"
)


class CachedModule(nn.Module):
    def __init__(
        self,
        tables: Mapping[str, embcache.Table],
        process_group: dist.ProcessGroup | None,
        device: Device,
        dtype: torch.dtype | None,
        frozen: bool = False,
        owners: Mapping[str, int | None] | None = None,
    ) -> None:
        """``tables`` and ``owners`` are by the name that each one's proxy gets as a parameter."""
        super().__init__()
        for table in tables.values():
            if not isinstance(table, embcache.Table):
                raise embcache.InvalidError(
                    f"expected a table, as client.table(name, dim=..., optimizer=...) returns "
                    f"it, not {type(table).__name__}"
                )
        if len({id(table.client) for table in tables.values()}) != 1:
            raise embcache.InvalidError("a module needs one or more tables, all of one client")
        self._ranks = Ranks(process_group)
        self._source: Source = (
            Sharded(self._ranks, list(tables.values())) if self._ranks.size > 1 else Unsharded()
        )
        self._proxies = {
            name: proxy_for(table, self._ranks, (owners or {}).get(name), frozen=frozen)
            for name, table in tables.items()
        }
        self._parameters.update(self._proxies)
        self._former_names: dict[
            str, str
        ] = {}  # in states that embcache 0.1 saved, by today's name
        self._snapshots: Snapshots | None = None
        self._after_backward: Callable[[], None] | None = None
        self._shards_checked = False
        self._lost_table: str | None = None
        claim_shard(list(self._proxies.values()))
        self._produce(torch.empty(0, device=device, dtype=dtype))

    def _produce(self, example: torch.Tensor) -> None:
        """From now on, outputs have the example's device and dtype."""
        if not example.is_floating_point():
            raise embcache.InvalidError(f"a cached module cannot give {example.dtype} outputs")
        self.device, self.dtype = example.device, example.dtype
        self._ranks.note_device(self.device)
        for name, proxy in self._proxies.items():
            if not example.is_meta:
                proxy.move(self.device)
                self._bind(name)
            elif self._parameters[name] is proxy:
                self._parameters[name] = Unbound.of(proxy, MARKER_SHAPE)

    def _bind(self, name: str) -> None:
        if isinstance(unbound := self._parameters[name], Unbound):
            self._proxies[name].requires_grad_(unbound.requires_grad)
            self._parameters[name] = self._proxies[name]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # half() and its like change the outputs. Proxies stay fp32, and rows as they were declared.
        self._produce(fn(torch.empty(0, device=self.device, dtype=self.dtype)))
        return self

    def reset_parameters(self) -> None:
        """Binds a module whose parameters were put on a device for it. No row changes."""
        placed = next(iter(self._parameters.values()))
        if self.device.type == "meta" and placed is not None and not placed.is_meta:
            self._parameters.update(self._proxies)
            self.to_empty(device=placed.device)

    def _check_shards(self) -> None:
        """Not when the module is made, since a restore may yet replace what the model holds."""
        if not self._shards_checked:
            check_shards(list(self._proxies.values()))
            self._shards_checked = True

    def _prefetch(self, features: Sequence[Bags]) -> None:
        self._check_shards()
        self._source.prefetch(features)

    def _fetch(self, features: Sequence[Bags]) -> list[torch.Tensor]:
        if self.device.type == "meta":
            raise embcache.InvalidError(
                "this module is on the meta device; call to_empty(device=...) on it first"
            )
        if self._lost_table is not None:
            raise embcache.ConflictError(
                f'table "{self._lost_table}" has since been given to another module of the same '
                "name. Give each model a client with a model name of its own, or convert them in "
                "one call, as in convert(nn.ModuleDict({...}), client)"
            )
        if any(self._parameters.get(name) is not proxy for name, proxy in self._proxies.items()):
            raise embcache.InvalidError(
                "the parameter that stands for a table was replaced, as FSDP and functional_call "
                "do; have them ignore the cached modules"
            )
        wrapper = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        if wrapper is not None and torch.is_grad_enabled():
            self._check_replicas(wrapper)
        self._check_shards()
        outputs = fetch(self._source, features, self.device, self._after_backward)
        return outputs if self.dtype == torch.float32 else [out.to(self.dtype) for out in outputs]

    def _delete(self, proxy: Proxy, keys: Any) -> None:
        self._check_shards()
        ranks = self._ranks
        given = ranks.together(lambda: integers(keys, "keys").view(np.int64))
        every = np.concatenate(ranks.gather(given))
        ranks.together(lambda: proxy.table.delete(every[proxy.owns(every)]))

    def _alter(self, proxies: Sequence[Proxy], changes: Alterations) -> None:
        ranks = self._ranks
        values = ranks.gather(ranks.together(lambda: checked_alterations(changes)))
        if any(other != values[0] for other in values):
            raise embcache.ConflictError(f"the ranks ask for different alterations: {values}")

        def alter() -> None:
            for proxy in proxies:
                proxy.table.alter(**changes)

        ranks.together(alter)

    def _check_replicas(self, wrapper: DistributedDataParallel) -> None:
        replicas = wrapper.process_group.size()
        if replicas != self._ranks.size and any(p.requires_grad for p in self._proxies.values()):
            raise embcache.InvalidError(
                f"DistributedDataParallel has {replicas} ranks, but this module's rows are spread "
                f"over {self._ranks.size}, so gradients would not be averaged; give the module "
                "the same process_group, such as torch.distributed.group.WORLD, or call convert() "
                "once that group exists"
            )
        if self._ranks.size > 1 and wrapper._join_config.enable:
            raise embcache.InvalidError(
                "a rank that has joined would no longer serve its rows; in place of join(), give "
                "empty batches to the ranks that run out"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, proxy in self._proxies.items():
            if self.device.type == "meta":
                unbound = torch.empty(MARKER_SHAPE, dtype=torch.int64, device="meta")
                destination[prefix + name] = unbound
            else:
                save_marker(proxy, self._snapshots, destination, prefix + name)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {
            key.removeprefix(prefix): entry
            for key, entry in state_dict.items()
            if key.startswith(prefix)
        }
        if weights := [prefix + name for name in given if name.endswith("weight")]:
            raise embcache.InvalidError(
                f"this state holds the rows themselves, in {weights}; take them out of it, and "
                "give them to from_pretrained(), warm_start() or table.write(), or load the state "
                "before convert()"
            )
        for name in self._proxies:
            key = name if name in given else self._former_names.get(name)
            if key in given:
                self._load(name, given.pop(key), local_metadata.get("assign_to_params_buffers"))
            else:
                missing_keys.append(prefix + name)
        unexpected_keys += [prefix + name for name in given]

    def _load(self, name: str, entry: Any, bind: bool | None) -> None:
        proxy, marker = self._proxies[name], read_marker(entry)
        if marker is None:
            raise embcache.ConflictError(
                f'the entry for table "{proxy.table.name}" was not written by state_dict()'
            )
        reads_snapshot = proxy.table.client.snapshot_name is not None
        if marker.snapshot is not None and self._snapshots is not None and not reads_snapshot:
            self._snapshots.restore(marker.snapshot)
            proxy.grad = None
            proxy.table = proxy.table.client.open_table(proxy.table.name)
        self._shards_checked = False
        check_marker(proxy, marker)
        proxy.mismatch = None
        if bind:
            self._assign(name, entry.device)

    def _assign(self, name: str, device: torch.device) -> None:
        """Binds one parameter, and with the last of them the module."""
        self._bind(name)
        if self.device.type == "meta" and not any(p.is_meta for p in self.parameters()):
            self.to_empty(device=device)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        if name.startswith("rows_"):
            renamed = (new for new, former in self._former_names.items() if former == name)
            name = next(renamed, name)
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise embcache.InvalidError(_NO_WEIGHT)
        unbound = isinstance(self._parameters.get(name), Unbound)
        if not unbound or param is None or param.is_meta:
            super().register_parameter(name, param)
        # Loaders of models on the meta device assign each entry, or else an empty tensor.
        elif param.is_floating_point():
            self._assign(name, param.device)
        else:
            self._load(name, param, bind=True)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_tracer("torch.jit.script")

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise embcache.InvalidError("use DistributedDataParallel in place of nn.DataParallel")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        next(iter(self._proxies.values())).__reduce_ex__(protocol)


def cached_modules(model: nn.Module) -> list[tuple[str, CachedModule]]:
    """Each with its path in the model, once for every path that leads to it."""
    modules = model.named_modules(remove_duplicate=False)
    return [(path, module) for path, module in modules if isinstance(module, CachedModule)]


def proxies_in(model: nn.Module) -> list[Proxy]:
    found = (p.proxy if isinstance(p, Unbound) else p for p in model.parameters())
    return list({id(p): p for p in found if isinstance(p, Proxy)}.values())


def proxies_of_one_model(model: nn.Module, caller: str) -> list[Proxy]:
    proxies = proxies_in(model)
    if len({(id(p.table.client), id(p.ranks.group)) for p in proxies}) != 1:
        raise embcache.InvalidError(
            f"{caller} needs a model with cached modules, all of one client and process_group"
        )
    return proxies


def snapshot_on_save(model: nn.Module, keep: int = 3) -> None:
    """Makes ``state_dict()`` take a snapshot of the rows, and ``load_state_dict()`` restore it.

    The last ``keep`` snapshots are kept. All ranks call this, and all load; one may save alone.
    """
    if keep < 1:
        raise embcache.InvalidError(f"keep must be 1 or more, not {keep}")
    proxies = proxies_of_one_model(model, "snapshot_on_save()")
    modules = [module for _, module in cached_modules(model)]
    snapshots = modules[0]._snapshots or Snapshots(proxies[0].table.client, proxies[0].ranks, keep)
    snapshots.keep, snapshots.proxies = keep, proxies
    for module in modules:
        module._snapshots = snapshots
    for proxy in proxies:
        proxy.before_step = snapshots.before_step
