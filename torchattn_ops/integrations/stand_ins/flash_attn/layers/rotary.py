"""`flash_attn.layers.rotary`: rotary embedding of q and k, alone or packed with v."""

from __future__ import annotations

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.stand_ins.flash_attn.ops.triton.rotary import apply_rotary
from torchattn_ops.integrations.stand_ins.flash_attn.rotation import rotate, write_back

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of channels (a, b) into (-b, a)."""
    shape, dim = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = x.unflatten(-1, shape).unbind(dim)
    return torch.stack([-second, first], dim).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotate x [B, T, H, D] by cos and sin [T, pairs] or [B, T, pairs], in their common dtype."""
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in [B, T, 3, H, D] or in [B, T, num_heads_q + 2 * KV heads, D]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    else:
        raise ArgumentError(
            "qkv must be [B, T, 3, H, D], or [B, T, num_heads_q + 2 * KV heads, D]; got "
            f"{list(qkv.shape)} with num_heads_q={num_heads_q}"
        )
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, cos_k, sin_k, seqlen_offsets, interleaved=interleaved)
    return write_back(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in [B, T, 2, H, D]."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ArgumentError(f"kv must be [B, T, 2, H, D], got {list(kv.shape)}")
    k, v = kv.unbind(2)
    k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
    return write_back(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """Rotary embedding of the first `dim` channels, with xPos if `scale_base` is given.

    Its private names are flash-attention's too: subclasses and callers of the cache use them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = None  # type: ignore[assignment]
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """Make the tables anew, unless they cover `seqlen` positions in this dtype and place."""
        table = self._cos_cached
        is_alike = table is not None and (table.device, table.dtype) == (device, dtype)
        if is_alike and seqlen <= self._seq_len_cached:
            return
        # `module.half()` rounds the buffer, which would put late positions far off.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        with torch.inference_mode(False):  # so that the tables can serve training later
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached = (cos / gain).to(dtype=dtype)
                self._sin_k_cached = (sin / gain).to(dtype=dtype)
                cos, sin = cos * gain, sin * gain
            self._cos_cached, self._sin_cached = cos.to(dtype=dtype), sin.to(dtype=dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate `qkv` in place; or, if `kv` is given, it and q in `qkv`.

        With a tensor as `seqlen_offset`, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ArgumentError("a tensor as seqlen_offset needs max_seqlen in the first call")
        cos, sin = self._cos_cached, self._sin_cached
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary(qkv, cos, sin, seqlen_offset, interleaved=self.interleaved, inplace=True)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
