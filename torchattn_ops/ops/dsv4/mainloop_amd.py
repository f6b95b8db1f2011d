"""The portable DSV4 kernel's main loop on AMD, in which the warps split the channels.

A tile of logits is too small to give each warp a part, and Triton would have several compute the
same one. So each warp multiplies its own channels of Q and of the rows (split-K), and the partial
logits are added up. Q then fits the registers, and each warp reads only its own channels from LDS.

The shapes here steer Triton's layouts. tests/codegen/test_machine_code.py checks the outcome.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, dot, round_to
from torchattn_ops.common.device.softmax import Scores, Softmax, exp2_coefficients
from torchattn_ops.ops.dsv4.pools import Pool, concat_groups, is_live, load_groups, locate_rows
from torchattn_ops.ops.dsv4.program import Columns, load_slots


@triton.jit
def _split_channels(matrix: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Split [rows, channels] into two [warps, rows, channels]: the halves of each warp's channels.

    A batched dot gives each warp one member of the batch. Its operands would lie in LDS without a
    swizzle, and so with bank conflicts; halving sends them through a layout conversion that has
    one.
    """
    half: tl.constexpr = matrix.shape[1] // WARPS // 2
    return matrix.reshape(matrix.shape[0], WARPS, 2, half).permute(1, 0, 3, 2).split()


@triton.jit
def _sum_last_axis(partial: tl.tensor) -> tl.tensor:
    """Sum over the last of four axes. Unlike `tl.sum`, this leaves each sum to one thread."""
    shape: tl.constexpr = partial.shape
    if shape[3] == 1:
        total = partial.reshape(shape[0], shape[1], shape[2])
    else:
        left, right = partial.reshape(shape[0], shape[1], shape[2], shape[3] // 2, 2).split()
        total = _sum_last_axis(left + right)
    return total


@triton.jit
def _by_thread(by_head: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Repeat each head's value for each of its lanes."""
    heads: tl.constexpr = by_head.shape[0]
    return tl.broadcast_to(by_head[:, None], heads, lanes).reshape(heads * lanes)


@triton.jit
def _sum_lanes(by_thread: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Sum over each head's lanes.

    It uses three axes. Given two, Triton 3.6 tries WMMA's layout, and aborts if an axis is shorter
    than 16.
    """
    return tl.sum(by_thread.reshape(1, by_thread.numel // lanes, lanes), 2).ravel()


@triton.jit
def _max_lanes(by_thread: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Take the maximum over each head's lanes, on three axes as in `_sum_lanes`."""
    return tl.max(by_thread.reshape(1, by_thread.numel // lanes, lanes), 2).ravel()


@triton.jit
def attend_warp_split(
    acc: tl.tensor,
    softmax: Softmax,
    q: tl.tensor,
    scale: tl.tensor,
    pool: Pool,
    columns: Columns,
    SHAPE: tl.constexpr,
    WARP_SPLIT: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Run the main loop over a task's columns in one pool."""
    heads: tl.constexpr = q.shape[0]
    # The logits are [run, heads, lanes]: a head has `lanes` lanes of one warp, each with `run`
    # keys.
    lanes: tl.constexpr = (
        BLOCK_N if BLOCK_N * heads < WARP_SPLIT.threads else WARP_SPLIT.threads // heads
    )
    run: tl.constexpr = BLOCK_N // lanes
    # A run takes every other key, which is how a lane of RDNA3 holds a WMMA's result.
    pairs: tl.constexpr = lanes // 2
    q_low, q_high = _split_channels(q, WARP_SPLIT.warps)
    # With a softmax state for each thread, no layout that Triton picks for it needs an exchange.
    scale = _by_thread(scale, lanes)
    row_sum = _by_thread(softmax.row_sum * (1 / lanes), lanes)
    state = Softmax(
        row_sum, _by_thread(softmax.reference, lanes), _by_thread(softmax.row_max, lanes)
    )
    end = tl.where(pool.size > 0, columns.end, 0)
    for at in range(columns.first, end, BLOCK_N):
        always = at < end  # always true, which LLVM sees but Triton does not
        slot = load_slots(columns, at + tl.arange(0, BLOCK_N))
        live = is_live(pool, slot)
        groups = load_groups(pool, locate_rows(pool, slot, POOL), live, q.dtype, SHAPE, POOL)
        # Without this `where`, Triton would send each group through LDS by itself.
        rows = tl.where(always, concat_groups(groups), 0.0)

        low, high = _split_channels(rows, WARP_SPLIT.warps)
        partial = dot(q_high, high.permute(0, 2, 1), dot(q_low, low.permute(0, 2, 1), None))
        partial = partial.reshape(WARP_SPLIT.warps, heads, pairs, run, 2).permute(3, 1, 2, 4, 0)
        raw = _sum_last_axis(partial.reshape(run, heads, lanes, WARP_SPLIT.warps))
        visible = live.reshape(pairs, run, 2).permute(1, 0, 2).reshape(run, 1, lanes)
        raw = tl.where(visible, -raw if SHAPE.negative else raw, NEG_INF)

        top = Scores(raw=_by_thread(_max_lanes(tl.max(raw, 0), lanes), lanes)[:, None], scale=scale)
        slope, shift, after = exp2_coefficients(state, top, q.dtype.is_fp16(), 0.0)
        weights = tl.exp2(
            tl.fma(raw, slope.reshape(1, heads, lanes), shift.reshape(1, heads, lanes))
        )
        rescale = tl.exp2(state.reference - after.reference)
        row_sum = state.row_sum * rescale + tl.sum(weights, 0).reshape(heads * lanes)
        state = Softmax(row_sum=row_sum, reference=after.reference, row_max=after.row_max)

        # A head's lanes all hold the same factor.
        rescale = _sum_lanes(rescale, lanes) * (1 / lanes)
        weights = round_to(weights, q.dtype).reshape(run, heads, pairs, 2)
        weights = weights.permute(1, 2, 0, 3).reshape(heads, BLOCK_N)
        # In the same basic block as QK^T, this dot's warps would be spread over the heads.
        if always:
            acc = dot(weights, rows, acc * rescale[:, None])
    return acc, Softmax(
        row_sum=_sum_lanes(state.row_sum, lanes),
        reference=_max_lanes(state.reference, lanes),
        row_max=_max_lanes(state.row_max, lanes),
    )
