"""The producer's quantised path: load half a tile into registers, and dequantise it into a stage.

The constant ROW is the pool's `RowFormat`. A thread has 16 channels of each group, in two rows.
"""

from typing import NamedTuple

from torchattn_ops.common.device.minifloats import from_e4m3
from torchattn_ops.core._compat.gluon import async_load, gl, gluon
from torchattn_ops.ops.dsv4.fp8 import GROUP, scale_bytes
from torchattn_ops.ops.dsv4.sm90.pipeline import (
    BLOCK_N,
    PipelineState,
    channels,
    opaque_zero,
)

WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))  # a word is four FP8 values
# In these, a thread has the same rows as in WORDS.
_E2M1_WORDS = gl.constexpr(gl.BlockedLayout([1, 2], [8, 4], [4, 1], [1, 0]))
_BF16 = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


class Tile(NamedTuple):
    """The addresses of one iteration's rows."""

    row_ptr: gl.tensor
    scales_ptr: gl.tensor  # of quantised rows only
    live: gl.tensor


class Half(NamedTuple):
    """The bytes of half a tile, as words."""

    scales: gl.tuple  # each [BLOCK_N]
    groups: gl.tuple  # each [BLOCK_N, words]


@gluon.jit
def _by_row(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, layout), assert_trivial=True)


