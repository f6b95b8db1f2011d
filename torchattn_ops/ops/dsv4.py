"""The op sparse_dsv4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import Dsv4Call
from ..errors import ArgumentError
from .checks import (
    BACKEND_CHOICES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_tensor,
    checked_scale,
)
from .library import define_op
from .spec import Dtypes, OpSpec, Splits


def _prepare(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Dsv4Call:
    check_choice("backend", backend, BACKEND_CHOICES)
    check_tensor("q", q, "[b, m, h, d]", 4, FLOAT_DTYPES, q)
    b, m, h, d = q.shape
    for name, pool in (("window_pool", window_pool), ("cmp_pool", cmp_pool)):
        check_tensor(name, pool, "[rows, d]", 2, (q.dtype,), q)
        if certainly(pool.shape[1] != d):
            raise ArgumentError(f"{name} must have q's d = {d}, got shape {tuple(pool.shape)}")
    check_tensor("attn_sink", attn_sink, "[h]", 1, FLOAT_DTYPES, q)
    if certainly(attn_sink.shape[0] != h):
        raise ArgumentError(
            f"attn_sink must have one entry for each of q's {h} heads, got {attn_sink.shape[0]}"
        )
    check_tensor("topk_idxs", topk_idxs, "[b, m, topk]", 3, INDEX_DTYPES, q)
    if cmp_counts is not None:
        check_tensor("cmp_counts", cmp_counts, "[b, m]", 2, INDEX_DTYPES, q)
    for name, tensor in (("topk_idxs", topk_idxs), ("cmp_counts", cmp_counts)):
        if tensor is not None and certainly((tensor.shape[0] != b) | (tensor.shape[1] != m)):
            raise ArgumentError(
                f"{name} must start with q's [b, m] = {(b, m)}, got shape {tuple(tensor.shape)}"
            )
    topk = topk_idxs.shape[2]
    if certainly((n_window < 0) | (n_window > topk)):
        raise ArgumentError(
            f"n_window must be between 0 and the {topk} columns of topk_idxs, got {n_window}"
        )
    if certainly((b * m > MAX_TOKENS) | (topk > MAX_TOKENS)):
        raise ArgumentError(
            f"topk_idxs is limited to at most {MAX_TOKENS} queries and as many columns, "
            f"got shape {tuple(topk_idxs.shape)}; split the call"
        )
    scale = checked_scale("softmax_scale", softmax_scale, d)
    return Dsv4Call(
        "sparse_dsv4", q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, scale, cmp_counts
    )


def _autocast(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """Casting a pool would copy gigabytes, so compute in its dtype. Only the result is cast."""
    q, pool = args[:2]
    both_float = q.dtype in FLOAT_DTYPES and pool.dtype in FLOAT_DTYPES
    return [pool.dtype if both_float else None, *[None] * (len(args) - 1)]


_BY_QUERY = {"batch": 0, "queries": 1}
_SPLITS: dict[str, Splits] = {
    "q": {**_BY_QUERY, "heads": 2},
    "out": {**_BY_QUERY, "heads": 2},
    "topk_idxs": _BY_QUERY,
    "cmp_counts": _BY_QUERY,
    "attn_sink": {"heads": 0},
}

define_op(
    OpSpec(
        name="sparse_dsv4",
        arguments="Tensor q, Tensor window_pool, Tensor cmp_pool, Tensor attn_sink, "
        "Tensor topk_idxs, SymInt n_window, float? softmax_scale=None, Tensor? cmp_counts=None, "
        '*, str backend="auto"',
        prepare=_prepare,
        splits=lambda name, tensor, layout: _SPLITS.get(name, {}),
        autocast=_autocast,
        attends_over_tokens=False,
    )
)


def sparse_dsv4(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """DeepSeek-V4 sparse attention over rows gathered from two pools.

    Args:
        q: [b, m, h, d].
        window_pool, cmp_pool: [rows, d]. A row is both key and value, for all heads.
        attn_sink: [h], the unscaled logit of one more key whose value is zero.
        topk_idxs: [b, m, topk] slots. One that is negative or past its pool's end is skipped.
        n_window: the first `n_window` columns name rows of `window_pool`, the rest of `cmp_pool`.
        softmax_scale: multiplies the logits; the default is `d ** -0.5`.
        cmp_counts: [b, m], how many `cmp_pool` columns are live. It is read on the device.
        backend: as for `sage`.

    Returns:
        A tensor like q. A query with no live column gives zeros.
    """
    return torch.ops.rocmattn.sparse_dsv4.default(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, softmax_scale, cmp_counts,
        backend=backend,
    )  # fmt: skip
