"""Which DSV4 calls have the layout that the fastest kernels need."""

from __future__ import annotations

from torch import Tensor

from ....calls import Dsv4Call


def _is_aligned(tensor: Tensor) -> bool:
    *outer, channel = tensor.stride()
    # A fake tensor, which `explain` may be given, has no address.
    is_fake = tensor.untyped_storage().device.type == "meta"
    return (
        channel == 1 and not any(n % 16 for n in outer) and (is_fake or not tensor.data_ptr() % 16)
    )


def has_standard_rows(call: Dsv4Call) -> bool:
    """Whether q and the pools have 512 contiguous, aligned channels."""
    tensors = (call.q, call.window_pool, call.cmp_pool)
    return call.q.shape[3] == 512 and all(map(_is_aligned, tensors))
