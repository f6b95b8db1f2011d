"""Apply the maps: the second pass, which writes the copies, and the way back for the output."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.adapters.guards.maps import (
    K_CENTRE,
    K_MAP,
    K_STEP,
    MAP_ROWS,
    OUT_MAP,
    Q_MAP,
    V_MAP,
)
from torchattn_ops.adapters.guards.measure import TILE
from torchattn_ops.common.device.numbers import TINY, narrowed
from torchattn_ops.common.device.promotion import logit_noise, too_large
from torchattn_ops.common.device.rows import Rows, Strides, head_rows, load_rows, store_rows
from torchattn_ops.core.launch import kernel


class Affine(NamedTuple):
    """`shift + factor * x`, for each channel."""

    shift: tl.tensor
    factor: tl.tensor


@triton.jit
def _row_of_maps(
    maps_ptr: tl.tensor, kv_head: tl.tensor, row: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    return tl.load(
        maps_ptr + (kv_head.to(tl.int64) * MAP_ROWS + row) * FORM.pad + tl.arange(0, FORM.pad)
    )


@triton.jit
def _affine(
    maps_ptr: tl.tensor, kv_head: tl.tensor, row: tl.constexpr, FORM: tl.constexpr
) -> Affine:
    return Affine(
        shift=_row_of_maps(maps_ptr, kv_head, row, FORM),
        factor=_row_of_maps(maps_ptr, kv_head, row + 1, FORM),
    )


@triton.jit
def _map_tile(
    source: Rows,
    result: Rows,
    affine: Affine,
    rows: tl.tensor,
    length: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Returns the tile as it was, in fp32."""
    channels = tl.arange(0, FORM.pad)
    x = load_rows(source, rows, rows < length, channels, FORM.dim).to(tl.float32)
    mapped = tl.fma(x, affine.factor[None, :], affine.shift[None, :])
    mapped = narrowed(mapped, result.ptr.dtype.element_ty)
    store_rows(result, rows, rows < length, channels, FORM.dim, mapped)
    return x


@triton.jit
def _product_errors(q: tl.tensor, k_step: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """What INT8 is expected to cost each row of a tile of Q's copy, under one scale."""
    peaks = tl.max(tl.abs(q), 1)
    step = (tl.max(peaks, 0) + TINY) / 127
    return k_step * tl.where(peaks == 0, 0.0, logit_noise(q / step, step, FORM.dim))


@kernel(triton.jit)
def guard_copy_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    q_copy_ptr: tl.tensor,
    k_copy_ptr: tl.tensor,
    v_copy_ptr: tl.tensor,
    logit_shift_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    q_copy_strides: Strides,
    kv_copy_strides: Strides,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    promote_above: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """One program for each tile of each head of Q, K and V. The last two may be None."""
    # Backwards, to begin with what the first pass left in the cache.
    program, heads = tl.num_programs(0) - 1 - tl.program_id(0), batch * kv_heads
    of_q, of_k = heads * group * tl.cdiv(queries, TILE), heads * tl.cdiv(keys, TILE)
    if program < of_q:
        head = program % (heads * group)
        rows = program // (heads * group) * TILE + tl.arange(0, TILE)
        of_queries = _affine(maps_ptr, head // group, Q_MAP, FORM)
        q = _map_tile(
            head_rows(q_ptr, q_strides, head, kv_heads * group),
            head_rows(q_copy_ptr, q_copy_strides, head, kv_heads * group),
            of_queries, rows, queries, FORM,
        )  # fmt: skip
        if logit_shift_ptr is not None:
            shift = tl.sum(q * _row_of_maps(maps_ptr, head // group, K_CENTRE, FORM)[None, :], 1)
            tl.store(logit_shift_ptr + head.to(tl.int64) * queries + rows, shift, rows < queries)
        if marks_ptr is not None:
            k_step = tl.load(
                maps_ptr + ((head // group).to(tl.int64) * MAP_ROWS + K_STEP) * FORM.pad
            )
            errors = _product_errors(q * of_queries.factor[None, :], k_step, FORM)
            marks_ptr += head.to(tl.int64) * queries
            tl.store(marks_ptr + rows, too_large(errors, promote_above).to(tl.int8), rows < queries)
    else:
        head = (program - of_q) % heads
        rows = (program - of_q) % of_k // heads * TILE + tl.arange(0, TILE)
        if program < of_q + of_k:
            _map_tile(
                head_rows(k_ptr, k_strides, head, kv_heads),
                head_rows(k_copy_ptr, kv_copy_strides, head, kv_heads),
                _affine(maps_ptr, head, K_MAP, FORM), rows, keys, FORM,
            )  # fmt: skip
        else:
            _map_tile(
                head_rows(v_ptr, v_strides, head, kv_heads),
                head_rows(v_copy_ptr, kv_copy_strides, head, kv_heads),
                _affine(maps_ptr, head, V_MAP, FORM), rows, keys, FORM,
            )  # fmt: skip


@kernel(triton.jit)
def guard_restore_kernel(
    values_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    out_ptr: tl.tensor,
    values_strides: Strides,
    out_strides: Strides,
    batch: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """One program for each tile of each head. Without an `out_ptr` it works in place.

    Then a head whose map changes nothing is neither read nor written.
    """
    head = tl.program_id(0) % (batch * heads)
    rows = tl.program_id(0) // (batch * heads) * TILE + tl.arange(0, TILE)
    values = head_rows(values_ptr, values_strides, head, heads)
    back = _affine(maps_ptr, head // group, OUT_MAP, FORM)
    if out_ptr is not None:
        _map_tile(values, head_rows(out_ptr, out_strides, head, heads), back, rows, queries, FORM)
    elif tl.min(((back.shift == 0) & (back.factor == 1)).to(tl.int32), 0) == 0:
        _map_tile(values, values, back, rows, queries, FORM)
