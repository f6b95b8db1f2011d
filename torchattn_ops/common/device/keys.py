"""One trip of a portable Sage or Sol loop: score a tile of keys, then add up its values."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.int8 import accumulate_int8, accumulate_scaled_int8
from torchattn_ops.common.device.numbers import TINY, dot, narrowed, to_operand_order
from torchattn_ops.common.device.queries import Queries
from torchattn_ops.common.device.rdna import fp8_weights, scale_in_pairs, scale_lazily
from torchattn_ops.common.device.rows import Rows, from_row, live_rows, load_rows
from torchattn_ops.common.device.softmax import (
    LIFT_BITS,
    Scores,
    Softmax,
    as_float,
    lazy_weight_logs,
    weigh_by,
    weight_logs,
)


class PlainKeys(NamedTuple):
    """One sequence of one head at precision "full"."""

    k: Rows
    v: Rows
    order_ptr: tl.tensor  # the token at each place, padded to whole tiles; or None


class QuantisedKeys(NamedTuple):
    """One sequence of one head, as prepare/quantise.py stored it."""

    k_ptr: tl.tensor
    v_ptr: tl.tensor
    scales_ptr: tl.tensor  # K's, for each tile or for each key


@triton.jit
def quantised_keys(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    first_tile: tl.tensor,
    FORM: tl.constexpr,
    PER_KEY: tl.constexpr,
) -> QuantisedKeys:
    tile = first_tile.to(tl.int64)
    return QuantisedKeys(
        k_ptr=k_ptr + tile * (FORM.tile * FORM.pad),
        v_ptr=v_ptr + tile * (FORM.tile * FORM.pad_v),
        scales_ptr=scales_ptr + tile * (FORM.tile if PER_KEY else 1),
    )


@triton.jit
def _load_plain(
    matrix: Rows,
    order_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    wide: tl.constexpr,
) -> tl.tensor:
    tile = from_row(matrix, first) if order_ptr is None else matrix
    tokens = rows if order_ptr is None else tl.load(order_ptr + first + rows)
    far: tl.constexpr = wide or order_ptr is not None
    if end is None and live_ptr is None:
        values = load_rows(tile, tokens, None, channels, dim, far)
    else:  # a weight of zero would not cancel a NaN in the padding
        wanted = live_rows(first + rows, first + rows.shape[0] if end is None else end, live_ptr)
        values = load_rows(tile, tokens, wanted, channels, dim, far)
    return values


@triton.jit
def _load_values(
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    rows: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    keys: tl.constexpr = rows.shape[0]
    channels = tl.arange(0, FORM.pad_v)
    if FORM.quantised:
        v_ptr = source.v_ptr + tl.cast(first // FORM.tile, tl.int64) * (FORM.tile * FORM.pad_v)
        if keys < FORM.tile:
            v_ptr += tl.multiple_of(first % FORM.tile, keys)
        v = tl.load(v_ptr + (channels[None, :] * FORM.tile + rows[:, None]))
    else:
        v = _load_plain(
            source.v, source.order_ptr, first, end, live_ptr, rows, channels, FORM.dim_v, FORM.wide
        )
    return v


@triton.jit
def score_tile(
    queries: Queries,
    source: tl.tuple,
    first: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    end: tl.tensor = None,
    live_ptr: tl.tensor = None,
    PER_KEY: tl.constexpr = False,
) -> tl.tuple:
    """The scores of BLOCK_N keys from `first` on, and their values.

    `source` is `QuantisedKeys` if FORM.quantised, else `PlainKeys`.
    Nothing is read from `end` on, or where `live_ptr` holds zero. The caller hides those scores.
    """
    rows, channels, scale = tl.arange(0, BLOCK_N), tl.arange(0, FORM.pad), queries.scale
    if FORM.values_first:
        v = _load_values(source, first, end, live_ptr, rows, FORM)
    if FORM.quantised:
        k_ptr = source.k_ptr + tl.cast(first, tl.int64) * FORM.pad
        k = tl.load(k_ptr + (rows[None, :] * FORM.pad + channels[:, None]))
        if FORM.rdna:
            start = tl.full([scale.shape[0], BLOCK_N], LIFT_BITS, tl.int32)
            raw = tl.dot(queries.operand, k, start, out_dtype=tl.int32).to(tl.uint32, bitcast=True)
        else:
            raw = tl.dot(queries.operand, k, out_dtype=tl.int32)
        if PER_KEY:
            scales_ptr = source.scales_ptr + tl.multiple_of(tl.cast(first, tl.int64), BLOCK_N)
            key_scales = tl.load(scales_ptr + rows)
            raw = as_float(raw) * key_scales[None, :]
        else:
            scale *= tl.load(source.scales_ptr + first // FORM.tile)
    else:
        k = _load_plain(
            source.k, source.order_ptr, first, end, live_ptr, rows, channels, FORM.dim, FORM.wide
        )
        raw = dot(queries.operand, k.T, None)
    if not FORM.values_first:
        v = _load_values(source, first, end, live_ptr, rows, FORM)
    return Scores(raw=raw, scale=scale + TINY), v


@triton.jit
def _accumulate_floats(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    FORM: tl.constexpr,
    LAZY: tl.constexpr,
) -> tl.tuple:
    if LAZY:
        logs = lazy_weight_logs(softmax, scores, FORM)
    else:
        fp8: tl.constexpr = v.dtype.is_fp8()
        logs = weight_logs(softmax, scores, fp8 or v.dtype.is_fp16(), FORM.p_offset, fp8=fp8)
    # With these, the most additions pair up.
    run: tl.constexpr = v.shape[0] // 2 if FORM.fp8_by_bits and v.shape[0] > 32 else 16
    weights, decay, softmax = weigh_by(softmax, scores, logs, run if FORM.rdna else 0)
    if FORM.fp8_by_bits:
        p = fp8_weights(weights).to(v.dtype, bitcast=True)
    else:
        p = narrowed(weights, v.dtype)
    if FORM.operand_order:
        p = to_operand_order(p)
    if FORM.narrow_accumulator:  # so each tile starts from zero
        acc = tl.fma(acc, decay[:, None], tl.dot(p, v))
    elif LAZY:
        acc = dot(p, v, scale_lazily(acc, decay))
    else:
        acc = dot(p, v, scale_in_pairs(acc, decay) if FORM.rdna else acc * decay[:, None])
    return acc, softmax


@triton.jit
def accumulate(
    acc: tl.tensor,
    softmax: Softmax,
    scores: Scores,
    v: tl.tensor,
    FORM: tl.constexpr,
    LAZY: tl.constexpr,
    value_scales_ptr: tl.tensor = None,
    first: tl.tensor = 0,
) -> tl.tuple:
    """If the values have a scale for each key, theirs are those from `first` on."""
    keys: tl.constexpr = v.shape[0]
    if value_scales_ptr is not None:
        value_scales_ptr += tl.multiple_of(tl.cast(first, tl.int64), keys)
        scales = tl.load(value_scales_ptr + tl.arange(0, keys))
        acc, softmax = accumulate_scaled_int8(acc, softmax, scores, v, scales, FORM)
    elif v.dtype.is_int8():
        acc, softmax = accumulate_int8(acc, softmax, scores, v, FORM)
    else:
        acc, softmax = _accumulate_floats(acc, softmax, scores, v, FORM, LAZY)
    return acc, softmax
