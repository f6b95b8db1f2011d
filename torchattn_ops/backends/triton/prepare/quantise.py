"""The kernel that rounds K to INT8, and V to INT8, FP8 or fp16.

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

from ..device.calibration import GAIN, K_CENTRE, V_CENTRE, V_SCALE, calibration_of, load_calibration
from ..device.numbers import finite, fp8_byte, int8_scale, key_in_place, round_int8, row_size_bits
from ..device.rows import Strides, head_rows, in_order, live_rows, load_rows
from ..device.sequences import owner_of, spans
from ..launch import kernel


@kernel(triton.jit)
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
    FORM: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """One program for each tile of each KV head, written from `first_tile` of its `head_tiles`."""
    # Backwards, to begin with what measuring left in the cache, and end with what is read first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    local_head, slot = program // tiles, program % tiles
    head = first_head + local_head
    sequence, first = owner_of(slot, cu_k_ptr, sequences, keys, FORM.tile)
    _, span = spans(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= span.length:
        return
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    if shares_ptr is not None:  # a sparse op's tile is a block
        live_ptr = shares_ptr + local_head.to(tl.int64) * tiles * FORM.tile
    if k_order_ptr is not None:
        k_order_ptr += local_head.to(tl.int64) * tiles * FORM.tile
    calibration_ptr = calibration_of(calibration_ptr, local_head * sequences + sequence, FORM)
    tile = local_head.to(tl.int64) * head_tiles + first_tile + slot
    places = tl.arange(0, FORM.tile)
    channels, channels_v = tl.arange(0, FORM.pad), tl.arange(0, FORM.pad_v)

    wanted = live_rows(first + places, span.length, live_ptr)
    k_head = head_rows(k_ptr, k_strides, head, kv_heads)
    tokens = in_order(k_order_ptr, span.start + first + places, keys)
    # Hidden keys are zeroed below. Reading them spares a wait for the shares.
    read = wanted if shares_ptr is None else first + places < keys
    k = load_rows(k_head, tokens, read, tl.arange(0, FORM.pad), FORM.dim)
    v_keys = key_in_place(places) if FORM.operand_order else places
    v_rows = first + v_keys
    v_wanted = live_rows(v_rows, span.length, live_ptr)
    v_head = head_rows(v_ptr, v_strides, head, kv_heads)
    tokens = in_order(k_order_ptr, span.start + v_rows, keys)
    read = v_wanted if shares_ptr is None else v_rows < keys
    v = load_rows(v_head, tokens, read, tl.arange(0, FORM.pad_v), FORM.dim_v)

    k = k.to(tl.float32) - load_calibration(calibration_ptr, K_CENTRE, channels, FORM)[None, :]
    k *= 1 / load_calibration(calibration_ptr, GAIN, channels, FORM)[None, :]
    k = tl.where(wanted[:, None], k, 0.0)
    sizes = row_size_bits(k)
    k_at = places[:, None] * FORM.pad + channels[None, :]
    scale = int8_scale(tl.max(sizes, 0))
    tl.store(tile_scales_ptr + tile, scale)
    if not MASKED:
        tl.store(k_out_ptr + tile * (FORM.tile * FORM.pad) + k_at, round_int8(k * (1 / scale)))
    if key_scales_ptr is not None:
        scales = int8_scale(sizes)
        tl.store(key_scales_ptr + tile * FORM.tile + places, scales)
        k_out_ptr += (tile + second_copy) * (FORM.tile * FORM.pad)
        tl.store(k_out_ptr + k_at, round_int8(k * (1 / scales)[:, None]))

    v = v.to(tl.float32) - load_calibration(calibration_ptr, V_CENTRE, channels_v, FORM)[None, :]
    v *= 1 / load_calibration(calibration_ptr, V_SCALE, channels_v, FORM)[None, :]
    v = tl.where(v_wanted[:, None], v, 0.0)
    dtype: tl.constexpr = v_out_ptr.dtype.element_ty
    if value_scales_ptr is not None:
        v = finite(v)  # the channel's scale has it, and the other channels must not
        scales = int8_scale(row_size_bits(v))
        tl.store(value_scales_ptr + tile * FORM.tile + v_keys, scales)
        v *= (1 / scales)[:, None]
    if dtype.is_int8():
        rounded = round_int8(v)
    elif FORM.fp8_by_bits:
        size = fp8_byte(tl.abs(v) * (1 / 256))
        signed = tl.where(v < 0, size | 0x80, size)
        rounded = signed.to(tl.uint8).to(dtype, bitcast=True)
    else:
        rounded = v.to(dtype)
    v_out_ptr += tile * (FORM.tile * FORM.pad_v)
    tl.store(v_out_ptr + channels_v[None, :] * FORM.tile + places[:, None], rounded)
