"""The kernels that measure how keys and values spread within their blocks.

For each block, that is the deviation of a usual query's logits and that of the values. For each
head, it is the slope of the values against the keys, each in units of its block's deviation.
"""

import triton
import triton.language as tl

from ... import blocks
from ..device.numbers import LOG2E, dot, narrowed
from ..device.rows import Strides, head_rows, load_rows
from ..launch import kernel
from ..sparse.program import BLOCK, order_of
from .features import KEYS, QUERIES, moments_of

LEAST_SPREAD = tl.constexpr(blocks.LEAST_SPREAD)
POOLED = tl.constexpr(512)  # entries of a slope that one program adds up
_MOST_LIFT, _MOST_SPREAD = tl.constexpr(blocks.MOST_LIFT), tl.constexpr(blocks.MOST_SPREAD)


@triton.jit
def _deviations(x: tl.tensor, shares: tl.tensor, mean: tl.tensor) -> tl.tensor:
    return tl.where((shares > 0)[:, None], x.to(tl.float32) - mean[None, :], 0.0)


@triton.jit
def _deviation(squares: tl.tensor, shares: tl.tensor) -> tl.tensor:
    deviation = tl.sqrt(tl.sum(tl.sum(squares, 1) * shares, 0))
    return tl.where(deviation < _MOST_SPREAD, deviation, 0.0)


@kernel(triton.jit)
def spread_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    log_lengths_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    centred_ptr: tl.tensor,
    summary_logs_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    keys: tl.tensor,
    lanes: tl.tensor,
    FORM: tl.constexpr,
    PIECE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes every `lanes`-th block of a KV head, for PIECE of the slope's columns.

    Without `v_ptr`, only the keys are measured. `centred_ptr` gets K's means less a centre.
    """
    pad: tl.constexpr = FORM.pad
    pieces: tl.constexpr = 1 if v_ptr is None else FORM.pad_v // PIECE
    program, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    local_head, blocks = program // lanes, tl.cdiv(keys, BLOCK)
    channels, columns = tl.arange(0, pad), piece * PIECE + tl.arange(0, PIECE)
    of_q = moments_of(moments_ptr, local_head, QUERIES, pad)
    q_mean = tl.load(of_q + pad * pad + channels)
    power = (tl.load(of_q + channels * (pad + 1)) + q_mean * q_mean) * (scale * scale)
    k = head_rows(k_ptr, k_strides, first_head + local_head, kv_heads)
    order_ptr = order_of(k_order_ptr, local_head, keys)
    slope = tl.zeros([pad, PIECE], tl.float32)
    for block in tl.range(program % lanes, blocks, lanes, num_stages=STAGES):
        at, places = local_head.to(tl.int64) * blocks + block, tl.arange(0, BLOCK) + block * BLOCK
        tokens = tl.load(order_ptr + tl.minimum(places, keys - 1))
        k_rows = load_rows(k, tokens, None, channels, FORM.dim)
        k_mean = tl.load(k_means_ptr + at * pad + channels)
        if v_ptr is not None:
            v = head_rows(v_ptr, v_strides, first_head + local_head, kv_heads)
            v_rows = load_rows(v, tokens, None, tl.arange(0, FORM.pad_v), FORM.dim_v)
            v_mean = tl.load(v_means_ptr + at * FORM.pad_v + tl.arange(0, FORM.pad_v))
        if shares_ptr is None:
            length = tl.minimum(keys - block * BLOCK, BLOCK).to(tl.float32)
            shares, log_length = tl.where(places < keys, 1 / length, 0.0), tl.log2(length)
        else:
            shares = tl.load(shares_ptr + at * BLOCK + tl.arange(0, BLOCK))
            shares *= 1 / tl.maximum(tl.sum(shares, 0), 1.0)
            log_length = tl.load(log_lengths_ptr + at)
        dk = _deviations(k_rows, shares, k_mean)
        of_logits = _deviation(dk * dk * power[None, :], shares)
        half = of_logits * of_logits / 2
        tl.store(summary_logs_ptr + at, log_length + half / (1 + half / _MOST_LIFT) * LOG2E)
        tl.store(logit_spreads_ptr + at, of_logits)
        if centred_ptr is not None:
            centre = tl.load(moments_of(moments_ptr, local_head, KEYS, pad) + pad * pad + channels)
            tl.store(centred_ptr + at * pad + channels, narrowed(k_mean - centre, tl.bfloat16))
        if v_ptr is not None:
            dv = _deviations(v_rows, shares, v_mean)
            of_values = _deviation(dv * dv, shares)
            tl.store(value_spreads_ptr + at, of_values)
            if pieces > 1:
                v_piece = load_rows(v, tokens, None, columns, FORM.dim_v)
                dv = _deviations(v_piece, shares, tl.load(v_means_ptr + at * FORM.pad_v + columns))
            counted = (of_logits > LEAST_SPREAD) & (of_values > LEAST_SPREAD)
            dk = tl.where(counted, dk * (shares / of_logits)[:, None], 0.0)
            dv = tl.where(counted, dv * (1 / of_values), 0.0)
            slope = dot(narrowed(dk, tl.bfloat16).T, narrowed(dv, tl.bfloat16), slope)
    if v_ptr is not None:
        slopes_ptr += program.to(tl.int64) * (pad * FORM.pad_v)
        tl.store(slopes_ptr + channels[:, None] * FORM.pad_v + columns[None, :], slope)


@kernel(triton.jit)
def pool_kernel(
    slopes_ptr: tl.tensor,
    logit_spreads_ptr: tl.tensor,
    value_spreads_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    blocks: tl.tensor,
    lanes: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Turn the lanes' sums into each head's mean, in an order that no other head affects."""
    size: tl.constexpr = FORM.pad * FORM.pad_v
    head = (tl.program_id(0) // (size // POOLED)).to(tl.int64)
    index = tl.arange(0, POOLED)
    counted = tl.zeros([POOLED], tl.float32)
    for first in range(0, blocks, POOLED):
        at, exists = head * blocks + first + index, first + index < blocks
        of_logits = tl.load(logit_spreads_ptr + at, exists, 0.0)
        of_values = tl.load(value_spreads_ptr + at, exists, 0.0)
        counted += (tl.minimum(of_logits, of_values) > LEAST_SPREAD).to(tl.float32)
    entries = tl.program_id(0) % (size // POOLED) * POOLED + index
    total = tl.zeros([POOLED], tl.float32)
    for first in range(0, lanes, 8):
        some = first + tl.arange(0, 8)[:, None]
        total += tl.sum(
            tl.load(slopes_ptr + (head * lanes + some) * size + entries, some < lanes, 0.0), 0
        )
    mean = total / tl.maximum(tl.sum(counted, 0), 1.0)
    tl.store(slope_ptr + head * size + entries, narrowed(mean, tl.bfloat16))
