"""What the package knows about an op: an `OpSpec` for the op, and a `Call` for each use of it.

Registration, routing, tuning and DTensor support ask these two, and never test which op they have.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchattn_ops.core._compat.tracing import overlaps
from torchattn_ops.core.target import Target

if TYPE_CHECKING:
    from torchattn_ops.common.tiles import Offer
    from torchattn_ops.core.plan import Plan
    from torchattn_ops.core.sm90_check import Random

Result = Tensor | tuple[Tensor, ...]  # an op that writes in place returns an empty tuple
Splits = dict[str, int]  # how a tensor may be sharded: "batch", "heads" or "queries" -> dimension
Dtypes = list[torch.dtype | None]  # for each positional argument; None leaves it as it is

_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "bool": "bool",
    "float": "float",
    "float | None": "float?",
    "int": "SymInt",
    "int | None": "SymInt?",
    "str": "str",
    "Sequence[int] | None": "int[]?",
}


@dataclass(kw_only=True)
class Call(abc.ABC):
    """One call of an op. A subclass has a field for each argument, under the argument's name."""

    spec: OpSpec
    backend: str

    @property
    def op(self) -> str:
        """The public name of the op."""
        return self.spec.counted_as or self.spec.name

    @property
    def device(self) -> torch.device:
        return getattr(self, self.spec.tensor_names[0]).device

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensor arguments that were given, in the schema's order."""
        values = vars(self)
        return {name: values[name] for name in self.spec.tensor_names if values[name] is not None}

    def tensors(self) -> tuple[Tensor, ...]:
        given = map(vars(self).get, self.spec.tensor_names)
        return tuple([tensor for tensor in given if tensor is not None])

    def with_other_tensors(self) -> Callable[..., Any]:
        """A function that makes this call from other tensors. It keeps none of this call's."""
        names = tuple(self.named_tensors())
        blank = dataclasses.replace(self, **dict.fromkeys(names))  # type: ignore[arg-type]
        return lambda *given: dataclasses.replace(blank, **dict(zip(names, given, strict=True)))

    @abc.abstractmethod
    def check(self) -> None:
        """Raise `ArgumentError` for a bad argument, and fill in defaults that follow from shapes.

        It also runs on fake tensors, whose sizes may be symbolic; see core/checks.py.
        """

    @abc.abstractmethod
    def new_result(self) -> Result:
        """Allocate the op's outputs, uninitialised. Every backend returns these strides."""

    @abc.abstractmethod
    def is_empty(self) -> bool:
        """Whether there are no queries or no keys. Such a call reaches no backend."""

    @abc.abstractmethod
    def empty_result(self) -> Result:
        """The result of a call that `is_empty`."""

    @abc.abstractmethod
    def kind(self) -> Hashable:
        """A key for calls that run the same kernels. A backend's failure is remembered under it."""

    @abc.abstractmethod
    def run_in_torch(self, target: Target) -> Result:
        """Compute the result on the `torch` backend."""

    @abc.abstractmethod
    def kernel_plan(self, target: Target, sm90: bool) -> Plan:
        """Plan the launches of the portable Triton kernels, or of the sm90 ones."""

    def portable_refusal(self, target: Target) -> str | None:
        """Why the portable kernels cannot serve this call, or None if they can."""
        return None

    def sm90_refusal(self, target: Target) -> str | None:
        """Why the sm90 kernels cannot serve this call, or None if they can."""
        return f"they only attend, and {self.op} does not"

    def samples(self, target: Target, random: Random) -> Iterator[Call]:
        """Small random calls of this kind, on which core/sm90_check.py tries the sm90 kernels."""
        raise NotImplementedError

    def precision_on(self, target: Target) -> str:
        """The precision that the call computes in, with "auto" resolved."""
        return "full"

    def tuning_key(self, target: Target) -> tuple[str, int] | None:
        """The call's name among a profile's routes, and its work, B * H * Tq * Tk * D.

        None if `torchattn-ops tune` does not measure such calls.
        """
        return None

    def tile_offer(self, target: Target) -> Offer | None:
        """The portable attention kernel's tile choices; None for an op that has no such kernel."""
        return None

    def tuned_offers(self, target: Target) -> Sequence[Offer]:
        """The tile choices that a profile can make for this call: one `Offer` for each kernel."""
        offer = self.tile_offer(target)
        return () if offer is None else (offer,)


def cast_like_sdpa(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """The default `OpSpec.autocast`: cast every floating-point tensor but a broadcast mask."""

    def is_cast(arg: Any) -> bool:
        return isinstance(arg, Tensor) and arg.is_floating_point() and arg.dtype != torch.float64

    dtypes = [dtype if is_cast(arg) else None for arg in args]
    masks = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)][3:]
    for at in masks:  # the ops take any dtype, and a cast of such a view could be quadratic
        dtypes[at] = None if overlaps(args[at]) else dtypes[at]
    return dtypes


def cast_nothing(args: Sequence[Any], dtype: torch.dtype) -> Dtypes:
    """The `OpSpec.autocast` of an op that takes its arguments as they are."""
    return [None] * len(args)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OpSpec:
    """An op as torch sees it. Its schema is the signature of its Python function."""

    name: str
    function: Callable[..., Any]
    call: type[Call]
    backward_call: type[Call] | None = None  # None if the op has no backward
    # Given a call's keywords: what it uses that has no backward, if anything.
    without_backward: Callable[[Mapping[str, Any]], str | None] = lambda options: None
    results: tuple[str, ...] = ("out",)  # what it returns; with none, it writes to its first tensor
    schema_types: Mapping[str, str] = field(default_factory=dict)  # in place of `_SCHEMA_TYPES`
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields of `call` that are no argument
    # For DTensor, given an argument's or a result's name, the tensor, and the call's layout.
    splits: Callable[[str, Tensor, str], Splits]
    # For an op without `tensor_layout`: its layout, given the arguments by name.
    layout_of: Callable[[Mapping[str, Any]], str] = lambda arguments: "HND"
    autocast: Callable[[Sequence[Any], torch.dtype], Dtypes] = cast_like_sdpa
    packages: tuple[str, ...] = ()  # the optional packages that may serve it
    attends_over_tokens: bool = True  # so that one rank's share of them is not enough
    stands_for_sdpa: bool = False  # so that `probe` is shown its calls
    counted_as: str | None = None  # for a private op: the public one that it is a form of

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @functools.cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return tuple(name for name, x in self.parameters.items() if "Tensor" in x.annotation)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        given = {name: x.default for name, x in self.parameters.items() if x.default is not x.empty}
        return {**given, **self.fixed, "spec": self}

    @property
    def arguments(self) -> str:
        """The part of the schema between its parentheses."""
        parts: list[str] = []
        for name, x in self.parameters.items():
            if x.kind is x.KEYWORD_ONLY and "*" not in parts:
                parts.append("*")
            text = json.dumps(x.default) if isinstance(x.default, (str, tuple)) else x.default
            default = "" if x.default is x.empty else f"={text}"
            ty = self.schema_types.get(name) or _SCHEMA_TYPES[x.annotation]
            parts.append(f"{ty} {name}{default}")
        return ", ".join(parts)

    def layout(self, kwargs: Mapping[str, Any]) -> str:
        """The layout of a call with these arguments."""
        given = kwargs.get("tensor_layout") or self.defaults.get("tensor_layout")
        return given or self.layout_of(kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Call:
        """Check the op's arguments. The real and the fake kernel both start here."""
        fields = {**self.defaults, **kwargs}
        fields.update(zip(self.parameters, args, strict=False))
        call = self.call(**fields)
        call.check()
        return call
