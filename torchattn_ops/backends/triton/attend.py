"""The parts of an attention program that Sage and Sol share.

`source` is (k_ptr, k_strides, v_ptr, v_strides, steps_ptr), at the start of one sequence of one
head: the caller's own tensors at precision "full", otherwise what quantise.py stored.
"""

import triton
import triton.language as tl

from .quantise import round_int8, row_steps, step_from, to_operand_order
from .softmax import LOG2E, LOWEST, TINY, dot, fp8_byte, narrowed, softmax_step
from .statistics import GAIN, K_CENTRE, V_CENTRE, V_STEP
from .tiles import at_token, head_start, live_rows, load_rows, store_rows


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
    KEY_STEPS: tl.constexpr,
) -> tl.tuple:
    """`tile` is the sequence's first quantised tile; `head` and `start` locate unquantised keys."""
    if F.quantised:
        k_ptr += tile * (F.tile * F.pad)
        v_ptr += tile * (F.tile * F.pad_v)
        steps_ptr += tile * (F.tile if KEY_STEPS else 1)
        source = (k_ptr, k_strides, v_ptr, v_strides, steps_ptr)
    else:
        k_ptr = at_token(head_start(k_ptr, k_strides, head, kv_heads), k_strides, start)
        v_ptr = at_token(head_start(v_ptr, v_strides, head, kv_heads), v_strides, start)
        source = (k_ptr, k_strides, v_ptr, v_strides, 0)
    return source


