"""The functions and the op that have SDPA's signature, and how they hand a call to torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import mem_efficient_sdp_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchattn_ops.core import watch
from torchattn_ops.core._compat import context_parallel, recompute
from torchattn_ops.core._compat.context_parallel import DTENSOR
from torchattn_ops.core._compat.sdpa import FUSED, sdpa_kernel_name
from torchattn_ops.core._compat.torch import (
    foreign_modes,
    has_foreign_mode,
    native_sdpa,
    through_mode,
)
from torchattn_ops.core.checks import is_array_of_one
from torchattn_ops.core.registry import autocast_dtype, register_kernels
from torchattn_ops.core.reports import warn_once
from torchattn_ops.core.strides import output_like, output_strides
from torchattn_ops.core.target import target_of
from torchattn_ops.ops.dense.op import SAGE
from torchattn_ops.sdpa import eager
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, is_ordinary, with_plain_numbers
from torchattn_ops.sdpa.choice import choose_op, report_left_to_torch
from torchattn_ops.sdpa.native import laid_out_like_torchs
from torchattn_ops.sdpa.policy import Policy, policy_from_json
from torchattn_ops.sdpa.refusal import CallContext, present, sizes_or_refusal
from torchattn_ops.sdpa.speed import SLIGHT_WORK, TOO_SHORT, least_default_work
from torchattn_ops.sdpa.tracing import log_native

Sdpa = Callable[..., Tensor]
# An integration's callback. It returns the result of a call that it serves, and None for any other.
# It may have a function `caller`, which returns None while the thread makes no call that it wants.
Interceptor = Callable[[SdpaCall], Tensor | None]


class Rules:
    """What an SDPA function does at present: it asks the interceptors, then follows the policy."""

    def __init__(self, policy: Policy | None) -> None:
        self.set(policy, ())

    def set(self, policy: Policy | None, interceptors: tuple[Interceptor, ...]) -> None:
        """Change the rules. Without a policy, what no interceptor serves goes to the fallback."""
        self.policy, self.interceptors = policy, interceptors
        # Calls below these bounds reach no threshold, so they go to torch at once.
        self.min_tokens, self.min_work = 0, 0.0
        self.strict = policy is not None and policy.strict
        is_alone = policy is None and len(interceptors) == 1
        self.caller = getattr(interceptors[0], "caller", None) if is_alone else None
        if policy is None or interceptors:  # an interceptor may serve any length
            return
        if policy.min_tokens is None:
            self.min_work = min(SLIGHT_WORK, least_default_work())
        else:
            self.min_tokens = policy.min_tokens


def make_sdpa(rules: Rules, fallback: Sdpa) -> Sdpa:
    """Make a function with SDPA's signature that follows `rules`, and else calls `fallback`."""
    modules = sys.modules

    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """`F.scaled_dot_product_attention`, on Sage where that is expected to be faster.

        Every other call goes to torch, and the reason is logged once. Inside `patch_sdpa`, that
        patch's options apply.
        """
        is_eager = not is_dynamo_compiling()
        has_mode = (not is_eager or has_torch_function_unary(query)) and has_foreign_mode()
        # A short call takes torch only microseconds, so it is handed over in the fewest steps.
        is_plain = (
            is_eager
            and not has_mode
            and type(query) is type(key) is type(value) is Tensor
            and (attn_mask is None or type(attn_mask) is Tensor)
            and not watch.watchers
        )
        is_short = False
        if is_plain and (rules.min_work or rules.min_tokens):
            try:
                queries, keys, work = query.shape[-2], key.shape[-2], rules.min_work
                if not work:
                    is_short = queries < rules.min_tokens or keys < rules.min_tokens
                else:  # q or k may be broadcast, so the work is counted from both
                    is_short = query.numel() * keys < work and key.numel() * queries < work
                    # Otherwise torch's efficient kernel serves all but oddly shaped calls.
                    if is_short and (torch.version.hip or not mem_efficient_sdp_enabled()):
                        is_short = _suits_torch(query, key, value, attn_mask, is_causal, enable_gqa)
            except (IndexError, RuntimeError, TypeError):  # nested, or arguments that torch refuses
                is_short = False
            if is_short and rules.strict:  # it must raise if no op could have served it
                call = SdpaCall(
                    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
                )
                is_short = not isinstance(sizes_or_refusal(call, present(call)), str)
            if is_short := is_short and (
                DTENSOR not in modules or not context_parallel.hides_keys()
            ):
                log_native(TOO_SHORT)
        is_unwanted = is_plain and rules.caller is not None and rules.caller() is None
        if is_short or (is_unwanted and type(is_causal) is bool and type(dropout_p) is float):
            if scale is None and enable_gqa is False:
                if attn_mask is None and dropout_p == 0 and is_causal is False:
                    return fallback(query, key, value)
                return fallback(query, key, value, attn_mask, dropout_p, is_causal)
            args = query, key, value, attn_mask, dropout_p, is_causal
            return fallback(*args, scale=scale, enable_gqa=enable_gqa)

        call = SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        for interceptor in rules.interceptors:
            out = interceptor(call)
            if out is not None:
                return out
        if has_mode and not context_parallel.hides_keys():
            bound = F.scaled_dot_product_attention
            # If someone else's wrapper has that name, the call has been through it already.
            is_outermost = bound is scaled_dot_product_attention or rules is default_rules
            if is_outermost and bound is not native_sdpa:
                return _offer_to_mode(bound, call)
        policy = rules.policy
        if policy is not None:
            return attend(policy, fallback, call)
        return _call(fallback, call) if is_plain else _leave_to_torch(fallback, call)

    scaled_dot_product_attention.__qualname__ = "scaled_dot_product_attention"
    scaled_dot_product_attention.__prepare_scriptable__ = lambda: _scriptable  # type: ignore[attr-defined]
    return scaled_dot_product_attention


