"""A call of one of the Sage ops: its checks, its result, and what can serve it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from torchattn_ops.common.backward.spec import Backward
from torchattn_ops.common.masks import masks_every_tile
from torchattn_ops.common.options import check_sink, check_softcap, checked_window
from torchattn_ops.common.qkv import SAMPLE_TOKENS, QKVCall, check_qkv
from torchattn_ops.common.sequences import MAX_SEQUENCES
from torchattn_ops.common.tiles import Offer, attention_offer
from torchattn_ops.common.visibility import ALL_KEYS, CAUSAL, Visibility
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import alignment, padded
from torchattn_ops.core.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_TOKENS,
    check_choice,
    check_tensor,
    checked_scale,
)
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Result
from torchattn_ops.core.target import Target

if TYPE_CHECKING:
    from torchattn_ops.core.plan import Plan
    from torchattn_ops.core.sm90_check import Random


def _check_mask(mask: Tensor, q: Tensor, k: Tensor, layout: str) -> None:
    batch, first, second, _ = q.shape
    full = (
        (batch, first, second, k.shape[2])
        if layout == "HND"
        else (batch, second, first, k.shape[1])
    )
    misfit = mask.ndim > 4
    for size, wanted in zip(reversed(mask.shape), reversed(full), strict=False):
        misfit = misfit or certainly((size != 1) & (size != wanted))
    if misfit:
        raise ArgumentError(
            f"attn_mask must broadcast to [B, H, Tq, Tk] = {full}, got shape {tuple(mask.shape)}"
        )
    check_tensor("attn_mask", mask, "", mask.ndim, (torch.bool, *FLOAT_DTYPES), q)


def _suits_tma(x: Tensor) -> bool:
    """Whether TMA can copy tiles straight from this tensor."""
    strides = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_aligned = alignment(x) == 16 and all(n > 0 and n % 8 == 0 for n in strides)
    return x.dtype.itemsize == 2 and x.stride(-1) == 1 and is_aligned


@dataclass(kw_only=True)
class SageCall(QKVCall):
    precision_on_cpu: ClassVar[str] = "int8"

    attn_sink: Tensor | None
    is_causal: bool
    smooth_k: bool
    window: Sequence[int] | None
    align: str
    softcap: float | None
    # Only packed sequences have these.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    # `check` derives this from the arguments. Backends read it, and never those.
    visibility: Visibility = ALL_KEYS

    @property
    def with_lse(self) -> bool:
        return "lse" in self.spec.results

    @property
    def cu_seqlens(self) -> tuple[Tensor, Tensor] | None:
        """The bounds of the packed sequences of q and of k; None unless they are packed."""
        if self.cu_seqlens_q is None or self.cu_seqlens_k is None:
            return None
        return self.cu_seqlens_q, self.cu_seqlens_k

    def check(self) -> None:
        if self.cu_seqlens is None:
            check_choice("tensor_layout", self.tensor_layout, ("HND", "NHD"))
        check_qkv(self.q, self.k, self.v, self.tensor_layout, self.precision, self.backend)
        if self.attn_mask is not None:
            _check_mask(self.attn_mask, self.q, self.k, self.tensor_layout)
        if self.cu_seqlens is not None:
            self._check_sequences(*self.cu_seqlens)
        self.scale = checked_scale("scale", self.scale, self.q.shape[-1])
        self.visibility = self._checked_visibility()
        check_sink(self.attn_sink, self.q, self.q.shape[2 if self.tensor_layout == "NHD" else 1])
        check_softcap(self.softcap)

    def _checked_visibility(self) -> Visibility:
        check_choice("align", self.align, ("upper_left", "lower_right"))
        left, right = checked_window(self.window)
        right = 0 if self.is_causal else right
        if self.align == "upper_left" or (left is None and right is None):
            return Visibility(left, right)
        queries, keys = self.lengths()
        is_square = self.cu_seqlens is None and certainly(queries == keys)
        return Visibility(left, right, lower_right=not is_square)

    def _check_sequences(self, of_q: Tensor, of_k: Tensor) -> None:
        check_tensor("cu_seqlens_q", of_q, "[sequences + 1]", 1, INDEX_DTYPES, self.q)
        check_tensor("cu_seqlens_k", of_k, "[sequences + 1]", 1, INDEX_DTYPES, self.q)
        count, count_k = of_q.shape[0], of_k.shape[0]
        if certainly((count != count_k) | (count < 1) | (count > MAX_SEQUENCES + 1)):
            raise ArgumentError(
                "cu_seqlens_q and cu_seqlens_k must both have one entry more than there are "
                f"sequences (at most {MAX_SEQUENCES}), got {count} and {count_k} entries"
            )
        for name in ("max_seqlen_q", "max_seqlen_k"):
            value = getattr(self, name)
            if certainly((value < 0) | (value > MAX_TOKENS)):
                raise ArgumentError(f"{name} must be between 0 and {MAX_TOKENS}, got {value}")

    def is_like_sdpa(self) -> bool:
        """Whether the call uses no option that SDPA lacks."""
        is_plain = self.softcap is None and self.attn_sink is None
        return is_plain and self.visibility in (ALL_KEYS, CAUSAL)

    def masks_every_tile(self) -> bool:
        """Whether the kernels must read `attn_mask` in every tile.

        They skip it in most tiles of a key mask, but that schedule knows only the causal diagonal.
        """
        is_windowed = self.attn_mask is not None and self.visibility not in (ALL_KEYS, CAUSAL)
        return is_windowed or masks_every_tile(self.attn_mask)

    def new_lse(self) -> Tensor:
        return self.q.new_empty(self.lse_shape(), dtype=torch.float32)

    def new_result(self) -> Result:
        return (self.new_output(), self.new_lse()) if self.with_lse else self.new_output()

    def is_empty(self) -> bool:
        no_sequences = self.cu_seqlens_q is not None and len(self.cu_seqlens_q) == 1
        return no_sequences or super().is_empty()

    def empty_result(self) -> Result:
        out = self.new_output().zero_()
        return (out, self.new_lse().fill_(-math.inf)) if self.with_lse else out

    def kind(self) -> Hashable:
        return super().kind(), self.visibility.compiled(), self.softcap is None

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.dense.torch import sage

        return sage(self, self.precision_on(target))

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.dense.plan import plan_sage

        return plan_sage(self, target, sm90)

    def promoted_plan(self, target: Target, *tensors: Tensor) -> Plan:
        """Plan the unquantised launch that follows another package's kernel."""
        from torchattn_ops.ops.dense.plan import plan_promoted_sage

        return plan_promoted_sage(self, target, *tensors)

    def sm90_refusal(self, target: Target) -> str | None:
        precision, is_masked = self.precision_on(target), self.attn_mask is not None
        if self.softcap is not None:
            return "they have no softcap"
        if is_masked and self.visibility not in (ALL_KEYS, CAUSAL):
            return "they take no attn_mask beside a window or align='lower_right'"
        if self.masks_every_tile():
            return "they take an attn_mask only if all queries share its one row"
        is_plain = self.visibility == ALL_KEYS and not is_masked
        if precision == "int8_int8" and not (is_plain and self.head_dim() <= 128):
            return (
                "at 'int8_int8' they take no mask, is_causal or window, and a head dimension of up "
                "to 128"
            )
        return self.sm90_refusal_at_full() if precision == "full" else None

    def sm90_refusal_at_full(self) -> str | None:
        """Why the Gluon kernel cannot read the caller's own k and v, if it cannot."""
        if self.attn_mask is not None or self.cu_seqlens is not None:  # padding may hold NaN
            return "at 'full' they take no attn_mask and no packed sequences"
        if not (_suits_tma(self.k) and _suits_tma(self.v)):
            return (
                "at 'full' they need 16-bit k and v whose rows are contiguous and aligned to "
                "16 bytes"
            )
        return None

    def samples(self, target: Target, random: Random) -> Iterator[SageCall]:
        sample = dataclasses.replace(self._sample(random), attn_sink=None)
        if self.cu_seqlens is not None:
            of_q, of_k = (given.new_tensor([0, 300, SAMPLE_TOKENS]) for given in self.cu_seqlens)
            q, k, v = sample.q[0], sample.k[0], sample.v[0]
            sample = dataclasses.replace(
                sample, q=q, k=k, v=v, tensor_layout="THD", cu_seqlens_q=of_q, cu_seqlens_k=of_k
            )
        yield sample

    def tuning_key(self, target: Target) -> tuple[str, int] | None:
        if self.cu_seqlens is not None or not self.is_like_sdpa():
            return None
        return self._tuning_key("sage", " causal" * (self.visibility != ALL_KEYS), target)

    def tile_offer(self, target: Target) -> Offer:
        return attention_offer(
            "sage",
            target,
            self.precision_on(target),
            self.q.dtype,
            width=padded(self.head_dim()),
            causal=self.visibility != ALL_KEYS,
            masked=self.masks_every_tile(),
            packed=self.cu_seqlens is not None,
            capped=self.softcap is not None,
        )


@dataclass(kw_only=True)
class SageBackwardCall(Backward, SageCall):
    """The backward of one of the Sage ops."""

    def run_in_torch(self, target: Target) -> Result:
        from torchattn_ops.ops.dense.torch import sage_backward

        return sage_backward(self)

    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        from torchattn_ops.ops.dense.plan import plan_sage_backward

        return plan_sage_backward(self, target)
