"""Split a query's keys among programs and merge their partial results, as in Flash-Decoding."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, LOWEST, NEG_INF, round_to
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.rows import Matrix, load_rows
from torchattn_ops.common.device.softmax import Softmax, log_sum_exp
from torchattn_ops.core.launch import kernel


class HeadStrides(NamedTuple):
    """The strides of q or of the output."""

    batch: int
    query: int
    head: int
    channel: int


class Results(NamedTuple):
    """What the epilogue reads and writes beside the output. Each pointer may be None."""

    sink_ptr: tl.tensor
    sink_stride: tl.tensor
    lse_ptr: tl.tensor
    peak_ptr: tl.tensor  # the highest logit; beside it, an empty row's LSE is +inf
    states_ptr: tl.tensor  # if the keys are split: each split's `Softmax`, for `merge_kernel`


@triton.jit
def load_sink(results: Results, head: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load each head's attention sink, which is a natural logit; -inf if there is none."""
    sink = tl.where(wanted, NEG_INF, 0.0)
    if results.sink_ptr is not None:
        at = results.sink_ptr + head.to(tl.int64) * results.sink_stride
        sink = tl.load(at, wanted, 0.0).to(tl.float32)
    return sink


@triton.jit
def final_factor(softmax: Softmax, sink: tl.tensor) -> tl.tensor:
    """Return the factor that normalises the accumulator, with the sink; 0 if no key was seen."""
    row_sum = softmax.row_sum + tl.exp2(sink * LOG2E - softmax.reference)
    return tl.where(softmax.row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def epilogue(
    softmax: Softmax, results: Results, head: tl.tensor, row: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Store the LSE and the highest logit if they are asked for, and return `final_factor`.

    `softmax` covers all of a query's keys, and `row` counts the heads of all queries.
    """
    is_empty = softmax.row_sum == 0
    if results.lse_ptr is not None:
        empty: tl.constexpr = NEG_INF if results.peak_ptr is None else -NEG_INF
        tl.store(results.lse_ptr + row, tl.where(is_empty, empty, log_sum_exp(softmax, 0)), wanted)
    if results.peak_ptr is not None:
        row_max = tl.where(is_empty, NEG_INF, softmax.row_max * (1 / LOG2E))
        tl.store(results.peak_ptr + row, row_max, wanted)
    return final_factor(softmax, load_sink(results, head, wanted))


@triton.jit
def split_epilogue(
    softmax: Softmax,
    results: Results,
    head: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
) -> tl.tensor:
    """Run `epilogue`. If the keys are split, store the `Softmax` instead, and return 1."""
    if results.states_ptr is None:
        factor = epilogue(softmax, results, head, row, wanted)
    else:
        state_ptr = results.states_ptr + 3 * (row * splits + split)
        tl.store(state_ptr, softmax.row_sum, wanted)
        tl.store(state_ptr + 1, softmax.reference, wanted)
        tl.store(state_ptr + 2, softmax.row_max, wanted)
        factor = tl.where(wanted, 1.0, 0.0)
    return factor


@kernel(triton.jit, pdl=True)
def merge_kernel(
    sums_ptr: tl.tensor,
    units_ptr: tl.tensor,
    states_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    sink_stride: tl.tensor,
    out_strides: HeadStrides,
    length: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Compute `out = sum(w * sums) / (sum(w * row_sum) + sink)` over a row's splits.

    A split's weight is w = 2^(its reference - the highest one). Grid: one program for each slab of
    each row, where a row is one head of one query.

    - sums: [rows, splits, dim], in fp32, or in fp16 with the scales units: fp32 [rows, splits, 2].
    - states: fp32 [rows, splits, 3], each split's `Softmax`. Where its `row_sum` is 0, its sums
      are not read.
    - sink, out, lse, peak: see `Results`. out is [B, length, heads, dim].
    """
    pdl_wait()
    dim: tl.constexpr = SHAPE.dim
    channels = tl.program_id(0) % SHAPE.slabs * SHAPE.block_d + tl.arange(0, SHAPE.block_d)
    row = tl.program_id(0) // SHAPE.slabs
    query, head = row // heads, row % heads
    part, wanted = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    row_sums = tl.load(states_ptr + 3 * part, wanted, 0.0)
    references = tl.load(states_ptr + 3 * part + 1, wanted, LOWEST)
    row_maxes = tl.load(states_ptr + 3 * part + 2, wanted, LOWEST)
    wanted &= row_sums != 0
    matrix = Matrix(ptr=sums_ptr, row_stride=dim, channel_stride=1)
    sums = load_rows(matrix, part, wanted, channels, dim).to(tl.float32)
    if units_ptr is not None:
        left = tl.load(units_ptr + 2 * part, wanted, 0.0)
        right = tl.load(units_ptr + 2 * part + 1, wanted, 0.0)
        sums *= tl.where((channels < dim // 2)[None, :], left[:, None], right[:, None])

    reference = tl.max(references, 0)
    weights = tl.exp2(references - reference)
    softmax = Softmax(
        row_sum=tl.sum(row_sums * weights, 0), reference=reference, row_max=tl.max(row_maxes, 0)
    )
    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    factor = epilogue(softmax, results, head, row, head < heads)
    out = tl.sum(sums * weights[:, None], 0) * factor

    out_ptr += (query // length).to(tl.int64) * out_strides.batch
    out_ptr += (query % length).to(tl.int64) * out_strides.query
    at = head.to(tl.int64) * out_strides.head + channels.to(tl.int64) * out_strides.channel
    tl.store(out_ptr + at, round_to(out, out_ptr.dtype.element_ty), channels < dim)
