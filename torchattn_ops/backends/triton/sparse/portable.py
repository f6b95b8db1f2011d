"""Sol's attention kernel for every GPU."""

import triton
import triton.language as tl

from ..device.calibration import K_CENTRE, calibration_of
from ..device.keys import PlainKeys, accumulate, quantised_keys, score_tile
from ..device.numbers import LOG2E
from ..device.queries import load_queries, rows_at, store_output
from ..device.rows import Rows, Strides, head_rows
from ..device.softmax import empty_softmax, only_where, with_bias
from ..launch import kernel
from .program import BLOCK, BlockList, locate_program


@kernel(triton.jit)
def sol_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    cut_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    head_tiles: tl.tensor,
    size_class: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend to the whole blocks of a list, to the block means, and to a block that is cut.

    Quantised means are the tiles after the keys'. At "full" they come apart, K's less a centre.
    """
    place, blocks = locate_program(
        BlockList(indices_ptr, counts_ptr, cut_counts_ptr, summary_bias_ptr),
        first_head, kv_heads, group, keys, first_row, row_count, head_tiles, ROWS,
    )  # fmt: skip
    pad: tl.constexpr = FORM.pad
    pad_v: tl.constexpr = FORM.pad_v
    key_blocks = tl.cdiv(keys, BLOCK)
    if FORM.quantised:
        calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)
        centre_ptr = calibration_ptr + K_CENTRE * FORM.width
        exact = quantised_keys(k_ptr, v_ptr, tile_scales_ptr, place.first_tile, FORM, False)
        first_mean = place.first_tile + key_blocks
        means = quantised_keys(k_ptr, v_ptr, tile_scales_ptr, first_mean, FORM, False)
    else:
        local_kv = place.calibration.to(tl.int64)  # with one sequence, its KV head in the pass
        centre_ptr = means_centre_ptr + local_kv * pad
        exact = PlainKeys(
            k=head_rows(k_ptr, k_strides, place.kv_head, kv_heads),
            v=head_rows(v_ptr, v_strides, place.kv_head, kv_heads),
        )
        means = PlainKeys(
            k=Rows(k_means_ptr + local_kv * key_blocks * pad, row_stride=pad, channel_stride=1),
            v=Rows(v_means_ptr + local_kv * key_blocks * pad_v, row_stride=pad_v, channel_stride=1),
        )

    q = load_queries(
        rows_at(q_ptr, q_strides, place), place.remaining, scale, centre_ptr, calibration_ptr,
        FORM, ROWS,
    )  # fmt: skip
    acc, softmax = tl.zeros([ROWS, pad_v], tl.float32), empty_softmax(tl.zeros([ROWS], tl.float32))

    tl.static_assert(FORM.tile == BLOCK)
    parts: tl.constexpr = FORM.tile // KEYS
    for trip in range(tl.load(blocks.counts) * parts):
        first = tl.load(blocks.indices + trip // parts) * BLOCK + trip % parts * KEYS
        scores, v = score_tile(q, exact, first, FORM, KEYS)
        acc, softmax = accumulate(acc, softmax, scores, v, FORM)

    for first in range(0, key_blocks, KEYS):
        scores, v = score_tile(q, means, first, FORM, KEYS, end=key_blocks)
        bias = tl.load(blocks.summary_bias + first + tl.arange(0, KEYS))[None, :]
        if not FORM.quantised:  # the exact keys are not centred
            bias += q.centre_logit[:, None] * LOG2E
        acc, softmax = accumulate(acc, softmax, with_bias(scores, bias), v, FORM)

    cut_end = tl.where(tl.load(blocks.cut_counts) != 0, keys, 0)
    for first in tl.range(keys // BLOCK * BLOCK, cut_end, KEYS, num_stages=1):
        scores, v = score_tile(q, exact, first, FORM, KEYS, end=keys)
        scores = only_where(scores, (first + tl.arange(0, KEYS) < keys)[None, :])
        acc, softmax = accumulate(acc, softmax, scores, v, FORM)

    out = rows_at(out_ptr, out_strides, place)
    store_output(out, place.remaining, acc, softmax.total, calibration_ptr, FORM)
