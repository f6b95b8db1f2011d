"""The kernel that rounds K to INT8, and V to INT8, FP8, fp16 or bf16.

For each KV head, K is stored as [rows, pad] and V as [rows / tile, pad_v, tile], so that both
dots read along their inner dimension. Rows past a sequence's end, and hidden keys, hold zeros.

K has a scale for each tile, which costs the attention loop nothing. Where a query sees only part
of a tile, the keys it cannot see must not coarsen the others, so Sage's mask gets a scale for each
key. A causal call gets both, and so does a mask over keys alone: a second copy of K, `second_copy`
tiles on, serves the diagonal and the mixed spans.

V has a scale for each channel. With a `value_scales_ptr`, each key's values have one more.

Q is not stored: each attention program rounds its own rows.
"""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import (
    dot,
    finite,
    fp8_byte,
    int8_scale,
    key_in_place,
    round_int8,
    row_size_bits,
)
from torchattn_ops.common.device.pdl import pdl_wait
from torchattn_ops.common.device.rows import (
    Rows,
    Strides,
    head_rows,
    in_order,
    live_rows,
    load_rows,
)
from torchattn_ops.common.device.sequences import Span, owner_of, spans
from torchattn_ops.common.quantise.calibration import (
    K_CENTRE,
    K_FACTOR,
    OVERFLOW,
    V_CENTRE,
    V_FACTOR,
    calibration_of,
    is_sampled,
    load_calibration,
)
from torchattn_ops.core.launch import kernel


@triton.jit
def _read(
    matrix: Rows,
    span: Span,
    rows: tl.tensor,
    keys: tl.tensor,
    live_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    order_ptr: tl.tensor,
    dim: tl.constexpr,
    pad: tl.constexpr,
) -> tl.tuple:
    """Those rows of a sequence, and which of them are not hidden."""
    wanted = live_rows(rows, span.length, live_ptr)
    tokens = in_order(order_ptr, span.start + rows, keys)
    read = wanted if shares_ptr is None else rows < keys  # which spares a wait for the shares
    return load_rows(matrix, tokens, read, tl.arange(0, pad), dim), wanted


@triton.jit
def _store_mean(means_ptr: tl.tensor, block: tl.tensor, x: tl.tensor, left: tl.tensor) -> None:
    """Of a block whose keys all weigh alike. `left` counts the keys from its first on."""
    if means_ptr is not None:
        # By the matrix units, because so many threads share each channel. All the rows are alike.
        sums = dot(tl.full([16, x.shape[0]], 1.0, tl.float32).to(x.dtype), x, None)
        mean = tl.max(sums, 0) * (1 / tl.minimum(left, x.shape[0]))
        tl.store(means_ptr + block * x.shape[1] + tl.arange(0, x.shape[1]), mean)


