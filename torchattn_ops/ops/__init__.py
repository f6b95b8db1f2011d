"""The `rocmattn` ops. Importing this package registers them."""

from . import ulysses  # noqa: F401 (a saved program may hold its ops)
from .block_sparse import block_sparse
from .dsv4 import sparse_dsv4, sparse_dsv4_with_lse
from .explanation import explain
from .pages import write_fp8_pages
from .sage import sage, sage_varlen, sage_with_lse
from .sol import Blocks, sol, sol_blocks

__all__ = [
    "Blocks",
    "block_sparse",
    "explain",
    "sage",
    "sage_varlen",
    "sage_with_lse",
    "sol",
    "sol_blocks",
    "sparse_dsv4",
    "sparse_dsv4_with_lse",
    "write_fp8_pages",
]
