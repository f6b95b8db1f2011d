"""Step below autograd in the dispatcher, and notice the kinds of differentiation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchattn_ops.core._compat.names import find, torch_query

_HAS_LEVEL = isinstance(find(forward_ad, "_current_level"), int)
_NO_REPLACING = "torch.func transforms cannot be noticed, and SDPA calls stay with torch"
_in_transform = torch_query("_C._are_functorch_transforms_active", True, _NO_REPLACING)
is_wrapped_by_transform = torch_query(
    "_C._functorch.is_functorch_wrapped_tensor", True, _NO_REPLACING
)


def _key_set(*names: str) -> Any:
    sets = (torch.DispatchKeySet(getattr(torch.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


def _plain_key_sets() -> set[int]:
    """What ordinary tensors dispatch on when no mode or tracer is active."""
    try:
        return {
            _key_set(device, f"Autograd{device}", *extra).raw_repr()
            for device in ("CPU", "CUDA")
            for extra in ([], ["ADInplaceOrView"])
        }
    except AttributeError:  # every call then takes a second trip through the dispatcher
        return set()


_PLAIN = _plain_key_sets()


def is_plain(keys: torch.DispatchKeySet) -> bool:
    """Whether nothing lies between autograd and the op's real kernel."""
    return bool(_PLAIN) and keys.raw_repr() in _PLAIN


def redispatch(op: Any, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    """From an op's autograd kernel, go on to the next dispatch key."""
    return op.redispatch(keys.remove(keys.highestPriorityTypeId()), *args, **kwargs)


def has_tangent(arguments: Iterable[object]) -> bool:
    """Whether forward-mode differentiation follows any of them."""
    if _HAS_LEVEL and forward_ad._current_level < 0:
        return False
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_transformed(arguments: Iterable[object]) -> bool:
    """Whether a call on them is inside forward-mode differentiation or a `torch.func` transform."""
    in_dual_level = forward_ad._current_level >= 0 if _HAS_LEVEL else has_tangent(arguments)
    return in_dual_level or _in_transform()
