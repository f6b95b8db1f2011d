"""Where an op is expected to be faster than torch's SDPA: the rule for `min_tokens=None`."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any, NamedTuple

import torch

from torchattn_ops.core import variables
from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.core.registry import specs
from torchattn_ops.core.routing import Route, route
from torchattn_ops.core.target import target_of
from torchattn_ops.core.tuning.profile import FEWEST_TOKENS, FULL, OP, UNFUSED, Gains
from torchattn_ops.core.tuning.store import profile_for
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.tracing import constant, decide

# All queries share the mask's one row; or each has its own, which Sage reads for every tile.
KEY_MASKED, QUERY_MASKED = "key-masked", "query-masked"


class Work(NamedTuple):
    """What a call's speed depends on, beside its lengths."""

    device: torch.device
    dtype: torch.dtype
    heads: int  # B * H, on this rank
    dim: int
    dim_v: int
    causal: bool
    mask: str | None  # `KEY_MASKED` or `QUERY_MASKED`


class Gain(NamedTuple):
    """An op wins when a call reaches all of these."""

    queries: int  # enough to repay the passes over K and V
    keys: int  # enough to repay the pass over Q
    work: float  # B * H * Tq * Tk * D: enough to fill the GPU and hide the host's time
    head_dims: tuple[int, ...] = (64, 128)  # others are padded, which wastes the gain
    # Where it is not the GPU's "auto", such a precision needs this many times the queries, the keys
    # and the work. With None it never gains.
    int8: float | None = 1
    int8_int8: float | None = 1

    def times_at(self, precision: str) -> float | None:
        return {"int8": self.int8, "int8_int8": self.int8_int8}.get(precision, 1)


_ANY_DIM = tuple(range(48, 129))
_SM90_DIMS = (64, 80, 96, 128, 256)

