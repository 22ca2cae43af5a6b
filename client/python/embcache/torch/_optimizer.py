"""The optimizer of cached tables, and what keeps their proxies out of other optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import embcache

from ._base import proxies_in
from ._gradient import apply_gradients
from ._marker import check_step
from ._proxy import Proxy, Unbound, check_untouched, trainable_proxies
from ._tracing import eager

Trainable = nn.Module | torch.Tensor | Iterable[nn.Module | torch.Tensor]

_NUMBERS = ("lr", "eps", "weight_decay", "lr_decay", "grad_scale", "max_gradient", "max_norm")
_FTRL_NUMBERS = ("l1", "l2", "ftrl_beta")

# Options of torch's optimizers that would change the result, and that tables do not have.
_TORCH_ONLY = (
    *("momentum", "dampening", "nesterov", "amsgrad", "maximize", "differentiable"),
    *("initial_accumulator_value", "decoupled_weight_decay"),
)

# A table that has had no step by so many of other optimizers has probably been forgotten.
_STEPS_BEFORE_WARNING = 5


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """``model.parameters()`` without those that stand for tables: what a torch optimizer takes."""
    return (p for p in model.parameters() if not isinstance(p, Proxy | Unbound))


def _listed(items: Any) -> list[Any]:
    if isinstance(items, set):
        raise embcache.InvalidError("give modules in a list: a set's order changes between runs")
    return [items] if isinstance(items, nn.Module | torch.Tensor | Mapping) else list(items)


def clip_grad_norm_(
    parameters: Trainable,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """``torch.nn.utils.clip_grad_norm_`` over dense and cached parameters, or over modules.

    A table counts with the gradients summed by row, and over all ranks. Returns the total norm.
    """
    unique = {
        id(parameter): parameter
        for item in _listed(parameters)
        for parameter in (item.parameters() if isinstance(item, nn.Module) else [item])
    }
    sharded = [p for p in unique.values() if isinstance(p, DTensor) and p.grad is not None]
    plain = [p for p in unique.values() if not isinstance(p, DTensor)]
    if not sharded:
        return nn.utils.clip_grad_norm_(plain, max_norm, norm_type, error_if_nonfinite, foreach)
    # Torch cannot take one norm over both kinds, as a model under FSDP2 has.
    norms = [
        nn.utils.get_total_norm([p.grad for p in kind if p.grad is not None], norm_type)
        for kind in (sharded, plain)
    ]
    whole = cast(DTensor, norms[0]).full_tensor()
    total = nn.utils.get_total_norm([whole, norms[1].to(whole)], norm_type, error_if_nonfinite)
    for kind in (sharded, plain):
        nn.utils.clip_grads_with_norm_(kind, max_norm, total, foreach)
    return total


class Optimizer(torch.optim.Optimizer):
    """Updates the rows of cached modules, each table by the optimizer that it was declared with.

    ``params`` is modules (a whole model will do: its cached modules are found) or parameter
    groups, whose "params" are modules. Rows change in ``step()`` alone. docs/optimizers.md defines
    the hyperparameters; ``eps=None`` is each optimizer's own default.
    """

    def __init__(
        self,
        params: Trainable | Iterable[dict[str, Any]],
        lr: float | torch.Tensor,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float = 0.0,
        decay_mode: str = "decoupled",
        lr_decay: float = 0.0,
        grad_scale: float = 1.0,
        max_gradient: float | None = None,
        max_norm: float | None = None,
        bias_correction: bool = True,
        l1: float | None = None,
        l2: float | None = None,
        ftrl_beta: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decay_mode": decay_mode,
            "lr_decay": lr_decay,
            "grad_scale": grad_scale,
            "max_gradient": max_gradient,
            "max_norm": max_norm,
            "bias_correction": bias_correction,
        }
        # Only where given: torch.distributed.checkpoint refuses a state that lacks a key of ours.
        ftrl = zip(_FTRL_NUMBERS, (l1, l2, ftrl_beta))
        defaults |= {name: value for name, value in ftrl if value is not None}
        self._betas = betas
        self._loaded_steps: list[tuple[Proxy, int]] = []  # yet to be compared with the tables'
        items = _listed(params)
        grouped = bool(items) and all(isinstance(item, Mapping) for item in items)
        super().__init__(items if grouped else [{"params": items}], defaults)
        # Schedulers that cycle momentum look for "betas" here, and rightly refuse without it.
        if not all(proxy.table._traits.has_betas for proxy in self._proxies()):
            del self.defaults["betas"]

    def _proxies(self) -> list[Proxy]:
        return [proxy for group in self.param_groups for proxy in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        found: dict[int, Proxy] = {}
        for item in _listed(param_group["params"]):
            item = item.proxy if isinstance(item, Unbound) else item
            proxies = proxies_in(item) if isinstance(item, nn.Module) else [item]
            if not proxies or not isinstance(proxies[0], Proxy):
                raise embcache.InvalidError(
                    f"embcache.torch.Optimizer updates cached tables alone, and was given a "
                    f"{type(item).__name__} without one. Pass it the model, and give "
                    "dense_parameters(model) to a torch optimizer"
                )
            found.update((id(proxy), proxy) for proxy in proxies)
        if not found:
            raise embcache.InvalidError("a parameter group needs at least one cached module")
        tables = set()
        for proxy in [*self._proxies(), *found.values()]:
            table = (id(proxy.table.client), proxy.table.name)
            if table in tables:
                raise embcache.InvalidError(
                    f'table "{proxy.table.name}" is updated once a step, so its modules must be in '
                    "one parameter group, with one process_group, and frozen alike"
                )
            tables.add(table)
        group = {"betas": self._betas, **self.defaults, **param_group}
        group["params"] = list(found.values())
        _hyperparameters(group)
        super().add_param_group(group)
        # With no state, torch.distributed.checkpoint would make a step to create some.
        self.state.update((proxy, {"step": 0}) for proxy in found.values())

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        proxies = self._proxies()
        check_untouched(proxies)
        self._check_loaded_steps()
        for proxy in proxies:
            proxy.passed_over = None
            if proxy.before_step is not None:
                proxy.before_step()
            if proxy.mismatch is not None:
                mismatch, proxy.mismatch = proxy.mismatch, None
                warnings.warn(f'table "{proxy.table.name}" {mismatch}', stacklevel=2)
        steps = []
        for group in self.param_groups:
            options = _hyperparameters(group)
            steps += [(p.pending, options) for p in group["params"] if p.pending is not None]
        apply_gradients(steps)
        return loss

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        for proxy in self._proxies():
            if set_to_none:
                proxy.grad = None
            elif proxy.pending is not None:
                proxy.pending.zero()

    def state_dict(self) -> dict[str, Any]:
        """The hyperparameters and step counts. The rest of the state is in the rows."""
        for proxy in self._proxies():
            self.state[proxy] = {"step": proxy.table.step}
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raises unless the tables are at the steps where this state was saved.

        After ``snapshot_on_save()`` the model may be loaded later, so it is ``step()`` that raises.
        """
        _check_is_ours(state_dict)
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        self._loaded_steps = [
            (proxy, int(state_dict["state"][index]["step"]))
            for proxy, index in zip(self._proxies(), saved, strict=False)
            if index in state_dict["state"]  # torch.distributed.checkpoint omits frozen tables
        ]
        if all(proxy.before_step is None for proxy in self._proxies()):
            self._check_loaded_steps()
        super().load_state_dict(state_dict)

    def _check_loaded_steps(self) -> None:
        loaded, self._loaded_steps = self._loaded_steps, []
        for proxy, step in loaded:
            check_step(proxy, step)


