"""Plan the launches of paged_attention and of append_to_cache."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.device.merge import merge_kernel
from torchattn_ops.common.sequences import add_bounds, clear_results
from torchattn_ops.common.tiles import Tiles
from torchattn_ops.common.visibility import Visibility
from torchattn_ops.core.arithmetic import cdiv, even_parts, padded, power_of_two
from torchattn_ops.core.cache import built
from torchattn_ops.core.checks import MAX_TOKENS
from torchattn_ops.core.launch import Launch, assumptions, tiled_launch
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.strides import output_strides, strides_of
from torchattn_ops.core.target import Target
from torchattn_ops.ops.paged.append import append_kernel
from torchattn_ops.ops.paged.forward import Shape, paged_kernel
from torchattn_ops.ops.paged.spec import AppendCall, CacheCall, PagedCall
from torchattn_ops.ops.paged.tiles import paged_chunk, paged_tiles

_PARAMETERS = {  # the kernels' name for each of the ops' tensors, where it differs
    "k_cache": "k",
    "v_cache": "v",
    "cache_lengths": "lengths",
    "block_table": "table",
    "attn_sink": "sink",
    "cu_seqlens_q": "cu_q",
    "cache_starts": "starts",
}
_OPTIONAL: dict[str, Buffer | None] = dict.fromkeys(
    ("table", "sink", "cu_q", "starts", "states", "units", "lse", "peak")
)
_MOST_SPLITS = 128
_ANY_WINDOW = Visibility(1, 1, lower_right=True).compiled()  # one kernel serves them all


class _Variant(NamedTuple):
    """All that a call's kernels are compiled from. It has no length, so all lengths share them."""

    target: Target
    tiles: Tiles
    shape: Shape
    is_split: bool
    given: tuple[str, ...]  # the names of the tensors that go in and come out
    assumptions: Hashable


def _attention_launch(variant: _Variant) -> Launch:
    constants = {"SHAPE": variant.shape, "VISIBILITY": _ANY_WINDOW}
    return tiled_launch(paged_kernel, variant.target, constants, variant.tiles)


