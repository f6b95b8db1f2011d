"""The backward's first kernel: the gradient of q, and the statistics of each query's softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.backward.program import (
    BLOCK,
    Rows,
    Scaling,
    add_product,
    first_at,
    in_registers,
    list_width,
    packed,
    products,
    rows_of,
    scaling_of,
    schedule_of,
    scratch_rows,
    statistics_of,
    unmasked_scores,
    with_entries,
    with_log2_bias,
)
from torchattn_ops.common.backward.torch import LEAST_LOG2_SHARE
from torchattn_ops.common.device.keys import kv_matrices
from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF, round_to, to_fp32
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    addresses,
    from_row,
    head_matrix,
    live_rows,
    load_rows,
    offset_by,
    store_rows,
)
from torchattn_ops.common.device.sequences import sequence_bounds, sequence_of_slot
from torchattn_ops.common.device.visibility import KeyRange, key_range, visible
from torchattn_ops.core.launch import kernel

_LEAST_LOG2_SHARE = tl.constexpr(LEAST_LOG2_SHARE)


class _Queries(NamedTuple):
    """What stays fixed for a program's queries."""

    q: Rows
    grad_out: Rows
    delta: tl.tensor  # `grad_out . out`, less the gradient of the LSE
    log_gain: tl.tensor  # log2 of a factor on a row's weights, which keeps fp16 in its range
    scaling: Scaling


class _State(NamedTuple):
    """An online softmax, and the sum for q's gradient, which is relative to the same maximum."""

    acc: tl.tensor
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def _accumulate(
    state: _State,
    held: _Queries,
    scores: tl.tensor,
    grad_weights: tl.tensor,
    cap_slope: tl.tensor,
    keys: Rows,
    FMT: tl.constexpr,
) -> tl.tuple:
    """Take a softmax step, and add `weights * (grad_weights - delta) @ k`.

    Returns the new state, the factor on the old one, and the row sums of what multiplied k.
    """
    row_max, slope = tl.maximum(state.row_max, tl.max(scores, 1)), held.scaling.slope
    logs = (scores - row_max[:, None]) * slope
    weights = tl.exp2(logs + held.log_gain[:, None] if keys.tile.dtype.is_fp16() else logs)
    rescale = tl.exp2((state.row_max - row_max) * slope)
    grad_logits = weights * (grad_weights - held.delta[:, None])
    if cap_slope is not None:
        grad_logits *= cap_slope
    acc = add_product(state.acc * rescale[:, None], grad_logits, keys, FMT.dim, FMT)
    row_sum = state.row_sum * rescale + tl.sum(weights, 1)
    return _State(acc, row_max, row_sum), rescale, tl.sum(grad_logits, 1)


@triton.jit
def _visit_keys(
    state: _State,
    held: _Queries,
    k: Matrix,
    v: Matrix,
    mask: Matrix,
    mask_rows: tl.tensor,
    live_ptr: tl.tensor,
    seen: KeyRange,
    first: tl.tensor,
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAPPED: tl.constexpr,
    FULL: tl.constexpr,
) -> _State:
    """Run one iteration, over the BLOCK_N keys from `first` on. `mask` may be None."""
    columns = tl.arange(0, BLOCK_N)
    at = first + columns
    if mask is not None:
        tile = offset_by(mask, first.to(tl.int64) * mask.channel_stride)
        existing = columns if FULL else tl.minimum(columns, seen.end - 1 - first)
        entries = tl.load(addresses(tile, mask_rows, existing, FMT.use_int64))
    # A weight of zero would not cancel a NaN in the padding.
    is_whole: tl.constexpr = FULL and mask is None
    wanted = tl.full([BLOCK_N], 1, tl.int1) if is_whole else live_rows(at, seen.end, live_ptr)
    keys = rows_of(from_row(k, first), wanted, FMT.dim, FMT.block_d, FMT)
    values = rows_of(from_row(v, first), wanted, FMT.dim_v, FMT.block_dv, FMT)
    raw = products(held.q, keys, FMT.dim, FMT, FULL)
    grad_weights = products(held.grad_out, values, FMT.dim_v, FMT, FULL)
    scores = unmasked_scores(raw, held.scaling, CAPPED, FMT)
    cap_slope = 1 - scores * scores if CAPPED else None
    if mask is not None:
        scores = with_entries(scores, entries, held.scaling, FMT)
    if not FULL:
        is_visible = visible(seen, tl.arange(0, raw.shape[0]), at, VISIBILITY)
        scores = tl.where(is_visible, scores, NEG_INF)
    return _accumulate(state, held, scores, grad_weights, cap_slope, keys, FMT)[0]


