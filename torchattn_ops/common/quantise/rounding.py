"""The kernel that rounds K to INT8, and V to INT8, FP8, fp16 or bf16.

For each KV head, K is stored as [keys, block_d] and V as [keys / tile, block_dv, tile], so that
both dots read along their inner dimension. Hidden keys and rows past a sequence's end hold
finite values, to which the attention kernels give no weight.

K has a scale for each tile, which costs the main loop nothing. V has one for each channel, and with
a `value_scales_ptr` one more for each key. Each tile's entry says how well it came out, so that the
attention kernel can promote it; see device/promotion.py.

Q is not stored: each attention program rounds its own rows.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    TINY,
    dot,
    fp8_byte,
    int8_scale,
    key_at_operand_position,
    round_int8,
    row_absmax_bits,
    to_fp32,
)
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.promotion import tile_entry, tile_noise
from torchattn_ops.common.device.rows import (
    Matrix,
    Strides,
    head_matrix,
    live_rows,
    load_rows,
    tokens_at,
)
from torchattn_ops.common.device.sequences import Sequence, sequence_bounds, sequence_of_slot
from torchattn_ops.common.promotion import SINK_FACTOR
from torchattn_ops.common.quantise.calibration import (
    K_CENTRE,
    K_FACTOR,
    V_CENTRE,
    V_FACTOR,
    V_LEAST,
    V_SCALE,
    calibration_of,
    load_calibration,
    rows_fit,
)
from torchattn_ops.common.quantise.rotation import rotate
from torchattn_ops.common.quantise.statistics import calibrate
from torchattn_ops.core.launch import kernel

# The most chunks for which `quantise_kernel` calibrates. A sum of two numbers does not depend on
# how the threads share them, so the table has the bits that `calibrate_kernel` would give it.
FUSED_CHUNKS = tl.constexpr(2)
_SINK_FACTOR = tl.constexpr(SINK_FACTOR)


@triton.jit
def _read(
    matrix: Matrix,
    seq: Sequence,
    rows: tl.tensor,
    keys: tl.tensor,
    live_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    order_ptr: tl.tensor,
    dim: tl.constexpr,
    block_d: tl.constexpr,
) -> tl.tuple:
    """Load some rows of a sequence, and return also which of them count.

    Without a mask, the rows past the end repeat the last one, which spares a select for each entry.
    """
    if live_ptr is None:
        tokens = tokens_at(order_ptr, seq.start + tl.minimum(rows, seq.length - 1), keys)
        x = load_rows(matrix, tokens, None, tl.arange(0, block_d), dim)
        wanted = tl.full(rows.shape, 1, tl.int1)
    else:
        wanted = live_rows(rows, seq.length, live_ptr)
        tokens = tokens_at(order_ptr, seq.start + rows, keys)
        # A sparse op reads hidden rows too, so that the load need not wait for the weights.
        read = wanted if rel_weights_ptr is None else rows < keys
        x = load_rows(matrix, tokens, read, tl.arange(0, block_d), dim)
    return x, wanted


@triton.jit
def _store_mean(
    means_ptr: tl.tensor, block: tl.tensor, x: tl.tensor, rows: tl.tensor, left: tl.tensor
) -> None:
    """Store the mean of a block whose keys weigh alike.

    `rows` are the places of `x` in the block, and `left` counts the keys from its first on.
    """
    if means_ptr is not None:
        # The sum is a dot, because so many threads share each channel. All its rows are equal.
        sums = dot(
            tl.where(rows < left, 1.0, 0.0)[None, :].broadcast_to(16, x.shape[0]).to(x.dtype),
            x,
            None,
        )
        mean = tl.max(sums, 0) * (1 / tl.minimum(left, x.shape[0]))
        tl.store(means_ptr + block * x.shape[1] + tl.arange(0, x.shape[1]), mean)


@triton.jit
def _calibrated(
    x: tl.tensor,
    calibration_ptr: tl.tensor,
    centre_row: tl.constexpr,
    factor_row: tl.constexpr,
    FMT: tl.constexpr,
) -> tl.tensor:
    """Return `(x - centre) * factor`, by one FMA. It moves the centre by one ulp at most."""
    channels = tl.arange(0, x.shape[1])
    factor = load_calibration(calibration_ptr, factor_row, channels, FMT)
    shift = -load_calibration(calibration_ptr, centre_row, channels, FMT) * factor
    return tl.fma(x, factor[None, :], shift[None, :])


@triton.jit
def _store_keys(
    k: tl.tensor,
    wanted: tl.tensor,
    calibration_ptr: tl.tensor,
    out_ptr: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tuple:
    """Store a tile of K in INT8, and return its scale and its noise."""
    positions, channels = tl.arange(0, FMT.tile), tl.arange(0, FMT.block_d)
    k = _calibrated(to_fp32(k), calibration_ptr, K_CENTRE, K_FACTOR, FMT)
    k = rotate(tl.where(wanted[:, None], k, 0.0), channels, KEYS=True)
    scale = (tl.max(tl.abs(k)) + TINY) * (1 / 127)
    at = positions[:, None] * FMT.block_d + channels[None, :]
    tl.store(out_ptr + at, round_int8(k * (1 / scale)))
    return scale, tile_noise(k, scale)


@triton.jit
def _keys_of_values(FMT: tl.constexpr) -> tl.tensor:
    """Return the key that is stored at each position of a tile of V."""
    positions = tl.arange(0, FMT.tile)
    return key_at_operand_position(positions) if FMT.operand_order else positions


@triton.jit
def _store_values(
    v: tl.tensor,
    wanted: tl.tensor,
    calibration_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tensor:
    """Store a tile of V, transposed, and return whether it fits its format.

    It does not if a value overflows, or if a row is far smaller than the usual one or than the
    centre. What overflows is clamped, since a weight of zero would not cancel an infinity.
    """
    positions, channels = tl.arange(0, FMT.tile), tl.arange(0, FMT.block_dv)
    given = to_fp32(v)
    v = _calibrated(given, calibration_ptr, V_CENTRE, V_FACTOR, FMT)
    unit = load_calibration(calibration_ptr, V_SCALE, channels, FMT)
    good = rows_fit(given, v, unit, load_calibration(calibration_ptr, V_LEAST, channels, FMT))
    # A scale that was rounded down to a power of two leaves values up to twice as large.
    most: tl.constexpr = (2 if FMT.fixed_reference else 1.001) * FMT.v_max
    good &= tl.max(tl.abs(v), 1) <= most
    # Were the stored values to depend on `good`, they would be transposed byte by byte.
    if not FMT.narrow_accumulator:  # NVIDIA's cast to FP8 saturates by itself
        v = tl.minimum(tl.maximum(v, -most), most)
    v = tl.where(wanted[:, None], v, 0.0)
    if scales_ptr is not None:
        scales = int8_scale(row_absmax_bits(v))
        tl.store(scales_ptr + tile * FMT.tile + _keys_of_values(FMT), scales)
        v *= (1 / scales)[:, None]
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if dtype.is_int8():
        rounded = round_int8(v)
    elif FMT.fp8_by_bits:
        size = fp8_byte(tl.abs(v) * (1 / 256))
        signed = tl.where(v < 0, size | 0x80, size)
        rounded = signed.to(tl.uint8).to(dtype, bitcast=True)
    else:
        rounded = v.to(dtype)
    out_ptr += tile * (FMT.tile * FMT.block_dv)
    tl.store(out_ptr + channels[None, :] * FMT.tile + positions[:, None], rounded)
    return tl.min((good | ~wanted).to(tl.int32), 0) != 0


@kernel(triton.jit, pdl=True)
def quantise_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    tile_entries_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    promoted_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    head_tiles: tl.tensor,
    chunks: tl.tensor,
    smooth_k: tl.tensor,
    FMT: tl.constexpr,
    STOPS: tl.constexpr,
    SINKS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Quantise K and V by their calibration.

    Grid: one program for each tile of each KV head of the pass. k and v are [B, kv_heads, T, D].
    Each head has `head_tiles` tiles of output, and this launch writes from `first_tile` on:

    - k_out = round(rotate((k - centre) / gain) / scale), int8 [tiles, tile, block_d]
    - v_out = (v - centre) / v_scale, [tiles, block_dv, tile]
    - tile_entries: int32 [tiles]; value_scales: fp32 [tiles, tile] or None
    - k_means and v_means: fp32 [heads, blocks, block_d or block_dv] or None

    With SINKS, a tile counts as noisier if it starts a sequence or follows padding.

    With `partials_ptr`, each program first calibrates its own sequence, which spares a short call
    the launch of `calibrate_kernel`. The programs of a sequence all write the same table.
    """
    pdl_wait()
    # Programs run backwards: they begin with what `measure_kernel` left in the cache, and end with
    # what the attention kernel reads first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    local_head, slot = program // tiles, program % tiles
    head = first_head + local_head
    sequence, first = sequence_of_slot(slot, cu_k_ptr, sequences, keys, FMT.tile)
    _, seq = sequence_bounds(cu_q_ptr, cu_k_ptr, sequence, queries, keys, STOPS)
    if partials_ptr is not None:
        buffers = partials_ptr, calibration_ptr, promoted_ptr
        problem, channels = local_head.to(tl.int64) * sequences + sequence, tl.arange(0, FMT.width)
        sizes = sequences, chunks, smooth_k
        calibrate(*buffers, problem, channels, seq, *sizes, FMT, SAMPLES, FUSED_CHUNKS)
        tl.debug_barrier()  # other threads read the table
    if first >= seq.length:
        return
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if rel_weights_ptr is not None:  # a sparse op's tile is a block
        live_ptr = rel_weights_ptr + local_head.to(tl.int64) * tiles * FMT.tile
    if k_order_ptr is not None:
        k_order_ptr += local_head.to(tl.int64) * tiles * FMT.tile
    calibration_ptr = calibration_of(calibration_ptr, local_head * sequences + sequence, FMT)
    tile = local_head.to(tl.int64) * head_tiles + first_tile + slot
    block = local_head.to(tl.int64) * tiles + slot
    k, k_wanted = _read(
        head_matrix(k_ptr, k_strides, head, kv_heads),
        seq,
        first + tl.arange(0, FMT.tile),
        keys,
        live_ptr,
        rel_weights_ptr,
        k_order_ptr,
        FMT.dim,
        FMT.block_d,
    )
    v, v_wanted = _read(
        head_matrix(v_ptr, v_strides, head, kv_heads),
        seq,
        first + _keys_of_values(FMT),
        keys,
        live_ptr,
        rel_weights_ptr,
        k_order_ptr,
        FMT.dim_v,
        FMT.block_dv,
    )
    _store_mean(k_means_ptr, block, k, tl.arange(0, FMT.tile), keys - first)
    k_out_ptr += tile * (FMT.tile * FMT.block_d)
    scale, noise = _store_keys(k, k_wanted, calibration_ptr, k_out_ptr, FMT)
    _store_mean(v_means_ptr, block, v, _keys_of_values(FMT), keys - first)
    fits = _store_values(v, v_wanted, calibration_ptr, v_out_ptr, value_scales_ptr, tile, FMT)
    if SINKS:
        follows_keys = first > 0
        if live_ptr is not None:
            follows_keys = tl.load(live_ptr + first - 1, first > 0, 0) != 0
        noise *= tl.where(follows_keys, 1.0, _SINK_FACTOR)
    tl.store(tile_entries_ptr + tile, tile_entry(scale, noise, fits))