def is_table_group(group: Mapping[str, Any]) -> bool:
    """Whether a parameter group is an Optimizer's, which a wrapper lists among its own."""
    return "decay_mode" in group


def _check_is_ours(state_dict: Mapping[str, Any]) -> None:
    foreign = sorted({name for state in state_dict["state"].values() for name in state} - {"step"})
    if foreign or not all(map(is_table_group, state_dict.get("param_groups", [{}]))):
        held = f"holds {', '.join(map(repr, foreign))} and " if foreign else ""
        raise embcache.InvalidError(
            f"this state {held}is another optimizer's. A table keeps its optimizer state in its "
            "rows: put it there with embcache.torch.warm_start() or table.write()"
        )


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    for name in _TORCH_ONLY:
        if group.get(name):
            raise embcache.InvalidError(
                f"cached tables have no {name}; docs/optimizers.md lists what they have"
            )
    given = (name for name in (*_NUMBERS, *_FTRL_NUMBERS) if group.get(name) is not None)
    options: dict[str, Any] = {name: float(group[name]) for name in given}
    if not options["lr"] >= 0:
        raise embcache.InvalidError(f"lr must be 0 or more, not {options['lr']}")
    if "betas" in group:
        options["betas"] = tuple(float(beta) for beta in group["betas"])
    return {**options, **{name: group[name] for name in ("decay_mode", "bias_correction")}}


def _before_any_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    groups = [group for group in optimizer.param_groups if not is_table_group(group)]
    for group in groups:
        for parameter in group["params"]:
            # A table that is updated in backward() never shows an optimizer its gradient.
            if (
                isinstance(parameter, Proxy)
                and parameter.requires_grad
                and not hasattr(parameter, "_in_backward_optimizers")
            ):
                raise embcache.InvalidError(
                    f'{type(optimizer).__name__} cannot update table "{parameter.table.name}". '
                    "Give it embcache.torch.dense_parameters(model) in place of "
                    "model.parameters(), and the model to an embcache.torch.Optimizer. "
                    "embcache.torch.Combined makes one optimizer of the two"
                )
    if len(groups) == len(optimizer.param_groups):
        _warn_of_forgotten_tables(optimizer)


@eager
def _warn_of_forgotten_tables(optimizer: torch.optim.Optimizer) -> None:
    forgotten = []
    for proxy in trainable_proxies():
        if proxy.passed_over is not None and proxy.has_news:
            proxy.passed_over, proxy.has_news = proxy.passed_over + 1, False
            if proxy.passed_over == _STEPS_BEFORE_WARNING:
                forgotten.append(proxy.table.name)
    if forgotten:
        warnings.warn(
            f"{type(optimizer).__name__} has made {_STEPS_BEFORE_WARNING} steps, and tables "
            f"{forgotten} have had gradients but no step, so they do not train. Call step() on an "
            "embcache.torch.Optimizer too, or give a framework that takes one optimizer "
            "embcache.torch.Combined(dense, sparse). requires_grad_(False) freezes a table",
            stacklevel=2,
        )


register_optimizer_step_pre_hook(_before_any_step)
