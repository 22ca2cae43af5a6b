"""Several optimizers as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

import embcache

from ._optimizer import Optimizer, is_table_group
from ._tracing import eager

# Once any parameter has a state, torch.distributed.checkpoint wants one for each.
_NO_STATE = {"stateless": True}


class Combined(torch.optim.Optimizer):
    """One optimizer made of several, for frameworks that take only one.

    Its parameter groups are theirs, in order, so schedulers, ``GradScaler`` and clipping reach all
    parameters. ``optimizers`` has the parts.
    """

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        if not optimizers or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
            raise embcache.InvalidError("Combined takes one or more optimizers, as arguments")
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise embcache.InvalidError("LBFGS runs its closure many times, and Combined only once")
        self.optimizers = optimizers
        parameters = [id(p) for group in self.param_groups for p in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise embcache.InvalidError(
                "a parameter is in two of these optimizers; give the dense one "
                "embcache.torch.dense_parameters(model)"
            )
        # Schedulers look here for what they may set in every group.
        first, *others = (optimizer.defaults for optimizer in optimizers)
        shared = {name: value for name, value in first.items() if all(name in o for o in others)}
        # This sets up the hooks. The base's __init__() would also make groups of its own.
        self.__setstate__({"defaults": shared})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Mapping[torch.Tensor, Any]:  # type: ignore[override]
        """A view, which is empty until every part has some, so that a loader makes a template."""
        ready = all(optimizer.state or _is_stateless(optimizer) for optimizer in self.optimizers)
        parts = self.optimizers if ready else ()
        return MappingProxyType({p: state for part in parts for p, state in part.state.items()})

    def __repr__(self) -> str:
        return f"Combined({', '.join(map(repr, self.optimizers))})"

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise embcache.InvalidError(
            "Combined cannot tell which optimizer a new group is for; add it to one of .optimizers"
        )

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Tables go first, since they may refuse a step, and then nothing must have changed.
        for optimizer in sorted(self.optimizers, key=lambda o: not isinstance(o, Optimizer)):
            if not _only_makes_state(optimizer):
                optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In the form of any torch optimizer's, with the parameters numbered throughout."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        state: dict[int, Any] = {}
        groups: list[dict[str, Any]] = []
        for optimizer in self.optimizers:
            own, first = optimizer.state_dict(), sum(len(group["params"]) for group in groups)
            if _is_stateless(optimizer):
                indices = (index for group in own["param_groups"] for index in group["params"])
                state |= {first + index: dict(_NO_STATE) for index in indices}
            state |= {first + index: values for index, values in own["state"].items()}
            groups += [
                {**group, "params": [first + index for index in group["params"]]}
                for group in own["param_groups"]
            ]
        whole: dict[str, Any] = {"state": state, "param_groups": groups}
        for after in self._optimizer_state_dict_post_hooks.values():
            whole = after(self, whole) or whole
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        saved = list(state_dict["param_groups"])
        if _outline(saved) != _outline(self.param_groups):
            raise embcache.InvalidError(
                f"this state has groups of {_outline(saved)}, and the optimizer has "
                f"{_outline(self.param_groups)}. If it is from before the tables were cached, "
                "embcache.torch.warm_start() takes their part of it"
            )
        for optimizer in self.optimizers:
            count = len(optimizer.param_groups)
            groups, saved = saved[:count], saved[count:]
            keys = {key for group in groups for key in group["params"]}
            state = {
                key: values
                for key, values in state_dict["state"].items()
                if key in keys and values.keys() != _NO_STATE.keys()
            }
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)


def _outline(groups: list[dict[str, Any]]) -> list[str]:
    return [f"{len(g['params'])} {'tables' if is_table_group(g) else 'tensors'}" for g in groups]


def _is_stateless(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return isinstance(optimizer, torch.optim.SGD) and not any(g["momentum"] for g in groups)


def _only_makes_state(optimizer: torch.optim.Optimizer) -> bool:
    """torch.distributed.checkpoint steps with lr 0 and zero gradients; tables skip that."""
    if not isinstance(optimizer, Optimizer) or any(g["lr"] for g in optimizer.param_groups):
        return False
    return not any(proxy.pending and proxy.pending.terms for proxy in optimizer._proxies())
