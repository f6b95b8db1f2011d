"""`SolAttention`, and the op that lets a compiled graph follow its schedule."""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import native_sdpa
from ..dispatch.reports import warn_once
from ..errors import ArgumentError
from ..ops.checks import check_choice, check_qkv
from ..ops.sage import sage
from ..ops.sol import sol
from .config import SAGE_DENSE_BACKENDS, Config, parse_setting, read_setting
from .morton import morton_order_for


def _index(name: str, value: Any, needed_by: str) -> int:
    if value is None:
        raise ArgumentError(f"{name} is missing; {needed_by} needs it, so pass {name}=")
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise ArgumentError(f"{name} must be an int, counted from 0, got {value!r}")
        value = operator.index(value)
    if value < 0:
        raise ArgumentError(f"{name} must be 0 or more, got {value}")
    return value


def _check_step_tensor(step: Tensor) -> None:
    if step.numel() != 1 or step.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(
            "step must be the step's number, counted from 0, as an int or a one-element int32 or "
            f"int64 tensor; got {step.dtype} of shape {tuple(step.shape)}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolAttention:
    """Attention that is dense while `step < dense_steps` and in `dense_layers`, and Sol otherwise.

    It keeps no state, so one instance serves every layer, run and thread.

    Args:
        tau, thresh_type, kv_splits, sink_tokens, sink_start, exact_sink_queries: as for `sol`.
        dense_steps: how many denoising steps, from the first, are dense.
        dense_layers: layers that are always dense, as numbers or a string such as "0-1,38".
        dense_backend: "sage_attn2" and "aiter_sage_attn" run dense calls on `sage`;
            "flash_attn3" and "torch_sdpa" run them on torch's exact SDPA.
        reorder: "morton3d" sorts the tokens into cubes for Sol, and the output back. The sink
            range then counts sorted tokens.
        strict: raise for a call that Sol cannot serve (masked, causal or cross-attention),
            instead of running it dense with a warning.
        compile_mode: accepted for LightX2V's sake; it has no effect.
        precision, backend: passed to `sol` and `sage`.
    """

    tau: float = 1.0
    thresh_type: str = "diag"
    kv_splits: int | str = "auto"
    sink_tokens: int = 0
    sink_start: int | None = None
    exact_sink_queries: bool = False
    dense_steps: int = 0
    dense_layers: Sequence[int] | str = ()
    dense_backend: str = "sage_attn2"
    reorder: str = "none"
    strict: bool = False
    compile_mode: str = "default"
    precision: str = "auto"
    backend: str = "auto"
    _json: str = dataclasses.field(init=False, repr=False, compare=False, default="")

    def __post_init__(self) -> None:
        setting = parse_setting(self.to_config())
        for name, value in {**setting, "_json": json.dumps(setting)}.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_config(cls, config: Config, **overrides: Any) -> SolAttention:
        """Read a dict or JSON file: a `sol_attn_setting`, or a whole LightX2V config."""
        return cls(**read_setting(config) | parse_setting(overrides))

    def to_config(self) -> dict[str, Any]:
        """The setting, as `from_config` takes it."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    def is_dense(self, step: int | Tensor | None = None, layer: int | None = None) -> bool:
        """Whether the schedule asks for dense attention at this step and layer."""
        # `|` rather than `or`: torch.compile then guards on the answer, not on how it came about.
        dense = False
        if self.dense_steps:
            if isinstance(step, Tensor):
                _check_step_tensor(step)
            dense = _index("step", step, "dense_steps") < self.dense_steps
        return dense | self._is_dense_layer(layer)

    def _is_dense_layer(self, layer: int | None) -> bool:
        dense = False
        if self.dense_layers:
            layer = _index("layer", layer, "dense_layers")
            for dense_layer in self.dense_layers:
                dense = dense | (layer == dense_layer)
        return dense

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
    ) -> Tensor:
        """Attend over [B, T, H, D] or [T, H, D]; with "HND", over [B, H, T, D] or [H, T, D].

        Args:
            step, layer: counted from 0. Under torch.compile all their values share two graphs.
                A `step` that is a CPU tensor is read when the graph runs, so steps share one.
            grid: the tokens' (frames, height, width), for `reorder="morton3d"`.
            attn_mask, scale, is_causal, tensor_layout: as for `sage`.
        """
        if torch.compiler.is_dynamo_compiling():
            from .._compat.dynamo import keep_symbolic

            keep_symbolic(value=step)
            keep_symbolic(value=layer)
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
        obstacle = _obstacle(q.shape[token], k.shape[token], attn_mask, is_causal)
        if obstacle is None:  # checked in dense steps too, so that a run fails at its start
            grid = self._checked_grid(grid, q.shape[token])

        at_run_time = (
            self.dense_steps > 0 and isinstance(step, Tensor) and torch.compiler.is_compiling()
        )
        dense = self._is_dense_layer(layer) if at_run_time else self.is_dense(step, layer)
        if obstacle is not None and not dense:
            if self.strict:
                raise ArgumentError(
                    f"Sol cannot serve {obstacle}; set strict=False to run it dense"
                )
            warn_once(f"Sol cannot serve {obstacle}, so such calls run dense")
        if obstacle is not None or dense:
            out = self.dense(
                q, k, v, attn_mask, is_causal=is_causal, scale=scale, tensor_layout=tensor_layout
            )
        elif at_run_time:
            q, k, v = _autocast(q, k, v)
            out = torch.ops.rocmattn._scheduled(
                q, k, v, step, grid, scale, tensor_layout, self._json
            )
        else:
            out = self._sparse(q, k, v, grid, scale, tensor_layout)
        return out[0] if unbatched else out

    def _checked_grid(self, grid: Sequence[int] | None, tokens: int) -> Sequence[int] | None:
        if self.reorder == "none":
            return None
        if grid is None or len(grid) != 3 or min(grid) < 1 or grid[0] * grid[1] * grid[2] != tokens:
            raise ArgumentError(
                "reorder='morton3d' needs grid=(frames, height, width) whose product is the "
                f"{tokens} tokens, got {grid}. Use reorder='none' if they are not one grid."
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
        """The attention of the dense steps and layers, for 4-D inputs."""
        check_choice("tensor_layout", tensor_layout, ("HND", "NHD"))
        mask, layout = attn_mask, tensor_layout
        exact = self.dense_backend not in SAGE_DENSE_BACKENDS
        if not exact or (mask is not None and is_causal):  # SDPA takes only one of the two
            return sage(
                q, k, v, mask, is_causal=is_causal, scale=scale, tensor_layout=layout,
                precision="full" if exact else self.precision, backend=self.backend,
            )  # fmt: skip
        if layout == "NHD":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if q.shape[1] == k.shape[1]:
            out = native_sdpa(q, k, v, mask, is_causal=is_causal, scale=scale)
        else:
            out = native_sdpa(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2) if layout == "NHD" else out

    def _sparse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        grid: Sequence[int] | None,
        scale: float | None,
        layout: str,
    ) -> Tensor:
        token = 1 if layout == "NHD" else 2
        if grid is not None:
            if v.shape[token] != q.shape[token]:  # sorting would hide it from the op
                check_qkv(q, k, v, layout, self.precision, self.backend)
            order, inverse = morton_order_for(q, grid)
            q, k, v = (x.index_select(token, order) for x in (q, k, v))
        out = sol(
            q, k, v, scale=scale, tau=self.tau, thresh_type=self.thresh_type,
            kv_splits=1 if isinstance(self.kv_splits, str) else self.kv_splits,
            sink_tokens=self.sink_tokens, sink_start=self.sink_start,
            exact_sink_queries=self.exact_sink_queries, tensor_layout=layout,
            precision=self.precision, backend=self.backend,
        )  # fmt: skip
        return out if grid is None else out.index_select(token, inverse)


def _obstacle(queries: int, keys: int, mask: Tensor | None, is_causal: bool) -> str | None:
    if mask is not None:
        return "a call with attn_mask"
    if is_causal:
        return "a call with is_causal"
    return "q and k of different lengths" if queries != keys else None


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
) -> Tensor:
    attention = _from_json(setting, dense_layers=())
    out = attention(q, k, v, step=int(step), grid=grid, scale=scale, tensor_layout=layout)
    return out.contiguous()


@_scheduled.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, step: Tensor, *options: Any) -> Tensor:
    _check_step_tensor(step)
    check_qkv(q, k, v, options[2], "auto", "auto")
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = [x.shape for x in inputs[:3]]


def _refuse_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = [torch.ops.rocmattn._no_backward(grad, size, "sol") for size in ctx.sizes]
    return *grads, None, None, None, None, None


_scheduled.register_autograd(_refuse_backward, setup_context=_save_sizes)
