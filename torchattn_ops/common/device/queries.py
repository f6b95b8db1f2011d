"""The prologue and epilogue of Sage and Sol: load and quantise Q, and normalise the output."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    LOG2E,
    int8_scale,
    round_int8,
    round_to,
    row_absmax_bits,
    to_fp32,
)
from torchattn_ops.common.device.promotion import cutoff_for, query_noise
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    from_row,
    head_matrix,
    load_rows,
    store_rows,
    tokens_at,
)
from torchattn_ops.common.quantise.calibration import (
    GAIN,
    V_CENTRE,
    V_SCALE,
    load_calibration,
)
from torchattn_ops.common.quantise.rotation import rotate


class WorkTile(NamedTuple):
    """The BLOCK_M queries that a program attends for. Heads count through the whole batch."""

    head: tl.tensor
    heads: tl.tensor  # query heads in one member of the batch
    local_head: tl.tensor  # `head`, counted within the pass
    kv_head: tl.tensor  # under GQA, several query heads share one
    token: tl.tensor  # the first query's index in the tensor
    remaining: tl.tensor  # the sequence's queries from that one on; later rows do not exist
    storage_tile: tl.tensor  # where the sequence's quantised K and V begin, in tiles
    calibration: tl.tensor  # the index of its table, for `calibration_of`


class Queries(NamedTuple):
    """A tile of Q that is ready for the QK^T dot, with a few numbers for each row."""

    operand: tl.tensor  # INT8 or q's dtype; it carries the sign of the softmax scale
    scale: tl.tensor  # from raw scores to logits in log2 units; positive
    centre_logit: tl.tensor  # the natural logit that centring K takes away, for the LSE
    noise: tl.tensor  # see `query_noise`
    cutoff: tl.tensor = 0  # one for the whole tile; see promotion.py


@triton.jit
def query_rows(
    ptr: tl.tensor, strides: Strides, work: WorkTile, from_first_query: tl.constexpr = True
) -> Matrix:
    """Return the work tile's head of q, or of a tensor shaped like it, as a `Matrix`.

    Row 0 is the tile's first query, or with `from_first_query=False` the head's first token.
    """
    matrix = head_matrix(ptr, strides, work.head, work.heads)
    return from_row(matrix, work.token) if from_first_query else matrix


@triton.jit
def prepare_queries(
    q: tl.tensor,
    scale: tl.tensor,
    k_centre: tl.tensor,
    calibration_ptr: tl.tensor,
    channels: tl.tensor,
    FMT: tl.constexpr,
) -> Queries:
    """Quantise a loaded tile of Q, with a scale for each row; at "full", only apply the sign.

    `k_centre` is what has been subtracted from the keys, or None.
    """
    sign, values = tl.where(scale < 0, -1.0, 1.0), to_fp32(q)
    if k_centre is None:
        centre_logit = tl.zeros([q.shape[0]], tl.float32)
    else:
        centre_logit = tl.sum(values * k_centre[None, :], 1) * scale
    if FMT.quantised:
        gain = load_calibration(calibration_ptr, GAIN, channels, FMT)
        values = rotate(values * gain[None, :], channels)
        row_scale = int8_scale(row_absmax_bits(values))
        steps = values * (sign / row_scale)[:, None]
        operand, noise = round_int8(steps), query_noise(steps, row_scale * tl.abs(scale), FMT.dim)
    else:
        row_scale = tl.full([q.shape[0]], 1.0, tl.float32)
        operand, noise = (sign * values).to(q.dtype), tl.zeros_like(row_scale)
    row_scale *= tl.abs(scale) * LOG2E
    return Queries(operand=operand, scale=row_scale, centre_logit=centre_logit, noise=noise)


@triton.jit
def load_queries(
    matrix: Matrix,
    remaining: tl.tensor,
    scale: tl.tensor,
    k_centre_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> Queries:
    """Load BLOCK_M queries and `prepare_queries`.

    With `order_ptr`, which points at the tile's first position, `matrix` is the whole head.
    """
    rows, channels = tl.arange(0, BLOCK_M), tl.arange(0, FMT.block_d)
    use_int64: tl.constexpr = FMT.use_int64 or order_ptr is not None
    tokens = tokens_at(order_ptr, rows, remaining)
    q = load_rows(matrix, tokens, rows < remaining, channels, FMT.dim, use_int64)
    if k_centre_ptr is None:
        queries = prepare_queries(q, scale, None, calibration_ptr, channels, FMT)
    else:
        k_centre = tl.load(k_centre_ptr + channels)
        prepared = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FMT)
        # These gathers move nothing. They stop the compiler from preparing Q a second time in
        # the dot's layout, which costs about 60 registers for the whole kernel.
        queries = Queries(
            operand=prepared.operand,
            scale=tl.gather(prepared.scale, rows, 0),
            centre_logit=tl.gather(prepared.centre_logit, rows, 0),
            noise=prepared.noise,
        )
    return queries


@triton.jit
def with_cutoff(queries: Queries, remaining: tl.tensor, limit: tl.tensor) -> Queries:
    """Add the cutoff above which these queries promote a tile of keys."""
    return Queries(*queries[:4], cutoff=cutoff_for(queries.noise, remaining, limit))


@triton.jit
def value_range(calibration_ptr: tl.tensor, channels: tl.tensor, FMT: tl.constexpr) -> tl.tuple:
    """Return V's scale and centre, which turn a mean of stored values back into a mean of V."""
    scale = load_calibration(calibration_ptr, V_SCALE, channels, FMT)
    return scale, load_calibration(calibration_ptr, V_CENTRE, channels, FMT)


