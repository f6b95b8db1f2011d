"""The kernel that joins the results of a query's splits."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOWEST, narrowed
from torchattn_ops.common.device.rows import Rows, load_rows
from torchattn_ops.common.device.softmax import Softmax
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.program import HeadStrides, Results, conclude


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
    """One program for each slab of each head of each query.

    The sums are [rows, splits, dim], in fp32, or in fp16 with a unit for each half of the channels.
    """
    dim: tl.constexpr = SHAPE.dim
    channels = tl.program_id(0) % SHAPE.slabs * SHAPE.pad + tl.arange(0, SHAPE.pad)
    row = tl.program_id(0) // SHAPE.slabs
    query, head = row // heads, row % heads
    part, wanted = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    matrix = Rows(ptr=sums_ptr, row_stride=dim, channel_stride=1)
    sums = load_rows(matrix, part, wanted, channels, dim).to(tl.float32)
    if units_ptr is not None:
        left = tl.load(units_ptr + 2 * part, wanted, 0.0)
        right = tl.load(units_ptr + 2 * part + 1, wanted, 0.0)
        sums *= tl.where((channels < dim // 2)[None, :], left[:, None], right[:, None])
    totals = tl.load(states_ptr + 3 * part, wanted, 0.0)
    references = tl.load(states_ptr + 3 * part + 1, wanted, LOWEST)
    peaks = tl.load(states_ptr + 3 * part + 2, wanted, LOWEST)

    reference = tl.max(references, 0)
    weights = tl.exp2(references - reference)
    softmax = Softmax(total=tl.sum(totals * weights, 0), reference=reference, peak=tl.max(peaks, 0))
    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    factor = conclude(softmax, results, head, row, head < heads)
    out = tl.sum(sums * weights[:, None], 0) * factor

    out_ptr += (query // length).to(tl.int64) * out_strides.batch
    out_ptr += (query % length).to(tl.int64) * out_strides.query
    at = head.to(tl.int64) * out_strides.head + channels.to(tl.int64) * out_strides.channel
    tl.store(out_ptr + at, narrowed(out, out_ptr.dtype.element_ty), channels < dim)
