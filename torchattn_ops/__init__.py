"""Fast attention as `torch.ops.rocmattn.*`. Importing this package registers the ops."""

import importlib
from typing import TYPE_CHECKING, Any

from torchattn_ops.core._compat.oldest import check_torch

check_torch()  # first: on an older torch the imports below fail, and do not say why

from torchattn_ops import distributed, graph, testing
from torchattn_ops.common.promotion import count_promotions
from torchattn_ops.core import imports
from torchattn_ops.core.counts import call_counts, reset_call_counts
from torchattn_ops.core.errors import ArgumentError, BackendError, FallbackWarning
from torchattn_ops.core.routing import Route
from torchattn_ops.graph import replace_sdpa
from torchattn_ops.measure.probe import probe
from torchattn_ops.ops import (
    Blocks,
    append_to_cache,
    block_sparse,
    dsv4_indexer,
    dsv4_indexer_scores,
    explain,
    paged_attention,
    paged_attention_with_lse,
    sage,
    sage_varlen,
    sage_varlen_with_lse,
    sage_with_lse,
    sol,
    sol_blocks,
    sparse_dsv4,
    sparse_dsv4_with_lse,
    write_fp8_pages,
)
from torchattn_ops.ops.sparse.patterns import to_block_indices
from torchattn_ops.schedule import SolAttention
from torchattn_ops.sdpa import patch_sdpa, scaled_dot_product_attention

if TYPE_CHECKING:
    from torchattn_ops.measure.activations import capture_activations

__version__ = "0.3.0"

__all__ = [
    "ArgumentError",
    "BackendError",
    "Blocks",
    "FallbackWarning",
    "Route",
    "SolAttention",
    "append_to_cache",
    "block_sparse",
    "call_counts",
    "capture_activations",
    "count_promotions",
    "distributed",
    "dsv4_indexer",
    "dsv4_indexer_scores",
    "explain",
    "paged_attention",
    "paged_attention_with_lse",
    "patch_sdpa",
    "probe",
    "replace_sdpa",
    "reset_call_counts",
    "sage",
    "sage_varlen",
    "sage_varlen_with_lse",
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


def __getattr__(name: str) -> Any:
    if name == "capture_activations":
        return importlib.import_module(".measure.activations", __name__).capture_activations
    if name == "integrations":
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


imports.after_import("torch._dynamo", graph.register_with_dynamo)
imports.after_import(
    "torch.distributed.tensor", lambda: importlib.import_module(".distributed.dtensor", __name__)
)
