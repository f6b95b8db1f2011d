"""One iteration of the portable Sage and Sol main loops: QK^T, then the softmax step and PV."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.int8 import accumulate_int8, accumulate_scaled_int8
from torchattn_ops.common.device.numbers import TINY, dot, round_to, to_operand_order
from torchattn_ops.common.device.promotion import scale_and_penalty
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.rdna import fp8_weights, scale_in_pairs, scale_lazily, uniform
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    from_row,
    head_matrix,
    live_rows,
    load_rows,
)
from torchattn_ops.common.device.softmax import (
    MAGIC_BITS,
    Scores,
    Softmax,
    exp2_coefficients,
    lazy_exp2_coefficients,
    softmax_step_with,
)


class PlainKeys(NamedTuple):
    """K and V of one sequence of one head, in the caller's tensors (precision "full")."""

    k: Matrix
    v: Matrix
    order_ptr: tl.tensor  # the token at each position, padded to full tiles; or None


class QuantisedKeys(NamedTuple):
    """K and V of one sequence of one head, as quantise/rounding.py stored them."""

    k_ptr: tl.tensor
    v_ptr: tl.tensor
    entries_ptr: tl.tensor  # each tile's scale and noise; see promotion.py


@triton.jit
def kv_matrices(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    head: tl.tensor,
    kv_heads: tl.tensor,
    start: tl.tensor,
) -> tl.tuple:
    """Point at the caller's K and V of one KV head, from token `start` on."""
    k, v = (
        head_matrix(k_ptr, k_strides, head, kv_heads),
        head_matrix(v_ptr, v_strides, head, kv_heads),
    )
    return from_row(k, start), from_row(v, start)


@triton.jit
def quantised_keys(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    storage_tile: tl.tensor,
    FMT: tl.constexpr,
) -> QuantisedKeys:
    """Point at the quantised K and V from `storage_tile` on."""
    tile = storage_tile.to(tl.int64)
    return QuantisedKeys(
        k_ptr=k_ptr + tile * (FMT.tile * FMT.block_d),
        v_ptr=v_ptr + tile * (FMT.tile * FMT.block_dv),
        entries_ptr=entries_ptr + tile,
    )


@triton.jit
def _load_plain(
    matrix: Matrix,
    order_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    use_int64: tl.constexpr,
) -> tl.tensor:
    """Load a tile of unquantised K or V from position `first` on, through the order if any."""
    tile = from_row(matrix, first) if order_ptr is None else matrix
    tokens = rows if order_ptr is None else tl.load(order_ptr + first + rows)
    needs_int64: tl.constexpr = use_int64 or order_ptr is not None
    if end is None and live_ptr is None:
        values = load_rows(tile, tokens, None, channels, dim, needs_int64)
    else:  # a weight of zero would not cancel a NaN in the padding
        wanted = live_rows(first + rows, first + rows.shape[0] if end is None else end, live_ptr)
        values = load_rows(tile, tokens, wanted, channels, dim, needs_int64)
    return values


