"""Tell a backend's failure from the device's, and put it into words."""

from __future__ import annotations

import torch

_FATAL_TYPES = (torch.OutOfMemoryError, MemoryError, torch.AcceleratorError)
# Triton and compiled extensions report these as plain RuntimeErrors.
_FATAL_TEXTS = (
    "out of memory",
    "outofmemory",
    "can't allocate memory",
    "illegal memory access",
    "device-side assert",
)


class Broken(str):
    """A reason for refusing that the user should hear of: something is installed but unusable."""


def is_fatal(error: BaseException) -> bool:
    """Whether the device or its memory failed, so that no other backend would do better."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        text = str(cause).lower()
        if isinstance(cause, _FATAL_TYPES) or any(sign in text for sign in _FATAL_TEXTS):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False


def describe(error: BaseException) -> str:
    """The error's type and the end of its message, where compilers put the cause."""
    while type(error.__cause__) is type(error):  # Triton wraps an error once for each caller
        error = error.__cause__ or error
    return f"failed with {type(error).__name__}: {str(error).strip()[-500:]}"