def _suits_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> bool:
    """Whether a call with little work is not on a GPU, or gets one of torch's fused kernels."""
    if not target_of(q.device).vendor:
        return True
    if recompute.applies():  # torch's answer for these tensors could differ between the two runs
        return False
    kernel = sdpa_kernel_name(q, k, v, mask, is_causal=is_causal, enable_gqa=enable_gqa)
    return kernel in FUSED and autocast_dtype(q) in (None, q.dtype)  # the answer is for q's dtype


def attend(
    policy: Policy, fallback: Sdpa, call: SdpaCall, context: CallContext | None = None
) -> Tensor:
    """Serve the call as the policy says. The context is by default the present one."""
    is_eager = not is_dynamo_compiling()
    signature = eager.signature_of(policy, call) if is_eager else None
    if signature is None:
        for argument in call if is_eager else ():
            if isinstance(argument, Proxy):  # symbolic_trace knows no shapes: decide at run time
                args = (tuple(policy), *call)
                return argument.tracer.create_proxy("call_function", rocmattn_sdpa, args, {})  # type: ignore[return-value]
        call = _without_causal_bias(call)
        if not is_eager and (is_array_of_one(call.scale) or is_array_of_one(call.dropout_p)):
            return outside_dynamo(tuple(policy), *call)
        call = with_plain_numbers(call)
        signature = eager.signature_of(policy, call) if is_eager else None
    if signature is not None:
        out = eager.serve(policy, call, signature, context)
        return _leave_ordinary_to_torch(fallback, call) if out is None else out

    context = present(call) if context is None else context
    decision = choose_op(policy, call, context)
    if decision.op is None or decision.sizes is None:
        report_left_to_torch(policy, decision)
        return _leave_to_torch(fallback, call)
    out = attend_in_4d(call, decision.sizes, decision.op)
    return laid_out_like_torchs(out, call, context)


def _without_causal_bias(call: SdpaCall) -> SdpaCall:
    """Turn a `CausalBias` into `is_causal` where they mean the same, or in a trace into a mask."""
    bias: Any = call.attn_mask
    if bias is None or type(bias).__name__ != "CausalBias" or call.is_causal:
        return call
    if bias.seq_len_q == bias.seq_len_kv or bias.variant.name == "UPPER_LEFT":
        return SdpaCall(*call[:3], None, call.dropout_p, True, call.scale, call.enable_gqa)
    if is_dynamo_compiling():  # it cannot trace the bias's own dispatch through a patched F
        visible = call.query.new_ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool)
        visible = visible.tril(bias.seq_len_kv - bias.seq_len_q)
        return SdpaCall(*call[:3], visible, call.dropout_p, False, call.scale, call.enable_gqa)
    return call


def _call(function: Sdpa, call: SdpaCall) -> Tensor:
    """Make the call with `function`. Defaults are left out, so a mode can supply its own."""
    options: dict[str, Any] = {}
    if call.attn_mask is not None:
        options["attn_mask"] = call.attn_mask
    if type(call.dropout_p) is not float or call.dropout_p != 0:
        options["dropout_p"] = call.dropout_p
    if call.is_causal is not False:
        options["is_causal"] = call.is_causal
    if call.scale is not None:
        options["scale"] = call.scale
    if call.enable_gqa is not False:
        options["enable_gqa"] = call.enable_gqa
    return function(call.query, call.key, call.value, **options)


