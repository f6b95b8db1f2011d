"""The guards' kernels that apply the maps: to copies of Q, K and V, and back to the output."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.adapters.guards.maps import (
    K_CENTRE,
    K_MAP,
    K_NOISE,
    MAP_ROWS,
    OUT_MAP,
    Q_MAP,
    V_LEAST,
    V_MAP,
)
from torchattn_ops.adapters.guards.measure import TILE
from torchattn_ops.common.device.numbers import NEG_INF, TINY, round_to
from torchattn_ops.common.device.promotion import ALL_TILES, block_noise, query_noise, tile_noise
from torchattn_ops.common.device.rows import Matrix, Strides, head_matrix, load_rows, store_rows
from torchattn_ops.common.formats import ROTATED
from torchattn_ops.common.quantise.calibration import rows_fit
from torchattn_ops.common.quantise.rotation import rotate, rotation_signs
from torchattn_ops.core.launch import kernel

_NORMALISER = tl.constexpr(ROTATED**-0.5)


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
    ROTATES: tl.constexpr = False,
    KEYS: tl.constexpr = False,
) -> tl.tuple:
    """Write the mapped `rows` of `source` to `result`, rotated with ROTATES.

    Returns the tile before and after, in fp32.
    """
    channels = tl.arange(0, DIMS.block_d)
    x = load_rows(source, rows, rows < length, channels, DIMS.dim).to(tl.float32)
    mapped = tl.fma(x, affine.factor[None, :], affine.shift[None, :])
    if ROTATES:
        mapped = rotate(mapped * (rotation_signs(channels) * _NORMALISER)[None, :], channels, KEYS)
    mapped = round_to(mapped, result.ptr.dtype.element_ty)
    store_rows(result, rows, rows < length, channels, DIMS.dim, mapped)
    return x, tl.where((rows < length)[:, None], mapped.to(tl.float32), 0.0)


@triton.jit
def _step_of(x: tl.tensor) -> tl.tensor:
    """Return the INT8 step of a tile that has one scale."""
    return (tl.max(tl.abs(x)) + TINY) / 127


@triton.jit
def _noise_of(maps_ptr: tl.tensor, kv_head: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    return maps_ptr + (kv_head.to(tl.int64) * MAP_ROWS + K_NOISE) * DIMS.block_d


@kernel(triton.jit)
def guard_keys_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    k_copy_ptr: tl.tensor,
    v_copy_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    kv_copy_strides: Strides,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    keys: tl.tensor,
    first_tile_factor: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """Write the guarded copies of K and V, and raise each head's K_NOISE to its tiles' noise.

    Grid: one program for each TILE tokens of each head of K, then of V. k, v and their copies are
    [B, kv_heads, T, D], and maps is fp32 [B, kv_heads, MAP_ROWS, block_d].
    """
    # Programs run backwards, to begin with what the measuring kernel left in the cache.
    program, heads = tl.num_programs(0) - 1 - tl.program_id(0), batch * kv_heads
    head, tile = program % heads, program // heads % tl.cdiv(keys, TILE)
    rows = tile * TILE + tl.arange(0, TILE)
    if program < tl.num_programs(0) // 2:
        k = head_matrix(k_ptr, k_strides, head, kv_heads)
        k_copy = head_matrix(k_copy_ptr, kv_copy_strides, head, kv_heads)
        _, copy = _map_tile(
            k,
            k_copy,
            _affine(maps_ptr, head, K_MAP, DIMS),
            rows,
            keys,
            DIMS,
            DIMS.rotates,
            KEYS=True,
        )
        noise = tile_noise(copy, _step_of(copy)) * tl.where(tile == 0, first_tile_factor, 1.0)
    else:
        v = head_matrix(v_ptr, v_strides, head, kv_heads)
        v_copy = head_matrix(v_copy_ptr, kv_copy_strides, head, kv_heads)
        given, _copy = _map_tile(v, v_copy, _affine(maps_ptr, head, V_MAP, DIMS), rows, keys, DIMS)
        centred = given - _row_of_maps(maps_ptr, head, OUT_MAP, DIMS)[None, :]
        least = _row_of_maps(maps_ptr, head, V_LEAST, DIMS)
        good = rows_fit(given, centred, tl.full(least.shape, 1.0, tl.float32), least)
        noise = tl.max(tl.where(good | (rows >= keys), 0.0, -NEG_INF), 0)
    noise = tl.where(noise == noise, noise, -NEG_INF)
    tl.atomic_max(_noise_of(maps_ptr, head, DIMS), noise, noise > 0, "relaxed")


@kernel(triton.jit)
def guard_queries_kernel(
    q_ptr: tl.tensor,
    maps_ptr: tl.tensor,
    q_copy_ptr: tl.tensor,
    logit_shift_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    q_strides: Strides,
    q_copy_strides: Strides,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    promote_above: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    """Write the guarded copy of Q, and decide which queries are promoted.

    Grid: one program for each TILE queries of each head.

    - q, q_copy: [B, H, T, D]; maps: as `guard_keys_kernel` left them.
    - logit_shift: fp32 [B, H, queries] or None. It gets `q . k_centre`, to correct the LSE.
    - flags: int32 [B, H, queries]. It gets the promotion flags.
    """
    heads = batch * kv_heads * group
    head, first = tl.program_id(0) % heads, tl.program_id(0) // heads * TILE
    rows, kv_head = first + tl.arange(0, TILE), head // group
    source = head_matrix(q_ptr, q_strides, head, kv_heads * group)
    result = head_matrix(q_copy_ptr, q_copy_strides, head, kv_heads * group)
    q_map = _affine(maps_ptr, kv_head, Q_MAP, DIMS)
    q, copy = _map_tile(source, result, q_map, rows, queries, DIMS, DIMS.rotates)
    at = head.to(tl.int64) * queries + rows
    if logit_shift_ptr is not None:
        shift = tl.sum(q * _row_of_maps(maps_ptr, kv_head, K_CENTRE, DIMS)[None, :], 1)
        tl.store(logit_shift_ptr + at, shift, rows < queries)
    step = _step_of(copy)
    noises = tl.where(tl.max(tl.abs(copy), 1) == 0, 0.0, query_noise(copy / step, step, DIMS.dim))
    k_noise = tl.load(_noise_of(maps_ptr, kv_head, DIMS))
    is_fine = (block_noise(noises, queries - first) * k_noise <= promote_above) & (
        k_noise < -NEG_INF
    )
    tl.store(flags_ptr + at, tl.where(is_fine, 0, ALL_TILES), rows < queries)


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
