"""Sage and Sol at precision "int8_fp8" on sm90.

A warpgroup attends for 64 queries. The first one also keeps a ring of K and V tiles filled by
bulk copies. Sage runs several warpgroups on one ring, each at its own pace, so that one's softmax
overlaps another's dots. Sol's warpgroups share no keys, so each is a program of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..attend import finish_rows, log_sum_exp, prepare_queries, with_bias
from ..quantise import to_operand_order
from ..softmax import LOWEST, NEG_INF, TINY, softmax_step
from ..statistics import SCALE_ROWS
from ..tiles import extents, head_start, load_rows, locate, store_rows


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _make_ring(k_desc: gl.tensor, v_desc: gl.tensor, STAGES: gl.constexpr, GROUPS: gl.constexpr) -> gl.tuple:
    k_shape: gl.constexpr = k_desc.block_type.shape
    v_shape: gl.constexpr = v_desc.block_type.shape
    k = gl.allocate_shared_memory(k_desc.dtype, [STAGES, k_shape[0], k_shape[1]], k_desc.layout)
    v = gl.allocate_shared_memory(v_desc.dtype, [STAGES, v_shape[0], v_shape[1]], v_desc.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(freed.index(stage), count=GROUPS)
    hopper.fence_async_shared()
    return k_desc, v_desc, k, v, filled, freed


@gluon.jit
def _tile_at(step: gl.tensor, walk: gl.tuple, SOL: gl.constexpr) -> gl.tensor:
    """Sage walks the tiles in order. Sol walks its list, the block means, and a ragged block."""
    if SOL:
        _, listed, _, length, lists_ptr, _ = walk
        blocks = gl.cdiv(length, 64)
        unlisted = gl.where(step - listed < gl.cdiv(blocks, 64), step - listed, -1) + blocks
        step = gl.load(lists_ptr + step, mask=step < listed, other=unlisted)
    return step


@gluon.jit
def _fill(ring: gl.tuple, step: gl.tensor, walk: gl.tuple, SOL: gl.constexpr) -> None:
    k_desc, v_desc, k, v, filled, _ = ring
    stage, wanted = step % k.shape[0], step < walk[2]
    tile, barrier = walk[0] + _tile_at(step, walk, SOL), filled.index(stage)
    mbarrier.expect(barrier, k_desc.block_type.nbytes + v_desc.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(k_desc, [tile * k.shape[1], 0], barrier, k.index(stage), wanted)
    tma.async_copy_global_to_shared(v_desc, [tile * v.shape[1], 0], barrier, v.index(stage), wanted)


@gluon.jit
def _step(
    acc: gl.tensor,
    state: gl.tuple,
    step: gl.tensor,
    queries: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    steps_ptr: gl.tensor,
    F: gl.constexpr,
    MODE: gl.constexpr,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
    EDGE: gl.constexpr,
) -> gl.tuple:
    q, scale, rows = queries
    _, _, k, v, filled, freed = ring
    stages: gl.constexpr = k.shape[0]
    keys: gl.constexpr = k.shape[1]
    layout: gl.constexpr = _mma_layout(keys)
    acc_layout: gl.constexpr = acc.type.layout
    stage, tile = step % stages, _tile_at(step, walk, MODE == "sol")
    columns = gl.arange(0, keys, gl.SliceLayout(0, layout))

    mbarrier.wait(filled.index(stage), step // stages & 1)
    scores = hopper.warpgroup_mma(
        q, k.index(stage).permute((1, 0)), gl.zeros([64, keys], gl.int32, layout),
        use_acc=False, is_async=True,
    )  # fmt: skip
    if F.key_steps:
        key_steps = gl.load(steps_ptr + tile.to(gl.int64) * keys + columns)
    else:
        scale *= gl.load(steps_ptr + tile)
    scale += TINY
    if EDGE and MODE == "sol":
        mean_tile = tile - gl.cdiv(walk[3], 64)
        bias = gl.load(walk[5] + mean_tile * 64 + columns, mask=mean_tile >= 0, other=0.0)
    if GROUP == 0:
        # With several warpgroups, refilling two steps behind lets the others trail by one.
        behind: gl.constexpr = 1 if GROUPS == 1 else 2
        if GROUPS > 1:
            old = step + stages - behind
            mbarrier.wait(freed.index(old % stages), old // stages & 1 ^ 1)
        _fill(ring, step + stages - behind, walk, MODE == "sol")
    scores = hopper.warpgroup_mma_wait(0, deps=[scores])

    if F.key_steps:
        scores = scores.to(gl.float32) * key_steps[None, :]
    if EDGE:
        columns += tile * keys
        if MODE == "sol":
            bias = gl.where((mean_tile >= 0) | (columns < walk[3]), bias, NEG_INF)
            scores, scale = with_bias(scores, scale, bias[None, :])
        elif MODE == "causal":
            visible = columns[None, :] <= gl.minimum(rows, walk[3] - 1)[:, None]
            scores = gl.where(visible, scores, NEG_INF)
        else:
            scores = gl.where((columns < walk[3])[None, :], scores.to(gl.float32), NEG_INF)
    weights, decay, state = softmax_step(scores, scale, state, True, F.p_offset)
    p = to_operand_order(weights.to(gl.float8e4nv))
    p = gl.convert_layout(p, gl.DotOperandLayout(0, acc_layout, 4), assert_trivial=True)
    # These matrix units keep about 14 bits of a sum, so each tile starts from zero.
    added = hopper.warpgroup_mma(p, v.index(stage).permute((1, 0)), gl.zeros_like(acc), use_acc=False)
    gl.thread_barrier()  # every warp is done with the stage
    if GROUPS > 1:
        mbarrier.arrive(freed.index(stage))
    decay = gl.convert_layout(decay, gl.SliceLayout(1, acc_layout), assert_trivial=True)
    return gl.fma(acc, decay[:, None], added), state


@gluon.jit
def _attend(
    rows_of: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    steps_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    F: gl.constexpr,
    MODE: gl.constexpr,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> None:
    """One warpgroup's work.

    `walk` is (first tile, steps that need no mask, all steps, keys, Sol's list, Sol's bias).
    """
    q_ptr, q_strides, out_ptr, out_strides, scale, start, first, length = rows_of
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row_layout: gl.constexpr = gl.SliceLayout(1, _mma_layout(F.tile))
    acc_layout: gl.constexpr = _mma_layout(F.pad_v)
    if GROUP == 0:
        for step in gl.static_range(ring[2].shape[0] - (1 if GROUPS == 1 else 2)):
            _fill(ring, gl.to_tensor(step), walk, MODE == "sol")

    first += 64 * GROUP
    rows = first + gl.arange(0, 64, gl.SliceLayout(1, plain))
    channels = gl.arange(0, F.pad, gl.SliceLayout(0, plain))
    q = load_rows(q_ptr, q_strides, start + rows, rows < length, channels, F.dim)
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
        acc, state = _step(
            acc, state, step, queries, ring, walk, steps_ptr, F, MODE, GROUP, GROUPS, False
        )
    for step in range(walk[1], walk[2]):
        acc, state = _step(
            acc, state, step, queries, ring, walk, steps_ptr, F, MODE, GROUP, GROUPS, True
        )

    total = gl.convert_layout(state[0], gl.SliceLayout(1, acc_layout))
    out = finish_rows(acc, total, scales_ptr, gl.arange(0, pad_v, gl.SliceLayout(0, acc_layout)), F)
    out = gl.convert_layout(out.to(out_ptr.dtype.element_ty), plain)
    channels_v = gl.arange(0, pad_v, gl.SliceLayout(0, plain))
    store_rows(out_ptr, out_strides, start + rows, rows < length, channels_v, F.dim_v, out)
    if lse_ptr is not None:
        gl.store(lse_ptr + mma_rows, log_sum_exp(state, removed, F), mask=mma_rows < length)


@gluon.jit(do_not_specialize=["first_head", "kv_heads", "group", "sequences", "queries", "keys", "all_tiles"])  # fmt: skip
def sage_hopper_kernel(
    q_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    steps_ptr: gl.tensor,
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
    F: gl.constexpr,
    CAUSAL: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """One program for each ROWS queries of each head. It takes sage_kernel's tensors, but no mask."""
    gl.static_assert(mask_ptr is None and live_ptr is None)
    slots = gl.cdiv(queries, ROWS) if cu_q_ptr is None else queries // ROWS + sequences
    local_head, slot = gl.program_id(0) // slots, gl.program_id(0) % slots
    if CAUSAL:  # the longest rows start first
        slot = slots - 1 - slot
    sequence, first = locate(cu_q_ptr, slot, sequences, queries, ROWS)
    q_start, q_length, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= q_length:
        return
    head, heads = first_head * group + local_head, kv_heads * group
    tile = local_head // group * all_tiles + start // F.tile + sequence
    steps_ptr += tile.to(gl.int64) * (F.tile if F.key_steps else 1)
    scales_ptr += (local_head // group * sequences + sequence).to(gl.int64) * (SCALE_ROWS * F.width)
    if lse_ptr is not None:
        lse_ptr += head.to(gl.int64) * queries
    whole_end, end = length, length
    if CAUSAL:
        whole_end, end = gl.minimum(length, first), gl.minimum(length, first + ROWS)
    walk = (tile, whole_end // F.tile, gl.cdiv(end, F.tile), length)
    rows_of = (
        head_start(q_ptr, q_strides, head, heads), q_strides,
        head_start(out_ptr, out_strides, head, heads), out_strides,
        scale, q_start, first, q_length,
    )  # fmt: skip

    groups: gl.constexpr = ROWS // 64
    mode: gl.constexpr = "causal" if CAUSAL else "dense"
    ring = _make_ring(k_desc, v_desc, STAGES, groups)
    if groups == 1:
        _attend(rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 0, groups)
    elif groups == 2:
        gl.warp_specialize(
            [
                (_attend, (rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 0, groups)),
                (_attend, (rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 1, groups)),
            ],
            [4], [248],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_attend, (rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 0, groups)),
                (_attend, (rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 1, groups)),
                (_attend, (rows_of, ring, walk, steps_ptr, scales_ptr, lse_ptr, F, mode, 2, groups)),
            ],
            [4, 4], [168, 168],
        )  # fmt: skip


@gluon.jit(do_not_specialize=["first_head", "kv_heads", "group", "tokens", "first_row", "row_count", "all_tiles"])  # fmt: skip
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    steps_ptr: gl.tensor,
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
    ring = _make_ring(k_desc, v_desc, STAGES, 1)
    _attend(rows_of, ring, walk, steps_ptr + tile, scales_ptr, None, F, "sol", 0, 1)
