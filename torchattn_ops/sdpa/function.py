"""The functions that have SDPA's signature."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchattn_ops.core import watch
from torchattn_ops.core._compat import context_parallel
from torchattn_ops.core._compat.context_parallel import DTENSOR
from torchattn_ops.core._compat.torch import has_foreign_mode, native_sdpa, through_mode
from torchattn_ops.core.checks import MAX_TOKENS, is_array_of_one
from torchattn_ops.core.dispatch import remembered
from torchattn_ops.sdpa import modes, slot
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, is_ordinary, with_plain_numbers
from torchattn_ops.sdpa.layout import laid_out_like_torchs
from torchattn_ops.sdpa.policy import Policy
from torchattn_ops.sdpa.refusal import Surroundings, present
from torchattn_ops.sdpa.shortcut import call_stays, may_have_no_fused_kernel, slight_call_stays
from torchattn_ops.sdpa.slot import Sdpa
from torchattn_ops.sdpa.speed import SLIGHT_WORK, TOO_SHORT, fewest_tokens
from torchattn_ops.sdpa.tracing import log_native, logged
from torchattn_ops.sdpa.translate import account_for, choice_for, choose_op

Host = Callable[[SdpaCall], Tensor | None]  # serves its own calls; None for any other


class Rules:
    """What an SDPA function does at present: it asks the hosts, and then follows the policy."""

    def __init__(self, policy: Policy | None) -> None:
        self.set(policy, ())

    def set(self, policy: Policy | None, hosts: tuple[Host, ...]) -> None:
        """Without a policy, what the hosts leave goes to the fallback."""
        self.policy, self.hosts = policy, hosts
        # Shorter calls skip both. A host serves any length, and `strict` must look at every call.
        self.shortest = 0 if hosts or policy is None or policy.strict else fewest_tokens(policy)
        # The policy, if it goes by what gains and the lengths alone cannot tell.
        self.by_gain = policy if self.shortest and policy and policy.min_tokens is None else None


def _call(function: Sdpa, call: SdpaCall) -> Tensor:
    """Defaults are left out, so that a mode or a wrapper can supply its own."""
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


def _leave_to_torch(fallback: Sdpa, call: SdpaCall) -> Tensor:
    if all(is_ordinary(tensor) for tensor in call.tensors()):
        if watch.watchers:
            watch.show(watch.Seen(*call[:4], call.is_causal, call.scale))
        fallback = context_parallel.ring_sdpa() if context_parallel.hides_keys() else fallback
        if not has_foreign_mode():
            return _call(fallback, call)
    if is_dynamo_compiling():
        return _call(fallback, call)
    if modes.look_for(ours := slot.bound()):
        return _call(functools.partial(handle_torch_function, ours, call[:1]), call)
    with slot.showing_torchs():
        return _call(fallback, call)


def _without_causal_bias(call: SdpaCall) -> SdpaCall:
    """Spell out a mask from `torch.nn.attention.bias`, unless torch has a kernel for it."""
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


def _shapes_without_lengths(call: SdpaCall) -> tuple[Any, ...]:
    """So that a new length finds the choice that was made for another. Odd shapes stay whole."""
    q, k, v, mask = call.query.shape, call.key.shape, call.value.shape, call.attn_mask
    if len(q) == len(k) == len(v) == 4 and (mask is None or mask.ndim >= 2):
        queries, keys = q[2], k[2]
        if 0 < queries <= MAX_TOKENS and 0 < keys <= MAX_TOKENS and keys == v[2]:
            others = q[0], q[1], q[3], k[0], k[1], k[3], v[0], v[1], v[3]
            if mask is None:
                return others
            *leading, rows, columns = mask.shape
            fits = rows == 1, rows == queries, columns == 1, columns == keys
            return others, tuple(leading), fits, tuple(map(bool, mask.stride()))
    return q, k, v, None if mask is None else (mask.shape, mask.stride())


def _plain_signature(call: SdpaCall) -> tuple[Any, ...] | None:
    """All that `choice_for` reads; None unless the arguments have the plainest types."""
    facts: list[Any] = [*call[4:]]
    for tensor in call.tensors():
        if type(tensor) is not Tensor or tensor.is_nested:
            return None
        facts += tensor.dtype, tensor.device, tensor.layout
    is_plain = (
        type(call.is_causal) is type(call.enable_gqa) is bool
        and type(call.dropout_p) in (float, int)
        and (call.scale is None or type(call.scale) is float)
    )
    return (*facts, _shapes_without_lengths(call)) if is_plain else None


def attend(
    policy: Policy, fallback: Sdpa, call: SdpaCall, surroundings: Surroundings | None = None
) -> Tensor:
    """Serve the call as the policy says. The surroundings are by default the present ones."""
    is_eager = not is_dynamo_compiling()
    signature = _plain_signature(call) if is_eager else None
    if signature is None:
        for argument in call if is_eager else ():
            if isinstance(argument, Proxy):  # symbolic_trace knows no shapes: decide at run time
                args = (tuple(policy), *call)
                return argument.tracer.create_proxy("call_function", rocmattn_sdpa, args, {})  # type: ignore[return-value]
        call = _without_causal_bias(call)
        if not is_eager and (is_array_of_one(call.scale) or is_array_of_one(call.dropout_p)):
            return outside_dynamo(tuple(policy), *call)
        call = with_plain_numbers(call)
        signature = _plain_signature(call) if is_eager else None
    surroundings = present(call) if surroundings is None else surroundings
    # Under a transform or a trace, what passes for a plain tensor may have symbolic sizes.
    if signature is None or surroundings.transformed or surroundings.script_tracing:
        decision = choose_op(policy, call, surroundings)
    else:
        facts = (policy, surroundings, signature)
        choice = remembered(choice_for, facts, call.query.device, policy, call, surroundings)
        decision = choice.at_lengths_of(call)
    if decision.op is not None and decision.sizes is not None:
        out = attend_in_4d(call, decision.sizes, decision.op)
        return laid_out_like_torchs(out, call, surroundings.autocast)
    account_for(policy, decision)
    return _leave_to_torch(fallback, call)


def rocmattn_sdpa(policy: tuple[Any, ...], *args: Any, **kwargs: Any) -> Tensor:
    """The node that stands for SDPA in an FX graph without shapes. It decides when it runs."""
    return attend(Policy(*policy), native_sdpa, SdpaCall(*args, **kwargs))


def outside_dynamo(policy: tuple[Any, ...], *args: Any) -> Tensor:
    """Dynamo would break its graph to read an array's value. Here it is read as SDPA reads it."""
    return torch.compiler.disable(rocmattn_sdpa)(policy, *args)


