"""The kernel that joins the results of a query's splits."""

import triton
import triton.language as tl

from ..device.numbers import LOWEST, narrowed
from ..device.rows import Rows, load_rows
from ..launch import kernel
from .program import HeadStrides


@kernel(triton.jit)
def merge_kernel(
    parts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    merged_strides: HeadStrides,
    length: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    SHAPE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each slab of each head of each query. Parts are [rows, splits, dim]."""
    dim: tl.constexpr = SHAPE.dim
    channels = tl.program_id(0) % SHAPE.slabs * SHAPE.pad + tl.arange(0, SHAPE.pad)
    row = tl.program_id(0) // SHAPE.slabs
    part, wanted = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    matrix = Rows(ptr=parts_ptr, row_stride=dim, channel_stride=1)
    parts = load_rows(matrix, part, wanted, channels, dim).to(tl.float32)
    reference = tl.load(weights_ptr + 2 * part, wanted, LOWEST)
    total = tl.load(weights_ptr + 2 * part + 1, wanted, 0.0)
    weights = total * tl.exp2(reference - tl.max(reference, 0))
    out = tl.sum(parts * (weights / tl.sum(weights, 0))[:, None], 0)
    query = row // heads
    out_ptr += (query // length).to(tl.int64) * merged_strides.batch
    out_ptr += (query % length).to(tl.int64) * merged_strides.query
    at = (row % heads).to(tl.int64) * merged_strides.head + channels.to(
        tl.int64
    ) * merged_strides.channel
    tl.store(out_ptr + at, narrowed(out, out_ptr.dtype.element_ty), channels < dim)
