"""One kernel that measures, calibrates and quantises, for calls so short that launches dominate.

It calls the three kernels' own code, and gives the same bits. One program does a head's work in
turn, so on the GPU it takes longer than they do. That is hidden behind the host's time only for a
few heads of at most one chunk of tokens.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.rows import Strides
from torchattn_ops.common.device.visibility import key_end
from torchattn_ops.common.quantise.rounding import quantise_kernel
from torchattn_ops.common.quantise.statistics import calibrate_kernel, measure_kernel
from torchattn_ops.core.launch import kernel

_measure, _calibrate = measure_kernel.jitted, calibrate_kernel.jitted
_quantise = quantise_kernel.jitted


@kernel(triton.jit, pdl=True)
def fused_prepare_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    q_order_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    means_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    q_strides: Strides,
    k_strides: Strides,
    v_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    chunks: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    head_tiles: tl.tensor,
    second_copy: tl.tensor,
    smooth_k: tl.tensor,
    FMT: tl.constexpr,
    VISIBILITY: tl.constexpr,
    MASKED: tl.constexpr,
    Q_MEANS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Do the work of `measure_kernel`, `calibrate_kernel` and `quantise_kernel` in one launch.

    Grid: one program for each KV head of an unpacked call, which runs that head's programs of the
    three kernels in turn. The tensors and the formulas are theirs.
    """
    pdl_wait()
    head, seen = tl.program_id(0), key_end(queries, keys, VISIBILITY)
    sizes = sequences, queries, keys
    for role in tl.static_range(3):  # Q, K and V
        _measure(
            q_ptr, k_ptr, v_ptr, live_ptr, rel_weights_ptr, q_order_ptr, sources_ptr, None, None,
            None, partials_ptr, means_ptr, q_strides, k_strides, v_strides, first_head, kv_heads,
            group, *sizes, chunks, role, FMT, VISIBILITY, Q_MEANS, SAMPLES,
        )  # fmt: skip
    tl.debug_barrier()
    _calibrate(
        partials_ptr, None, None, calibration_ptr, promoted_ptr, *sizes, chunks, smooth_k, FMT,
        VISIBILITY, SAMPLES, SLICE=FMT.width, CHUNKS_AT_ONCE=1,
    )  # fmt: skip
    tl.debug_barrier()
    for tile in tl.range(tl.cdiv(seen, FMT.tile), num_stages=1):
        _quantise(
            k_ptr, v_ptr, live_ptr, rel_weights_ptr, k_order_ptr, None, None, calibration_ptr,
            k_out_ptr, v_out_ptr, tile_scales_ptr, key_scales_ptr, value_scales_ptr, k_means_ptr,
            v_means_ptr, k_strides, v_strides, first_head, kv_heads, *sizes, tiles, first_tile,
            head_tiles, second_copy, head * tiles + tile, FMT, VISIBILITY, MASKED, SAMPLES,
        )  # fmt: skip
