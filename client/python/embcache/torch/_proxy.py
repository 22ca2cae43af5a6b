"""The parameter that stands for a table, and the tensor that stands for its gradient.

Tools such as GradScaler and clip_grad_norm_ know only ``parameter.grad``. So a proxy's ``grad`` is
a tensor subclass that carries out on the real gradient whatever can be done exactly (zeroing,
scaling, the L2 norm, the test for NaN), and raises on everything else.

Autograd and DistributedDataParallel work below Python, and see an ordinary parameter of value 1
whose gradient is 0. Any other value means that it was mistaken for the rows.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

import embcache

from ._gradient import Gradient
from ._ranks import Integers, Ranks, shard_of

_PLAIN_GRAD: Any = torch.Tensor.grad


class GradientTensor(torch.Tensor):
    gradient: Gradient

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DESCRIBING:
                result = func(*args, **(kwargs or {}))
                return args[0] if isinstance(result, torch.Tensor) else result
            if name in _OPERATIONS and args:
                return _OPERATIONS[name](*args, **(kwargs or {}))
        _unsupported(f"{name}()")

    def __repr__(self) -> str:  # type: ignore[override]
        return f'<gradient of table "{self.gradient.table.name}">'


def _unsupported(what: str) -> NoReturn:
    raise embcache.InvalidError(
        f"{what} cannot be applied to the gradient of a cached table, which can only be zeroed, "
        "scaled in place and measured by its L2 norm. Use embcache.torch.dense_parameters(model) "
        "to leave the tables out. In place of clip_grad_value_, see the Optimizer's max_gradient"
    )


def _zero(tensor: GradientTensor) -> GradientTensor:
    tensor.gradient.zero()
    return tensor


def _multiply(tensor: GradientTensor, factor: Any) -> GradientTensor:
    if isinstance(factor, GradientTensor) or torch.as_tensor(factor).numel() != 1:
        _unsupported("multiplying by anything but one number")
    tensor.gradient.multiply(float(factor))
    return tensor


def _divide(tensor: GradientTensor, divisor: Any) -> GradientTensor:
    return _multiply(tensor, torch.as_tensor(divisor, dtype=torch.float64).reciprocal())


def _norm(tensor: GradientTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    order = args[0] if args else kwargs.get("p", kwargs.get("ord"))
    if order not in (None, 2, "fro"):
        _unsupported(f"a norm of order {order}")
    if kwargs.get("dim") is not None or any(arg is not None for arg in args[1:2]):
        _unsupported("a norm along one dimension")
    dtype = kwargs.get("dtype") or torch.float32
    return torch.tensor(tensor.gradient.measure(), dtype=dtype, device=tensor.device)


def _finite(tensor: GradientTensor) -> torch.Tensor:
    return torch.tensor([math.isfinite(tensor.gradient.measure())], device=tensor.device)


def _each(ours: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., list[Any]]:
    def apply(tensors: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> list[Any]:
        return [
            (ours if isinstance(tensor, GradientTensor) else plain)(tensor, *args, **kwargs)
            for tensor in tensors
        ]

    return apply


def _unscale(tensors: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    ours = [tensor.gradient for tensor in tensors if isinstance(tensor, GradientTensor)]
    plain = [tensor for tensor in tensors if not isinstance(tensor, GradientTensor)]
    if plain:
        torch._amp_foreach_non_finite_check_and_unscale_(plain, found, factor)
    for gradient in ours:
        gradient.multiply(float(factor))
    if not all(math.isfinite(gradient.measure()) for gradient in ours):
        found.fill_(1.0)


# These say nothing of the values. Those that give a tensor (data, detach) give the same one back.
_DESCRIBING = frozenset(
    {"__get__", "__hash__", "__len__", "detach", "detach_", "requires_grad_", "size", "dim"}
    | {"numel", "element_size", "is_floating_point", "is_complex", "is_contiguous", "float"}
    | {"contiguous"}
)

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "zero_": _zero,
    **dict.fromkeys(("mul_", "__imul__"), _multiply),
    **dict.fromkeys(("div_", "__idiv__", "__itruediv__"), _divide),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    "isfinite": _finite,
    "_foreach_zero_": _each(_zero, torch.Tensor.zero_),
    "_foreach_mul_": _each(_multiply, torch.Tensor.mul_),
    "_foreach_div_": _each(_divide, torch.Tensor.div_),
    "_foreach_norm": _each(_norm, torch.linalg.vector_norm),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}


class Proxy(nn.Parameter):
    """Modules that use one table share one proxy, as torch's share a tied weight."""

    table: embcache.Table
    ranks: Ranks
    owner: int | None  # the rank that has the whole table; None if it is spread by key
    before_step: Callable[[], None] | None
    passed_over: int | None  # other optimizers' steps before the table's first; None after that
    has_news: bool  # whether a gradient has come since the last of those steps
    mismatch: str | None  # why its rows may not go with the dense weights, until a state is loaded
    witnesses: Any  # a few keys that were last trained; see _marker.py
    pending: Gradient | None
    _stand_in: GradientTensor | None  # for the pending gradient, once it has been asked for

    def owners(self, keys: Integers) -> Integers:
        """The rank that has each key's row."""
        if self.owner is None:
            return shard_of(keys, self.ranks.size)
        return np.full(len(keys), self.owner)

    def owns(self, keys: Integers) -> npt.NDArray[np.bool_]:
        owned: npt.NDArray[np.bool_] = self.owners(keys) == self.ranks.rank
        return owned

    def accumulator(self) -> Gradient:
        """The gradient to add to, which begins here if there is none."""
        self.has_news = True
        if self.pending is None:
            self.pending = Gradient(self.table, self.ranks)
        return self.pending

    @property
    def grad(self) -> torch.Tensor | None:
        if self._stand_in is None and self.pending is not None:
            self._stand_in = self.new_full((1,), math.nan).as_subclass(GradientTensor)
            self._stand_in.gradient = self.pending
        return self._stand_in

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            if self.pending is not None:
                self.pending.zero()
            self.pending = self._stand_in = None
            _PLAIN_GRAD.__set__(self, None)
        elif value is not self._stand_in:
            if isinstance(value, GradientTensor) or value.any():
                _unsupported("assignment")
            self.accumulator().zero()

    def move(self, device: torch.device) -> None:
        if device != self.device:
            _PLAIN_GRAD.__set__(self, None)
            self.data = self.data.to(device)
            self._stand_in = None

    def register_hook(self, hook: object) -> NoReturn:
        raise embcache.InvalidError(
            f'a hook cannot see the gradient of table "{self.table.name}"; '
            "register it on the module's output"
        )

    register_post_accumulate_grad_hook = register_hook

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise embcache.InvalidError(
            f'the rows of table "{self.table.name}" live in the daemon, so its module cannot be '
            "copied or pickled; save it with embcache.torch.Checkpoints"
        )

    __deepcopy__ = __reduce_ex__

    def __repr__(self) -> str:  # type: ignore[override]
        return f'<parameter that stands for table "{self.table.name}">'


