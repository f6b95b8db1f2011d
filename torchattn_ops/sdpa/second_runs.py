"""Warn if a patch ends between the two runs of a checkpoint, so that torch would get the second."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

from torchattn_ops.core._compat import recompute
from torchattn_ops.core.errors import FallbackWarning

# The policies and integrations that have served a first run since their last second run.
_awaiting: set[Hashable] = set()


def note_run(owner: Hashable) -> None:
    """Record that an op serves an eager call which may be either run of a checkpoint."""
    if recompute.is_in_backward():
        _awaiting.discard(owner)
    else:
        _awaiting.add(owner)


def warn_if_awaited(owner: Hashable) -> None:
    if owner in _awaiting:
        _awaiting.discard(owner)
        warnings.warn(
            "torchattn_ops is being undone after it served attention inside a checkpoint, and "
            "before any backward pass. One that comes now would recompute with torch's attention, "
            "and fail or give wrong gradients; call backward() inside the `with` block.",
            FallbackWarning,
            stacklevel=3,
        )
