"""A mask that is built only if something other than our attention function reads it.

Some models slice, combine or overwrite their mask on its way to attention. To them this one is
the boolean [B, 1, Tq, Tk] tensor that SDPA would get.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat.libraries import VIEW_READERS
from torchattn_ops.sdpa.tracing import decide

# What reads no element. Checkpoints, accelerate, FSDP and Dynamo ask these of every argument.
_ATTRIBUTES = (
    "shape", "ndim", "dtype", "device", "layout", "grad", "requires_grad", "is_leaf", "is_cuda",
    "is_nested", "is_quantized", "is_sparse", "is_mkldnn",
)  # fmt: skip
_METHODS = (
    "size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "is_floating_point",
    "is_conj", "is_neg",
)  # fmt: skip
_DESCRIBING = (
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(Tensor, name) for name in _METHODS),
    *VIEW_READERS,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
)


class Span(NamedTuple):
    """The one range of keys that each sequence may see, as `paged_attention` takes it."""

    starts: Tensor | None  # [B]
    ends: Tensor  # [B]

    @staticmethod
    def of_first(keys: int, batch: int, device: torch.device) -> Span:
        return Span(None, torch.full((batch,), keys, dtype=torch.int32, device=device))


class Pattern(NamedTuple):
    """Which keys each query sees. The last query stands at the last key that is used."""

    batch: int
    queries: int
    keys: int
    used: int  # the other keys are a static cache's empty room
    left: int  # with `right`, as in `sage`'s window
    right: int
    padding: Tensor | None  # boolean [B, 1, 1, used]
    span: Span | None = None  # for a few queries on a cache, if it says all that `padding` does

    def is_triangle(self) -> bool:
        """Whether, padding apart, SDPA's `is_causal` says the same."""
        return self.left < 0 and self.right == 0 and decide(self.queries == self.used)

    def build(self, device: torch.device) -> Tensor:
        """Make the boolean [B, 1, queries, keys] mask."""
        if self.padding is not None and self.left < 0 and self.right < 0:
            return self.padding.to(device).repeat(1, 1, self.queries, 1)
        earlier = self.used - self.queries
        position = torch.arange(earlier, self.used, device=device).view(1, 1, -1, 1)
        key = torch.arange(self.keys, device=device)
        visible = key <= position + (self.keys if self.right < 0 else self.right)
        if self.left >= 0:
            visible = visible & (key >= position - self.left)
        if self.padding is not None:
            room = (0, self.keys - self.used)
            visible = visible & torch.nn.functional.pad(self.padding.to(device), room)
            return visible
        return visible.expand(self.batch, -1, -1, -1)


class LazyMask(Tensor):
    """Stands for `pattern.build()`, and is replaced by that in any function of torch's."""

    pattern: Pattern
    exposed: Tensor | None  # what a model has read. It may have changed it, so it overrules.
    private: Tensor | None  # what the layers that are left to torch share
    served: tuple[int, ...]  # the ids of the layers that got the pattern

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.detach or (func is Tensor.contiguous and args[0].exposed is None):
            return args[0]
        if func is Tensor.to and isinstance(args[0], cls) and args[0].exposed is None:
            sample = torch.empty(0, dtype=torch.bool, device=args[0].device)
            moved = sample.to(*_exposing(args[1:]), **kwargs)
            if moved.dtype == torch.bool:
                return args[0] if moved is sample else lazy_mask(args[0].pattern, moved.device)
        return func(*_exposing(args), **{name: _exposing(x) for name, x in kwargs.items()})


def _exposing(value: Any) -> Any:
    """Replace each `LazyMask` in an argument by the real one."""
    if isinstance(value, LazyMask):
        if value.exposed is None:
            value.exposed = value.pattern.build(value.device)
        return value.exposed
    return type(value)([_exposing(x) for x in value]) if type(value) in (tuple, list) else value


def lazy_mask(pattern: Pattern, device: torch.device) -> Tensor:
    nothing = torch.zeros((), dtype=torch.bool, device=device)
    if not torch.compiler.is_dynamo_compiling() and type(nothing) is not Tensor:
        return pattern.build(device)  # a fake tensor cannot change its class
    mask = nothing.expand(pattern.batch, 1, pattern.queries, pattern.keys).as_subclass(LazyMask)
    mask.pattern, mask.exposed, mask.private, mask.served = pattern, None, None, ()
    return mask


def pattern_of(mask: Tensor | None, layer: object) -> Pattern | None:
    """Return the pattern of a `LazyMask` that nothing has read.

    A checkpoint's second run gets what the layer's first run got, whatever has read it since.
    """
    if not isinstance(mask, LazyMask):
        return None
    if torch.compiler.is_compiling():
        return mask.pattern if mask.exposed is None else None
    if mask.exposed is None:
        mask.served += (id(layer),)
        return mask.pattern
    return mask.pattern if id(layer) in mask.served and recompute.is_in_backward() else None


def built(mask: Tensor) -> Tensor:
    """Return an ordinary tensor, for code that will not change it."""
    if not isinstance(mask, LazyMask):
        return mask
    if mask.exposed is not None:
        return mask.exposed
    if torch.compiler.is_compiling():  # a compiled checkpoint may have no side effects
        return mask.pattern.build(mask.device)
    if mask.private is None:
        mask.private = mask.pattern.build(mask.device)
    return mask.private
