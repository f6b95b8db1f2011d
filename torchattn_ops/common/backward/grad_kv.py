"""The backward's second kernel: the gradients of k and v. Its tiles are [keys, queries]."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.backward.program import (
    BLOCK,
    Rows,
    Scaling,
    Statistics,
    add_product,
    first_at,
    list_width,
    products,
    rows_of,
    scaling_of,
    schedule_of,
    scratch_rows,
    statistics_of,
    unmasked_scores,
    unpacked,
    with_entries,
    with_log2_bias,
)
from torchattn_ops.common.device.keys import kv_matrices
from torchattn_ops.common.device.numbers import round_to
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    addresses,
    from_row,
    head_matrix,
    live_rows,
    offset_by,
    store_rows,
)
from torchattn_ops.common.device.sequences import sequence_bounds, sequence_of_slot
from torchattn_ops.common.device.visibility import KeyRange, key_range, visible
from torchattn_ops.core.launch import kernel


class _Keys(NamedTuple):
    """What stays fixed for a program's keys."""

    k: Rows
    v: Rows
    existing: tl.tensor  # each key's row in the tile, or the last row for one past the end
    scaling: Scaling


class _Queries(NamedTuple):
    """One query head of a sequence. `mask` and `summary_bias` may be None."""

    q: Matrix
    grad_out: Matrix
    statistics: Statistics
    mask: Matrix  # [keys, queries], from the program's first key
    summary_bias: Matrix  # [query blocks, key blocks], likewise


