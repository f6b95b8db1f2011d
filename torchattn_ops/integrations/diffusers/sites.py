"""Serve one attention module's SDPA calls: on Sol, on Sage, or by leaving them to torch."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from torchattn_ops.core import watch
from torchattn_ops.core._compat.libraries import is_context_parallel, may_be_cached
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.diffusers import pieces
from torchattn_ops.integrations.diffusers.modules import thread
from torchattn_ops.integrations.diffusers.runs import Runs
from torchattn_ops.integrations.diffusers.structure import (
    Inputs,
    Parameters,
    Place,
    SequenceInfo,
    Structure,
    inputs_of,
    looks_like_cross,
)
from torchattn_ops.integrations.gain import TRAINING, Dense
from torchattn_ops.integrations.tally import DENSE_LAYER, NATIVE, NOT_MAIN, joined
from torchattn_ops.schedule import SolAttention
from torchattn_ops.sdpa import second_runs
from torchattn_ops.sdpa.call import Broadcast, SdpaCall, attend_in_4d, with_plain_numbers
from torchattn_ops.sdpa.native import laid_out_like_torchs
from torchattn_ops.sdpa.refusal import CallContext, present, sizes_or_refusal

CROSS = "cross-attention"
_OUTSIDE = "a call outside model(...), which alone shows the text, the grid and the step"
_FOREIGN_CHECKPOINT = (
    "with train=True, Sol needs the text and the grid of the model's call, and this checkpoint "
    "runs a block outside it. Checkpoint with model.enable_gradient_checkpointing(), before "
    "enable_diffusers if the model is compiled; or set exact_text=False and reorder='none'."
)


def _context_of(call: SdpaCall) -> CallContext:
    context = present(call)
    return context._replace(needs_grad=True) if thread.running.is_training else context


class Site:
    """Serves a module that stays exact, such as a VAE's, where torch has no fused kernel for it.

    `part` names it in the report.
    """

    def __init__(self, runs: Runs, part: str, in_denoiser: bool = False) -> None:
        self.runs, self.part, self.in_denoiser = runs, part, in_denoiser
        self.backend: Any = None  # the attention backend of diffusers' that the user had chosen
        self.idle: object = "none"  # its denoiser's `Idle`; None would match an unset thread's
        self.of_module: list[Site] = []  # all the module's sites: pipelines can share a VAE, say
        runs.parts.add(part or CROSS)
        self.kind: Hashable = runs.rule  # sites of one kind leave the same calls to torch

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a saved or copied module is a plain one."""
        return type(None), ()

    def report_bypass(self, module: Any) -> None:
        """Report a call of the module that never reached our SDPA."""

    def serve(self, call: SdpaCall) -> Tensor | str | None:
        """Run the call on Sage or Sol, or return None to leave it to torch.

        If no call with its `outline` gains, return what to report of each, which may be "".
        """
        given, call = call, with_plain_numbers(call)
        sizes = sizes_or_refusal(call, context := _context_of(call))
        if isinstance(sizes, str):
            return None
        dense = self.runs.rule.exact(call, sizes, context, "")
        if dense.precision is None:
            return ""
        out = self._run_dense(dense, self.part, call, sizes)
        return self._result(out, given, context)

    def _result(self, out: Tensor, call: SdpaCall, context: CallContext) -> Tensor:
        if context.recomputed and not torch.compiler.is_compiling():
            second_runs.note_run(self.runs)
        return laid_out_like_torchs(out, call, context)

    def _run_dense(self, dense: Dense, why: str, call: SdpaCall, sizes: Broadcast) -> Tensor:
        self.runs.tally.add("sage", joined(why, dense.reason))
        return attend_in_4d(call, sizes, self.runs.rule.sage(dense, call))


