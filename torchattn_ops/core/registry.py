"""The registry of ops: define each one's real, fake, autograd and autocast kernels in torch."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchattn_ops.core import gradients, watch
from torchattn_ops.core._compat import autograd, context_parallel, views
from torchattn_ops.core._compat.torch import argument_names
from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.dispatch import serve
from torchattn_ops.core.routing import Route, route
from torchattn_ops.core.spec import OpSpec, Result

# `torch.library.custom_op` would do most of this, but costs more than 25 us a call.
_library = torch.library.Library("rocmattn", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
AUTOCAST_KEYS = {
    "cpu": "AutocastCPU",
    "cuda": "AutocastCUDA",
    "xpu": "AutocastXPU",
    "mps": "AutocastMPS",
}

specs: dict[str, OpSpec] = {}  # by name


_library.define("_no_backward(Tensor grad, SymInt[] size, str op) -> Tensor", tags=_TAGS)
_library.impl("_no_backward", gradients.refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "rocmattn::_no_backward", lambda grad, size, op: grad.new_empty(size), lib=_library
)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast casts to on the tensor's device, if it is on."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # the name is slow to ask for
    if kind in AUTOCAST_KEYS and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def refuse_context_parallel(spec: OpSpec) -> None:
    if spec.attends_over_tokens and context_parallel.hides_keys():
        raise RuntimeError(
            f"rocmattn::{spec.name} was called inside context_parallel, where it would attend to "
            "this rank's keys only. Call scaled_dot_product_attention here, or leave "
            "context_parallel and use torchattn_ops.distributed.ulysses_sage or ulysses_sol."
        )


def non_default_options(op: str, **options: Any) -> dict[str, Any]:
    """Keep the options that are not the op's defaults: torch takes a microsecond to parse each."""
    if is_dynamo_compiling():
        return options
    defaults = specs[op].defaults
    return {name: value for name, value in options.items() if value is not defaults[name]}


