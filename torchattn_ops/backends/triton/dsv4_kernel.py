"""The kernels of DeepSeek-V4 sparse attention."""

import triton
import triton.language as tl

from .softmax import LOG2E, LOWEST, NEG_INF, TINY, dot, narrowed, softmax_step
from .tiles import SIZES, head_start, load_rows, store_rows


@triton.jit
def live_columns(
    counts_ptr: tl.tensor, at: tl.tensor, n_window: tl.tensor, topk: tl.tensor
) -> tl.tuple:
    """Where a query's window columns end, and where its live columns end."""
    end = topk
    if counts_ptr is not None:
        count = tl.minimum(tl.maximum(tl.load(counts_ptr + at), -n_window), topk - n_window)
        end = n_window + count.to(tl.int32)
    return tl.minimum(n_window, end), end


@triton.jit
def sink_state(sink: tl.tensor, split: tl.tensor) -> tl.tuple:
    """The softmax state after the sink, which belongs to the first split."""
    sink = sink.to(tl.float32)
    logit = tl.where(sink > 2e38, 2e38, tl.where(sink < -2e38, -2e38, sink)) * LOG2E
    logit = tl.where(split == 0, logit, LOWEST)
    return logit * 0.0 + 1.0, logit, logit


@triton.jit
def _attend_pool(
    acc: tl.tensor,
    state: tl.tuple,
    q: tl.tuple,
    scale: tl.tensor,
    pool: tl.tuple,
    slots: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    channels: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Attend to the columns [first, end), all of which name rows of one pool."""
    pool_ptr, pool_strides, pool_rows = pool
    slots_ptr, slot_stride = slots
    for at in range(first, tl.where(pool_rows > 0, end, 0), KEYS):
        columns = at + tl.arange(0, KEYS)
        slot = tl.load(slots_ptr + columns.to(tl.int64) * slot_stride, columns < end, -1)
        live = (slot >= 0) & (slot < pool_rows)
        if S.piece >= S.dim:
            rows = load_rows(pool_ptr, pool_strides, slot, live, channels, S.dim)
            scores = dot(q, rows.T, None)
        else:
            # Dead columns read row 0: on AMD, each masked load from a large pool is a branch.
            slot = tl.where(live, slot, 0)
            scores = tl.zeros([acc.shape[0], KEYS], tl.float32)
            for piece in range(0, S.dim, S.piece):
                some = piece + tl.arange(0, S.piece)
                q_piece = load_rows(q[0], q[1], q[2], q[3], some, S.dim, S.wide)
                k_piece = load_rows(pool_ptr, pool_strides, slot, None, some, S.dim)
                scores = dot(q_piece, k_piece.T, scores)
            rows = load_rows(pool_ptr, pool_strides, slot, None, channels, S.dim)
            rows = tl.where(live[:, None], rows, tl.zeros_like(rows))
        scores = tl.where(live[None, :], -scores if S.negative else scores, NEG_INF)
        weights, decay, state = softmax_step(scores, scale, state, rows.dtype.is_fp16(), 0.0)
        acc = dot(narrowed(weights, rows.dtype), rows, acc * decay[:, None])
    return acc, state


@triton.jit
def store_lse(lse_ptr: tl.tensor, state: tl.tuple, parts: tl.tensor, wanted: tl.tensor) -> None:
    """Store a split's reference and sum apart: a huge reference would absorb the logarithm."""
    if lse_ptr is not None:
        tl.store(lse_ptr + 2 * parts, state[1], wanted)
        tl.store(lse_ptr + 2 * parts + 1, state[0], wanted)


@triton.jit(do_not_specialize=SIZES)
def dsv4_kernel(
    q_ptr: tl.tensor,
    window_ptr: tl.tensor,
    cmp_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: tl.tuple,
    window_strides: tl.tuple,
    cmp_strides: tl.tuple,
    sink_stride: tl.tensor,
    slot_strides: tl.tuple,
    count_strides: tl.tuple,
    out_strides: tl.tuple,
    scale: tl.tensor,
    first_query: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    topk: tl.tensor,
    n_window: tl.tensor,
    window_rows: tl.tensor,
    cmp_rows: tl.tensor,
    splits: tl.tensor,
    size_class: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each query, split of its columns, ROWS heads and S.pad output channels.

    `out_strides` are (batch, query, head, channel, split). With `lse_ptr`, each split writes its
    own normalised result for `merge_kernel`.
    """
    slabs: tl.constexpr = (S.dim + S.pad - 1) // S.pad
    channels = tl.program_id(0) % slabs * S.pad + tl.arange(0, S.pad)
    program, head_tiles = tl.program_id(0) // slabs, tl.cdiv(heads, ROWS)
    head = program % head_tiles * ROWS + tl.arange(0, ROWS)
    split = program // head_tiles % splits
    query = first_query + program // head_tiles // splits
    b, m, wanted = (query // length).to(tl.int64), (query % length).to(tl.int64), head < heads

    # The splits share out the live tiles, so the work follows `cmp_counts`.
    window_end, end = live_columns(
        counts_ptr, b * count_strides[0] + m * count_strides[1], n_window, topk
    )
    window_tiles = tl.cdiv(window_end, KEYS)
    share = tl.cdiv(window_tiles + tl.cdiv(end - window_end, KEYS), splits) * KEYS
    first = split * share
    cmp_first = window_end + first - window_tiles * KEYS

    q_ptr += b * q_strides[0] + m * q_strides[1]
    q = (q_ptr, q_strides, head, wanted)
    if S.piece >= S.dim:  # Q stays loaded; otherwise each step reads it again, piece by piece
        q = load_rows(q_ptr, q_strides, head, wanted, channels, S.dim)
    slots = (slots_ptr + b * slot_strides[0] + m * slot_strides[1], slot_strides[2])
    row_scale = tl.zeros([ROWS], tl.float32) + (tl.abs(scale) * LOG2E + TINY)
    state = sink_state(tl.load(sink_ptr + head.to(tl.int64) * sink_stride, wanted, 0.0), split)
    acc = tl.zeros([ROWS, channels.shape[0]], tl.float32)

    # A loop for each pool: choosing between two base pointers crashes Triton's AMD compiler.
    acc, state = _attend_pool(
        acc, state, q, row_scale, (window_ptr, window_strides, window_rows), slots,
        first, tl.minimum(first + share, window_end), channels, S, KEYS,
    )  # fmt: skip
    acc, state = _attend_pool(
        acc, state, q, row_scale, (cmp_ptr, cmp_strides, cmp_rows), slots,
        tl.maximum(cmp_first, window_end), tl.minimum(cmp_first + share, end), channels, S, KEYS,
    )  # fmt: skip

    out_ptr += b * out_strides[0] + m * out_strides[1] + split * out_strides[4]
    out = narrowed(acc * (1 / state[0])[:, None], out_ptr.dtype.element_ty)
    store_rows(out_ptr, out_strides, head, wanted, channels, S.dim, out)
    store_lse(lse_ptr, state, (query * heads + head) * splits + split, wanted)


@triton.jit(do_not_specialize=SIZES)
def merge_kernel(
    parts_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_strides: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    S: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each head of each query and S.pad channels. Parts are [rows, splits, dim]."""
    slabs: tl.constexpr = (S.dim + S.pad - 1) // S.pad
    channels = tl.program_id(0) % slabs * S.pad + tl.arange(0, S.pad)
    row = tl.program_id(0) // slabs
    part, wanted = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    dim: tl.constexpr = S.dim
    parts = load_rows(parts_ptr, (0, 0, dim, 1), part, wanted, channels, dim).to(tl.float32)
    reference = tl.load(lse_ptr + 2 * part, wanted, LOWEST)
    weights = tl.load(lse_ptr + 2 * part + 1, wanted, 0.0) * tl.exp2(
        reference - tl.max(reference, 0)
    )
    out = tl.sum(parts * (weights / tl.sum(weights, 0))[:, None], 0)
    out_ptr = head_start(out_ptr, out_strides, row // heads, length)
    at = (row % heads).to(tl.int64) * out_strides[2] + channels.to(tl.int64) * out_strides[3]
    tl.store(out_ptr + at, narrowed(out, out_ptr.dtype.element_ty), channels < S.dim)
