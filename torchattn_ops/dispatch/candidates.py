"""What can serve a call, and in which order it is asked."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ..imports import load
from ..target import Target

PACKAGES = {"aiter": "amd", "sageattention": "nvidia"}  # optional, each for one vendor's GPUs
BACKENDS = (*PACKAGES, "triton", "torch")


class Candidate(NamedTuple):
    """A backend, or one of the `triton` backend's two sets of kernels."""

    backend: str
    path: str  # of its module
    kernels: str | None = None

    @property
    def name(self) -> str:
        return self.kernels or self.backend

    @property
    def module(self) -> Any:
        """Has `refusal(call, target, named)`, which gives None or why it cannot serve the call.

        One that is installed but unusable raises there, or gives a `Broken` reason. For a call
        that it accepts and that is not empty, a set of kernels has `plan(call, target)`, which
        gives a `calls.Plan`. Every other backend has `run(call, target)`.
        """
        return load(self.path)


SM90 = Candidate("triton", "backends.triton.sm90", kernels="sm90")
PORTABLE = Candidate("triton", "backends.triton", kernels="portable")
TORCH = Candidate("torch", "backends.torch")


@functools.lru_cache(maxsize=64)
def candidates(packages: tuple[str, ...], target: Target, named: str | None) -> list[Candidate]:
    """`packages` are those that have the op. Each candidate refuses the chips it cannot use."""
    is_hopper = target.family == "hopper"
    ours = [SM90, PORTABLE] if is_hopper else [PORTABLE]
    if named:
        return ours if named == "triton" else [Candidate(named, f"backends.{named}")]
    theirs = [
        Candidate(name, f"backends.{name}") for name in packages if PACKAGES[name] == target.vendor
    ]
    # Only on Hopper have our kernels been timed against a package, and there they are faster.
    return [*ours, *theirs, TORCH] if is_hopper else [*theirs, *ours, TORCH]
