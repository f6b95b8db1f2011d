"""`SolAttention`, which runs each call dense or sparse, and its op for compiled graphs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.core import watch
from torchattn_ops.core._compat.torch import is_exporting, native_sdpa
from torchattn_ops.core._compat.tracing import certainly, holds
from torchattn_ops.core.checks import check_choice
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.ops.dense.op import sage
from torchattn_ops.ops.sparse import from_sdpa
from torchattn_ops.ops.sparse.op import sol
from torchattn_ops.schedule.config import KEYS, SAGE_DENSE_BACKENDS, SOL_DEFAULTS
from torchattn_ops.schedule.morton import morton_order_for, sorted_start
from torchattn_ops.schedule.setting import Setting, check_step_tensor
from torchattn_ops.sdpa.call import SdpaCall
from torchattn_ops.sdpa.native import has_fused_kernel
from torchattn_ops.sdpa.refusal import present, sizes_or_refusal

_SOL_KEYS = tuple(key for key in KEYS if key in SOL_DEFAULTS)


def _check_text(text: Any, keys: int) -> None:
    is_pair = isinstance(text, (tuple, list)) and len(text) == 2
    if text is not None and (
        not is_pair or certainly((text[0] < 0) | (text[0] > text[1]) | (text[1] > keys))
    ):
        raise ArgumentError(f"text must be (first, end) within the {keys} tokens, got {text!r}")


def _grid_fits(grid: Any, start: int | None, tokens: int) -> bool:
    """Whether `grid` covers the sequence, or with a `start`, lies within it."""
    if grid is None or len(grid) != 3 or min(grid) < 1:
        return False
    size = grid[0] * grid[1] * grid[2]
    return size == tokens if start is None else 0 <= start <= tokens - size


class _SparseCall(NamedTuple):
    """The arguments of a sparse call, other than its tensors and the setting."""

    scale: float | None
    layout: str
    tau: float
    keep: float | None
    text: Sequence[int] | None
    grid: Sequence[int] | None
    grid_start: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolAttention(Setting):
    """Attention that is dense in the first and last steps and in some layers, and else sparse.

    It keeps no state, so one instance serves every layer, run and thread. Like the ops it has a
    backward, unless it groups by content, and computes the same whether or not that is needed.

    Args:
        method: "sol"; "sla" for the `keep` best blocks (0.15 by default) and nothing else; or
            "sage" for dense attention throughout.
        tau, keep: as for `sol`, or one for each range of layers: `{"0-3": 0.3, "default": 0.1}`.
        grouping, thresh_type, kv_splits, sink_tokens, sink_start, exact_sink_queries: as for `sol`.
        block_size, keep_rounding: as for `sol`. Blocks of 128 need `method="sla"`.
        exact_text: keep a call's `text` tokens exact, unless `sink_tokens` is set.
        dense_steps, dense_last_steps: how many denoising steps are dense, at the start and the end.
            A number below 1 is a share of the run, rounded up.
        dense_layers: layers that are always dense, as numbers or a string such as "0-1,38,-1".
        num_steps, num_layers: for shares, last steps and negative layers, if calls do not say.
        dense_backend: "sage_attn2" and "aiter_sage_attn" run dense calls on `sage`;
            "flash_attn3" and "torch_sdpa" run them on torch's exact SDPA, or at "full" where that
            has no fused kernel.
        reorder: "morton3d" sorts the tokens into cubes for Sol, and the output back. A sink
            within the grid then counts sorted tokens.
        strict: raise for a call that Sol cannot serve (causal, decoding, with a mask that is not
            over keys alone, with more queries than keys, or too short for the sink), instead of
            running it dense with a warning.
        compile_mode: accepted for LightX2V's sake; it has no effect.
        precision, backend: passed to `sol` and `sage`.
    """

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        *,
        step: int | Tensor | None = None,
        layer: int | None = None,
        grid: Sequence[int] | None = None,
        scale: float | None = None,
        is_causal: bool = False,
        tensor_layout: str = "NHD",
        num_steps: int | None = None,
        num_layers: int | None = None,
        text: Sequence[int] | None = None,
        grid_start: int | None = None,
    ) -> Tensor:
        """Attend over [B, T, H, D] or [T, H, D]; with "HND", over [B, H, T, D] or [H, T, D].

        Args:
            step, layer: counted from 0. Under torch.compile all their values share two graphs,
                and one more for each further range of layers. A `step` that is a CPU tensor is
                read when the graph runs, so steps share one.
            grid: the tokens' (frames, height, width), for `reorder="morton3d"`.
            attn_mask, scale, is_causal, tensor_layout: as for `sage`.
            num_steps, num_layers: of this run and model; they override the setting's.
            text: the (first, end) of the text and audio tokens. They stay exact, as keys and as
                queries, unless the setting has a sink.
            grid_start: the grid's first token, if the sequence holds others too.
        """
        if torch.compiler.is_dynamo_compiling():
            from torchattn_ops.core._compat.dynamo import keep_symbolic

            keep_symbolic(value=step)
            keep_symbolic(value=layer)
            keep_symbolic(value=num_steps)
        check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
        if q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim:
            raise ArgumentError(
                "q, k and v must all be 4-D, [B, T, H, D], or all 3-D, [T, H, D]; got shapes "
                f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
            )
        unbatched = q.ndim == 3
        if unbatched:
            q, k, v = q[None], k[None], v[None]
        token = 1 if tensor_layout == "NHD" else 2
        obstacle = self.obstacle(q, k, token, attn_mask, is_causal, grid, grid_start, text)
        if obstacle is None:  # checked in dense steps too, so that a run fails at its start
            grid = self._checked_grid(grid, grid_start, q.shape[token])
        _check_text(text, k.shape[token])

        if self.follows_steps and isinstance(step, Tensor) and torch.compiler.is_compiling():
            at_run_time, dense = True, self._is_dense_layer(layer, num_layers)
        else:
            at_run_time = False
            dense = self.is_dense(step, layer, num_steps=num_steps, num_layers=num_layers)
        if obstacle is not None and not dense:
            if self.strict:
                raise ArgumentError(
                    f"Sol cannot serve {obstacle}; set strict=False to run it dense"
                )
            warn_once(f"Sol cannot serve {obstacle}, so such calls run dense")
        attend: Callable[..., Tensor]
        if obstacle is not None or dense:
            attend = functools.partial(
                self.dense, is_causal=is_causal, scale=scale, tensor_layout=tensor_layout
            )
        else:
            tau, keep = self._sparsity(layer, num_layers)
            steps = self._steps(num_steps) if self.needs_num_steps else None
            sparse = _SparseCall(scale, tensor_layout, tau, keep, text, grid, grid_start)
            attend = functools.partial(self._sparse, sparse, step if at_run_time else None, steps)
        if watch.watchers:
            seen = watch.Seen(q, k, v, attn_mask, is_causal, scale, tensor_layout, layer, text)
            attend = watch.after_showing(seen, attend)
        out = attend(q, k, v, attn_mask)
        return out[0] if unbatched else out

    def obstacle(
        self,
        q: Tensor,
        k: Tensor,
        token: int,
        mask: Tensor | None,
        is_causal: bool,
        grid: Any,
        grid_start: int | None,
        text: Sequence[int] | None,
    ) -> str | None:
        """Say why Sol cannot serve a 4-D call in any step or layer, or return None if it can.

        `token` is the dimension of q and k that holds the tokens.
        """
        queries, keys = q.shape[token], k.shape[token]
        if mask is not None:
            by_head = holds(q.shape[3 - token] == k.shape[3 - token])
            if mask.ndim > 4 or not from_sdpa.is_key_mask(mask, keys, not is_exporting(), by_head):
                return from_sdpa.NO_KEY_MASK
        if is_causal:
            return "a call with is_causal"
        if queries > keys:
            return "q and k of different lengths with q the longer"
        if not from_sdpa.has_enough_queries(queries, keys):
            return f"q and k of different lengths with {from_sdpa.TOO_FEW_QUERIES}"
        # A model may send shorter sequences through here too, for which the sink is not meant.
        if (self.sink_start or 0) + self.sink_tokens > keys:
            return "a call with too few keys for the sink"
        if queries != keys and text is not None and self.keeps_text_exact:
            return "text beside cached keys, where Sol cannot tell the text's queries"
        if self.reorder == "none" or (mask is None and queries == keys and grid_start is None):
            return None
        if queries == keys and _grid_fits(grid, grid_start, keys):
            return None
        return "reorder='morton3d' where the tokens are not one grid"

    def _checked_grid(self, grid: Any, start: int | None, tokens: int) -> Sequence[int] | None:
        if self.reorder == "none":
            return None
        if not _grid_fits(grid, start, tokens):
            raise ArgumentError(
                "reorder='morton3d' needs grid=(frames, height, width) whose product is the "
                f"{tokens} tokens, got {grid}. Pass grid_start if there are other tokens too, or "
                "use reorder='none'."
            )
        return grid

    def dense(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
        scale: float | None = None,
        tensor_layout: str = "NHD",
    ) -> Tensor:
        """Run the attention of the dense steps and layers, on 4-D inputs."""
        check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
        mask, layout = attn_mask, tensor_layout
        exact = self.dense_backend not in SAGE_DENSE_BACKENDS
        if not exact or (mask is not None and is_causal):  # SDPA takes only one of the two
            return sage(
                q,
                k,
                v,
                mask,
                is_causal=is_causal,
                scale=scale,
                tensor_layout=layout,
                precision="full" if exact else self.precision,
                backend=self.backend,
            )
        if layout == "NHD":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if mask is not None:  # SDPA accepts fewer dtypes and shapes of mask than the ops do
            is_narrow = mask.dtype in (torch.float16, torch.bfloat16)
            mask = mask.to(q.dtype) if is_narrow else mask
            mask = mask if mask.ndim > 1 else mask.expand(1, -1)
        if watch.watchers:
            watch.show(watch.Seen(q, k, v, mask, is_causal, scale))
        call = SdpaCall(q, k, v, mask, 0.0, is_causal, scale, holds(q.shape[1] != k.shape[1]))
        sizes = sizes_or_refusal(call, context := present(call))
        if not (isinstance(sizes, str) or sizes.is_needed or has_fused_kernel(call, context)):
            out = sage(q, k, v, mask, is_causal=is_causal, scale=scale, precision="full")
        elif not call.enable_gqa:
            out = native_sdpa(q, k, v, mask, is_causal=is_causal, scale=scale)
        else:
            out = native_sdpa(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2) if layout == "NHD" else out

    def _sparse(
        self,
        call: _SparseCall,
        step: Any,
        num_steps: int | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        """Run Sol. If `step` is a tensor, the compiled graph reads it and may run dense instead."""
        mask = None if mask is None else from_sdpa.as_key_mask(mask, not is_exporting())
        grid, layout = call.grid, call.layout
        if step is not None:
            tensors = (*_autocast(q, k, v), step)
            sparsity = (call.tau, call.keep, num_steps, call.text, call.grid_start)
            return torch.ops.rocmattn._scheduled(
                *tensors, grid, call.scale, layout, self._json, mask, *sparsity
            )
        first, count, exact_queries = self.sink_start, self.sink_tokens, self.exact_sink_queries
        if call.text is not None and self.keeps_text_exact:
            first, count, exact_queries = call.text[0], call.text[1] - call.text[0], True
        token = 1 if layout == "NHD" else 2
        if grid is not None:
            tokens, start = q.shape[token], call.grid_start or 0
            if v.shape[token] != tokens:  # raise now: sorting would hide this from the op
                check_qkv(q, k, v, layout, self.precision, self.backend)
            order, inverse = morton_order_for(q, grid, start, tokens)
            q, k, v = (x.index_select(token, order) for x in (q, k, v))
            mask = None if mask is None else mask.index_select(3, order)
            if count:
                first = tokens - count if first is None else first
                first = sorted_start(first, count, start, tokens)
        options = {key: getattr(self, key) for key in _SOL_KEYS}
        options.update(scale=call.scale, tensor_layout=layout, tau=call.tau, keep=call.keep)
        options.update(sink_tokens=count, sink_start=first, exact_sink_queries=exact_queries)
        options.update(neighbours=self.method == "sol", summaries=self.method == "sol")
        if self.kv_splits == "auto":
            del options["kv_splits"]
        out = from_sdpa.with_key_mask(sol, q, k, v, mask, **options)
        return out if grid is None else out.index_select(token, inverse)


def _autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    return tuple(x.to(torch.get_autocast_dtype(device)) for x in tensors)


_from_json = functools.lru_cache(SolAttention.from_config)


# A graph cannot branch on a tensor's value, so this op does. A CUDA graph would freeze its choice.
@torch.library.custom_op(
    "rocmattn::_scheduled", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _scheduled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    step: Tensor,
    grid: Sequence[int] | None,
    scale: float | None,
    layout: str,
    setting: str,
    attn_mask: Tensor | None = None,
    tau: float | None = None,
    keep: float | None = None,
    num_steps: int | None = None,
    text: Sequence[int] | None = None,
    grid_start: int | None = None,
) -> Tensor:
    """Run the `SolAttention` whose JSON is `setting`, at the step that the tensor holds."""
    # In programs that 0.1.0 exported, `tau` is None and the setting holds it.
    sparsity = {} if tau is None else {"tau": tau, "keep": keep}
    attention = _from_json(setting, dense_layers=(), **sparsity)
    options: dict[str, Any] = {"scale": scale, "tensor_layout": layout, "num_steps": num_steps}
    options.update(text=text, grid=grid, grid_start=grid_start)
    out = attention(q, k, v, attn_mask, step=int(step), **options)
    return out.contiguous()


@_scheduled.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, step: Tensor, *options: Any) -> Tensor:
    check_step_tensor(step)
    check_qkv(q, k, v, options[2], "auto", "auto")
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def refuse_backward(op: torch.library.CustomOpDef, described: str) -> None:
    """Make an op's backward raise when it runs, and not when torch.compile traces it."""

    def save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.sizes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            torch.ops.rocmattn._no_backward(grad, size, described) if is_needed is True else None
            for size, is_needed in zip(ctx.sizes, ctx.needs_input_grad, strict=False)
        )

    op.register_autograd(backward, setup_context=save_sizes)


refuse_backward(
    _scheduled, "_scheduled (a compiled SolAttention whose step is a tensor, not an int)"
)
