"""Sage's Gluon kernel for Hopper, with TMA loads and wgmma. Its main loops are in sm90/.

With BLOCK_M = 64 a program is one warpgroup, which issues its own TMA loads. With 128 it is
warp-specialised: two consumer warpgroups share the K and V that a producer warp loads.
"""

from typing import NamedTuple

from torchattn_ops.common.device import sm90, sm90_8bit
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ALL_TILES,
    LEAST_CUTOFF,
    flag_for,
    flags_of,
    highest_entry,
    set_flags,
    store_sums,
    sums_of,
)
from torchattn_ops.common.device.queries import Queries, WorkTile, with_cutoff
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.device.softmax import log_sum_exp
from torchattn_ops.common.device.visibility import KeyRange, stored_tiles
from torchattn_ops.common.quantise.calibration import calibration_of
from torchattn_ops.core._compat.gluon import barrier, gl, gluon, mbarrier
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.key_mask import key_bias_of, mask_blocks_up_to
from torchattn_ops.ops.dense.program import locate_program, store_lse
from torchattn_ops.ops.dense.sm90.mainloop_8bit import attend_8bit, overlaps_wgmmas
from torchattn_ops.ops.dense.sm90.mainloop_16bit import attend_16bit, is_out_of_range
from torchattn_ops.ops.dense.sm90.pipeline import (
    KVPipeline,
    Schedule,
    count_iterations,
    load_stage,
    producer_loop,
)

_ENTRIES_AT_ONCE = gl.constexpr(128)  # more loads would hold up Q's, which a short call notices
# An OR over the 288 threads of two consumers and the producer, on a barrier that Triton leaves
# free.
_ANY = gl.constexpr(
    """{
    .reg .pred mine, any;
    setp.ne.u32 mine, $1, 0;
    bar.red.or.pred any, 15, 288, mine;
    selp.u32 $0, 1, 0, any;
    }"""
)


class _Params(NamedTuple):
    """The kernel's arguments that the consumers need."""

    q_ptr: gl.tensor
    calibration_ptr: gl.tensor
    promoted_ptr: gl.tensor
    sums_ptr: gl.tensor
    out_ptr: gl.tensor
    lse_ptr: gl.tensor
    q_strides: Strides
    out_strides: Strides
    scale: gl.tensor
    promote_above: gl.tensor
    queries: gl.tensor


class _Sources(NamedTuple):
    """The kernel's arguments that go into the `Schedule`."""

    entries_ptr: gl.tensor
    key_bias_ptr: gl.tensor
    mask_table_ptr: gl.tensor
    kv_heads: gl.tensor
    keys: gl.tensor


@gluon.jit
def _any_in_program(vote: gl.tensor) -> gl.tensor:
    """Return whether any partition voted true. All three must call it."""
    return gl.inline_asm_elementwise(_ANY, "=r,r", [vote.to(gl.int32)], gl.int32, False, 1) != 0


@gluon.jit
def _attend_and_store(
    q: Queries,
    params: _Params,
    kv: KVPipeline,
    ones: gl.tensor,
    work: WorkTile,
    schedule: Schedule,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
) -> None:
    """Run a consumer's main loop and epilogue."""
    block_m: gl.constexpr = 64 if kv.empty_barriers is None else 128
    # Only a plain causal diagonal lies within one tile, and leaves each query a key.
    is_plain: gl.constexpr = VISIBILITY.left is None and not (
        VISIBILITY.right or VISIBILITY.lower_right
    )
    is_irregular: gl.constexpr = schedule.mask_blocks is not None or not is_plain
    has_wide_diagonal: gl.constexpr = VISIBILITY.right is not None and FMT.tile < block_m
    many_partial: gl.constexpr = is_irregular or has_wide_diagonal
    if not FMT.weights_8bit:
        chunks, row_sum, softmax = attend_16bit(q, kv, schedule, FMT, VISIBILITY, many_partial)
    else:
        chunks, row_sum, softmax = attend_8bit(
            q, kv, ones, schedule, FMT, VISIBILITY, params.lse_ptr is not None, many_partial
        )

    sm90.store_output(
        params.out_ptr,
        params.out_strides,
        work,
        chunks,
        row_sum,
        params.calibration_ptr,
        FMT,
        MAY_BE_EMPTY=is_irregular or not FMT.quantised,
    )
    rows = sm90.score_rows(FMT)
    if FMT.fixed_reference:
        is_lost = is_out_of_range(row_sum, schedule) & (rows < work.remaining)
        if gl.max(is_lost.to(gl.int32), 0) != 0:  # discard the result, and promote every tile
            flags = flags_of(params.promoted_ptr, work, params.queries)
            set_flags(flags, sm90.flag_rows(), gl.to_tensor(LEAST_CUTOFF))
            softmax = sm90.init_softmax(FMT)
    if FMT.quantised:
        store_sums(
            sums_of(params.sums_ptr, work, params.queries), rows, work.remaining, softmax, FMT
        )
    if params.lse_ptr is not None:
        lse = log_sum_exp(softmax, FMT.p_offset) + q.centre_logit
        store_lse(params.lse_ptr, work, params.queries, rows, lse)


