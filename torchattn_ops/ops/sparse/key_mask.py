"""A key mask, as the sparse kernels read it: for each KV head of a pass, in the keys' order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchattn_ops.common.device.numbers import LOG2E, NEG_INF, TINY
from torchattn_ops.common.qkv import SOL_BLOCK
from torchattn_ops.core.arithmetic import cdiv
from torchattn_ops.core.launch import Launch, Values, kernel
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.target import Target
from torchattn_ops.ops.sparse.program import BLOCK, FULL, HIDDEN, WEIGHTED

_BLOCKS = tl.constexpr(8)  # blocks in one program


class KeyWeights(NamedTuple):
    """A key mask's tables.

    The first three have an entry for each key, the others for each block.
    """

    bias: Buffer | None = None  # log2 of a key's weight
    # Its weight over the largest in its block; 0 only if it is hidden.
    rel_weights: Buffer | None = None
    # Its token; for a hidden key, a live token of its block if there is one.
    sources: Buffer | None = None
    log_lengths: Buffer | None = None  # log2 of the sum of a block's weights
    kinds: Buffer | None = None  # HIDDEN, FULL or WEIGHTED


@kernel(triton.jit)
def weigh_kernel(
    mask_ptr: tl.tensor,
    k_order_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    rel_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    log_lengths_ptr: tl.tensor,
    kinds_ptr: tl.tensor,
    first_head: tl.tensor,
    head_count: tl.tensor,
    kv_heads: tl.tensor,
    keys: tl.tensor,
) -> None:
    """Turn a key mask into the tables of `KeyWeights`, which gives their formulas.

    Grid: one program for each _BLOCKS blocks of the pass. mask is fp32 [B, keys] from
    `masks.key_bias`, or None. seen is [heads, blocks] or None; a block for which it holds zero is
    hidden too. The outputs are [heads, blocks, BLOCK] and [heads, blocks].
    """
    blocks = tl.cdiv(keys, BLOCK)
    # Past the end, a program repeats the last block.
    rows = tl.minimum(tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS), head_count * blocks - 1)
    at = rows.to(tl.int64)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tokens = (rows % blocks)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    wanted = tokens < keys
    if seen_ptr is not None:
        wanted &= (tl.load(seen_ptr + rows) != 0)[:, None]
    if k_order_ptr is not None:
        tokens = tl.load(k_order_ptr + at)
    if mask_ptr is None:
        bias = tl.where(wanted, 0.0, NEG_INF)
    else:
        sample = ((first_head + rows // blocks) // kv_heads).to(tl.int64)
        bias = tl.load(mask_ptr + sample[:, None] * keys + tokens, wanted, NEG_INF) * LOG2E
    live, top = bias != NEG_INF, tl.max(bias, 1)
    rel_weights = tl.where(live, tl.exp2(bias - top[:, None]) + TINY, 0.0)
    stand_in = tl.max(tl.where(live, tokens, -1), 1)
    is_hidden = stand_in < 0
    is_full = tl.max((bias != 0).to(tl.int32), 1) == 0
    tl.store(bias_ptr + at, bias)
    tl.store(rel_weights_ptr + at, rel_weights)
    tl.store(sources_ptr + at, tl.where(live, tokens, tl.maximum(stand_in, 0)[:, None]))
    tl.store(
        log_lengths_ptr + rows, tl.where(is_hidden, NEG_INF, top + tl.log2(tl.sum(rel_weights, 1)))
    )
    tl.store(kinds_ptr + rows, tl.where(is_hidden, HIDDEN, tl.where(is_full, FULL, WEIGHTED)))


class KeyWeighting:
    """The launch of `weigh_kernel`."""

    def __init__(self, target: Target) -> None:
        self._weigh = Launch(weigh_kernel, target, {}, warps=4)

    def add_to(self, plan: Plan, scalars: Values, **sources: Buffer | None) -> KeyWeights:
        blocks = scalars["head_count"] * scalars["blocks"]
        weights = KeyWeights(
            bias=plan.scratch(torch.float32, blocks * SOL_BLOCK),
            rel_weights=plan.scratch(torch.float32, blocks * SOL_BLOCK),
            sources=plan.scratch(torch.int32, blocks * SOL_BLOCK),
            log_lengths=plan.scratch(torch.float32, blocks),
            kinds=plan.scratch(torch.int32, blocks),
        )
        programs = cdiv(blocks, _BLOCKS.value)
        plan.launch(self._weigh, programs, scalars, {**sources, **weights._asdict()})
        return weights
