"""The exceptions and the warning that the ops raise."""


class ArgumentError(ValueError, RuntimeError):
    """An argument is invalid.

    It is also a RuntimeError because torch.compile re-raises errors met while tracing as one,
    so one `except` clause serves eager and compiled code.
    """


class BackendError(RuntimeError):
    """A backend that was asked for by name cannot serve the call."""


class FallbackWarning(UserWarning):
    """A call took a slower route than its GPU normally gets."""
