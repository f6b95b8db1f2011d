"""Look up a name that another library does not promise to keep."""

from __future__ import annotations

import importlib
from typing import Any


def find(owner: object, *paths: str) -> Any:
    """The first of the dotted `paths` that `owner` has, or None. A string names a module."""
    if isinstance(owner, str):
        try:
            owner = importlib.import_module(owner)
        except ImportError:
            return None
    for path in paths:
        found = owner
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found
    return None


def missing(name: str, purpose: str) -> RuntimeError:
    return RuntimeError(
        f"torchattn-ops needs {name} to {purpose}, and the installed release has no such name. "
        "Upgrade torchattn-ops, or install a release that its README lists as tested."
    )


def require(owner: object, *paths: str, to: str) -> Any:
    """`find`, for a name that the feature cannot do without. `to` says what it is for."""
    found = find(owner, *paths)
    if found is None:
        label = (
            owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        )
        raise missing(f"{label}.{paths[0]}", to)
    return found
