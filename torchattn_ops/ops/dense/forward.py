"""Sage's kernel for every GPU."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.int8 import weigh_int8
from torchattn_ops.common.device.keys import PlainKeys, accumulate, quantised_keys, score_tile
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    SCALES_AT_ONCE,
    is_promoted,
    marks_of,
    programs_to_check,
    promote,
    typical_key_scale,
)
from torchattn_ops.common.device.queries import Place, Queries, load_queries, rows_at, store_output
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.device.rows import Rows, Strides, addresses, from_row, head_rows, moved
from torchattn_ops.common.device.softmax import (
    Softmax,
    empty_softmax,
    log_sum_exp,
    only_where,
    with_bias,
)
from torchattn_ops.common.device.visibility import KeyRange, visible
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.key_mask import SPAN, Spans, span_at, spans_up_to, walk_length
from torchattn_ops.ops.dense.program import locate_program, read_mask


class Mask(NamedTuple):
    matrix: Rows  # its channels are keys
    rows: tl.tensor  # the row that each query reads, or one row for them all
    live_ptr: tl.tensor  # for each key, whether some query sees it


@triton.jit
def _key_at(
    spans: Spans, walked: tl.tensor, BLOCK_N: tl.constexpr, FORM: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """The first key of a trip. Without `spans`, a program walks the keys in their order."""
    if spans is not None:
        walked = tl.cast(walked, tl.int32)  # the interpreter's loops give Python's ints
        span = span_at(spans, walked, WHOLE)
        walked = (uniform(span) if FORM.rdna else span) * SPAN + walked % SPAN // BLOCK_N * BLOCK_N
    return walked


@triton.jit
def _attend_tile(
    acc: tl.tensor,
    softmax: Softmax,
    unrounded: tl.tensor,
    queries: Queries,
    source: tl.tuple,
    value_scales_ptr: tl.tensor,
    mask: Mask,
    seen: KeyRange,
    first: tl.tensor,
    FORM: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
    UNROUNDED: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    """Attend to BLOCK_N keys from `first` on. `mask` may be None.

    If UNROUNDED, that is kept as the total of the weights before they are rounded.
    """
    columns = tl.arange(0, BLOCK_N)
    has_edges: tl.constexpr = VISIBILITY.left is not None or VISIBILITY.right is not None
    if mask is not None:
        # Loaded after the dot, the mask would impose its layout on the whole softmax.
        tile = moved(mask.matrix, tl.cast(first, tl.int64) * mask.matrix.channel_stride)
        existing = columns if WHOLE else tl.minimum(columns, seen.end - 1 - first)
        entries = tl.load(addresses(tile, mask.rows, existing, FORM.wide))
    scores, v = score_tile(
        queries, source, first, FORM, BLOCK_N,
        end=None if WHOLE else seen.end,
        live_ptr=None if mask is None else mask.live_ptr,
        PER_KEY=mask is not None or (has_edges and not WHOLE),
    )  # fmt: skip
    if mask is not None:
        is_visible, bias = read_mask(entries)
        scores = only_where(
            scores if entries.dtype.is_int() else with_bias(scores, bias), is_visible
        )
    if not WHOLE:
        rows = tl.arange(0, acc.shape[0])
        scores = only_where(scores, visible(seen, rows, first + columns, VISIBILITY))
    if UNROUNDED:  # the compiler shares all but the sum with `accumulate`
        before = Softmax(total=unrounded, reference=softmax.reference, peak=softmax.peak)
        unrounded = weigh_int8(before, scores, FORM)[2].total
    acc, softmax = accumulate(acc, softmax, scores, v, FORM, LAZY, value_scales_ptr, first)
    return acc, softmax, unrounded


@triton.jit
def _attend(
    place: Place,
    seen: KeyRange,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    kv_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    second_copy: tl.tensor,
    FORM: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
) -> None:
    masks_all: tl.constexpr = mask_ptr is not None and spans_ptr is None
    rows = tl.arange(0, BLOCK_M)
    if FORM.quantised:
        calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)
        by_tile = quantised_keys(k_ptr, v_ptr, tile_scales_ptr, place.first_tile, FORM, False)
        if key_scales_ptr is not None:
            k_copy = k_ptr + second_copy.to(tl.int64) * (FORM.tile * FORM.pad)
            by_key = quantised_keys(k_copy, v_ptr, key_scales_ptr, place.first_tile, FORM, True)
        if value_scales_ptr is not None:
            value_scales_ptr += place.first_tile.to(tl.int64) * FORM.tile
        whole_source = by_key if masks_all else by_tile
        cut_source = by_tile if key_scales_ptr is None else by_key
    else:
        whole_source = PlainKeys(
            k=from_row(head_rows(k_ptr, k_strides, place.kv_head, kv_heads), seen.start),
            v=from_row(head_rows(v_ptr, v_strides, place.kv_head, kv_heads), seen.start),
            order_ptr=None,
        )
        cut_source = whole_source
    if mask_ptr is None:
        mask: tl.constexpr = None
    else:
        mask = Mask(
            matrix=rows_at(mask_ptr, mask_strides, place),
            rows=tl.minimum(rows, place.remaining - 1) if masks_all else tl.arange(0, 1),
            live_ptr=live_ptr + place.kv_head.to(tl.int64) * keys,
        )

    q = load_queries(
        rows_at(q_ptr, q_strides, place), place.remaining, scale,
        calibration_ptr + K_CENTRE * FORM.width if FORM.quantised else None, calibration_ptr,
        FORM, BLOCK_M,
    )  # fmt: skip
    if promoted_ptr is not None and FORM.quantised:
        tiles, run = tl.cdiv(seen.end, FORM.tile), tl.arange(0, SCALES_AT_ONCE)
        errors = q.noise * typical_key_scale(by_tile.scales_ptr, tiles, run)
        if promote(marks_of(promoted_ptr, place, queries), rows, errors, promote_above):
            return
    pad_v: tl.constexpr = FORM.pad_v
    softmax, acc = (
        empty_softmax(tl.zeros([BLOCK_M], tl.float32)),
        tl.zeros([BLOCK_M, pad_v], tl.float32),
    )
    is_int8: tl.constexpr = v_ptr.dtype.element_ty.is_int8()
    # Beside one large weight, the rounded ones of its tile can add up to a fifth too little.
    apart: tl.constexpr = is_int8 and not FORM.scaled_values and lse_ptr is not None
    unrounded = softmax.total
    if spans_ptr is None:
        spans: tl.constexpr = None
        whole, length = seen.end_of_full_tiles * BLOCK_N, seen.end
    else:
        spans = spans_up_to(spans_ptr, place.head, keys, seen.end)
        whole, length = spans.whole * SPAN, walk_length(spans, seen.end)
    for walked in range(seen.first_full_tile * BLOCK_N, whole, BLOCK_N):
        acc, softmax, unrounded = _attend_tile(
            acc, softmax, unrounded, q, whole_source, value_scales_ptr,
            mask if masks_all else None, seen, _key_at(spans, walked, BLOCK_N, FORM, WHOLE=True),
            FORM, VISIBILITY, BLOCK_N, LAZY, UNROUNDED=apart, WHOLE=True,
        )  # fmt: skip
    # On RDNA a whole tile here would set the kernel's registers, and cost it waves.
    most: tl.constexpr = 16 if is_int8 else 32 if LAZY or spans_ptr is not None else BLOCK_N
    some: tl.constexpr = most if most < BLOCK_N and FORM.rdna else BLOCK_N
    # One loop takes the partial tiles on both sides of the full ones.
    leading = (seen.first_full_tile - seen.first_tile) * BLOCK_N
    for walked in tl.range(whole - leading, length, some, num_stages=1):
        first = _key_at(spans, walked, some, FORM, WHOLE=False)
        if VISIBILITY.left is not None:
            first -= tl.where(walked < whole, whole - seen.first_full_tile * BLOCK_N, 0)
        acc, softmax, unrounded = _attend_tile(
            acc, softmax, unrounded, q, cut_source, value_scales_ptr,
            mask, seen, first,
            FORM, VISIBILITY, some, LAZY, UNROUNDED=apart, WHOLE=False,
        )  # fmt: skip

    out = rows_at(out_ptr, out_strides, place)
    store_output(out, place.remaining, acc, softmax.total, calibration_ptr, FORM)
    if lse_ptr is not None:
        lse_ptr += place.head.to(tl.int64) * queries + place.token
        if apart:
            softmax = Softmax(total=unrounded, reference=softmax.reference, peak=softmax.peak)
        lse = log_sum_exp(softmax, FORM.p_offset) + q.centre_logit
        tl.store(lse_ptr + rows, lse, mask=rows < place.remaining)


@kernel(triton.jit, pdl=True)
def sage_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    head_tiles: tl.tensor,
    second_copy: tl.tensor,
    programs: tl.tensor,
    FORM: tl.constexpr,
    STRIDING: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
) -> None:
    """There is a table of spans if all queries share one row of the mask."""
    pdl_wait()
    given = (
        q_ptr, k_ptr, v_ptr, tile_scales_ptr, key_scales_ptr, value_scales_ptr, calibration_ptr,
        mask_ptr, live_ptr, spans_ptr, promoted_ptr, out_ptr, lse_ptr, q_strides, k_strides,
        v_strides, mask_strides, out_strides, scale, promote_above, kv_heads, queries, keys,
        second_copy,
    )  # fmt: skip
    where = cu_q_ptr, cu_k_ptr, first_head, kv_heads, group, sequences, queries, keys, head_tiles
    if STRIDING:
        end = programs_to_check(promoted_ptr, programs)
        for program in tl.range(tl.program_id(0), end, tl.num_programs(0), num_stages=1):
            place, seen = locate_program(program, *where, FORM, VISIBILITY, BLOCK_M, BLOCK_N)
            if is_promoted(marks_of(promoted_ptr, place, queries), BLOCK_M):
                _attend(place, seen, *given, FORM, VISIBILITY, BLOCK_M, BLOCK_N, LAZY)
    else:
        place, seen = locate_program(tl.program_id(0), *where, FORM, VISIBILITY, BLOCK_M, BLOCK_N)
        if place.remaining <= 0:
            return
        if promoted_ptr is not None and not FORM.quantised:  # noqa: SIM102 (this one is constant)
            if not is_promoted(marks_of(promoted_ptr, place, queries), BLOCK_M):
                return
        _attend(place, seen, *given, FORM, VISIBILITY, BLOCK_M, BLOCK_N, LAZY)
