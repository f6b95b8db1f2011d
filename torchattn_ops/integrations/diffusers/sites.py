"""Serve the SDPA calls that come from inside a model's attention modules.

Attention processors differ from model to model, but all end in `F.scaled_dot_product_attention`.
So each attention module notes when it is running, and our SDPA function hands us the calls that
come from inside one. Every other call passes through.

That is done in the class's `__call__`, because caches and offloading swap a module's `forward` in
and out, and torch's hooks do not run after Ctrl-C.
"""

from __future__ import annotations

import json
import threading
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from torchattn_ops.core import watch
from torchattn_ops.core._compat.libraries import is_context_parallel, may_be_cached
from torchattn_ops.core._compat.tracing import certainly
from torchattn_ops.core.reports import warn_once
from torchattn_ops.integrations.diffusers import pieces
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
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.integrations.tally import DENSE_LAYER, NATIVE, NOT_MAIN, dense_route
from torchattn_ops.schedule import SolAttention
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d, with_plain_numbers
from torchattn_ops.sdpa.native import laid_out_like_torchs
from torchattn_ops.sdpa.refusal import present, sizes_or_refusal

_SITE = "_rocmattn_site"
_OUTSIDE = "a call outside model(...), which alone shows the text, the grid and the step"


class _Running:
    """The model and the attention module that a thread is in."""

    def __init__(self) -> None:
        self.sequence: SequenceInfo | None = None  # None outside a call of the model
        self.site: Site | None = None
        self.inputs = Inputs()
        self.served = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running = _Running()  # compiled code loses what it writes to a `local` itself


_thread = _Thread()


