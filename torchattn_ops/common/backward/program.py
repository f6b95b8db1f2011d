"""What the two backward kernels share: a program's schedule, and the scores of a tile.

A program *holds* BLOCK_M tokens and *visits* the others, BLOCK_N at a time. `grad_q_kernel` holds
queries and visits keys. `grad_kv_kernel` does the reverse, so its tiles are transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, NEG_INF, TINY, dot, round_to, tanh
from torchattn_ops.common.device.rdna import materialise, uniform
from torchattn_ops.common.device.rows import Matrix, from_row, load_rows
from torchattn_ops.common.device.softmax import read_mask
from torchattn_ops.common.device.visibility import KeyRange, partial_tile_at, partial_tiles
from torchattn_ops.common.qkv import SOL_BLOCK

BLOCK = tl.constexpr(SOL_BLOCK)
# For each query, the first kernel leaves the second so many floats; see `Statistics`.
STATISTICS = tl.constexpr(5)
MOST_VISITED = tl.constexpr(128)  # no BLOCK_N is larger


class Form(NamedTuple):
    """The kernels' constant FMT. The first five fields are as in `formats.Format`."""

    dim: int
    dim_v: int
    block_d: int
    block_dv: int
    use_int64: bool
    rdna: bool
    negative: bool  # the softmax scale is negative
    additive: bool  # there is a mask of floats; scores are then logits in log2 units
    key_mask: bool  # all queries share the mask's one row
    chunk: int  # unless 0, each iteration loads the held operands anew, so many channels at a time
    q_in_registers: bool  # see `in_registers`
    # If given, the token strides of q and grad_out, which spare `grad_kv_kernel` its addresses.
    token_strides: tuple[int, int] | None


class Scaling(NamedTuple):
    """How dot products become scores, and differences of scores log2 weights."""

    to_cap: tl.tensor  # from a dot product to the argument of a softcap's tanh
    unit: tl.tensor  # from a dot product's size, or that tanh, to log2 units
    slope: tl.tensor  # from scores to log2 units


@triton.jit
def scaling_of(scale: tl.tensor, softcap: tl.tensor, FMT: tl.constexpr) -> Scaling:
    unit = (tl.abs(scale) + TINY if softcap is None else softcap) * LOG2E
    to_cap = scale if softcap is None else scale / softcap
    return Scaling(to_cap=to_cap, unit=unit, slope=1.0 if FMT.additive else unit)


class Statistics(NamedTuple):
    """One head's softmax statistics. A weight is `exp2((score - row_max) * slope - log_sum)`.

    One LSE would not do: a huge maximum, as under a mask of `finfo.min` throughout, would absorb
    the sum. The two share an int64, because each load in the loop costs Hopper a few per cent.
    """

    softmax_ptr: tl.tensor  # `row_max` in the low half, and `log_sum` in the high one
    means_softmax_ptr: tl.tensor  # the same, for the scores of centred block means
    delta_ptr: tl.tensor


@triton.jit
def statistics_of(
    ptr: tl.tensor, local_head: tl.tensor, queries: tl.tensor, first: tl.tensor
) -> Statistics:
    """Point at a head's statistics from query `first` on. Any tile may read past the last query."""
    length = (tl.cdiv(queries, BLOCK) * BLOCK + MOST_VISITED).to(tl.int64)
    ptr += local_head * length * STATISTICS
    pairs_ptr = ptr.to(tl.pointer_type(tl.int64)) + first
    return Statistics(pairs_ptr, pairs_ptr + length, ptr + 4 * length + first)


