"""Tell the user something once: the logger, the record of what was said, and text tables."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Hashable, Sequence

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.errors import FallbackWarning

logger = logging.getLogger("torchattn_ops")
reported: dict[Hashable, object] = {}  # a hot path may look here before it calls `first_time`


def first_time(key: Hashable) -> bool:
    """True only for the first caller with this key, in any thread."""
    mine = object()
    return reported.setdefault(key, mine) is mine


@run_while_tracing
def warn_once(message: str, key: Hashable = None) -> None:
    """Give a FallbackWarning once for each `key`, by default the message itself.

    Under torch.compile it is given while tracing.
    """
    if first_time(message if key is None else key):
        warnings.warn(message, FallbackWarning, stacklevel=2)


def forget() -> None:
    """Report everything again."""
    reported.clear()


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Lay the rows out as plain text. `sides` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows)
