"""The package's exceptions and warning, and tests that classify other libraries' errors."""

from __future__ import annotations

import torch


class ArgumentError(ValueError, RuntimeError):
    """An argument is invalid.

    It is also a RuntimeError because torch.compile re-raises errors met while tracing as one,
    so one `except` clause serves eager and compiled code.
    """


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot serve the call."""


class FallbackWarning(UserWarning):
    """A call took a slower route than its GPU normally gets."""


# torch's CPU allocator, Triton and compiled extensions report these as plain RuntimeErrors.
_MEMORY_TEXTS = ("out of memory", "outofmemory", "can't allocate memory", "not enough memory")
_DEVICE_TEXTS = ("illegal memory access", "device-side assert")


class Broken(str):
    """A refusal that deserves a warning, because something is installed but unusable."""


def _has_cause(error: BaseException, types: tuple[type, ...], texts: tuple[str, ...]) -> bool:
    """Whether the error or one of its causes has one of these types, or one of these texts."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        text = str(cause).lower()
        if isinstance(cause, types) or any(known in text for known in texts):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False


def is_out_of_memory(error: BaseException) -> bool:
    return _has_cause(error, (torch.OutOfMemoryError, MemoryError), _MEMORY_TEXTS)


def is_fatal(error: BaseException) -> bool:
    """Whether the device or its memory failed, so that no other backend would do better."""
    return is_out_of_memory(error) or _has_cause(error, (torch.AcceleratorError,), _DEVICE_TEXTS)


def describe(error: BaseException) -> str:
    """The error's type and the end of its message, where compilers put the cause."""
    while type(error.__cause__) is type(error):  # Triton wraps an error once for each caller
        error = error.__cause__ or error
    return f"failed with {type(error).__name__}: {str(error).strip()[-500:]}"