class SelfAttention(Site):
    """Serves a self-attention module. It has no layer number, so compiled blocks share a graph.

    `schedule` is its layer's setting, or None if it is always dense. `part` is empty in a denoiser.
    """

    def __init__(
        self,
        structure: Structure,
        runs: Runs,
        module: nn.Module,
        schedule: SolAttention | None,
        part: str = "",
    ) -> None:
        super().__init__(runs, part, in_denoiser=not part)
        self.structure, self.parameters, self.schedule = structure, Parameters(module), schedule
        self.is_main = module in structure.main
        self.sees_text = self.is_main and structure.main[module][1]
        self.kind = runs.rule, part, self.is_main, schedule is None
        if schedule is not None:
            self._inferring = _variants(schedule)
            # Training draws its timesteps at random, so it has no first or last steps.
            stepless = dataclasses.replace(schedule, dense_steps=0, dense_last_steps=0)
            self._training = _variants(stepless)

    def report_bypass(self, module: Any) -> None:
        if why := self.structure.bypass:
            self.runs.tally.add(NATIVE, why)
            warn_once(f"{self.structure.name} runs without torchattn_ops: {why}")
        elif may_be_cached(module):
            self.runs.tally.add(NATIVE, "cached or skipped")
        else:
            self.runs.tally.add(NATIVE, "another backend")
            warn_once(
                f"{type(module.processor).__name__} runs without torchattn_ops: its attention "
                "did not reach our F.scaled_dot_product_attention. It may use another "
                "attention backend, or another library has since replaced that function."
            )

    def serve(self, call: SdpaCall) -> Tensor | str | None:
        module, args, kwargs = thread.running.entered
        given, inputs = call, inputs_of(module, self.parameters.bind(args, kwargs))
        call = with_plain_numbers(call)
        if self.is_main:
            mask = self.structure.key_mask(inputs, call.attn_mask)
            call = SdpaCall(call.query, call.key, call.value, mask, *call[4:])
        sizes = sizes_or_refusal(call, context := _context_of(call))
        if isinstance(sizes, str):
            warn_once(f"diffusers attention is left to torch: {sizes}")
            self.runs.tally.add(NATIVE, sizes)
            return None
        if self._is_cross(inputs, call.query.shape[-2], call.key.shape[-2]):
            dense = self.runs.rule.exact(call, sizes, context, "")
            if dense.precision is None:  # not remembered: self-attention may have these shapes
                self.runs.tally.add(NATIVE, CROSS)
                return None
            out: Tensor | str = self._run_dense(dense, CROSS, call, sizes)
        else:
            out = self._serve_self_attention(module, inputs, call, sizes, context)
        return out if isinstance(out, str) else self._result(out, given, context)

    def _serve_self_attention(
        self, module: Any, inputs: Inputs, call: SdpaCall, sizes: Broadcast, context: CallContext
    ) -> Tensor | str:
        runs = self.runs
        dense, why = runs.rule.judge(call, sizes, context)
        if dense.reason == TRAINING and not module.training:
            warn_once(
                "diffusers attention is left to torch: the model is in eval mode but may need "
                "gradients, and training is exact; use torch.no_grad() to infer, or train=True"
            )
        if self.schedule is None:
            why_not_sol = DENSE_LAYER if self.is_main else NOT_MAIN
            why = self.part or (why_not_sol if runs.wants_sol else "")
        if why is not None and dense.precision is None:
            return joined(why, dense.reason)
        if why is not None:
            return self._run_dense(dense, why, call, sizes)
        if self.sees_text and is_context_parallel(module):
            warn_once("context parallelism moves the text tokens, so Sol may not keep them exact")
        options = dense, inputs, context, call.is_causal, call.scale
        attend = functools.partial(self._follow_schedule, *options)
        return attend_in_4d(call, sizes, functools.partial(_tokens_first, attend))

    def _is_cross(self, inputs: Inputs, queries: int, keys: int) -> bool:
        if not self.is_main:
            return looks_like_cross(inputs, queries, keys)
        is_cross = self.structure.is_cross(inputs, self.sees_text, queries, keys)
        if is_cross and inputs.context is None and self.schedule is not None and queries < keys:
            warn_once(
                "diffusers attention with more keys than queries is left to torch, as it may be "
                "cross-attention; if its keys are cached, name it in register_diffusers_model"
            )
        return is_cross

    def _follow_schedule(
        self,
        dense: Dense,
        inputs: Inputs,
        context: CallContext,
        is_causal: bool,
        scale: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        """Attend on [B, T, H, D], for a call on which Sol would gain."""
        assert self.schedule is not None
        runs, keys, is_exact = self.runs, k.shape[1], dense.precision != self.schedule.precision
        variants = self._training if context.training else self._inferring
        schedule, as_json = variants[1 if is_exact else 0]
        sequence, sees_text = thread.running.sequence, self.sees_text
        route = "sdpa" if dense.precision is None else "sage"
        why_dense = NOT_MAIN if self.structure.is_prefix(inputs, keys) else None
        if sequence is None and why_dense is None:
            needs_text = sees_text and schedule.keeps_text_exact
            if needs_text or schedule.follows_steps or schedule.reorder != "none":
                if context.recomputed:  # the first run may have been inside, and sparse
                    raise ArgumentError(_FOREIGN_CHECKPOINT)
                warn_once(f"Sol cannot serve {_OUTSIDE}; call the model, not its forward or blocks")
                why_dense = _OUTSIDE
        if why_dense is not None:
            runs.tally.add(route, joined(why_dense, dense.reason))
            return schedule.dense(q, k, v, mask, is_causal=is_causal, scale=scale)
        if sequence is None:
            sequence, sees_text = SequenceInfo(), False
        place = self.structure.place(sequence, inputs, sees_text, q.shape[1], keys)
        _warn_if_sink_misses_text(schedule, place, keys)
        why_dense = schedule.obstacle(
            q, k, 1, mask, is_causal, place.grid, place.grid_start, place.text
        )
        in_pieces = None
        if why_dense is not None and not is_causal:
            in_pieces = pieces.plan(as_json, schedule, q, k, mask, place)
            why_dense = why_dense if in_pieces is None else None
        by_step = schedule.follows_steps and torch.compiler.is_compiling()
        if why_dense is None and not by_step:
            why_dense = schedule.why_step_is_dense(runs.step, runs.length)
        if why_dense is None:
            runs.tally.add(schedule.method, "but for its dense steps" if by_step else "")
        else:
            runs.tally.add(route, joined(why_dense, dense.reason))
        if in_pieces is not None:
            if watch.watchers:  # they see the model's call, and not its pieces
                seen = watch.Seen(q, k, v, mask, is_causal, scale, "NHD", None, place.text)
                in_pieces = watch.after_showing(seen, in_pieces)
            return in_pieces(q, k, v, mask, runs.step, runs.length, scale)
        return schedule(
            q,
            k,
            v,
            mask,
            is_causal=is_causal,
            scale=scale,
            step=runs.step,
            num_steps=runs.length,
            text=place.text,
            grid=place.grid,
            grid_start=place.grid_start,
        )


def _variants(schedule: SolAttention) -> list[tuple[SolAttention, str]]:
    """The setting, and the one for calls that would not gain from Sage; each with its JSON."""
    exact = dataclasses.replace(schedule, dense_backend="torch_sdpa")
    return [(each, json.dumps(each.to_config())) for each in (schedule, exact)]


def _tokens_first(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Tensor:
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def _warn_if_sink_misses_text(schedule: SolAttention, place: Place, keys: int) -> None:
    if place.text is None or not schedule.sink_tokens:
        return
    first = keys - schedule.sink_tokens if schedule.sink_start is None else schedule.sink_start
    if certainly((first >= place.text[1]) | (first + schedule.sink_tokens <= place.text[0])):
        warn_once(
            "the setting's sink holds none of this model's text, which is therefore approximated; "
            "leave out sink_tokens to keep the text exact wherever it lies"
        )
