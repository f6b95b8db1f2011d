"""Replace SDPA in graphs: FX graphs, exported programs, and what torch.compile captures."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .errors import ArgumentError
from .sdpa.function import native_sdpa, rocmattn_multi_head_attention, rocmattn_sdpa
from .sdpa.policy import OPTIONS, Policy, make_policy
from .sdpa.tracing import certainly, constant, deciding_by_example
from .sdpa.translate import (
    TRAINING,
    TRANSFORMED,
    SdpaCall,
    choose_op,
    is_dtensor,
    kind_refusal,
    refuse,
    run_op,
)

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_Graph = TypeVar("_Graph", bound="GraphModule | ExportedProgram")

BACKEND_NAME = "rocmattn"
_SDPA = "scaled_dot_product_attention"
# What SDPA becomes in make_fx graphs. Each returns the output first, then data for backward.
_KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
_CLOSED = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
# What an exported program records about where each node came from.
_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def _torch_name(node: Node) -> str | None:
    """The name of the torch function or ATen op that a node calls."""
    target: Any = node.target
    if node.op != "call_function":
        return None
    if target is native_sdpa:
        return _SDPA
    if str(target).startswith("aten."):
        return str(target).split(".")[1]
    ours = getattr(target, "__module__", None) in ("torch", "torch.nn.functional")
    return target.__name__ if ours else None


def _value(argument: Any) -> Any:
    """The fake value that tracing recorded for a node. The node itself if there is none."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("val", argument.meta.get("example_value", argument))


def _arguments(node: Node, name: str) -> SdpaCall:
    """A node's arguments, which are nodes and constants, in SDPA's terms."""
    schema = getattr(torch.ops.aten, name).default._schema
    names = (argument.name for argument in schema.arguments)
    given: dict[str, Any] = dict(zip(names, node.args, strict=False), **node.kwargs)
    if name != _SDPA:  # the kernels group heads without being asked
        given.update(attn_mask=given.get("attn_mask", given.get("attn_bias")), enable_gqa=True)
    return SdpaCall(**{field: given[field] for field in SdpaCall._fields if field in given})


def _graph_refusal(node: Node, name: str, call: SdpaCall) -> str | None:
    if name != _SDPA:
        extras = [user for user in node.users if user.users and user.args[1:] != (0,)]
        if extras or any(user.target is not operator.getitem for user in node.users):
            return "the graph also uses the kernel's log-sum-exp"
        square = certainly(call.query.shape[-2] == call.key.shape[-2])
        if name == "_scaled_dot_product_flash_attention" and call.is_causal and not square:
            return "the flash kernel aligns its causal mask to the bottom right"
    # Only torch.compile knows whether backward will run: it guards on the grad mode.
    if getattr(node.meta.get("example_value"), "requires_grad", False):
        return TRAINING
    wrapped = any(map(torch._C._functorch.is_functorch_wrapped_tensor, call.tensors()))
    if wrapped or any("dual_level" in str(other.target) for other in node.graph.nodes):
        return TRANSFORMED
    return None


def _in_memory_order(out: Tensor, like: Tensor) -> Tensor:
    """Lay `out` out as SDPA's result was: the rest of the graph may take views of it."""
    with deciding_by_example():
        order = sorted(range(like.ndim), key=lambda dim: -constant(like.stride(dim)))
        if all(
            certainly(size == 1) or constant(ours) == constant(theirs)
            for size, ours, theirs in zip(like.shape, out.stride(), like.stride(), strict=True)
        ):
            return out
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])


