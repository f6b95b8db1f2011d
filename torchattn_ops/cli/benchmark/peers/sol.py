"""Sol's peers. q, k and v are [B, T, H, D]."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from torchattn_ops.cli.benchmark.cases import Case, Sparsity, Variant
from torchattn_ops.cli.benchmark.contenders import Attend, CannotServe, Inputs


def sol_attn(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    assert variant.sparsity
    tau = variant.sparsity.tau
    if variant != Variant(Sparsity(tau)):
        raise CannotServe("it has only tau: no keep, no grouping by content and no mask")
    return lambda: module.sol_attn(*inputs, tau=tau)


def kitchen(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    """Where it has no kernel it would run its definition, in memory quadratic in the length."""
    assert variant.sparsity
    q, (tau, keep, grouping, _) = inputs[0], variant.sparsity
    if variant.padding.keys:
        raise CannotServe("its mask does not apply to the summaries")
    if q.dtype == torch.float32:
        raise CannotServe("on most GPUs it has no kernel for fp32")
    if not module.sol_attn_is_available(q.device, q.shape[3]):
        raise CannotServe(f"it has no kernel for D = {q.shape[3]} on this device")
    options: dict[str, Any] = {"tau": tau} if keep is None else {"topk_ratio": keep}
    if grouping == "content":
        if keep is None:
            raise CannotServe("it groups by content with keep, not tau")
        options["key_order_from"] = 0
    return lambda: module.sol_attn(*inputs, **options)
