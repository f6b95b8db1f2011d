"""Context managers for tests: pretend to have another GPU, or make small calls count as large."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torchattn_ops.core import cache
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.limits import limits
from torchattn_ops.core.target import Target, assumed_targets, parse_target


@contextlib.contextmanager
def assume_target(arch: str) -> Iterator[Target]:
    """Treat tensors as being on the GPU `arch` ("gfx1201", "sm90", ...), in every thread.

    Routing and launch settings are that GPU's, and the Triton backend launches as usual: into
    the interpreter under `TRITON_INTERPRET=1`, otherwise into the active Triton driver.
    """
    target = dataclasses.replace(parse_target(arch), assumed=True)
    assumed_targets.append(target)
    try:
        yield target
    finally:
        assumed_targets.remove(target)


@contextlib.contextmanager
def override_limits(**values: Any) -> Iterator[None]:
    """Change the planning limits in every thread. `core/limits.py` lists the fields."""
    before = dataclasses.asdict(limits)
    for name in values.keys() - before.keys():
        raise ArgumentError(f"unknown limit {name!r}; the limits are {tuple(before)}")

    def apply(chosen: dict[str, Any]) -> None:
        for name, value in chosen.items():
            setattr(limits, name, value)
        cache.forget()

    apply(values)
    try:
        yield
    finally:
        apply(before)
