"""The first pass: what each chunk of tokens adds to the statistics of its head's channels.

The order of every sum is fixed by the lengths alone, so a head has the same bits in any batch.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.rows import Rows, Strides, head_rows, load_rows
from torchattn_ops.core.launch import kernel

TILE = tl.constexpr(64)  # tokens that a program takes at a time

# The rows of a chunk's partial results. They lie in the order of the programs: those of Q, of K
# and of V, each by chunk and then by head, so that neighbours read neighbouring memory in any
# layout.
PARTIAL_ROWS = tl.constexpr(4)
Q_SQUARES = tl.constexpr(0)
K_MEAN, K_SQUARES, K_LOW, K_HIGH = map(tl.constexpr, range(4))  # squares: about the chunk's mean
V_SHARE, V_LOW, V_HIGH = map(tl.constexpr, range(3))  # the shares add up to the head's mean


@triton.jit
def _zeros(kept: tl.constexpr, pad: tl.constexpr) -> tl.tensor:
    return tl.zeros([kept, pad], tl.float32)


@triton.jit
def _tile(matrix: Rows, start: tl.tensor, end: tl.tensor, FORM: tl.constexpr) -> tuple:
    """fp32 [TILE / kept, kept, pad], where the last row repeats; and 1 for each row that is real.

    The `kept` rows that different threads hold stay apart, so a loop exchanges nothing.
    """
    kept: tl.constexpr = FORM.kept
    pad: tl.constexpr = FORM.pad
    rows = start + tl.arange(0, TILE)
    x = load_rows(matrix, tl.minimum(rows, end - 1), None, tl.arange(0, pad), FORM.dim)
    real = tl.where(rows < end, 1.0, 0.0)[:, None].broadcast_to(TILE, pad)
    return x.to(tl.float32).reshape(TILE // kept, kept, pad), real.reshape(TILE // kept, kept, pad)


@triton.jit
def _measure_q(
    q: Rows, first: tl.tensor, end: tl.tensor, at: tl.tensor, FORM: tl.constexpr
) -> None:
    squares = _zeros(FORM.kept, FORM.pad)
    for start in range(first, end, TILE):
        x, real = _tile(q, start, end, FORM)
        squares += tl.sum(x * real * x, 0)
    tl.store(at + Q_SQUARES * FORM.pad, tl.sum(squares, 0))


@triton.jit
def _measure_k(
    k: Rows, first: tl.tensor, end: tl.tensor, at: tl.tensor, FORM: tl.constexpr
) -> None:
    # Sums about one of the keys lose nothing to an offset that all of them share.
    pivot = load_rows(k, first + tl.arange(0, 1), None, tl.arange(0, FORM.pad), FORM.dim)
    pivot = tl.sum(pivot.to(tl.float32), 0)
    total = _zeros(FORM.kept, FORM.pad)
    squares, low, high = total, total - NEG_INF, total + NEG_INF
    for start in range(first, end, TILE):
        x, real = _tile(k, start, end, FORM)
        low, high = tl.minimum(low, tl.min(x, 0)), tl.maximum(high, tl.max(x, 0))
        x = (x - pivot[None, None, :]) * real
        total += tl.sum(x, 0)
        squares += tl.sum(x * x, 0)
    offsets = tl.sum(total, 0)
    mean = offsets / (end - first)
    tl.store(at + K_MEAN * FORM.pad, pivot + mean)
    tl.store(at + K_SQUARES * FORM.pad, tl.abs(tl.sum(squares, 0) - offsets * mean))
    tl.store(at + K_LOW * FORM.pad, tl.min(low, 0))
    tl.store(at + K_HIGH * FORM.pad, tl.max(high, 0))


@triton.jit
def _measure_v(
    v: Rows, first: tl.tensor, end: tl.tensor, keys: tl.tensor, at: tl.tensor, FORM: tl.constexpr
) -> None:
    share = _zeros(FORM.kept, FORM.pad)
    low, high = share - NEG_INF, share + NEG_INF
    weight = 1.0 / keys  # before the sum, which then cannot overflow
    for start in range(first, end, TILE):
        x, real = _tile(v, start, end, FORM)
        share += tl.sum(x * (real * weight), 0)
        low, high = tl.minimum(low, tl.min(x, 0)), tl.maximum(high, tl.max(x, 0))
    tl.store(at + V_SHARE * FORM.pad, tl.sum(share, 0))
    tl.store(at + V_LOW * FORM.pad, tl.min(low, 0))
    tl.store(at + V_HIGH * FORM.pad, tl.max(high, 0))


@kernel(triton.jit)
def guard_measure_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_chunk: tl.tensor,
    k_chunk: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """One program for each chunk of each head of Q, K and V."""
    program, heads = tl.program_id(0), batch * kv_heads
    at = partials_ptr + program.to(tl.int64) * (PARTIAL_ROWS * FORM.pad) + tl.arange(0, FORM.pad)
    of_q, of_k = heads * group * tl.cdiv(queries, q_chunk), heads * tl.cdiv(keys, k_chunk)
    if program < of_q:
        q = head_rows(q_ptr, q_strides, program % (heads * group), kv_heads * group)
        first = program // (heads * group) * q_chunk
        _measure_q(q, first, tl.minimum(first + q_chunk, queries), at, FORM)
    else:
        head, first = (program - of_q) % heads, (program - of_q) % of_k // heads * k_chunk
        end = tl.minimum(first + k_chunk, keys)
        if program < of_q + of_k:
            _measure_k(head_rows(k_ptr, k_strides, head, kv_heads), first, end, at, FORM)
        else:
            _measure_v(head_rows(v_ptr, v_strides, head, kv_heads), first, end, keys, at, FORM)
