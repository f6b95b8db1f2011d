"""The portable kernel's loop on AMD, in which each warp has a share of the channels.

A tile of logits is too small to give each warp a part, and Triton would have several compute the
same one. So each warp multiplies its own channels of Q and of the rows, and the partial logits are
added up. Q then fits the registers, and each warp reads only its own channels from LDS.

The shapes here steer Triton's layouts. tests/test_machine_code.py holds the outcome.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import NEG_INF, dot, narrowed
from torchattn_ops.common.device.softmax import Scores, Softmax, weight_logs
from torchattn_ops.ops.dsv4.pools import Pool, is_live, load_groups, locate_rows, side_by_side
from torchattn_ops.ops.dsv4.program import Columns, load_slots


@triton.jit
def _shared_out(matrix: tl.tensor, WARPS: tl.constexpr) -> tl.tuple:
    """Two [warps, rows, channels], the halves of each share.

    A batched dot gives each warp a member. Its operands would lie in LDS without a swizzle, and
    so with bank conflicts; halving makes them come through a conversion that has one.
    """
    half: tl.constexpr = matrix.shape[1] // WARPS // 2
    return matrix.reshape(matrix.shape[0], WARPS, 2, half).permute(1, 0, 3, 2).split()


@triton.jit
def _added_up(partial: tl.tensor) -> tl.tensor:
    """Over the last of four axes. Unlike `tl.sum`, this leaves each sum to one thread."""
    shape: tl.constexpr = partial.shape
    if shape[3] == 1:
        total = partial.reshape(shape[0], shape[1], shape[2])
    else:
        left, right = partial.reshape(shape[0], shape[1], shape[2], shape[3] // 2, 2).split()
        total = _added_up(left + right)
    return total


@triton.jit
def _by_thread(by_head: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Each head's value for each of its lanes."""
    heads: tl.constexpr = by_head.shape[0]
    return tl.broadcast_to(by_head[:, None], heads, lanes).reshape(heads * lanes)


@triton.jit
def _sum_lanes(by_thread: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Given two axes, Triton 3.6 tries WMMA's layout on them, and aborts if one is under 16."""
    return tl.sum(by_thread.reshape(1, by_thread.numel // lanes, lanes), 2).ravel()


@triton.jit
def _max_lanes(by_thread: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """As `_sum_lanes`."""
    return tl.max(by_thread.reshape(1, by_thread.numel // lanes, lanes), 2).ravel()


@triton.jit
def attend_in_shares(
    acc: tl.tensor,
    softmax: Softmax,
    q: tl.tensor,
    scale: tl.tensor,
    pool: Pool,
    columns: Columns,
    SHAPE: tl.constexpr,
    SHARES: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Attend to the columns that name rows of one pool."""
    heads: tl.constexpr = q.shape[0]
    # The logits are [run, heads, lanes]: some lanes of one warp have a head, each a run of keys.
    lanes: tl.constexpr = BLOCK_N if BLOCK_N * heads < SHARES.threads else SHARES.threads // heads
    run: tl.constexpr = BLOCK_N // lanes
    # A run takes every other key, as a lane of RDNA3 has them in a dot's result.
    pairs: tl.constexpr = lanes // 2
    q_low, q_high = _shared_out(q, SHARES.warps)
    # With a state for each thread, no layout that Triton picks for it needs an exchange.
    scale = _by_thread(scale, lanes)
    total = _by_thread(softmax.total * (1 / lanes), lanes)
    state = Softmax(total, _by_thread(softmax.reference, lanes), _by_thread(softmax.peak, lanes))
    end = tl.where(pool.size > 0, columns.end, 0)
    for at in range(columns.first, end, BLOCK_N):
        always = at < end  # which Triton does not see, but LLVM does
        slot = load_slots(columns, at + tl.arange(0, BLOCK_N))
        live = is_live(pool, slot)
        groups = load_groups(pool, locate_rows(pool, slot, FORM), live, q.dtype, SHAPE, FORM)
        # Without this `where`, Triton would send each group through LDS by itself.
        rows = tl.where(always, side_by_side(groups), 0.0)

        low, high = _shared_out(rows, SHARES.warps)
        partial = dot(q_high, high.permute(0, 2, 1), dot(q_low, low.permute(0, 2, 1), None))
        partial = partial.reshape(SHARES.warps, heads, pairs, run, 2).permute(3, 1, 2, 4, 0)
        raw = _added_up(partial.reshape(run, heads, lanes, SHARES.warps))
        visible = live.reshape(pairs, run, 2).permute(1, 0, 2).reshape(run, 1, lanes)
        raw = tl.where(visible, -raw if SHAPE.negative else raw, NEG_INF)

        top = Scores(raw=_by_thread(_max_lanes(tl.max(raw, 0), lanes), lanes)[:, None], scale=scale)
        slope, shift, after = weight_logs(state, top, q.dtype.is_fp16(), 0.0)
        weights = tl.exp2(
            tl.fma(raw, slope.reshape(1, heads, lanes), shift.reshape(1, heads, lanes))
        )
        decay = tl.exp2(state.reference - after.reference)
        total = state.total * decay + tl.sum(weights, 0).reshape(heads * lanes)
        state = Softmax(total=total, reference=after.reference, peak=after.peak)

        decay = _sum_lanes(decay, lanes) * (1 / lanes)  # they are all the same
        weights = narrowed(weights, q.dtype).reshape(run, heads, pairs, 2)
        weights = weights.permute(1, 2, 0, 3).reshape(heads, BLOCK_N)
        if always:  # in the same block as QK, this dot's warps would be spread over the heads
            acc = dot(weights, rows, acc * decay[:, None])
    return acc, Softmax(
        total=_sum_lanes(state.total, lanes),
        reference=_max_lanes(state.reference, lanes),
        peak=_max_lanes(state.peak, lanes),
    )
