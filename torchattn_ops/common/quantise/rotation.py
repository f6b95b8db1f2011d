"""The Hadamard rotation of Q and K. `rotate` in torch.py, beside this file, says why."""

import triton
import triton.language as tl

from torchattn_ops.common.formats import ROTATED, STRETCH

_STAGES, _IN_RUN = tl.constexpr(ROTATED.bit_length() - 1), tl.constexpr(ROTATED - 1)
_STRETCH = tl.constexpr(STRETCH)


@triton.jit
def rotate(x: tl.tensor, channels: tl.tensor, KEYS: tl.constexpr = False) -> tl.tensor:
    """Apply an unnormalised Hadamard transform to each run of ROTATED channels.

    It takes four additions for each entry where a thread holds a whole run.
    """
    rows: tl.constexpr = x.shape[0]
    width: tl.constexpr = x.shape[1]
    index = channels[None, :].broadcast_to(rows, width)
    for bit in tl.static_range(_STAGES):
        x = x.reshape(rows, width >> (bit + 1), 2, 1 << bit)
        index = index.reshape(rows, width >> (bit + 1), 2, 1 << bit)
        total = tl.sum(x, 2)[:, :, None, :]
        x = tl.where(index & 1 << bit == 0, total, total - 2 * x)
    stretch = 1 + _STRETCH * (index & _IN_RUN).to(tl.float32)
    return (x * (tl.div_rn(1.0, stretch) if KEYS else stretch)).reshape(rows, width)


@triton.jit
def rotation_signs(channels: tl.tensor) -> tl.tensor:
    """Return the signs that go into the gain, with which `rotate` spreads out a constant row."""
    both = channels & channels >> 2
    return tl.where((both ^ both >> 1) & 1 == 0, 1.0, -1.0)
