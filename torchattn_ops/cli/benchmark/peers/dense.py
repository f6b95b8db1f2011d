"""Sage's peers. q, k and v are [B, H, T, D]."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from torchattn_ops.cli.benchmark.cases import Case, Variant
from torchattn_ops.cli.benchmark.contenders import Attend, CannotServe, Inputs
from torchattn_ops.cli.benchmark.peers.compiling import compiled
from torchattn_ops.core.target import target_of

_FP8_MAX = 448.0


def sageattention(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    if variant.padding.keys:
        raise CannotServe("it takes no mask")
    q, k, v = inputs
    k = k.clone()  # version 1 centres K in place
    return lambda: module.sageattn(q, k, v, tensor_layout="HND", is_causal=case.causal)


def kitchen_int8(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    if case.causal:
        raise CannotServe("it has no causal kernel")
    mask = variant.padding.mask(case.shape[1], inputs[0].device)
    options = {} if mask is None else {"attn_mask": mask}
    return lambda: module.int8_attention(*inputs, **options)


def _flash_attention(
    module: ModuleType, case: Case, device: torch.device, variant: Variant
) -> Callable[..., Tensor]:
    """Padding at the end is cut from K and V, which is what its `seqused_k` amounts to."""
    target, hidden = target_of(device), variant.padding.hidden(case.shape[1])
    if target.vendor == "nvidia" and not target.arch.startswith(("sm8", "sm9")):
        raise CannotServe(f"it has no kernel for {target.arch}")  # a failed launch ends the process
    if hidden and variant.padding.at != "end":
        raise CannotServe("it takes no mask, only a number of keys")
    if hidden and case.causal:
        raise CannotServe("it takes no mask, and with fewer keys its causal diagonal moves")
    keys = case.shape[1] - len(hidden)

    def attend(q: Tensor, k: Tensor, v: Tensor, **descales: Tensor) -> Tensor:
        if hidden:
            k, v = k[:, :, :keys], v[:, :, :keys]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = module.flash_attn_func(q, k, v, causal=case.causal, **descales)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)  # some add the LSE

    return attend


def fa3(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    attend = _flash_attention(module, case, inputs[0].device, variant)
    return lambda: attend(*inputs)


def _to_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The three in E4M3, and the factors [B, H] that restore them."""
    values, descales = [], []
    for x in (q, k, v):
        descale = x.abs().amax((2, 3)).float().clamp_min(1e-12) / _FP8_MAX
        values.append((x.float() * (1 / descale)[:, :, None, None]).to(torch.float8_e4m3fn))
        descales.append(descale)
    return values, descales


def fa3_fp8(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    """Its time includes the cast, compiled, as ours includes quantising."""
    q, target = inputs[0], target_of(inputs[0].device)
    flash_attention = _flash_attention(module, case, q.device, variant)
    if target.vendor == "nvidia" and target.arch != "sm90":
        raise CannotServe(f"it has no FP8 kernel for {target.arch}")
    to_fp8 = compiled(_to_fp8, (q.shape, q.dtype, q.device))

    def attend() -> Tensor:
        values, (of_q, of_k, of_v) = to_fp8(*inputs)
        return flash_attention(*values, q_descale=of_q, k_descale=of_k, v_descale=of_v)

    return attend
