"""Sage and Sol at precision "int8_fp8" on sm90.

A program is one warpgroup, which attends for 64 queries and keeps its own ring of K and V tiles
filled by bulk copies. Registers are capped so that three or four programs share a multiprocessor:
one's softmax then overlaps another's dots.

`walk` is (first tile, steps that need no mask, all steps, keys, ...). For causal Sage, its last
item is how far the copy of K with a scale for each key lies; for Sol, the list and the bias follow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..attend import finish_rows, log_sum_exp, prepare_queries, value_range, with_bias
from ..quantise import to_operand_order
from ..softmax import LOWEST, NEG_INF, TINY, softmax_step
from ..statistics import SCALE_ROWS
from ..tiles import SIZES, extents, head_start, load_rows, locate, store_rows


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _make_ring(k_desc: gl.tensor, v_desc: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    k_shape: gl.constexpr = k_desc.block_type.shape
    v_shape: gl.constexpr = v_desc.block_type.shape
    k = gl.allocate_shared_memory(k_desc.dtype, [STAGES, k_shape[0], k_shape[1]], k_desc.layout)
    v = gl.allocate_shared_memory(v_desc.dtype, [STAGES, v_shape[0], v_shape[1]], v_desc.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
    hopper.fence_async_shared()
    return k_desc, v_desc, k, v, filled


@gluon.jit
def _tile_at(step: gl.tensor, walk: gl.tuple, MODE: gl.constexpr) -> gl.tensor:
    """Sage walks the tiles in order. Sol walks its list, the block means, then a ragged block."""
    if MODE == "sol":
        _, listed, _, length, lists_ptr, _ = walk
        blocks = gl.cdiv(length, 64)
        unlisted = gl.where(step - listed < gl.cdiv(blocks, 64), step - listed, -1) + blocks
        step = gl.load(lists_ptr + step, mask=step < listed, other=unlisted)
    return step


@gluon.jit
def _fill(ring: gl.tuple, step: gl.tensor, walk: gl.tuple, MODE: gl.constexpr) -> None:
    k_desc, v_desc, k, v, filled = ring
    stage, wanted = step % k.shape[0], step < walk[2]
    tile, barrier = walk[0] + _tile_at(step, walk, MODE), filled.index(stage)
    k_tile = tile + gl.where(step < walk[1], 0, walk[4]) if MODE == "causal" else tile
    k_at, v_at = k_tile * k.shape[1], tile * v.shape[1]
    mbarrier.expect(barrier, k_desc.block_type.nbytes + v_desc.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(k_desc, [k_at, 0], barrier, k.index(stage), wanted)
    tma.async_copy_global_to_shared(v_desc, [v_at, 0], barrier, v.index(stage), wanted)


@gluon.jit
def _step(
    acc: gl.tensor,
    state: gl.tuple,
    step: gl.tensor,
    queries: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    steps: gl.tuple,
    F: gl.constexpr,
    MODE: gl.constexpr,
    EDGE: gl.constexpr,
) -> gl.tuple:
    q, scale, rows = queries
    _, _, k, v, filled = ring
    stages: gl.constexpr = k.shape[0]
    keys: gl.constexpr = k.shape[1]
    layout: gl.constexpr = _mma_layout(keys)
    acc_layout: gl.constexpr = acc.type.layout
    stage, tile, length = step % stages, _tile_at(step, walk, MODE), walk[3]
    columns = tile * keys + gl.arange(0, keys, gl.SliceLayout(0, layout))

    mbarrier.wait(filled.index(stage), step // stages & 1)
    k_tile, zeros = k.index(stage).permute((1, 0)), gl.zeros([64, keys], gl.int32, layout)
    scores = hopper.warpgroup_mma(q, k_tile, zeros, use_acc=False, is_async=True)
    if not (EDGE and MODE == "causal"):
        scale *= gl.load(steps[0] + tile)
    scale += TINY
    if EDGE and MODE == "sol":
        first_mean = gl.cdiv(length, 64) * 64
        is_mean = tile * 64 >= first_mean
        bias = gl.load(walk[5] - first_mean + columns, mask=is_mean, other=0.0)
    _fill(ring, step + stages - 1, walk, MODE)
    scores = hopper.warpgroup_mma_wait(0, deps=[scores])

    if EDGE and MODE == "sol":
        bias = gl.where(is_mean | (columns < length), bias, NEG_INF)
        scores, scale = with_bias(scores, scale, bias[None, :])
    elif EDGE and MODE == "causal":
        scores = scores.to(gl.float32) * gl.load(steps[1] + columns)[None, :]
        scores = gl.where(
            columns[None, :] <= gl.minimum(rows, length - 1)[:, None], scores, NEG_INF
        )
    elif EDGE:
        scores = gl.where((columns < length)[None, :], scores.to(gl.float32), NEG_INF)
    weights, decay, state = softmax_step(scores, scale, state, True, F.p_offset)
    p = to_operand_order(weights.to(gl.float8e4nv))
    p = gl.convert_layout(p, gl.DotOperandLayout(0, acc_layout, 4), assert_trivial=True)
    # These matrix units keep about 14 bits of a sum, so each tile starts from zero.
    v_tile = v.index(stage).permute((1, 0))
    added = hopper.warpgroup_mma(p, v_tile, gl.zeros_like(acc), use_acc=False)
    gl.thread_barrier()  # every warp is done with this stage before the next step refills it
    decay = gl.convert_layout(decay, gl.SliceLayout(1, acc_layout), assert_trivial=True)
    return gl.fma(acc, decay[:, None], added), state


@gluon.jit
def _attend(
    rows_of: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    steps: gl.tuple,
    scales_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    F: gl.constexpr,
    MODE: gl.constexpr,
) -> None:
    q_ptr, q_strides, out_ptr, out_strides, scale, start, first, length = rows_of
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row_layout: gl.constexpr = gl.SliceLayout(1, _mma_layout(F.tile))
    acc_layout: gl.constexpr = _mma_layout(F.pad_v)
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, plain))
    channels = gl.arange(0, F.pad, gl.SliceLayout(0, plain))
    q = load_rows(q_ptr, q_strides, start + rows, rows < length, channels, F.dim)
    for step in gl.static_range(ring[4].shape[0] - 1):
        _fill(ring, gl.to_tensor(step), walk, MODE)
    q, scale, removed = prepare_queries(q, scale, scales_ptr, channels, F)
    q = gl.allocate_shared_memory(gl.int8, q.shape, ring[0].layout, q)
    hopper.fence_async_shared()
    gl.thread_barrier()
    mma_rows = first + gl.arange(0, 64, row_layout)
    queries = (q, gl.convert_layout(scale, row_layout), mma_rows)
    if lse_ptr is not None:
        removed = gl.convert_layout(removed, row_layout)

    zeros = gl.zeros([64], gl.float32, row_layout)
    state = (zeros, zeros + LOWEST, zeros + LOWEST)
    pad_v: gl.constexpr = F.pad_v
    acc = gl.zeros([64, pad_v], gl.float32, acc_layout)
    for step in range(walk[1]):
        acc, state = _step(acc, state, step, queries, ring, walk, steps, F, MODE, False)
    if MODE == "sol":
        for step in range(walk[1], walk[2]):
            acc, state = _step(acc, state, step, queries, ring, walk, steps, F, MODE, True)
    elif walk[1] < walk[2]:  # one step at most; as a loop, it would hold registers in the first
        acc, state = _step(acc, state, walk[1], queries, ring, walk, steps, F, MODE, True)

    total = gl.convert_layout(state[0], gl.SliceLayout(1, acc_layout))
    v_step, centre = value_range(scales_ptr, gl.arange(0, pad_v, gl.SliceLayout(0, acc_layout)), F)
    out = finish_rows(acc, total, v_step, centre, out_ptr.dtype.element_ty)
    out = gl.convert_layout(out, plain)
    channels_v = gl.arange(0, pad_v, gl.SliceLayout(0, plain))
    store_rows(out_ptr, out_strides, start + rows, rows < length, channels_v, F.dim_v, out)
    if lse_ptr is not None:
        gl.store(lse_ptr + mma_rows, log_sum_exp(state, removed, F), mask=mma_rows < length)


@gluon.jit(do_not_specialize=SIZES)
def sage_hopper_kernel(
    q_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    steps_ptr: gl.tensor,
    key_steps_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    mask_ptr: gl.tensor,
    live_ptr: gl.tensor,
    cu_q_ptr: gl.tensor,
    cu_k_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    q_strides: gl.tuple,
    out_strides: gl.tuple,
    scale: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    sequences: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    all_tiles: gl.tensor,
    second_copy: gl.tensor,
    F: gl.constexpr,
    CAUSAL: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program for each 64 queries of each head. It takes sage_kernel's tensors, but no mask."""
    gl.static_assert(mask_ptr is None and live_ptr is None)
    slots = gl.cdiv(queries, 64) if cu_q_ptr is None else queries // 64 + sequences
    local_head, slot = gl.program_id(0) // slots, gl.program_id(0) % slots
    if CAUSAL:  # the longest rows start first
        slot = slots - 1 - slot
    sequence, first = locate(cu_q_ptr, slot, sequences, queries, 64)
    q_start, q_length, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= q_length:
        return
    head, heads = first_head * group + local_head, kv_heads * group
    tile = local_head // group * all_tiles + start // F.tile + sequence
    steps = (steps_ptr + tile, key_steps_ptr + tile.to(gl.int64) * F.tile if CAUSAL else 0)
    scales_ptr += (local_head // group * sequences + sequence).to(gl.int64) * (SCALE_ROWS * F.width)
    if lse_ptr is not None:
        lse_ptr += head.to(gl.int64) * queries
    whole_end, end = length, length
    if CAUSAL:
        whole_end, end = gl.minimum(length, first), gl.minimum(length, first + 64)
    walk = (tile, whole_end // F.tile, gl.cdiv(end, F.tile), length, second_copy)
    rows_of = (
        head_start(q_ptr, q_strides, head, heads), q_strides,
        head_start(out_ptr, out_strides, head, heads), out_strides,
        scale, q_start, first, q_length,
    )  # fmt: skip
    mode: gl.constexpr = "causal" if CAUSAL else "dense"
    ring = _make_ring(k_desc, v_desc, STAGES)
    _attend(rows_of, ring, walk, steps, scales_ptr, lse_ptr, F, mode)


@gluon.jit(do_not_specialize=SIZES)
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    steps_ptr: gl.tensor,
    key_steps_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    k_means_ptr: gl.tensor,
    v_means_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    q_strides: gl.tuple,
    out_strides: gl.tuple,
    scale: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    tokens: gl.tensor,
    first_row: gl.tensor,
    row_count: gl.tensor,
    all_tiles: gl.tensor,
    F: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program for each query block. It takes sol_kernel's tensors."""
    choice = gl.program_id(0)
    local_head, blocks = choice // row_count, gl.cdiv(tokens, 64)
    head, heads = first_head * group + local_head, kv_heads * group
    tile, mean_tiles = local_head // group * all_tiles, gl.cdiv(blocks, 64)
    lists_ptr += choice.to(gl.int64) * (mean_tiles * 64)
    bias_ptr += choice.to(gl.int64) * (mean_tiles * 64)
    scales_ptr += (local_head // group).to(gl.int64) * (SCALE_ROWS * F.width)
    listed = gl.load(counts_ptr + choice)
    ragged = (tokens % 64 != 0) & (gl.load(bias_ptr + blocks - 1) == NEG_INF)
    walk = (tile, listed, listed + mean_tiles + ragged.to(gl.int32), tokens, lists_ptr, bias_ptr)
    rows_of = (
        head_start(q_ptr, q_strides, head, heads), q_strides,
        head_start(out_ptr, out_strides, head, heads), out_strides,
        scale, 0, (first_row + choice % row_count) * 64, tokens,
    )  # fmt: skip
    ring = _make_ring(k_desc, v_desc, STAGES)
    _attend(rows_of, ring, walk, (steps_ptr + tile,), scales_ptr, None, F, "sol")
