"""Device functions that find a program's tokens and move tiles of the caller's tensors.

Strides are (batch, head, token, channel).
"""

import triton
import triton.language as tl

# Kernel arguments whose value must not cause another compilation.
SIZES = (
    "all_tiles", "blocks", "chunks", "cmp_rows", "first_head", "first_query", "first_row",
    "first_tile", "group", "heads", "keys", "kv_heads", "length", "n_window", "queries",
    "row_count", "second_copy", "sequences", "sink_end", "sink_first", "sink_queries", "size_class",
    "smooth_k", "splits", "tiles", "tokens", "topk", "window_rows",
)  # fmt: skip


@triton.jit
def head_start(ptr: tl.tensor, strides: tl.tuple, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The start of a head, where `head` counts through the whole batch."""
    return (
        ptr + (head // heads).to(tl.int64) * strides[0] + (head % heads).to(tl.int64) * strides[1]
    )


@triton.jit
def at_token(ptr: tl.tensor, strides: tl.tuple, token: tl.tensor) -> tl.tensor:
    return ptr + tl.cast(token, tl.int64) * strides[2]


@triton.jit
def offsets(
    strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, wide: tl.constexpr
) -> tl.tensor:
    """Offsets within one tile spare registers by taking 32 bits, unless the strides are huge."""
    if wide:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return rows[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def load_rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    wide: tl.constexpr = True,
) -> tl.tensor:
    """[rows, channels] of a head; zero past `dim` and in unwanted rows. None wants them all."""
    at = ptr + offsets(strides, rows, channels, wide)
    if tl.constexpr(dim) % channels.shape[0] == 0:
        values = tl.load(at) if wanted is None else tl.load(at, wanted[:, None], 0.0)
    else:
        inside = (channels < dim)[None, :]
        values = tl.load(at, inside if wanted is None else wanted[:, None] & inside, 0.0)
    return values


@triton.jit
def live_rows(rows: tl.tensor, end: tl.tensor, live_ptr: tl.tensor) -> tl.tensor:
    """Which keys exist and, where there is a mask, are seen by some query."""
    wanted = rows < end
    if live_ptr is not None:
        wanted &= tl.load(live_ptr + rows, mask=wanted, other=0) != 0
    return wanted


@triton.jit
def store_rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    dim: tl.constexpr,
    values: tl.tensor,
    wide: tl.constexpr = True,
) -> None:
    tl.store(
        ptr + offsets(strides, rows, channels, wide),
        values,
        wanted[:, None] & (channels < dim)[None, :],
    )


@triton.jit
def _bound(cu_ptr: tl.tensor, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(cu_ptr + index), 0), total).to(tl.int32)


@triton.jit
def extent(cu_ptr: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tl.tuple:
    """A sequence's first token and length. They lie in the tensor whatever `cu_ptr` holds."""
    if cu_ptr is None:
        start = 0
        length = total
    else:
        start = _bound(cu_ptr, sequence, total)
        length = tl.maximum(_bound(cu_ptr, sequence + 1, total) - start, 0)
    return start, length


@triton.jit
def extents(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    sequence: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    causal: tl.constexpr,
) -> tl.tuple:
    """The extents of a sequence's queries and of the keys that they can see."""
    q_start, q_length = extent(cu_q_ptr, sequence, queries)
    k_start, k_length = extent(cu_k_ptr, sequence, keys)
    if causal:
        k_length = tl.minimum(k_length, q_length)
    return q_start, q_length, k_start, k_length


@triton.jit
def locate(
    cu_ptr: tl.tensor, slot: tl.tensor, sequences: tl.tensor, total: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The sequence that owns a slot, and the slot's first token within that sequence.

    Sequence i owns the slots from `start // size + i` on, which leaves room for each ragged
    end without a prefix sum. A slot that nobody needs gets a token past the sequence's end.
    """
    if cu_ptr is None:
        sequence = 0
        first = slot * size
    else:
        sequence = slot * 0
        end = sequences
        while end - sequence > 1:
            middle = (sequence + end) // 2
            reached = _bound(cu_ptr, middle, total) // size + middle <= slot
            sequence = tl.where(reached, middle, sequence)
            end = tl.where(reached, end, middle)
        tile = slot - _bound(cu_ptr, sequence, total) // size - sequence
        first = tl.where(tile < 0, total, tile * size)
    return sequence, first
