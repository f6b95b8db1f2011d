"""Sage's attention kernel."""

import triton
import triton.language as tl

from .attend import (
    accumulate_tile,
    key_source,
    load_queries,
    log_sum_exp,
    score_tile,
    start_state,
    store_output,
    with_bias,
)
from .softmax import LOG2E, NEG_INF
from .statistics import SCALE_ROWS
from .tiles import SIZES, at_token, extents, head_start, locate, offsets


@triton.jit
def _attend_tile(
    acc: tl.tensor,
    state: tl.tuple,
    queries_of: tl.tuple,
    source: tl.tuple,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    F: tl.constexpr,
    DIAGONAL: tl.constexpr,
    KEY_MASK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Attend to the keys from `first` on. `end` is None for a whole tile."""
    columns = tl.arange(0, KEYS)
    partly: tl.constexpr = DIAGONAL or mask_ptr is not None
    if mask_ptr is not None:
        # Loaded after the dot, the mask would impose its layout on the whole softmax.
        strides = queries_of[4]
        mask_ptr += tl.cast(first, tl.int64) * strides[3]
        mask_rows = tl.arange(0, 1) if KEY_MASK else queries_of[3]
        mask_columns = columns if end is None else tl.minimum(columns, end - 1 - first)
        mask = tl.load(mask_ptr + offsets(strides, mask_rows, mask_columns, F.wide))
    scores, scale, v = score_tile(
        queries_of[0], queries_of[1], source, first, end, live_ptr, KEYS, F, partly
    )
    if mask_ptr is not None:
        if mask.dtype.is_int():
            scores = tl.where(mask != 0, scores.to(tl.float32), NEG_INF)
        else:
            bias = mask.to(tl.float32)
            finite = tl.clamp(bias, -1e30, 1e30, tl.PropagateNan.ALL)  # finfo.min would overflow
            scores, scale = with_bias(scores, scale, finite * LOG2E)
            scores = tl.where(bias == NEG_INF, NEG_INF, scores)
    if end is not None:
        last = tl.minimum(queries_of[2], end - 1)[:, None] if DIAGONAL else end - 1
        scores = tl.where((first + columns)[None, :] <= last, scores.to(tl.float32), NEG_INF)
    return accumulate_tile(acc, state, scores, scale, v, F)


@triton.jit(do_not_specialize=SIZES)
def sage_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    key_steps_ptr: tl.tensor,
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
    second_copy: tl.tensor,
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
    kv_head = head // group
    if key_steps_ptr is None:
        edge_source = key_source(
            k_ptr, v_ptr, steps_ptr, k_strides, v_strides, kv_head, kv_heads, start, tile, F, False
        )
    else:
        k_copy = k_ptr + second_copy.to(tl.int64) * (F.tile * F.pad)
        edge_source = key_source(k_copy, v_ptr, key_steps_ptr, 0, 0, 0, 0, 0, tile, F, True)
    source = edge_source
    if steps_ptr is not None and key_steps_ptr is not None:
        source = key_source(k_ptr, v_ptr, steps_ptr, 0, 0, 0, 0, 0, tile, F, False)
    if F.quantised:
        scales_ptr += (local_kv * sequences + sequence) * (SCALE_ROWS * F.width)
    if mask_ptr is not None:
        mask_ptr = at_token(head_start(mask_ptr, mask_strides, head, heads), mask_strides, first)
        live_ptr += kv_head.to(tl.int64) * keys

    rows, count = tl.arange(0, ROWS), q_length - first
    q_ptr = at_token(head_start(q_ptr, q_strides, head, heads), q_strides, q_start + first)
    q, row_scale, removed = load_queries(q_ptr, q_strides, rows, count, scale, scales_ptr, F)
    acc, state = start_state(ROWS, F.pad_v)

    # Whole tiles below the diagonal come first, and need no bounds.
    whole_end, end = length // KEYS * KEYS, length
    if CAUSAL:
        whole_end = tl.minimum(whole_end, first // KEYS * KEYS)
        end = tl.minimum(end, first + ROWS)
    queries_of = (q, row_scale, first + rows, tl.minimum(rows, count - 1), mask_strides)
    for at in range(0, whole_end, KEYS):
        acc, state = _attend_tile(
            acc, state, queries_of, source, mask_ptr, live_ptr, at, None, F, False, KEY_MASK, KEYS
        )
    for at in tl.range(whole_end, end, KEYS, num_stages=1):
        acc, state = _attend_tile(
            acc,
            state,
            queries_of,
            edge_source,
            mask_ptr,
            live_ptr,
            at,
            end,
            F,
            CAUSAL,
            KEY_MASK,
            KEYS,
        )

    out_ptr = at_token(head_start(out_ptr, out_strides, head, heads), out_strides, q_start + first)
    store_output(out_ptr, out_strides, rows, count, acc, state[0], scales_ptr, F)
    if lse_ptr is not None:
        lse_ptr += head.to(tl.int64) * queries + first
        tl.store(lse_ptr + rows, log_sum_exp(state, removed, F), mask=rows < count)