@triton.jit
def _visit_queries(
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    held: _Keys,
    head: _Queries,
    seen: KeyRange,
    first: tl.tensor,
    FMT: tl.constexpr,
    SEEN_BY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAPPED: tl.constexpr,
    FOR_K: tl.constexpr,
    FOR_V: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tuple:
    """Add the terms of the BLOCK_N queries from `first` on."""
    columns = tl.arange(0, BLOCK_N)
    at = first + columns
    wanted = tl.full([BLOCK_N], 1, tl.int1) if FULL else at < seen.end
    if head.mask is not None:
        tile = offset_by(head.mask, first.to(tl.int64) * head.mask.channel_stride)
        existing = columns if FULL else tl.minimum(columns, seen.end - 1 - first)
        existing = tl.arange(0, 1) if FMT.key_mask else existing
        entries = tl.load(addresses(tile, held.existing, existing, FMT.use_int64))
    q = rows_of(from_row(head.q, first), wanted, FMT.dim, FMT.block_d, FMT)
    grad_out = rows_of(from_row(head.grad_out, first), wanted, FMT.dim_v, FMT.block_dv, FMT)
    scores = unmasked_scores(products(held.k, q, FMT.dim, FMT, FULL), held.scaling, CAPPED, FMT)
    cap_slope = 1 - scores * scores if CAPPED else None
    if head.mask is not None:
        scores = with_entries(scores, entries, held.scaling, FMT)
    if head.summary_bias is not None:
        bias = tl.load(from_row(head.summary_bias, first // BLOCK).ptr + held.existing)
        scores = with_log2_bias(scores, bias[:, None], held.scaling, FMT)
    statistics = head.statistics
    at_ptr = statistics.softmax_ptr if head.summary_bias is None else statistics.means_softmax_ptr
    row_max, log_sum = unpacked(tl.load(at_ptr + first + columns))
    weights = tl.exp2((scores - row_max[None, :]) * held.scaling.slope - log_sum[None, :])
    delta = tl.load(statistics.delta_ptr + first + columns)
    if not FULL:  # the statistics past the last query may be anything
        weights = tl.where(visible(seen, tl.arange(0, scores.shape[0]), at, SEEN_BY), weights, 0.0)
        delta = tl.where(wanted, delta, 0.0)
    if FOR_K:  # after the weights, so that this dot need not share the registers with the scores
        grad_weights = products(held.v, grad_out, FMT.dim_v, FMT, FULL)
    if FOR_V:
        grad_v = add_product(grad_v, weights, grad_out, FMT.dim_v, FMT)
    if FOR_K:
        grad_logits = weights * (grad_weights - delta[None, :])
        if CAPPED:
            grad_logits *= cap_slope
        grad_k = add_product(grad_k, grad_logits, q, FMT.dim, FMT)
    return grad_k, grad_v


@triton.jit
def _store(
    grad: tl.tensor,
    matrix: Matrix,
    exists: tl.tensor,
    of_mean_ptr: tl.tensor,
    shares: tl.tensor,
    dim: tl.constexpr,
    FMT: tl.constexpr,
) -> None:
    """Store a gradient, after adding each key's share of the gradient of its block's mean."""
    rows, channels = tl.arange(0, grad.shape[0]), tl.arange(0, grad.shape[1])
    if of_mean_ptr is not None:
        grad += shares[:, None] * tl.load(of_mean_ptr + channels, channels < dim, 0.0)[None, :]
    rounded = round_to(grad, matrix.ptr.dtype.element_ty)
    store_rows(matrix, rows, exists, channels, dim, rounded, FMT.use_int64)


@kernel(triton.jit)
def grad_kv_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    grad_k_means_ptr: tl.tensor,
    grad_v_means_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    grad_out_strides: Strides,
    mask_strides: Strides,
    grad_k_strides: Strides,
    grad_v_strides: Strides,
    scale: tl.tensor,
    softcap: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    first_head: tl.tensor,
    head_count: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    splits: tl.tensor,
    FMT: tl.constexpr,
    SEEN_BY: tl.constexpr,
    IN_PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `grad_v = P.T @ grad_out`, `grad_k = scale * (P * (grad_out @ v.T - delta)).T @ q`.

    Grid: for each of `splits` shares of the queries and each KV head of the pass, `slots` programs,
    one for each BLOCK_M keys. A program adds up all the query heads of its GQA group, so nothing is
    added atomically. SEEN_BY is the `Visibility`, transposed.

    The tensors are those of `grad_q_kernel`, except:

    - grad_k, grad_v: shaped as k and v, or IN_PARTS fp32 [splits, head_count, keys, block_d or
      block_dv]. One of them may be None.
    - indices, counts, weighted_counts: for each query head and key block, its query blocks.
    - shares: fp32 [B, keys], and grad_k_means and grad_v_means: fp32 [head_count, blocks, block_d
      or block_dv], if there are summaries.
    - Given summary_bias, k and v are the block means, and `keys` counts those.
    """
    slot, part = tl.program_id(0) % slots, tl.program_id(0) // slots
    local_kv, split = part % head_count, part // head_count
    sequence, first = sequence_of_slot(slot, cu_k_ptr, sequences, keys, BLOCK_M)
    q_seq, k_seq = sequence_bounds(cu_q_ptr, cu_k_ptr, sequence, query_count, keys, False)
    if first >= k_seq.length:
        return
    seen = key_range(k_seq, q_seq, first, right, left, SEEN_BY, BLOCK_M, BLOCK_N)
    heads, kv_head, token = kv_heads * group, first_head + local_kv, k_seq.start + first
    own = tl.arange(0, BLOCK_M)
    exists = own < k_seq.length - first

    if summary_bias_ptr is None:
        k, v = kv_matrices(k_ptr, v_ptr, k_strides, v_strides, kv_head, kv_heads, token)
    else:
        k = scratch_rows(k_ptr, local_kv, keys, token, FMT.block_d)
        v = scratch_rows(v_ptr, local_kv, keys, token, FMT.block_dv)
    if live_ptr is not None:
        live_ptr += kv_head.to(tl.int64) * keys
    stops: tl.constexpr = SEEN_BY.left == 0 and not SEEN_BY.lower_right
    read = tl.minimum(k_seq.length, q_seq.length) if stops else k_seq.length
    wanted = live_rows(first + own, read, live_ptr)  # the others may hold NaN
    held = _Keys(
        k=rows_of(k, wanted, FMT.dim, FMT.block_d, FMT),
        v=rows_of(v, wanted, FMT.dim_v, FMT.block_dv, FMT),
        existing=tl.minimum(own, k_seq.length - first - 1),
        scaling=scaling_of(scale, softcap, FMT),
    )
    block_d: tl.constexpr = FMT.block_d
    block_dv: tl.constexpr = FMT.block_dv
    capped: tl.constexpr = softcap is not None
    grad_k = tl.zeros([BLOCK_M, block_d], tl.float32)
    grad_v = tl.zeros([BLOCK_M, block_dv], tl.float32)
    for member in tl.range(group, num_stages=1, disable_licm=True):
        local_head, index = local_kv * group + member, kv_head * group + member
        if mask_ptr is None:
            mask: tl.constexpr = None
        else:
            given = head_matrix(mask_ptr, mask_strides, index, heads)
            mask = from_row(Matrix(given.ptr, given.channel_stride, given.row_stride), first)
        if summary_bias_ptr is None:
            summary_bias: tl.constexpr = None
        else:
            width = tl.cdiv(keys, BLOCK) * BLOCK
            before = local_head.to(tl.int64) * tl.cdiv(query_count, BLOCK) * width
            summary_bias = Matrix(summary_bias_ptr + before + first, width, 1)
        start = first_query + q_seq.start
        q = head_matrix(q_ptr, q_strides, index, heads)
        grad_out = head_matrix(grad_out_ptr, grad_out_strides, index, heads)
        if FMT.token_strides is not None:
            q = Matrix(q.ptr, FMT.token_strides[0], 1)
            grad_out = Matrix(grad_out.ptr, FMT.token_strides[1], 1)
        head = _Queries(
            from_row(q, start),
            from_row(grad_out, start),
            statistics_of(statistics_ptr, local_head, query_count, q_seq.start),
            mask,
            summary_bias,
        )
        list_row = local_head * tl.cdiv(keys, BLOCK) + first // BLOCK
        list_start = list_row.to(tl.int64) * list_width(query_count)
        row_ptr = None if indices_ptr is None else indices_ptr + list_start
        full_start, full_end, partial_start, partial_end = schedule_of(
            seen, counts_ptr, weighted_counts_ptr, list_row, BLOCK_N
        )
        if IN_PARTS:  # the splits share the full tiles, and the first takes the others
            share = tl.cdiv(full_end - full_start, splits * BLOCK_N) * BLOCK_N
            full_start += split * share
            full_end = tl.minimum(full_end, full_start + share)
            partial_end = tl.where(split == 0, partial_end, partial_start)
        for offset in tl.range(full_start, full_end, BLOCK_N, disable_licm=FMT.rdna):
            query = first_at(offset, seen, row_ptr, SEEN_BY, BLOCK_N, FMT, FULL=True)
            grad_k, grad_v = _visit_queries(
                grad_k, grad_v, held, head, seen, query, FMT, SEEN_BY, BLOCK_N, capped,
                grad_k_ptr is not None, grad_v_ptr is not None, FULL=True,
            )  # fmt: skip
        for offset in tl.range(
            partial_start, partial_end, BLOCK_N, num_stages=1, disable_licm=True
        ):
            query = first_at(offset, seen, row_ptr, SEEN_BY, BLOCK_N, FMT, FULL=False)
            grad_k, grad_v = _visit_queries(
                grad_k, grad_v, held, head, seen, query, FMT, SEEN_BY, BLOCK_N, capped,
                grad_k_ptr is not None, grad_v_ptr is not None, FULL=False,
            )  # fmt: skip

    if shares_ptr is None:
        shares: tl.constexpr = None
    else:
        shares_ptr += (kv_head // kv_heads).to(tl.int64) * keys + first
        shares = tl.load(shares_ptr + own, own < tl.where(split == 0, keys - first, 0), 0.0)
    block = (local_kv * tl.cdiv(keys, BLOCK) + first // BLOCK).to(tl.int64)
    if grad_k_ptr is not None:
        if IN_PARTS:
            rows = scratch_rows(grad_k_ptr, part, keys, token, block_d)
        else:
            rows = from_row(head_matrix(grad_k_ptr, grad_k_strides, kv_head, kv_heads), token)
        of_mean_ptr = None if shares_ptr is None else grad_k_means_ptr + block * block_d
        _store(grad_k * scale, rows, exists, of_mean_ptr, shares, FMT.dim, FMT)
    if grad_v_ptr is not None:
        if IN_PARTS:
            rows = scratch_rows(grad_v_ptr, part, keys, token, block_dv)
        else:
            rows = from_row(head_matrix(grad_v_ptr, grad_v_strides, kv_head, kv_heads), token)
        of_mean_ptr = None if shares_ptr is None else grad_v_means_ptr + block * block_dv
        _store(grad_v, rows, exists, of_mean_ptr, shares, FMT.dim_v, FMT)
