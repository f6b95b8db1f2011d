"""Autograd for the ops. An op's backward is another op, `_<name>_backward`, so graphs can hold it.

It takes `grad_out`, `grad_lse`, `out`, and then the forward's own arguments. It returns the
gradients of q, k and v, and of `attn_sink` where the op has one. So the forward runs the same
kernels whether or not it will be differentiated, and keeps only its arguments and its output.

The backward of an op that returns an LSE has one more positional argument, `lse`, for ring
attention. Given that, k and v are only some of the keys: `out`, `lse` and their gradients are those
of attention to all, and the results are these keys' terms of the whole gradients.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.core.spec import OpSpec, Result, Splits, cast_nothing

LEADING = {"grad_out": "Tensor", "grad_lse": "Tensor | None", "out": "Tensor | None"}
_DIFFERENTIATED = ("q", "k", "v", "attn_sink")

# By an op's name and q's class: what autograd records in place of the op's node alone. It is given
# a function that records the node, and the call's positional and keyword arguments.
around_node: dict[tuple[str, type], Callable[..., Result]] = {}


def backward_spec(spec: OpSpec) -> OpSpec:
    """Derive the spec of an op's backward."""
    assert spec.backward_call is not None
    name, kind = f"_{spec.name}_backward", inspect.Parameter.POSITIONAL_OR_KEYWORD

    def function(*args: Any, **kwargs: Any) -> Result:
        return getattr(torch.ops.rocmattn, name).default(*args, **kwargs)

    def splits(name: str, tensor: Tensor, layout: str) -> Splits:
        return spec.splits(name.removeprefix("grad_"), tensor, layout)

    leading = [inspect.Parameter(x, kind, annotation=text) for x, text in LEADING.items()]
    parameters = [*leading, *spec.parameters.values()]
    if "lse" in spec.results:
        parameters.append(inspect.Parameter("lse", kind, default=None, annotation="Tensor | None"))
    function.__signature__ = inspect.Signature(sorted(parameters, key=lambda x: x.kind))  # type: ignore[attr-defined]
    return dataclasses.replace(
        spec,
        name=name,
        function=function,
        call=spec.backward_call,
        backward_call=None,
        results=tuple(f"grad_{x}" for x in _DIFFERENTIATED if x in spec.parameters),
        splits=splits,
        autocast=cast_nothing,
        packages=(),
        attends_over_tokens=False,  # its forward has seen to that
        stands_for_sdpa=False,
        counted_as=name.removeprefix("_"),
    )


def refuse_gradient(grad: Tensor, size: list[int], op: str) -> Tensor:
    """The kernel of `_no_backward`. `op` names an op, or the use of one, that has no backward."""
    if op.endswith("_backward"):
        raise RuntimeError(
            f"rocmattn::{op} has no derivative, so the ops have no second derivatives. "
            "Use torchattn_ops.sdpa.native_sdpa under sdpa_kernel(SDPBackend.MATH) for them."
        )
    raise RuntimeError(
        f"rocmattn::{op} is for inference only and has no backward. Use torch's "
        "scaled_dot_product_attention for training, or detach the inputs that need no gradient."
    )


class Node(NamedTuple):
    """What autograd records of a call, beside its positional arguments."""

    op: str
    names: Sequence[str]  # of the op's arguments
    options: Mapping[str, Any]
    run: Callable[..., Result]
    lacks_backward: str | None  # for `refuse_gradient`; None if the call has a backward


class Differentiate(torch.autograd.Function):
    """Run an op. Where it has no backward, the error is itself an op, `_no_backward`.

    torch.compile traces the backward pass while it compiles the forward pass, and the error must
    come only if that backward pass runs.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, *args: Any) -> Result:
        result = node.run(*args)
        ctx.node = node
        ctx.sizes = [arg.shape if isinstance(arg, Tensor) else None for arg in args]
        if not node.lacks_backward:
            out = result if isinstance(result, Tensor) else result[0]
            ctx.set_materialize_grads(False)
            ctx.out_size = out.shape
            ctx.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
            # A quantised output is no use: its error would swamp q's gradient if K has an offset.
            ctx.save_for_backward(
                out if node.options.get("precision") == "full" else None,
                *(arg if isinstance(arg, Tensor) else None for arg in args),
            )
        return result

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        node, known = ctx.node, [grad for grad in given if grad is not None]
        if not known:
            return (None,) * len(ctx.needs_input_grad)
        computed = {}
        if not node.lacks_backward:
            out, *tensors = ctx.saved_tensors
            args = [x if x is not None else n for x, n in zip(tensors, ctx.numbers, strict=True)]
            grad_out, grad_lse = (*given, None)[:2]
            if grad_out is None:
                grad_out = args[node.names.index("q")].new_zeros(()).expand(ctx.out_size)
            op = getattr(torch.ops.rocmattn, f"_{node.op.removeprefix('_')}_backward").default
            grads = op(grad_out, grad_lse, out, *args, **node.options)
            computed = dict(zip(_DIFFERENTIATED, grads, strict=False))

        def gradient(name: str, size: torch.Size) -> Tensor:
            if name in computed:
                return computed[name]
            what = node.lacks_backward or f"{node.op} with an {name} that requires grad"
            return torch.ops.rocmattn._no_backward(known[0], size, what)

        each = zip(node.names, ctx.sizes, ctx.needs_input_grad[1:], strict=False)
        return None, *(gradient(name, size) if needed else None for name, size, needed in each)