@gluon.jit
def _consumer(
    params: _Params,
    kv: KVPipeline,
    ones: gl.tensor,
    work: WorkTile,
    schedule: Schedule,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """Run one consumer warpgroup, for the program's 64 queries from FIRST on.

    Returns one value, on which both consumers agree: whether the queries are promoted.
    """
    pipe = kv.pipe
    warp_specialised: gl.constexpr = kv.empty_barriers is not None
    work = WorkTile(
        work.head,
        work.heads,
        work.local_head,
        work.kv_head,
        work.token + FIRST,
        work.remaining - FIRST,
        work.storage_tile,
        work.calibration,
    )
    # Shift the diagonal for this warpgroup. The tile bounds remain the program's.
    seen = schedule.seen
    shifted = KeyRange(seen.start, seen.lowest + FIRST, seen.highest + FIRST, *seen[3:])
    schedule = Schedule(shifted, *schedule[1:])
    rows = sm90.read_queries(params.q_ptr, params.q_strides, work, FMT)
    if not warp_specialised:
        for iteration in gl.static_range(gl.constexpr(pipe.k.shape[0] - 1)):
            load_stage(pipe, schedule, gl.to_tensor(iteration), FMT)
    if FMT.quantised:  # the entries load while Q is on its way
        first_tile, tiles = stored_tiles(seen, FMT.tile, FMT.tile)
        entries = schedule.entries_ptr + first_tile, tiles, sm90.entry_offsets(_ENTRIES_AT_ONCE)
        highest = highest_entry(*entries)
    q = sm90.queries_to_shared(rows, params.scale, params.calibration_ptr, FMT)
    if FMT.quantised:
        q = with_cutoff(q, work.remaining, params.promote_above)
        flag = flag_for(q.cutoff, highest, *entries)
        if warp_specialised:
            flag = gl.where(_any_in_program(flag == ALL_TILES), ALL_TILES, flag)
        flags = flags_of(params.promoted_ptr, work, params.queries)
        is_promoted = set_flags(flags, sm90.flag_rows(), flag)
        if not is_promoted:
            _attend_and_store(q, params, kv, ones, work, schedule, FMT, VISIBILITY)
        elif not warp_specialised:
            sm90.drain(pipe, schedule.iterations + schedule.lag, pipe.k.shape[0] - 1)
    else:
        _attend_and_store(q, params, kv, ones, work, schedule, FMT, VISIBILITY)
        is_promoted = gl.to_tensor(False)
    return (is_promoted,)


@gluon.jit
def _producer(kv: KVPipeline, schedule: Schedule, FMT: gl.constexpr) -> None:
    """Run the producer warp: load every stage, and go on unless the queries are promoted."""
    stages: gl.constexpr = kv.pipe.k.shape[0]
    for iteration in range(stages):
        load_stage(kv.pipe, schedule, iteration, FMT)
    if FMT.quantised and _any_in_program(gl.to_tensor(0)):
        sm90.drain(kv.pipe, schedule.iterations + schedule.lag, stages)
    else:
        producer_loop(kv, schedule, FMT)


@gluon.jit
def _run_program(
    params: _Params,
    sources: _Sources,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    work: WorkTile,
    seen: KeyRange,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
) -> gl.tensor:
    """Set up the pipeline, and attend for a work tile. Returns whether its queries are promoted."""
    if sources.mask_table_ptr is None:
        mask_blocks: gl.constexpr = None
        key_bias_ptr: gl.constexpr = None
    else:
        mask_blocks = mask_blocks_up_to(sources.mask_table_ptr, work.head, sources.keys, seen.end)
        key_bias_ptr = key_bias_of(sources.key_bias_ptr, work.head, sources.keys)
    iterations, n_partial = count_iterations(seen, mask_blocks, FMT)
    schedule = Schedule(
        seen=seen,
        iterations=iterations,
        n_partial=n_partial,
        n_full=None if VISIBILITY.left is None else iterations - n_partial,
        lag=0 if FMT.weights_8bit and not overlaps_wgmmas(FMT, BLOCK_M > 64) else 1,
        storage_tile=work.storage_tile.to(gl.int32),
        entries_ptr=sources.entries_ptr + work.storage_tile if FMT.quantised else None,
        batch=work.kv_head // sources.kv_heads,
        kv_head=work.kv_head % sources.kv_heads,
        key_bias_ptr=key_bias_ptr,
        mask_blocks=mask_blocks,
    )
    pipe = sm90.make_pipeline(k_desc, v_desc, STAGES)
    if FMT.weights_8bit:
        ones = sm90_8bit.make_ones(pipe)
    else:
        ones: gl.constexpr = None  # type: ignore[no-redef]
    if BLOCK_M == 64:
        kv = KVPipeline(pipe=pipe, empty_barriers=None)
        (is_promoted,) = _consumer(params, kv, ones, work, schedule, FMT, VISIBILITY, 0)
    else:
        empty_barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for stage in gl.static_range(STAGES):
            mbarrier.init(empty_barriers.index(stage), count=2)
        kv = KVPipeline(pipe=pipe, empty_barriers=empty_barriers)
        (is_promoted,) = gl.warp_specialize(
            [
                (_consumer, (params, kv, ones, work, schedule, FMT, VISIBILITY, 0)),
                (_consumer, (params, kv, ones, work, schedule, FMT, VISIBILITY, 64)),
                (_producer, (kv, schedule, FMT)),
            ],
            [4, 1],
            [240, 24],  # registers of each thread; the first consumer is left 240 too
        )
    if FMT.quantised and is_promoted:  # another pipeline may take this shared memory
        barrier()
        for stage in gl.static_range(STAGES):
            mbarrier.invalidate(pipe.full_barriers.index(stage))
            if BLOCK_M > 64:
                mbarrier.invalidate(empty_barriers.index(stage))
        barrier()
    return is_promoted


@kernel(gluon.jit, pdl=True)
def sage_hopper_kernel(
    q_ptr: gl.tensor,
    tile_entries_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    key_bias_ptr: gl.tensor,
    mask_table_ptr: gl.tensor,
    cu_q_ptr: gl.tensor,
    cu_k_ptr: gl.tensor,
    promoted_ptr: gl.tensor,
    sums_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,
    k_desc: gl.tensor,
    v_desc: gl.tensor,
    plain_k_desc: gl.tensor,
    plain_v_desc: gl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    scale: gl.tensor,
    promote_above: gl.tensor,
    first_head: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    sequences: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    head_tiles: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    FMT: gl.constexpr,
    VISIBILITY: gl.constexpr,
    BLOCK_M: gl.constexpr,
    STAGES: gl.constexpr,
    PLAIN_FMT: gl.constexpr,
    PLAIN_STAGES: gl.constexpr,
) -> None:
    """Compute `out = softmax(scale * q @ k.T + key_bias) @ v`, and optionally its LSE.

    Grid: one program for each BLOCK_M queries of each query head of the pass. The tensors are those
    of `sage_kernel`, except that k and v come as TMA descriptors, and that the only mask is a key
    mask: key_bias, fp32 [B * H, keys padded to MASK_BLOCK], with its mask_table.

    With a PLAIN_FMT, a program whose queries are promoted starts again at "full", on the caller's
    plain_k and plain_v. A later launch would leave most SMs idle while its few programs ran.

    A program whose queries all stand before the first key writes nothing, so the plan clears the
    results first wherever there may be one.
    """
    pdl_wait()
    sizes = first_head, kv_heads, group, sequences, queries, keys, head_tiles, left, right
    work, seen = locate_program(
        gl.program_id(0), cu_q_ptr, cu_k_ptr, *sizes, FMT, VISIBILITY, BLOCK_M, FMT.tile
    )
    if (work.remaining <= 0) | (seen.end <= 0):
        return
    if FMT.quantised:
        if BLOCK_M > 64:
            sm90.prefetch_queries(q_ptr, q_strides, work, FMT)
        calibration_ptr = calibration_of(calibration_ptr, work.calibration, FMT)
    params = _Params(
        q_ptr, calibration_ptr, promoted_ptr, sums_ptr, out_ptr, lse_ptr, q_strides, out_strides,
        scale, promote_above, queries,
    )  # fmt: skip
    sources = _Sources(tile_entries_ptr, key_bias_ptr, mask_table_ptr, kv_heads, keys)
    is_promoted = _run_program(
        params, sources, k_desc, v_desc, work, seen, FMT, VISIBILITY, BLOCK_M, STAGES
    )
    if PLAIN_FMT is not None and is_promoted:
        program = sm90.fresh_program_id()
        work, seen = locate_program(
            program, cu_q_ptr, cu_k_ptr, *sizes, PLAIN_FMT, VISIBILITY, BLOCK_M, PLAIN_FMT.tile
        )
        plain = plain_k_desc, plain_v_desc, work, seen
        _run_program(params, sources, *plain, PLAIN_FMT, VISIBILITY, BLOCK_M, PLAIN_STAGES)
