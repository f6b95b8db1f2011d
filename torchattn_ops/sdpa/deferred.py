"""The op that lets an exported program choose, by each call's lengths, as an eager patch would."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from .._compat.torch import native_sdpa
from ..calls import output_like, output_strides
from ..ops.library import register_kernels
from ..ops.sage import SAGE
from .call import SdpaCall
from .function import attend
from .policy import policy_from_json
from .refusal import Surroundings


def _real(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, policy: str, **options: Any
) -> Tensor:
    """As in any export, grad mode changes no choice. Only what torch serves has a backward."""
    call = SdpaCall(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options)
    out = attend(policy_from_json(policy), native_sdpa, call, Surroundings())
    if out.stride() == output_strides(q.shape, q.stride(), v.shape[3]):
        return out
    return output_like(q, v.shape[3]).copy_(out)


def _fake(*args: Any, policy: str, **options: Any) -> Tensor:
    policy_from_json(policy)
    return SAGE.prepare(*args, **options).new_output()  # type: ignore[union-attr]


register_kernels(
    dataclasses.replace(
        SAGE,
        name="_sdpa",
        arguments="Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, str policy, "
        "bool is_causal=False, float? scale=None",
    ),
    _real,
    _fake,
    is_composite=True,
)
