"""The backends that can serve a call, and the order in which routing asks them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable

from torchattn_ops.core import sm90_check, variables
from torchattn_ops.core._compat.triton import interpreting, unavailable, without_gluon
from torchattn_ops.core.errors import Broken
from torchattn_ops.core.imports import load
from torchattn_ops.core.spec import Call, Result
from torchattn_ops.core.target import Target, is_capturing, why_no_family

PACKAGES = {"aiter": "amd", "sageattention": "nvidia"}  # optional, each for one vendor's GPUs
BACKENDS = (*PACKAGES, "triton", "torch")


class Candidate(abc.ABC):
    """A backend, or one of the `triton` backend's two sets of kernels."""

    def __init__(self, backend: str, kernels: str | None = None) -> None:
        self.backend, self.kernels, self.name = backend, kernels, kernels or backend

    def __repr__(self) -> str:
        return self.name

    @abc.abstractmethod
    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        """Why it cannot serve the call, or None if it can. `named`: the user asked for it.

        One that is installed but unusable raises here, or gives a `Broken` reason.
        """

    @abc.abstractmethod
    def plan(self, call: Call, target: Target) -> Callable[..., Result]:
        """A function of `call.tensors()` for every call that differs only in the tensors' values.

        It must keep none of this call's tensors. The call is accepted, and is not empty.
        """


class _Torch(Candidate):
    """The ops in plain PyTorch, in memory linear in the length. It serves every call."""

    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        return None

    def plan(self, call: Call, target: Target) -> Callable[..., Result]:
        call_with = call.with_other_tensors()
        return lambda *tensors: call_with(*tensors).run_in_torch(target)


class _Portable(Candidate):
    """The Triton kernels, one source for AMD and NVIDIA. Triton is imported on first use."""

    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        if target.vendor is None:
            return f"the kernels need an AMD or NVIDIA GPU, and the tensors are on {target.arch}"
        if target.family is None:
            return why_no_family(target)
        return call.portable_refusal(target) or unavailable()

    def plan(self, call: Call, target: Target) -> Callable[..., Result]:
        return call.kernel_plan(target, sm90=False)


class _Sm90(_Portable):
    """The Gluon kernels for Hopper, which use TMA and wgmma."""

    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        if reason := call.sm90_refusal(target) or super().refusal(call, target, named):
            return reason
        if variables.is_on(variables.PORTABLE):
            return f"{variables.PORTABLE} is set"
        if interpreting():
            return "Triton's interpreter cannot run Gluon"
        if reason := without_gluon():
            return reason
        if sm90_check.is_needed(call, target) and is_capturing(call.device):
            return Broken(
                "on this untested Triton release they must first be checked, which a graph capture "
                "does not allow; make one such call before capturing"
            )
        return None

    def plan(self, call: Call, target: Target) -> Callable[..., Result]:
        if sm90_check.is_needed(call, target):
            sm90_check.compare(call, target)
        return call.kernel_plan(target, sm90=True)


class _Adapter(Candidate):
    """An optional package, through the module of its name in adapters/."""

    def refusal(self, call: Call, target: Target, named: bool) -> str | None:
        return load(f"adapters.{self.backend}").refusal(call, target, named)

    def plan(self, call: Call, target: Target) -> Callable[..., Result]:
        return load(f"adapters.{self.backend}").plan(call, target)


SM90 = _Sm90("triton", kernels="sm90")
PORTABLE = _Portable("triton", kernels="portable")
TORCH = _Torch("torch")
_BY_NAME: dict[str, Candidate] = {"torch": TORCH, **{name: _Adapter(name) for name in PACKAGES}}


@functools.lru_cache(maxsize=64)
def candidates(packages: tuple[str, ...], target: Target, named: str | None) -> list[Candidate]:
    """The candidates for an op that `packages` have too. Each refuses the chips it cannot use."""
    is_hopper = target.family == "hopper"
    ours: list[Candidate] = [SM90, PORTABLE] if is_hopper else [PORTABLE]
    if named:
        return ours if named == "triton" else [_BY_NAME[named]]
    theirs = [_BY_NAME[name] for name in packages if PACKAGES[name] == target.vendor]
    # Only on Hopper have our kernels been timed against a package, and there they are faster.
    return [*ours, *theirs, TORCH] if is_hopper else [*theirs, *ours, TORCH]
