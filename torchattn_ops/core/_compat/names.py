"""Look up a name that another library does not promise to keep."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from torchattn_ops.core._compat.tracing import run_while_tracing
from torchattn_ops.core.reports import warn_once

_REMEDY = "Upgrade torchattn-ops, or install a release that its README lists as tested."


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
    """Make the error for a private name that the installed release lacks."""
    return RuntimeError(
        f"torchattn-ops needs {name} to {purpose}, and the installed release has no such name. "
        f"{_REMEDY}"
    )


@run_while_tracing
def warn_missing(name: str, consequence: str) -> None:
    warn_once(f"The installed torch has no {name}, so {consequence}. {_REMEDY}")


def torch_query(path: str, safe_answer: Any, consequence: str) -> Callable[..., Any]:
    """Look up torch's function at `path`, or make one that warns and returns `safe_answer`."""

    def answer_safely(*args: Any, **kwargs: Any) -> Any:
        warn_missing(f"torch.{path}", consequence)
        return safe_answer

    return find("torch", path) or answer_safely


def require(owner: object, *paths: str, to: str) -> Any:
    """Like `find`, but raise if the name is missing. `to` says what it is needed for."""
    found = find(owner, *paths)
    if found is None:
        label = (
            owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        )
        raise missing(f"{label}.{paths[0]}", to)
    return found
