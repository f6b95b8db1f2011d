"""Notice torch's `context_parallel`, in which a plain tensor holds only one rank's tokens."""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch import Tensor

# torch has no public way to ask. Until this module is imported, the answer is no.
CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"


def context_parallel_is_on() -> bool:
    """Whether DTensor sends SDPA to ring attention, as it does in both forms of the feature."""
    if CONTEXT_PARALLEL not in sys.modules:
        return False
    handlers = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers


def context_parallel_sdpa() -> Callable[..., Tensor] | None:
    """The wrapper that `context_parallel` has put in SDPA's place, while it is active.

    The feature's other form has none: its module hooks hand DTensors to SDPA.
    """
    if CONTEXT_PARALLEL not in sys.modules:
        return None
    module = sys.modules[CONTEXT_PARALLEL]
    wrappers = getattr(module, "_replaced_functions", None)  # it keeps those of earlier blocks too
    if wrappers and context_parallel_is_on() and module._dispatch_mode.name == "MONKEY_PATCH":
        return list(wrappers)[-1]
    return None


def refuse_context_parallel(op: str) -> None:
    if op != "sparse_dsv4" and context_parallel_sdpa() is not None:
        raise RuntimeError(
            f"rocmattn::{op} was called inside context_parallel, where it would attend to this "
            "rank's keys only. Call scaled_dot_product_attention here, or leave context_parallel "
            "and use torchattn_ops.distributed.ulysses_sage or ulysses_sol."
        )
