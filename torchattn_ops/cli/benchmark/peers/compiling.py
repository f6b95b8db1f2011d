"""torch.compile, for a function that meets any number of shapes."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any], purpose: Hashable) -> Callable[..., Any]:
    """A copy for each `purpose`, with static shapes: Dynamo gives up on one code's ninth form."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False)
