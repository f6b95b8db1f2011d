"""Ask what torch's dispatcher would do with a call, and notice the kinds of differentiation."""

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
    """The key sets that ordinary tensors dispatch on when no mode or tracer is active."""
    try:
        return {
            _key_set(device, f"Autograd{device}", *extra).raw_repr()
            for device in ("CPU", "CUDA")
            for extra in ([], ["ADInplaceOrView"])
        }
    except AttributeError:  # every call then takes a second pass through the dispatcher
        return set()


_PLAIN = _plain_key_sets()


def is_plain(keys: torch.DispatchKeySet) -> bool:
    """Whether nothing lies between autograd and the op's real kernel."""
    return bool(_PLAIN) and keys.raw_repr() in _PLAIN


def redispatch(op: Any, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    """From an op's autograd kernel, go on to the next dispatch key."""
    return op.redispatch(keys.remove(keys.highestPriorityTypeId()), *args, **kwargs)


def has_tangent(arguments: Iterable[object]) -> bool:
    """Whether any of the arguments is a dual tensor of forward-mode differentiation."""
    if _HAS_LEVEL and forward_ad._current_level < 0:
        return False
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_transformed(arguments: Iterable[object]) -> bool:
    """Whether a call is inside forward-mode differentiation or a `torch.func` transform."""
    in_dual_level = forward_ad._current_level >= 0 if _HAS_LEVEL else has_tangent(arguments)
    return in_dual_level or _in_transform()


def _direct_keys() -> int:
    """The bits of the dispatch keys that leave a call unchanged if no gradient or cast is due."""
    names = [f"{key}{device}" for key in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
    try:
        return _key_set(*names, "ADInplaceOrView", "BackendSelect").raw_repr()
    except AttributeError:
        return 0


_thread_keys = find(torch, "_C._dispatch_tls_local_include_set")
_tensor_keys = find(torch, "_C._dispatch_keys")
_DIRECT = _direct_keys() if _thread_keys and _tensor_keys else 0


def dispatch_is_direct(tensors: Iterable[Tensor]) -> bool:
    """Whether torch would hand an op on these tensors to its real kernel, with nothing between.

    That rules out dispatch modes, tracers, transforms, meta tensors and lazily negated views. It
    says nothing of autograd and autocast. If torch cannot be asked, the answer is no.
    """
    if not _DIRECT:
        return False
    keys = _thread_keys().raw_repr()
    for tensor in tensors:
        keys |= _tensor_keys(tensor).raw_repr()
    return not keys & ~_DIRECT
