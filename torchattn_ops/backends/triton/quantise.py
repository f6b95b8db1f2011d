"""Kernels that round Q and K to INT8, and V to FP8 or fp16.

For each KV head, K is stored as [rows, pad] and V as [rows / tile, pad_v, tile], so that both
dots read along their inner dimension. Rows past a sequence's end, and hidden keys, hold zeros.

K has a scale for each tile, which costs the attention loop nothing. Where a query sees only part
of a tile, the keys it cannot see must not coarsen the others, so a mask gets a scale for each key.
A causal call gets both: a second copy of K, `second_copy` tiles on, serves the diagonal.

Q is not stored: each attention program rounds its own rows.
"""

import triton
import triton.language as tl

from .softmax import TINY, fp8_byte
from .statistics import GAIN, K_CENTRE, SCALE_ROWS, V_CENTRE, V_STEP
from .tiles import SIZES, extents, head_start, live_rows, load_rows, locate


@triton.jit
def row_steps(x: tl.tensor) -> tl.tensor:
    """The INT8 step of each row, as bits: compared as integers, a NaN is the largest."""
    return tl.max(tl.abs(x).to(tl.int32, bitcast=True), 1)


@triton.jit
def step_from(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.float32, bitcast=True) + TINY) * (1 / 127)


@triton.jit
def round_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to the nearest integer.

    Taking the sum's low byte would be shorter, but ptxas 12.8 stores that as a conversion.
    """
    return (x + 12582912.0 - 12582912.0).to(tl.int8)


@triton.jit
def to_operand_order(weights: tl.tensor) -> tl.tensor:
    """Reorder keys so that NVIDIA threads already hold their FP8 operands.

    In a dot's result a thread has keys 2t, 2t+1, 2t+8 and 2t+9 of every 16; as an 8-bit operand
    it must have 4t to 4t+3. With V stored in this order, no thread exchanges anything.
    """
    rows: tl.constexpr = weights.shape[0]
    keys: tl.constexpr = weights.shape[1]
    return weights.reshape(rows, keys // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, keys)


@triton.jit
def _key_in_place(place: tl.tensor) -> tl.tensor:
    """The key that `to_operand_order` puts in a place."""
    return (place & ~14) | (place & 2) << 2 | (place & 12) >> 1


@triton.jit(do_not_specialize=SIZES)
def quantise_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    live_ptr: tl.tensor,
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    v_out_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    key_steps_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    first_head: tl.tensor,
    kv_heads: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    all_tiles: tl.tensor,
    second_copy: tl.tensor,
    F: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """One program for each tile of each KV head, written from `first_tile` of its `all_tiles`."""
    local_head, slot = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    head = first_head + local_head
    sequence, first = locate(cu_k_ptr, slot, sequences, keys, F.tile)
    _, _, start, length = extents(cu_q_ptr, cu_k_ptr, sequence, queries, keys, CAUSAL)
    if first >= length:
        return
    if live_ptr is not None:
        live_ptr += head.to(tl.int64) * keys
    scales_ptr += (local_head.to(tl.int64) * sequences + sequence) * (SCALE_ROWS * F.width)
    tile = local_head.to(tl.int64) * all_tiles + first_tile + slot
    places, channels, channels_v = tl.arange(0, F.tile), tl.arange(0, F.pad), tl.arange(0, F.pad_v)

    wanted = live_rows(first + places, length, live_ptr)
    k_ptr = head_start(k_ptr, k_strides, head, kv_heads)
    k = load_rows(k_ptr, k_strides, start + first + places, wanted, tl.arange(0, F.pad), F.dim)
    v_rows = first + (_key_in_place(places) if F.nvidia_fp8 else places)
    v_wanted = live_rows(v_rows, length, live_ptr)
    v_ptr = head_start(v_ptr, v_strides, head, kv_heads)
    v = load_rows(v_ptr, v_strides, start + v_rows, v_wanted, tl.arange(0, F.pad_v), F.dim_v)

    k = k.to(tl.float32) - tl.load(scales_ptr + K_CENTRE * F.width + channels)[None, :]
    k *= 1 / tl.load(scales_ptr + GAIN * F.width + channels)[None, :]
    k = tl.where(wanted[:, None], k, 0.0)
    sizes = row_steps(k)
    k_at = places[:, None] * F.pad + channels[None, :]
    if steps_ptr is not None:
        step = step_from(tl.max(sizes, 0))
        tl.store(steps_ptr + tile, step)
        tl.store(k_out_ptr + tile * (F.tile * F.pad) + k_at, round_int8(k * (1 / step)))
    if key_steps_ptr is not None:
        steps = step_from(sizes)
        tl.store(key_steps_ptr + tile * F.tile + places, steps)
        k_out_ptr += (tile + second_copy) * (F.tile * F.pad)
        tl.store(k_out_ptr + k_at, round_int8(k * (1 / steps)[:, None]))

    v = v.to(tl.float32) - tl.load(scales_ptr + V_CENTRE * F.width + channels_v)[None, :]
    v *= 1 / tl.load(scales_ptr + V_STEP * F.width + channels_v)[None, :]
    v = tl.where(v_wanted[:, None], v, 0.0)
    dtype: tl.constexpr = v_out_ptr.dtype.element_ty
    if F.fp8_by_bits:
        size = fp8_byte(tl.abs(v) * (1 / 256))
        signed = tl.where(v < 0, size | 0x80, size)
        rounded = signed.to(tl.uint8).to(dtype, bitcast=True)
    else:
        rounded = v.to(dtype)
    v_out_ptr += tile * (F.tile * F.pad_v)
    tl.store(v_out_ptr + channels_v[None, :] * F.tile + places[:, None], rounded)
