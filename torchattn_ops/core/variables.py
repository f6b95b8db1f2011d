"""The environment variables that change how a call is served. They are read at each call."""

from __future__ import annotations

import os

from torchattn_ops.core._compat.environ import reader

BACKEND = "TORCHATTN_OPS_BACKEND"
PORTABLE = "TORCHATTN_OPS_PORTABLE"
PROFILES = "TORCHATTN_OPS_PROFILES"
PROMOTE_ABOVE = "TORCHATTN_OPS_PROMOTE_ABOVE"
NAMES = (BACKEND, PORTABLE, PROFILES, PROMOTE_ABOVE)

_READERS = {name: reader(name) for name in NAMES}
snapshot = reader(*NAMES)  # changes when any of them does


def value(name: str) -> str:
    """The variable's value without surrounding spaces, or "" if it is not set."""
    (raw,) = _READERS[name]()
    return "" if raw is None else os.fsdecode(raw).strip()


def is_on(name: str) -> bool:
    return value(name) not in ("", "0")
