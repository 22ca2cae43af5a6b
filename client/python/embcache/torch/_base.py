"""What all modules share: their proxies, their device and dtype, and their state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import embcache

from ._bags import Bags
from ._lookup import Source, Unsharded, fetch
from ._marker import make_marker, marker_mismatch
from ._proxy import Proxy, proxy_for
from ._ranks import Ranks
from ._sharding import Sharded

Function = TypeVar("Function", bound=Callable[..., Any])
Device = torch.device | str | int | None

_NO_WEIGHT = (
    "a cached module has no weight tensor: its rows are in the daemon. Use table.read() and "
    "table.write(), and tie two modules by giving them the same table"
)


def eager(function: Function) -> Function:
    """Makes torch.compile() leave a call to the daemon out of its graphs."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class CachedModule(nn.Module):
    def __init__(
        self,
        tables: Mapping[str, embcache.Table],
        process_group: dist.ProcessGroup | None,
        device: Device,
        dtype: torch.dtype | None,
        frozen: bool = False,
    ) -> None:
        """``tables`` is by the name that each one's proxy gets as a parameter."""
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
            name: proxy_for(table, self._ranks, frozen=frozen) for name, table in tables.items()
        }
        for name, proxy in self._proxies.items():
            self.register_parameter(name, proxy)
        self._produce(torch.empty(0, device=device, dtype=dtype))

    def _produce(self, example: torch.Tensor) -> None:
        """From now on, outputs have the example's device and dtype."""
        if not example.is_floating_point() or example.is_meta:
            raise embcache.InvalidError(
                f"a cached module cannot give {example.dtype} outputs on {example.device}"
            )
        self.device, self.dtype = example.device, example.dtype
        for proxy in self._proxies.values():
            proxy.move(self.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # half() and its like change the outputs. Proxies stay fp32, and rows as they were declared.
        self._produce(fn(torch.empty(0, device=self.device, dtype=self.dtype)))
        return self

    def _fetch(self, features: Sequence[Bags]) -> list[torch.Tensor]:
        if any(self._parameters.get(name) is not proxy for name, proxy in self._proxies.items()):
            raise embcache.InvalidError(
                "the parameter that stands for a table was replaced, as FSDP and functional_call "
                "do; have them ignore the cached modules"
            )
        wrapper = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        if wrapper is not None and torch.is_grad_enabled():
            self._check_replicas(wrapper)
        outputs = fetch(self._source, features, self.device)
        return outputs if self.dtype == torch.float32 else [out.to(self.dtype) for out in outputs]

    def _check_replicas(self, wrapper: DistributedDataParallel) -> None:
        replicas = wrapper.process_group.size()
        if replicas != self._ranks.size and any(p.requires_grad for p in self._proxies.values()):
            raise embcache.InvalidError(
                f"DistributedDataParallel has {replicas} ranks, but this module's rows are spread "
                f"over {self._ranks.size}, so gradients would not be averaged; give the module "
                "the same process_group, such as torch.distributed.group.WORLD"
            )
        if self._ranks.size > 1 and wrapper._join_config.enable:
            raise embcache.InvalidError(
                "a rank that has joined would no longer serve its rows; in place of join(), give "
                "empty batches to the ranks that run out"
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, proxy in self._proxies.items():
            destination[prefix + name] = make_marker(proxy)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if any(key.startswith(prefix) and key.endswith("weight") for key in state_dict):
            weights = [key for key in state_dict if key.startswith(prefix)]
            raise embcache.InvalidError(
                f"this state holds the rows themselves, in {weights}; take them out of it, and "
                "give them to from_pretrained() or table.write()"
            )
        ours = {prefix + name: proxy for name, proxy in self._proxies.items()}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in ours]
        for key, proxy in ours.items():
            if key not in state_dict:
                missing_keys.append(key)
            elif mismatch := marker_mismatch(proxy, state_dict[key]):
                raise embcache.ConflictError(mismatch)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise embcache.InvalidError(_NO_WEIGHT)
        super().register_parameter(name, param)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise embcache.InvalidError("use DistributedDataParallel in place of nn.DataParallel")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        next(iter(self._proxies.values())).__reduce_ex__(protocol)


def proxies_in(module: nn.Module) -> list[Proxy]:
    return [parameter for parameter in module.parameters() if isinstance(parameter, Proxy)]
