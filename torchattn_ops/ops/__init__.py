"""The `rocmattn` ops. Importing this package registers them."""

from __future__ import annotations

from typing import Any

from .. import routing
from .checks import check_choice
from .dsv4 import sparse_dsv4
from .library import preparers
from .sage import sage, sage_varlen, sage_with_lse
from .sol import sol

__all__ = ["explain", "sage", "sage_varlen", "sage_with_lse", "sol", "sparse_dsv4"]


def explain(op: str, *args: Any, **kwargs: Any) -> routing.Route:
    """Tell which backend `op(*args, **kwargs)` would use and why others refuse; runs nothing."""
    check_choice("op", op, tuple(preparers))
    return routing.route(preparers[op](*args, **kwargs), kwargs.get("backend", "auto"))
