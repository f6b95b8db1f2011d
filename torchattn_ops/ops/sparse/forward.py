"""The sparse ops' portable Triton kernel, which runs on every GPU. forward_sm90.py has Hopper's."""

import triton
import triton.language as tl

from torchattn_ops.common.device.keys import (
    PlainKeys,
    accumulate,
    kv_matrices,
    quantised_keys,
    score_tile,
)
from torchattn_ops.common.device.numbers import LOG2E, TINY
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ALL_TILES,
    ANY_QUERIES,
    flags_of,
    lowest_flag,
    promote,
    store_sums,
    sums_of,
    work_tiles_to_check,
)
from torchattn_ops.common.device.queries import (
    Queries,
    WorkTile,
    load_queries,
    query_rows,
    store_output,
    with_cutoff,
)
from torchattn_ops.common.device.rdna import uniform
from torchattn_ops.common.device.rows import Matrix, Strides
from torchattn_ops.common.device.softmax import earlier_share, empty_softmax, with_bias, with_mask
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core._compat.triton import release
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, FEW_KEYS, ListRow, locate_program, order_of

_FROM_3_9 = tl.constexpr(release() >= (3, 9))


@triton.jit
def mean_matrices(
    k_ptr: tl.tensor, v_ptr: tl.tensor, local_kv: tl.tensor, blocks: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """Point at the unquantised block means of a KV head's K and V."""
    before = local_kv.to(tl.int64) * blocks
    k = Matrix(k_ptr + before * FMT.block_d, row_stride=FMT.block_d, channel_stride=1)
    return k, Matrix(v_ptr + before * FMT.block_dv, row_stride=FMT.block_dv, channel_stride=1)


@triton.jit
def score_means(
    q: Queries,
    means: tl.tuple,
    bias_ptr: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """`score_tile` for the means of the blocks from `first` on, with their summary bias."""
    scores, v = score_tile(q, means, first, FMT, BLOCK_N, end=blocks)
    bias = tl.load(bias_ptr + first + tl.arange(0, BLOCK_N))[None, :]
    if not FMT.quantised:  # the means are centred, and the exact keys are not
        bias += q.centre_logit[:, None] * LOG2E
    return with_bias(scores, bias), v


@triton.jit
def score_weighted(
    q: Queries,
    exact: tl.tuple,
    bias_ptr: tl.tensor,
    live_ptr: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """`score_tile` for a block that may be weighted: by a key mask, or if None by being ragged."""
    positions = first + tl.arange(0, BLOCK_N)
    if bias_ptr is None:
        scores, v = score_tile(q, exact, first, FMT, BLOCK_N, end=keys)
        scores = with_mask(scores, (positions < keys)[None, :])
    else:
        scores, v = score_tile(q, exact, first, FMT, BLOCK_N, live_ptr=live_ptr)
        scores = with_bias(scores, tl.load(bias_ptr + positions)[None, :])
    return scores, v


@triton.jit
def _attend(
    work: WorkTile,
    row: ListRow,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    kv_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    head_tiles: tl.tensor,
    FMT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Attend for one work tile: load Q, run the three loops, and store.

    The parameters are those of `sol_kernel`, which calls this directly or from its persistent loop.
    """
    block_dv: tl.constexpr = FMT.block_dv
    # With one sequence, the calibration's index is the KV head's.
    key_blocks, local_kv = tl.cdiv(keys, BLOCK), work.calibration
    if FMT.quantised:
        calibration_ptr = calibration_of(calibration_ptr, work.calibration, FMT)
        centre_ptr = calibration_ptr + K_CENTRE * FMT.width
        exact = quantised_keys(k_ptr, v_ptr, tile_entries_ptr, work.storage_tile, FMT)
        first_mean = work.storage_tile + key_blocks
        means = quantised_keys(k_ptr, v_ptr, tile_entries_ptr, first_mean, FMT)
    else:
        order_ptr = None if k_order_ptr is None else order_of(k_order_ptr, local_kv, keys)
        k_rows, v_rows = kv_matrices(k_ptr, v_ptr, k_strides, v_strides, work.kv_head, kv_heads, 0)
        exact = PlainKeys(k_rows, v_rows, order_ptr)
        centre_ptr = means_centre_ptr
        if summary_bias_ptr is not None:
            centre_ptr += local_kv.to(tl.int64) * FMT.block_d
            k_means, v_means = mean_matrices(k_means_ptr, v_means_ptr, local_kv, key_blocks, FMT)
            means = PlainKeys(k_means, v_means, order_ptr=None)
    exact_scales_ptr = (
        value_scales_ptr + work.storage_tile.to(tl.int64) * BLOCK if FMT.scaled_values else None
    )
    if q_order_ptr is not None:
        q_order_ptr = order_of(q_order_ptr, work.local_head, queries) + work.token

    q = load_queries(
        query_rows(q_ptr, q_strides, work, q_order_ptr is None),
        work.remaining,
        scale,
        centre_ptr,
        calibration_ptr,
        FMT,
        BLOCK_M,
        q_order_ptr,
    )
    if FMT.quantised:
        q, flags = (
            with_cutoff(q, work.remaining, promote_above),
            flags_of(promoted_ptr, work, queries),
        )
        if promote(flags, q.cutoff, exact.entries_ptr, head_tiles, BLOCK_M, keys > FEW_KEYS):
            return
    acc = tl.zeros([BLOCK_M, block_dv], tl.float32)
    softmax = empty_softmax(tl.zeros([BLOCK_M], tl.float32))

    weighted = tl.load(weighted_counts_ptr + row.index)
    tl.static_assert(FMT.tile == BLOCK)
    parts: tl.constexpr = FMT.tile // BLOCK_N
    # LICM is disabled where what it hoists would spill on RDNA: with INT8 values and, from Triton
    # 3.9 on, in the later loops at "full".
    int8_values: tl.constexpr = FMT.rdna and v_ptr.dtype.element_ty.is_int8()
    plain_full: tl.constexpr = FMT.rdna and not FMT.quantised and not LAZY
    is_tight: tl.constexpr = int8_values or (plain_full and _FROM_3_9)
    iterations = tl.load(counts_ptr + row.index) * parts
    for iteration in tl.range(iterations, disable_licm=int8_values and key_bias_ptr is None):
        block = tl.load(indices_ptr + row.start + iteration // parts)
        first = (uniform(block) if FMT.rdna else block) * BLOCK + iteration % parts * BLOCK_N
        scores, v = score_tile(q, exact, first, FMT, BLOCK_N)
        acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY, exact_scales_ptr, first)

    before_means = softmax
    if summary_bias_ptr is not None:
        mean_scales_ptr = (
            value_scales_ptr + first_mean.to(tl.int64) * BLOCK if FMT.scaled_means else None
        )
        # Without a list to read first, each further stage would take a buffer of shared memory.
        stages: tl.constexpr = 3 if STAGES > 3 else None
        for first in tl.range(0, key_blocks, BLOCK_N, num_stages=stages, disable_licm=is_tight):
            scores, v = score_means(
                q, means, summary_bias_ptr + row.start, first, key_blocks, FMT, BLOCK_N
            )
            acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY, mean_scales_ptr, first)
    means_share = tl.maximum(1 - earlier_share(before_means, softmax), 0.0)
    means_logit = tl.log2(means_share * softmax.row_sum) + softmax.reference

    if key_bias_ptr is None:
        tail, tail_end = keys // BLOCK * BLOCK, tl.where(weighted != 0, keys, 0)
        for first in tl.range(tail, tail_end, BLOCK_N, num_stages=1, disable_licm=is_tight):
            scores, v = score_weighted(q, exact, None, None, first, keys, FMT, BLOCK_N)
            acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY, exact_scales_ptr, first)
    else:
        live_ptr = order_of(rel_weights_ptr, local_kv, keys)
        key_bias_ptr = order_of(key_bias_ptr, local_kv, keys)
        # Take few keys at a time, or on RDNA4 this loop would cost the first one registers.
        masked_n: tl.constexpr = (
            BLOCK_N if FMT.operand_order or BLOCK_N < 32 else 16 if FMT.fp8_by_bits else 32
        )
        chunks: tl.constexpr = FMT.tile // masked_n
        for iteration in tl.range(weighted * chunks, disable_licm=is_tight):
            first = (
                tl.load(indices_ptr + row.last - iteration // chunks) * BLOCK
                + iteration % chunks * masked_n
            )
            scores, v = score_weighted(q, exact, key_bias_ptr, live_ptr, first, keys, FMT, masked_n)
            acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY, exact_scales_ptr, first)

    if summary_shares_ptr is not None:
        at = row.index.to(tl.int64) * BLOCK + work.token % BLOCK + tl.arange(0, BLOCK_M)
        share = tl.exp2(means_logit - softmax.reference) / (softmax.row_sum + TINY)
        tl.store(summary_shares_ptr + at, tl.minimum(share, 1.0))
    out = query_rows(out_ptr, out_strides, work, q_order_ptr is None)
    store_output(out, work.remaining, acc, softmax.row_sum, calibration_ptr, FMT, q_order_ptr)
    if FMT.quantised:
        rows = tl.arange(0, BLOCK_M)
        store_sums(sums_of(sums_ptr, work, queries), rows, work.remaining, softmax, FMT)


@kernel(triton.jit, pdl=True)
def sol_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    means_centre_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    weighted_counts_ptr: tl.tensor,
    summary_bias_ptr: tl.tensor,
    summary_shares_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    promote_above: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    head_tiles: tl.tensor,
    programs: tl.tensor,
    FMT: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Attend exactly to the listed key blocks, and to the mean key and value of every other block.

    out = softmax(scale * q @ [k; k_means].T + [key_bias; summary_bias]) @ [v; v_means]

    Grid: one program for each BLOCK_M queries of each row of the `BlockList`. Under GQA, `group`
    query heads share a KV head. A program loops over its full blocks, the means, and then its
    weighted blocks.

    - q, out: [B, H, queries, D]. By content, q_order and k_order give the token at each position.
    - k, v, tile_entries, value_scales and calibration: as `quantise_kernel` wrote them, with the
      means as further tiles.
      At precision "full", k and v are the caller's, and the means are k_means (less
      means_centre) and v_means: [heads, blocks, block_d or block_dv].
    - indices, counts, weighted_counts, summary_bias: the `BlockList`.
    - key_bias, rel_weights: a key mask as in `KeyWeights`, or None.
    - summary_shares: fp32 [rows, BLOCK] or None. It gets the share of each query's weight that the
      means took.
    - promoted and sums: see common/device/promotion.py. Given the flags, a launch at "full" attends
      only for the promoted queries.

    A PERSISTENT launch has fewer programs, which scan all `programs` work tiles for promoted ones.
    """
    pdl_wait()
    # Named once, for the two calls of `_attend` below.
    args = (
        q_ptr, k_ptr, v_ptr, tile_entries_ptr, value_scales_ptr, calibration_ptr, k_means_ptr,
        v_means_ptr, means_centre_ptr, q_order_ptr, k_order_ptr, key_bias_ptr, rel_weights_ptr,
        indices_ptr, counts_ptr, weighted_counts_ptr, summary_bias_ptr, summary_shares_ptr,
        promoted_ptr, sums_ptr, out_ptr, q_strides, k_strides, v_strides, out_strides, scale,
        promote_above, kv_heads, queries, keys, head_tiles,
    )  # fmt: skip
    grid = first_head, kv_heads, group, queries, keys, first_row, row_count, head_tiles
    if PERSISTENT:
        own, end, step = work_tiles_to_check(promoted_ptr, ANY_QUERIES, programs, PERSISTENT)
        for program in tl.range(own, end, step, num_stages=1):
            work, row = locate_program(program, *grid, BLOCK_M)
            if lowest_flag(flags_of(promoted_ptr, work, queries), BLOCK_M) == ALL_TILES:
                _attend(work, row, *args, FMT, BLOCK_M, BLOCK_N, LAZY, STAGES)
    else:
        work, row = locate_program(tl.program_id(0), *grid, BLOCK_M)
        if BLOCK_M < BLOCK and work.remaining <= 0:
            return
        if promoted_ptr is not None and not FMT.quantised:  # noqa: SIM102 (constexpr)
            if lowest_flag(flags_of(promoted_ptr, work, queries), BLOCK_M) != ALL_TILES:
                return
        _attend(work, row, *args, FMT, BLOCK_M, BLOCK_N, LAZY, STAGES)
