"""Sage's portable Triton kernel, which runs on every GPU. forward_sm90.py has Hopper's own."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.int8 import softmax_step_int8
from torchattn_ops.common.device.keys import (
    PlainKeys,
    accumulate,
    kv_matrices,
    quantised_keys,
    score_tile,
)
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import (
    ALL_TILES,
    flags_of,
    lowest_flag,
    promote,
    store_sums,
    sums_of,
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
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    addresses,
    offset_by,
)
from torchattn_ops.common.device.softmax import (
    Softmax,
    empty_softmax,
    log_sum_exp,
    read_mask,
    with_bias,
    with_cap,
    with_mask,
)
from torchattn_ops.common.device.visibility import (
    KeyRange,
    partial_tile_at,
    partial_tiles,
    stored_tiles,
    visible,
)
from torchattn_ops.common.quantise.calibration import K_CENTRE, calibration_of
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.dense.key_mask import (
    MASK_BLOCK,
    MaskBlocks,
    mask_block_at,
    mask_blocks_up_to,
    scheduled_keys,
)
from torchattn_ops.ops.dense.program import locate_program, store_lse


class Mask(NamedTuple):
    """A work tile's rows of `attn_mask`."""

    matrix: Matrix  # [queries, keys], from the tile's first query on
    rows: tl.tensor  # the row that each query reads, or one row for them all
    live_ptr: tl.tensor  # for each key, whether some query sees it


