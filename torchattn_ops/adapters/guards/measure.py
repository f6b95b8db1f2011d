"""The guards' first kernel: partial statistics of each channel, for each chunk of tokens.

The order of every sum is fixed by the lengths alone, so a head has the same bits in any batch.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF
from torchattn_ops.common.device.rows import Matrix, Strides, head_matrix, load_rows
from torchattn_ops.core.launch import kernel

TILE = tl.constexpr(64)  # tokens in one iteration

# The rows of a chunk's partial results. They lie in the order of the programs: those of Q, of K
# and of V, each by chunk and then by head, so that neighbours read neighbouring memory in any
# layout.
PARTIAL_ROWS = tl.constexpr(3)
Q_SQUARES = tl.constexpr(0)
# K_SQUARES is taken about the chunk's own mean.
K_MEAN, K_SQUARES = map(tl.constexpr, range(2))
# The chunks' V_SHAREs add up to the head's mean.
V_SHARE, V_LOW, V_HIGH = map(tl.constexpr, range(3))


@triton.jit
def _zeros(thread_rows: tl.constexpr, block_d: tl.constexpr) -> tl.tensor:
    return tl.zeros([thread_rows, block_d], tl.float32)


@triton.jit
def _tile(matrix: Matrix, start: tl.tensor, end: tl.tensor, DIMS: tl.constexpr) -> tuple:
    """Load TILE rows in fp32, repeating the last past `end`, and a mask of 1 for real rows.

    Both are [TILE / thread_rows, thread_rows, block_d]. Rows that different threads hold stay
    apart, so the loop needs no exchange between threads.
    """
    thread_rows: tl.constexpr = DIMS.thread_rows
    block_d: tl.constexpr = DIMS.block_d
    rows = start + tl.arange(0, TILE)
    x = load_rows(matrix, tl.minimum(rows, end - 1), None, tl.arange(0, block_d), DIMS.dim)
    real = tl.where(rows < end, 1.0, 0.0)[:, None].broadcast_to(TILE, block_d)
    return x.to(tl.float32).reshape(TILE // thread_rows, thread_rows, block_d), real.reshape(
        TILE // thread_rows, thread_rows, block_d
    )


@triton.jit
def _measure_q(
    q: Matrix, first: tl.tensor, end: tl.tensor, at: tl.tensor, DIMS: tl.constexpr
) -> None:
    squares = _zeros(DIMS.thread_rows, DIMS.block_d)
    for start in range(first, end, TILE):
        x, real = _tile(q, start, end, DIMS)
        squares += tl.sum(x * real * x, 0)
    tl.store(at + Q_SQUARES * DIMS.block_d, tl.sum(squares, 0))


@triton.jit
def _measure_k(
    k: Matrix, first: tl.tensor, end: tl.tensor, at: tl.tensor, DIMS: tl.constexpr
) -> None:
    # Sums about one of the keys lose nothing to an offset that all of them share.
    pivot = load_rows(k, first + tl.arange(0, 1), None, tl.arange(0, DIMS.block_d), DIMS.dim)
    pivot = tl.sum(pivot.to(tl.float32), 0)
    total = _zeros(DIMS.thread_rows, DIMS.block_d)
    squares = total
    for start in range(first, end, TILE):
        x, real = _tile(k, start, end, DIMS)
        x = (x - pivot[None, None, :]) * real
        total += tl.sum(x, 0)
        squares += tl.sum(x * x, 0)
    offsets = tl.sum(total, 0)
    mean = offsets / (end - first)
    tl.store(at + K_MEAN * DIMS.block_d, pivot + mean)
    tl.store(at + K_SQUARES * DIMS.block_d, tl.abs(tl.sum(squares, 0) - offsets * mean))


@triton.jit
def _measure_v(
    v: Matrix, first: tl.tensor, end: tl.tensor, keys: tl.tensor, at: tl.tensor, DIMS: tl.constexpr
) -> None:
    share = _zeros(DIMS.thread_rows, DIMS.block_d)
    low, high = share - NEG_INF, share + NEG_INF
    weight = 1.0 / keys  # applied before the sum, which then cannot overflow
    for start in range(first, end, TILE):
        x, real = _tile(v, start, end, DIMS)
        share += tl.sum(x * (real * weight), 0)
        low, high = tl.minimum(low, tl.min(x, 0)), tl.maximum(high, tl.max(x, 0))
    tl.store(at + V_SHARE * DIMS.block_d, tl.sum(share, 0))
    tl.store(at + V_LOW * DIMS.block_d, tl.min(low, 0))
    tl.store(at + V_HIGH * DIMS.block_d, tl.max(high, 0))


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
    DIMS: tl.constexpr,
) -> None:
    """Store each chunk's sums, sums of squares, minima and maxima, by channel.

    Grid: one program for each chunk of each head of Q, then of K, then of V. q, k and v are
    [B, H, T, D]; partials is fp32 [programs, PARTIAL_ROWS, block_d].
    """
    program, heads = tl.program_id(0), batch * kv_heads
    at = (
        partials_ptr
        + program.to(tl.int64) * (PARTIAL_ROWS * DIMS.block_d)
        + tl.arange(0, DIMS.block_d)
    )
    q_programs = heads * group * tl.cdiv(queries, q_chunk)
    k_programs = heads * tl.cdiv(keys, k_chunk)
    if program < q_programs:
        q = head_matrix(q_ptr, q_strides, program % (heads * group), kv_heads * group)
        first = program // (heads * group) * q_chunk
        _measure_q(q, first, tl.minimum(first + q_chunk, queries), at, DIMS)
    else:
        head = (program - q_programs) % heads
        first = (program - q_programs) % k_programs // heads * k_chunk
        end = tl.minimum(first + k_chunk, keys)
        if program < q_programs + k_programs:
            _measure_k(head_matrix(k_ptr, k_strides, head, kv_heads), first, end, at, DIMS)
        else:
            _measure_v(head_matrix(v_ptr, v_strides, head, kv_heads), first, end, keys, at, DIMS)