def rocmattn_multi_head_attention(policy: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
    """The node that stands for `F.multi_head_attention_forward`, which hides an SDPA call."""
    return _multi_head_attention(Policy(*policy))(*args, **kwargs)


@functools.cache
def _multi_head_attention(policy: Policy) -> Callable[..., Any]:
    """torch's function over its own copy of F's names, so that no other caller is affected."""
    original: Any = inspect.unwrap(F.multi_head_attention_forward)
    names = dict(vars(F), scaled_dot_product_attention=functools.partial(rocmattn_sdpa, policy))
    function = types.FunctionType(original.__code__, names, argdefs=original.__defaults__)
    function.__kwdefaults__ = original.__kwdefaults__
    names[original.__name__] = function
    return function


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
    return torch.ops.aten.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def make_sdpa(rules: Rules, fallback: Sdpa) -> Sdpa:
    """A function with SDPA's name and signature that follows `rules`."""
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
        # A short call takes torch only microseconds, so it is handed over with the fewest steps.
        if (
            not is_dynamo_compiling()
            and type(query) is type(key) is type(value) is Tensor
            and (attn_mask is None or type(attn_mask) is Tensor)
            and not (has_torch_function_unary(query) and has_foreign_mode())
        ):
            try:
                shortest, queries, keys = rules.shortest, query.shape[-2], key.shape[-2]
                stays = short = queries < shortest or keys < shortest
                if (by_gain := rules.by_gain) and not watch.watchers:
                    given = query, key, value, attn_mask, is_causal, enable_gqa
                    # Either may be broadcast.
                    if query.numel() * keys >= SLIGHT_WORK or key.numel() * queries >= SLIGHT_WORK:
                        stays, short = call_stays(by_gain, *given), False
                    elif short and may_have_no_fused_kernel():
                        stays = slight_call_stays(*given)
            except (IndexError, RuntimeError, TypeError):  # nested, or arguments that torch refuses
                stays = False
            if stays and (DTENSOR not in modules or not context_parallel.hides_keys()):
                if short and TOO_SHORT not in logged:
                    log_native(TOO_SHORT)
                if scale is None and enable_gqa is False:
                    if attn_mask is None and dropout_p == 0 and is_causal is False:
                        return fallback(query, key, value)
                    return fallback(query, key, value, attn_mask, dropout_p, is_causal)
                return fallback(
                    query, key, value, attn_mask, dropout_p, is_causal,
                    scale=scale, enable_gqa=enable_gqa,
                )  # fmt: skip
        call = SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if is_dynamo_compiling() and has_foreign_mode():  # a trace cannot rebind F's name
            return _call(functools.partial(through_mode, F.scaled_dot_product_attention), call)
        for host in rules.hosts:
            out = host(call)
            if out is not None:
                return out
        policy = rules.policy
        return _leave_to_torch(fallback, call) if policy is None else attend(policy, fallback, call)

    scaled_dot_product_attention.__qualname__ = "scaled_dot_product_attention"
    scaled_dot_product_attention.__prepare_scriptable__ = lambda: _scriptable  # type: ignore[attr-defined]
    return scaled_dot_product_attention


default_rules = Rules(Policy())
scaled_dot_product_attention = make_sdpa(default_rules, native_sdpa)
