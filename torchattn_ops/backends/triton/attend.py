"""The parts of an attention program that Sage and Sol share.

`source` is (k_ptr, k_strides, v_ptr, v_strides, steps_ptr), at the start of one sequence of one
head: the caller's own tensors at precision "full", otherwise what quantise.py stored.
"""

import triton
import triton.language as tl

from .quantise import round_int8, row_steps, step_from, to_operand_order
from .softmax import LOG2E, LOWEST, TINY, dot, fp8_byte, narrowed, softmax_step
from .statistics import GAIN, K_CENTRE, V_CENTRE, V_STEP
from .tiles import head_start, load_rows


@triton.jit
def key_source(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    head: tl.tensor,
    kv_heads: tl.tensor,
    start: tl.tensor,
    tile: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """`tile` is the sequence's first quantised tile; `head` and `start` locate unquantised keys."""
    if F.quantised:
        k_ptr += tile * (F.tile * F.pad)
        v_ptr += tile * (F.tile * F.pad_v)
        steps_ptr += tile * (F.tile if F.key_steps else 1)
        source = (k_ptr, k_strides, v_ptr, v_strides, steps_ptr)
    else:
        start = tl.cast(start, tl.int64)
        k_ptr = head_start(k_ptr, k_strides, head, kv_heads) + start * k_strides[2]
        v_ptr = head_start(v_ptr, v_strides, head, kv_heads) + start * v_strides[2]
        source = (k_ptr, k_strides, v_ptr, v_strides, 0)
    return source


@triton.jit
def prepare_queries(
    q: tl.tensor, scale: tl.tensor, scales_ptr: tl.tensor, channels: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    """Q as an operand, each row's positive log2 scale, and the logit that centring K removes."""
    signed = tl.where(scale < 0, -1.0, 1.0) * q.to(tl.float32)
    if F.quantised:
        centre = tl.load(scales_ptr + K_CENTRE * F.width + channels)
        removed = tl.sum(signed * centre[None, :], 1) * tl.abs(scale)
        signed *= tl.load(scales_ptr + GAIN * F.width + channels)[None, :]
        steps = step_from(row_steps(signed))
        operand = round_int8(signed * (1 / steps)[:, None])
    else:
        removed = tl.zeros([q.shape[0]], tl.float32)
        steps = removed + 1.0
        operand = signed.to(q.dtype)
    return operand, steps * (tl.abs(scale) * LOG2E), removed


@triton.jit
def start_state(rows: tl.constexpr, channels: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros([rows], tl.float32)
    return tl.zeros([rows, channels], tl.float32), (zeros, zeros + LOWEST, zeros + LOWEST)


@triton.jit
def _load_unquantised(
    ptr: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    keys: tl.constexpr,
    dim: tl.constexpr,
    pad: tl.constexpr,
) -> tl.tensor:
    rows = tl.arange(0, keys)
    wanted = tl.full([keys], True, tl.int1) if end is None else first + rows < end
    return load_rows(ptr + tl.cast(first, tl.int64) * strides[2], strides, rows, wanted, tl.arange(0, pad), dim)


@triton.jit
def score_tile(
    q: tl.tensor,
    scale: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    keys: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Scores for the keys from `first` on, and their scale. `end` is None for a whole tile."""
    if F.quantised:
        rows, channels = tl.arange(0, keys), tl.arange(0, F.pad)
        k_ptr = source[0] + tl.cast(first, tl.int64) * F.pad
        k = tl.load(k_ptr + (rows[None, :] * F.pad + channels[:, None]))
        scores = tl.dot(q, k, out_dtype=tl.int32)
        if F.key_steps:
            steps = tl.load(source[4] + tl.multiple_of(first, keys) + rows)
            scores = scores.to(tl.float32) * steps[None, :]
        else:
            scale *= tl.load(source[4] + first // F.tile)
    else:
        k = _load_unquantised(source[0], source[1], first, end, keys, F.dim, F.pad)
        scores = dot(q, narrowed(k, q.dtype).T, None)
    return scores, scale + TINY


@triton.jit
def with_bias(scores: tl.tensor, scale: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """Add a bias in log2 units to the logits."""
    return tl.fma(scores.to(tl.float32), scale[:, None], bias), scale * 0.0 + 1.0


@triton.jit
def accumulate_tile(
    acc: tl.tensor,
    state: tl.tuple,
    scores: tl.tensor,
    scale: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    q_dtype: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Take a tile's softmax step, and add its values."""
    keys: tl.constexpr = scores.shape[1]
    rows = tl.arange(0, keys)
    if F.quantised:
        v_ptr = source[2] + tl.cast(first // F.tile, tl.int64) * (F.tile * F.pad_v)
        if keys < F.tile:
            v_ptr += tl.multiple_of(first % F.tile, keys)
        v = tl.load(v_ptr + (tl.arange(0, F.pad_v)[None, :] * F.tile + rows[:, None]))
    else:
        v = _load_unquantised(source[2], source[3], first, end, keys, F.dim_v, F.pad_v)
        v = narrowed(v, q_dtype)
        if live_ptr is not None:  # a weight of zero does not cancel a NaN in the padding
            live = tl.load(live_ptr + first + rows, mask=first + rows < end, other=0) != 0
            v = tl.where(live[:, None], v, tl.zeros_like(v))
    narrow: tl.constexpr = v.dtype.is_fp8() or v.dtype.is_fp16()
    weights, decay, state = softmax_step(scores, scale, state, narrow, F.p_offset)
    if F.fp8_by_bits:
        p = fp8_byte(weights).to(v.dtype, bitcast=True)
    else:
        p = narrowed(weights, v.dtype)
    if F.nvidia_fp8:
        # These matrix units keep about 14 bits of a sum, so each tile starts from zero.
        acc = tl.fma(acc, decay[:, None], tl.dot(to_operand_order(p), v))
    else:
        acc = dot(p, v, acc * decay[:, None])
    return acc, state


@triton.jit
def finish_rows(
    acc: tl.tensor, total: tl.tensor, scales_ptr: tl.tensor, channels: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """The normalised output in fp32; zero in a row that saw no key."""
    out = acc * (F.pv_gain / total)[:, None]
    if F.quantised:
        out *= tl.load(scales_ptr + V_STEP * F.width + channels)[None, :]
        out += tl.load(scales_ptr + V_CENTRE * F.width + channels)[None, :]
    return tl.where((total == 0)[:, None], 0.0, out)


@triton.jit
def log_sum_exp(state: tl.tuple, removed: tl.tensor, F: tl.constexpr) -> tl.tensor:
    total, reference, _ = state
    return (tl.log2(total) - F.p_offset + reference) * (1 / LOG2E) + removed