@triton.jit
def _load_values(
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    rows: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tensor:
    """Load V's tile from key `first` on, as [keys, block_dv]."""
    keys: tl.constexpr = rows.shape[0]
    channels = tl.arange(0, FMT.block_dv)
    if FMT.quantised:
        v_ptr = source.v_ptr + tl.cast(first // FMT.tile, tl.int64) * (FMT.tile * FMT.block_dv)
        if keys < FMT.tile:
            v_ptr += tl.multiple_of(first % FMT.tile, keys)
        v = tl.load(v_ptr + (channels[None, :] * FMT.tile + rows[:, None]))
    else:
        v = _load_plain(
            source.v,
            source.order_ptr,
            first,
            end,
            live_ptr,
            rows,
            channels,
            FMT.dim_v,
            FMT.use_int64,
        )
    return v


@triton.jit
def score_tile(
    queries: Queries,
    source: tl.tuple,
    first: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    end: tl.tensor = None,
    live_ptr: tl.tensor = None,
) -> tl.tuple:
    """Return the `Scores` of the BLOCK_N keys from `first` on, and their tile of V.

    `source` is `QuantisedKeys` if FMT.quantised, else `PlainKeys`. Unquantised keys are not read
    from `end` on, or where `live_ptr` holds zero; the caller masks those scores.
    """
    rows, channels, scale = tl.arange(0, BLOCK_N), tl.arange(0, FMT.block_d), queries.scale
    if FMT.values_first:
        v = _load_values(source, first, end, live_ptr, rows, FMT)
    if FMT.quantised:
        entry = tl.load(source.entries_ptr + first // FMT.tile)
        k_scale, penalty = scale_and_penalty(uniform(entry), queries.cutoff)
        k_ptr = source.k_ptr + tl.cast(first, tl.int64) * FMT.block_d
        k = tl.load(k_ptr + (rows[None, :] * FMT.block_d + channels[:, None]))
        if FMT.rdna:
            start = tl.full([scale.shape[0], BLOCK_N], MAGIC_BITS, tl.int32)
            raw = tl.dot(queries.operand, k, start, out_dtype=tl.int32).to(tl.uint32, bitcast=True)
        else:
            raw = tl.dot(queries.operand, k, out_dtype=tl.int32)
        scores = Scores(raw=raw, scale=scale * k_scale + TINY, penalty=penalty)
    else:
        k = _load_plain(
            source.k, source.order_ptr, first, end, live_ptr, rows, channels, FMT.dim, FMT.use_int64
        )
        scores = Scores(raw=dot(queries.operand, k.T, None), scale=scale + TINY)
    if not FMT.values_first:
        v = _load_values(source, first, end, live_ptr, rows, FMT)
    return scores, v


@triton.jit
def _accumulate_floats(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    FMT: tl.constexpr,
    LAZY: tl.constexpr,
) -> tl.tuple:
    """`accumulate` for values in FP8, 16 bits or fp32."""
    if LAZY:
        coefficients = lazy_exp2_coefficients(softmax, scores, FMT)
    else:
        fp8: tl.constexpr = v.dtype.is_fp8()
        coefficients = exp2_coefficients(
            softmax, scores, fp8 or v.dtype.is_fp16(), FMT.p_offset, fp8=fp8
        )
    weights, rescale, softmax = softmax_step_with(
        softmax, scores, coefficients, 16 if FMT.rdna else 0
    )
    if FMT.fp8_by_bits:
        p = fp8_weights(weights).to(v.dtype, bitcast=True)
    else:
        p = round_to(weights, v.dtype)
    if FMT.operand_order:
        p = to_operand_order(p)
    if FMT.narrow_accumulator:  # the FP8 dot's sums keep few bits, so each tile starts from zero
        acc = tl.fma(acc, rescale[:, None], tl.dot(p, v))
    elif LAZY:
        acc = dot(p, v, scale_lazily(acc, rescale))
    else:
        acc = dot(p, v, scale_in_pairs(acc, rescale) if FMT.rdna else acc * rescale[:, None])
    return acc, softmax


@triton.jit
def accumulate(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    FMT: tl.constexpr,
    LAZY: tl.constexpr,
    value_scales_ptr: tl.tensor = None,
    first: tl.tensor = 0,
) -> tl.tuple:
    """Take the softmax step for a tile, and return `acc * rescale + P @ v` and the new `Softmax`.

    With LAZY, `acc` is rescaled only when the reference moves. If the values have a scale for each
    key, this tile's scales start at `value_scales_ptr + first`.
    """
    keys: tl.constexpr = v.shape[0]
    if value_scales_ptr is not None:
        value_scales_ptr += tl.multiple_of(tl.cast(first, tl.int64), keys)
        scales = tl.load(value_scales_ptr + tl.arange(0, keys))
        acc, softmax = accumulate_scaled_int8(acc, softmax, scores, v, scales, FMT)
    elif v.dtype.is_int8():
        acc, softmax = accumulate_int8(acc, softmax, scores, v, FMT)
    else:
        acc, softmax = _accumulate_floats(acc, softmax, scores, v, FMT, LAZY)
    return acc, softmax
