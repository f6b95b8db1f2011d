"""DSV4's Gluon kernel for Hopper, for 16-bit q and rows of 512 aligned channels.

It is persistent: a program stays on its SM and takes task after task, so one task's epilogue
overlaps the next one's prologue. It has four warpgroups, whose code is in sm90/. The producer
gathers rows, the QK consumer scores them for 64 heads and takes the softmax, and two PV consumers
accumulate half of the channels each.
"""

from torchattn_ops.common.device.merge import HeadStrides, Results
from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dsv4.pools import Pool, PoolStrides
from torchattn_ops.ops.dsv4.program import (
    CountStrides,
    Grid,
    SlotList,
    SlotStrides,
)
from torchattn_ops.ops.dsv4.sm90.consumer_pv import Sums, pv_consumer
from torchattn_ops.ops.dsv4.sm90.consumer_qk import qk_consumer
from torchattn_ops.ops.dsv4.sm90.pipeline import BLOCK_M, make_pipeline
from torchattn_ops.ops.dsv4.sm90.producer import Inputs, producer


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
    """Compute what `dsv4_kernel` does, from the same tensors.

    Grid: at most one program for each SM.

    If the columns are split, the partial sums are fp16, and units (fp32 [parts, 2]) gets a scale
    for each half of their channels.
    """
    fp8: gl.constexpr = WINDOW.fp8 is not None
    tasks = query_count * splits * gl.cdiv(heads, BLOCK_M)
    grid = Grid(first_query=first_query, length=length, heads=heads, splits=splits)
    inputs = Inputs(
        q_ptr=q_ptr,
        q_strides=q_strides,
        window=Pool(window_ptr, window_strides, window_size, window_page_size),
        cmp=Pool(cmp_ptr, cmp_strides, cmp_size, cmp_page_size),
        window_list=SlotList(
            window_slots_ptr,
            window_slot_strides,
            window_counts_ptr,
            window_count_strides,
            0,
            n_window,
        ),
        cmp_list=SlotList(
            cmp_slots_ptr, cmp_slot_strides, cmp_counts_ptr, cmp_count_strides, first_cmp, n_cmp
        ),
    )
    results = Results(sink_ptr, sink_stride, lse_ptr, peak_ptr, states_ptr)
    sums = Sums(ptr=sums_ptr, strides=sum_strides, split_stride=split_stride, units_ptr=units_ptr)
    pipe = make_pipeline(q_ptr.dtype.element_ty, fp8)
    gl.warp_specialize(
        [
            (qk_consumer, (pipe, tasks, scale, SHAPE, fp8)),
            (pv_consumer, (pipe, tasks, grid, sums, results, SHAPE, fp8, 0)),
            (pv_consumer, (pipe, tasks, grid, sums, results, SHAPE, fp8, 1)),
            (producer, (pipe, tasks, grid, inputs, SHAPE, WINDOW, CMP)),
        ],
        [4, 4, 4],
        # Registers of each thread; `qk_consumer` has the rest of 512.
        [160, 160, 112 if fp8 else 56],
    )