def _merge_launch(key: tuple[_Variant, int]) -> Launch:
    (target, _, shape, *_), splits = key
    warps = min(max(splits * shape.block_d // 2048, 1), 8)
    return Launch(merge_kernel, target, {"SHAPE": shape, "SPLITS": splits}, warps=warps)


def _count_splits(
    target: Target, tiles: Tiles, tasks: int, capacity: int, fitting: int
) -> tuple[int, int]:
    """Return the splits of a task that fill the GPU, and those that a long sequence may use.

    The scratch memory has room for `fitting`.
    """
    most = max(min(fitting, _MOST_SPLITS, cdiv(capacity, tiles.keys)), 1)
    if tiles.rows > 16:  # the dots take the time, and a program or two fill a compute unit
        least = target.compute_units * 128 // tiles.rows // tasks
        return (min(max(least, 1), most),) * 2
    # So many programs keep the memory busy, and twice as many run at once. With more tasks than
    # that, shorter ones leave less of the last wave idle.
    busy = int(target.compute_units * (8 if target.vendor == "amd" else 1.9))
    least = min(cdiv(busy if tasks <= 2 * busy else 6 * busy, tasks), most)
    return least, max(least, min(cdiv(capacity, limits.split_keys), 16, most))


def _named(call: CacheCall, plan: Plan) -> dict[str, Buffer | None]:
    names = (_PARAMETERS.get(name, name) for name in call.named_tensors())
    return _OPTIONAL | dict(zip(names, plan.inputs, strict=True))


def _paging(call: CacheCall, cache: Tensor) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the strides and the sizes with which a kernel finds a sequence's keys."""
    strides = {
        "length_stride": call.cache_lengths.stride(0),
        "table_strides": strides_of(2, call.block_table),
    }
    (pages, page_size), capacity = cache.shape[:2], call.capacity(cache)
    sizes = {"pages": min(pages, 2**31 - 1), "page_size": page_size, "capacity": capacity}
    return strides, {**sizes, "columns": capacity // page_size}


def _has_pages(call: PagedCall) -> bool:
    """Whether a sequence may have more than one page."""
    return call.capacity(call.k_cache) > call.k_cache.shape[1]


def _shape(call: PagedCall, target: Target, tiles: Tiles) -> Shape:
    k, v = call.k_cache, call.v_cache
    (_, page_size, kv_heads, dim_k), dim = k.shape, v.shape[3]
    # A decoding program waits for memory, and these two families have registers for both tiles.
    overlaps_loads = (
        target.family in ("rdna4", "cdna") and tiles.rows == 16 and dim * k.itemsize <= 256
    )
    return Shape(
        dim=dim,
        block_d=padded(dim),
        slabs=1,
        dim_k=dim_k,
        block_k=paged_chunk(target, k.dtype, padded(dim_k)),
        values_first=target.vendor == "nvidia" or overlaps_loads,
        heads=min(call.q.shape[-2] // kv_heads, tiles.rows),
        short_page=page_size if page_size % tiles.keys and _has_pages(call) else 0,
        negative=call.scale < 0,
        capped=call.softcap is not None,
    )


def plan_paged(call: PagedCall, target: Target) -> Plan:
    """Plan a call: the attention kernel and, if the keys are split, the merge."""
    q, sequences = call.batched(call.q), len(call.cache_lengths)
    (batch, length, heads, _), (kv_heads, dim) = q.shape, call.v_cache.shape[2:]
    rows, width = batch * length * heads, padded(call.head_dim())
    tiles = paged_tiles(
        target,
        q.dtype,
        width=width,
        rows=cdiv(rows, sequences * kv_heads),
        page_size=call.k_cache.shape[1] if _has_pages(call) else None,
    )
    shape = _shape(call, target, tiles)
    queries, is_packed = tiles.rows // shape.heads, call.cu_seqlens_q is not None
    slots = length // queries + sequences if is_packed else batch * cdiv(length, queries)
    head_tiles = kv_heads * cdiv(heads // kv_heads, shape.heads)
    strides, sizes = _paging(call, call.k_cache)
    tasks = head_tiles * max(sequences, batch * cdiv(length, queries))
    fitting = limits.least_scratch_bytes // (rows * (dim + 3) * 4)
    least_splits, splits = _count_splits(target, tiles, tasks, sizes["capacity"], fitting)

    plan = Plan(call.op, call.tensors(), target)
    named = _named(call, plan)
    out_shape = (*call.q.shape[:-1], dim)
    out_strides = output_strides(call.q.shape, call.q.stride(), dim)
    named["sums"] = named["out"] = plan.output(q.dtype, out_shape, out_strides)
    if call.with_lse:
        named["lse"] = plan.output(torch.float32, out_shape[:-1])
    sum_strides = out_strides = (0, *out_strides)[-4:]
    if splits > 1:
        row = splits * dim
        sum_strides = (length * heads * row, heads * row, row, 1)
        named["sums"] = plan.scratch(torch.float32, rows * row)
        named["states"] = plan.scratch(torch.float32, rows * splits * 3)
    if bounds := named["cu_q"]:
        named["cu_q"] = add_bounds(plan, bounds, sequences)
        # No program writes the rows outside every sequence.
        if splits > 1:
            plan.call(Tensor.zero_, named["states"])
        else:
            plan.call(clear_results, named["out"], named["lse"])

    strides |= {
        "q_strides": (0, *call.q.stride())[-4:],
        "k_strides": call.k_cache.stride(),
        "v_strides": call.v_cache.stride(),
        "sink_stride": strides_of(1, call.attn_sink)[0],
        "start_stride": strides_of(1, call.cache_starts)[0],
        "sum_strides": sum_strides,
        "split_stride": dim if splits > 1 else 0,
        "out_strides": out_strides,
    }
    left, right = (MAX_TOKENS if side is None else side for side in call.visibility[:2])
    scalars = {
        **strides,
        **sizes,
        "scale": call.scale,
        "softcap": float(call.softcap or 1),
        "left": left,
        "right": right,
        "slots": slots,
        "sequences": sequences,
        "length": length,
        "heads": heads,
        "group": heads // kv_heads,
        "dim_k": shape.dim_k,
        "splits": splits,
        "least_splits": least_splits,
        "most_tiles": cdiv(limits.split_keys, tiles.keys),
    }
    given = (*call.named_tensors(), *call.spec.results)
    assumed = assumptions(call.tensors(), strides.values())
    variant = _Variant(target, tiles, shape, splits > 1, given, assumed)
    attend = built(_attention_launch, variant)
    for part in even_parts(slots * splits * head_tiles, limits.programs):
        plan.launch(attend, len(part), {**scalars, "first_program": part.start}, named)
    if splits > 1:
        merge = built(_merge_launch, (variant, max(power_of_two(splits), 16)))
        plan.launch(merge, rows, scalars, named)
    return plan


def _append_launch(key: tuple[Target, int, Hashable]) -> Launch:
    return Launch(append_kernel, key[0], {"DIM": key[1]}, warps=4)


def plan_append(call: AppendCall, target: Target) -> Plan:
    plan, (batch, tokens, heads, dim) = Plan(call.op, call.tensors(), target), call.rows.shape
    strides, sizes = _paging(call, call.cache)
    strides |= {"cache_strides": call.cache.stride(), "row_strides": call.rows.stride()}
    launch = built(_append_launch, (target, dim, assumptions(call.tensors(), strides.values())))
    scalars, named = {**strides, **sizes, "tokens": tokens, "heads": heads}, _named(call, plan)
    for part in even_parts(batch * tokens, limits.programs):
        plan.launch(launch, len(part), {**scalars, "first_program": part.start}, named)
    return plan
