"""The ops' definitions in float64, for tests and self-checks. Memory is quadratic in the length.

Nothing here is shared with a backend, so that a mistake in one cannot hide in the other.
"""

from __future__ import annotations

import math

from torch import Tensor

from .dense import sage, sage_varlen, sage_with_lse
from .dsv4 import fp8_rows, pool_rows, sparse_dsv4, sparse_dsv4_with_lse
from .sparse import block_sparse, sol, sol_blocks

__all__ = [
    "TOLERANCE",
    "block_sparse",
    "fp8_rows",
    "pool_rows",
    "relative_error",
    "sage",
    "sage_varlen",
    "sage_with_lse",
    "sol",
    "sol_blocks",
    "sparse_dsv4",
    "sparse_dsv4_with_lse",
]

# The relative L2 error that each precision keeps on random normal inputs.
TOLERANCE = {"full": 0.005, "int8": 0.015, "int8_int8": 0.02, "int8_fp8": 0.045}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error; infinite if `actual` is not finite, absolute if `expected` is zero."""
    expected = expected.double()
    error = (actual.to(expected) - expected).norm().item() / (expected.norm().item() or 1.0)
    return error if math.isfinite(error) else math.inf
