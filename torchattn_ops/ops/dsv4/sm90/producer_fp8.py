"""The producer's FP8 path: load half a tile into registers, and dequantise it into a KV stage."""

from typing import NamedTuple

from torchattn_ops.core._compat.gluon import async_load, gl, gluon
from torchattn_ops.ops.dsv4.pools import FP8_CHANNELS, GROUP
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_N,
    PipelineState,
    channels,
    opaque_zero,
)

WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))  # a word is four FP8 values
# A thread has the same rows as in WORDS.
_BF16 = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


class Tile(NamedTuple):
    """The addresses of one iteration's rows."""

    row_ptr: gl.tensor
    scales_ptr: gl.tensor  # in FP8 pages only
    live: gl.tensor


@gluon.jit
def load_half(tile: Tile, half: gl.constexpr) -> gl.tuple:
    """Load half of a tile's bytes: a word of scales, then the words of each group."""
    word_ptr: gl.constexpr = gl.pointer_type(gl.uint32)
    loaded: gl.tuple = (gl.load(tile.scales_ptr.to(word_ptr) + half, tile.live, 0),)
    for group in gl.static_range(4 * half, min(4 * half + 4, FP8_CHANNELS // GROUP)):
        at = tile.row_ptr.to(word_ptr)[:, None] + channels(group * GROUP // 4, GROUP // 4, WORDS)
        loaded += (gl.load(at, tile.live[:, None], 0),)
    return loaded


@gluon.jit
def load_half_after(
    tile: Tile, half: gl.constexpr, loaded: gl.tuple, state: PipelineState
) -> gl.tuple:
    """`load_half`, but only once `loaded` has arrived.

    ptxas keeps one counter for all these loads, so a later wait for `loaded` would take in the new
    ones too. A dependence on `loaded` makes it wait now.
    """
    zero = loaded[0].to(gl.int32) & opaque_zero(state)
    return load_half(Tile(tile.row_ptr, tile.scales_ptr, tile.live & (zero == 0)), half)


@gluon.constexpr_function
def _conversion(is_bf16: bool) -> str:
    """Return PTX that turns the word $4 and the scale $5 into four values, via fp16 and fp32."""
    scaling = "mul.f32 e, e, $5; mul.f32 f, f, $5; cvt.rn.f16x2.f32 x, f, e;"
    if is_bf16:  # bf16 holds each value exactly, so they are truncated, and then scaled in pairs
        scaling = "prmt.b32 x, e, f, 0x7632; mul.rn.bf16x2 x, x, $5;"
    pairs = [
        f"cvt.rn.f16x2.e4m3x2 x, {pair}; mov.b32 {{a, b}}, x; "
        f"cvt.f32.f16 e, a; cvt.f32.f16 f, b; {scaling} mov.b32 {{{outputs}}}, x;"
        for pair, outputs in (("l", "$0, $1"), ("h", "$2, $3"))
    ]
    return f"{{ .reg .b16 l, h, a, b; .reg .b32 x, e, f; mov.b32 {{l, h}}, $4; {' '.join(pairs)} }}"


@gluon.jit
def _dequantise(words: gl.tensor, scale_byte: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if dtype == gl.bfloat16:
        scale = gl.maximum(scale_byte * 0x00800080, 0x00400040)
    else:
        scale = gl.maximum(scale_byte << 23, 1 << 22)
    a, b, c, d = gl.inline_asm_elementwise(
        _conversion(dtype == gl.bfloat16),
        "=h,=h,=h,=h,r,r",
        [words, scale[:, None]],
        (gl.int16, gl.int16, gl.int16, gl.int16),
        is_pure=True,
        pack=1,
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape(BLOCK_N, GROUP).to(dtype, bitcast=True)


@gluon.jit
def _copy_bf16_channels(to: gl.tensor, tile: Tile) -> None:
    """Copy each row's last group, which FP8 pages keep in bf16."""
    rows: gl.constexpr = gl.SliceLayout(1, _BF16)
    start = gl.convert_layout(tile.row_ptr + FP8_CHANNELS, rows, assert_trivial=True)
    at = start.to(gl.pointer_type(gl.bfloat16))[:, None] + channels(0, GROUP, _BF16)
    live = gl.convert_layout(tile.live, rows, assert_trivial=True)[:, None]
    if to.dtype == gl.bfloat16:
        async_load(to, gl.multiple_of(at, [2, 16]), live, ".cg")
    else:
        to.store(gl.load(at, live, 0.0).to(gl.float32).to(to.dtype))


@gluon.jit
def store_half(kv_smem: gl.tensor, chunk: gl.tensor, tile: Tile, loaded: gl.tuple) -> None:
    """Dequantise what `load_half` returned into the pipeline's chunks `chunk` and `chunk + 1`."""
    groups: gl.constexpr = len(loaded) - 1
    if groups < 4:
        _copy_bf16_channels(kv_smem.index(chunk + 1).slice(GROUP, GROUP, 1), tile)
    for group in gl.static_range(0, groups, 2):
        to = kv_smem.index(chunk + group // 2)
        first = _dequantise(loaded[group + 1], loaded[0] >> 8 * group & 255, to.dtype)
        # Two groups in one store, because Triton puts a barrier before each store.
        if group + 1 < groups:
            second = _dequantise(loaded[group + 2], loaded[0] >> 8 * group + 8 & 255, to.dtype)
            to.store(gl.join(first, second).permute(0, 2, 1).reshape(BLOCK_N, 2 * GROUP))
        else:
            to.slice(0, GROUP, 1).store(first)
