"""Help for testing GPU routes without the GPU."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from .target import Target, assumed_targets, parse_target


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
