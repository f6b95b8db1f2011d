"""The sparse ops' Gluon kernel for Hopper, with TMA loads and wgmma. Its main loops are in sm90/.

A program is one warpgroup, which attends for one query block and issues its own TMA loads.
"""

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ENTRIES_AT_ONCE,
    flag_for,
    flags_of,
    highest_entry,
    set_flags,
    store_sums,
    sums_of,
)
from torchattn_ops.common.device.queries import with_cutoff
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.quantise.calibration import calibration_of
from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, FEW_KEYS, locate_program, order_of
from torchattn_ops.ops.sparse.sm90 import mainloop_8bit, mainloop_16bit
from torchattn_ops.ops.sparse.sm90.pipeline import Schedule


@kernel(gluon.jit, pdl=True)
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    tile_entries_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    q_order_ptr: gl.tensor,
    key_bias_ptr: gl.tensor,
    indices_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    weighted_counts_ptr: gl.tensor,
    summary_bias_ptr: gl.tensor,
    summary_shares_ptr: gl.tensor,
    promoted_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    out_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: gl.tensor,
    promote_above: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    first_row: gl.tensor,
    row_count: gl.tensor,
    head_tiles: gl.tensor,
    FMT: gl.constexpr,
) -> None:
    """Compute what `sol_kernel` does, for quantised K and V.

    Grid: one program for each row of the `BlockList`. The tensors are those of `sol_kernel`, except
    that k and v come as TMA descriptors.
    """
    pdl_wait()
    grid = first_head, kv_heads, group, queries, keys, first_row, row_count, head_tiles
    work, row = locate_program(gl.program_id(0), *grid, BLOCK)
    key_blocks, n_full = gl.cdiv(keys, BLOCK), gl.load(counts_ptr + row.index)
    mean_tiles = 0 if summary_bias_ptr is None else gl.cdiv(key_blocks, BLOCK)
    if key_bias_ptr is not None:
        key_bias_ptr = order_of(key_bias_ptr, work.calibration, keys)
    if q_order_ptr is not None:
        q_order_ptr = order_of(q_order_ptr, work.local_head, queries)
    schedule = Schedule(
        indices_ptr=indices_ptr + row.start,
        summary_bias_ptr=None if summary_bias_ptr is None else summary_bias_ptr + row.start,
        key_bias_ptr=key_bias_ptr,
        last=(row.last - row.start).to(gl.int32),
        n_full=n_full,
        keys=keys,
        key_blocks=key_blocks,
        mean_tiles=mean_tiles,
        iterations=n_full + mean_tiles + gl.load(weighted_counts_ptr + row.index),
        storage_tile=work.storage_tile,
        entries_ptr=tile_entries_ptr + work.storage_tile,
    )

    in_pairs: gl.constexpr = FMT.weights_8bit
    pipe = sm90.make_pipeline(k_desc, v_desc, STAGES=2, TILES=2 if in_pairs else 1)
    first = gl.to_tensor(0)
    rows = sm90.read_queries(q_ptr, q_strides, work, FMT, q_order_ptr)
    if in_pairs:
        mainloop_8bit.load_stage(
            pipe, schedule, first, mainloop_8bit.tiles_of(schedule, first), schedule.iterations > 0
        )
    else:
        mainloop_16bit.load_stage(pipe, schedule, first)
    # The entries load while Q is on its way.
    entries = schedule.entries_ptr, head_tiles, sm90.entry_offsets(ENTRIES_AT_ONCE)
    highest = highest_entry(*entries)
    q = sm90.queries_to_shared(
        rows, scale, calibration_of(calibration_ptr, work.calibration, FMT), FMT
    )
    q, flags = with_cutoff(q, work.remaining, promote_above), flags_of(promoted_ptr, work, queries)
    is_promoted = set_flags(
        flags, sm90.flag_rows(), flag_for(q.cutoff, highest, *entries, keys > FEW_KEYS)
    )
    sm90.exit_if(is_promoted, pipe, schedule.iterations)
    if in_pairs:
        chunks, row_sum, softmax, share = mainloop_8bit.attend(
            q, pipe, schedule, FMT, summary_shares_ptr is not None
        )
    else:
        chunks, row_sum, softmax, share = mainloop_16bit.attend(q, pipe, schedule, FMT)

    work, row = locate_program(sm90.fresh_program_id(), *grid, BLOCK)
    calibration_ptr = calibration_of(calibration_ptr, work.calibration, FMT)
    if summary_shares_ptr is not None:
        gl.store(summary_shares_ptr + row.index.to(gl.int64) * BLOCK + sm90.score_rows(FMT), share)
    store_sums(sums_of(sums_ptr, work, queries), sm90.score_rows(FMT), work.remaining, softmax, FMT)
    sm90.store_output(
        out_ptr, out_strides, work, chunks, row_sum, calibration_ptr, FMT, q_order_ptr
    )