def _offer_to_mode(bound: Sdpa, call: SdpaCall) -> Tensor:
    """Give the call to the innermost TorchFunctionMode, as a call of `bound`.

    diffusers' perturbed attention guidance tests `func is F.scaled_dot_product_attention`, which
    torch's own function would fail under a patch. A call that the mode passes on comes back to us.
    """
    for mode in foreign_modes():
        if not type(mode).__module__.startswith("diffusers."):
            warn_once(
                f"{type(mode).__name__} is given the patched F.scaled_dot_product_attention. If it "
                "looks for SDPA, it must read that name at each call: a function that it saved "
                "before the patch will not match."
            )
    if is_dynamo_compiling():
        return _call(functools.partial(through_mode, bound), call)
    return _call_override(bound, call.query, call)


def _call_override(function: Callable[..., Any], tensor: Tensor | None, call: SdpaCall) -> Tensor:
    """Give the call to the mode or to `tensor`'s `__torch_function__`, as a call of `function`."""
    return _call(functools.partial(handle_torch_function, function, (tensor,)), call)


def _leave_ordinary_to_torch(fallback: Sdpa, call: SdpaCall) -> Tensor:
    if watch.watchers:
        watch.show(watch.Seen(*call[:4], call.is_causal, call.scale))
    return _call(context_parallel.ring_sdpa() if context_parallel.hides_keys() else fallback, call)


def _leave_to_torch(fallback: Sdpa, call: SdpaCall) -> Tensor:
    """Hand over a call whose arguments may be tensor subclasses. Those see torch's own function."""
    if all(is_ordinary(tensor) for tensor in call.tensors()):
        return _leave_ordinary_to_torch(fallback, call)
    if is_dynamo_compiling() or (bound := F.scaled_dot_product_attention) is native_sdpa:
        return _call(fallback, call)
    if type(call.attn_mask).__name__ == "CausalBias":  # it only recognises what F's name is now
        return _call_override(bound, call.attn_mask, call)
    for tensor in call.tensors():
        owner = getattr(getattr(tensor, "__torch_function__", None), "__module__", None)
        if isinstance(tensor, Tensor) and owner and owner.partition(".")[0] != "torch":
            warn_once(
                f"{type(tensor).__name__}.__torch_function__ is given torch's own SDPA. If it "
                "looks for SDPA, it must compare with torchattn_ops.sdpa.native_sdpa: "
                "F.scaled_dot_product_attention is patched and will not match."
            )
    return _call(fallback, call)


def rocmattn_sdpa(policy: tuple[Any, ...], *args: Any, **kwargs: Any) -> Tensor:
    """The node that stands for SDPA in an FX graph without shapes. It decides when it runs."""
    return attend(Policy(*policy), native_sdpa, SdpaCall(*args, **kwargs))


def outside_dynamo(policy: tuple[Any, ...], *args: Any) -> Tensor:
    """Serve a call whose scale or dropout is an array, at which Dynamo would break its graph."""
    return torch.compiler.disable(rocmattn_sdpa)(policy, *args)


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What TorchScript compiles in place of our function: torch's own SDPA."""
    return torch.ops.aten.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _sdpa_op(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, policy: str, **options: Any
) -> Tensor:
    """`rocmattn::_sdpa`, with which an exported program chooses by each call's lengths.

    As in any export, grad mode changes no choice. It has a backward unless it is being traced.
    """
    call = SdpaCall(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **options)
    out = attend(policy_from_json(policy), native_sdpa, call, CallContext())
    if out.stride() == output_strides(q.shape, q.stride(), v.shape[3]):
        return out
    return output_like(q, v.shape[3]).copy_(out)


def _fake_sdpa_op(*args: Any, policy: str, **options: Any) -> Any:
    policy_from_json(policy)
    return SAGE.prepare(*args, **options).new_result()


register_kernels(
    SAGE,
    _sdpa_op,
    _fake_sdpa_op,
    name="_sdpa",
    arguments="Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, str policy, "
    "bool is_causal=False, float? scale=None",
    is_composite=True,
)

default_rules = Rules(Policy())  # patch.py keeps them at the innermost patch's policy
scaled_dot_product_attention = make_sdpa(default_rules, native_sdpa)
