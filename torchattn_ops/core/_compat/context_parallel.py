"""Notice torch's `context_parallel`, in which a plain tensor holds only one rank's tokens.

torch has no public way to ask, so two independent signs are read, and neither by a module's path:
DTensor sends SDPA's kernel to a handler, and `F.scaled_dot_product_attention` is a wrapper from
torch.distributed. The feature's other form has no wrapper: module hooks hand DTensors to SDPA.
Dynamo can trace these functions, and then guards on what they read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops.core._compat.names import missing
from torchattn_ops.core._compat.torch import native_sdpa

DTENSOR = "torch.distributed.tensor"  # until this public module is imported, the answer is no
FALLBACK = "rocmattn_fallback"  # on our own SDPA functions: the one that each stands in front of
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention.default


def _foreign_sdpa() -> Callable[..., Tensor]:
    """`F.scaled_dot_product_attention` as it would be without our patch."""
    return getattr(F.scaled_dot_product_attention, FALLBACK, F.scaled_dot_product_attention)


def _is_torchs_wrapper(function: Callable[..., Tensor]) -> bool:
    if function is native_sdpa:
        return False
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def _handlers() -> Any:
    """DTensor's handlers by op, or None if they cannot be found."""
    dispatcher = getattr(getattr(sys.modules[DTENSOR], "DTensor", None), "_op_dispatcher", None)
    return getattr(dispatcher, "_custom_op_handlers", None)


def _ring_handler(handlers: Any) -> Any:
    return handlers[_FLASH] if _FLASH in handlers else None  # noqa: SIM401 (Dynamo guards on `in`)


def _has_other_ranks() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _cannot_tell() -> RuntimeError:
    return missing("DTensor._op_dispatcher._custom_op_handlers", "rule out context_parallel")


def is_on() -> bool:
    """Whether either form is active, so that a DTensor's tokens may be out of order."""
    handlers = _handlers()
    if handlers is None:
        raise _cannot_tell()
    return _ring_handler(handlers) is not None or _is_torchs_wrapper(_foreign_sdpa())


def hides_keys() -> bool:
    """Whether attention on plain tensors would see this rank's keys only."""
    if DTENSOR not in sys.modules:
        return False
    function = _foreign_sdpa()
    if _is_torchs_wrapper(function):
        return True
    handlers = _handlers()
    if handlers is None:  # someone else's wrapper could hide torch's
        if function is not native_sdpa and _has_other_ranks():
            raise _cannot_tell()
        return False
    handler = _ring_handler(handlers)
    if handler is None:
        return False
    names = getattr(handler, "__globals__", {})  # what cannot be read here counts as a yes
    wrappers, mode = names.get("_replaced_functions"), names.get("_dispatch_mode")
    never_wrapped = wrappers is not None and len(wrappers) == 0
    return not never_wrapped and getattr(mode, "name", None) != "MODULE_WRAPPER"


def ring_sdpa() -> Callable[..., Tensor]:
    """Find torch's wrapper that attends to every rank's keys. Call it only if `hides_keys`."""
    function = _foreign_sdpa()
    if _is_torchs_wrapper(function):
        return function
    names = getattr(_ring_handler(_handlers()), "__globals__", {})
    wrappers = names.get("_replaced_functions")  # it keeps those of earlier blocks too
    if not wrappers:
        raise missing("context_parallel's _replaced_functions", "hand this call to ring attention")
    return list(wrappers)[-1]
