"""A `Contender` is one way of computing a case: torch's own, ours, or another package's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchattn_ops import ops
from torchattn_ops.core._compat.sdpa import MATH, sdpa_kernel_name
from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.measure import indexer
from torchattn_ops.measure.cases import DSV4_DIM, DSV4_WINDOW, Case, Inputs, gathered
from torchattn_ops.ops.dsv4.pages import is_fp8
from torchattn_ops.ops.dsv4.torch_rows import read_rows
from torchattn_ops.sdpa import patch_sdpa

Attend = Callable[[], Any]  # it returns the output, or for `Case.backward` three gradients
MOST_LOGITS = 2**27  # at a time; SDPA's math kernel holds a few fp32 copies of them

# A contender's roles.
BASELINE = "baseline"  # SDPA, or for DSV4 plain PyTorch
OURS = "ours"  # the op, called directly
PEER = "peer"  # another package's kernel
PATCHED = "patched"  # the op, called as SDPA under a `patch_sdpa` that replaces every call
DEFAULT_PATCH = "default patch"  # dense attention, on Sage or on SDPA as `patch_sdpa()` chooses


class Unusable(Exception):
    """A contender cannot be timed. The message says why, in words for the report."""


class Refused(Unusable):
    """A contender does not serve such a call, which is no fault."""


@dataclass(frozen=True)
class Contender:
    """Unless it is a peer, it can be pickled and sent to a worker."""

    name: str
    role: str
    precision: str | None = None
    backend: str | None = None  # as requested
    route: str | None = None  # `tune` forces this one of a profile's `ROUTES`
    tiles: tuple[str, Mapping[str, Any]] | None = None  # `tune` forces this entry of its tiles
    bind_peer: Callable[[Case, Inputs], Attend] | None = None

    def in_force(self, case: Case) -> contextlib.AbstractContextManager[object]:
        """The context in which this contender's calls must be made."""
        if self.role == PATCHED:
            sol = case.sparsity.options() if case.sparsity else False
            return patch_sdpa(0, strict=True, precision=self.precision or "auto", sol=sol)
        return patch_sdpa() if self.role == DEFAULT_PATCH else contextlib.nullcontext()

    def arguments(self, case: Case, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with which this contender calls our op."""
        args, options = case.arguments(inputs, self.precision)
        return args, options | ({} if self.backend in (None, "auto") else {"backend": self.backend})

    def bind(self, case: Case, inputs: Inputs) -> Attend:
        """Make the call, which keeps alive whatever it needs in memory."""
        if not case.backward:
            return self._bind_forward(case, inputs)
        leaves = tuple(x.detach().requires_grad_() for x in inputs)
        grad_out = case.grad_out(inputs[0])
        with torch.enable_grad():
            forward = torch.enable_grad()(self._bind_forward(case, leaves))
        if self.tiles:  # they are the backward's, so the forward's time would only blur theirs
            out = forward()
            return lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
        return lambda: torch.autograd.grad(forward(), leaves, grad_out)

    def _bind_forward(self, case: Case, inputs: Inputs) -> Attend:
        if self.bind_peer:
            if case.scale is not None:
                raise Refused("the benchmark calls it only with the default scale")
            return self.bind_peer(case, inputs)
        if self.role == OURS:
            args, options = self.arguments(case, inputs)
            return functools.partial(getattr(ops, case.op), *args, **options)
        if self.role == BASELINE:
            return _bind_baseline(case, inputs)
        (q, k, v), mask, causal = inputs, case.mask(inputs[0].device), case.causal
        scale = case.scale
        return lambda: F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def baseline(case: Case) -> Contender:
    names = {"sparse_dsv4": "torch gather", "dsv4_indexer": "torch top-k"}
    return Contender(names.get(case.op, "SDPA"), BASELINE)


def _heads_first(case: Case, inputs: Inputs) -> Inputs:
    return inputs if case.heads_first else tuple(x.transpose(1, 2) for x in inputs)


def sdpa_kernel_of(case: Case, inputs: Inputs) -> str:
    """Name the baseline's kernel: "flash", "cudnn", "math", "math, in pieces" and so on."""
    (q, k, v), mask = _heads_first(case, inputs), case.mask(inputs[0].device)
    with torch.set_grad_enabled(case.backward):  # some kernels have no backward for some calls
        q, k, v = (x.detach().requires_grad_(case.backward) for x in (q, k, v))
        kernel = sdpa_kernel_name(q, k, v, mask, is_causal=case.causal and mask is None)
    is_large = q.shape[:-1].numel() * k.shape[-2] > MOST_LOGITS
    return kernel + ", in pieces" * (kernel == MATH and is_large)


def _bind_baseline(case: Case, inputs: Inputs) -> Attend:
    if case.is_dsv4:
        return functools.partial(_gather_attention, *inputs)
    if case.is_indexer:
        return indexer.bind_baseline(inputs, case.dtype)
    if case.is_paged:
        from torch.nn.attention.bias import causal_lower_right

        q, k, v = (x.transpose(1, 2) for x in gathered(case, inputs))
        bias = causal_lower_right(q.shape[2], k.shape[2]) if q.shape[2] > 1 else None
        return lambda: F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(
            1, 2
        )
    sdpa: Callable[..., Tensor] = native_sdpa
    mask, is_causal = case.mask(inputs[0].device), case.causal
    if sdpa_kernel_of(case, inputs).endswith("in pieces"):
        if case.backward:
            raise Refused("its math kernel would keep every logit for the backward")
        sdpa = _math_in_pieces
    elif is_causal and mask is not None:  # SDPA takes one or the other
        mask, is_causal = mask.expand(1, 1, *case.sizes[1:3]).tril(), False
    qkv = _heads_first(case, inputs)
    attend = functools.partial(sdpa, *qkv, mask, is_causal=is_causal, scale=case.scale)
    return attend if case.heads_first else lambda: attend().transpose(1, 2)


def _math_in_pieces(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Run SDPA's math kernel in bounded memory, on one head and some queries at a time.

    `visible` is a boolean mask over the keys alone.
    """
    out, rows = torch.empty_like(q), max(1, MOST_LOGITS // k.shape[2] // len(q))
    keys = None if visible is None else visible.view(1, -1)
    with sdpa_kernel(SDPBackend.MATH):
        for first in range(0, q.shape[2], rows):
            some, mask = slice(first, first + rows), keys
            if is_causal:
                mask = q.new_ones(q[0, 0, some].shape[0], k.shape[2], dtype=torch.bool).tril(first)
                mask = mask if keys is None else mask & keys
            for head in range(q.shape[1]):
                piece = q[:, head, some], k[:, head], v[:, head]
                out[:, head, some] = native_sdpa(*piece, mask, scale=scale)
    return out


def _gather_attention(
    q: Tensor, window_pool: Tensor, cmp_pool: Tensor, sink: Tensor, slots: Tensor
) -> Tensor:
    """Compute DSV4 as one would in plain PyTorch, for slots that are all live."""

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
