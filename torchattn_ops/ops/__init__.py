"""The `rocmattn` ops. Importing this package registers them."""

from . import ulysses  # noqa: F401 (a saved program may hold its ops)
from .dsv4 import sparse_dsv4
from .explanation import explain
from .sage import sage, sage_varlen, sage_with_lse
from .sol import sol

__all__ = ["explain", "sage", "sage_varlen", "sage_with_lse", "sol", "sparse_dsv4"]