@gluon.jit
def load_half(tile: Tile, half: gl.constexpr, ROW: gl.constexpr) -> Half:
    word_ptr: gl.constexpr = gl.pointer_type(gl.uint32)
    layout: gl.constexpr = WORDS if ROW.bits == 8 else _E2M1_WORDS
    words: gl.constexpr = GROUP * ROW.bits // 32  # in a group
    scales: gl.tuple = ()
    for word in gl.static_range(ROW.scale_bytes // 8 * half, ROW.scale_bytes // 8 * (half + 1)):
        scales += (gl.load(tile.scales_ptr.to(word_ptr) + word, tile.live, 0),)
    start, live = _by_row(tile.row_ptr, layout), _by_row(tile.live, layout)
    groups: gl.tuple = ()
    for group in gl.static_range(4 * half, min(4 * half + 4, ROW.channels // GROUP)):
        at = start.to(word_ptr)[:, None] + channels(group * words, words, layout)
        groups += (gl.load(at, live[:, None], 0),)
    return Half(scales, groups)


@gluon.jit
def load_half_after(
    tile: Tile, half: gl.constexpr, loaded: Half, state: PipelineState, ROW: gl.constexpr
) -> Half:
    """`load_half`, but only once `loaded` has arrived.

    ptxas keeps one counter for all these loads, so a later wait for `loaded` would take in the new
    ones too. A dependence on `loaded` makes it wait now.
    """
    zero = loaded.scales[0].to(gl.int32) & opaque_zero(state)
    return load_half(Tile(tile.row_ptr, tile.scales_ptr, tile.live & (zero == 0)), half, ROW)


@gluon.constexpr_function
def _e4m3_conversion(is_bf16: bool) -> str:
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


@gluon.constexpr_function
def _e2m1_conversion(is_bf16: bool) -> str:
    """Return PTX that turns the word $8 and the pair of scales $9 into eight values.

    Hopper has no e2m1, so `prmt` looks up the high bytes of four magnitudes, and then the low ones.
    """
    # The bytes of 0, 0.5, 1 and 1.5, then of 2, 3, 4 and 6.
    low, high = "0, 0", "0x3E3C3800, 0x46444240"
    if is_bf16:
        low, high = "0xC0800000, 0xC0804000", "0x3F3F3F00, 0x40404040"
    text = "{ .reg .b32 m, e, l, h, s, x; and.b32 m, $8, 0x77777777; shl.b32 e, $8, 4;"
    for first, signs in ((0, "0x5140"), (4, "0x7362")):
        text += f"prmt.b32 l, {low}, m; prmt.b32 h, {high}, m; shr.u32 m, m, 16;"
        text += f"prmt.b32 s, e, $8, {signs}; and.b32 s, s, 0x80808080; or.b32 h, h, s;"
        for at, order in ((first, "0x5140"), (first + 2, "0x7362")):
            text += f"prmt.b32 x, l, h, {order}; mul.rn.{'bf16' if is_bf16 else 'f16'}x2 x, x, $9;"
            text += f"mov.b32 {{${at}, ${at + 1}}}, x;"
    return text + "}"


@gluon.jit
def _dequantise(
    loaded: Half, group: gl.constexpr, dtype: gl.constexpr, ROW: gl.constexpr
) -> gl.tensor:
    """Return one of a half's groups, as [BLOCK_N, GROUP]."""
    words = loaded.groups[group]
    layout: gl.constexpr = words.type.layout
    first: gl.constexpr = group * GROUP // ROW.group
    channel = channels(0, words.shape[1], layout) * (32 // ROW.bits)
    byte = scale_bytes(_by_row(loaded.scales[first // 4], layout), first, channel, ROW)
    if ROW.bits == 8:
        if dtype == gl.bfloat16:
            scale = gl.maximum(byte * 0x00800080, 0x00400040)
        else:
            scale = gl.maximum(byte << 23, 1 << 22)
        a, b, c, d = gl.inline_asm_elementwise(
            _e4m3_conversion(dtype == gl.bfloat16),
            "=h,=h,=h,=h,r,r",
            [words, scale],
            (gl.int16, gl.int16, gl.int16, gl.int16),
            is_pure=True,
            pack=1,
        )
        values = gl.join(gl.join(a, c), gl.join(b, d))
    else:
        scale = from_e4m3(byte, "ocp").to(dtype).to(gl.uint16, bitcast=True).to(gl.uint32) * 0x10001
        a, b, c, d, e, f, g, h = gl.inline_asm_elementwise(
            _e2m1_conversion(dtype == gl.bfloat16),
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r",
            [words, scale],
            (gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16),
            is_pure=True,
            pack=1,
        )
        even, odd = gl.join(gl.join(a, e), gl.join(c, g)), gl.join(gl.join(b, f), gl.join(d, h))
        values = gl.join(even, odd)
    return values.reshape(BLOCK_N, GROUP).to(dtype, bitcast=True)


@gluon.jit
def _copy_bf16_channels(to: gl.tensor, tile: Tile, ROW: gl.constexpr) -> None:
    """Copy each row's last group, which V4 keeps in bf16."""
    start = _by_row(tile.row_ptr + ROW.channels, _BF16)
    at = start.to(gl.pointer_type(gl.bfloat16))[:, None] + channels(0, GROUP, _BF16)
    live = _by_row(tile.live, _BF16)[:, None]
    if to.dtype == gl.bfloat16:
        async_load(to, gl.multiple_of(at, [2, 16]), live, ".cg")
    else:
        to.store(gl.load(at, live, 0.0).to(gl.float32).to(to.dtype))


@gluon.jit
def store_half(
    kv_smem: gl.tensor, chunk: gl.tensor, tile: Tile, loaded: Half, ROW: gl.constexpr
) -> None:
    """Dequantise what `load_half` returned into the pipeline's chunks `chunk` and `chunk + 1`."""
    groups: gl.constexpr = len(loaded.groups)
    if groups < 4:
        _copy_bf16_channels(kv_smem.index(chunk + 1).slice(GROUP, GROUP, 1), tile, ROW)
    for group in gl.static_range(0, groups, 2):
        to = kv_smem.index(chunk + group // 2)
        first = _dequantise(loaded, group, to.dtype, ROW)
        # Two groups in one store, because Triton puts a barrier before each store.
        if group + 1 < groups:
            second = _dequantise(loaded, group + 1, to.dtype, ROW)
            to.store(gl.join(first, second).permute(0, 2, 1).reshape(BLOCK_N, 2 * GROUP))
        else:
            to.slice(0, GROUP, 1).store(first)
