"""What both of the indexer's kernels need: each query's range of columns."""

from typing import NamedTuple

import triton
import triton.language as tl


class Ranges(NamedTuple):
    """Every query's start and end, as the caller gave them."""

    starts_ptr: tl.tensor  # or None
    ends_ptr: tl.tensor
    start_stride: tl.tensor
    end_stride: tl.tensor
    width: tl.tensor  # the columns that exist


@triton.jit
def load_range(ranges: Ranges, query: tl.tensor) -> tl.tuple:
    """Return the start and the end of int64 `query`, with 0 <= start <= end <= width."""
    end = tl.load(ranges.ends_ptr + query * ranges.end_stride)
    end = tl.minimum(tl.maximum(end, 0), ranges.width).to(tl.int32)
    start = tl.zeros_like(end)
    if ranges.starts_ptr is not None:
        given = tl.load(ranges.starts_ptr + query * ranges.start_stride)
        start = tl.minimum(tl.maximum(given, 0), end).to(tl.int32)
    return start, end