def _is_like_sdpa(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `watch.Seen` can describe the call. torch has dropped the defaults."""
    return len(args) <= 4 and not kwargs.keys() & {"window", "align", "softcap"}


def define_op(spec: OpSpec) -> OpSpec:
    """Define the op `rocmattn::<spec.name>`."""

    def real(*args: Any, **kwargs: Any) -> Result:
        refuse_context_parallel(spec)
        if watch.watchers and spec.stands_for_sdpa and _is_like_sdpa(args, kwargs):
            mask, is_causal = args[3] if args[3:] else None, kwargs.get("is_causal", False)
            options = is_causal, kwargs.get("scale"), spec.layout(kwargs)
            watch.show(watch.Seen(args[0], args[1], args[2], mask, *options))
        return serve(spec, args, kwargs)

    def fake(*args: Any, **kwargs: Any) -> Result:
        return spec.prepare(*args, **kwargs).new_result()

    def write(*args: Any, **kwargs: Any) -> None:
        real(*args, **kwargs)
        torch.autograd.graph.increment_version(args[0])

    def fake_write(*args: Any, **kwargs: Any) -> None:
        spec.prepare(*args, **kwargs)
        views.check_traceable()

    if spec.backward_call:
        define_op(gradients.backward_spec(spec))
    if spec.results:
        register_kernels(spec, real, fake, has_backward=bool(spec.backward_call))
    else:
        register_kernels(spec, write, fake_write)
        _define_write_in_base(spec, write)
    specs[spec.name] = spec
    return spec


def _define_write_in_base(spec: OpSpec, write: Callable[..., None]) -> None:
    """The form that a write to a view takes in a functional graph."""

    def real(
        base: Tensor, size: list[int], stride: list[int], offset: int, *args: Any, **kwargs: Any
    ) -> None:
        write(base.as_strided(size, stride, base.storage_offset() + offset), *args, **kwargs)

    view = "Tensor(a!) base, SymInt[] size, SymInt[] stride, SymInt offset"
    others = spec.arguments.partition(",")[2]
    name = _library.define(f"_{spec.name}_in_base({view},{others}) -> ()", tags=_TAGS)
    op, in_base = (getattr(torch.ops.rocmattn, each).default for each in (spec.name, name))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(in_base, lambda *args, **kwargs: None, lib=_library)
    views.write_through_base(op, in_base, _library)


def register_kernels(
    spec: OpSpec,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    name: str | None = None,
    arguments: str | None = None,
    tags: tuple[torch.Tag, ...] = (),
    is_composite: bool = False,
    has_backward: bool = False,
) -> None:
    """Define an op with the spec's results and autocast rule.

    `name` and `arguments` are by default the spec's too. If the op `is_composite`, autograd follows
    the ops that `real` calls, unless it is being traced. If it `has_backward`, see gradients.py.
    """
    tensors = ", ".join(["Tensor"] * len(spec.results))
    returned = tensors if len(spec.results) == 1 else f"({tensors})"
    schema = f"{name or spec.name}({arguments or spec.arguments}) -> {returned}"
    name = _library.define(schema, tags=(*_TAGS, *tags))
    op = getattr(torch.ops.rocmattn, name).default
    names = argument_names(op)

    def under_autograd(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Result:
        is_plain = autograd.is_plain(keys)
        if is_composite and is_plain:
            return real(*args, **kwargs)
        if autograd.has_tangent(args):
            raise RuntimeError(f"rocmattn::{name} has no forward-mode derivative.")
        if spec.results and torch.is_grad_enabled():
            for arg in args:
                if getattr(arg, "requires_grad", False):
                    run = functools.partial(autograd.redispatch, op, keys, **kwargs)
                    lacks = spec.without_backward(kwargs) if has_backward else name
                    node = gradients.Node(name, names, kwargs, run, lacks)
                    record = functools.partial(gradients.Differentiate.apply, node)
                    around = gradients.around_node.get((name, type(args[0])))
                    return around(record, args, kwargs) if around else record(*args)
        if is_plain:  # saves a second pass through the dispatcher
            return real(*args, **kwargs)
        return autograd.redispatch(op, keys, *args, **kwargs)

    def under_autocast(device_type: str, *args: Any, **kwargs: Any) -> Result:
        dtype = torch.get_autocast_dtype(device_type)
        pairs = zip(args, spec.autocast(args, dtype), strict=True)
        with torch.autocast(device_type, enabled=False):
            result = op(*(arg if to is None else arg.to(to) for arg, to in pairs), **kwargs)
        if spec.results[:1] != ("out",):
            return result
        return (
            result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), *result[1:])
        )

    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, under_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    for device_type, key in AUTOCAST_KEYS.items():
        _library.impl(name, functools.partial(under_autocast, device_type), key)


def explain(op: str, *args: Any, **kwargs: Any) -> Route:
    """Tell which backend `op(*args, **kwargs)` would use and why others refuse; runs nothing."""
    check_choice("op", op, tuple(name for name, spec in specs.items() if not spec.counted_as))
    spec = specs[op]
    bound = inspect.signature(spec.function).bind(*args, **kwargs)
    args = bound.args
    if dtype := autocast_dtype(args[0]):
        args = tuple(
            arg if to in (None, getattr(arg, "dtype", None)) else torch.empty_like(arg, dtype=to)
            for arg, to in zip(args, spec.autocast(args, dtype), strict=True)
        )
    call = spec.prepare(*args, **bound.kwargs)
    found = route(call)
    if spec.backward_call is None or spec.without_backward(bound.kwargs):
        return found
    q, _, v = args[:3]
    grad_out = q.new_empty(()).expand(*q.shape[:-1], v.shape[-1])
    backward = specs[f"_{op}_backward"].prepare(grad_out, None, None, *args, **bound.kwargs)
    return dataclasses.replace(found, backward=route(backward))
