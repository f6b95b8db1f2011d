"""The op that lets a compiled graph follow a `SolAttention`'s steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.common.qkv import check_qkv
from torchattn_ops.schedule.attention import SolAttention
from torchattn_ops.schedule.setting import check_step_tensor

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
    of_layer = {} if tau is None else {"tau": tau, "keep": keep}
    out = _from_json(setting, dense_layers=(), **of_layer)(
        q, k, v, attn_mask, step=int(step), grid=grid, scale=scale, tensor_layout=layout,
        num_steps=num_steps, text=text, grid_start=grid_start,
    )  # fmt: skip
    return out.contiguous()


@_scheduled.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, step: Tensor, *options: Any) -> Tensor:
    check_step_tensor(step)
    check_qkv(q, k, v, options[2], "auto", "auto")
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def _save_sizes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = [x.shape for x in inputs[:3]]


def _refuse_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = [torch.ops.rocmattn._no_backward(grad, size, "sol") for size in ctx.sizes]
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)


_scheduled.register_autograd(_refuse_backward, setup_context=_save_sizes)
