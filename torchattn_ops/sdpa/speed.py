"""Where an op is expected to be faster than torch's SDPA. `expected_gain` is the rule."""

from __future__ import annotations

import importlib.util
import math
import sys
from typing import Any, NamedTuple

import torch

from torchattn_ops.core import variables
from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.core.registry import specs
from torchattn_ops.core.routing import Route, route
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS, FULL, OP, UNFUSED, Crossing
from torchattn_ops.core.tuning.store import profile_for
from torchattn_ops.ops.sparse.from_sdpa import has_one_row
from torchattn_ops.sdpa.call import Broadcast, SdpaCall, is_dtensor
from torchattn_ops.sdpa.native import has_fused_kernel
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import CallContext
from torchattn_ops.sdpa.tracing import constant, decide, trusts_strides

# All queries share the mask's one row; or each has its own, which Sage reads for every tile.
KEY_MASKED, QUERY_MASKED = "key-masked", "query-masked"


class Gain(NamedTuple):
    """A row of `GAINS`. The op is faster than torch when a call reaches all three minimums."""

    queries: int  # enough to repay the passes over K and V
    keys: int  # enough to repay the pass over Q
    work: float  # B * H * Tq * Tk * D: enough to fill the GPU and hide the launches, at D <= 128
    head_dims: tuple[int, ...] = (64, 128)  # others are padded, which wastes the gain
    # What multiplies the three minimums at these precisions, unless that is the GPU's "auto".
    # With None the precision never gains.
    int8: float | None = 1
    int8_int8: float | None = 1

    def factor_at(self, precision: str) -> float | None:
        return {"int8": self.int8, "int8_int8": self.int8_int8}.get(precision, 1)


_ANY_DIM = tuple(range(48, 129))
_SM90_DIMS = (64, 80, 96, 128, 256)

