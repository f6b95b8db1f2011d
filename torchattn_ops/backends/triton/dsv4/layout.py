"""Which DSV4 calls have the layout that the fastest kernels need."""

from __future__ import annotations

import math

from torch import Tensor

from ....calls import Dsv4Call


def _is_aligned(tensor: Tensor) -> bool:
    *outer, channel = tensor.stride()
    if channel != 1 or math.gcd(*outer) % 16:
        return False
    # A fake tensor, which `explain` may be given, has no address.
    is_fake = type(tensor) is not Tensor and tensor.untyped_storage().device.type == "meta"
    return is_fake or tensor.data_ptr() % 16 == 0


def has_standard_rows(call: Dsv4Call) -> bool:
    """Whether q and the pools have 512 contiguous, aligned channels."""
    tensors = (call.q, call.window_pool, call.cmp_pool)
    return call.q.shape[3] == 512 and all(map(_is_aligned, tensors))
