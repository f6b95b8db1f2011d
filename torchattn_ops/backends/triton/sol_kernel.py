"""Sol's attention kernel."""

import triton
import triton.language as tl

from .attend import (
    accumulate_tile,
    key_source,
    load_queries,
    score_tile,
    start_state,
    store_output,
    with_bias,
)
from .softmax import LOG2E, NEG_INF
from .statistics import SCALE_ROWS
from .tiles import SIZES, at_token, head_start


@triton.jit(do_not_specialize=SIZES)
def sol_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    key_steps_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    out_strides: tl.tuple,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    all_tiles: tl.tensor,
    size_class: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each ROWS queries of the query blocks that sol_select.py chose for."""
    choice = tl.program_id(0) // (64 // ROWS)
    local_head, blocks = choice // row_count, tl.cdiv(tokens, 64)
    head, heads = first_head * group + local_head, kv_heads * group
    local_kv = (local_head // group).to(tl.int64)
    lists_ptr += choice.to(tl.int64) * (tl.cdiv(blocks, 64) * 64)
    bias_ptr += choice.to(tl.int64) * (tl.cdiv(blocks, 64) * 64)
    tile = local_kv * all_tiles
    source = key_source(
        k_ptr, v_ptr, steps_ptr, k_strides, v_strides, head // group, kv_heads, 0, tile, F, False
    )
    if F.quantised:
        scales_ptr += local_kv * (SCALE_ROWS * F.width)
        means = key_source(
            k_ptr, v_ptr, steps_ptr, k_strides, v_strides, 0, 0, 0, tile + blocks, F, False
        )
    else:
        scales_ptr += local_kv * 2 * F.pad  # the moments, whose mean left the block means of K
        k_means_ptr += local_kv * blocks * F.pad
        v_means_ptr += local_kv * blocks * F.pad_v
        pad: tl.constexpr = F.pad
        pad_v: tl.constexpr = F.pad_v
        means = (k_means_ptr, (0, 0, pad, 1), v_means_ptr, (0, 0, pad_v, 1), 0)

    first = (first_row + choice % row_count) * 64 + tl.program_id(0) % (64 // ROWS) * ROWS
    rows, count = tl.arange(0, ROWS), tokens - first
    q_ptr = at_token(head_start(q_ptr, q_strides, head, heads), q_strides, first)
    q, row_scale, removed = load_queries(q_ptr, q_strides, rows, count, scale, scales_ptr, F)
    acc, state = start_state(ROWS, F.pad_v)

    parts: tl.constexpr = 64 // KEYS
    for step in range(tl.load(counts_ptr + choice) * parts):
        at = tl.load(lists_ptr + step // parts) * 64 + step % parts * KEYS
        scores, tile_scale, v = score_tile(q, row_scale, source, at, None, None, KEYS, F, False)
        acc, state = accumulate_tile(acc, state, scores, tile_scale, v, F)

    for at in range(0, blocks, KEYS):
        scores, tile_scale, v = score_tile(q, row_scale, means, at, blocks, None, KEYS, F, False)
        bias = tl.load(bias_ptr + at + tl.arange(0, KEYS))[None, :]
        if not F.quantised:
            bias += removed[:, None] * LOG2E
        scores, tile_scale = with_bias(scores, tile_scale, bias)
        acc, state = accumulate_tile(acc, state, scores, tile_scale, v, F)

    ragged_end = tl.where(tl.load(bias_ptr + blocks - 1) == NEG_INF, tokens, 0)
    for at in tl.range(tokens // 64 * 64, ragged_end, KEYS, num_stages=1):
        scores, tile_scale, v = score_tile(q, row_scale, source, at, tokens, None, KEYS, F, False)
        visible = at + tl.arange(0, KEYS) < tokens
        scores = tl.where(visible[None, :], scores.to(tl.float32), NEG_INF)
        acc, state = accumulate_tile(acc, state, scores, tile_scale, v, F)

    out_ptr = at_token(head_start(out_ptr, out_strides, head, heads), out_strides, first)
    store_output(out_ptr, out_strides, rows, count, acc, state[0], scales_ptr, F)
