"""Read rows of FP8 pages, four bytes at a time and without FP8 instructions."""

import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import round_to

_FP8_CHANNELS = tl.constexpr(448)
_GROUP = tl.constexpr(64)


@triton.jit
def _load_words(ptr: tl.tensor, index: tl.tensor, live: tl.tensor, POOL: tl.constexpr) -> tl.tensor:
    """Load the four bytes at `ptr + 4 * index` as one uint32."""
    if POOL.alignment >= 4:
        words = tl.load(ptr.to(tl.pointer_type(tl.uint32)) + index, live, 0)
    else:
        at = ptr + 4 * index
        words = tl.zeros(at.shape, tl.uint32)
        for byte in range(4):
            words = words << 8 | tl.load(at + 3 - byte, live, 0).to(tl.uint32)
    return words


@triton.jit
def _nan_bits(words: tl.tensor, POOL: tl.constexpr) -> tl.tensor:
    """Set the top bit of each byte that is an FP8 NaN. The other bits mean nothing."""
    sizes = words & 0x7F7F7F7F
    # OCP's NaN has the largest magnitude, and FNUZ's is the negative zero.
    return sizes + 0x01010101 if POOL.fp8 == "ocp" else words & (0x80808080 - sizes)


@triton.jit
def _factors(scale_byte: tl.tensor, POOL: tl.constexpr) -> tl.tuple:
    """Return a group's scale, times the 2^8 or 2^7 that `_values` lacks, as two factors.

    A single factor could leave fp32's range.
    """
    lacking: tl.constexpr = 8 if POOL.fp8 == "ocp" else 7
    first = ((scale_byte >> 1) + 64) << 23
    second = ((scale_byte + 127 + lacking) << 23) - first
    return first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True)


@triton.jit
def _values(words: tl.tensor) -> tl.tensor:
    """Decode FP8 bytes as the middle bits of an fp16: the value times 2^-8 in OCP, 2^-7 in FNUZ."""
    pairs = tl.join(words, words >> 8)  # bytes 0 and 2, and bytes 1 and 3
    pairs = ((pairs & 0x00FF00FF) + (pairs & 0x00800080)) << 7  # adding the sign moves it up
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).permute(0, 1, 3, 2)
    return halves.reshape(words.shape[0], _GROUP).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _in_dtype(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert values that bf16 holds exactly. So bf16 truncates: RDNA would round in software."""
    if dtype == tl.bfloat16:
        result = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = round_to(values, dtype)
    return result


@triton.jit
def load_fp8_groups(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    live: tl.tensor,
    dtype: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tuple:
    """Load and dequantise rows: a [rows, GROUP] tensor for each group, zero where not `live`.

    A NaN byte puts NaN in some channel of its row. It does not matter which, as it makes the row's
    logits NaN, and through them the whole output.
    """
    scales = _load_words(scales_ptr, 0, live, POOL), _load_words(scales_ptr, 1, live, POOL)
    start, wanted = values_ptr[:, None], live[:, None]
    loaded: tl.tuple = ()  # all loads come before any use, so that they are in flight together
    for channel in tl.static_range(0, _FP8_CHANNELS, _GROUP):
        loaded += (_load_words(start + channel, tl.arange(0, _GROUP // 4)[None, :], wanted, POOL),)
    last = _load_words(start + _FP8_CHANNELS, tl.arange(0, _GROUP // 2)[None, :], wanted, POOL)

    groups: tl.tuple = ()
    nan_bits = 0
    for group in tl.static_range(len(loaded)):
        first, second = _factors(scales[group // 4] >> group % 4 * 8 & 0xFF, POOL)
        # As a multiply-add, AMD converts and multiplies in one instruction.
        values = tl.fma(_values(loaded[group]), first[:, None], 0.0) * second[:, None]
        groups += (_in_dtype(values, dtype),)
        nan_bits |= _nan_bits(loaded[group], POOL)
    # Without `wanted` here, the rows would depend on loads alone, and Triton would decode them
    # again for each dot.
    nan = tl.where(wanted & (nan_bits & 0x80808080 != 0), 0x7FFFFFFF, 0)
    last |= tl.interleave(nan, nan)
    values = tl.interleave(last << 16, last & 0xFFFF0000).to(tl.float32, bitcast=True)
    groups += (_in_dtype(values, dtype),)
    return groups
