"""The op that lets an exported program choose, by each call's lengths, as an eager patch would."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.registry import register_kernels
from torchattn_ops.core.strides import output_like, output_strides
from torchattn_ops.ops.dense.op import SAGE
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.function import attend
from torchattn_ops.sdpa.policy import policy_from_json
from torchattn_ops.sdpa.refusal import Surroundings


def _real(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, policy: str, **options: Any
) -> Tensor:
    """As in any export, grad mode changes no choice. Only what torch serves has a backward."""
    call = SdpaCall(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options)
    out = attend(policy_from_json(policy), native_sdpa, call, Surroundings())
    if out.stride() == output_strides(q.shape, q.stride(), v.shape[3]):
        return out
    return output_like(q, v.shape[3]).copy_(out)


def _fake(*args: Any, policy: str, **options: Any) -> Any:
    policy_from_json(policy)
    return SAGE.prepare(*args, **options).new_result()


register_kernels(
    SAGE,
    _real,
    _fake,
    name="_sdpa",
    arguments="Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, str policy, "
    "bool is_causal=False, float? scale=None",
    is_composite=True,
)
