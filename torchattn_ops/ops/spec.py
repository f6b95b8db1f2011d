"""All that the rest of the package knows about an op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat.shapes import overlaps
from ..calls import Call
from ..dispatch.routing import Request

Splits = dict[str, int]  # the ways in which a tensor may be sharded, each with its dimension
Dtypes = list[torch.dtype | None]  # for each positional argument; None leaves it as it is


def cast_like_sdpa(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    def is_cast(arg: Any) -> bool:
        return isinstance(arg, Tensor) and arg.is_floating_point() and arg.dtype != torch.float64

    dtypes = [dtype if is_cast(arg) else None for arg in args]
    masks = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)][3:]
    for at in masks:  # the ops take any dtype, and a cast of such a view could be quadratic
        dtypes[at] = None if overlaps(args[at]) else dtypes[at]
    return dtypes


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    name: str
    arguments: str  # as in the schema
    results: tuple[str, ...] = ("out",)  # what it returns; with none, it writes to its first tensor
    prepare: Callable[..., Call]  # takes the op's arguments and checks them
    # Given an argument's or a result's name, the tensor, and the call's layout.
    splits: Callable[[str, Tensor, str], Splits]
    default_layout: str = "HND"  # of `tensor_layout`, if it has that argument
    packages: tuple[str, ...] = ()  # the optional packages that may serve it
    autocast: Callable[[Sequence[Any], torch.dtype], Dtypes] = cast_like_sdpa
    attends_over_tokens: bool = True  # so that one rank's share of them is not enough
    counted_as: str | None = None  # for a private op: the public one that it is a form of

    @property
    def schema(self) -> str:
        tensors = ", ".join(["Tensor"] * len(self.results))
        returned = tensors if len(self.results) == 1 else f"({tensors})"
        return f"{self.name}({self.arguments}) -> {returned}"

    def layout(self, kwargs: Mapping[str, Any]) -> str:
        return kwargs.get("tensor_layout", self.default_layout)

    def request(self, *args: Any, **kwargs: Any) -> Request:
        return Request(self.prepare(*args, **kwargs), self.packages, kwargs.get("backend", "auto"))


def batch_and_heads(name: str, tensor: Tensor, layout: str) -> Splits:
    """`OpSpec.splits` for q, k and v in a batch. A dimension that broadcasts is not split."""
    if name == "attn_mask":
        dims = {"batch": tensor.ndim - 4, "heads": tensor.ndim - 3}
    else:
        dims = {"batch": 0, "heads": 1 if layout == "HND" or name == "lse" else 2}
    return {way: dim for way, dim in dims.items() if dim >= 0 and tensor.shape[dim] != 1}