@triton.jit
def prepare_queries(
    q: tl.tensor, scale: tl.tensor, scales_ptr: tl.tensor, channels: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    """Q as an operand, each row's positive log2 scale, and the logit that centring K removes."""
    signed = tl.where(scale < 0, -1.0, 1.0) * q.to(tl.float32)
    if scales_ptr is None:
        removed = tl.zeros([q.shape[0]], tl.float32)
    else:
        centre = tl.load(scales_ptr + K_CENTRE * F.width + channels)
        removed = tl.sum(signed * centre[None, :], 1) * tl.abs(scale)
    if F.quantised:
        signed *= tl.load(scales_ptr + GAIN * F.width + channels)[None, :]
        steps = step_from(row_steps(signed))
        operand = round_int8(signed * (1 / steps)[:, None])
    else:
        steps = tl.full([q.shape[0]], 1.0, tl.float32)
        operand = signed.to(q.dtype)
    return operand, steps * (tl.abs(scale) * LOG2E), removed


@triton.jit
def load_queries(
    q_ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    scales_ptr: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """Load and prepare the first `count` of `rows`."""
    channels = tl.arange(0, F.pad)
    q = load_rows(q_ptr, strides, rows, rows < count, channels, F.dim, F.wide)
    q, scale, removed = prepare_queries(q, scale, scales_ptr, channels, F)
    if scales_ptr is not None:
        # These gathers move nothing. They stop the compiler from preparing Q a second time in
        # the dot's layout, which costs about 60 registers for the whole kernel.
        scale, removed = tl.gather(scale, rows, 0), tl.gather(removed, rows, 0)
    return q, scale, removed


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
    live_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    wide: tl.constexpr,
) -> tl.tensor:
    ptr = at_token(ptr, strides, first)
    if end is None and live_ptr is None:
        tile = load_rows(ptr, strides, rows, None, channels, dim, wide)
    else:  # a weight of zero would not cancel a NaN in the padding
        wanted = live_rows(first + rows, first + rows.shape[0] if end is None else end, live_ptr)
        tile = load_rows(ptr, strides, rows, wanted, channels, dim, wide)
    return tile


@triton.jit
def _load_values(
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    rows: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:
    keys: tl.constexpr = rows.shape[0]
    channels = tl.arange(0, F.pad_v)
    if F.quantised:
        v_ptr = source[2] + tl.cast(first // F.tile, tl.int64) * (F.tile * F.pad_v)
        if keys < F.tile:
            v_ptr += tl.multiple_of(first % F.tile, keys)
        v = tl.load(v_ptr + (channels[None, :] * F.tile + rows[:, None]))
    else:
        v = _load_unquantised(
            source[2], source[3], first, end, live_ptr, rows, channels, F.dim_v, F.wide
        )
    return v


@triton.jit
def score_tile(
    q: tl.tensor,
    scale: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    live_ptr: tl.tensor,
    keys: tl.constexpr,
    F: tl.constexpr,
    KEY_STEPS: tl.constexpr,
) -> tl.tuple:
    """Scores for the keys from `first` on, their scale, and the keys' values.

    `end` is None for a whole tile.
    """
    rows, channels = tl.arange(0, keys), tl.arange(0, F.pad)
    if F.values_first:
        v = _load_values(source, first, end, live_ptr, rows, F)
    if F.quantised:
        k_ptr = source[0] + tl.cast(first, tl.int64) * F.pad
        k = tl.load(k_ptr + (rows[None, :] * F.pad + channels[:, None]))
        scores = tl.dot(q, k, out_dtype=tl.int32)
        if KEY_STEPS:
            steps = tl.load(source[4] + tl.multiple_of(tl.cast(first, tl.int64), keys) + rows)
            scores = scores.to(tl.float32) * steps[None, :]
        else:
            scale *= tl.load(source[4] + first // F.tile)
    else:
        k = _load_unquantised(
            source[0], source[1], first, end, live_ptr, rows, channels, F.dim, F.wide
        )
        scores = dot(q, k.T, None)
    if not F.values_first:
        v = _load_values(source, first, end, live_ptr, rows, F)
    return scores, scale + TINY, v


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
    v: tl.tensor,
    F: tl.constexpr,
) -> tl.tuple:
    """Take a tile's softmax step, and add its values."""
    narrow: tl.constexpr = v.dtype.is_fp8() or v.dtype.is_fp16()
    weights, decay, state = softmax_step(scores, scale, state, narrow, F.p_offset)
    p = fp8_byte(weights).to(v.dtype, bitcast=True) if F.fp8_by_bits else narrowed(weights, v.dtype)
    if F.nvidia_fp8:
        # These matrix units keep about 14 bits of a sum, so each tile starts from zero.
        acc = tl.fma(acc, decay[:, None], tl.dot(to_operand_order(p), v))
    else:
        acc = dot(p, v, acc * decay[:, None])
    return acc, state


@triton.jit
def value_range(scales_ptr: tl.tensor, channels: tl.tensor, F: tl.constexpr) -> tl.tuple:
    step = tl.load(scales_ptr + V_STEP * F.width + channels) * F.pv_gain
    return step, tl.load(scales_ptr + V_CENTRE * F.width + channels)


@triton.jit
def finish_rows(
    acc: tl.tensor, total: tl.tensor, step: tl.tensor, centre: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """The normalised output; zero in a row that saw no key."""
    out = acc * (1 / total)[:, None]
    if step is not None:
        out = out * step[None, :] + centre[None, :]
        if dtype.is_fp16():  # rounded weights can sum to a little more than one
            out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return narrowed(tl.where((total == 0)[:, None], 0.0, out), dtype)


@triton.jit
def store_output(
    out_ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    count: tl.tensor,
    acc: tl.tensor,
    total: tl.tensor,
    scales_ptr: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Finish and store the first `count` of `rows`."""
    channels = tl.arange(0, F.pad_v)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if F.quantised:
        # Gathered as in `load_queries`: else RDNA3 holds a 64-bit address for each channel.
        step, centre = value_range(scales_ptr, channels, F)
        out = finish_rows(
            acc, total, tl.gather(step, channels, 0), tl.gather(centre, channels, 0), dtype
        )
    else:
        out = finish_rows(acc, total, None, None, dtype)
    store_rows(out_ptr, strides, rows, rows < count, channels, F.dim_v, out, F.wide)


@triton.jit
def log_sum_exp(state: tl.tuple, removed: tl.tensor, F: tl.constexpr) -> tl.tensor:
    total, reference, _ = state
    return (tl.log2(total) - F.p_offset + reference) * (1 / LOG2E) + removed