# For each family of GPUs, the kinds of call that gain. A kind that is absent never does.
# "dense", "causal", "key-masked" and "query-masked" are Sage on 16-bit inputs; a family without a
# row for "key-masked" uses that of "dense". "fp32" is Sage on fp32 inputs of any of those kinds,
# for which torch has no fast kernel. "sol" is by position, "content" by content.
GAINS: dict[str, dict[str, Gain]] = {
    "hopper": {
        "dense": Gain(
            queries=4096, keys=4096, work=3e10, head_dims=_SM90_DIMS, int8=2, int8_int8=4
        ),
        "key-masked": Gain(
            queries=4096, keys=4096, work=2.5e10, head_dims=_SM90_DIMS, int8=2, int8_int8=None
        ),
        "causal": Gain(
            queries=6144, keys=6144, work=5e10, head_dims=(64, 128, 256), int8=2, int8_int8=None
        ),
        "fp32": Gain(queries=2048, keys=2048, work=5e9, head_dims=_ANY_DIM),
        "sol": Gain(queries=4096, keys=4096, work=5e10, head_dims=_ANY_DIM),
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
# An estimate of what repays the guards around the sageattention package.
_LEAST_SAGEATTENTION_WORK = 1e11
# A call with less work takes only the time of its launches, and its logits are a few MiB at most.
SLIGHT_WORK = 2**28

TOO_SHORT = "the call is too short to gain; min_tokens=0 replaces every call"


def fewest_tokens(policy: Policy) -> int:
    """A call with fewer queries or fewer keys than this is replaced only if `shortcut` says so."""
    if policy.min_tokens is not None:
        return policy.min_tokens
    return min(min(gain.queries, gain.keys) for row in GAINS.values() for gain in row.values())


class Least(NamedTuple):
    """The lengths from which an op should take a call."""

    queries: int
    keys: int
    work: int = 0
    queries_to_repay: int = 0  # these two are as in `Crossing`
    keys_to_repay: int = 0
    causal: bool = False
    heads: int = 1
    dim: int = 1

    def is_reached(self, queries: int, keys: int) -> bool:
        if not (self.queries or self.keys or self.work):
            return True
        long = (queries >= self.queries) & (keys >= self.keys)
        if self.work:
            long = long & (queries * keys * self.heads * self.dim >= self.work)
        if self.queries_to_repay or self.keys_to_repay:
            overhead = self.queries_to_repay * keys + self.keys_to_repay * queries
            long = long & (overhead <= queries * keys)
        return decide(long)


class Offer(NamedTuple):
    """An op takes a call of these lengths, at this precision."""

    least: Least
    precision: str
    fused: bool | None = None  # only if torch has a fused kernel for it, or only if not


class Kind(NamedTuple):
    """All that the offers for a call depend on."""

    op: str
    device: torch.device
    dtype: torch.dtype
    dims: tuple[int, int]
    causal: bool
    mask: str | None
    precision: str
    backend: str
    of_sol: tuple[tuple[str, Any], ...] | None

    @property
    def name(self) -> str:
        if self.op == "sol":
            return "content" if ("grouping", "content") in (self.of_sol or ()) else "sol"
        if self.dtype == torch.float32:
            return "fp32"
        if self.causal and self.mask != QUERY_MASKED:
            return "causal"
        return self.mask or "dense"

    @property
    def name_in_profile(self) -> str:
        """A profile has one row for masks, which is timed with a key mask."""
        return f"{'masked' if self.name == self.mask else self.name} d{self.dims[0]}"

    def gain_on(self, family: str) -> Gain | None:
        rows = GAINS.get(family, {})
        gain = rows.get(self.name, rows.get("dense") if self.name == KEY_MASKED else None)
        return gain if gain and all(dim in gain.head_dims for dim in self.dims) else None

    def long_route(self) -> str | None:
        """A profile's thresholds hold only while this is the route that they were timed with."""
        taken = self._replace(precision="auto").route()
        return taken.kernels or taken.backend

    def route(self) -> Route:
        """Of a long call: a profile may send short ones another way."""
        heads, tokens = 16, 32768
        rows = (torch.empty(dim, dtype=self.dtype, device=self.device) for dim in self.dims)
        q, v = (row.expand(1, heads, tokens, -1) for row in rows)
        options: dict[str, Any] = {"precision": self.precision, "backend": self.backend}
        if self.mask is not None:
            shape = (1, tokens) if self.mask == KEY_MASKED else (tokens, 1)
            options["attn_mask"] = q.new_empty(1, 1, *shape, dtype=torch.bool)
        if self.op == "sage":
            options["is_causal"] = self.causal
        else:  # the sink would not fit
            options.update((name, value) for name, value in self.of_sol or () if "sink" not in name)
            options["tensor_layout"] = "HND"
        return route(specs[self.op].prepare(q, q, v, **options))


def _is_the_fastest(kind: Kind) -> bool:
    """Whether its precision is the one that "auto" stands for."""
    return kind.precision in ("auto", "int8" if target_of(kind.device).fp8 is None else "int8_fp8")


def _expected(kind: Kind) -> Least | str:
    """From where `GAINS` expects such calls to gain, or why it expects none to."""
    name, is_fastest = kind.name, _is_the_fastest(kind)
    if kind.precision == "full" and name in ("dense", "causal", KEY_MASKED, QUERY_MASKED):
        return "without quantisation there is nothing to gain; min_tokens=0 replaces every call"
    at = "" if is_fastest else f" at {kind.precision!r}"
    no_gain = (
        f"{name} attention with head dimension {kind.dims[0]}{at} is not expected to gain on "
        f"this {kind.device.type} device; min_tokens=0 replaces every call"
    )
    family = target_of(kind.device).family or ""
    if kind.gain_on(family) is None:
        return no_gain

    taken = kind.route()
    gain = kind.gain_on("hopper, portable kernels" if taken.why_portable else family)
    if gain is None or (times := 1 if is_fastest else gain.times_at(kind.precision)) is None:
        return no_gain
    if taken.backend == "torch":
        return "no GPU kernel can serve the call; `torchattn-ops doctor` says why"
    least_work = _LEAST_SAGEATTENTION_WORK if taken.backend == "sageattention" else 0
    work = max(times * gain.work, least_work)
    return Least(int(times * gain.queries), int(times * gain.keys), int(work))


def _measured(kind: Kind) -> dict[str, Least | None]:
    """The profile's contests for such calls, if they were timed on the route that they take."""
    profile = profile_for(target_of(kind.device))
    if profile is None or kind.dims[0] != kind.dims[1]:
        return {}
    row = profile.sdpa.get(kind.name_in_profile)
    if row is None or kind.long_route() != row.route:
        return {}
    found = {contest: _as_least(row, contest) for contest in row.crossings}
    if kind.name == QUERY_MASKED:  # not timed; but it cannot gain where the cheaper mask does not
        found = {OP: None} if OP in row.crossings and row.crossings[OP] is None else {}
    if kind.precision == "full":
        return {OP: found[FULL]} if FULL in found else {}
    if kind.precision != "auto":
        if not _is_the_fastest(kind):
            return {}
        found.pop(FULL, None)
    return found


def _as_least(row: Gains, contest: str) -> Least | None:
    at = row.crossings[contest]
    if at is None:
        return None
    work = max(int(at.work), SLIGHT_WORK)  # below that, no profile is asked
    return Least(FEWEST_TOKENS, FEWEST_TOKENS, work, int(at.queries), int(at.keys))


def _serves(kind: Kind) -> bool:
    """False if a backend was named that would refuse."""
    is_named = kind.backend != "auto" or variables.value(variables.BACKEND) not in ("", "auto")
    return not is_named or kind.route().backend is not None


def _has_kernels(kind: Kind) -> bool:
    """They beat torch's math kernel at any size. The `torch` backend only saves its memory."""
    has_triton = "triton" in sys.modules or importlib.util.find_spec("triton") is not None
    return has_triton and kind.backend != "torch" and target_of(kind.device).family is not None


def _find_offers(kind: Kind) -> tuple[str, tuple[Any, ...]]:
    measured, offers = _measured(kind), []
    least = measured[OP] if OP in measured else _expected(kind)
    if least is None:
        least = f"the profile of this GPU found that {kind.name} attention does not gain"
    if isinstance(least, Least):
        # Where the profile speaks of calls without a fused kernel, the estimate does not.
        offers.append(Offer(least, kind.precision, True if UNFUSED in measured else None))
    if kind.op == "sage" and target_of(kind.device).vendor:
        lossless = "full" if kind.precision == "auto" else kind.precision
        if quantising := measured.get(UNFUSED):
            offers.append(Offer(quantising, kind.precision, fused=False))
        if _serves(kind._replace(precision=lossless)):
            if faster := measured.get(FULL):
                offers.append(Offer(faster, lossless))
            least_work = 0 if _has_kernels(kind) else SLIGHT_WORK
            offers.append(Offer(Least(0, 0, least_work), lossless, fused=False))
    reason = least if isinstance(least, str) else TOO_SHORT
    return reason, tuple((tuple(each.least)[:-3], *each[1:]) for each in offers)


@run_while_tracing
def _offers(*facts: Any) -> tuple[str, tuple[Any, ...]]:
    """As plain tuples, which a trace can take for constants."""
    kind = Kind(*facts)
    return remembered(_find_offers, kind, kind.device, kind)


def offers_for(op: str, policy: Policy, work: Work) -> tuple[list[Offer], str]:
    """The op's offers for such a call, best first, and the reason if it takes up none."""
    if policy.min_tokens is not None:
        return [Offer(Least(policy.min_tokens, policy.min_tokens), policy.precision)], TOO_SHORT
    dims = constant(work.dim), constant(work.dim_v)
    reason, found = _offers(
        op, work.device, work.dtype, dims, work.causal, work.mask, policy.precision,
        policy.backend, policy.sol,
    )  # fmt: skip
    of_call = (work.causal, work.heads, dims[0])
    return [Offer(Least(*(least + of_call)), *rest) for least, *rest in found], reason
