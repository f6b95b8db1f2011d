"""DeepSeek-V4 sparse attention on sm90, for 16-bit rows of 512 aligned channels.

Two warpgroups share 64 heads. Each takes half of a tile's columns in the first dot and half of
the channels in the second, while the next tile is gathered.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ..dsv4_kernel import live_columns, sink_state, store_lse
from ..softmax import LOG2E, NEG_INF, TINY, softmax_step
from ..tiles import SIZES, store_rows

_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_ACC = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _slots(tile: gl.tensor, columns_of: gl.tuple, layout: gl.constexpr) -> gl.tuple:
    """A tile's slots, and the size of their pool. The window's tiles come first."""
    slots_ptr, stride, window_end, end, window_rows, cmp_rows = columns_of
    past = tile - gl.cdiv(window_end, 64)
    columns = gl.where(past < 0, tile * 64, window_end + past * 64) + gl.arange(0, 64, layout)
    wanted = columns < gl.where(past < 0, window_end, end)
    slots = gl.load(slots_ptr + columns.to(gl.int64) * stride, wanted, -1)
    return slots, gl.where(past < 0, window_rows, cmp_rows)


@gluon.jit
def _copy_rows(
    to: gl.tensor, ptr: gl.tensor, rows: gl.tensor, stride: gl.tensor, wanted: gl.tensor
) -> None:
    """Start copying rows to shared memory. Those that are not wanted become zeros."""
    channels = gl.arange(0, 512, gl.SliceLayout(0, _COPY))
    at = ptr + (rows.to(gl.int64) * stride)[:, None] + channels[None, :]
    async_copy.async_copy_global_to_shared(to, at, wanted[:, None])


@gluon.jit
def _gather(to: gl.tensor, slots: gl.tuple, in_window: gl.tensor, pools: gl.tuple) -> None:
    live = (slots[0] >= 0) & (slots[0] < slots[1])
    if in_window:
        _copy_rows(to, pools[0], slots[0], pools[1], live)
    else:
        _copy_rows(to, pools[2], slots[0], pools[3], live)


@gluon.jit(do_not_specialize=SIZES)
def dsv4_hopper_kernel(
    q_ptr: gl.tensor,
    window_ptr: gl.tensor,
    cmp_ptr: gl.tensor,
    sink_ptr: gl.tensor,
    slots_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    q_strides: gl.tuple,
    window_strides: gl.tuple,
    cmp_strides: gl.tuple,
    sink_stride: gl.tensor,
    slot_strides: gl.tuple,
    count_strides: gl.tuple,
    out_strides: gl.tuple,
    scale: gl.tensor,
    first_query: gl.tensor,
    length: gl.tensor,
    heads: gl.tensor,
    topk: gl.tensor,
    n_window: gl.tensor,
    window_rows: gl.tensor,
    cmp_rows: gl.tensor,
    splits: gl.tensor,
    S: gl.constexpr,
) -> None:
    """dsv4_kernel with tiles of 64 heads and 64 columns."""
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    copy_rows: gl.constexpr = gl.SliceLayout(1, _COPY)
    head_tiles = gl.cdiv(heads, 64)
    first_head = gl.program_id(0) % head_tiles * 64
    split = gl.program_id(0) // head_tiles % splits
    query = first_query + gl.program_id(0) // head_tiles // splits
    b, m = (query // length).to(gl.int64), (query % length).to(gl.int64)
    q = gl.allocate_shared_memory(dtype, [64, 512], _SHARED)
    ring = gl.allocate_shared_memory(dtype, [2, 64, 512], _SHARED)
    head = first_head + gl.arange(0, 64, copy_rows)
    _copy_rows(q, q_ptr + b * q_strides[0] + m * q_strides[1], head, q_strides[2], head < heads)

    window_end, end = live_columns(
        counts_ptr, b * count_strides[0] + m * count_strides[1], n_window, topk
    )
    window_tiles = gl.cdiv(window_end, 64)
    tiles = window_tiles + gl.cdiv(end - window_end, 64)
    first = split * gl.cdiv(tiles, splits)
    last = gl.minimum(first + gl.cdiv(tiles, splits), tiles)
    slots_ptr += b * slot_strides[0] + m * slot_strides[1]
    columns_of = (slots_ptr, slot_strides[2], window_end, end, window_rows, cmp_rows)
    pools = (window_ptr, window_strides[2], cmp_ptr, cmp_strides[2])
    first_slots = _slots(first, columns_of, copy_rows)
    next_slots = _slots(first + 1, columns_of, copy_rows)
    _gather(ring.index(first % 2), first_slots, first < window_tiles, pools)
    async_copy.commit_group()

    score_head = first_head + gl.arange(0, 64, gl.SliceLayout(1, _SCORES))
    sink = gl.load(sink_ptr + score_head.to(gl.int64) * sink_stride, score_head < heads, 0.0)
    state = sink_state(sink, split)
    row_scale = gl.zeros_like(state[0]) + (gl.abs(scale) * LOG2E + TINY)
    acc = gl.zeros([64, 512], gl.float32, _ACC)
    for tile in range(first, last):
        rows = ring.index(tile % 2)
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        gl.thread_barrier()
        scores = hopper.warpgroup_mma(
            q, rows.permute((1, 0)), gl.zeros([64, 64], gl.float32, _SCORES),
            use_acc=False, is_async=True,
        )  # fmt: skip
        if tile + 1 < last:
            _gather(ring.index(1 - tile % 2), next_slots, tile + 1 < window_tiles, pools)
        async_copy.commit_group()
        next_slots = _slots(tile + 2, columns_of, copy_rows)
        slots, pool_rows = _slots(tile, columns_of, gl.SliceLayout(0, _SCORES))
        scores = hopper.warpgroup_mma_wait(0, deps=[scores])
        live = (slots >= 0) & (slots < pool_rows)
        scores = gl.where(live[None, :], -scores if S.negative else scores, NEG_INF)
        weights, decay, state = softmax_step(scores, row_scale, state, dtype.is_fp16(), 0.0)
        p = gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, _ACC, 2))
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, _ACC))[:, None]
        acc = hopper.warpgroup_mma(p, rows, acc, is_async=True)
        acc, _ = hopper.warpgroup_mma_wait(0, deps=[acc, p])
    async_copy.wait_group(0)
    gl.thread_barrier()

    total = gl.convert_layout(state[0], gl.SliceLayout(1, _ACC))
    out = gl.convert_layout((acc * (1 / total)[:, None]).to(dtype), _COPY)
    out_ptr += b * out_strides[0] + m * out_strides[1] + split * out_strides[4]
    channels = gl.arange(0, 512, gl.SliceLayout(0, _COPY))
    store_rows(out_ptr, out_strides, head, head < heads, channels, 512, out)
    store_lse(lse_ptr, state, (query * heads + score_head) * splits + split, score_head < heads)
