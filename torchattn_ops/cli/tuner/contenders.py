"""The ways of serving a call that are timed against each other."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops import ops
from torchattn_ops.cli.tuner.cases import Case, Size
from torchattn_ops.core._compat.sdpa import FUSED, sdpa_kernel_name
from torchattn_ops.core.backends import PACKAGES
from torchattn_ops.core.errors import Broken
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.profile import SDPA, Profile, Step
from torchattn_ops.sdpa import native_sdpa
from torchattn_ops.sdpa.function import Rules, make_sdpa
from torchattn_ops.sdpa.policy import make_policy
from torchattn_ops.sdpa.speed import Kind

# Through SDPA's interface, beside torch's own: every call replaced; the default patch, without Sol.
REPLACED, DENSE = "replaced", "dense"


class Refused(Exception):
    """The contender does not serve such a call, which is no fault."""


class Contender(NamedTuple):
    name: str
    way: str  # one of a profile's routes, `SDPA`, or one of the two above
    precision: str = "auto"
    tiles: tuple[str, Mapping[str, Any]] | None = None  # an entry for a profile's tiles

    def profile(self, so_far: Profile, case: Case, size: Size, target: Target) -> Profile:
        """One under which the call takes this way."""
        if self.way in (SDPA, REPLACED, DENSE):
            return so_far
        found = case.call(size, self.precision).tuning_key(target)
        routes: dict[str, tuple[Step, ...]] = {found[0]: (Step(0, self.way),)} if found else {}
        tiles = dict([self.tiles]) if self.tiles else so_far.tiles
        return dataclasses.replace(so_far, tiles=tiles, routes=routes)

    def _keywords(self, case: Case) -> dict[str, Any]:
        keywords = case.options() | {"backend": self.way if self.way in PACKAGES else "triton"}
        return keywords | ({} if self.precision == "auto" else {"precision": self.precision})

    def bind(self, case: Case, inputs: list[Any]) -> Callable[[], Tensor]:
        if self.way not in (SDPA, REPLACED, DENSE):
            return functools.partial(getattr(ops, case.op), *inputs, **self._keywords(case))
        function = native_sdpa
        if self.way == REPLACED:
            sol = case.op == "sol" and case.sol
            policy = make_policy(0, strict=True, precision=self.precision, sol=sol)
            function = make_sdpa(Rules(policy), native_sdpa)
        elif self.way == DENSE:
            function = make_sdpa(Rules(make_policy()), native_sdpa)
        return functools.partial(function, *inputs, is_causal=case.kind == "causal")

    def route(self, case: Case, inputs: list[Any]) -> str:
        """What serves the call. Raises unless that is this contender."""
        if self.way == SDPA:
            kernel = sdpa_kernel_name(*inputs, is_causal=case.kind == "causal")
            if kernel not in FUSED:  # it would need memory for every logit
                raise Refused("torch has no fused kernel")
            return kernel
        if self.way in (REPLACED, DENSE):
            return str(sdpa_kind(case, inputs[0].device).long_route())
        route = ops.explain(case.op, *inputs, **self._keywords(case))
        if self.way == (route.kernels or route.backend):
            return self.way
        reason = route.why_portable or next(iter(route.refused.values()), "another one serves")
        raise RuntimeError(reason) if isinstance(reason, Broken) else Refused(reason)


def sdpa_kind(case: Case, device: torch.device) -> Kind:
    return Kind(
        case.op, device, case.dtype, (case.dim, case.dim), case.kind == "causal",
        case.mask, "auto", "auto", tuple(case.sol.items()),
    )  # fmt: skip
