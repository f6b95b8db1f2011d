"""The kernel that merges the partial results of a query's splits, as in Flash-Decoding."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOWEST, round_to
from torchattn_ops.common.device.rows import Matrix, load_rows
from torchattn_ops.common.device.softmax import Softmax
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.program import HeadStrides, Results, epilogue


@kernel(triton.jit)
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
    - states: fp32 [rows, splits, 3], each split's `Softmax`.
    - sink, out, lse, peak: as in `dsv4_kernel`.
    """
    dim: tl.constexpr = SHAPE.dim
    channels = tl.program_id(0) % SHAPE.slabs * SHAPE.block_d + tl.arange(0, SHAPE.block_d)
    row = tl.program_id(0) // SHAPE.slabs
    query, head = row // heads, row % heads
    part, wanted = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    matrix = Matrix(ptr=sums_ptr, row_stride=dim, channel_stride=1)
    sums = load_rows(matrix, part, wanted, channels, dim).to(tl.float32)
    if units_ptr is not None:
        left = tl.load(units_ptr + 2 * part, wanted, 0.0)
        right = tl.load(units_ptr + 2 * part + 1, wanted, 0.0)
        sums *= tl.where((channels < dim // 2)[None, :], left[:, None], right[:, None])
    row_sums = tl.load(states_ptr + 3 * part, wanted, 0.0)
    references = tl.load(states_ptr + 3 * part + 1, wanted, LOWEST)
    row_maxes = tl.load(states_ptr + 3 * part + 2, wanted, LOWEST)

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
