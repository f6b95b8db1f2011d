"""Put the ops in place of the SDPA nodes of an FX graph."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat.autograd import is_wrapped_by_transform
from torchattn_ops.core._compat.torch import argument_names, native_sdpa
from torchattn_ops.core._compat.tracing import certainly, is_fixed
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, is_dtensor
from torchattn_ops.sdpa.choice import Decision, choose_op, refuse, report_left_to_torch
from torchattn_ops.sdpa.function import rocmattn_sdpa
from torchattn_ops.sdpa.policy import Policy, policy_as_json
from torchattn_ops.sdpa.refusal import CallContext, sizes_or_refusal
from torchattn_ops.sdpa.tracing import constant

_SDPA = "scaled_dot_product_attention"
# What SDPA becomes in make_fx graphs. Each returns the output first, then data for backward.
_KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
# The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer, which call no SDPA.
_FAST_PATHS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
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


def recorded_value(argument: Any) -> Any:
    """The fake value that tracing recorded for a node. The node itself if there is none."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("val", argument.meta.get("example_value", argument))


def _arguments(node: Node, name: str) -> SdpaCall:
    """A node's arguments, which are nodes and constants, in SDPA's terms."""
    names = argument_names(getattr(torch.ops.aten, name).default)
    given: dict[str, Any] = dict(zip(names, node.args, strict=False), **node.kwargs)
    if name != _SDPA:  # the kernels group heads without being asked
        given.update(attn_mask=given.get("attn_mask", given.get("attn_bias")), enable_gqa=True)
    return SdpaCall(**{field: given[field] for field in SdpaCall._fields if field in given})


def _context_of(node: Node, call: SdpaCall, expected: Tensor) -> CallContext:
    was_cast = any(x.dtype != expected.dtype for x in (call.query, call.key, call.value))
    in_dual_level = any("dual_level" in str(other.target) for other in node.graph.nodes)
    is_compiled = "example_value" in node.meta
    return CallContext(
        autocast=expected.dtype if was_cast else None,
        # Only torch.compile knows whether backward will run: it guards on that.
        needs_grad=is_compiled and expected.requires_grad,
        recomputed=is_compiled and recompute.applies(),
        transformed=in_dual_level or any(map(is_wrapped_by_transform, call.tensors())),
        fused=_torch_name(node) in _KERNELS,
    )


def _unlike_sdpa(node: Node, name: str, call: SdpaCall) -> str | None:
    """How the node of one of SDPA's kernels differs from a call of SDPA, if it does."""
    extras = [user for user in node.users if user.users and user.args[1:] != (0,)]
    if extras or any(user.target is not operator.getitem for user in node.users):
        return "the graph also uses the kernel's log-sum-exp"
    square = certainly(call.query.shape[-2] == call.key.shape[-2])
    if name == "_scaled_dot_product_flash_attention" and call.is_causal and not square:
        return "the flash kernel aligns its causal mask to the bottom right"
    return None


def _in_memory_order(out: Tensor, strides: Sequence[int]) -> Tensor:
    """Lay `out` out as SDPA's result was: the rest of the graph may take views of it."""
    order = sorted(range(out.ndim), key=lambda dim: -strides[dim])
    if all(
        certainly(size == 1) or constant(ours) == theirs
        for size, ours, theirs in zip(out.shape, out.stride(), strides, strict=True)
    ):
        return out
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(out.ndim)])


