"""Keep Python ints symbolic under torch.compile. Imported on first use: it loads Dynamo."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from torchattn_ops.core._compat.names import find
from torchattn_ops.core.errors import FallbackWarning

_comptime = find("torch._dynamo.comptime", "comptime")


def _realise_as_symbol(context: Any) -> None:
    try:
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        variable = tracer.symbolic_locals["value"]
        if not variable.is_realized() and type(variable.peek_value()) is int:
            with torch.compiler.config.patch(dynamic_sources=".*"):  # type: ignore[attr-defined]
                variable.realize()
    except AttributeError as error:
        message = f"this torch may compile again for each step and layer: {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def keep_symbolic(*, value: object) -> None:
    """Make an int that the trace has not used yet an input of the graph.

    Dynamo bakes an int into the graph until it has seen it change, and for good if it is a
    module's attribute. That costs a compilation for each such int, or for each of its values.
    `value` is keyword-only because torch 2.10 uses the first positional argument of any call.
    """
    if _comptime is not None:
        _comptime(_realise_as_symbol)
