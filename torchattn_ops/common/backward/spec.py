"""A call of an op's backward: the forward's arguments, and the gradients of its results."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchattn_ops.common.backward.tiles import BackwardOffers, backward_offers
from torchattn_ops.common.masks import masks_every_tile
from torchattn_ops.common.qkv import QKVCall
from torchattn_ops.common.tiles import Offer
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.checks import check_tensor
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Call
from torchattn_ops.core.strides import output_like
from torchattn_ops.core.target import Target


@dataclass(kw_only=True)
class Backward(QKVCall):
    """A mixin that turns an op's `Call` into its backward's, which ignores `precision`."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor | None  # the forward's result if that was at "full"
    lse: Tensor | None = None  # of attention to more keys than k; see core/gradients.py

    def check(self) -> None:
        super().check()  # type: ignore[safe-super]
        q, self.precision = self.q, "full"
        self.backend = self.backend if self.backend in ("triton", "torch") else "auto"
        like_out = (*q.shape[:-1], self.v.shape[-1]), q.dtype
        like_lse = self.lse_shape(), torch.float32
        for name, (shape, dtype) in (
            ("grad_out", like_out),
            ("out", like_out),
            ("grad_lse", like_lse),
            ("lse", like_lse),
        ):
            if (tensor := getattr(self, name)) is None:
                continue
            check_tensor(name, tensor, "as the op's result is", len(shape), (dtype,), q)
            if any(certainly(a != b) for a, b in zip(tensor.shape, shape, strict=True)):
                raise ArgumentError(f"{name} must have shape {tuple(shape)}, got {tensor.shape}")
        if self.lse is not None and (self.out is None or vars(self)["attn_sink"] is not None):
            raise ArgumentError("lse needs out beside it, and no attn_sink: count the sink in both")

    def new_result(self) -> tuple[Tensor, ...]:
        """The gradients of q, k and v, and of `attn_sink` if the op has one: empty if not given."""
        grads = [output_like(x, x.shape[-1]) for x in (self.q, self.k, self.v)]
        if "grad_attn_sink" in self.spec.results:
            sink = vars(self)["attn_sink"]
            grads.append(self.q.new_empty(0) if sink is None else sink.new_empty(sink.shape))
        return tuple(grads)

    def empty_result(self) -> tuple[Tensor, ...]:
        return tuple(grad.zero_() for grad in self.new_result())

    def sm90_refusal(self, target: Target) -> str | None:
        return "the backward has only the portable kernels"

    def tile_offers(self, target: Target) -> BackwardOffers:
        """The tile choices of its two kernels."""
        is_listed, width = "block_size" in self.spec.parameters, padded(self.head_dim())
        is_masked = masks_every_tile(self.attn_mask)
        return backward_offers(
            target, self.q.dtype, width=width, listed=is_listed, masked=is_masked
        )

    def tuned_offers(self, target: Target) -> tuple[Offer, Offer]:
        offers = self.tile_offers(target)
        return offers.grad_q, offers.grad_kv

    tuning_key = Call.tuning_key
