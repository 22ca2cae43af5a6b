"""The optimizer that TorchRec would fuse into a backward pass, carried out by the daemon."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.optim.fused import FusedOptimizer

import embcache
from embcache.torch import Optimizer
from embcache.torch._proxy import Proxy

# Ours, by the name in FBGEMM's EmbOptimType.
_OPTIMIZERS = {
    "EXACT_SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ADAM": "adam",
    "PARTIAL_ROWWISE_ADAM": "partial_rowwise_adam",
}
_DECAY_MODES = {"L2": "l2", "DECOUPLE": "decoupled"}

# These tune FBGEMM's own memory and kernels, or do nothing without an option that is refused.
_WITHOUT_EFFECT = (
    *("cache_algorithm", "cache_load_factor", "cache_sets", "cache_reserved_memory"),
    *("cache_precision", "enforce_hbm", "prefetch_pipeline", "multipass_prefetch_config"),
    *("bounds_check_mode", "stochastic_rounding", "use_experimental_tbe", "foreach", "fused"),
)


@dataclass(frozen=True)
class Fused:
    """How one table is trained."""

    table_options: dict[str, Any]
    hyperparameters: dict[str, Any]


def read_fused(
    table: str, weight: nn.Parameter, fused_params: Mapping[str, Any], device: torch.device
) -> Fused:
    """Reads what apply_optimizer_in_backward() left on a weight, with FBGEMM's defaults."""

    def refuse(what: str) -> NoReturn:
        raise embcache.InvalidError(
            f'table "{table}" is trained with {what}, which cached tables cannot match; '
            "docs/porting.md lists what they can"
        )

    classes = getattr(weight, "_optimizer_classes", [])
    if len(classes) > 1:
        refuse(" and ".join(kind.__name__ for kind in classes))
    given = {**fused_params, **(weight._optimizer_kwargs[0] if classes else {})}  # type: ignore[attr-defined]
    if classes and "optimizer" not in weight._optimizer_kwargs[0]:  # type: ignore[attr-defined]
        try:
            given["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
        except ValueError:
            refuse(classes[0].__name__)
    kind = given.pop("optimizer").name if "optimizer" in given else "EXACT_SGD"
    if kind not in _OPTIMIZERS:
        refuse(f"{classes[0].__name__} ({kind})" if classes else kind)

    optimizer = _OPTIMIZERS[kind]
    table_options = {"optimizer": optimizer}
    if "initial_accumulator_value" in given:
        table_options["initial_accumulator"] = given.pop("initial_accumulator_value")
    options = {
        "lr": given.pop("lr", given.pop("learning_rate", 0.01)),
        "eps": given.pop("eps", 1e-8),
        "betas": given.pop("betas", (given.pop("beta1", 0.9), given.pop("beta2", 0.999))),
    }
    limit = given.pop("max_gradient", 1.0)
    if given.pop("gradient_clipping", False):
        options["max_gradient"] = limit
    mode = getattr(given.pop("weight_decay_mode", None), "name", "NONE")
    if mode not in ("NONE", *_DECAY_MODES):
        refuse(f"weight_decay_mode {mode}")
    # The kernel for CPUs does not apply weight_decay and max_norm as the one for GPUs does.
    rowwise_on_gpu = optimizer == "rowwise_adagrad" and device.type != "cpu"
    if decay := given.pop("weight_decay", 0.0):
        if "adam" in optimizer:
            options |= {"weight_decay": decay, "decay_mode": "decoupled"}
        elif rowwise_on_gpu and mode != "NONE":
            options |= {"weight_decay": decay, "decay_mode": _DECAY_MODES[mode]}
        else:
            refuse(f"weight_decay in {kind}, with mode {mode}, on {device.type}")
    if rowwise_on_gpu:
        options["max_norm"] = given.pop("max_norm", None) or None
    if getattr(given.get("output_dtype"), "name", None) == "FP32":
        del given["output_dtype"]
    for name, value in given.items():
        if value and name not in _WITHOUT_EFFECT:
            refuse(f"{name}={value}")
    return Fused(table_options, options)


class InBackward(FusedOptimizer):  # type: ignore[misc]
    """As with FBGEMM, rows change in backward(), and step() and zero_grad() only pass on the lr."""

    def __init__(self, tables: Mapping[str, tuple[Proxy, Fused]]) -> None:
        groups: list[dict[str, Any]] = []
        ways: list[Fused] = []
        for proxy, fused in tables.values():
            if fused not in ways:
                ways.append(fused)
                groups.append({**fused.hyperparameters, "params": []})
            groups[ways.index(fused)]["params"].append(proxy)
            proxy._in_backward_optimizers = [self]  # type: ignore[attr-defined]
        super().__init__(
            {name: proxy for name, (proxy, _) in tables.items()},
            {},
            [{"params": list(group["params"]), "lr": group["lr"]} for group in groups],
        )
        self._tables = Optimizer(groups, lr=0.0)

    def step(self, closure: Any = None) -> None:
        for ours, given in zip(self._tables.param_groups, self.param_groups, strict=True):
            ours["lr"] = given["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """As in FBGEMM, an lr lasts until the next step() or zero_grad()."""
        if refused := params_dict.keys() - {"lr", "eps", "beta1", "beta2"}:
            raise embcache.InvalidError(f"cached tables cannot change {sorted(refused)} this way")
        for group in self._tables.param_groups:
            group.update({name: params_dict[name] for name in ("lr", "eps") if name in params_dict})
            first, second = group["betas"]
            group["betas"] = params_dict.get("beta1", first), params_dict.get("beta2", second)

    def set_optimizer_step(self, step: int) -> None:
        for proxy in self._tables._proxies():
            if proxy.table._traits.has_betas and proxy.table.step != step:
                raise embcache.InvalidError(
                    f'table "{proxy.table.name}" is at step {proxy.table.step}, not {step}, and '
                    "keeps that count itself; load its checkpoint, or see warm_start(step=...)"
                )

    def update_rows(self) -> None:
        for group in self._tables.param_groups:
            group["grad_scale"] = 1 if get_gradient_division() else group["params"][0].ranks.size
        try:
            self._tables.step()
        finally:
            self._tables.zero_grad()
