"""How each peer's kernel is called. Every binder takes the peer's module, a case and its inputs.

For Sage q, k and v are [B, H, T, D], and for the sparse ops [B, T, H, D].
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.adapters import optional
from torchattn_ops.core._compat.torch import native_sdpa
from torchattn_ops.core.target import target_of
from torchattn_ops.measure import indexer
from torchattn_ops.measure.cases import (
    DSV4_ARGUMENTS,
    DSV4_DIM,
    DSV4_WINDOW,
    Case,
    Inputs,
    Sparsity,
    gathered,
)
from torchattn_ops.measure.contenders import Attend, Refused
from torchattn_ops.ops.dsv4.pages import is_fp8
from torchattn_ops.ops.sparse.patterns import to_block_indices

_FP8_MAX = 448.0
_FLEX_BLOCK = 128  # the side of FlexAttention's default block


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for static shapes, in place of what an earlier case compiled.

    Dynamo gives up on a function at its ninth recompilation, and a sweep has more shapes.
    """
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def sdpa_flash(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind SDPA's flash kernel, which is not its default on every GPU."""
    if case.padding.keys:
        raise Refused("it takes no mask")

    def attend() -> Tensor:
        with module.sdpa_kernel(module.SDPBackend.FLASH_ATTENTION):
            return native_sdpa(*inputs, is_causal=case.causal)

    return attend


def sageattention(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    if case.padding.keys:
        raise Refused("it takes no mask")
    q, k, v = inputs
    k = k.clone()  # version 1 centres K in place
    return lambda: module.sageattn(q, k, v, tensor_layout="HND", is_causal=case.causal)


def kitchen_int8(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    if case.causal:
        raise Refused("it has no causal kernel")
    mask = case.padding.mask(case.shape[1], inputs[0].device)
    options = {} if mask is None else {"attn_mask": mask}
    return lambda: module.int8_attention(*inputs, **options)


def _check_fa3(device: torch.device) -> None:
    target = target_of(device)
    if target.vendor == "nvidia" and not target.arch.startswith(("sm8", "sm9")):
        raise Refused(f"it has no kernel for {target.arch}")  # a failed launch ends the process


def _flash_attention(module: ModuleType, case: Case, device: torch.device) -> Callable[..., Tensor]:
    """Wrap FlashAttention 3. Padding at the end is cut from K and V, as its `seqused_k` would."""
    _check_fa3(device)
    hidden = case.padding.hidden(case.shape[1])
    if hidden and case.padding.at != "end":
        raise Refused("it takes no mask, only a number of keys")
    if hidden and case.causal:
        raise Refused("it takes no mask, and with fewer keys its causal diagonal moves")
    keys = case.shape[1] - len(hidden)

    def attend(q: Tensor, k: Tensor, v: Tensor, **descales: Tensor) -> Tensor:
        if hidden:
            k, v = k[:, :, :keys], v[:, :, :keys]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = module.flash_attn_func(q, k, v, causal=case.causal, **descales)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)  # some add the LSE

    return attend


def fa3(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    attend = _flash_attention(module, case, inputs[0].device)
    return lambda: attend(*inputs)


def fa3_cached(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind FlashAttention 3 on a cache without pages, which not all of its builds can read."""
    _check_fa3(inputs[0].device)
    qkv, lengths = gathered(case, inputs), inputs[3]
    return lambda: module.flash_attn_with_kvcache(*qkv, cache_seqlens=lengths, causal=True)


def _to_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Cast q, k and v to E4M3. Also returns the factors [B, H] that restore them."""
    values, descales = [], []
    for x in (q, k, v):
        descale = x.abs().amax((2, 3)).float().clamp_min(1e-12) / _FP8_MAX
        values.append((x.float() * (1 / descale)[:, :, None, None]).to(torch.float8_e4m3fn))
        descales.append(descale)
    return values, descales


def fa3_fp8(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind FlashAttention 3 in FP8. Its time includes a compiled cast, as ours does."""
    q, target = inputs[0], target_of(inputs[0].device)
    flash_attention = _flash_attention(module, case, q.device)
    if target.vendor == "nvidia" and target.arch != "sm90":
        raise Refused(f"it has no FP8 kernel for {target.arch}")
    to_fp8 = compiled(_to_fp8)

    def attend() -> Tensor:
        values, (of_q, of_k, of_v) = to_fp8(*inputs)
        return flash_attention(*values, q_descale=of_q, k_descale=of_k, v_descale=of_v)

    return attend


def sol_attn(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    assert case.sparsity
    tau = case.sparsity.tau
    if case.sparsity != Sparsity(tau) or case.padding.keys:
        raise Refused("it has only tau: no keep, no grouping by content and no mask")
    return lambda: module.sol_attn(*inputs, tau=tau)


def kitchen_sol(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind comfy-kitchen's Sol. Without a kernel it would take memory quadratic in the length."""
    assert case.sparsity
    q, (tau, keep, grouping, _, sla) = inputs[0], case.sparsity
    if sla:
        raise Refused("the benchmark calls it only with summaries")
    if case.padding.keys:
        raise Refused("its mask does not apply to the summaries")
    if q.dtype == torch.float32:
        raise Refused("on most GPUs it has no kernel for fp32")
    if not module.sol_attn_is_available(q.device, q.shape[3]):
        raise Refused(f"it has no kernel for D = {q.shape[3]} on this device")
    options: dict[str, Any] = {"tau": tau} if keep is None else {"topk_ratio": keep}
    if grouping == "content":
        if keep is None:
            raise Refused("it groups by content with keep, not tau")
        options["key_order_from"] = 0
    return lambda: module.sol_attn(*inputs, **options)


def _of_freetoken(name: str, inputs: Inputs) -> ModuleType:
    """Import one of its modules, with its own functions where a stand-in has replaced them."""
    module = optional.load(f"freetoken.{name}", target_of(inputs[0].device))
    if isinstance(module, str):  # a release before V4.1
        raise Refused(module)
    return module


def freetoken(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    if case.inputs == "fp8":
        raise Refused("it does not read FP8 pages")
    if case.inputs != "v41":
        return lambda: module.sparse_attn_paged(*inputs, *DSV4_ARGUMENTS)
    formats = _of_freetoken("kvcache.dsv4.v41_row_format", inputs)
    attend = _of_freetoken("kernel.triton.dsv41.sparse_attn", inputs).sparse_attn_packed
    q, window, cmp, *lists = inputs
    pools = window, formats.FP8_E8M0_B32, cmp, formats.FP4_E4M3_B16
    return lambda: attend(q, *pools, *lists, *DSV4_ARGUMENTS)


def freetoken_indexer(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind V4's indexer on floating keys, or V4.1's on MXFP4. Gathering keys is not timed."""
    if case.inputs == "fp8":
        raise Refused("it does not read FP8 pages")
    (batch, queries, *_), (_, pool, _, _, ends, table) = case.shape, inputs
    q, weights, live = (inputs[at].unflatten(0, (batch, queries)) for at in (0, 2, 4))
    in_page = torch.arange(indexer.PAGE_SIZE, device=q.device)
    rows, pool = (table[:, :, None] * indexer.PAGE_SIZE + in_page).flatten(1), pool.flatten(0, 1)
    width, topk = rows.shape[1], indexer.TOPK
    if case.inputs == "mxfp4":
        form = _of_freetoken("kvcache.dsv4.v41_row_format", inputs).FP4_E8M0_B32
        score = _of_freetoken("kernel.triton.dsv41.indexer", inputs).indexer_logits_packed
        select = _of_freetoken("kernel.triton.dsv41.topk", inputs).dsv41_topk
        return lambda: select(
            score(q, weights, pool, form, rows, 1, live).flatten(0, 1), ends, topk
        )
    kernels, backend = (
        _of_freetoken("kernel.triton.dsv4.indexer", inputs),
        module.IndexerBackendMixin(),
    )
    if queries == 1:
        given = q[:, 0], weights[:, 0], pool, rows, ends, width, 1
        return lambda: backend.indexer_select_decode(
            kernels.indexer_decode_logits(*given)[:, None], valid=ends, topk=topk, offset=0
        )[:, 0]
    keys, first = pool[rows], indexer.RATIO * (case.shape[2] + 1) - 1 - queries
    where = {"start_pos": first, "seqlen": queries, "ratio": indexer.RATIO}
    return lambda: backend.indexer_select_prefill(
        kernels.indexer_logits(q, keys, weights), **where, topk=topk, offset=0
    ).flatten(0, 1)


def flash_mla(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind FlashMLA. Joining the pools, splitting the slots and scheduling are not timed."""
    if case.inputs == "v41":
        raise Refused("its releases disagree on the layout of V4.1's rows")
    q, window_pool, cmp_pool, sink, slots = inputs
    window, compressed = (
        slots[..., :DSV4_WINDOW].contiguous(),
        slots[..., DSV4_WINDOW:].contiguous(),
    )
    if not is_fp8(window_pool):
        rows = torch.cat([window_pool, cmp_pool])[:, None]
        both = torch.cat([window, compressed + len(window_pool)], 2).flatten(0, 1)[:, None]
        arguments = q.flatten(0, 1), rows, both, DSV4_DIM**-0.5
        return lambda: module.flash_mla_sparse_fwd(*arguments, attn_sink=sink)[0].view(q.shape)
    schedule, _ = module.get_mla_metadata()
    return lambda: module.flash_mla_with_kvcache(
        q,
        window_pool[:, :, None],
        None,
        None,
        DSV4_DIM,
        schedule,
        is_fp8_kvcache=True,
        indices=window,
        attn_sink=sink,
        extra_k_cache=cmp_pool[:, :, None],
        extra_indices_in_kvcache=compressed,
    )[0]


def _block_mask(module: ModuleType, case: Case, q: Tensor) -> Any:
    """Make FlexAttention's `BlockMask`. Only a block that is partly hidden pays for `mask_mod`."""
    tokens, sparsity, causal = case.shape[1], case.sparsity, case.causal
    side, hidden = sparsity.block_size if sparsity else _FLEX_BLOCK, case.padding.hidden(tokens)
    start, stop = hidden.start, hidden.stop
    firsts = torch.arange(0, tokens, side, device=q.device)
    ends = (firsts + side).clamp_max(tokens)
    listed = q.new_ones(1, 1, len(firsts), len(firsts), dtype=torch.bool)
    if sparsity:
        indices = sparsity.block_indices(q).long()
        listed = listed.new_zeros(*indices.shape[:3], len(firsts)).scatter_(3, indices, True)
    cut = torch.zeros_like(listed)
    if hidden:
        listed &= (firsts < start) | (ends > stop)
        cut |= (firsts < stop) & (ends > start)
    if causal:
        listed &= firsts[:, None] >= firsts
        cut |= firsts[:, None] == firsts

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if start == stop:
            return query >= key
        shown = (key < start) | (key >= stop)
        return shown & (query >= key) if causal else shown

    lists = []
    for blocks in (listed & cut, listed & ~cut):
        indices, counts = to_block_indices(blocks)
        lists += [counts.contiguous(), indices.clamp_min(0).contiguous()]
    mask_mod = is_visible if hidden or causal else None
    return module.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=side, mask_mod=mask_mod, seq_lengths=(tokens, tokens)
    )


def _flex_attend(
    flex_attention: Callable[..., Tensor], inputs: Inputs, block_mask: Any, tiles: Any
) -> Tensor:
    q, k, v = inputs
    return flex_attention(q, k, v, block_mask=block_mask, kernel_options=tiles)


def flex(module: ModuleType, case: Case, inputs: Inputs) -> Attend:
    """Bind FlexAttention, compiled. Making its `BlockMask` is left out of its time."""
    q, sparsity = inputs[0], case.sparsity
    if case.backward and sparsity and sparsity.block_size < _FLEX_BLOCK:
        raise Refused("its backward's default tiles need --block-size 128")
    block_mask, tiles = _block_mask(module, case, q), None
    attend = compiled(_flex_attend)
    if not sparsity:
        return lambda: attend(module.flex_attention, inputs, block_mask, tiles)
    if sparsity.block_size < _FLEX_BLOCK:
        # Its default tiles must divide a block, and do not. These are its own for 64 queries.
        keys = 64 if q.shape[3] * q.itemsize <= 256 else 32
        tiles = {"BLOCK_M": 64, "BLOCK_N": keys, "num_warps": 4}
    heads_first = tuple(x.transpose(1, 2) for x in inputs)
    return lambda: attend(module.flex_attention, heads_first, block_mask, tiles).transpose(1, 2)
