"""Serve an eager call on plain tensors with one look-up: the decision, and the op's plan."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from torchattn_ops.core import cache, watch
from torchattn_ops.core._compat.autograd import dispatch_is_direct
from torchattn_ops.core._compat.sdpa import kernel_settings
from torchattn_ops.core._compat.torch import is_profiling
from torchattn_ops.core.dispatch import Replay, add_arguments, circumstances, route_and_run
from torchattn_ops.core.registry import autocast_dtype
from torchattn_ops.core.spec import Dtypes, OpSpec
from torchattn_ops.core.target import is_capturing
from torchattn_ops.ops.dense.op import SAGE
from torchattn_ops.ops.sparse.op import SOL
from torchattn_ops.sdpa import second_runs
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d
from torchattn_ops.sdpa.choice import Decision, choose_op, refuse, report_left_to_torch
from torchattn_ops.sdpa.native import kernel_for, laid_out_like
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import CallContext, present

_SPECS: dict[object, OpSpec] = {
    torch.ops.rocmattn.sage.default: SAGE,
    torch.ops.rocmattn.sol.default: SOL,
}


class _Entry(NamedTuple):
    """What the cache holds under an SDPA call's signature."""

    decision: Decision
    kernel: str = ""  # the one that torch would have run, whose strides the result gets
    spec: OpSpec | None = None  # set if the op takes the call's tensors without broadcasting
    casts: Dtypes | None = None  # set if that op is called under autocast
    replay: Replay | None = None  # set once that op has a plan


def signature_of(policy: Policy, call: SdpaCall) -> Hashable | None:
    """A key for all that the decision and the plan depend on, except the context.

    Returns None unless the arguments are dense tensors and Python's own numbers.
    """
    q, k, v, mask, dropout_p, is_causal, scale, enable_gqa = call
    if not (
        type(q) is type(k) is type(v) is Tensor
        and (mask is None or type(mask) is Tensor)
        and type(is_causal) is type(enable_gqa) is bool
        and type(dropout_p) in (float, int)
        and (scale is None or type(scale) is float)
    ):
        return None
    facts = circumstances()
    try:
        add_arguments(facts, (q, k, v) if mask is None else (q, k, v, mask))
    except RuntimeError:  # a nested, sparse or torch.func tensor has no strides or no address
        return None
    # torch's choice of a kernel, which the decision and the strides follow, depends on these.
    facts.append(mask is not None and mask.requires_grad)
    facts += policy, dropout_p, is_causal, scale, enable_gqa, autocast_dtype(q), kernel_settings()
    return tuple(facts)


def serve(
    policy: Policy, call: SdpaCall, signature: Hashable, context: CallContext | None
) -> Tensor | None:
    """Run the op that the policy chooses. Or report why the call is torch's, and return None.

    `context` is None for the present one.
    """
    may_replay = context is None
    context = context or present(call)
    if refusal := context.refusal():
        refuse(policy, refusal)
        return None
    if context.training:
        signature = signature, context
    try:
        entry = cache.find(signature)
    except TypeError:  # inside a transform, what passes for a plain tensor may have symbolic sizes
        entry = None
    if entry is None:
        # In a trace torch names another kernel, and in a graph capture a backend may refuse.
        if dispatch_is_direct(()) and not is_capturing(call.query.device):
            entry = _decide(policy, call, context._replace(autocast=autocast_dtype(call.query)))
            cache.keep(signature, entry)
        else:
            entry, may_replay = _decide(policy, call, context), False
    op, sizes, _ = entry.decision
    if op is None or sizes is None:
        report_left_to_torch(policy, entry.decision)
        return None
    if context.recomputed:
        second_runs.note_run(policy)
    tensors = call.tensors()
    if not (may_replay and entry.spec and _is_unobserved(tensors)):
        out = attend_in_4d(call, sizes, op)
    elif entry.casts is None:
        out = _replay(entry, tensors, signature)
    else:
        out = _replay_under_autocast(entry, tensors, signature)
    return laid_out_like(entry.kernel, out, call.query)


def _decide(policy: Policy, call: SdpaCall, context: CallContext) -> _Entry:
    decision = choose_op(policy, call, context)
    if decision.op is None or decision.sizes is None:
        return _Entry(decision)
    if context.training:  # a replay would bypass autograd
        return _Entry(decision, kernel_for(call, context))
    spec = None if decision.sizes.is_needed else _SPECS.get(getattr(decision.op, "func", None))
    casts = spec.autocast(call.tensors(), context.autocast) if spec and context.autocast else None
    return _Entry(decision, kernel_for(call, context), spec, casts)


def _is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Whether no mode, tracer, profiler or `probe` would see an op's call on these tensors."""
    if watch.watchers or is_profiling() or has_torch_function_unary(tensors[0]):
        return False
    return dispatch_is_direct(tensors)


def _replay(entry: _Entry, tensors: Sequence[Tensor], signature: Hashable) -> Any:
    """Run the op's plan. If there is none, route and run the op, and add its plan to the entry."""
    if entry.replay is not None and (out := entry.replay.run(tensors)) is not None:
        return out
    spec, options = entry.spec, dict(getattr(entry.decision.op, "keywords", {}))
    assert spec is not None
    for name, value in options.items():
        if type(value) is int and "float" in spec.parameters[name].annotation:
            options[name] = float(value)  # as torch's dispatcher would, for tau=1
    plan_key = (signature,)
    out = route_and_run(spec, tuple(tensors), options, plan_key)
    cache.keep(signature, entry._replace(replay=cache.find(plan_key)))
    return out


def _replay_under_autocast(entry: _Entry, tensors: Sequence[Tensor], signature: Hashable) -> Any:
    """Cast as the op's autocast kernel would, and `_replay` with autocast off."""
    pairs = zip(tensors, entry.casts or (), strict=True)
    tensors = [x if dtype is None or dtype is x.dtype else x.to(dtype) for x, dtype in pairs]
    device_type = "cuda" if tensors[0].is_cuda else "cpu"  # `_is_unobserved` admits no other
    torch.set_autocast_enabled(device_type, False)
    try:
        return _replay(entry, tensors, signature)
    finally:
        torch.set_autocast_enabled(device_type, True)
