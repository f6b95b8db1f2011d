"""Where an op is expected to be faster than torch's SDPA: the rule for `min_tokens=None`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._compat.torch import run_while_tracing
from ..dispatch.plans import remembered
from ..dispatch.routing import route
from ..ops.library import specs
from ..target import target_of
from .policy import Policy
from .tracing import constant, decide


class Work(NamedTuple):
    """What a call's speed depends on, beside its lengths."""

    device: torch.device
    dtype: torch.dtype
    heads: int  # B * H, on this rank
    dim: int
    dim_v: int
    causal: bool
    masked: bool


class Gain(NamedTuple):
    """An op wins when a call reaches all of these."""

    queries: int  # enough to repay the passes over K and V
    keys: int  # enough to repay the pass over Q
    work: float  # B * H * Tq * Tk * D: enough to fill the GPU and hide the host's time
    head_dims: tuple[int, ...] = (64, 128)  # others are padded, which wastes the gain


_ANY_DIM = tuple(range(48, 129))

# For each family of GPUs, the kinds of call that gain. A kind that is absent never does.
# "dense", "causal" and "masked" are Sage on 16-bit inputs. "fp32" is Sage on fp32 inputs of any
# of those kinds, for which torch has no fast kernel. "sol" is by position, "content" by content.
GAINS: dict[str, dict[str, Gain]] = {
    "hopper": {
        "dense": Gain(queries=4096, keys=4096, work=1e11, head_dims=(64, 80, 96, 128)),
        "causal": Gain(queries=8192, keys=8192, work=1e11),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=5e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
    "hopper, portable kernels": {
        "dense": Gain(queries=16384, keys=16384, work=4e11),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=5e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
    # Every row from here on is an estimate; none was measured.
    "ampere": {
        "dense": Gain(queries=4096, keys=4096, work=3e10),
        "causal": Gain(queries=8192, keys=8192, work=1e11),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=2e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=8e10, head_dims=_ANY_DIM),
    },
    "blackwell": {  # torch's 16-bit kernels use its new matrix units; ours are not tuned for them
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=8e11, head_dims=_ANY_DIM),
    },
    "rdna4": {
        "dense": Gain(queries=2048, keys=2048, work=1e10),
        "causal": Gain(queries=4096, keys=4096, work=3e10),
        "masked": Gain(queries=4096, keys=4096, work=3e10),
        "fp32": Gain(queries=2048, keys=2048, work=2e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=4e10, head_dims=_ANY_DIM),
    },
    "rdna3": {  # its INT8 matrix instructions are no faster than its 16-bit ones
        "fp32": Gain(queries=2048, keys=2048, work=2e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=4e10, head_dims=_ANY_DIM),
    },
    "cdna": {
        "dense": Gain(queries=16384, keys=16384, work=2e11),
        "fp32": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "sol": Gain(queries=8192, keys=8192, work=5e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
}
# An estimate of what repays the guards around the sageattention package.
_LEAST_SAGEATTENTION_WORK = 1e11

TOO_SHORT = "the call is too short to gain; min_tokens=0 replaces every call"


def fewest_tokens(policy: Policy) -> int:
    """No call with fewer queries or fewer keys than this is replaced, on any device."""
    if policy.min_tokens is not None:
        return policy.min_tokens
    return min(min(gain.queries, gain.keys) for row in GAINS.values() for gain in row.values())


def _find_thresholds(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    dims: tuple[int, int],
    causal: bool,
    masked: bool,
    precision: str,
    backend: str,
    of_sol: tuple[tuple[str, Any], ...] | None,
) -> tuple[int, int, int] | str:
    """The least queries, keys and work at which such calls gain, or why none does."""
    if op == "sol":
        kind = "content" if ("grouping", "content") in (of_sol or ()) else "sol"
    elif dtype == torch.float32:
        kind = "fp32"
    elif precision == "full":
        return "without quantisation there is nothing to gain; min_tokens=0 replaces every call"
    else:
        kind = "masked" if masked else "causal" if causal else "dense"
    no_gain = (
        f"{kind} attention with head dimension {dims[0]} is not expected to gain on "
        f"this {device.type} device; min_tokens=0 replaces every call"
    )
    family = target_of(device).family or ""
    if kind not in GAINS.get(family, {}):
        return no_gain
    if family == "hopper" and precision == "int8" and kind in ("dense", "causal"):
        return no_gain  # cuDNN's 16 bits are as fast
    if not all(dim in GAINS[family][kind].head_dims for dim in dims):
        return no_gain

    q, v = (torch.empty(1, 1, 1, dim, dtype=dtype, device=device) for dim in dims)
    options: dict[str, Any] = {"precision": precision, "backend": backend}
    options["attn_mask"] = q.new_empty(1, 1, 1, 1, dtype=torch.bool) if masked else None
    if op == "sage":
        options["is_causal"] = causal
    else:  # the sink would not fit
        options.update((name, value) for name, value in of_sol or () if "sink" not in name)
    taken = route(specs[op].request(q, q, v, **options))
    gain = GAINS["hopper, portable kernels" if taken.why_portable else family].get(kind)
    if gain is None or not all(dim in gain.head_dims for dim in dims):
        return no_gain
    if taken.backend == "torch":
        return "no GPU kernel can serve the call; `torchattn-ops doctor` says why"
    least_work = _LEAST_SAGEATTENTION_WORK if taken.backend == "sageattention" else 0
    return gain.queries, gain.keys, int(max(gain.work, least_work))


@run_while_tracing
def _thresholds(op: str, device: torch.device, *facts: Any) -> tuple[int, int, int] | str:
    return remembered(_find_thresholds, (op, device, facts), device, op, device, *facts)


class Least(NamedTuple):
    """The lengths from which an op should take a call."""

    queries: int
    keys: int
    work: int = 0
    work_per_pair: int = 1  # of a query and a key

    def is_reached(self, queries: int, keys: int) -> bool:
        if not (self.queries or self.keys or self.work):
            return True
        long = (queries >= self.queries) & (keys >= self.keys)
        if self.work:
            long = long & (queries * keys * self.work_per_pair >= self.work)
        return decide(long)


def least_to_gain(op: str, policy: Policy, work: Work) -> Least | str:
    """From which lengths the op should take such a call, or why it never should."""
    if policy.min_tokens is not None:
        return Least(policy.min_tokens, policy.min_tokens)
    dims = constant(work.dim), constant(work.dim_v)
    least = _thresholds(
        op, work.device, work.dtype, dims, work.causal, work.masked, policy.precision,
        policy.backend, policy.sol,
    )  # fmt: skip
    return least if isinstance(least, str) else Least(*least, work.heads * dims[0])
