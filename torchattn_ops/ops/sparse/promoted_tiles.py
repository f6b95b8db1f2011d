"""The kernel that adds a sparse op's promoted tiles of keys to the quantised kernel's result."""

import triton
import triton.language as tl

from torchattn_ops.common.device.keys import PlainKeys, accumulate, kv_matrices
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ANY_TILES,
    flags_of,
    lowest_flag,
    promoted_among,
    resume,
    sums_of,
    tile_after,
    work_tiles_to_check,
)
from torchattn_ops.common.device.queries import (
    load_output,
    load_queries,
    query_rows,
    store_output,
)
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.device.softmax import earlier_share
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.forward import mean_matrices, score_means, score_weighted
from torchattn_ops.ops.sparse.program import BLOCK, ListRow, locate_program, order_of

_AT_ONCE = tl.constexpr(256)  # entries of a list


@triton.jit
def _listed(
    indices_ptr: tl.tensor,
    row: ListRow,
    n_full: tl.tensor,
    at: tl.tensor,
    exist: tl.tensor,
    blocks: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Return the blocks at these places of a row's full blocks followed by its weighted ones."""
    entries = tl.where(at < n_full, row.start + at, row.last - (at - n_full))
    return tl.load(indices_ptr + entries, exist if MASKED else at < n_full, blocks - 1)


@kernel(triton.jit, pdl=True)
def promoted_sol_tiles_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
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
) -> None:
    """Resume the softmax of each work tile that has a cutoff, over its promoted tiles, at "full".

    Those can be listed blocks, and tiles of means. Grid: one program for each of the `programs`
    work tiles, or fewer if PERSISTENT.
    The tensors are those of `sol_kernel`, but k and v are the caller's.
    """
    pdl_wait()
    grid = first_head, kv_heads, group, queries, keys, first_row, row_count, head_tiles
    own, end, step = work_tiles_to_check(promoted_ptr, ANY_TILES, programs, PERSISTENT)
    blocks = tl.cdiv(keys, BLOCK)
    for program in tl.range(own, end, step, disable_licm=True):
        work, row = locate_program(program, *grid, BLOCK_M)
        cutoff = lowest_flag(flags_of(promoted_ptr, work, queries), BLOCK_M)
        if cutoff > 0:
            local_kv, entries_ptr = work.calibration, tile_entries_ptr + work.storage_tile
            by_position: tl.constexpr = q_order_ptr is None
            order_ptr = (
                None
                if by_position
                else order_of(q_order_ptr, work.local_head, queries) + work.token
            )
            q_rows = query_rows(q_ptr, q_strides, work, by_position)
            out = query_rows(out_ptr, out_strides, work, by_position)
            rows = q_rows, work.remaining, scale
            k_centre_ptr = calibration_of(calibration_ptr, local_kv, FMT) + K_CENTRE * FMT.width
            q = load_queries(*rows, k_centre_ptr, None, FMT, BLOCK_M, order_ptr)
            earlier = load_output(out, work.remaining, FMT, BLOCK_M, order_ptr)
            acc, softmax = resume(
                sums_of(sums_ptr, work, queries), work.remaining, earlier, q.centre_logit, FMT
            )

            before_blocks = softmax
            masked: tl.constexpr = key_bias_ptr is not None
            key_order_ptr = None if by_position else order_of(k_order_ptr, local_kv, keys)
            k_rows, v_rows = kv_matrices(
                k_ptr, v_ptr, k_strides, v_strides, work.kv_head, kv_heads, 0
            )
            exact = PlainKeys(k_rows, v_rows, key_order_ptr)
            weights_ptr = order_of(key_bias_ptr, local_kv, keys) if masked else None
            live_ptr = order_of(rel_weights_ptr, local_kv, keys) if masked else None
            n_full = tl.load(counts_ptr + row.index)
            count = n_full + tl.load(weighted_counts_ptr + row.index)
            for place in range(0, count, _AT_ONCE):
                at = place + tl.arange(0, _AT_ONCE)
                listed = _listed(indices_ptr, row, n_full, at, at < count, blocks, masked)
                promoted, found = promoted_among(entries_ptr, listed, at < count, cutoff)
                block = -1
                for _step in range(found):
                    block = tile_after(promoted, block)
                    for first in tl.range(
                        block * BLOCK, (block + 1) * BLOCK, BLOCK_N, disable_licm=True
                    ):
                        scores, v = score_weighted(
                            q, exact, weights_ptr, live_ptr, first, keys, FMT, BLOCK_N
                        )
                        acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY=False)

            before_means = softmax
            if summary_bias_ptr is not None:
                centre_ptr = means_centre_ptr + local_kv.to(tl.int64) * FMT.block_d
                k_means, v_means = mean_matrices(k_means_ptr, v_means_ptr, local_kv, blocks, FMT)
                means = PlainKeys(k_means, v_means, order_ptr=None)
                bias_ptr = summary_bias_ptr + row.start
                for tile in range(blocks, head_tiles):
                    if tl.load(entries_ptr + tile) > cutoff:
                        # Loaded again here, so that RDNA3 need not hold two copies of Q.
                        centred = load_queries(*rows, centre_ptr, None, FMT, BLOCK_M, order_ptr)
                        start = (tile - blocks) * BLOCK
                        for first in tl.range(start, start + BLOCK, BLOCK_N, disable_licm=True):
                            scores, v = score_means(
                                centred, means, bias_ptr, first, blocks, FMT, BLOCK_N
                            )
                            acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY=False)

            if summary_shares_ptr is not None:
                shares = summary_shares_ptr + row.index.to(tl.int64) * BLOCK + work.token % BLOCK
                shares += tl.arange(0, BLOCK_M)
                share = tl.load(shares) * earlier_share(before_blocks, before_means)
                tl.store(shares, 1 - (1 - share) * earlier_share(before_means, softmax))
            store_output(out, work.remaining, acc, softmax.row_sum, None, FMT, order_ptr)