class Unbound(nn.Parameter):
    """Takes a proxy's place while its module is on the meta device.

    It has the shape of the module's entry in ``state_dict()``, which loaders compare it with.
    """

    proxy: Proxy

    @classmethod
    def of(cls, proxy: Proxy, shape: Sequence[int]) -> Unbound:
        unbound = cls(torch.empty(shape, device="meta"), requires_grad=proxy.requires_grad)
        unbound.proxy = proxy
        return unbound


_shared: weakref.WeakValueDictionary[tuple[object, ...], Proxy] = weakref.WeakValueDictionary()


def trainable_proxies() -> list[Proxy]:
    """All in this process that were not made frozen."""
    return list(_shared.values())


def proxy_for(table: embcache.Table, ranks: Ranks, owner: int | None, *, frozen: bool) -> Proxy:
    """A frozen proxy is never shared, so that freezing one module does not freeze the next."""
    if owner is not None and owner not in range(ranks.size):
        raise embcache.InvalidError(
            f'table "{table.name}" is placed on rank {owner}, but there are {ranks.size} ranks'
        )
    owner = owner if ranks.size > 1 else None
    key = (id(table.client), table.name, id(ranks.group), owner)
    proxy = _shared.get(key)
    if frozen or proxy is None or not proxy.requires_grad:
        proxy = Proxy(torch.ones(1, dtype=torch.float32, device="cpu"), requires_grad=not frozen)
        proxy.ranks, proxy.owner, proxy.before_step = ranks, owner, None
        proxy.passed_over, proxy.has_news = 0, False
        proxy.mismatch = proxy.witnesses = proxy.pending = proxy._stand_in = None
        if not frozen:
            _shared[key] = proxy
    elif proxy.pending is not None and proxy.pending.applied:
        proxy.grad = None  # a new module must not repeat an older one's last step
    proxy.table = table
    return proxy


def check_untouched(proxies: Sequence[Proxy]) -> None:
    """Raises if a proxy was initialised, or took part in the loss, as if it were the rows."""
    if all(proxy.is_cuda and proxy.device == proxies[0].device for proxy in proxies):
        # One wait for the GPU, in place of two for each table.
        gradients = [plain for p in proxies if (plain := _PLAIN_GRAD.__get__(p)) is not None]
        with torch.no_grad():
            found = torch.cat([*proxies, *gradients]).tolist()
        if found == [1.0] * len(proxies) + [0.0] * len(gradients):
            return
    for proxy in proxies:
        plain = _PLAIN_GRAD.__get__(proxy)
        if proxy.item() != 1.0:
            proxy.data.fill_(1.0)
            misuse = "was written to; set the table's init, or call table.write()"
        elif plain is not None and plain.item() != 0.0:
            misuse = "was used in the loss; use the Optimizer's weight_decay"
        else:
            continue
        raise embcache.InvalidError(
            f'the parameter that stands for table "{proxy.table.name}" is not its rows, but '
            f"{misuse}. embcache.torch.dense_parameters(model) leaves it out"
        )
