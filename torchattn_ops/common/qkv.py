"""A call on q, k and v: the checks and answers that Sage and the sparse ops share."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.arithmetic import padded
from torchattn_ops.core.checks import (
    BACKEND_CHOICES,
    FLOAT_DTYPES,
    MAX_TOKENS,
    PRECISIONS,
    check_choice,
    check_tensor,
)
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.spec import Call, Result, Splits
from torchattn_ops.core.strides import output_like
from torchattn_ops.core.target import Target

if TYPE_CHECKING:
    from torchattn_ops.core.sm90_check import Random

SOL_BLOCK = 64  # tokens in a block of the sparse ops
MAX_HEAD_DIM = 256  # of the Triton kernels
SAMPLE_TOKENS = 845  # more tiles than an sm90 pipeline has stages, and a ragged last one

# For each layout: how it is written, its rank, and its head and token dimensions.
_LAYOUTS = {
    "HND": ("[B, H, T, D]", 4, 1, 2),
    "NHD": ("[B, T, H, D]", 4, 2, 1),
    "THD": ("[total, H, D]", 3, 1, 0),
}


_Self = TypeVar("_Self", bound="QKVCall")


def count_blocks(tokens: int, size: int = SOL_BLOCK) -> int:
    return (tokens + size - 1) // size


def check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str, precision: str, backend: str) -> None:
    check_choice("precision", precision, PRECISIONS)
    check_choice("backend", backend, BACKEND_CHOICES)
    form, rank, _, _ = _LAYOUTS[layout]
    check_tensor("q", q, form, rank, FLOAT_DTYPES, q)
    check_tensor("k", k, form, rank, (q.dtype,), q)
    check_tensor("v", v, form, rank, (q.dtype,), q)
    check_sizes(q, k, v, layout)


def check_sizes(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    """Check that q, k and v, which have the layout's rank, fit each other."""
    form, rank, head, token = _LAYOUTS[layout]
    qs, ks, vs = q.shape, k.shape, v.shape
    problem = None
    if rank == 4 and certainly((qs[0] != ks[0]) | (qs[0] != vs[0])):
        problem = "q, k and v must have the same batch size"
    elif certainly(qs[-1] != ks[-1]):
        problem = "q and k must have the same head dimension"
    elif certainly((ks[head] != vs[head]) | (ks[token] != vs[token])):
        problem = "k and v must have the same number of heads and the same length in tokens"
    elif (
        certainly(qs[head] != 0)
        if certainly(ks[head] == 0)
        else certainly(qs[head] % ks[head] != 0)
    ):
        problem = "the heads of k and v must divide the heads of q"
    elif certainly((qs[token] > MAX_TOKENS) | (ks[token] > MAX_TOKENS)):
        problem = f"q and k are limited to at most {MAX_TOKENS} tokens; split the sequence"
    if problem:
        hint = f"tensor_layout={layout!r}, " if rank == 4 else ""
        raise ArgumentError(
            f"{problem}; got q {tuple(qs)}, k {tuple(ks)}, v {tuple(vs)}, read as {hint}{form}"
        )


def batch_and_heads(name: str, tensor: Tensor, layout: str) -> Splits:
    """`OpSpec.splits` for q, k and v in a batch. A dimension that broadcasts is not split."""
    if name == "attn_mask":
        dims = {"batch": tensor.ndim - 4, "heads": tensor.ndim - 3}
    elif name == "attn_sink":
        dims = {"heads": 0}
    else:
        dims = {"batch": 0, "heads": 1 if layout == "HND" or name == "lse" else 2}
    return {way: dim for way, dim in dims.items() if dim >= 0 and tensor.shape[dim] != 1}


@dataclass(kw_only=True)
class QKVCall(Call):
    precision_on_cpu: ClassVar[str]  # what "auto" means without matrix units

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None = None
    tensor_layout: str  # "HND", "NHD", or "THD" for packed sequences
    scale: float  # `check` replaces None with the default
    precision: str  # as the caller gave it; see `precision_on`

    def heads_first(self, tensor: Tensor) -> Tensor:
        """View a tensor that is in the call's layout as [B, H, T, D]."""
        if self.tensor_layout == "HND":
            return tensor
        return (tensor if self.tensor_layout == "NHD" else tensor[None]).transpose(1, 2)

    def lse_shape(self) -> tuple[int, ...]:
        """The shape of the LSE: [B, H, Tq], or [H, total] for packed sequences."""
        return tuple(self.heads_first(self.q).shape[self.tensor_layout == "THD" : 3])

    def batched(self, lse: Tensor) -> Tensor:
        """View a tensor that is shaped as the LSE as [B, H, Tq]."""
        return lse[None] if self.tensor_layout == "THD" else lse

    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys."""
        token = _LAYOUTS[self.tensor_layout][3]
        return self.q.shape[token], self.k.shape[token]

    def head_dim(self) -> int:
        """The larger of the head dimensions of q and v."""
        return max(self.q.shape[-1], self.v.shape[-1])

    def precision_on(self, target: Target) -> str:
        if self.precision != "auto":
            return self.precision
        if target.family is None:
            return self.precision_on_cpu
        return "int8" if target.fp8 is None else "int8_fp8"

    def new_output(self) -> Tensor:
        return output_like(self.q, self.v.shape[-1])

    def new_result(self) -> Result:
        return self.new_output()

    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.v.numel() == 0

    def empty_result(self) -> Result:
        return self.new_output().zero_()

    def kind(self) -> Hashable:
        dims = self.q.shape[-1], self.v.shape[-1]
        return self.q.dtype, dims, self.precision, self.attn_mask is None, self.scale < 0

    def portable_refusal(self, target: Target) -> str | None:
        if self.head_dim() > MAX_HEAD_DIM:
            return f"the kernels take a head dimension of at most {MAX_HEAD_DIM}"
        if self.precision == "int8_fp8" and target.fp8 is None:
            return (
                f"{target.arch} has no FP8 matrix units; use precision 'int8' or 'auto', or "
                "'int8_int8' for 8-bit values"
            )
        return None

    def _tuning_key(self, op: str, traits: str, target: Target) -> tuple[str, int]:
        traits += " fp32" * (self.q.dtype == torch.float32)
        name = f"{op} {self.precision_on(target)} d{padded(self.head_dim())}{traits}"
        return name, self.q.numel() * self.lengths()[1]

    def _sample(self: _Self, random: Random) -> _Self:
        """This call on small random q, k and v in layout "NHD", with two heads on one KV head."""
        dim, dim_v, mask = self.q.shape[-1], self.v.shape[-1], None
        q, k, v = (
            random.normal(1, SAMPLE_TOKENS, heads, size)
            for heads, size in ((2, dim), (1, dim), (1, dim_v))
        )
        if self.attn_mask is not None:  # tiles that are fully visible, then partly hidden ones
            mask = random.normal(1, 1, 1, SAMPLE_TOKENS) > 0
            mask[..., :200] = True
        scale = -(dim**-0.5) if self.scale < 0 else dim**-0.5
        return dataclasses.replace(
            self, q=q, k=k, v=v, attn_mask=mask, tensor_layout="NHD", scale=scale
        )
