"""Serve ComfyUI's attention calls, through its `optimized_attention_override`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torchattn_ops.core import cache, watch
from torchattn_ops.core.counts import call_counts
from torchattn_ops.core.reports import logger
from torchattn_ops.integrations.comfyui.chain import Attention, Chain
from torchattn_ops.integrations.comfyui.model_call import ModelCall
from torchattn_ops.integrations.comfyui.models import Model, Options, TokenRange
from torchattn_ops.integrations.comfyui.preferences import Preferences
from torchattn_ops.integrations.gain import Dense, Rule, Verdict, outline
from torchattn_ops.integrations.tally import (
    DENSE_LAYER,
    NATIVE,
    NOT_MAIN,
    Tally,
    has_sparse,
    joined,
    reasons,
)
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.schedule import SolAttention
from torchattn_ops.sdpa.call import SdpaCall, attend_in_4d
from torchattn_ops.sdpa.refusal import present, sizes_or_refusal
from torchattn_ops.sdpa.tracing import trusts_strides

OVERRIDE = "optimized_attention_override"
# These name a node's wrappers, and its entry in `transformer_options`.
KEY, DENSE_KEY = "torchattn_ops", "torchattn_ops_dense"


class _Step(NamedTuple):
    """Our entry in `transformer_options`: the model's call, and why its step is dense, if it is."""

    call: ModelCall
    why_dense: str | None


