"""The DSV4 Gluon kernel, for 16-bit q and rows of 512 aligned channels.

A program stays on its multiprocessor and takes task after task, so one task's ends overlap its
neighbours'. It has four warpgroups. One gathers rows, one scores them for 64 heads and takes the
softmax, and two sum the weighted rows, each for half of the channels.
"""

from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.pages import PoolStrides
from torchattn_ops.ops.dsv4.pools import Pool
from torchattn_ops.ops.dsv4.program import (
    CountStrides,
    Grid,
    HeadStrides,
    Results,
    SlotList,
    SlotStrides,
)
from torchattn_ops.ops.dsv4.sm90.consumer_pv import Sums, sum_half
from torchattn_ops.ops.dsv4.sm90.consumer_qk import score
from torchattn_ops.ops.dsv4.sm90.pipeline import HEADS, make_ring
from torchattn_ops.ops.dsv4.sm90.producer import Inputs, gather


@kernel(gluon.jit)
def dsv4_hopper_kernel(
    q_ptr: gl.tensor,
    window_ptr: gl.tensor,
    cmp_ptr: gl.tensor,
    sink_ptr: gl.tensor,
    window_slots_ptr: gl.tensor,
    cmp_slots_ptr: gl.tensor,
    window_counts_ptr: gl.tensor,
    cmp_counts_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    units_ptr: gl.tensor,
    states_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    peak_ptr: gl.tensor,
    q_strides: HeadStrides,
    window_strides: PoolStrides,
    cmp_strides: PoolStrides,
    sink_stride: gl.tensor,
    window_slot_strides: SlotStrides,
    cmp_slot_strides: SlotStrides,
    window_count_strides: CountStrides,
    cmp_count_strides: CountStrides,
    sum_strides: HeadStrides,
    split_stride: gl.tensor,
    scale: gl.tensor,
    first_query: gl.tensor,
    query_count: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    splits: gl.tensor,
    n_window: gl.tensor,
    n_cmp: gl.tensor,
    first_cmp: gl.tensor,
    window_size: gl.tensor,
    cmp_size: gl.tensor,
    window_page_size: gl.tensor,
    cmp_page_size: gl.tensor,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    CMP: gl.constexpr,
) -> None:
    """The arguments are as for the portable kernel. A split's sums are fp16, with units."""
    fp8: gl.constexpr = WINDOW.fp8 is not None
    tasks = query_count * splits * gl.cdiv(heads, HEADS)
    grid = Grid(first_query=first_query, length=length, heads=heads, splits=splits)
    inputs = Inputs(
        q_ptr=q_ptr,
        q_strides=q_strides,
        window=Pool(window_ptr, window_strides, window_size, window_page_size),
        cmp=Pool(cmp_ptr, cmp_strides, cmp_size, cmp_page_size),
        window_list=SlotList(
            window_slots_ptr, window_slot_strides, window_counts_ptr, window_count_strides,
            0, n_window,
        ),
        cmp_list=SlotList(
            cmp_slots_ptr, cmp_slot_strides, cmp_counts_ptr, cmp_count_strides, first_cmp, n_cmp
        ),
    )  # fmt: skip
    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    sums = Sums(ptr=sums_ptr, strides=sum_strides, split_stride=split_stride, units_ptr=units_ptr)
    ring = make_ring(q_ptr.dtype.element_ty, fp8)
    gl.warp_specialize(
        [
            (score, (ring, tasks, scale, SHAPE, fp8)),
            (sum_half, (ring, tasks, grid, sums, results, SHAPE, fp8, 0)),
            (sum_half, (ring, tasks, grid, sums, results, SHAPE, fp8, 1)),
            (gather, (ring, tasks, grid, inputs, SHAPE, WINDOW, CMP)),
        ],
        [4, 4, 4],
        [160, 160, 112 if fp8 else 56],  # registers; `score` has the rest of 512
    )
