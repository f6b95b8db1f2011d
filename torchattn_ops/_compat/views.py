"""Keep a compiled write to a view on its target.

Functionalisation hands an op that mutates a view the view's base, and rebuilds the view later. In
torch 2.10 to 2.13 that loses an offset which is symbolic, or which the base has itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from .names import require
from .shapes import holds

_PURPOSE = "compile a write"
_Functionalising = require(
    "torch._subclasses.functional_tensor", "FunctionalTensorMode", to=_PURPOSE
)


def _pin(name: str, written: Tensor) -> None:
    get_base = require("torch._higher_order_ops.auto_functionalize", "get_base", to=_PURPOSE)
    base = get_base(written) if hasattr(written, "from_functional") else None
    if base is None:  # it was not taken inside the graph
        return
    if not holds(base.storage_offset() == 0):
        raise ArgumentError(
            f"{name} is a view that was taken inside a compiled or exported function, of a tensor "
            "that does not start its storage. torch would write to the wrong place, so take the "
            "view outside and pass it in"
        )
    if not holds(written.storage_offset() == 0):
        for size in (*written.shape, *written.stride(), written.storage_offset()):
            int(size)  # the graph is now for this value alone


def guard_written_view(op: Any, name: str, library: torch.library.Library) -> None:
    """For an op that writes to its first argument, `name`."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        _pin(name, args[0])
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(op, _Functionalising, rule, lib=library)
