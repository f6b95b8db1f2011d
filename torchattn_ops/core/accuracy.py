"""How far a result is from the exact one, and how far each precision may be."""

from __future__ import annotations

import math

from torch import Tensor

# The relative L2 error that each precision keeps on random normal inputs.
TOLERANCE = {"full": 0.005, "int8": 0.015, "int8_int8": 0.02, "int8_fp8": 0.045}
# The limit for the worst row is wider, because it is the largest of thousands of errors.
ROW_TOLERANCE = {precision: 3 * limit for precision, limit in TOLERANCE.items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error; infinite if `actual` is not finite, absolute if `expected` is zero."""
    expected = expected.double()
    error = (actual.to(expected) - expected).norm().item() / (expected.norm().item() or 1.0)
    return error if math.isfinite(error) else math.inf


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The worst row's distance, over its norm or the median row's, whichever is larger.

    Rows lie along the last dimension. The norm of a whole tensor hides one that is wrong.
    """
    expected = expected.double()
    norms = expected.norm(dim=-1)
    if not norms.any():
        return relative_error(actual, expected)
    scales = norms.clamp_min(norms[norms > 0].median())
    error = ((actual.to(expected) - expected).norm(dim=-1) / scales).max().item()
    return error if math.isfinite(error) else math.inf


def fault(actual: Tensor, expected: Tensor, precision: str) -> str | None:
    """Describe how a result misses its precision's tolerances, or return None if it meets them."""
    for name, error, limit in (
        ("error", relative_error(actual, expected), TOLERANCE[precision]),
        ("worst row's error", row_error(actual, expected), ROW_TOLERANCE[precision]),
    ):
        if error > limit:
            return f"{name} {error:.4f}, limit {limit:g}"
    return None
