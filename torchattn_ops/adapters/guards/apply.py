"""The guards' kernels that apply the maps: to copies of Q, K and V, and back to the output."""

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
from torchattn_ops.common.device.numbers import TINY, round_to
from torchattn_ops.common.device.promotion import logit_noise, too_large
from torchattn_ops.common.device.rows import Matrix, Strides, head_matrix, load_rows, store_rows
from torchattn_ops.core.launch import kernel


class Affine(NamedTuple):
    """The map `shift + factor * x`, with one shift and one factor for each channel."""

    shift: tl.tensor
    factor: tl.tensor


@triton.jit
def _row_of_maps(
    maps_ptr: tl.tensor, kv_head: tl.tensor, row: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    return tl.load(
        maps_ptr
        + (kv_head.to(tl.int64) * MAP_ROWS + row) * DIMS.block_d
        + tl.arange(0, DIMS.block_d)
    )


@triton.jit
def _affine(
    maps_ptr: tl.tensor, kv_head: tl.tensor, row: tl.constexpr, DIMS: tl.constexpr
) -> Affine:
    return Affine(
        shift=_row_of_maps(maps_ptr, kv_head, row, DIMS),
        factor=_row_of_maps(maps_ptr, kv_head, row + 1, DIMS),
    )


@triton.jit
def _map_tile(
    source: Matrix,
    result: Matrix,
    affine: Affine,
    rows: tl.tensor,
    length: tl.tensor,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Write the mapped `rows` of `source` to `result`. Returns the unmapped tile in fp32."""
    channels = tl.arange(0, DIMS.block_d)
    x = load_rows(source, rows, rows < length, channels, DIMS.dim).to(tl.float32)
    mapped = tl.fma(x, affine.factor[None, :], affine.shift[None, :])
    mapped = round_to(mapped, result.ptr.dtype.element_ty)
    store_rows(result, rows, rows < length, channels, DIMS.dim, mapped)
    return x


@triton.jit
def _product_errors(q: tl.tensor, k_step: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    """Predict each row's logit error, if this tile of Q's copy is rounded with one INT8 scale."""
    absmax = tl.max(tl.abs(q), 1)
    step = (tl.max(absmax, 0) + TINY) / 127
    return k_step * tl.where(absmax == 0, 0.0, logit_noise(q / step, step, DIMS.dim))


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
    flags_ptr: tl.tensor,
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
    DIMS: tl.constexpr,
) -> None:
    """Write the guarded copies `x_copy = shift + factor * x` of Q, K and V.

    Grid: one program for each TILE tokens of each head of Q, then of K, then of V.

    - q, k, v and their copies: [B, H, T, D]; maps: fp32 [B, kv_heads, MAP_ROWS, block_d].
    - logit_shift: fp32 [B, H, queries] or None. It gets `q . k_centre`, to correct the LSE.
    - flags: int8 [B, H, queries] or None. It gets the promotion flags.
    """
    # Programs run backwards, to begin with what the measuring kernel left in the cache.
    program, heads = tl.num_programs(0) - 1 - tl.program_id(0), batch * kv_heads
    q_programs, k_programs = heads * group * tl.cdiv(queries, TILE), heads * tl.cdiv(keys, TILE)
    if program < q_programs:
        head = program % (heads * group)
        rows = program // (heads * group) * TILE + tl.arange(0, TILE)
        q_map = _affine(maps_ptr, head // group, Q_MAP, DIMS)
        q = _map_tile(
            head_matrix(q_ptr, q_strides, head, kv_heads * group),
            head_matrix(q_copy_ptr, q_copy_strides, head, kv_heads * group),
            q_map,
            rows,
            queries,
            DIMS,
        )
        if logit_shift_ptr is not None:
            shift = tl.sum(q * _row_of_maps(maps_ptr, head // group, K_CENTRE, DIMS)[None, :], 1)
            tl.store(logit_shift_ptr + head.to(tl.int64) * queries + rows, shift, rows < queries)
        if flags_ptr is not None:
            k_step = tl.load(
                maps_ptr + ((head // group).to(tl.int64) * MAP_ROWS + K_STEP) * DIMS.block_d
            )
            errors = _product_errors(q * q_map.factor[None, :], k_step, DIMS)
            flags_ptr += head.to(tl.int64) * queries
            tl.store(flags_ptr + rows, too_large(errors, promote_above).to(tl.int8), rows < queries)
    else:
        head = (program - q_programs) % heads
        rows = (program - q_programs) % k_programs // heads * TILE + tl.arange(0, TILE)
        if program < q_programs + k_programs:
            _map_tile(
                head_matrix(k_ptr, k_strides, head, kv_heads),
                head_matrix(k_copy_ptr, kv_copy_strides, head, kv_heads),
                _affine(maps_ptr, head, K_MAP, DIMS),
                rows,
                keys,
                DIMS,
            )
        else:
            _map_tile(
                head_matrix(v_ptr, v_strides, head, kv_heads),
                head_matrix(v_copy_ptr, kv_copy_strides, head, kv_heads),
                _affine(maps_ptr, head, V_MAP, DIMS),
                rows,
                keys,
                DIMS,
            )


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
    DIMS: tl.constexpr,
) -> None:
    """Undo V's map on an attention result: `out = shift + factor * values`.

    Grid: one program for each TILE queries of each head. values and out are [B, H, T, D]. Without
    `out_ptr` it works in place, and skips a head whose map is the identity.
    """
    head = tl.program_id(0) % (batch * heads)
    rows = tl.program_id(0) // (batch * heads) * TILE + tl.arange(0, TILE)
    values = head_matrix(values_ptr, values_strides, head, heads)
    back = _affine(maps_ptr, head // group, OUT_MAP, DIMS)
    if out_ptr is not None:
        _map_tile(values, head_matrix(out_ptr, out_strides, head, heads), back, rows, queries, DIMS)
    elif tl.min(((back.shift == 0) & (back.factor == 1)).to(tl.int32), 0) == 0:
        _map_tile(values, values, back, rows, queries, DIMS)
