"""A program is one warpgroup, which attends for one query block and fills its own ring."""

from torchattn_ops.common.device import sm90
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import SCALES_AT_ONCE, marks_of, promote
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.quantise.calibration import calibration_of
from torchattn_ops.core._compat.gluon import gl, gluon
from torchattn_ops.core.launch import kernel
from torchattn_ops.ops.sparse.program import BLOCK, locate_program, order_of
from torchattn_ops.ops.sparse.sm90 import mainloop_8bit, mainloop_16bit
from torchattn_ops.ops.sparse.sm90.pipeline import Walk


@kernel(gluon.jit, pdl=True)
def sol_hopper_kernel(
    q_ptr: gl.tensor,
    tile_scales_ptr: gl.tensor,
    calibration_ptr: gl.tensor,
    q_order_ptr: gl.tensor,
    key_bias_ptr: gl.tensor,
    indices_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    weighted_counts_ptr: gl.tensor,
    summary_bias_ptr: gl.tensor,
    summary_shares_ptr: gl.tensor,
    promoted_ptr: gl.tensor,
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
    FORM: gl.constexpr,
) -> None:
    """The tensors are as for the portable kernel."""
    pdl_wait()
    where = first_head, kv_heads, group, queries, keys, first_row, row_count, head_tiles
    place, row = locate_program(gl.program_id(0), *where, BLOCK)
    key_blocks, whole = gl.cdiv(keys, BLOCK), gl.load(counts_ptr + row.index)
    mean_tiles = 0 if summary_bias_ptr is None else gl.cdiv(key_blocks, BLOCK)
    if key_bias_ptr is not None:
        key_bias_ptr = order_of(key_bias_ptr, place.calibration, keys)
    if q_order_ptr is not None:
        q_order_ptr = order_of(q_order_ptr, row.local_head, queries)
    walk = Walk(
        indices_ptr=indices_ptr + row.start,
        summary_bias_ptr=None if summary_bias_ptr is None else summary_bias_ptr + row.start,
        key_bias_ptr=key_bias_ptr,
        last=(row.last - row.start).to(gl.int32),
        whole=whole,
        keys=keys,
        key_blocks=key_blocks,
        mean_tiles=mean_tiles,
        trips=whole + mean_tiles + gl.load(weighted_counts_ptr + row.index),
        first_tile=place.first_tile,
        tile_scales_ptr=tile_scales_ptr + place.first_tile,
    )

    in_pairs: gl.constexpr = FORM.operand_order
    ring = sm90.make_ring(k_desc, v_desc, STAGES=2, TILES=2 if in_pairs else 1)
    first = gl.to_tensor(0)
    rows = sm90.read_queries(q_ptr, q_strides, place, FORM, q_order_ptr)
    if in_pairs:
        mainloop_8bit.fill(ring, walk, first, mainloop_8bit.tiles_of(walk, first), walk.trips > 0)
    else:
        mainloop_16bit.fill(ring, walk, first)
    # While Q is on its way.
    key_scale = sm90.key_scale(walk.tile_scales_ptr, key_blocks, SCALES_AT_ONCE)
    q = sm90.share_queries(
        rows, scale, calibration_of(calibration_ptr, place.calibration, FORM), FORM
    )
    if promoted_ptr is not None:
        marks = marks_of(promoted_ptr, place, queries)
        promoted = promote(marks, sm90.marked_rows(), q.noise * key_scale, promote_above)
        sm90.leave_if(promoted, ring, walk.trips)
    if in_pairs:
        pieces, total, share = mainloop_8bit.attend(
            q, ring, walk, FORM, summary_shares_ptr is not None
        )
    else:
        pieces, total, share = mainloop_16bit.attend(q, ring, walk, FORM)

    # Found anew, from a number that the compiler does not know, so that the loops hold none of it.
    program = gl.inline_asm_elementwise("mov.u32 $0, %ctaid.x;", "=r", [], gl.int32, False, 1)
    place, row = locate_program(program, *where, BLOCK)
    calibration_ptr = calibration_of(calibration_ptr, place.calibration, FORM)
    if summary_shares_ptr is not None:
        gl.store(summary_shares_ptr + row.index.to(gl.int64) * BLOCK + sm90.score_rows(FORM), share)
    sm90.store_output(
        out_ptr, out_strides, place, pieces, total, calibration_ptr, FORM, q_order_ptr
    )
