"""The ops' definitions in float64, for tests and self-checks. Memory is quadratic in the length.

Nothing here is shared with a backend, so that a mistake in one cannot hide in the other.
"""

from __future__ import annotations

from torchattn_ops.core.accuracy import ROW_TOLERANCE, TOLERANCE, fault, relative_error, row_error
from torchattn_ops.ops.dense.reference import sage, sage_varlen, sage_varlen_with_lse, sage_with_lse
from torchattn_ops.ops.dsv4.reference import fp8_rows, pool_rows, sparse_dsv4, sparse_dsv4_with_lse
from torchattn_ops.ops.indexer.reference import best_columns, dsv4_indexer, dsv4_indexer_scores
from torchattn_ops.ops.paged.reference import paged_attention, paged_attention_with_lse
from torchattn_ops.ops.sparse.reference import block_sparse, sol, sol_blocks

__all__ = [
    "ROW_TOLERANCE",
    "TOLERANCE",
    "best_columns",
    "block_sparse",
    "dsv4_indexer",
    "dsv4_indexer_scores",
    "fault",
    "fp8_rows",
    "paged_attention",
    "paged_attention_with_lse",
    "pool_rows",
    "relative_error",
    "row_error",
    "sage",
    "sage_varlen",
    "sage_varlen_with_lse",
    "sage_with_lse",
    "sol",
    "sol_blocks",
    "sparse_dsv4",
    "sparse_dsv4_with_lse",
]