@triton.jit
def _key_at(
    mask_blocks: MaskBlocks,
    offset: tl.tensor,
    BLOCK_N: tl.constexpr,
    FMT: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tensor:
    """Return the first key of the iteration that is `offset` keys into the schedule.

    Without `mask_blocks`, the schedule is the keys in their order.
    """
    if mask_blocks is not None:
        offset = tl.cast(offset, tl.int32)  # the interpreter's loops give Python's ints
        block = mask_block_at(mask_blocks, offset, FULL)
        offset = (
            uniform(block) if FMT.rdna else block
        ) * MASK_BLOCK + offset % MASK_BLOCK // BLOCK_N * BLOCK_N
    return offset


@triton.jit
def attend_tile(
    acc: tl.tensor,
    softmax: Softmax,
    unrounded: tl.tensor,
    queries: Queries,
    source: tl.tuple,
    value_scales_ptr: tl.tensor,
    mask: Mask,
    seen: KeyRange,
    first: tl.tensor,
    softcap: tl.tensor,
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
    UNROUNDED: tl.constexpr,
    FULL: tl.constexpr,
) -> tl.tuple:
    """Run one iteration, over the BLOCK_N keys from `first` on. `mask` and `softcap` may be None.

    A FULL tile needs no bounds or diagonal. With UNROUNDED, `unrounded` is kept as the row sum of
    the weights before they are rounded to INT8.
    """
    columns = tl.arange(0, BLOCK_N)
    if mask is not None:
        # Loaded after the dot, the mask would impose its layout on the whole softmax.
        tile = offset_by(mask.matrix, tl.cast(first, tl.int64) * mask.matrix.channel_stride)
        existing = columns if FULL else tl.minimum(columns, seen.end - 1 - first)
        entries = tl.load(addresses(tile, mask.rows, existing, FMT.use_int64))
    scores, v = score_tile(
        queries,
        source,
        first,
        FMT,
        BLOCK_N,
        end=None if FULL else seen.end,
        live_ptr=None if mask is None else mask.live_ptr,
    )
    if softcap is not None:
        scores = with_cap(scores, queries.centre_logit if FMT.quantised else None, softcap)
    if mask is not None:
        is_visible, bias = read_mask(entries)
        scores = with_mask(
            scores if entries.dtype.is_int() else with_bias(scores, bias), is_visible
        )
    if not FULL:
        rows = tl.arange(0, acc.shape[0])
        scores = with_mask(scores, visible(seen, rows, first + columns, VISIBILITY))
    if UNROUNDED:  # the compiler shares all but the sum with `accumulate`
        before = Softmax(row_sum=unrounded, reference=softmax.reference, row_max=softmax.row_max)
        unrounded = softmax_step_int8(before, scores, FMT)[2].row_sum
    acc, softmax = accumulate(acc, softmax, scores, v, FMT, LAZY, value_scales_ptr, first)
    return acc, softmax, unrounded


@triton.jit
def mask_of(
    mask_ptr: tl.tensor,
    strides: Strides,
    live_ptr: tl.tensor,
    work: WorkTile,
    keys: tl.tensor,
    ROWS: tl.constexpr,
) -> Mask:
    """Return a work tile's `Mask`, which has BLOCK_M rows, or one for a key mask."""
    rows = tl.arange(0, ROWS)
    return Mask(
        matrix=query_rows(mask_ptr, strides, work),
        rows=tl.minimum(rows, work.remaining - 1) if ROWS > 1 else rows,
        live_ptr=live_ptr + work.kv_head.to(tl.int64) * keys,
    )


@kernel(triton.jit, pdl=True)
def sage_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    live_ptr: tl.tensor,
    mask_table_ptr: tl.tensor,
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
    promote_above: tl.tensor,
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
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAZY: tl.constexpr,
) -> None:
    """Compute `out = softmax(cap(scale * q @ k.T) + mask) @ v`, and optionally its LSE.

    Grid: one program for each work tile, which is BLOCK_M queries of one query head of the pass.
    Under GQA, `group` query heads share a KV head. A program loops over its full tiles of BLOCK_N
    keys, and then over the partial ones.

    - q, out: [B, H, queries, D]; lse: fp32 [B, H, queries] or None.
    - k, v, tile_entries, value_scales and calibration: as `quantise_kernel` wrote them. At
      "full", k and v are the caller's [B, kv_heads, keys, D].
    - mask: [B, H, queries, keys], and live: [B * kv_heads, keys], zero where no query sees a key;
      or None. If all queries share one row of the mask, mask_table is as in key_mask.py.
    - cu_q, cu_k: `cu_seqlens` of packed sequences, or None.
    - left, right: the sides that VISIBILITY leaves to the launch, or None. softcap may be None.
    - promoted and sums: see common/device/promotion.py. Given the flags, a launch at "full" attends
      only for the promoted queries.
    """
    pdl_wait()
    grid = cu_q_ptr, cu_k_ptr, first_head, kv_heads, group, sequences, queries, keys, head_tiles
    work, seen = locate_program(
        tl.program_id(0), *grid, left, right, FMT, VISIBILITY, BLOCK_M, BLOCK_N
    )
    if work.remaining <= 0:
        return
    if promoted_ptr is not None and not FMT.quantised:  # noqa: SIM102 (constexpr)
        if lowest_flag(flags_of(promoted_ptr, work, queries), BLOCK_M) != ALL_TILES:
            return
    masks_all: tl.constexpr = mask_ptr is not None and mask_table_ptr is None
    rows = tl.arange(0, BLOCK_M)
    if FMT.quantised:
        calibration_ptr = calibration_of(calibration_ptr, work.calibration, FMT)
        if value_scales_ptr is not None:
            value_scales_ptr += work.storage_tile.to(tl.int64) * FMT.tile
    if mask_ptr is None:
        mask: tl.constexpr = None
    else:
        mask = mask_of(mask_ptr, mask_strides, live_ptr, work, keys, BLOCK_M if masks_all else 1)

    q = load_queries(
        query_rows(q_ptr, q_strides, work),
        work.remaining,
        scale,
        calibration_ptr + K_CENTRE * FMT.width if FMT.quantised else None,
        calibration_ptr,
        FMT,
        BLOCK_M,
    )
    if FMT.quantised:
        first_stored, tiles = stored_tiles(seen, BLOCK_N, FMT.tile)
        entries_ptr = tile_entries_ptr + work.storage_tile + first_stored
        q = with_cutoff(q, work.remaining, promote_above)
        if promote(flags_of(promoted_ptr, work, queries), q.cutoff, entries_ptr, tiles, BLOCK_M):
            return
        source = quantised_keys(k_ptr, v_ptr, tile_entries_ptr, work.storage_tile, FMT)
    else:
        k, v = kv_matrices(k_ptr, v_ptr, k_strides, v_strides, work.kv_head, kv_heads, seen.start)
        source = PlainKeys(k, v, order_ptr=None)
    block_dv: tl.constexpr = FMT.block_dv
    softmax = empty_softmax(tl.zeros([BLOCK_M], tl.float32))
    acc = tl.zeros([BLOCK_M, block_dv], tl.float32)
    is_int8: tl.constexpr = v_ptr.dtype.element_ty.is_int8()
    # Beside one large weight, a tile's rounded INT8 weights can add up to as much as a fifth too
    # little, so the LSE needs the unrounded sum.
    needs_unrounded: tl.constexpr = is_int8 and not FMT.scaled_values and lse_ptr is not None
    unrounded = softmax.row_sum
    if mask_table_ptr is None:
        mask_blocks: tl.constexpr = None
        full_end, length = seen.end_of_full_tiles * BLOCK_N, seen.end
        partial_start = partial_tiles(seen, BLOCK_N)
    else:
        mask_blocks = mask_blocks_up_to(mask_table_ptr, work.head, keys, seen.end)
        full_end, length = mask_blocks.n_full * MASK_BLOCK, scheduled_keys(mask_blocks, seen.end)
        partial_start = full_end
    for offset in range(seen.first_full_tile * BLOCK_N, full_end, BLOCK_N):
        acc, softmax, unrounded = attend_tile(
            acc, softmax, unrounded, q, source, value_scales_ptr, mask if masks_all else None,
            seen, _key_at(mask_blocks, offset, BLOCK_N, FMT, FULL=True), softcap, FMT, VISIBILITY,
            BLOCK_N, LAZY, UNROUNDED=needs_unrounded, FULL=True,
        )  # fmt: skip
    # The partial tiles are narrower on RDNA, where BLOCK_N keys would set the kernel's register
    # count and cost it occupancy.
    rdna_n: tl.constexpr = 16 if is_int8 else 32 if LAZY or mask_table_ptr is not None else BLOCK_N
    partial_n: tl.constexpr = rdna_n if rdna_n < BLOCK_N and FMT.rdna else BLOCK_N
    for offset in tl.range(partial_start, length, partial_n, num_stages=1):
        first = _key_at(mask_blocks, offset, partial_n, FMT, FULL=False)
        acc, softmax, unrounded = attend_tile(
            acc, softmax, unrounded, q, source, value_scales_ptr, mask, seen,
            partial_tile_at(seen, first, VISIBILITY, BLOCK_N), softcap, FMT, VISIBILITY, partial_n,
            LAZY, UNROUNDED=needs_unrounded, FULL=False,
        )  # fmt: skip

    out = query_rows(out_ptr, out_strides, work)
    store_output(out, work.remaining, acc, softmax.row_sum, calibration_ptr, FMT)
    if needs_unrounded:
        softmax = Softmax(row_sum=unrounded, reference=softmax.reference, row_max=softmax.row_max)
    if FMT.quantised:
        if FMT.rdna:  # this gather moves nothing, but shortens the main loop on Triton 3.8
            rows = tl.gather(rows, rows, 0)
        store_sums(sums_of(sums_ptr, work, queries), rows, work.remaining, softmax, FMT)
    if lse_ptr is not None:
        lse = log_sum_exp(softmax, FMT.p_offset)
        store_lse(lse_ptr, work, queries, rows, lse + q.centre_logit if softcap is None else lse)
