"""Register an op's real, fake, autograd and autocast kernels."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..calls import Call, Result, new_result
from .parallel import CONTEXT_PARALLEL, refuse_context_parallel
from .repeats import serve

Prepare = Callable[..., Call]
Autocast = Callable[..., Result]

# `torch.library.custom_op` would do most of this, but costs more than 25 us a call.
_library = torch.library.Library("rocmattn", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "xpu": "AutocastXPU",
    "mps": "AutocastMPS",
}
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
# What ordinary tensors dispatch on when no mode or tracer is active.
_PLAIN_KEYS = {
    functools.reduce(
        operator.or_, (torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in keys)
    ).raw_repr()
    for device in ("CPU", "CUDA")
    for keys in ([device, f"Autograd{device}"], [device, f"Autograd{device}", "ADInplaceOrView"])
}

preparers: dict[str, Prepare] = {}  # op name -> the function that checks its arguments


def _refuse_gradient(grad: Tensor, size: list[int], op: str) -> Tensor:
    raise RuntimeError(
        f"rocmattn::{op} is for inference only and has no backward. "
        "Use torch's scaled_dot_product_attention for training, or detach the inputs."
    )


# torch.compile traces the backward pass while it compiles the forward pass. As an op, the
# error is raised only if that backward pass runs.
_library.define("_no_backward(Tensor grad, SymInt[] size, str op) -> Tensor", tags=_TAGS)
_library.impl("_no_backward", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "rocmattn::_no_backward", lambda grad, size, op: grad.new_empty(size), lib=_library
)


def _has_tangent(arg: object) -> bool:
    return isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[..., Result], *args: Any) -> Result:
        ctx.op_name = name
        ctx.sizes = [arg.shape if isinstance(arg, Tensor) else None for arg in args]
        return run(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        grads = [
            torch.ops.rocmattn._no_backward(grad, size, ctx.op_name) if needed else None
            for size, needed in zip(ctx.sizes, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *grads


def _cast_like_sdpa(op: Callable[..., Result], dtype: torch.dtype, *args: Any, **kw: Any) -> Result:
    def cast(arg: Any) -> Any:
        eligible = isinstance(arg, Tensor) and arg.is_floating_point()
        return arg.to(dtype) if eligible and arg.dtype != torch.float64 else arg

    return op(*map(cast, args), **kw)


def changed(wrapper: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """The options that are not the wrapper's defaults. Each one sent costs about a microsecond."""
    if torch.compiler.is_compiling():
        return options
    defaults: Any = wrapper.__kwdefaults__
    return {
        name: value
        for name, value in options.items()
        if value is not defaults[name] and (type(value) is not str or value != defaults[name])
    }


def define_op(schema: str, prepare: Prepare, autocast: Autocast = _cast_like_sdpa) -> None:
    """Define `rocmattn::<schema>`. `prepare` takes the op's arguments and checks them."""
    name = schema.partition("(")[0]
    preparers[name] = prepare

    def real(*args: Any, **kwargs: Any) -> Result:
        if CONTEXT_PARALLEL in sys.modules:
            refuse_context_parallel(name)
        return serve(name, prepare, args, kwargs)

    def fake(*args: Any, **kwargs: Any) -> Result:
        return new_result(prepare(*args, **kwargs))

    register_kernels(schema, real, fake, autocast)


def register_kernels(
    schema: str,
    real: Callable[..., Result],
    fake: Callable[..., Result],
    autocast: Autocast = _cast_like_sdpa,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Define an inference-only op with these kernels."""
    name = _library.define(schema, tags=(*_TAGS, *tags))
    op = getattr(torch.ops.rocmattn, name).default

    def redispatch(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Result:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _BELOW_AUTOGRAD, *args, **kwargs)

    def autograd(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Result:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise RuntimeError(f"rocmattn::{name} is for inference only and has no derivative.")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return _InferenceOnly.apply(name, functools.partial(redispatch, keys, **kwargs), *args)
        if keys.raw_repr() in _PLAIN_KEYS:  # saves a second trip through the dispatcher
            return real(*args, **kwargs)
        return redispatch(keys, *args, **kwargs)

    def under_autocast(device_type: str, *args: Any, **kwargs: Any) -> Result:
        dtype = torch.get_autocast_dtype(device_type)
        with torch.autocast(device_type, enabled=False):
            return autocast(op, dtype, *args, **kwargs)

    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    for device_type, key in _AUTOCAST_KEYS.items():
        _library.impl(name, functools.partial(under_autocast, device_type), key)
