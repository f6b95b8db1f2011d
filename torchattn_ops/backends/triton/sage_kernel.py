"""Sage's attention kernel."""

import triton
import triton.language as tl

from .attend import (
    accumulate_tile,
    finish_rows,
    key_source,
    log_sum_exp,
    prepare_queries,
    score_tile,
    start_state,
    with_bias,
)
from .softmax import LOG2E, NEG_INF, narrowed
from .statistics import SCALE_ROWS
from .tiles import extents, head_start, load_rows, locate, store_rows


@triton.jit(do_not_specialize=["first_head", "kv_heads", "group", "sequences", "queries", "keys", "all_tiles", "size_class"])  # fmt: skip
def sage_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    out_strides: tl.tuple,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    all_tiles: tl.tensor,
    size_class: tl.tensor,
    F: tl.constexpr,
    CAUSAL: tl.constexpr,
    KEY_MASK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each ROWS queries of each head. KEY_MASK: all queries share one mask row."""
    slots = tl.cdiv(queries, ROWS) if cu_q_ptr is None else queries // ROWS + sequences
    local_head, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    if CAUSAL:  # the longest rows start first
        slot = slots - 1 - slot
    sequence, first = locate(cu_q_ptr, slot, sequences, queries, ROWS)
    q_start, q_length, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= q_length:
        return
    head, heads = first_head * group + local_head, kv_heads * group
    local_kv = (local_head // group).to(tl.int64)
    tile = local_kv * all_tiles + start // F.tile + sequence
    source = key_source(
        k_ptr, v_ptr, steps_ptr, k_strides, v_strides, head // group, kv_heads, start, tile, F
    )
    if F.quantised:
        scales_ptr += (local_kv * sequences + sequence) * (SCALE_ROWS * F.width)
    if mask_ptr is not None:
        mask_ptr = head_start(mask_ptr, mask_strides, head, heads)
        live_ptr += (head // group).to(tl.int64) * keys

    rows = first + tl.arange(0, ROWS)
    q_ptr = head_start(q_ptr, q_strides, head, heads)
    q = load_rows(q_ptr, q_strides, q_start + rows, rows < q_length, tl.arange(0, F.pad), F.dim)
    q, row_scale, removed = prepare_queries(q, scale, scales_ptr, tl.arange(0, F.pad), F)
    acc, state = start_state(ROWS, F.pad_v)

    # Tiles in which every query sees every key come first, and need no mask.
    whole_end, end = length // KEYS * KEYS, length
    if CAUSAL:
        whole_end = tl.minimum(whole_end, first // KEYS * KEYS)
        end = tl.minimum(end, first + ROWS)
    if mask_ptr is None:
        for at in range(0, whole_end, KEYS):
            scores, tile_scale = score_tile(q, row_scale, source, at, None, KEYS, F)
            acc, state = accumulate_tile(
                acc, state, scores, tile_scale, source, at, None, None, q.dtype, F
            )
    else:
        whole_end = 0
    for at in tl.range(whole_end, end, KEYS, num_stages=1 if mask_ptr is None else None):
        scores, tile_scale = score_tile(q, row_scale, source, at, end, KEYS, F)
        columns = at + tl.arange(0, KEYS)
        visible = (columns < end)[None, :]
        if mask_ptr is not None:
            mask_at = mask_ptr + columns.to(tl.int64)[None, :] * mask_strides[3]
            if not KEY_MASK:
                mask_at += rows.to(tl.int64)[:, None] * mask_strides[2]
                visible &= (rows < q_length)[:, None]
            mask = tl.load(mask_at, mask=visible, other=0)
            if mask.dtype.is_int():
                visible &= mask != 0
            else:
                bias = mask.to(tl.float32)
                visible &= bias != NEG_INF
                bias = tl.where(bias < -1e30, -1e30, bias)  # finfo.min would overflow
                scores, tile_scale = with_bias(scores, tile_scale, bias * LOG2E)
        if CAUSAL:
            visible &= columns[None, :] <= rows[:, None]
        scores = tl.where(visible, scores.to(tl.float32), NEG_INF)
        acc, state = accumulate_tile(
            acc, state, scores, tile_scale, source, at, end, live_ptr, q.dtype, F
        )

    out = finish_rows(acc, state[0], scales_ptr, tl.arange(0, F.pad_v), F)
    out = narrowed(out, out_ptr.dtype.element_ty)
    out_ptr = head_start(out_ptr, out_strides, head, heads)
    store_rows(out_ptr, out_strides, q_start + rows, rows < q_length, tl.arange(0, F.pad_v), F.dim_v, out)
    if lse_ptr is not None:
        lse_ptr += head.to(tl.int64) * queries
        tl.store(lse_ptr + rows, log_sum_exp(state, removed, F), mask=rows < q_length)
