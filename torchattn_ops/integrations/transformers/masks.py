"""The mask function, which describes causality, windows and padding where it can.

Only the functions that transformers makes for exactly those patterns are recognised. Any other,
and any that has been combined with another, gets SDPA's mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat.torch import is_exporting
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.transformers.choice import is_decoding
from torchattn_ops.integrations.transformers.lazy_mask import Pattern, Span, lazy_mask
from torchattn_ops.sdpa.tracing import decide

# transformers' makers of a window's mask function, and how far each lets a query see to its sides.
_WINDOWS: dict[str, Callable[[int], tuple[int, int]]] = {
    "sliding_window_causal_mask_function": lambda size: (size - 1, 0),
    "sliding_window_bidirectional_mask_function": lambda size: (size, size),
}


class Known(NamedTuple):
    """transformers' functions."""

    sdpa_mask: Callable[..., Tensor | None]
    causal: Callable[..., Tensor]
    bidirectional: Callable[..., Tensor]
    is_tracing: Callable[[Tensor], bool]  # whether a tensor's values cannot be read now


class _Labelled:
    """A window's mask function, which says what it is."""

    def __init__(self, function: Callable[..., Tensor], sides: tuple[int, int]) -> None:
        self.function = function
        self.sides = sides

    def __call__(self, batch_idx: Any, head_idx: Any, q_idx: Any, kv_idx: Any) -> Tensor:
        return self.function(batch_idx, head_idx, q_idx, kv_idx)


def _make_labelled(make: Any, sides: Any, sliding_window: int) -> _Labelled:
    return _Labelled(make(sliding_window), sides(sliding_window))


def label_windows(handle: Handle, masking_utils: Any) -> None:
    """Wrap the makers of windows: their closures look like those of any other pattern."""
    for name, sides in _WINDOWS.items():
        if make := getattr(masking_utils, name, None):
            handle.set_item(
                vars(masking_utils), name, functools.partial(_make_labelled, make, sides)
            )


def _padding(known: Known, kwargs: dict[str, Any], **changes: Any) -> Tensor | None:
    """Build the mask of the padding alone, as one row: [B, 1, 1, keys]."""
    if "q_length" in kwargs:
        changes["q_length"] = 1
    else:
        changes["cache_position"] = kwargs["cache_position"][:1]
    return known.sdpa_mask(**{**kwargs, "mask_function": known.bidirectional, **changes})


def _span(known: Known, row: Tensor, *, may_end_early: bool, is_certain: bool) -> Span | None:
    """Find the range of keys that each sequence's row of a mask shows. It is [B, 1, 1, keys].

    Unless it `is_certain` to be a range, this waits for the device, once for all the layers.
    """
    if not is_certain and (row.is_meta or known.is_tracing(row)):
        return None
    row = row[:, 0, 0]
    shown = row.cumsum(1, dtype=torch.int32)
    starts = (shown == 0).sum(1, dtype=torch.int32)
    ends = starts + shown[:, -1]
    if not is_certain:
        in_range = shown > 0
        if may_end_early:
            in_range &= torch.arange(row.shape[1], device=row.device) < ends[:, None]
        if not torch.equal(row, in_range):
            return None
    return Span(starts, ends)


def _one_query(known: Known, kwargs: dict[str, Any]) -> Tensor | None:
    """Return SDPA's mask for a step of decoding, with its `Span` if it has one."""
    row, function = known.sdpa_mask(**kwargs), kwargs.get("mask_function")
    if row is None or row.dtype != torch.bool or is_exporting() or torch.jit.is_tracing():
        return row
    batch, _, _, keys = row.shape
    is_band = function is known.causal or isinstance(function, _Labelled)
    is_certain = is_band and kwargs.get("attention_mask") is None
    span = None
    if is_decoding(1, keys):
        span = _span(known, row, may_end_early=True, is_certain=is_certain)
    if span is None:
        return row
    return lazy_mask(Pattern(batch, 1, keys, keys, -1, -1, row, span), row.device)


def _pattern(known: Known, kwargs: dict[str, Any]) -> Pattern | None:
    """Describe a causal or windowed mask. Returns None for any other."""
    function = kwargs.get("mask_function")
    if function is known.causal:
        left, right = -1, 0
    elif isinstance(function, _Labelled):
        left, right = function.sides
    else:
        return None
    if "q_offset" not in kwargs or is_exporting() or torch.jit.is_tracing():
        return None
    queries, keys = kwargs["q_length"], kwargs["kv_length"]
    earlier = kwargs["q_offset"] - kwargs["kv_offset"]
    if isinstance(earlier, Tensor):  # a static cache counts on the device
        if torch.compiler.is_compiling() or earlier.numel() != 1:
            return None
        earlier = int(earlier)
    used = earlier + queries
    if not (decide(earlier >= 0) and decide(used <= keys if right == 0 else used == keys)):
        return None
    if left >= 0 and decide(used <= left + 1):  # the window hides nothing
        left, right = -1, (0 if right == 0 else -1)
    skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": True, "local_size": None}
    padding = _padding(known, kwargs, kv_length=used, **skips)
    batch, span = kwargs["batch_size"], None
    if right == 0 and is_decoding(queries, keys):
        if padding is None:
            span = Span.of_first(used, batch, kwargs["device"])
        else:  # the op puts the last query at the end of the range
            span = _span(known, padding, may_end_early=False, is_certain=False)
    return Pattern(batch, queries, keys, used, left, right, padding, span)


def mask(known: Known, **kwargs: Any) -> Tensor | None:
    """Return SDPA's mask, as a `LazyMask` if a `Pattern` describes it.

    It is never omitted for a cache that has room after the queries. So in a call without a mask,
    the last query always belongs to the last key. An encoder's padding is one expanded row, so
    that it counts as a key mask.
    """
    queries = kwargs["q_length"] if "q_length" in kwargs else kwargs["cache_position"].shape[0]
    if queries == 1:
        return _one_query(known, kwargs)
    if queries != kwargs["kv_length"]:
        kwargs["allow_is_causal_skip"] = False
    if kwargs.get("mask_function") is known.bidirectional:
        row = _padding(known, kwargs)
        return None if row is None else row.expand(-1, -1, queries, -1)
    pattern = _pattern(known, kwargs)
    if pattern is None:
        return known.sdpa_mask(**kwargs)
    may_skip = "allow_is_causal_skip" if pattern.right == 0 else "allow_is_bidirectional_skip"
    if pattern.padding is None and pattern.left < 0 and kwargs.get(may_skip):
        return None
    return lazy_mask(pattern, kwargs["device"])
