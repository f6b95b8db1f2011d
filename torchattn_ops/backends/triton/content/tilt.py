"""The kernel that adds to the output how far each query draws its summaries' values."""

import triton
import triton.language as tl

from ..device.numbers import dot, finite, narrowed
from ..device.rows import Strides, head_rows, load_rows, store_rows
from ..launch import kernel
from ..sparse.program import BLOCK, order_of


@kernel(triton.jit)
def tilt_kernel(
    q_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    mean_spreads_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """One program for each row of the block list. A dot takes PIECE channels of q."""
    row, local_head = tl.program_id(0).to(tl.int64), tl.program_id(0) // row_count
    head, heads = first_head * group + local_head, kv_heads * group
    places = (first_row + tl.program_id(0) % row_count) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(order_of(q_order_ptr, local_head, queries) + tl.minimum(places, queries - 1))
    shares = tl.load(summary_shares_ptr + row * BLOCK + tl.arange(0, BLOCK))
    of_logits, of_values = (
        tl.load(mean_spreads_ptr + 2 * row),
        tl.load(mean_spreads_ptr + 2 * row + 1),
    )
    slope_ptr += (local_head // group).to(tl.int64) * (FORM.pad * FORM.pad_v)
    columns, matrix = tl.arange(0, FORM.pad_v), head_rows(q_ptr, q_strides, head, heads)
    pad_v: tl.constexpr = FORM.pad_v
    pull = tl.zeros([BLOCK, pad_v], tl.float32)
    for piece in range(0, FORM.pad, PIECE):
        channels = piece + tl.arange(0, PIECE)
        q = load_rows(matrix, tokens, None, channels, FORM.dim)
        if q.dtype != tl.bfloat16:
            q = narrowed(q.to(tl.float32), tl.bfloat16)
        pull = dot(q, tl.load(slope_ptr + channels[:, None] * pad_v + columns[None, :]), pull)
    pull *= of_logits * scale
    size = shares * of_values * tl.rsqrt(1 + tl.sum(pull * pull, 1))

    matrix = head_rows(out_ptr, out_strides, head, heads)
    out = load_rows(matrix, tokens, places < queries, columns, FORM.dim_v).to(tl.float32)
    out += finite(pull * size[:, None])
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if dtype.is_fp16():
        out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    store_rows(matrix, tokens, places < queries, columns, FORM.dim_v, narrowed(out, dtype))
