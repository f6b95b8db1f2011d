"""The ops sparse_dsv4, sparse_dsv4_with_lse and write_fp8_pages.

Each function's signature is its op's schema.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core.checks import FLOAT_DTYPES, plain
from torchattn_ops.core.registry import define_op, non_default_options
from torchattn_ops.core.spec import Dtypes, OpSpec, Splits, cast_nothing
from torchattn_ops.ops.dsv4.spec import Dsv4Call, WritePagesCall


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
    window_indptr: Tensor | None = None,
    cmp_indptr: Tensor | None = None,
    *,
    backend: str = "auto",
    fp8_format: str = "ocp",
    interleaved: bool = True,
) -> Tensor:
    """DeepSeek-V4 sparse attention over rows gathered from two pools.

    Args:
        q: [b, m, h, d].
        window_pool, cmp_pool: each [rows, d] or [pages, page_size, d]; or quantised, as uint8 with
            584, 528 or 288 bytes in place of d. A row is both key and value, for all heads.
        attn_sink: [h], the unscaled logit of one more key whose value is zero; or None.
        topk_idxs: [b, m, topk] slots; in pages, a slot is `page * page_size + row`. One that is
            negative or past its pool's end is skipped.
        n_window: the first `n_window` columns name rows of `window_pool`, the rest of `cmp_pool`.
        softmax_scale: multiplies the logits; the default is `d ** -0.5`.
        cmp_counts: [b, m], how many `cmp_pool` columns are live. It is read on the device.
        cmp_idxs: [b, m, columns], the slots of `cmp_pool`, if `topk_idxs` has the window's alone.
        window_counts: as `cmp_counts`, for the window's columns.
        window_indptr: [b * m + 1], which makes the window's list ragged (CSR). `topk_idxs` is then
            1-D, `n_window` is its length, and query i has `topk_idxs[indptr[i]:indptr[i + 1]]`.
            It is read on the device, and clamped.
        cmp_indptr: the same for `cmp_idxs`.
        backend: as for `sage`.
        fp8_format: of the values in FP8 pages, "ocp" or "fnuz"; or the window's and the
            compressed pool's, as in "fnuz,ocp".
        interleaved: with 528 or 288 bytes, whether each row's scales follow its values. If not, a
            page has all its values and then all its scales, as it always does with 584.

    Returns:
        A tensor like q. A query with no live column gives zeros.
    """
    options = non_default_options(
        "sparse_dsv4", backend=backend, fp8_format=fp8_format, interleaved=interleaved
    )
    return torch.ops.rocmattn.sparse_dsv4.default(
        q,
        window_pool,
        cmp_pool,
        attn_sink,
        topk_idxs,
        n_window,
        plain(softmax_scale),
        cmp_counts,
        cmp_idxs,
        window_counts,
        window_indptr,
        cmp_indptr,
        **options,
    )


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
    window_indptr: Tensor | None = None,
    cmp_indptr: Tensor | None = None,
    *,
    backend: str = "auto",
    fp8_format: str = "ocp",
    interleaved: bool = True,
) -> tuple[Tensor, Tensor]:
    """`sparse_dsv4`, and the natural log-sum-exp of the live columns' logits, as fp32 [b, m, h].

    It leaves out the sink, and is -inf for a query with no live column.
    """
    options = non_default_options(
        "sparse_dsv4_with_lse", backend=backend, fp8_format=fp8_format, interleaved=interleaved
    )
    return torch.ops.rocmattn.sparse_dsv4_with_lse.default(
        q,
        window_pool,
        cmp_pool,
        attn_sink,
        topk_idxs,
        n_window,
        plain(softmax_scale),
        cmp_counts,
        cmp_idxs,
        window_counts,
        window_indptr,
        cmp_indptr,
        **options,
    )


def write_fp8_pages(
    pages: Tensor,
    rows: Tensor,
    slots: Tensor,
    *,
    fp8_format: str = "ocp",
    backend: str = "auto",
    interleaved: bool = True,
) -> None:
    """Quantise rows into the FP8 pages that `sparse_dsv4` reads, in place.

    Args:
        pages: a quantised pool, uint8 with rows of 584, 528 or 288 bytes.
        rows: [..., 512].
        slots: [...], each `page * page_size + row`. One that is negative or past the end is
            skipped. The others must be distinct.
        fp8_format: "ocp" or "fnuz".
        backend: as for `sage`.
        interleaved: as for `sparse_dsv4`.
    """
    options = non_default_options(
        "write_fp8_pages", fp8_format=fp8_format, backend=backend, interleaved=interleaved
    )
    torch.ops.rocmattn.write_fp8_pages.default(pages, rows, slots, **options)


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


def _layout(arguments: Mapping[str, Any]) -> str:
    offsets = arguments.get("window_indptr"), arguments.get("cmp_indptr")
    return "dense" if all(each is None for each in offsets) else "ragged"


def _splits(name: str, tensor: Tensor, layout: str) -> Splits:
    """A ragged list cannot be cut at a query without reading it, so only the heads are sharded."""
    ways = _SPLITS.get(name, {})
    return {way: dim for way, dim in ways.items() if layout == "dense" or way == "heads"}


_DSV4 = define_op(
    OpSpec(
        name="sparse_dsv4",
        function=sparse_dsv4,
        call=Dsv4Call,
        splits=_splits,
        layout_of=_layout,
        autocast=_autocast,
        attends_over_tokens=False,
    )
)
_WITH_LSE = define_op(
    dataclasses.replace(
        _DSV4, name="sparse_dsv4_with_lse", function=sparse_dsv4_with_lse, results=("out", "lse")
    )
)
define_op(  # for the flash_mla stand-in; see `Dsv4Call.statistics`
    dataclasses.replace(
        _WITH_LSE, name="_flash_mla", results=("out", "lse", "peak"), counted_as=_WITH_LSE.name
    )
)
define_op(
    OpSpec(
        name="write_fp8_pages",
        function=write_fp8_pages,
        call=WritePagesCall,
        results=(),
        schema_types={"pages": "Tensor(a!)"},
        splits=lambda name, tensor, layout: {},
        autocast=cast_nothing,
        attends_over_tokens=False,
    )
)
