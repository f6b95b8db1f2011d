"""Who is measured: PyTorch's own way, our op, and the peers that are installed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..._compat.sdpa import sdpa_kernel_name
from ...backends import optional
from ...backends.failures import Broken
from ...backends.torch.pages import read_rows
from ...pages import is_fp8
from ...target import target_of
from ..baseline import math_in_pieces, needs_pieces
from ..environment import installed_version
from .cases import DSV4_DIM, DSV4_WINDOW, Case, Sparsity

Inputs = tuple[Tensor, ...]
Attend = Callable[[], Tensor]
_DSV4_ARGUMENTS = (DSV4_WINDOW, DSV4_DIM**-0.5)


@dataclass(frozen=True)
class Contender:
    name: str
    role: str  # "baseline", "ours" or "peer"
    attend: Attend | str  # the call, or why it cannot be made
    sparsity: Sparsity | None = None
    precision: str | None = None
    backend: str | None = None  # as requested
    sdpa_kernel: str | None = None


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


def baseline(case: Case, inputs: Inputs) -> Contender:
    if case.op == "sparse_dsv4":
        return Contender("torch gather", "baseline", lambda: _gather_attention(*inputs))
    q, k, v = (x if case.op == "sage" else x.transpose(1, 2) for x in inputs)
    kernel = sdpa_kernel_name(q, k, v, is_causal=case.causal)
    sdpa: Callable[..., Tensor] = F.scaled_dot_product_attention
    if needs_pieces(kernel, q, k):
        sdpa, kernel = math_in_pieces, f"{kernel}, in pieces"

    def attend() -> Tensor:
        out = sdpa(q, k, v, is_causal=case.causal)
        return out if case.op == "sage" else out.transpose(1, 2)

    return Contender("SDPA", "baseline", attend, sdpa_kernel=kernel)


def ours(
    case: Case, inputs: Inputs, sparsity: Sparsity | None, precision: str | None, backend: str
) -> Contender:
    call = functools.partial(getattr(ops, case.op), *inputs, backend=backend)
    if case.op == "sage":
        call = functools.partial(call, is_causal=case.causal, precision=precision)
    elif sparsity is None:
        call = functools.partial(call, *_DSV4_ARGUMENTS)
    else:
        mask, options = sparsity.mask(case.shape[1], inputs[0].device), sparsity.options()
        if case.op == "block_sparse":
            options = {"block_indices": sparsity.block_indices(inputs[0]), "tensor_layout": "NHD"}
        call = functools.partial(call, attn_mask=mask, **options, precision=precision)
    return Contender("torchattn-ops", "ours", call, sparsity, precision, backend)


def _sageattention(module: ModuleType, case: Case, inputs: Inputs, tau: float | None) -> Attend:
    q, k, v = inputs
    k = k.clone()  # version 1 centres K in place
    return lambda: module.sageattn(q, k, v, tensor_layout="HND", is_causal=case.causal)


def _kitchen_int8(module: ModuleType, case: Case, inputs: Inputs, tau: float | None) -> Attend:
    return lambda: module.int8_attention(*inputs)


def _sol_attn(module: ModuleType, case: Case, inputs: Inputs, tau: float | None) -> Attend:
    return lambda: module.sol_attn(*inputs, tau=tau)


def _freetoken(module: ModuleType, case: Case, inputs: Inputs, tau: float | None) -> Attend:
    return lambda: module.sparse_attn_paged(*inputs, *_DSV4_ARGUMENTS)


def _flash_mla(module: ModuleType, case: Case, inputs: Inputs, tau: float | None) -> Attend:
    """Joining the pools, splitting the slots and scheduling are left out of its time."""
    q, window_pool, cmp_pool, sink, slots = inputs
    window, compressed = (
        slots[..., :DSV4_WINDOW].contiguous(),
        slots[..., DSV4_WINDOW:].contiguous(),
    )
    if not is_fp8(window_pool):
        rows = torch.cat([window_pool, cmp_pool])[:, None]
        both = torch.cat([window, compressed + len(window_pool)], 2).flatten(0, 1)[:, None]
        arguments = q.flatten(0, 1), rows, both, DSV4_DIM**-0.5
        return lambda: module.flash_mla_sparse_fwd(*arguments, attn_sink=sink)[0].view(q.shape)
    schedule, _ = module.get_mla_metadata()
    return lambda: module.flash_mla_with_kvcache(
        q, window_pool[:, :, None], None, None, DSV4_DIM, schedule, is_fp8_kvcache=True,
        indices=window, attn_sink=sink, extra_k_cache=cmp_pool[:, :, None],
        extra_indices_in_kvcache=compressed,
    )[0]  # fmt: skip


@dataclass(frozen=True)
class _Peer:
    op: str
    module: str
    bind: Callable[[ModuleType, Case, Inputs, float | None], Attend]
    has_causal: bool = False
    has_fp8_pages: bool = False


_PEERS = (
    _Peer("sage", "sageattention", _sageattention, has_causal=True),
    _Peer("sage", "comfy_kitchen", _kitchen_int8),
    _Peer("sol", "sol_attn", _sol_attn),
    _Peer("sol", "comfy_kitchen", _sol_attn),
    _Peer("sparse_dsv4", "freetoken.kernel.triton.dsv4.sparse_attn", _freetoken),
    _Peer("sparse_dsv4", "flash_mla", _flash_mla, has_fp8_pages=True),
)


def peers(case: Case, inputs: Inputs, sparsity: Sparsity | None) -> Iterator[Contender]:
    target, tau = target_of(inputs[0].device), sparsity.tau if sparsity else None
    if sparsity not in (None, Sparsity(tau)):  # they have no other option
        return
    for peer in _PEERS:
        if peer.op != case.op or (case.causal and not peer.has_causal):
            continue
        if case.inputs == "fp8" and not peer.has_fp8_pages:
            continue
        package = peer.module.partition(".")[0]
        module = optional.load(package, target)
        if not isinstance(module, str):
            module = optional.load(peer.module, target)
        elif not isinstance(module, Broken):
            continue
        name = f"{package} {installed_version(package) or ''}".strip()
        attend = module if isinstance(module, str) else peer.bind(module, case, inputs, tau)
        yield Contender(name, "peer", attend, sparsity)
