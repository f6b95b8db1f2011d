"""The `rocmattn` ops. Importing this package registers them."""

from torchattn_ops.core.registry import explain
from torchattn_ops.ops.dense.op import sage, sage_varlen, sage_varlen_with_lse, sage_with_lse
from torchattn_ops.ops.dsv4.op import sparse_dsv4, sparse_dsv4_with_lse, write_fp8_pages
from torchattn_ops.ops.indexer.op import dsv4_indexer, dsv4_indexer_scores
from torchattn_ops.ops.paged.op import append_to_cache, paged_attention, paged_attention_with_lse
from torchattn_ops.ops.sparse.op import Blocks, block_sparse, sol, sol_blocks

__all__ = [
    "Blocks",
    "append_to_cache",
    "block_sparse",
    "dsv4_indexer",
    "dsv4_indexer_scores",
    "explain",
    "paged_attention",
    "paged_attention_with_lse",
    "sage",
    "sage_varlen",
    "sage_varlen_with_lse",
    "sage_with_lse",
    "sol",
    "sol_blocks",
    "sparse_dsv4",
    "sparse_dsv4_with_lse",
    "write_fp8_pages",
]
