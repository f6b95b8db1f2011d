"""Where an op is expected to be faster than torch's SDPA: the rule for `min_tokens=None`."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

import torch

from ..backends.triton import has_hopper_kernels
from ..ops import explain
from ..routing import BACKEND_VARIABLE
from ..target import target_of
from .policy import Policy
from .tracing import constant, holds, run_while_tracing


class Gain(NamedTuple):
    """An op wins when a call reaches all of these."""

    queries: int  # enough to repay the passes over K and V
    keys: int  # enough to repay the pass over Q
    work: float  # B * H * Tq * Tk * D: enough to fill the GPU and hide the host's time
    head_dims: tuple[int, ...] = (64, 128)  # others are padded, which wastes the gain


_ANY_DIM = tuple(range(48, 129))

# For each family of GPUs, the kinds of call that gain. A kind that is absent never does.
# "dense", "causal" and "masked" are Sage on 16-bit inputs. "fp32" is Sage on fp32 inputs of any
# of those kinds, for which torch has no fast kernel.
GAINS: dict[str, dict[str, Gain]] = {
    "hopper": {
        "dense": Gain(4096, 4096, 1e11, (64, 80, 96, 128)),
        "causal": Gain(8192, 8192, 1e11),
        "fp32": Gain(2048, 2048, 5e9, _ANY_DIM),
        "sol": Gain(4096, 4096, 5e10, _ANY_DIM),
    },
    "hopper, portable kernels": {
        "dense": Gain(16384, 16384, 4e11),
        "fp32": Gain(2048, 2048, 5e9, _ANY_DIM),
        "sol": Gain(4096, 4096, 5e10, _ANY_DIM),
    },
    # Every row from here on is an estimate; none was measured.
    "ampere": {
        "dense": Gain(4096, 4096, 3e10),
        "causal": Gain(8192, 8192, 1e11),
        "fp32": Gain(2048, 2048, 5e9, _ANY_DIM),
        "sol": Gain(4096, 4096, 2e10, _ANY_DIM),
    },
    "rdna4": {
        "dense": Gain(2048, 2048, 1e10),
        "causal": Gain(4096, 4096, 3e10),
        "masked": Gain(4096, 4096, 3e10),
        "fp32": Gain(2048, 2048, 2e9, _ANY_DIM),
        "sol": Gain(4096, 4096, 1e10, _ANY_DIM),
    },
    "rdna3": {  # its INT8 matrix instructions are no faster than its 16-bit ones
        "fp32": Gain(2048, 2048, 2e9, _ANY_DIM),
        "sol": Gain(4096, 4096, 1e10, _ANY_DIM),
    },
    "cdna": {
        "dense": Gain(16384, 16384, 2e11),
        "fp32": Gain(4096, 4096, 1e10, _ANY_DIM),
        "sol": Gain(8192, 8192, 5e10, _ANY_DIM),
    },
}

TOO_SHORT = "the call is too short to gain; min_tokens=0 replaces every call"


def fewest_tokens(policy: Policy) -> int:
    """No call with fewer queries or fewer keys than this is replaced, on any device."""
    if policy.min_tokens is not None:
        return policy.min_tokens
    return min(min(gain.queries, gain.keys) for row in GAINS.values() for gain in row.values())


def _row(device: torch.device, kind: str, precision: str) -> dict[str, Gain]:
    target = target_of(device)
    if target.family != "hopper":
        return GAINS.get(target.family or "", {})
    if precision == "int8" and kind in ("dense", "causal"):  # cuDNN's 16 bits are as fast
        return {}
    with contextlib.suppress(Exception):  # routing reports a Triton that fails to import
        if has_hopper_kernels():
            return GAINS["hopper"]
    return GAINS["hopper, portable kernels"]


@run_while_tracing
def _thresholds(
    device: torch.device, kind: str, precision: str, dim: int, value_dim: int
) -> tuple[Any, ...]:
    gain = _row(device, kind, precision).get(kind)
    if gain is None or dim not in gain.head_dims or value_dim not in gain.head_dims:
        return ()
    return gain.queries, gain.keys, int(gain.work)


@run_while_tracing
def _has_kernel(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    dims: tuple[int, int],
    causal: bool,
    masked: bool,
    precision: str,
    backend: str,
) -> bool:
    """Whether routing would give such a call to something faster than the `torch` backend."""
    q, v = (torch.empty(1, 1, 1, dim, dtype=dtype, device=device) for dim in dims)
    options: dict[str, Any] = {"precision": precision, "backend": backend}
    if op == "sage":
        mask = q.new_empty(1, 1, dtype=torch.bool) if masked else None
        options.update(attn_mask=mask, is_causal=causal)
    return explain(op, q, q, v, **options).backend != "torch"


@run_while_tracing
def _sageattention_is_ahead(device: torch.device) -> bool:
    q = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16, device=device)
    routes = (explain("sage", q, q, q, backend=name).backend for name in ("auto", "triton"))
    return not os.environ.get(BACKEND_VARIABLE) and tuple(routes) == ("sageattention", "triton")


def sage_backend(policy: Policy, device: torch.device) -> str:
    """`GAINS` holds for our kernels, so the default rule passes over the sageattention package."""
    by_default = policy.min_tokens is None and policy.backend == "auto"
    return "triton" if by_default and _sageattention_is_ahead(device) else policy.backend


def why_slower(
    op: str,
    policy: Policy,
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int, int],
    causal: bool,
    masked: bool,
) -> str | None:
    """None if the op should take a call whose `sizes` are (B * H, Tq, Tk, D, Dv), else why not."""
    heads, queries, keys, dim, value_dim = sizes
    if policy.min_tokens is not None:
        if policy.min_tokens == 0:
            return None
        long = holds(queries >= policy.min_tokens) and holds(keys >= policy.min_tokens)
        return None if long else TOO_SHORT
    if op == "sol":
        kind = "sol"
    elif dtype == torch.float32:
        kind = "fp32"
    elif policy.precision == "full":
        return "without quantisation there is nothing to gain; min_tokens=0 replaces every call"
    else:
        kind = "masked" if masked else "causal" if causal else "dense"
    dims = constant(dim), constant(value_dim)
    least = _thresholds(device, kind, policy.precision, *dims)
    if not least:
        return (
            f"{kind} attention with head dimension {dims[0]} is not expected to gain on "
            f"this {device.type} device; min_tokens=0 replaces every call"
        )
    work = heads * queries * keys * dims[0]
    if not holds((queries >= least[0]) & (keys >= least[1]) & (work >= least[2])):
        return TOO_SHORT
    if not _has_kernel(op, device, dtype, dims, causal, masked, policy.precision, policy.backend):
        return "no GPU kernel can serve the call; `torchattn-ops doctor` says why"
    return None
