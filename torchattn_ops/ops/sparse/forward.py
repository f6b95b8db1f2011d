"""The sparse attention kernel for every GPU."""

import triton
import triton.language as tl

from torchattn_ops.common.device.keys import PlainKeys, accumulate, quantised_keys, score_tile
from torchattn_ops.common.device.numbers import LOG2E, TINY
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    SCALES_AT_ONCE,
    is_promoted,
    marks_of,
    programs_to_check,
    promote,
    typical_key_scale,
)
from torchattn_ops.common.device.queries import Place, load_queries, rows_at, store_output
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.device.rows import Rows, Strides, head_rows
from torchattn_ops.common.device.softmax import earlier_share, empty_softmax, only_where, with_bias
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core._compat.triton import release
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, ListRow, locate_program, order_of

_FROM_3_9 = tl.constexpr(release() >= (3, 9))


@triton.jit
def _attend(
    place: Place,
    row: ListRow,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    kv_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
) -> None:
    pad: tl.constexpr = FORM.pad
    pad_v: tl.constexpr = FORM.pad_v
    key_blocks, local_kv = tl.cdiv(keys, BLOCK), place.calibration  # there is one sequence
    if FORM.quantised:
        calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)
        centre_ptr = calibration_ptr + K_CENTRE * FORM.width
        exact = quantised_keys(k_ptr, v_ptr, tile_scales_ptr, place.first_tile, FORM, False)
        first_mean = place.first_tile + key_blocks
        means = quantised_keys(k_ptr, v_ptr, tile_scales_ptr, first_mean, FORM, False)
    else:
        exact = PlainKeys(
            k=head_rows(k_ptr, k_strides, place.kv_head, kv_heads),
            v=head_rows(v_ptr, v_strides, place.kv_head, kv_heads),
            order_ptr=None if k_order_ptr is None else order_of(k_order_ptr, local_kv, keys),
        )
        centre_ptr = means_centre_ptr
        if summary_bias_ptr is not None:
            centre_ptr += local_kv.to(tl.int64) * pad
            before = local_kv.to(tl.int64) * key_blocks
            means = PlainKeys(
                k=Rows(k_means_ptr + before * pad, row_stride=pad, channel_stride=1),
                v=Rows(v_means_ptr + before * pad_v, row_stride=pad_v, channel_stride=1),
                order_ptr=None,
            )
    exact_scales_ptr = (
        value_scales_ptr + place.first_tile.to(tl.int64) * BLOCK if FORM.scaled_values else None
    )
    if q_order_ptr is not None:
        q_order_ptr = order_of(q_order_ptr, row.local_head, queries) + place.token

    q = load_queries(
        rows_at(q_ptr, q_strides, place, q_order_ptr is None), place.remaining, scale, centre_ptr,
        calibration_ptr, FORM, BLOCK_M, q_order_ptr,
    )  # fmt: skip
    if promoted_ptr is not None and FORM.quantised:
        rows, run = tl.arange(0, BLOCK_M), tl.arange(0, SCALES_AT_ONCE)
        errors = q.noise * typical_key_scale(exact.scales_ptr, key_blocks, run)
        if promote(marks_of(promoted_ptr, place, queries), rows, errors, promote_above):
            return
    acc, softmax = (
        tl.zeros([BLOCK_M, pad_v], tl.float32),
        empty_softmax(tl.zeros([BLOCK_M], tl.float32)),
    )

    weighted = tl.load(weighted_counts_ptr + row.index)
    tl.static_assert(FORM.tile == BLOCK)
    parts: tl.constexpr = FORM.tile // BLOCK_N
    # What the compiler would move out of these loops spills on RDNA with INT8 values. At "full",
    # so does what Triton 3.9 would move out of the later loops.
    int8_values: tl.constexpr = FORM.rdna and v_ptr.dtype.element_ty.is_int8()
    plain_full: tl.constexpr = FORM.rdna and not FORM.quantised and not LAZY
    is_tight: tl.constexpr = int8_values or (plain_full and _FROM_3_9)
    trips = tl.load(counts_ptr + row.index) * parts
    for trip in tl.range(trips, disable_licm=int8_values and key_bias_ptr is None):
        block = tl.load(indices_ptr + row.start + trip // parts)
        first = (uniform(block) if FORM.rdna else block) * BLOCK + trip % parts * BLOCK_N
        scores, v = score_tile(q, exact, first, FORM, BLOCK_N)
        acc, softmax = accumulate(acc, softmax, scores, v, FORM, LAZY, exact_scales_ptr, first)

    before_means = softmax
    if summary_bias_ptr is not None:
        mean_scales_ptr = (
            value_scales_ptr + first_mean.to(tl.int64) * BLOCK if FORM.scaled_means else None
        )
        for first in tl.range(0, key_blocks, BLOCK_N, disable_licm=is_tight):
            scores, v = score_tile(q, means, first, FORM, BLOCK_N, end=key_blocks)
            bias = tl.load(summary_bias_ptr + row.start + first + tl.arange(0, BLOCK_N))[None, :]
            if not FORM.quantised:  # the exact keys are not centred
                bias += q.centre_logit[:, None] * LOG2E
            scores = with_bias(scores, bias)
            acc, softmax = accumulate(acc, softmax, scores, v, FORM, LAZY, mean_scales_ptr, first)
    of_means = tl.maximum(1 - earlier_share(before_means, softmax), 0.0)
    means_logit = tl.log2(of_means * softmax.total) + softmax.reference

    if key_bias_ptr is None:
        cut, cut_end = keys // BLOCK * BLOCK, tl.where(weighted != 0, keys, 0)
        for first in tl.range(cut, cut_end, BLOCK_N, num_stages=1, disable_licm=is_tight):
            scores, v = score_tile(q, exact, first, FORM, BLOCK_N, end=keys)
            scores = only_where(scores, (first + tl.arange(0, BLOCK_N) < keys)[None, :])
            acc, softmax = accumulate(acc, softmax, scores, v, FORM, LAZY, exact_scales_ptr, first)
    else:
        live_ptr = order_of(shares_ptr, local_kv, keys)
        key_bias_ptr = order_of(key_bias_ptr, local_kv, keys)
        # Few keys at a time, or this loop would cost RDNA4's first one registers.
        some: tl.constexpr = (
            BLOCK_N if FORM.operand_order or BLOCK_N < 32 else 16 if FORM.fp8_by_bits else 32
        )
        pieces: tl.constexpr = FORM.tile // some
        for trip in tl.range(weighted * pieces, disable_licm=is_tight):
            first = tl.load(indices_ptr + row.last - trip // pieces) * BLOCK + trip % pieces * some
            scores, v = score_tile(q, exact, first, FORM, some, live_ptr=live_ptr)
            scores = with_bias(scores, tl.load(key_bias_ptr + first + tl.arange(0, some))[None, :])
            acc, softmax = accumulate(acc, softmax, scores, v, FORM, LAZY, exact_scales_ptr, first)

    if summary_shares_ptr is not None:
        at = row.index.to(tl.int64) * BLOCK + place.token % BLOCK + tl.arange(0, BLOCK_M)
        share = tl.exp2(means_logit - softmax.reference) / (softmax.total + TINY)
        tl.store(summary_shares_ptr + at, tl.minimum(share, 1.0))
    out = rows_at(out_ptr, out_strides, place, q_order_ptr is None)
    store_output(out, place.remaining, acc, softmax.total, calibration_ptr, FORM, q_order_ptr)


@kernel(triton.jit, pdl=True)
def sol_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    head_tiles: tl.tensor,
    programs: tl.tensor,
    FORM: tl.constexpr,
    STRIDING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
) -> None:
    """Attend to the whole blocks of a list, to the block means, and to its weighted blocks.

    Quantised means are the tiles after the keys'. At "full" they come apart, K's less a centre.
    `summary_shares_ptr` gets the share of each row's weight that the means took.
    """
    pdl_wait()
    given = (
        q_ptr, k_ptr, v_ptr, tile_scales_ptr, value_scales_ptr, calibration_ptr, k_means_ptr,
        v_means_ptr, means_centre_ptr, q_order_ptr, k_order_ptr, key_bias_ptr, shares_ptr,
        indices_ptr, counts_ptr, weighted_counts_ptr, summary_bias_ptr, summary_shares_ptr,
        promoted_ptr, out_ptr, q_strides, k_strides, v_strides, out_strides, scale, promote_above,
        kv_heads, queries, keys,
    )  # fmt: skip
    where = first_head, kv_heads, group, queries, keys, first_row, row_count, head_tiles
    if STRIDING:
        end = programs_to_check(promoted_ptr, programs)
        for program in tl.range(tl.program_id(0), end, tl.num_programs(0), num_stages=1):
            place, row = locate_program(program, *where, BLOCK_M)
            if is_promoted(marks_of(promoted_ptr, place, queries), BLOCK_M):
                _attend(place, row, *given, FORM, BLOCK_M, BLOCK_N, LAZY)
    else:
        place, row = locate_program(tl.program_id(0), *where, BLOCK_M)
        if BLOCK_M < BLOCK and place.remaining <= 0:
            return
        if promoted_ptr is not None and not FORM.quantised:  # noqa: SIM102 (this one is constant)
            if not is_promoted(marks_of(promoted_ptr, place, queries), BLOCK_M):
                return
        _attend(place, row, *given, FORM, BLOCK_M, BLOCK_N, LAZY)
