"""Load the indexer's queries and keys, and decode those that the GPU's dots cannot take."""

from typing import NamedTuple

import triton
import triton.language as tl

from torchattn_ops.common.device.minifloats import (
    E2M1_FACTOR,
    e4m3_nan_bits,
    unpack_e2m1,
    unpack_e4m3,
)
from torchattn_ops.common.device.numbers import exactly_as
from torchattn_ops.ops.indexer import keys

_MXFP4_GROUP, _SHUFFLE = tl.constexpr(keys.MXFP4_GROUP), tl.constexpr(keys.SHUFFLE)


class Form(NamedTuple):
    """What is compiled into the kernel about q, or about the keys."""

    dim: int
    block_d: int  # the channels in one dot
    encoding: str | None  # "ocp", "fnuz" or "mxfp4" for bytes to decode; None for numbers
    in_words: bool  # each row of those bytes is whole, aligned words
    shuffled: bool


@triton.jit
def _offsets(element: tl.tensor, stride: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return where a row's elements lie, from its first one."""
    if FORM.shuffled:
        offset = element // _SHUFFLE * (_SHUFFLE * _SHUFFLE) + element % _SHUFFLE
    else:
        offset = element.to(tl.int64) * stride
    return offset


@triton.jit
def _load_words(
    start: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    PER_BYTE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Load the rows' values, of which a byte has PER_BYTE, as uint32 words of four bytes."""
    word = first // (PER_BYTE * 4) + tl.arange(0, FORM.block_d // PER_BYTE // 4)[None, :]
    size: tl.constexpr = FORM.dim // PER_BYTE
    if FORM.in_words:
        run: tl.constexpr = _SHUFFLE // 4
        at = word // run * (run * _SHUFFLE) + word % run if FORM.shuffled else word
        words = tl.load(start.to(tl.pointer_type(tl.uint32)) + at, wanted & (word < size // 4), 0)
    else:
        words = tl.zeros([start.shape[0], word.shape[1]], tl.uint32)
        for step in range(4):
            byte = 4 * word + 3 - step
            loaded = tl.load(start + _offsets(byte, stride, FORM), wanted & (byte < size), 0)
            words = words << 8 | loaded.to(tl.uint32)
    return words


@triton.jit
def _scaled(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiply the values of each word by its factor."""
    rows: tl.constexpr = values.shape[0]
    by_word = values.reshape(rows, factors.shape[1], values.numel // factors.numel)
    return (by_word.to(factors.dtype) * factors[:, :, None]).reshape(rows, values.shape[1])


@triton.jit
def _load_mxfp4(
    start: tl.tensor, stride: tl.tensor, wanted: tl.tensor, first: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Load and dequantise MXFP4 rows, as fp32 [rows, block_d]."""
    group = (first + 8 * tl.arange(0, FORM.block_d // 8)[None, :]) // _MXFP4_GROUP  # of each word
    exists = wanted & (group < FORM.dim // _MXFP4_GROUP)
    if FORM.in_words:  # one word has the scales of 128 channels
        scales_ptr = (start + FORM.dim // 2).to(tl.pointer_type(tl.int32)) + first // 128
        byte = tl.load(scales_ptr, wanted, 0) >> group % 4 * 8 & 0xFF
    else:
        byte = tl.load(start + FORM.dim // 2 + group, exists, 0).to(tl.int32)
    bits = tl.where(byte == 255, 0x7FC00000, tl.maximum(byte << 23, 1 << 22))
    # If the values depended on loads alone, each warp that multiplies them would decode them all.
    bits = tl.where(exists, bits, 0)
    values = unpack_e2m1(_load_words(start, stride, wanted, first, 2, FORM)) * E2M1_FACTOR
    return _scaled(values, bits.to(tl.float32, bitcast=True))


@triton.jit
def _load_e4m3(
    start: tl.tensor, stride: tl.tensor, wanted: tl.tensor, first: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Load and decode e4m3 rows, as fp16 [rows, block_d].

    A NaN spreads to the other values of its word, which makes no difference to a dot.
    """
    words = _load_words(start, stride, wanted, first, 1, FORM)
    has_nan = e4m3_nan_bits(words, tl.constexpr(FORM.encoding)) & 0x80808080 != 0
    factors = tl.where(has_nan, float("nan"), 256.0 if FORM.encoding == "ocp" else 128.0)
    return _scaled(unpack_e4m3(words), factors.to(tl.float16))


@triton.jit
def load_tile(
    row_ptr: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load block_d channels from `first` on, exactly, in DTYPE. Rows that are not `live` are 0."""
    start, wanted = row_ptr[:, None], live[:, None]
    if FORM.encoding is None:
        channel = first + tl.arange(0, FORM.block_d)[None, :]
        tile = tl.load(start + _offsets(channel, stride, FORM), wanted & (channel < FORM.dim), 0.0)
    elif FORM.encoding == "mxfp4":
        tile = _load_mxfp4(start, stride, wanted, first, FORM)
    else:
        tile = _load_e4m3(start, stride, wanted, first, FORM)
    return exactly_as(tile, DTYPE)


@triton.jit
def row_offset(row: tl.tensor, stride: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Return where a key's first element lies in its page."""
    if FORM.shuffled:
        offset = row // _SHUFFLE * (_SHUFFLE * FORM.dim) + row % _SHUFFLE * _SHUFFLE
    else:
        offset = row.to(tl.int64) * stride
    return offset
