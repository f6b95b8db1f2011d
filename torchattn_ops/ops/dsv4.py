"""The ops sparse_dsv4 and sparse_dsv4_with_lse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import Dsv4Call
from ..errors import ArgumentError
from ..pages import DESCRIPTION, DIM, FP8_FORMATS, ROW_BYTES
from ..scalars import plain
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
from .pages import check_fp8_pages
from .spec import Dtypes, OpSpec, Splits

_FORMATS = (*FP8_FORMATS, "fnuz,ocp", "ocp,fnuz")  # of both pools, or of each


def _check_pool(name: str, pool: Tensor, q: Tensor) -> None:
    d = q.shape[3]
    if pool.dtype.itemsize == 1:
        check_fp8_pages(name, pool)
        check_tensor(name, pool, "", 3, (torch.uint8,), q)
        if certainly(d != DIM):
            raise ArgumentError(f"q must have d = {DIM} to read {name}, got {d}. {DESCRIPTION}.")
        return
    if pool.ndim not in (2, 3):
        raise ArgumentError(
            f"{name} must be [rows, d] or [pages, page_size, d], got shape {tuple(pool.shape)}"
        )
    if certainly(pool.shape[-1] != d):
        hint = f". {DESCRIPTION}." if certainly(pool.shape[-1] == ROW_BYTES) else ""
        raise ArgumentError(f"{name} must have q's d = {d}, got shape {tuple(pool.shape)}{hint}")
    check_tensor(name, pool, "", pool.ndim, (q.dtype,), q)


def _check_by_query(name: str, tensor: Tensor | None, form: str, rank: int, q: Tensor) -> None:
    if tensor is None:
        return
    check_tensor(name, tensor, form, rank, INDEX_DTYPES, q)
    b, m = q.shape[:2]
    if certainly((tensor.shape[0] != b) | (tensor.shape[1] != m)):
        raise ArgumentError(
            f"{name} must start with q's [b, m] = {(b, m)}, got shape {tuple(tensor.shape)}"
        )
    if rank == 3 and certainly((b * m > MAX_TOKENS) | (tensor.shape[2] > MAX_TOKENS)):
        raise ArgumentError(
            f"{name} is limited to at most {MAX_TOKENS} queries and as many columns, "
            f"got shape {tuple(tensor.shape)}; split the call"
        )


def _prepare(
    op: str,
    statistics: tuple[str, ...],
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    cmp_idxs: Tensor | None = None,
    window_counts: Tensor | None = None,
    *,
    backend: str = "auto",
    fp8_format: str = "ocp",
) -> Dsv4Call:
    check_choice("backend", backend, BACKEND_CHOICES)
    check_choice("fp8_format", fp8_format, _FORMATS)
    check_tensor("q", q, "[b, m, h, d]", 4, FLOAT_DTYPES, q)
    _, _, h, d = q.shape
    _check_pool("window_pool", window_pool, q)
    _check_pool("cmp_pool", cmp_pool, q)
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, "[h]", 1, FLOAT_DTYPES, q)
        if certainly(attn_sink.shape[0] != h):
            raise ArgumentError(
                f"attn_sink must have one entry for each of q's {h} heads, got {attn_sink.shape[0]}"
            )
    _check_by_query("topk_idxs", topk_idxs, "[b, m, topk]", 3, q)
    _check_by_query("cmp_idxs", cmp_idxs, "[b, m, columns]", 3, q)
    _check_by_query("cmp_counts", cmp_counts, "[b, m]", 2, q)
    _check_by_query("window_counts", window_counts, "[b, m]", 2, q)
    topk = topk_idxs.shape[2]
    if certainly((n_window < 0) | (n_window > topk)):
        raise ArgumentError(
            f"n_window must be between 0 and the {topk} columns of topk_idxs, got {n_window}"
        )
    if cmp_idxs is not None and certainly(n_window != topk):
        raise ArgumentError(
            f"with cmp_idxs, all {topk} columns of topk_idxs are the window's, so n_window must "
            f"be {topk}, got {n_window}"
        )
    return Dsv4Call(
        op=op,
        q=q,
        window_pool=window_pool,
        cmp_pool=cmp_pool,
        attn_sink=attn_sink,
        topk_idxs=topk_idxs,
        n_window=n_window,
        scale=checked_scale("softmax_scale", softmax_scale, d),
        cmp_counts=cmp_counts,
        cmp_idxs=cmp_idxs,
        window_counts=window_counts,
        window_format=fp8_format.split(",")[0],
        cmp_format=fp8_format.split(",")[-1],
        statistics=statistics,
    )


def _autocast(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """Casting a pool would copy gigabytes, so compute in its dtype. Only the result is cast."""
    q, *pools = args[:3]
    dtype = next((pool.dtype for pool in pools if pool.dtype in FLOAT_DTYPES), dtype)
    return [dtype if q.dtype in FLOAT_DTYPES else None, *[None] * (len(args) - 1)]


_BY_QUERY = {"batch": 0, "queries": 1}
_SPLITS: dict[str, Splits] = {
    **dict.fromkeys(("q", "out", "lse", "peak"), _BY_QUERY | {"heads": 2}),
    **dict.fromkeys(("topk_idxs", "cmp_idxs", "cmp_counts", "window_counts"), _BY_QUERY),
    "attn_sink": {"heads": 0},
}


def _define(name: str, *statistics: str, counted_as: str | None = None) -> None:
    spec = OpSpec(
        name=name,
        arguments="Tensor q, Tensor window_pool, Tensor cmp_pool, Tensor? attn_sink, "
        "Tensor topk_idxs, SymInt n_window, float? softmax_scale=None, Tensor? cmp_counts=None, "
        "Tensor? cmp_idxs=None, Tensor? window_counts=None, "
        '*, str backend="auto", str fp8_format="ocp"',
        results=("out", *statistics),
        prepare=functools.partial(_prepare, counted_as or name, statistics),
        splits=lambda name, tensor, layout: _SPLITS.get(name, {}),
        autocast=_autocast,
        attends_over_tokens=False,
        counted_as=counted_as,
    )
    define_op(spec)


_define("sparse_dsv4")
_define("sparse_dsv4_with_lse", "lse")
_define("_flash_mla", "lse", "peak", counted_as="sparse_dsv4_with_lse")  # see Dsv4Call.statistics


def sparse_dsv4(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    cmp_idxs: Tensor | None = None,
    window_counts: Tensor | None = None,
    *,
    backend: str = "auto",
    fp8_format: str = "ocp",
) -> Tensor:
    """DeepSeek-V4 sparse attention over rows gathered from two pools.

    Args:
        q: [b, m, h, d].
        window_pool, cmp_pool: each [rows, d], [pages, page_size, d], or FP8 pages, which are uint8
            [pages, page_size, 584]. A row is both key and value, for all heads.
        attn_sink: [h], the unscaled logit of one more key whose value is zero; or None.
        topk_idxs: [b, m, topk] slots; in pages, a slot is `page * page_size + row`. One that is
            negative or past its pool's end is skipped.
        n_window: the first `n_window` columns name rows of `window_pool`, the rest of `cmp_pool`.
        softmax_scale: multiplies the logits; the default is `d ** -0.5`.
        cmp_counts: [b, m], how many `cmp_pool` columns are live. It is read on the device.
        cmp_idxs: [b, m, columns], the slots of `cmp_pool`, if `topk_idxs` has the window's alone.
        window_counts: as `cmp_counts`, for the window's columns.
        backend: as for `sage`.
        fp8_format: of the values in FP8 pages, "ocp" or "fnuz"; or the window's and the
            compressed pool's, as in "fnuz,ocp".

    Returns:
        A tensor like q. A query with no live column gives zeros.
    """
    return torch.ops.rocmattn.sparse_dsv4.default(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, plain(softmax_scale), cmp_counts,
        cmp_idxs, window_counts, backend=backend, fp8_format=fp8_format,
    )  # fmt: skip


def sparse_dsv4_with_lse(
    q: Tensor,
    window_pool: Tensor,
    cmp_pool: Tensor,
    attn_sink: Tensor | None,
    topk_idxs: Tensor,
    n_window: int,
    softmax_scale: float | None = None,
    cmp_counts: Tensor | None = None,
    cmp_idxs: Tensor | None = None,
    window_counts: Tensor | None = None,
    *,
    backend: str = "auto",
    fp8_format: str = "ocp",
) -> tuple[Tensor, Tensor]:
    """`sparse_dsv4`, and the natural log-sum-exp of the live columns' logits, as fp32 [b, m, h].

    It leaves out the sink, and is -inf for a query with no live column.
    """
    return torch.ops.rocmattn.sparse_dsv4_with_lse.default(
        q, window_pool, cmp_pool, attn_sink, topk_idxs, n_window, plain(softmax_scale), cmp_counts,
        cmp_idxs, window_counts, backend=backend, fp8_format=fp8_format,
    )  # fmt: skip
