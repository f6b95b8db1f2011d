"""Fast attention as `torch.ops.rocmattn.*`. Importing this package registers the ops."""

from . import testing
from .errors import ArgumentError, BackendError, FallbackWarning
from .ops import explain, sage, sage_varlen, sage_with_lse, sol, sparse_dsv4
from .routing import Route, call_counts, reset_call_counts
from .sdpa import patch_sdpa, scaled_dot_product_attention

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "FallbackWarning",
    "Route",
    "call_counts",
    "explain",
    "patch_sdpa",
    "reset_call_counts",
    "sage",
    "sage_varlen",
    "sage_with_lse",
    "scaled_dot_product_attention",
    "sol",
    "sparse_dsv4",
    "testing",
]
