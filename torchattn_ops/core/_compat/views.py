"""Make a compiled write to a view reach the right place, or raise while it is being compiled.

Functionalisation rebuilds a written view from its base, at an offset into the storage that it bakes
into the graph. Neither Dynamo's guards nor torch's cache keys cover that offset.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.names import find, missing, require
from torchattn_ops.core._compat.tracing import in_the_example
from torchattn_ops.core.errors import ArgumentError

_PURPOSE = "compile a write"
_Functionalising = find("torch._subclasses.functional_tensor", "FunctionalTensorMode")


def _example(size: Any) -> int:
    return size if isinstance(size, int) else in_the_example(size)


def _are_merged(first: Tensor, second: Tensor) -> bool:
    """Whether torch cannot prove two inputs apart, and so rebuilds both from their storage."""
    if first is second or first.untyped_storage() is not second.untyped_storage():
        return False
    low, high = sorted((first, second), key=lambda view: _example(view.storage_offset()))
    is_before = _example(low.storage_offset() + low.numel()) <= _example(high.storage_offset())
    return not (is_before and low.is_contiguous() and high.is_contiguous())


def _refuse_merged_inputs(written: Tensor) -> None:
    """Raise if torch would merge graph inputs that share the storage of `written`.

    Dynamo's inputs are different fake tensors from `written`, so the storage is matched by its
    size.
    """
    mode = require(torch, "_guards.detect_fake_mode", to=_PURPOSE)()
    tracked = (mode and mode.shape_env and mode.shape_env.tracked_fakes) or ()
    size = _example(written.untyped_storage().nbytes())
    inputs = [
        each
        for each in tracked
        if isinstance(each.fake, Tensor)
        and getattr(each.source, "member", None) != "_base"  # tracked, but not an input
        and each.fake.dtype.itemsize == written.dtype.itemsize
        and _example(each.fake.untyped_storage().nbytes()) == size
    ]
    for first, second in itertools.combinations(inputs, 2):
        if _are_merged(first.fake, second.fake):
            raise ArgumentError(
                "the cache lies in a buffer of which the compiled function gets several views that "
                "overlap or are not contiguous. torch would keep the first call's offsets and "
                "write to the wrong place, so pass the whole buffer, and take the views inside"
            )


def check_traceable() -> None:
    if _Functionalising is None:
        raise missing("torch._subclasses.functional_tensor.FunctionalTensorMode", _PURPOSE)


def write_through_base(
    op: Any, in_base: Callable[..., Any], library: torch.library.Library
) -> None:
    """Make graphs call `in_base` wherever `op` would write to a view as its first argument.

    `in_base` is an op that takes the base, the view's size and strides, its offset from the start
    of the base, and then the other arguments.
    """

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        written, *others = args
        _refuse_merged_inputs(written)
        get_base = require("torch._higher_order_ops.auto_functionalize", "get_base", to=_PURPOSE)
        base = get_base(written) if hasattr(written, "from_functional") else None
        if base is not None:  # the view was taken inside the graph
            # A symbolic offset would be read from the view, relative to the storage, not the base.
            offset = int(written.storage_offset() - base.storage_offset())
            func, args = in_base, (base, [*written.shape], [*written.stride()], offset, *others)
        return mode.__torch_dispatch__(func, types, args, kwargs)

    if _Functionalising is not None:
        torch.library.register_torch_dispatch(op, _Functionalising, rule, lib=library)
