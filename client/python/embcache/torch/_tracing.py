"""What tracers and compilers see of a lookup.

A lookup reads its keys outside torch, so a tracer that records operations would keep the rows of
its example as a constant. Each tracer therefore gets a call that it cannot see into, or an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import embcache

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Makes torch.compile() leave a call to the daemon out of its graphs."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def refuse_tracer(tracer: str) -> NoReturn:
    raise embcache.InvalidError(
        f"{tracer} cannot record a cached module, whose rows are in the daemon. Look them up "
        "first and give it the rest of the model, or use torch.compile or torch.fx"
    )


def leaf(forward: Function) -> Function:
    """Makes a cached module's forward() one node for torch.fx, and refuses other tracers."""

    @functools.wraps(forward)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Any torch.fx tracer answers for a module's parameters, whether or not it traces the keys.
        parameter = getattr(module, next(iter(module._proxies)))
        if isinstance(parameter, fx.Proxy):
            tracer = cast(fx.Tracer, parameter.tracer)
            if module is tracer.root:
                raise embcache.InvalidError(
                    "a cached module is a leaf for torch.fx; trace a module that holds it"
                )
            return tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)
        if torch._C._get_tracing_state():
            refuse_tracer("torch.jit.trace")
        if get_proxy_mode() is not None:
            refuse_tracer("torch.export or make_fx")
        if module.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            refuse_tracer("a CUDA graph")
        return forward(module, *args, **kwargs)

    return eager(cast(Function, call))
