"""Replace SDPA in graphs: FX graphs, exported programs, and what torch.compile captures."""

from __future__ import annotations

import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.fx import GraphModule

from torchattn_ops.core._compat import recompute
from torchattn_ops.core._compat import torch as compat
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.sdpa.function import outside_dynamo
from torchattn_ops.sdpa.policy import OPTIONS, Policy, make_policy
from torchattn_ops.sdpa.rewrite import recorded_value, rewrite
from torchattn_ops.sdpa.tracing import deciding_by_example

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_Graph = TypeVar("_Graph", bound="GraphModule | ExportedProgram")

BACKEND_NAME = "rocmattn"


def _copy(module: GraphModule) -> GraphModule:
    """Copy a graph, sharing its weights and keeping its nodes' names."""
    shared = itertools.chain(module.parameters(), module.buffers())
    result = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    for old, new in zip(module.graph.nodes, result.graph.nodes, strict=True):
        new.name = old.name
    return result


def _rewritten(module: GraphModule, policy: Policy, checks_sizes: bool) -> GraphModule:
    result = _copy(module)
    values = (recorded_value(node) for node in module.graph.nodes)
    modes = {getattr(value, "fake_mode", None) for value in values}
    with contextlib.ExitStack() as stack:
        stack.enter_context(deciding_by_example())
        for mode in modes:
            if mode is not None and mode.shape_env is not None:
                stack.enter_context(mode.shape_env.suppress_guards())
        found = rewrite(result, policy, checks_sizes)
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
        return _rewritten(graph, policy, checks_sizes=False)  # type: ignore[return-value]
    if not isinstance(graph, torch.export.ExportedProgram):
        raise ArgumentError(
            "graph must be a torch.fx.GraphModule or a torch.export.ExportedProgram, got "
            f"{type(graph).__name__}; export it first, or use patch_sdpa"
        )
    module = _rewritten(graph.graph_module, policy, checks_sizes=True)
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
    inductor = compat.inductor()
    rest = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    policy = make_policy(**{key: rest.pop(key) for key in OPTIONS if key in rest})
    preset = inductor.list_mode_options(rest.pop("mode", mode) or "default")
    for key in rest.keys() - inductor.list_options():
        raise ArgumentError(
            f"unknown option {key!r}; options takes {(*OPTIONS, 'mode')} and Inductor's options"
        )
    if recompute.guard_compiled_graph():
        rewrite(graph, policy)
    return inductor.compile(graph, list(example_inputs), {**preset, **rest})


def register_with_dynamo() -> None:
    """Tell Dynamo of `outside_dynamo`, and of the backend in a checkout with no entry point."""
    torch.compiler.allow_in_graph(outside_dynamo)
    compat.register_compile_backend(BACKEND_NAME, compile_backend)
