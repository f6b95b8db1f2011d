"""Call an op from Python. A plain eager call goes round torch's dispatcher.

The dispatcher takes as long as two launches. It is skipped only where it would do nothing but hand
the call to the op's real kernel: no gradient, autocast, mode, subclass, tracer or profiler.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from torchattn_ops.core import cache, watch
from torchattn_ops.core._compat import autograd
from torchattn_ops.core._compat.torch import is_profiling
from torchattn_ops.core.dispatch import add_arguments, circumstances, route_and_run
from torchattn_ops.core.registry import autocast_dtype, refuse_context_parallel, specs

_PLAIN_TYPES = {type(None), int, float}  # of positional arguments that are no tensors


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether no mode, tracer, profiler or `probe` would see an op's call on these tensors."""
    if watch.watchers or is_profiling() or has_torch_function_unary(tensors[0]):
        return False
    return autograd.dispatch_is_direct(tensors)


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would only hand these arguments to the op's real kernel."""
    tensors = []
    for arg in args:
        if type(arg) is Tensor:
            if arg.requires_grad and torch.is_grad_enabled():
                return False
            tensors.append(arg)
        elif type(arg) not in _PLAIN_TYPES:
            return False
    if type(args[0]) is not Tensor or not is_unobserved(tensors):
        return False
    return not (autocast_dtype(args[0]) or autograd.has_tangent(tensors))


def call_op(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Do what `torch.ops.rocmattn.<name>(*args, **options)` does, for an op that returns tensors.

    `options` has all of the op's keyword arguments, always in the same order.
    """
    if not is_dynamo_compiling() and _is_plain(args):
        refuse_context_parallel(spec := specs[name])
        facts = circumstances()
        facts += name, *options.values()
        tensors = add_arguments(facts, args)
        try:
            replay = cache.find(signature := tuple(facts))
        except TypeError:  # an option that cannot be hashed, such as a list
            replay = None
        if replay and (result := replay.run(tensors)) is not None:
            return result
        if spec.has_python_types(args, options):  # otherwise torch converts them, or raises
            return route_and_run(spec, args, options, signature)
    return getattr(torch.ops.rocmattn, name).default(*args, **options)