@triton.jit
def normalise_rows(
    acc: tl.tensor,
    row_sum: tl.tensor,
    v_scale: tl.tensor,
    v_centre: tl.tensor,
    dtype: tl.constexpr,
    MAY_BE_EMPTY: tl.constexpr = True,
) -> tl.tensor:
    """Return `acc / row_sum` in `dtype`, dequantised unless `v_scale` is None.

    With MAY_BE_EMPTY, a row that saw no key comes out as zeros.
    """
    out = acc * (1 / row_sum)[:, None]
    if v_scale is not None:
        out = out * v_scale[None, :] + v_centre[None, :]
        if dtype.is_fp16():  # rounded weights can sum to a little more than one
            out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return round_to(tl.where((row_sum == 0)[:, None], 0.0, out) if MAY_BE_EMPTY else out, dtype)


@triton.jit
def load_output(
    matrix: Matrix,
    remaining: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> tl.tensor:
    """Load the rows that `store_output` stored."""
    rows, channels = tl.arange(0, BLOCK_M), tl.arange(0, FMT.block_dv)
    use_int64: tl.constexpr = FMT.use_int64 or order_ptr is not None
    tokens = tokens_at(order_ptr, rows, remaining)
    return load_rows(matrix, tokens, rows < remaining, channels, FMT.dim_v, use_int64)


@triton.jit
def store_output(
    matrix: Matrix,
    remaining: tl.tensor,
    acc: tl.tensor,
    row_sum: tl.tensor,
    calibration_ptr: tl.tensor,
    FMT: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> None:
    """Normalise the accumulator and store it. `matrix` and `order_ptr` are as in `load_queries`."""
    rows, channels = tl.arange(0, acc.shape[0]), tl.arange(0, FMT.block_dv)
    dtype: tl.constexpr = matrix.ptr.dtype.element_ty
    if FMT.quantised:
        # These gathers move nothing, as in `load_queries`. Without them RDNA3 holds a 64-bit
        # address for each channel.
        v_scale, v_centre = value_range(calibration_ptr, channels, FMT)
        v_scale, v_centre = tl.gather(v_scale, channels, 0), tl.gather(v_centre, channels, 0)
        out = normalise_rows(acc, row_sum, v_scale, v_centre, dtype)
    else:
        out = normalise_rows(acc, row_sum, None, None, dtype)
        # Without this no-op gather, RDNA3 is 3 registers short at this size.
        if FMT.block_dv == 128 and not dtype.is_fp32():
            rows = tl.gather(rows, rows, 0)
    use_int64: tl.constexpr = FMT.use_int64 or order_ptr is not None
    tokens = tokens_at(order_ptr, rows, remaining)
    store_rows(matrix, tokens, rows < remaining, channels, FMT.dim_v, out, use_int64)