@triton.jit
def _store_keys(
    k: tl.tensor,
    wanted: tl.tensor,
    calibration_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    tile: tl.tensor,
    second_copy: tl.tensor,
    FORM: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    places, channels = tl.arange(0, FORM.tile), tl.arange(0, FORM.pad)
    k = k.to(tl.float32) - load_calibration(calibration_ptr, K_CENTRE, channels, FORM)[None, :]
    k *= load_calibration(calibration_ptr, K_FACTOR, channels, FORM)[None, :]
    k = tl.where(wanted[:, None], k, 0.0)
    sizes = row_size_bits(k)
    at = places[:, None] * FORM.pad + channels[None, :]
    scale = int8_scale(tl.max(sizes, 0))
    tl.store(tile_scales_ptr + tile, scale)
    if not MASKED:
        tl.store(out_ptr + tile * (FORM.tile * FORM.pad) + at, round_int8(k * (1 / scale)))
    if key_scales_ptr is not None:
        scales = int8_scale(sizes)
        tl.store(key_scales_ptr + tile * FORM.tile + places, scales)
        out_ptr += (tile + second_copy) * (FORM.tile * FORM.pad)
        tl.store(out_ptr + at, round_int8(k * (1 / scales)[:, None]))


@triton.jit
def _keys_of_values(FORM: tl.constexpr) -> tl.tensor:
    """The key in each place of a tile of V."""
    places = tl.arange(0, FORM.tile)
    return key_in_place(places) if FORM.operand_order else places


@triton.jit
def _store_values(
    v: tl.tensor,
    wanted: tl.tensor,
    calibration_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tile: tl.tensor,
    may_overflow: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    places, channels = tl.arange(0, FORM.tile), tl.arange(0, FORM.pad_v)
    v = v.to(tl.float32) - load_calibration(calibration_ptr, V_CENTRE, channels, FORM)[None, :]
    v *= load_calibration(calibration_ptr, V_FACTOR, channels, FORM)[None, :]
    v = tl.where(wanted[:, None], v, 0.0)
    if may_overflow is not None:
        bits = tl.abs(v).to(tl.int32, bitcast=True)
        # A scale that was rounded down to a power of two leaves values up to twice as large.
        most: tl.constexpr = 2 * FORM.v_max if FORM.fixed_reference else FORM.v_max
        overflows = may_overflow & ~(tl.max(bits).to(tl.float32, bitcast=True) <= most)
        tl.store(calibration_ptr + OVERFLOW * FORM.width, float("nan"), overflows)
    if scales_ptr is not None:
        v = finite(v)  # the channel's scale has it, and the other channels must not
        scales = int8_scale(row_size_bits(v))
        tl.store(scales_ptr + tile * FORM.tile + _keys_of_values(FORM), scales)
        v *= (1 / scales)[:, None]
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if dtype.is_int8():
        rounded = round_int8(v)
    elif FORM.fp8_by_bits:
        size = fp8_byte(tl.abs(v) * (1 / 256))
        signed = tl.where(v < 0, size | 0x80, size)
        rounded = signed.to(tl.uint8).to(dtype, bitcast=True)
    else:
        rounded = v.to(dtype)
    out_ptr += tile * (FORM.tile * FORM.pad_v)
    tl.store(out_ptr + channels[None, :] * FORM.tile + places[:, None], rounded)


@kernel(triton.jit, pdl=True)
def quantise_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    calibration_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    tile_scales_ptr: tl.tensor,
    key_scales_ptr: tl.tensor,
    value_scales_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    v_means_ptr: tl.tensor,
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
    second_copy: tl.tensor,
    fused_program: tl.tensor,
    FORM: tl.constexpr,
    VISIBILITY: tl.constexpr,
    MASKED: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """One program for each tile of each KV head, written from `first_tile` of its `head_tiles`.

    `fused_program` is None in a launch; fused.py gives it in place of a grid.
    """
    if fused_program is None:
        pdl_wait()
        # Backwards, to begin with what measuring left in the cache and end with what is read first.
        program = tl.num_programs(0) - 1 - tl.program_id(0)
    else:
        program = fused_program
    local_head, slot = program // tiles, program % tiles
    head = first_head + local_head
    sequence, first = owner_of(slot, cu_k_ptr, sequences, keys, FORM.tile)
    _, span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, VISIBILITY)
    if fused_program is None and first >= span.length:
        return
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if shares_ptr is not None:  # a sparse op's tile is a block
        live_ptr = shares_ptr + local_head.to(tl.int64) * tiles * FORM.tile
    if k_order_ptr is not None:
        k_order_ptr += local_head.to(tl.int64) * tiles * FORM.tile
    calibration_ptr = calibration_of(calibration_ptr, local_head * sequences + sequence, FORM)
    tile = local_head.to(tl.int64) * head_tiles + first_tile + slot
    block = local_head.to(tl.int64) * tiles + slot
    k, k_wanted = _read(
        head_rows(k_ptr, k_strides, head, kv_heads), span, first + tl.arange(0, FORM.tile), keys,
        live_ptr, shares_ptr, k_order_ptr, FORM.dim, FORM.pad,
    )  # fmt: skip
    v, v_wanted = _read(
        head_rows(v_ptr, v_strides, head, kv_heads), span, first + _keys_of_values(FORM), keys,
        live_ptr, shares_ptr, k_order_ptr, FORM.dim_v, FORM.pad_v,
    )  # fmt: skip
    _store_mean(k_means_ptr, block, k, keys - first)
    _store_keys(
        k, k_wanted, calibration_ptr, k_out_ptr, tile_scales_ptr, key_scales_ptr, tile, second_copy,
        FORM, MASKED,
    )  # fmt: skip
    _store_mean(v_means_ptr, block, v, keys - first)
    _store_values(
        v, v_wanted, calibration_ptr, v_out_ptr, value_scales_ptr, tile,
        is_sampled(span.length) if SAMPLES else None, FORM,
    )  # fmt: skip
