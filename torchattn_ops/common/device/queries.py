"""The queries of a Sage or Sol program: where they are, how they are read, and their output."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    LOG2E,
    int8_scale,
    narrowed,
    round_int8,
    row_size_bits,
)
from torchattn_ops.common.device.promotion import logit_noise
from torchattn_ops.common.device.rows import (
    Rows,
    Strides,
    from_row,
    head_rows,
    in_order,
    load_rows,
    store_rows,
)
from torchattn_ops.common.quantise.calibration import (
    GAIN,
    OVERFLOW,
    V_CENTRE,
    V_SCALE,
    load_calibration,
)


class Place(NamedTuple):
    """What a program attends for. Heads count through the whole batch."""

    head: tl.tensor
    heads: tl.tensor  # in one member of the batch
    kv_head: tl.tensor
    token: tl.tensor  # its first query, in the tensor
    remaining: tl.tensor  # the sequence's queries from that one on; rows past them do not exist
    first_tile: tl.tensor  # of its sequence's quantised keys
    calibration: tl.tensor  # for `calibration_of`


class Queries(NamedTuple):
    operand: tl.tensor  # what the first dot takes
    scale: tl.tensor  # for each row: positive, and in log2 units
    centre_logit: tl.tensor  # for each row: the natural logit that centring K takes away
    noise: tl.tensor  # for each row: see `logit_noise`


@triton.jit
def rows_at(ptr: tl.tensor, strides: Strides, place: Place, in_place: tl.constexpr = True) -> Rows:
    """The program's rows of q, or of a tensor shaped like it; its whole head unless `in_place`."""
    matrix = head_rows(ptr, strides, place.head, place.heads)
    return from_row(matrix, place.token) if in_place else matrix


@triton.jit
def prepare_queries(
    q: tl.tensor,
    scale: tl.tensor,
    k_centre: tl.tensor,
    calibration_ptr: tl.tensor,
    channels: tl.tensor,
    FORM: tl.constexpr,
) -> Queries:
    """`k_centre` is what has been subtracted from the keys, or None."""
    sign, values = tl.where(scale < 0, -1.0, 1.0), q.to(tl.float32)
    if k_centre is None:
        centre_logit = tl.zeros([q.shape[0]], tl.float32)
    else:
        centre_logit = tl.sum(values * k_centre[None, :], 1) * scale
    if FORM.quantised:
        values *= load_calibration(calibration_ptr, GAIN, channels, FORM)[None, :]
        row_scale = int8_scale(row_size_bits(values))
        steps = values * (sign / row_scale)[:, None]
        operand, noise = round_int8(steps), logit_noise(steps, row_scale * tl.abs(scale), FORM.dim)
        noise += tl.load(calibration_ptr + OVERFLOW * FORM.width)
    else:
        row_scale = tl.full([q.shape[0]], 1.0, tl.float32)
        operand, noise = (sign * values).to(q.dtype), tl.zeros_like(row_scale)
    row_scale *= tl.abs(scale) * LOG2E
    return Queries(operand=operand, scale=row_scale, centre_logit=centre_logit, noise=noise)


@triton.jit
def load_queries(
    matrix: Rows,
    remaining: tl.tensor,
    scale: tl.tensor,
    k_centre_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    FORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> Queries:
    """With an order, from the program's place on, `matrix` is the whole head."""
    rows, channels = tl.arange(0, BLOCK_M), tl.arange(0, FORM.pad)
    wide: tl.constexpr = FORM.wide or order_ptr is not None
    tokens = in_order(order_ptr, rows, remaining)
    q = load_rows(matrix, tokens, rows < remaining, channels, FORM.dim, wide)
    if k_centre_ptr is None:
        queries = prepare_queries(q, scale, None, calibration_ptr, channels, FORM)
    else:
        k_centre = tl.load(k_centre_ptr + channels)
        prepared = prepare_queries(q, scale, k_centre, calibration_ptr, channels, FORM)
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
def value_range(calibration_ptr: tl.tensor, channels: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The scale and the centre that turn a mean of stored values into one of V."""
    scale = load_calibration(calibration_ptr, V_SCALE, channels, FORM)
    return scale, load_calibration(calibration_ptr, V_CENTRE, channels, FORM)


@triton.jit
def finish_rows(
    acc: tl.tensor,
    total: tl.tensor,
    v_scale: tl.tensor,
    v_centre: tl.tensor,
    dtype: tl.constexpr,
    BLIND: tl.constexpr = True,
) -> tl.tensor:
    """The normalised output; zero in a row that saw no key, which only a BLIND one can be."""
    out = acc * (1 / total)[:, None]
    if v_scale is not None:
        out = out * v_scale[None, :] + v_centre[None, :]
        if dtype.is_fp16():  # rounded weights can sum to a little more than one
            out = tl.clamp(out, -65504.0, 65504.0, tl.PropagateNan.ALL)
    return narrowed(tl.where((total == 0)[:, None], 0.0, out) if BLIND else out, dtype)


@triton.jit
def store_output(
    matrix: Rows,
    remaining: tl.tensor,
    acc: tl.tensor,
    total: tl.tensor,
    calibration_ptr: tl.tensor,
    FORM: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> None:
    rows, channels = tl.arange(0, acc.shape[0]), tl.arange(0, FORM.pad_v)
    dtype: tl.constexpr = matrix.ptr.dtype.element_ty
    if FORM.quantised:
        # Gathered as in `load_queries`: else RDNA3 holds a 64-bit address for each channel.
        v_scale, v_centre = value_range(calibration_ptr, channels, FORM)
        v_scale, v_centre = tl.gather(v_scale, channels, 0), tl.gather(v_centre, channels, 0)
        out = finish_rows(acc, total, v_scale, v_centre, dtype)
    else:
        out = finish_rows(acc, total, None, None, dtype)
        if FORM.pad_v == 128 and not dtype.is_fp32():  # there RDNA3 is 3 registers short without it
            rows = tl.gather(rows, rows, 0)
    wide: tl.constexpr = FORM.wide or order_ptr is not None
    tokens = in_order(order_ptr, rows, remaining)
    store_rows(matrix, tokens, rows < remaining, channels, FORM.dim_v, out, wide)