# The default thresholds, by family of GPUs and kind of call. A kind that is absent never gains.
#   dense, causal, key-masked, query-masked: Sage on 16-bit inputs; key-masked defaults to dense
#   fp32: Sage on fp32 inputs of any of those kinds, for which torch has no fast kernel
#   sol, content: Sol with its keys grouped by position, and by content
# Less work can gain in a loop of calls, but not in a model, which then waits for the CPU.
GAINS: dict[str, dict[str, Gain]] = {
    "hopper": {
        "dense": Gain(
            queries=3072, keys=3072, work=3e10, head_dims=_SM90_DIMS, int8=2, int8_int8=5
        ),
        "key-masked": Gain(
            queries=3072, keys=3072, work=3e10, head_dims=_SM90_DIMS, int8=2, int8_int8=None
        ),
        "causal": Gain(
            queries=6144, keys=6144, work=3e10, head_dims=(64, 128, 256), int8=2, int8_int8=None
        ),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=3072, keys=3072, work=3e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
    "hopper, portable kernels": {
        "dense": Gain(queries=16384, keys=16384, work=4e11, int8=None, int8_int8=None),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=5e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
    # Every row from here on is an estimate; none was measured.
    "ampere": {
        "dense": Gain(queries=4096, keys=4096, work=3e10, int8=2, int8_int8=2),
        "causal": Gain(queries=8192, keys=8192, work=1e11, int8=2, int8_int8=2),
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
        "dense": Gain(queries=2048, keys=2048, work=1e10, int8=2, int8_int8=2),
        "causal": Gain(queries=4096, keys=4096, work=3e10, int8=2, int8_int8=2),
        "query-masked": Gain(queries=4096, keys=4096, work=3e10, int8=2, int8_int8=2),
        "fp32": Gain(queries=2048, keys=2048, work=2e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=4e10, head_dims=_ANY_DIM),
    },
    "rdna3": {  # its INT8 matrix instructions are no faster than its 16-bit ones
        "fp32": Gain(queries=2048, keys=2048, work=2e9, head_dims=_ANY_DIM, int8_int8=None),
        "sol": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=4e10, head_dims=_ANY_DIM),
    },
    "cdna": {
        "dense": Gain(queries=16384, keys=16384, work=2e11, int8=2, int8_int8=2),
        "fp32": Gain(queries=4096, keys=4096, work=1e10, head_dims=_ANY_DIM),
        "sol": Gain(queries=8192, keys=8192, work=5e10, head_dims=_ANY_DIM),
        "content": Gain(queries=8192, keys=8192, work=2e11, head_dims=_ANY_DIM),
    },
}
# An estimate of the work that repays the guards around the sageattention package.
_MIN_SAGEATTENTION_WORK = 1e11
# A call with less work takes only the time of its launches, and its logits are a few MiB at most.
SLIGHT_WORK = 2**28

TOO_SHORT = "the call is too short to gain; min_tokens=0 replaces every call"


def expected_gain(
    op: str, policy: Policy, call: SdpaCall, sizes: Broadcast, context: CallContext
) -> tuple[str | None, str]:
    """Decide whether `op`, "sage" or "sol", should take a call that it can serve.

    With `min_tokens`, the lengths alone decide. Otherwise the call must reach a threshold of the
    GPU's tuning profile or of `GAINS`, or torch must have no fused kernel for it. Under
    torch.compile, the graph is guarded on the answer.

    Returns:
        The precision at which to run the op and "", or None and why the op would not gain.
    """
    q, mask = call.query, call.attn_mask
    queries, keys = q.shape[-2], call.key.shape[-2]
    if policy.min_tokens is not None:
        is_long = Threshold(policy.min_tokens, policy.min_tokens).is_reached(queries, keys, 0)
        return (policy.precision, "") if is_long else (None, TOO_SHORT)

    dtype = q.dtype if context.autocast is None else context.autocast
    dims = constant(q.shape[-1]), constant(call.value.shape[-1])
    masked = None
    if mask is not None:
        masked = KEY_MASKED if has_one_row(mask, trusts_strides()) else QUERY_MASKED
    options = policy.precision, policy.backend, policy.sol
    cases, reason = _cases_for(op, q.device, dtype, dims, call.is_causal, masked, *options)
    heads = math.prod(sizes.batch) * sizes.heads // _ranks_sharing(q)
    for threshold, precision, if_fused in cases:
        # Asked first, so that a graph gets no guard on the lengths of a case that does not apply.
        if if_fused is not None and if_fused != has_fused_kernel(call, context):
            continue
        if Threshold(*threshold).is_reached(queries, keys, heads * dims[0]):
            return precision, ""
    return None, reason


def least_default_work() -> float:
    """The work below which a call reaches no row of `GAINS`."""
    return min(gain.work for rows in GAINS.values() for gain in rows.values())


def _ranks_sharing(q: Any) -> int:
    """The number of ranks among which the call's work is split."""
    if not is_dtensor(q):
        return 1
    return math.prod([q.device_mesh.size(i) for i, p in enumerate(q.placements) if p.is_shard()])


class Threshold(NamedTuple):
    """The smallest call that an op should take."""

    queries: int
    keys: int
    work: int = 0
    # From a profile's `Crossing`: queries_to_repay / Tq + keys_to_repay / Tk must be at most 1.
    queries_to_repay: int = 0
    keys_to_repay: int = 0

    def is_reached(self, queries: int, keys: int, work_per_logit: int) -> bool:
        """Whether a call is this large. `work_per_logit` is B * H * D."""
        if not (self.queries or self.keys or self.work):
            return True
        reached = (queries >= self.queries) & (keys >= self.keys)
        if self.work:
            reached = reached & (queries * keys * work_per_logit >= self.work)
        if self.queries_to_repay or self.keys_to_repay:
            overhead = self.queries_to_repay * keys + self.keys_to_repay * queries
            reached = reached & (overhead <= queries * keys)
        return decide(reached)


class Kind(NamedTuple):
    """A kind of call: all that its thresholds depend on."""

    op: str
    device: torch.device
    dtype: torch.dtype
    dims: tuple[int, int]  # the head dimensions of q and of v
    causal: bool
    mask: str | None  # `KEY_MASKED` or `QUERY_MASKED`
    precision: str
    backend: str
    sol_options: tuple[tuple[str, Any], ...] | None

    @property
    def name(self) -> str:
        """The name of its row in `GAINS`."""
        if self.op == "sol":
            return "content" if ("grouping", "content") in (self.sol_options or ()) else "sol"
        if self.dtype == torch.float32:
            return "fp32"
        if self.causal and self.mask != QUERY_MASKED:
            return "causal"
        return self.mask or "dense"

    @property
    def name_in_profile(self) -> str:
        """The name of its row in a profile, whose one row for masks is timed with a key mask."""
        return f"{'masked' if self.name == self.mask else self.name} d{self.dims[0]}"

    @property
    def has_auto_precision(self) -> bool:
        """Whether its precision is "auto", or the one that "auto" means on this GPU."""
        auto = "int8" if target_of(self.device).fp8 is None else "int8_fp8"
        return self.precision in ("auto", auto)

    def gain_on(self, family: str) -> Gain | None:
        rows = GAINS.get(family, {})
        gain = rows.get(self.name, rows.get("dense") if self.name == KEY_MASKED else None)
        return gain if gain and all(dim in gain.head_dims for dim in self.dims) else None

    def long_route(self) -> str | None:
        """Name the route of a long call at "auto". A profile's row holds only for that route."""
        taken = self._replace(precision="auto").route()
        return taken.kernels or taken.backend

    def route(self) -> Route:
        """Find where a long call of this kind goes. A profile may send short ones elsewhere."""
        heads, tokens = 16, 32768
        rows = (torch.empty(dim, dtype=self.dtype, device=self.device) for dim in self.dims)
        q, v = (row.expand(1, heads, tokens, -1) for row in rows)
        options: dict[str, Any] = {"precision": self.precision, "backend": self.backend}
        if self.mask is not None:
            shape = (1, tokens) if self.mask == KEY_MASKED else (tokens, 1)
            options["attn_mask"] = q.new_empty(1, 1, *shape, dtype=torch.bool)
        if self.op == "sage":
            options["is_causal"] = self.causal
        else:  # without the sink, which might not fit these keys
            options.update(pair for pair in self.sol_options or () if "sink" not in pair[0])
            options["tensor_layout"] = "HND"
        return route(specs[self.op].prepare(q, q, v, **options))


# A case in which an op takes a call: the fields of a `Threshold`, the precision, and whether torch
# must have a fused kernel (True), must have none (False), or may do either (None).
_Case = tuple[tuple[int, ...], str, bool | None]


@run_while_tracing
def _cases_for(*fields: Any) -> tuple[tuple[_Case, ...], str]:
    """Cache `_find_cases` for a `Kind`. A trace can take plain tuples for constants."""
    kind = Kind(*fields)
    return remembered(_find_cases, kind, kind.device, kind)


def _find_cases(kind: Kind) -> tuple[tuple[_Case, ...], str]:
    """List the cases in which the op takes such a call, best first, and why it may take none."""
    measured = _profile_thresholds(kind)
    cases: list[_Case] = []
    threshold = measured[OP] if OP in measured else _default_threshold(kind)
    if threshold is None:
        threshold = f"the profile of this GPU found that {kind.name} attention does not gain"
    if isinstance(threshold, Threshold):
        # If the profile has measured calls without a fused kernel, those follow their own case.
        cases.append((tuple(threshold), kind.precision, True if UNFUSED in measured else None))
    if kind.op == "sage" and target_of(kind.device).vendor:
        lossless = "full" if kind.precision == "auto" else kind.precision
        if quantising_gains := measured.get(UNFUSED):
            cases.append((tuple(quantising_gains), kind.precision, False))
        if _named_backend_serves(kind._replace(precision=lossless)):
            if full_gains := measured.get(FULL):
                cases.append((tuple(full_gains), lossless, None))
            # Our kernels beat torch's math kernel at any size; the torch backend only saves memory.
            cases.append(((0, 0, 0 if _has_kernels(kind) else SLIGHT_WORK), lossless, False))
    return tuple(cases), threshold if isinstance(threshold, str) else TOO_SHORT


def _default_threshold(kind: Kind) -> Threshold | str:
    """The threshold that `GAINS` gives such calls, or why they are not expected to gain."""
    if kind.precision == "full" and kind.name in ("dense", "causal", KEY_MASKED, QUERY_MASKED):
        return "without quantisation there is nothing to gain; min_tokens=0 replaces every call"
    at = "" if kind.has_auto_precision else f" at {kind.precision!r}"
    no_gain = (
        f"{kind.name} attention with head dimension {kind.dims[0]}{at} is not expected to gain on "
        f"this {kind.device.type} device; min_tokens=0 replaces every call"
    )
    family = target_of(kind.device).family or ""
    if kind.gain_on(family) is None:
        return no_gain

    taken = kind.route()
    gain = kind.gain_on("hopper, portable kernels" if taken.why_portable else family)
    if gain is None:
        return no_gain
    factor = 1 if kind.has_auto_precision else gain.factor_at(kind.precision)
    if factor is None:
        return no_gain
    if taken.backend == "torch":
        return "no GPU kernel can serve the call; `torchattn-ops doctor` says why"
    min_work = _MIN_SAGEATTENTION_WORK if taken.backend == "sageattention" else 0
    width = max(1, kind.dims[0] / 128) ** 2  # wider heads are more work, but fill the GPU no better
    work = max(factor * width * gain.work, min_work)
    return Threshold(int(factor * gain.queries), int(factor * gain.keys), int(work))


def _profile_thresholds(kind: Kind) -> dict[str, Threshold | None]:
    """The profile's thresholds for such calls, under `OP`, `FULL` and `UNFUSED`. None is never."""
    profile = profile_for(target_of(kind.device))
    if profile is None or kind.dims[0] != kind.dims[1]:
        return {}
    row = profile.sdpa.get(kind.name_in_profile)
    if row is None or kind.long_route() != row.route:
        return {}
    found = {name: _as_threshold(crossing) for name, crossing in row.crossings.items()}
    if kind.name == QUERY_MASKED:  # not timed; but it cannot gain where the cheaper mask does not
        found = {OP: None} if OP in found and found[OP] is None else {}
    if kind.precision == "full":
        return {OP: found[FULL]} if FULL in found else {}
    if kind.precision != "auto":
        if not kind.has_auto_precision:
            return {}
        found.pop(FULL, None)
    return found


def _as_threshold(crossing: Crossing | None) -> Threshold | None:
    if crossing is None:
        return None
    work = max(int(crossing.work), SLIGHT_WORK)  # an eager call with less goes to torch at once
    return Threshold(FEWEST_TOKENS, FEWEST_TOKENS, work, int(crossing.queries), int(crossing.keys))


def _named_backend_serves(kind: Kind) -> bool:
    """False only if the policy or the environment names a backend that refuses such calls."""
    is_named = kind.backend != "auto" or variables.value(variables.BACKEND) not in ("", "auto")
    return not is_named or kind.route().backend is not None


def _has_kernels(kind: Kind) -> bool:
    """Whether our Triton kernels can run on this GPU."""
    has_triton = "triton" in sys.modules or importlib.util.find_spec("triton") is not None
    return has_triton and kind.backend != "torch" and target_of(kind.device).family is not None
