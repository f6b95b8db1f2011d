"""Fast attention as `torch.ops.rocmattn.*`. Importing this package registers the ops."""

import importlib
from types import ModuleType

from ._compat.oldest import check_torch

check_torch()  # first: on an older torch the imports below fail, and do not say why

from . import graph, imports, testing
from .backends.promotion import count_promotions
from .dispatch import Route, call_counts, reset_call_counts
from .errors import ArgumentError, BackendError, FallbackWarning
from .graph import replace_sdpa
from .ops import (
    Blocks,
    block_sparse,
    explain,
    sage,
    sage_varlen,
    sage_with_lse,
    sol,
    sol_blocks,
    sparse_dsv4,
    sparse_dsv4_with_lse,
    write_fp8_pages,
)
from .patterns import to_block_indices
from .probing import probe
from .schedule import SolAttention
from .sdpa import patch_sdpa, scaled_dot_product_attention

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "Blocks",
    "FallbackWarning",
    "Route",
    "SolAttention",
    "block_sparse",
    "call_counts",
    "count_promotions",
    "explain",
    "patch_sdpa",
    "probe",
    "replace_sdpa",
    "reset_call_counts",
    "sage",
    "sage_varlen",
    "sage_with_lse",
    "scaled_dot_product_attention",
    "sol",
    "sol_blocks",
    "sparse_dsv4",
    "sparse_dsv4_with_lse",
    "testing",
    "to_block_indices",
    "write_fp8_pages",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("distributed", "integrations"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


imports.after_import("torch._dynamo", graph.register_with_dynamo)
imports.after_import(
    "torch.distributed.tensor", lambda: importlib.import_module(".ops.dtensor", __name__)
)