@triton.jit
def packed(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Pack two fp32 into an int64."""
    low, high = low.to(tl.uint32, bitcast=True), high.to(tl.uint32, bitcast=True)
    return low.to(tl.int64) | high.to(tl.int64) << 32


@triton.jit
def unpacked(pair: tl.tensor) -> tl.tuple:
    low, high = pair.to(tl.int32), (pair >> 32).to(tl.int32)
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


class Rows(NamedTuple):
    """The first rows of a matrix, as an operand of dots."""

    matrix: Matrix
    wanted: tl.tensor  # the other rows count as zeros
    tile: tl.tensor  # the rows, loaded; if FMT.chunk, the loops leave this unused


@triton.jit
def rows_of(
    matrix: Matrix,
    wanted: tl.tensor,
    dim: tl.constexpr,
    width: tl.constexpr,
    FMT: tl.constexpr,
) -> Rows:
    rows, channels = tl.arange(0, wanted.shape[0]), tl.arange(0, width)
    return Rows(matrix, wanted, load_rows(matrix, rows, wanted, channels, dim, FMT.use_int64))


@triton.jit
def in_registers(rows: Rows) -> Rows:
    """Keep a held operand in registers, which frees shared memory for another stage on Hopper.

    Triton does that for the result of a dot, so this adds a product of zeros.
    """
    tile = rows.tile
    a, b = tl.zeros([tile.shape[0], 16], tile.dtype), tl.zeros([16, tile.shape[1]], tile.dtype)
    return Rows(rows.matrix, rows.wanted, round_to(dot(a, b, tile.to(tl.float32)), tile.dtype))


@triton.jit
def products(
    held: Rows, visited: Rows, dim: tl.constexpr, FMT: tl.constexpr, FULL: tl.constexpr
) -> tl.tensor:
    """Return `held @ visited.T`. Beside a partial tile's bounds, only half a chunk has room."""
    if FMT.chunk:
        own, other = tl.arange(0, held.tile.shape[0]), tl.arange(0, visited.tile.shape[0])
        result = tl.zeros([own.shape[0], other.shape[0]], tl.float32)
        size: tl.constexpr = min(FMT.chunk if FULL else FMT.chunk // 2, held.tile.shape[1])
        for first in tl.range(0, dim, size, num_stages=1, disable_licm=True):
            channels = tl.multiple_of(first, size) + tl.arange(0, size)
            a = load_rows(held.matrix, own, held.wanted, channels, dim, FMT.use_int64)
            b = load_rows(visited.matrix, other, visited.wanted, channels, dim, FMT.use_int64)
            # Otherwise LLVM puts off the dots, and all their operands stay alive.
            result = materialise(dot(a, b.T, result))
    else:
        result = dot(held.tile, visited.tile.T, None)
    return result


@triton.jit
def add_product(
    acc: tl.tensor, factors: tl.tensor, visited: Rows, dim: tl.constexpr, FMT: tl.constexpr
) -> tl.tensor:
    """Return `acc + factors @ visited`, with the factors rounded to its dtype."""
    if FMT.chunk:  # loaded any earlier, the tile would fill registers throughout `products`
        visited = rows_of(visited.matrix, visited.wanted, dim, acc.shape[1], FMT)
    return dot(round_to(factors, visited.tile.dtype), visited.tile, acc)


@triton.jit
def unmasked_scores(
    raw: tl.tensor, scaling: Scaling, CAPPED: tl.constexpr, FMT: tl.constexpr
) -> tl.tensor:
    """Turn dot products into scores that rise with the logit, in `scaling.unit`s."""
    return tanh(raw * scaling.to_cap) if CAPPED else -raw if FMT.negative else raw


@triton.jit
def with_log2_bias(
    scores: tl.tensor, bias: tl.tensor, scaling: Scaling, FMT: tl.constexpr
) -> tl.tensor:
    """Add a bias that is in log2 units to `unmasked_scores`."""
    if FMT.additive:
        scores = tl.fma(scores, scaling.unit, bias)
    else:
        scores += bias / scaling.unit
    return scores


@triton.jit
def with_entries(
    scores: tl.tensor, entries: tl.tensor, scaling: Scaling, FMT: tl.constexpr
) -> tl.tensor:
    """Apply a tile of `attn_mask` to `unmasked_scores`."""
    is_visible, bias = read_mask(entries)
    if FMT.additive:
        scores = with_log2_bias(scores, bias, scaling, FMT)
    return tl.where(is_visible, scores, NEG_INF)


class Schedule(NamedTuple):
    """The offsets of a program's two loops. `first_at` turns each into a token."""

    full_start: tl.tensor  # over the tiles that need no bounds and no `visible`
    full_end: tl.tensor
    partial_start: tl.tensor  # over the others
    partial_end: tl.tensor


@triton.jit
def schedule_of(
    seen: KeyRange,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    row: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> Schedule:
    """Return the schedule of a dense program or, given counts, that of a `BlockList`'s row."""
    if counts_ptr is None:
        full_start, full_end = seen.first_full_tile * BLOCK_N, seen.end_of_full_tiles * BLOCK_N
        schedule = Schedule(full_start, full_end, partial_tiles(seen, BLOCK_N), seen.end)
    else:
        full, weighted = tl.load(counts_ptr + row), tl.load(weighted_counts_ptr + row)
        schedule = Schedule(0, full * BLOCK, 0, weighted * BLOCK)
    return schedule


@triton.jit
def list_width(tokens: tl.tensor) -> tl.tensor:
    """Return the length of a row of a list of the blocks of so many tokens."""
    return tl.cdiv(tokens, BLOCK * BLOCK) * BLOCK


@triton.jit
def first_at(
    offset: tl.tensor,
    seen: KeyRange,
    row_ptr: tl.tensor,
    VISIBILITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FMT: tl.constexpr,
    FULL: tl.constexpr,
    FROM_BACK: tl.constexpr = False,
) -> tl.tensor:
    """Return the first token that an iteration visits. `row_ptr` is a list's row, or None.

    With FROM_BACK, a list's partial blocks are at the end of its row. Without, the only partial
    block is the ragged last one.
    """
    offset = tl.cast(offset, tl.int32)  # the interpreter's loops give Python's ints
    if row_ptr is None:
        first = offset if FULL else partial_tile_at(seen, offset, VISIBILITY, BLOCK_N)
    else:
        if FULL:
            block = tl.load(row_ptr + offset // BLOCK)
        elif FROM_BACK:
            block = tl.load(row_ptr + (list_width(seen.end) - 1 - offset // BLOCK))
        else:
            block = seen.end // BLOCK
        first = (uniform(block) if FMT.rdna else block) * BLOCK
        if BLOCK_N < BLOCK:
            first += offset % BLOCK
    return tl.multiple_of(first, BLOCK_N)


@triton.jit
def scratch_rows(
    ptr: tl.tensor, index: tl.tensor, rows: tl.tensor, first: tl.tensor, width: tl.constexpr
) -> Matrix:
    """Point at row `first` of entry `index` of a contiguous [entries, rows, width]."""
    return from_row(Matrix(ptr + index.to(tl.int64) * rows * width, width, 1), first)