@triton.jit
def _visit_means(
    state: _State,
    held: _Queries,
    k_means: Matrix,
    v_means: Matrix,
    centre_ptr: tl.tensor,
    taken: tl.tensor,
    bias_ptr: tl.tensor,
    blocks: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> _State:
    """Loop over the summaries. `taken` is what centring K's means took from each row's scores."""
    columns, channels = tl.arange(0, BLOCK_N), tl.arange(0, FMT.block_d)
    for_centre = tl.zeros_like(state.row_sum)
    for first in tl.range(0, blocks, BLOCK_N, num_stages=1, disable_licm=FMT.rdna):
        wanted = first + columns < blocks
        keys = rows_of(from_row(k_means, first), wanted, FMT.dim, FMT.block_d, FMT)
        values = rows_of(from_row(v_means, first), wanted, FMT.dim_v, FMT.block_dv, FMT)
        raw = products(held.q, keys, FMT.dim, FMT, FULL=False)
        grad_weights = products(held.grad_out, values, FMT.dim_v, FMT, FULL=False)
        scores = unmasked_scores(raw, held.scaling, False, FMT)
        bias = tl.load(bias_ptr + first + columns)[None, :]
        scores = with_log2_bias(scores, bias, held.scaling, FMT) + taken[:, None]
        state, rescale, added = _accumulate(state, held, scores, grad_weights, None, keys, FMT)
        for_centre = for_centre * rescale + added
    # This gather moves nothing, but keeps the load out of the loop's registers.
    centre = tl.gather(tl.load(centre_ptr + channels), channels, 0)
    acc = state.acc + for_centre[:, None] * centre[None, :]
    return _State(acc, state.row_max, state.row_sum)


@kernel(triton.jit)
def grad_q_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    given_lse_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    sink_terms_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    grad_out_strides: Strides,
    mask_strides: Strides,
    grad_q_strides: Strides,
    scale: tl.tensor,
    softcap: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    first_query: tl.tensor,
    query_count: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute `grad_q = scale * (P * (grad_out @ v.T - delta)) @ k`, where P is the weights.

    Grid: `slots` programs for each query head of the pass, one for each BLOCK_M of the
    `query_count` queries from `first_query`. A program takes the softmax again, online, so the
    weights sum to one whichever kernel ran the forward.

    - q, grad_q: [B, H, Tq, D]; out, grad_out: [B, H, Tq, Dv]; k, v: [B, kv_heads, keys, D or Dv].
    - statistics: fp32 scratch for each query head of the pass; see `Statistics`.

    The others may be None:

    - grad_lse: fp32 [B * H, Tq], over the share of the weight that a sink leaves.
    - given_lse: fp32 [B * H, Tq], over these keys and others, which take the rest of the weight.
    - sink: fp32 [H]. sink_terms: fp32 [B * H, Tq], whose sum is its gradient.
    - mask, live, cu_q, cu_k, left, right and softcap: as for `sage_kernel`.
    - indices, counts, weighted_counts, summary_bias and the means: as for `sol_kernel` at "full".
    """
    local_head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    if VISIBILITY.right is not None:  # the tiles with the most keys start first
        slot = slots - 1 - slot
    sequence, first = sequence_of_slot(slot, cu_q_ptr, sequences, query_count, BLOCK_M)
    stops: tl.constexpr = VISIBILITY.right == 0 and not VISIBILITY.lower_right
    q_seq, k_seq = sequence_bounds(cu_q_ptr, cu_k_ptr, sequence, query_count, keys, stops)
    if first >= q_seq.length:
        return
    seen = key_range(q_seq, k_seq, first, left, right, VISIBILITY, BLOCK_M, BLOCK_N)
    heads, head, local_kv = kv_heads * group, first_head * group + local_head, local_head // group
    own, at = tl.arange(0, BLOCK_M), q_seq.start + first
    exists, token = own < q_seq.length - first, first_query + at
    of_head = head.to(tl.int64) * query_count + at  # only a dense call has an LSE or a sink

    q_rows = from_row(head_matrix(q_ptr, q_strides, head, heads), token)
    grad_rows = from_row(head_matrix(grad_out_ptr, grad_out_strides, head, heads), token)
    out_rows = from_row(head_matrix(out_ptr, out_strides, head, heads), token)
    grad_out = rows_of(grad_rows, exists, FMT.dim_v, FMT.block_dv, FMT)
    out = load_rows(out_rows, own, exists, tl.arange(0, FMT.block_dv), FMT.dim_v, FMT.use_int64)
    through_out = tl.sum(to_fp32(grad_out.tile) * to_fp32(out), 1)
    delta, bound = through_out, 2 * tl.sum(tl.abs(to_fp32(grad_out.tile)), 1)
    if grad_lse_ptr is not None:
        grad_lse = tl.load(grad_lse_ptr + of_head + own, exists, 0.0)
        delta, bound = delta - grad_lse, bound + tl.abs(grad_lse)
    # With this gain, no gradient of a logit is larger than the largest value. It must never be
    # zero, or an overflow in grad_out would look like an empty row, and GradScaler would miss it.
    log_gain = (
        -tl.log2(tl.clamp(bound, 1e-18, 1e18)) if out.dtype.is_fp16() else tl.zeros_like(bound)
    )
    q = rows_of(q_rows, exists, FMT.dim, FMT.block_d, FMT)
    scaling = scaling_of(scale, softcap, FMT)
    if summary_bias_ptr is not None:
        means_centre_ptr += local_kv.to(tl.int64) * FMT.block_d
        centre = tl.load(means_centre_ptr + tl.arange(0, FMT.block_d))
        taken = tl.gather(tl.sum(to_fp32(q.tile) * centre[None, :], 1), own, 0)
        taken = unmasked_scores(taken, scaling, False, FMT) * (scaling.unit if FMT.additive else 1)
    if FMT.q_in_registers:
        q = in_registers(q)
    held = _Queries(q, grad_out, delta, log_gain, scaling)

    k, v = kv_matrices(
        k_ptr, v_ptr, k_strides, v_strides, first_head + local_kv, kv_heads, k_seq.start
    )
    if mask_ptr is None:
        mask: tl.constexpr = None
    else:
        mask = from_row(head_matrix(mask_ptr, mask_strides, head, heads), token)
        live_ptr += (first_head + local_kv).to(tl.int64) * keys
    mask_rows = tl.arange(0, 1) if FMT.key_mask else tl.minimum(own, q_seq.length - first - 1)
    list_row = local_head * tl.cdiv(query_count, BLOCK) + first // BLOCK
    list_start = list_row.to(tl.int64) * list_width(keys)
    row_ptr = None if indices_ptr is None else indices_ptr + list_start
    schedule = schedule_of(seen, counts_ptr, weighted_counts_ptr, list_row, BLOCK_N)
    block_d: tl.constexpr = FMT.block_d
    capped: tl.constexpr = softcap is not None
    zeros = tl.zeros([BLOCK_M], tl.float32)
    state = _State(tl.zeros([BLOCK_M, block_d], tl.float32), zeros + LOWEST, zeros)
    for offset in tl.range(schedule.full_start, schedule.full_end, BLOCK_N, disable_licm=FMT.rdna):
        key = first_at(offset, seen, row_ptr, VISIBILITY, BLOCK_N, FMT, FULL=True)
        state = _visit_keys(
            state, held, k, v, mask, mask_rows, live_ptr, seen, key, FMT, VISIBILITY, BLOCK_N,
            capped, FULL=True,
        )  # fmt: skip
    for offset in tl.range(
        schedule.partial_start, schedule.partial_end, BLOCK_N, num_stages=1, disable_licm=True
    ):
        key = first_at(offset, seen, row_ptr, VISIBILITY, BLOCK_N, FMT, False, mask is not None)
        state = _visit_keys(
            state, held, k, v, mask, mask_rows, live_ptr, seen, key, FMT, VISIBILITY, BLOCK_N,
            capped, FULL=False,
        )  # fmt: skip
    if summary_bias_ptr is not None:
        blocks = tl.cdiv(keys, BLOCK)
        state = _visit_means(
            state,
            held,
            scratch_rows(k_means_ptr, local_kv, blocks, 0, FMT.block_d),
            scratch_rows(v_means_ptr, local_kv, blocks, 0, FMT.block_dv),
            means_centre_ptr,
            taken,
            summary_bias_ptr + list_start,
            blocks,
            FMT,
            BLOCK_N,
        )

    is_empty = state.row_sum == 0
    row_sum = tl.where(is_empty, 1.0, state.row_sum)
    log_sum, factor = tl.log2(row_sum) - log_gain, scale / row_sum
    if sink_ptr is not None:
        lse = tl.where(is_empty, 0.0, state.row_max * held.scaling.slope + log_sum)
        odds = tl.exp2(
            tl.minimum(tl.load(sink_ptr + head % heads) * LOG2E - lse, -_LEAST_LOG2_SHARE)
        )
        log_sum, factor = log_sum + tl.log2(1 + odds), factor / (1 + odds)
        tl.store(sink_terms_ptr + of_head + own, -odds / (1 + odds) * through_out, exists)
    if given_lse_ptr is not None:
        own_lse = state.row_max * held.scaling.slope + log_sum
        excess = tl.load(given_lse_ptr + of_head + own, exists, 0.0) * LOG2E - own_lse
        excess = tl.where(is_empty | (excess < 0), 0.0, excess)  # a NaN stays
        log_sum, factor = log_sum + excess, factor * tl.exp2(-excess)
    statistics = statistics_of(statistics_ptr, local_head, query_count, at)
    tl.store(statistics.softmax_ptr + own, packed(state.row_max, log_sum), exists)
    if summary_bias_ptr is not None:
        tl.store(statistics.means_softmax_ptr + own, packed(state.row_max - taken, log_sum), exists)
    tl.store(statistics.delta_ptr + own, tl.where(is_empty, 0.0, delta), exists)
    grad_q = round_to(tl.where(is_empty[:, None], 0.0, state.acc * factor[:, None]), out.dtype)
    grad_q_rows = from_row(head_matrix(grad_q_ptr, grad_q_strides, head, heads), token)
    store_rows(grad_q_rows, own, exists, tl.arange(0, block_d), FMT.dim, grad_q, FMT.use_int64)