def _trace(op: str, policy: Policy, call: SdpaCall, expected: Tensor) -> GraphModule:
    """A graph from the call's tensors to the op's result."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (x if x.dtype == expected.dtype else x.to(expected.dtype) for x in tensors[:3])
        mask = tensors[3] if len(tensors) > 3 else None
        out = run_op(op, policy, call._replace(query=q, key=k, value=v, attn_mask=mask))
        return _in_memory_order(out, expected)

    with getattr(expected, "fake_mode", None) or contextlib.nullcontext():
        # New tensors: q, k and v may be one, and make_fx gives each value its own fake mode.
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in call.tensors()
        ]
        return make_fx(attend, pre_dispatch=True)(*inputs)


def _splice(replacement: GraphModule, inputs: Sequence[Any], old: Node) -> None:
    """Put the replacement's nodes where `old` is. Its result takes over `old`'s name."""
    graph = old.graph
    replacement.graph.eliminate_dead_code()
    placeholders = replacement.graph.find_nodes(op="placeholder")
    copies: dict[Node, Node] = dict(zip(placeholders, inputs, strict=True))
    with graph.inserting_before(old):
        result: Any = graph.graph_copy(replacement.graph, copies)
    for node in copies.keys() - placeholders:
        meta = copies[node].meta
        for key in _ORIGIN:
            meta.pop(key, None)
        meta.update({key: old.meta[key] for key in _ORIGIN if key in old.meta})
        if "example_value" in old.meta:
            meta["example_value"] = meta.pop("val")
    old.replace_all_uses_with(result)
    graph.erase_node(old)
    result.name = old.name  # an exported program's signature refers to outputs by name


def _decide_at_run_time(node: Node, target: Callable[..., Any], policy: Policy) -> None:
    node.target, node.args = target, (tuple(policy), *node.args)


def _replace(node: Node, name: str, policy: Policy) -> None:
    arguments = _arguments(node, name)
    call = SdpaCall(*map(_value, arguments))
    # A scalar that the graph computes cannot be baked into the replacement.
    computed = any(isinstance(argument, Node) for argument in arguments[4:])
    if computed or any(isinstance(value, Node) for value in (*call, _value(node))):
        if name == _SDPA and not (computed and "val" in node.meta):
            _decide_at_run_time(node, rocmattn_sdpa, policy)
        else:
            refuse(policy, "the graph does not record the call's shapes, or computes its scale")
        return
    if reason := kind_refusal(call) or _graph_refusal(node, name, call):
        refuse(policy, reason)
        return
    if is_dtensor(call.query):  # the replacement is traced on plain tensors
        _decide_at_run_time(node, rocmattn_sdpa, policy)
        return
    expected = _value(node) if name == _SDPA else _value(node)[0]
    was_cast = any(tensor.dtype != expected.dtype for tensor in call[:3])
    op = choose_op(policy, call, expected.dtype if was_cast else None)
    if op is None:
        return
    replacement = _trace(op, policy, call, expected)
    if name == _SDPA:
        _splice(replacement, arguments.tensors(), node)
        return
    for user in list(node.users):
        if user.users:
            _splice(replacement, arguments.tensors(), user)
        else:
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _rewrite(root: GraphModule, policy: Policy) -> bool:
    """Rewrite a graph and those nested in it, in place. False if it has no attention at all."""
    found = False
    for module in root.modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            found = True
            refuse(policy, "nn.MultiheadAttention is a leaf of this graph; use patch_sdpa")
        if not isinstance(module, GraphModule):
            continue
        for node in list(module.graph.nodes):
            name = _torch_name(node)
            if name is None:
                found = found or BACKEND_NAME in str(node.target)
                continue
            if name == _SDPA or name in _KERNELS:
                _replace(node, name, policy)
            elif name == "multi_head_attention_forward":
                _decide_at_run_time(node, rocmattn_multi_head_attention, policy)
            elif name in _CLOSED:
                refuse(
                    policy,
                    "nn.MultiheadAttention took its fused fast path; "
                    "torch.backends.mha.set_fastpath_enabled(False) turns that off",
                )
            else:
                continue
            found = True
        module.recompile()
    return found


def _copy(module: GraphModule) -> GraphModule:
    """A copy that shares the weights and keeps the names of the nodes."""
    shared = itertools.chain(module.parameters(), module.buffers())
    result = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    for old, new in zip(module.graph.nodes, result.graph.nodes, strict=True):
        new.name = old.name
    return result


def _rewritten(module: GraphModule, policy: Policy) -> GraphModule:
    result = _copy(module)
    values = (_value(node) for node in module.graph.nodes)
    modes = {getattr(value, "fake_mode", None) for value in values}
    with contextlib.ExitStack() as stack:
        stack.enter_context(deciding_by_example())
        for mode in modes:
            if mode is not None and mode.shape_env is not None:
                stack.enter_context(mode.shape_env.suppress_guards())
        found = _rewrite(result, policy)
    if not found:
        warnings.warn(
            "replace_sdpa found no scaled_dot_product_attention in this graph. "
            "Decompositions remove it, so call replace_sdpa before run_decompositions.",
            stacklevel=3,
        )
    return result


def replace_sdpa(
    graph: _Graph, min_tokens: int | None = None, strict: bool = False, **options: Any
) -> _Graph:
    """A copy of an FX graph or exported program in which the ops serve the SDPA calls.

    The copy shares the original's weights. Each call is judged by the sizes and the device of the
    example inputs; in a graph that records none, by its real inputs each time that it runs.

    Args:
        graph: a `torch.fx.GraphModule` or a `torch.export.ExportedProgram`.
        min_tokens, strict, options: as for `patch_sdpa`.
    """
    policy = make_policy(min_tokens, strict, **options)
    if isinstance(graph, GraphModule):
        return _rewritten(graph, policy)  # type: ignore[return-value]
    if not isinstance(graph, torch.export.ExportedProgram):
        raise ArgumentError(
            "graph must be a torch.fx.GraphModule or a torch.export.ExportedProgram, got "
            f"{type(graph).__name__}; export it first, or use patch_sdpa"
        )
    module = _rewritten(graph.graph_module, policy)
    return torch.export.ExportedProgram(  # type: ignore[return-value]
        root=module,
        graph=module.graph,
        graph_signature=copy.deepcopy(graph.graph_signature),
        state_dict=copy.copy(graph.state_dict),
        range_constraints=dict(graph.range_constraints),
        module_call_graph=copy.deepcopy(graph.module_call_graph),
        example_inputs=graph.example_inputs,
        constants=dict(graph.constants),
        verifiers=graph.verifiers,
    )


def compile_backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="rocmattn")`: replace SDPA, then compile with Inductor.

    `options` takes the keywords of `patch_sdpa` and Inductor's options. It also takes "mode",
    because torch.compile refuses `mode=` beside `options=`. `name`, a label that newer
    versions of torch.compile pass on, is ignored.
    """
    from torch import _inductor as inductor

    rest = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    policy = make_policy(**{key: rest.pop(key) for key in OPTIONS if key in rest})
    preset = inductor.list_mode_options(rest.pop("mode", mode) or "default")
    for key in rest.keys() - inductor.list_options():
        raise ArgumentError(
            f"unknown option {key!r}; options takes {(*OPTIONS, 'mode')} and Inductor's options"
        )
    _rewrite(graph, policy)
    return inductor.compile(graph, list(example_inputs), {**preset, **rest})


def register_backend() -> None:
    """Let torch.compile find the backend by name in a checkout, which has no entry point."""
    from torch._dynamo.backends import registry

    # Once torch has seen the entry point it registers the name itself, and refuses a duplicate.
    if BACKEND_NAME not in getattr(registry, "_BACKENDS", (BACKEND_NAME,)):
        registry.register_backend(compile_backend, BACKEND_NAME)  # type: ignore[arg-type]
