"""The op sol."""

from __future__ import annotations

import torch
from torch import Tensor

from .._compat.shapes import certainly
from ..calls import SolCall
from ..errors import ArgumentError
from .checks import check_choice, check_finite, check_qkv, checked_scale
from .library import define_op
from .spec import OpSpec, batch_and_heads

THRESH_TYPES = ("diag", "exact")
KV_SPLITS = (1, 2, 4)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    precision: str = "auto",
    backend: str = "auto",
) -> SolCall:
    check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    check_choice("thresh_type", thresh_type, THRESH_TYPES)
    check_choice("kv_splits", kv_splits, KV_SPLITS)
    check_finite("tau", tau)
    check_qkv(q, k, v, tensor_layout, precision, backend)
    token = 2 if tensor_layout == "HND" else 1
    tokens = q.shape[token]
    if certainly(tokens != k.shape[token]):
        raise ArgumentError(
            f"sol is self-attention, so q and k must have the same length; got {tokens} and "
            f"{k.shape[token]} tokens with tensor_layout={tensor_layout!r}. Use sage otherwise."
        )
    start = tokens - sink_tokens if sink_start is None else sink_start
    if certainly((sink_tokens < 0) | (start < 0) | (start + sink_tokens > tokens)):
        raise ArgumentError(
            f"sink_start={sink_start} and sink_tokens={sink_tokens} must give a range inside "
            f"the sequence of {tokens} tokens"
        )
    scale = checked_scale("scale", scale, q.shape[-1])
    return SolCall(
        "sol", q, k, v, layout=tensor_layout, scale=scale, precision=precision, tau=tau,
        thresh_type=thresh_type, sink_start=start, sink_tokens=sink_tokens,
        exact_sink_queries=exact_sink_queries,
    )  # fmt: skip


SOL = define_op(
    OpSpec(
        name="sol",
        arguments="Tensor q, Tensor k, Tensor v, *, float? scale=None, float tau=1.0, "
        'str thresh_type="diag", int kv_splits=1, SymInt sink_tokens=0, SymInt? sink_start=None, '
        'bool exact_sink_queries=False, str tensor_layout="NHD", str precision="auto", '
        'str backend="auto"',
        prepare=_prepare,
        splits=batch_and_heads,
        default_layout="NHD",
        packages=("aiter",),
    )
)


def sol(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    exact_sink_queries: bool = False,
    tensor_layout: str = "NHD",
    precision: str = "auto",
    backend: str = "auto",
) -> Tensor:
    """Sol-Attn: lossy, block-sparse, non-causal self-attention.

    Each block of 64 queries attends exactly to the key blocks that score highest for it and
    to its neighbours. Every other block is replaced by its mean key and mean value.

    Args:
        q, k, v: fp16, bf16 or fp32, of one length. The heads of k and v must divide q's.
        scale: multiplies the logits; the default is `D ** -0.5`.
        tau: a block is exact when it scores this many standard deviations above the mean.
        thresh_type: "diag" estimates that deviation channel by channel; "exact" computes it.
        kv_splits: 1, 2 or 4. A scheduling hint; the result does not depend on it.
        sink_tokens, sink_start: keys that are exact for every query. Without `sink_start`
            they are the last `sink_tokens`.
        exact_sink_queries: queries in the sink's blocks attend to every key exactly.
        tensor_layout: "NHD" for [B, T, H, D], "HND" for [B, H, T, D].
        precision, backend: as for `sage`.
    """
    return torch.ops.rocmattn.sol.default(
        q, k, v, scale=scale, tau=tau, thresh_type=thresh_type, kv_splits=kv_splits,
        sink_tokens=sink_tokens, sink_start=sink_start, exact_sink_queries=exact_sink_queries,
        tensor_layout=tensor_layout, precision=precision, backend=backend,
    )  # fmt: skip