def _trace(call: SdpaCall, decision: Decision, expected: Tensor) -> GraphModule:
    """Trace a graph from the call's tensors to the op's result."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    strides = [constant(stride) for stride in expected.stride()]

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (x if x.dtype == expected.dtype else x.to(expected.dtype) for x in tensors[:3])
        mask = tensors[3] if len(tensors) > 3 else None
        assert decision.op is not None and decision.sizes is not None
        given = call._replace(query=q, key=k, value=v, attn_mask=mask)
        out = attend_in_4d(given, decision.sizes, decision.op)
        return _in_memory_order(out, strides)

    def settled(sizes: Sequence[Any]) -> list[Any]:
        """Turn symbols that the model has fixed into ints; make_fx would lose track of them."""
        return [int(size) if is_fixed(size) else size for size in sizes]

    with getattr(expected, "fake_mode", None) or contextlib.nullcontext():
        # New tensors: q, k and v may be one, and make_fx gives each value its own fake mode.
        inputs = [
            torch.empty_strided(
                settled(x.shape), settled(x.stride()), dtype=x.dtype, device=x.device
            )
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


def _decide_at_run_time(node: Node, policy: Policy) -> None:
    node.target, node.args = rocmattn_sdpa, (tuple(policy), *node.args)


def _hides_sdpa(node: Node) -> bool:
    """Whether a node of `F.multi_head_attention_forward` will call SDPA."""
    target: Any = node.target
    given = inspect.signature(target).bind(*node.args, **node.kwargs).arguments
    return not given.get("need_weights", True)


def _depends_on_sizes(replacement: GraphModule, policy: Policy) -> bool:
    """Whether the replacement is right only at the sizes for which it was traced."""
    sol_options = dict(policy.sol or ())
    is_broadcast = any("expand" in str(node.target) for node in replacement.graph.nodes)
    return is_broadcast or bool(policy.sol_min_tokens or sol_options.get("sink_tokens"))


def _replace(node: Node, name: str, policy: Policy, checks_sizes: bool) -> None:
    """Replace one node of SDPA or of a fused kernel, or report why it stays."""
    if name == _SDPA and (node.target is native_sdpa or "example_value" in node.meta):
        # Nothing holds such a graph to its recorded values, which later in-place ops may have
        # changed. A compiled graph still decides only once, when Inductor traces the new node.
        _decide_at_run_time(node, policy)
        return
    arguments = _arguments(node, name)
    call = SdpaCall(*map(recorded_value, arguments))
    # A scalar that the graph computes cannot be baked into the replacement.
    computed = any(isinstance(argument, Node) for argument in arguments[4:])
    if computed or any(isinstance(value, Node) for value in (*call, recorded_value(node))):
        if name == _SDPA and not (computed and "val" in node.meta):
            _decide_at_run_time(node, policy)
        else:
            refuse(policy, "the graph does not record the call's shapes, or computes its scale")
        return
    if name != _SDPA and (reason := _unlike_sdpa(node, name, call)):
        refuse(policy, reason)
        return
    expected = recorded_value(node) if name == _SDPA else recorded_value(node)[0]
    context = _context_of(node, call, expected)
    if is_dtensor(call.query) and not isinstance(sizes_or_refusal(call, context), str):
        _decide_at_run_time(node, policy)  # a replacement is of plain tensors
        return
    decision = choose_op(policy, call, context)
    if decision.op is None:
        report_left_to_torch(policy, decision)
        return
    replacement = _trace(call, decision, expected)
    if name == _SDPA and not checks_sizes and _depends_on_sizes(replacement, policy):
        _decide_at_run_time(node, policy)
        return
    if name == _SDPA:
        _splice(replacement, arguments.tensors(), node)
        return
    for user in list(node.users):
        if user.users:
            _splice(replacement, arguments.tensors(), user)
        else:
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def rewrite(root: GraphModule, policy: Policy, checks_sizes: bool = False) -> bool:
    """Rewrite a graph and those nested in it, in place. Returns whether it has any attention.

    `checks_sizes` says that the graph refuses inputs which its recorded sizes do not describe.
    """
    found = False
    for module in root.modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            found = True
            refuse(policy, "nn.MultiheadAttention is a leaf of this graph; use patch_sdpa")
        if not isinstance(module, GraphModule):
            continue
        for node in list(module.graph.nodes):
            name = _torch_name(node)
            if node.target is torch.ops.rocmattn._sdpa.default:  # from an earlier rewrite
                node.update_kwarg("policy", policy_as_json(policy))
            if name is None:
                found = found or "rocmattn" in str(node.target)
                continue
            if name == _SDPA or name in _KERNELS:
                _replace(node, name, policy, checks_sizes)
            elif name == "multi_head_attention_forward":
                if _hides_sdpa(node):
                    refuse(
                        policy, "nn.MultiheadAttention is one node of this graph; use patch_sdpa"
                    )
            elif name in _FAST_PATHS:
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