class Site:
    """Serves one attention module. It holds no layer number, so compiled blocks share a graph."""

    def __init__(
        self, structure: Structure, runs: Runs, module: nn.Module, schedule: SolAttention | None
    ) -> None:
        self.structure, self.runs, self.parameters = structure, runs, Parameters(module)
        self.schedule = schedule  # its layer's setting; None if the layer is always dense
        self.setting = json.dumps(schedule and schedule.to_config())  # Dynamo cannot trace `dumps`
        self.is_main = module in structure.main
        self.sees_text = self.is_main and structure.main[module][1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a saved or copied module is a plain one."""
        return type(None), ()

    def after(self, module: Any) -> None:
        """Report a call of the module that never reached our SDPA, or whose text has moved."""
        if not _thread.running.served and (why := self.structure.bypass):
            self.runs.tally.add(NATIVE, why)
            warn_once(f"{self.structure.name} runs without torchattn_ops: {why}")
        elif not _thread.running.served:
            is_cached = may_be_cached(module)
            why = "cached or skipped" if is_cached else "another backend"
            self.runs.tally.add(NATIVE, why)
            if not is_cached:
                warn_once(
                    f"{type(module.processor).__name__} runs without torchattn_ops: its attention "
                    "did not reach our F.scaled_dot_product_attention. It may use another "
                    "attention backend, or another library has since replaced that function."
                )
        elif self.sees_text and self.schedule is not None and is_context_parallel(module):
            warn_once("context parallelism moves the text tokens, so Sol may not keep them exact")

    def attend(self, call: SdpaCall) -> Tensor | None:
        """Run the call on Sage or Sol, or return None to leave it to torch."""
        _thread.running.served = True
        runs, given = self.runs, call
        call = with_plain_numbers(call)
        if self.is_main:
            mask = self.structure.key_mask(_thread.running.inputs, call.attn_mask)
            call = SdpaCall(call.query, call.key, call.value, mask, *call[4:])
        sizes = sizes_or_refusal(call, surroundings := present(call))
        if isinstance(sizes, str):
            warn_once(f"diffusers attention is left to torch: {sizes}")
            runs.tally.add(NATIVE, sizes)
            return None
        if self._is_cross(call.query.shape[-2], call.key.shape[-2]):
            runs.tally.add(NATIVE, "cross-attention")
            return None

        def tokens_first(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return self._attend(q, k, v, mask, call.is_causal, call.scale).transpose(1, 2)

        out = attend_in_4d(call, sizes, tokens_first)
        return laid_out_like_torchs(out, given, surroundings.autocast)

    def _is_cross(self, queries: int, keys: int) -> bool:
        inputs = _thread.running.inputs
        if not self.is_main:
            return looks_like_cross(inputs, queries, keys)
        is_cross = self.structure.is_cross(inputs, self.sees_text, queries, keys)
        if is_cross and inputs.context is None and self.schedule is not None and queries < keys:
            warn_once(
                "diffusers attention with more keys than queries is left to torch, as it may be "
                "cross-attention; if its keys are cached, name it in register_diffusers_model"
            )
        return is_cross

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: Any
    ) -> Tensor:
        runs, schedule, inputs = self.runs, self.schedule, _thread.running.inputs
        is_main = self.is_main and not self.structure.is_prefix(inputs, k.shape[1])
        if schedule is None or not is_main:
            why = "" if not runs.wants_sol else DENSE_LAYER if is_main else NOT_MAIN
            runs.tally.add(dense_route(runs.attention), why)
            return runs.attention.dense(q, k, v, mask, is_causal=is_causal, scale=scale)
        keys, sequence, sees_text = k.shape[1], _thread.running.sequence, self.sees_text
        if sequence is None:
            needs_text = sees_text and schedule.keeps_text_exact
            if needs_text or schedule.follows_steps or schedule.reorder != "none":
                warn_once(f"Sol cannot serve {_OUTSIDE}; call the model, not its forward or blocks")
                runs.tally.add(dense_route(schedule), _OUTSIDE)
                return schedule.dense(q, k, v, mask, is_causal=is_causal, scale=scale)
            sequence, sees_text = SequenceInfo(), False
        place = self.structure.place(sequence, inputs, sees_text, q.shape[1], keys)
        _warn_if_sink_misses_text(schedule, place, keys)
        why_dense = schedule.obstacle(
            q, k, 1, mask, is_causal, place.grid, place.grid_start, place.text
        )
        in_pieces = None
        if why_dense is not None and not is_causal:
            in_pieces = pieces.plan(self.setting, schedule, q, k, mask, place)
            why_dense = why_dense if in_pieces is None else None
        by_step = schedule.follows_steps and torch.compiler.is_compiling()
        if why_dense is None and not by_step:
            why_dense = schedule.why_step_is_dense(runs.step, runs.num_steps)
        if why_dense is None:
            runs.tally.add(schedule.method, "but for its dense steps" if by_step else "")
        else:
            runs.tally.add(dense_route(schedule), why_dense)
        if in_pieces is not None:
            if watch.watchers:  # they see the model's call, and not its pieces
                seen = watch.Seen(q, k, v, mask, is_causal, scale, "NHD", None, place.text)
                in_pieces = watch.after_showing(seen, in_pieces)
            return in_pieces(q, k, v, mask, runs.step, runs.num_steps, scale)
        return schedule(
            q,
            k,
            v,
            mask,
            is_causal=is_causal,
            scale=scale,
            step=runs.step,
            num_steps=runs.num_steps,
            text=place.text,
            grid=place.grid,
            grid_start=place.grid_start,
        )


def _warn_if_sink_misses_text(schedule: SolAttention, place: Place, keys: int) -> None:
    if place.text is None or not schedule.sink_tokens:
        return
    first = keys - schedule.sink_tokens if schedule.sink_start is None else schedule.sink_start
    if certainly((first >= place.text[1]) | (first + schedule.sink_tokens <= place.text[0])):
        warn_once(
            "the setting's sink holds none of this model's text, which is therefore approximated; "
            "leave out sink_tokens to keep the text exact wherever it lies"
        )


def set_sequence(sequence: SequenceInfo | None) -> None:
    """Record the tokens of the model call that this thread is in; None when the call ends."""
    _thread.running.sequence = sequence


def serve(call: SdpaCall) -> Tensor | None:
    """Run an SDPA call that comes from an enabled attention module. Return None for any other."""
    site = _thread.running.site
    return None if site is None else site.attend(call)


def runs_of(model: nn.Module) -> Runs | None:
    """Return the `Runs` of the handle that has enabled this model, or None if none has."""
    found = (vars(module).get(_SITE) for module in model.modules())
    return next((site.runs for site in found if site is not None), None)


_sites_of_class: Counter[type] = Counter()
_class_changes: dict[type, Handle] = {}


def _note_calls(kind: Any) -> Handle:
    """Wrap a class's `__call__`, so that the thread records which of its modules is running."""
    own = vars(kind).get("__call__")

    def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if own is not None:
            return own(module, *args, **kwargs)
        return super(kind, module).__call__(*args, **kwargs)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        site, running = getattr(self, _SITE, None), _thread.running
        if site is None or running.site is site:  # a base class may note its calls too
            return call(self, args, kwargs)
        running.inputs = inputs_of(self, site.parameters.bind(args, kwargs))
        running.served, running.site = False, site
        try:
            output = call(self, args, kwargs)
        finally:
            running.site = None
        site.after(self)
        return output

    changes = Handle()
    changes.set_attribute(kind, "__call__", __call__)
    return changes


def attach(handle: Handle, module: nn.Module, site: Site) -> None:
    """Give a module its site, until the handle is undone."""
    kind = type(module)
    if not _sites_of_class[kind]:
        _class_changes[kind] = _note_calls(kind)
    _sites_of_class[kind] += 1
    vars(module)[_SITE] = site

    def detach() -> None:
        vars(module).pop(_SITE, None)
        _sites_of_class[kind] -= 1
        if not _sites_of_class[kind]:
            _class_changes.pop(kind).undo()

    handle.on_undo(detach)
