"""The kernel that adds Sage's promoted tiles of keys to the quantised kernel's result."""

import triton
import triton.language as tl

from torchattn_ops.common.device.keys import PlainKeys, kv_matrices
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ANY_TILES,
    ENTRIES_AT_ONCE,
    flags_of,
    lowest_flag,
    promoted_among,
    resume,
    sums_of,
    tile_after,
    work_tiles_to_check,
)
from torchattn_ops.common.device.queries import load_output, load_queries, query_rows, store_output
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.device.softmax import log_sum_exp
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.forward import attend_tile, mask_of
from torchattn_ops.ops.dense.program import locate_program, store_lse


@kernel(triton.jit, pdl=True)
def promoted_sage_tiles_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    mask_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    head_tiles: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    softcap: tl.tensor,
    programs: tl.tensor,
    FMT: tl.constexpr,
    PERSISTENT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Resume the softmax of each work tile that has a cutoff, over its promoted tiles, at "full".

    Grid: one program for each of the `programs` work tiles, or fewer if PERSISTENT. The tensors are
    those of `sage_kernel`, but k and v are the caller's. FMT.tile is that of the quantised launch.
    """
    pdl_wait()
    grid = cu_q_ptr, cu_k_ptr, first_head, kv_heads, group, sequences, queries, keys, head_tiles
    own, end, step = work_tiles_to_check(promoted_ptr, ANY_TILES, programs, PERSISTENT)
    for program in tl.range(own, end, step, disable_licm=True):
        work, seen = locate_program(program, *grid, left, right, FMT, VISIBILITY, BLOCK_M, BLOCK_N)
        cutoff = lowest_flag(flags_of(promoted_ptr, work, queries), BLOCK_M)
        if (cutoff > 0) & (seen.end > 0):  # without keys, the Gluon kernel writes no flag
            centre_ptr = (
                calibration_of(calibration_ptr, work.calibration, FMT) + K_CENTRE * FMT.width
            )
            q_rows, out = query_rows(q_ptr, q_strides, work), query_rows(out_ptr, out_strides, work)
            earlier = load_output(out, work.remaining, FMT, BLOCK_M)
            q = load_queries(q_rows, work.remaining, scale, centre_ptr, None, FMT, BLOCK_M)
            sums = sums_of(sums_ptr, work, queries)
            taken = q.centre_logit if softcap is None else 0.0  # a cap has taken it back
            acc, softmax = resume(sums, work.remaining, earlier, taken, FMT)
            k, v = kv_matrices(
                k_ptr, v_ptr, k_strides, v_strides, work.kv_head, kv_heads, seen.start
            )
            source = PlainKeys(k, v, order_ptr=None)
            mask = (
                None
                if mask_ptr is None
                else mask_of(mask_ptr, mask_strides, live_ptr, work, keys, BLOCK_M)
            )
            entries_ptr, count = tile_entries_ptr + work.storage_tile, tl.cdiv(seen.end, FMT.tile)
            for first_tile in range(seen.first_tile * BLOCK_N // FMT.tile, count, ENTRIES_AT_ONCE):
                tiles = first_tile + tl.arange(0, ENTRIES_AT_ONCE)
                promoted, found = promoted_among(entries_ptr, tiles, tiles < count, cutoff)
                tile = -1
                for _step in range(found):
                    tile = tile_after(promoted, tile)
                    stop = tl.minimum((tile + 1) * FMT.tile, seen.end)
                    for first in tl.range(tile * FMT.tile, stop, BLOCK_N, disable_licm=True):
                        acc, softmax, _ = attend_tile(
                            acc, softmax, softmax.row_sum, q, source, None, mask, seen, first,
                            softcap, FMT, VISIBILITY, BLOCK_N, LAZY=False, UNROUNDED=False,
                            FULL=False,
                        )  # fmt: skip
            store_output(out, work.remaining, acc, softmax.row_sum, None, FMT)
            if lse_ptr is not None:
                lse = log_sum_exp(softmax, FMT.p_offset)
                store_lse(lse_ptr, work, queries, tl.arange(0, BLOCK_M), lse)