def _as_sdpa_call(
    qkv: tuple[Tensor, ...], heads: int, mask: Tensor | None, has_heads: bool, keywords: Options
) -> SdpaCall:
    """Turn ComfyUI's attention arguments into an SDPA call on [B, H, T, D] views."""
    if not has_heads:
        q, k, v = (x.flatten(2) for x in qkv)  # SD3 leaves the heads of v apart
        kv_heads = k.shape[2] * heads // q.shape[2]
        q, k, v = (x.unflatten(2, (n, -1)) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
        qkv = tuple(x.transpose(1, 2) for x in (q, k, v))
    q, k, v = qkv
    if mask is not None:
        mask = mask[:, None] if mask.ndim == 3 else mask
        if mask.is_floating_point() and mask.dtype != q.dtype:
            if mask.ndim > 1 and from_sdpa.has_one_row(mask, trusts_strides()):
                mask = mask[..., :1, :]  # a cast would materialise the broadcast rows
            mask = mask.float()
    is_causal, is_grouped = bool(keywords.get("is_causal")), q.shape[1] != k.shape[1]
    return SdpaCall(q, k, v, mask, 0.0, is_causal, keywords.get("scale"), is_grouped)


@dataclasses.dataclass(kw_only=True, eq=False)
class Patch:
    """The attention that a node gives a model. With no setting, it only shows calls to a probe."""

    model: Model
    setting: SolAttention | None = None
    percents: tuple[float, float] = (0.0, 1.0)  # the part of the noise schedule that may be sparse
    sigmas: tuple[float, float] = (0.0, math.inf)
    min_tokens: int | None = 0  # None follows the `Rule`
    serves_dense: bool = True
    tally: Tally = dataclasses.field(default_factory=Tally)
    _text: TokenRange | None = None  # the exact text of the latest sparse call, for the log
    _calls_without_text: int = 0  # sparse ones, in a model that has text in its main stream
    _layers: dict[int, SolAttention | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.preferences = Preferences(self.model.module)
        self._rule = Rule(self.setting or SolAttention(), self.min_tokens)

    @property
    def is_dense(self) -> bool:
        return self.setting is not None and self.setting.method == "sage"

    @property
    def key(self) -> str:
        """A model has at most one node of ours under each key."""
        return DENSE_KEY if self.is_dense else KEY

    def find_sigmas(self, sampling: Any) -> None:
        """Convert `percents` to noise levels. 0 has no bound, as a sampler may start above it."""
        highest, lowest = (float(sampling.percent_to_sigma(each)) for each in self.percents)
        self.sigmas = lowest, highest if self.percents[0] else math.inf

    def put_on_top(self, options: dict[str, Any]) -> None:
        """Install our override in the options. It includes the one that was there."""
        options[OVERRIDE] = Chain.joined(options.get(OVERRIDE), self)

    def around_run(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wrap a sampler's whole run, and log its attention calls at the end."""
        self.tally, self._text, self._calls_without_text = Tally(), None, 0
        before = call_counts()
        result = executor(*args, **kwargs)
        if self.setting is not None:
            self._report(self.setting, {backend for _, backend in call_counts() - before})
        return result

    def around_model(
        self,
        executor: Callable[..., Any],
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: Options | None = None,
        **others: Any,
    ) -> Any:
        """Wrap `apply_model`, and install our override again in case a later node replaced it."""
        call = ModelCall(self.model, {"x": x, "context": c_crossattn, **others})
        options = call.with_numbered_blocks(transformer_options or {})
        if sampling := getattr(getattr(executor, "class_obj", None), "model_sampling", None):
            self.find_sigmas(sampling)  # a later node may have shifted the schedule
        options[self.key] = _Step(call, self._why_step_is_dense(options))
        self.preferences.follow()
        self.put_on_top(options)
        return executor(x, t, c_concat, c_crossattn, control, options, **others)

    def _why_step_is_dense(self, options: Options) -> str | None:
        if self.setting is None or options.get("sigmas") is None:
            return None
        sigma = float(options["sigmas"].flatten()[0])
        if sigma > self.sigmas[1] * (1 + 1e-6):
            return "before start_percent"
        if sigma < self.sigmas[0] * (1 - 1e-6):
            return "after end_percent"
        if not self.setting.follows_steps or options.get("sample_sigmas") is None:
            return None
        starts = options["sample_sigmas"][:-1].tolist()
        step = max(sum(start >= sigma * (1 - 1e-6) for start in starts) - 1, 0)
        return self.setting.why_step_is_dense(step, len(starts))

    def _layer_setting(self, layer: int) -> SolAttention | None:
        """Return a layer's setting, or None if it is dense. Dense steps are decided separately."""
        if layer not in self._layers and self.setting is not None:
            own = self.setting.for_layer(layer, self.model.num_layers)
            self._layers[layer] = own and dataclasses.replace(
                own, dense_steps=0, dense_last_steps=0
            )
        return self._layers[layer]

    def attend(
        self,
        func: Attention,
        q: Any,
        k: Any,
        v: Any,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: Any = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **keywords: Any,
    ) -> Tensor:
        """Serve a call, or pass it to `func`. q, k and v are tensors, or ComfyUI's containers."""
        keywords.update(mask=mask, attn_precision=attn_precision)
        keywords.update(skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape)
        decline = functools.partial(func, q, k, v, heads, **keywords)
        return self._plan((q, k, v), heads, keywords, decline)()

    def _plan(
        self, qkv: tuple[Any, ...], heads: int, keywords: Options, decline: Callable[[], Tensor]
    ) -> Callable[[], Tensor]:
        """Return what runs the call. Once this has returned, `decline` may free q, k and v."""
        containers = () if isinstance(qkv[0], Tensor) else qkv
        tensors = tuple(each.peek() for each in containers) or qkv
        mask, has_heads = keywords["mask"], keywords["skip_reshape"]
        tokens, keys = (x.shape[-2 if has_heads else 1] for x in tensors[:2])
        options = keywords.get("transformer_options") or {}
        step = options.get(self.key)
        step = step or _Step(ModelCall(self.model), self._why_step_is_dense(options))
        layer = step.call.layer_of(options, tokens, heads) if tokens == keys else None
        key = outline((self._rule, heads), tensors[0], tensors[1], mask)
        why = self._why_declined(tokens, keys, keywords) or cache.find(key)
        if why and not watch.watchers:
            self.tally.add(NATIVE, why)
            return decline

        call = _as_sdpa_call(tensors, heads, mask, has_heads, keywords)
        text = None if layer is None else step.call.text_of(options, tokens)
        run, context = decline, present(call)
        sizes = why or sizes_or_refusal(call, context)
        if isinstance(sizes, str):
            self.tally.add(NATIVE, sizes)
        elif why := self._why_nothing_gains(verdict := self._rule.judge(call, sizes, context)):
            if key is not None:
                cache.keep(key, why)
            self.tally.add(NATIVE, why)
        elif attend := self._choose(call, verdict, step, layer, text, options.get("grid_sizes")):
            for each in containers:
                each.take()

            def run() -> Tensor:
                out = attend_in_4d(call, sizes, attend)
                return out if keywords["skip_output_reshape"] else out.transpose(1, 2).flatten(2)

        if not watch.watchers:
            return run
        seen = watch.Seen(
            *call[:4], call.is_causal, call.scale, "HND", layer, text, layer is not None
        )
        return watch.after_showing(seen, run)

    def _why_declined(self, tokens: int, keys: int, keywords: Options) -> str | None:
        if self.setting is None:
            return "only probed"
        if keywords.get("low_precision_attention") is False:
            return "the model asks for full precision"
        if tokens != keys:
            return "cross-attention"
        if tokens < (self.min_tokens or 0):
            return f"{tokens} tokens, fewer than min_tokens"
        return None

    def _why_nothing_gains(self, verdict: Verdict) -> str:
        """Why such a call is ComfyUI's in every step and layer, or "" if it is not."""
        dense = verdict.dense if self.serves_dense else Dense(None)
        is_useless = verdict.why_not_sparse is not None and dense.precision is None
        return joined(verdict.why_not_sparse or "", dense.reason) if is_useless else ""

    def _choose(
        self,
        call: SdpaCall,
        verdict: Verdict,
        step: _Step,
        layer: int | None,
        text: TokenRange | None,
        grid: Any,
    ) -> Callable[..., Tensor] | None:
        """Choose the function that attends on [B, H, T, D]; None leaves the call to ComfyUI."""
        assert self.setting is not None
        options: dict[str, Any] = {"is_causal": call.is_causal, "scale": call.scale}
        own = None if layer is None else self._layer_setting(layer)
        why_dense: str | None
        if own is None:
            why_dense = "" if self.setting.method == "sage" else DENSE_LAYER
            why_dense = NOT_MAIN if why_dense and layer is None else why_dense
        else:
            grid = None if grid is None else tuple(map(int, grid))
            why_dense = verdict.why_not_sparse or step.why_dense
            why_dense = why_dense or own.obstacle(
                call.query, call.key, 2, call.attn_mask, call.is_causal, grid, 0, text
            )
        if own is not None and why_dense is None:
            self.tally.add(own.method)
            self._text = text if own.keeps_text_exact else None
            if own.keeps_text_exact and text is None and self.model.row.text is not None:
                self._calls_without_text += 1
            return functools.partial(
                own, **options, tensor_layout="HND", text=text, grid=grid, grid_start=0
            )
        dense = verdict.dense if self.serves_dense else Dense(None)
        if dense.precision is not None:
            self.tally.add("sage", joined(why_dense or "", dense.reason))
            return self._rule.sage(dense, call)
        if self.serves_dense and not dense.reason:  # the setting asks for exact dense attention
            self.tally.add("sdpa", why_dense or "")
            return functools.partial(self.setting.dense, **options, tensor_layout="HND")
        self.tally.add(NATIVE, joined(why_dense or "", dense.reason))
        return None

    def _report(self, setting: SolAttention, backends: set[str]) -> None:
        calls, lines = self.tally.calls, [str(self.tally)]
        if backends:
            lines.append(f"The ops ran on the {' and '.join(sorted(backends))} backend.")
        if self._text is not None:
            lines.append(f"Tokens {self._text[0]} to {self._text[1] - 1} were kept exact as text.")
        if has_sparse(calls) and not self.model.is_known:
            lines.append(
                f"{self.model.name} is not a model that we know: its longest self-attention was "
                "taken for the main stream, and text is exact only if it says where that lies."
            )
        title = f"torchattn-ops ({setting.method}), attention calls of this run:"
        logger.info("%s\n%s", title, "\n".join(lines))
        if self._calls_without_text:
            logger.warning(
                "torchattn-ops: %s attends to text and picture together, but we could not find the "
                "text in %d sparse calls, so it was not kept exact. If the result strays from the "
                "prompt, use the method sage, or give sink_tokens in a setting_file.",
                self.model.name,
                self._calls_without_text,
            )
        last = max(map(int, setting.dense_layers), default=0)
        if self.model.num_layers is None and self._layers and last > max(self._layers):
            message = "torchattn-ops: dense_blocks has %d, but the blocks are numbered 0 to %d"
            logger.warning(message, last, max(self._layers))
        if not (any(route != NATIVE for route, _ in calls) if self.is_dense else has_sparse(calls)):
            why = reasons(calls) or "this model's attention takes no override"
            logger.warning("torchattn-ops: %s was asked for but never ran: %s", setting.method, why)
