"""Who is measured: PyTorch's own way and our op. `peers/` has the others."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchattn_ops import ops
from torchattn_ops.cli.baseline import math_in_pieces, needs_pieces
from torchattn_ops.cli.benchmark.cases import DSV4_DIM, DSV4_WINDOW, Case, Variant
from torchattn_ops.core._compat.sdpa import sdpa_kernel_name
from torchattn_ops.ops.dsv4.pages import is_fp8
from torchattn_ops.ops.dsv4.torch import read_rows

Inputs = tuple[Tensor, ...]
Attend = Callable[[], Tensor]
DSV4_ARGUMENTS = (DSV4_WINDOW, DSV4_DIM**-0.5)


class Unusable(Exception):
    """Why a contender cannot be timed, in words for the report."""


class CannotServe(Unusable):
    """A peer has no such call."""


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    role: str  # "baseline", "ours" or "peer"
    bind: Callable[[], Attend]  # makes the call, with whatever it keeps in memory
    variant: Variant
    precision: str | None = None
    backend: str | None = None  # as requested
    sdpa_kernel: str | None = None

    @property
    def kernel(self) -> tuple[str | None, ...]:
        """What it has in common with itself in another variant."""
        return self.name, self.precision, self.backend


def _gather_attention(
    q: Tensor, window_pool: Tensor, cmp_pool: Tensor, sink: Tensor, slots: Tensor
) -> Tensor:
    """DSV4 as one would write it in PyTorch, for slots that are all live."""

    def gather(pool: Tensor, at: Tensor) -> Tensor:
        return read_rows(pool, at, "ocp").to(q.dtype) if is_fp8(pool) else pool[at]

    parts = []
    for queries, at in zip(q.flatten(0, 1).split(512), slots.flatten(0, 1).split(512), strict=True):
        window, compressed = at[:, :DSV4_WINDOW], at[:, DSV4_WINDOW:]
        rows = torch.cat([gather(window_pool, window), gather(cmp_pool, compressed)], 1)
        logits = (queries @ rows.mT).float() * DSV4_DIM**-0.5
        weights = torch.cat([logits, sink[:, None].expand(len(at), -1, 1)], 2).softmax(2)
        parts.append(weights[..., :-1].to(q.dtype) @ rows)
    return torch.cat(parts).view(q.shape)


def baseline(case: Case, inputs: Inputs, variant: Variant) -> Contender:
    if case.op == "sparse_dsv4":
        gather = functools.partial(_gather_attention, *inputs)
        return Contender("torch gather", "baseline", lambda: gather, variant)
    q, k, v = (x if case.op == "sage" else x.transpose(1, 2) for x in inputs)
    tokens, visible = case.shape[1], variant.padding.mask(case.shape[1], q.device)
    kernel = sdpa_kernel_name(q, k, v, visible, is_causal=case.causal and visible is None)
    in_pieces = needs_pieces(kernel, q, k)

    def bind() -> Attend:
        sdpa: Callable[..., Tensor] = F.scaled_dot_product_attention
        mask, is_causal = visible, case.causal
        if in_pieces:
            sdpa = math_in_pieces
        elif is_causal and mask is not None:  # SDPA takes one or the other
            mask, is_causal = mask.expand(1, 1, tokens, tokens).tril(), False

        def attend() -> Tensor:
            out = sdpa(q, k, v, mask, is_causal=is_causal)
            return out if case.op == "sage" else out.transpose(1, 2)

        return attend

    return Contender(
        "SDPA", "baseline", bind, variant, sdpa_kernel=kernel + ", in pieces" * in_pieces
    )


def ours(
    case: Case, inputs: Inputs, variant: Variant, precision: str | None, backend: str
) -> Contender:
    def bind() -> Attend:
        call = functools.partial(getattr(ops, case.op), *inputs, backend=backend)
        if case.op == "sparse_dsv4":
            return functools.partial(call, *DSV4_ARGUMENTS)
        sparsity, mask = variant.sparsity, variant.padding.mask(case.shape[1], inputs[0].device)
        call = functools.partial(call, attn_mask=mask, precision=precision)
        if sparsity is None:
            return functools.partial(call, is_causal=case.causal)
        if case.op == "sol":
            return functools.partial(call, **sparsity.options())
        indices, sides = sparsity.block_indices(inputs[0]), (sparsity.block_size,) * 2
        return functools.partial(call, indices, block_size=sides, tensor_layout="NHD")

    return Contender("torchattn-ops", "ours", bind, variant, precision, backend)
