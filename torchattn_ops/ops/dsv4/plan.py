"""Plan the launches of sparse_dsv4 and of write_fp8_pages."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchattn_ops.common.device.merge import merge_kernel
from torchattn_ops.common.tiles import Tiles
from torchattn_ops.core.arithmetic import cdiv, even_parts, padded, power_of_two
from torchattn_ops.core.cache import built
from torchattn_ops.core.launch import Launch, assumptions, tiled_launch
from torchattn_ops.core.limits import limits
from torchattn_ops.core.plan import Buffer, Plan
from torchattn_ops.core.strides import output_strides, strides_of
from torchattn_ops.core.target import Target
from torchattn_ops.core.tuning.store import profile_for
from torchattn_ops.ops.dsv4.forward import dsv4_kernel
from torchattn_ops.ops.dsv4.pages import DIM, FP8_FORMATS, PoolForm, describe_pool, slot_count
from torchattn_ops.ops.dsv4.program import Shape
from torchattn_ops.ops.dsv4.spec import Dsv4Call, WritePagesCall
from torchattn_ops.ops.dsv4.tiles import dsv4_chunk, dsv4_warp_split
from torchattn_ops.ops.dsv4.write_pages import write_pages_kernel

_SLAB = 512  # the most output channels in one task
_MERGED = 2048  # the most partial sums in one program of the merge
# The kernel starts 12 more warps itself.
_SM90_TILES = Tiles(rows=64, keys=64, warps=4, registers=128)
_PARAMETERS = {  # the kernels' name for each of the op's tensors
    "q": "q",
    "window_pool": "window",
    "cmp_pool": "cmp",
    "attn_sink": "sink",
    "topk_idxs": "window_slots",
    "cmp_counts": "cmp_counts",
    "cmp_idxs": "cmp_slots",
    "window_counts": "window_counts",
    "window_indptr": "window_counts",  # see `SlotList`
    "cmp_indptr": "cmp_counts",
}
_OPTIONAL: dict[str, Buffer | None] = dict.fromkeys(
    ("sink", "cmp_counts", "window_counts", "units", "states", "lse", "peak")
)


class _Variant(NamedTuple):
    """All that a call's kernels are compiled from. It has no length, so all lengths share them."""

    target: Target
    sm90: bool
    tiles: Tiles
    dtype: torch.dtype
    dim: int
    window: PoolForm
    cmp: PoolForm
    use_int64: bool  # see `Shape` for this and `negative`
    negative: bool
    most_splits: int  # a power of two
    # The names of the tensors that go in, and of the statistics that come out.
    given: tuple[str, ...]
    assumptions: Hashable


class _Kernels:
    """The kernels of one variant, which calls of every length share."""

    def __init__(self, variant: _Variant) -> None:
        target = variant.target
        splits = variant.most_splits
        block_d = min(padded(variant.dim), _SLAB)
        shape = Shape(
            dim=variant.dim,
            block_d=block_d,
            slabs=cdiv(variant.dim, block_d),
            chunk=dsv4_chunk(target, variant.dtype, block_d),
            use_int64=variant.use_int64,
            negative=variant.negative,
            ragged_window="window_indptr" in variant.given,
            ragged_cmp="cmp_indptr" in variant.given,
        )
        kernel = dsv4_kernel
        if variant.sm90:
            from torchattn_ops.ops.dsv4.forward_sm90 import dsv4_hopper_kernel as kernel
        constants = {
            "SHAPE": shape,
            "WARP_SPLIT": dsv4_warp_split(target, variant.dtype, variant.dim),
            "WINDOW": variant.window,
            "CMP": variant.cmp,
            "SPLITS": max(4, splits),
        }
        self.attend = tiled_launch(kernel, target, constants, variant.tiles)
        # One warp has all the splits of its channels, since a sum across warps is slow.
        block_d = min(block_d, max(_MERGED // splits, 16))
        self.merge_slabs = cdiv(variant.dim, block_d)
        constants["SHAPE"] = shape._replace(block_d=block_d, slabs=self.merge_slabs)
        self.merge = Launch(merge_kernel, target, constants, warps=1)


def _count_splits(call: Dsv4Call, target: Target, tiles: Tiles) -> int:
    """Choose how many programs share a query's columns, so that decode can fill the GPU."""
    batch, length, heads, dim = call.q.shape
    tasks = batch * length * cdiv(heads, tiles.rows) * cdiv(dim, _SLAB)
    iterations = sum(cdiv(width, tiles.keys) for width in call.widths())
    splits = min(target.compute_units // tasks, iterations, limits.dsv4_splits) or 1
    return cdiv(iterations, cdiv(iterations, splits))


def plan_dsv4(call: Dsv4Call, target: Target, sm90: bool) -> Plan:
    """Plan a call: the attention kernel and, if the columns are split, the merge."""
    batch, length, heads, dim = shape = tuple(call.q.shape)
    _, _, head_stride, channel_stride = q_strides = call.q.stride()
    queries, slabs = batch * length, cdiv(dim, _SLAB)
    tiles = _SM90_TILES if sm90 else call.tile_offer(target).tiles(profile_for(target))
    splits = _count_splits(call, target, tiles)
    tensors = call.named_tensors()

    out_strides = sum_strides = output_strides(shape, q_strides, dim)
    if splits > 1:  # the attention kernel writes partial sums in place of the output
        row = splits * dim
        sum_strides = (length * heads * row, heads * row, row, 1)
    window, window_strides = describe_pool(call.window_pool, call.window_format, call.interleaved)
    cmp, cmp_strides = describe_pool(call.cmp_pool, call.cmp_format, call.interleaved)
    cmp_slots, first_cmp = call.cmp_columns()
    strides: dict[str, Any] = {
        "q_strides": q_strides,
        "window_strides": window_strides,
        "cmp_strides": cmp_strides,
        "sink_stride": strides_of(1, call.attn_sink)[0],
        "window_slot_strides": strides_of(3, call.topk_idxs),
        "cmp_slot_strides": strides_of(3, cmp_slots),
        "window_count_strides": strides_of(2, call.window_counts, call.window_indptr),
        "cmp_count_strides": strides_of(2, call.cmp_counts, call.cmp_indptr),
        "sum_strides": sum_strides,
        "split_stride": dim if splits > 1 else 0,
        "out_strides": out_strides,
    }
    sizes = {
        "heads": heads,
        "window_size": slot_count(call.window_pool),
        "cmp_size": slot_count(call.cmp_pool),
        "window_page_size": max(call.window_pool.shape[1], 1) if window.paged else 1,
        "cmp_page_size": max(call.cmp_pool.shape[1], 1) if cmp.paged else 1,
    }
    in_64_bits = tuple([size >= 2**31 for size in sizes.values()])
    variant = _Variant(
        target=target,
        sm90=sm90,
        tiles=tiles,
        dtype=call.q.dtype,
        dim=dim,
        window=window,
        cmp=cmp,
        use_int64=heads * head_stride + dim * channel_stride >= 2**29,
        negative=call.softmax_scale < 0,
        most_splits=power_of_two(splits),
        given=(*tensors, *call.statistics),
        assumptions=(assumptions(tensors.values(), strides.values()), in_64_bits),
    )
    kernels, plan = built(_Kernels, variant), Plan(call.op, call.tensors(), target)
    named = _OPTIONAL | {_PARAMETERS[name]: x for name, x in zip(tensors, plan.inputs, strict=True)}
    named.setdefault("cmp_slots", named["window_slots"])
    named["sums"] = named["out"] = plan.output(call.q.dtype, shape, out_strides)
    for name in call.statistics:
        named[name] = plan.output(torch.float32, shape[:3])
    if splits > 1:  # see merge_kernel
        parts = queries * heads * splits
        named["sums"] = plan.scratch(torch.half if sm90 else torch.float32, parts * dim)
        named["units"] = plan.scratch(torch.float32, parts * 2) if sm90 else None
        named["states"] = plan.scratch(torch.float32, parts * 3)

    most_queries = limits.programs // (cdiv(heads, 16) * slabs * splits)
    for part in even_parts(queries, most_queries or 1):
        scalars = {
            **strides,
            **sizes,
            "scale": call.softmax_scale,
            "first_query": part.start,
            "query_count": len(part),
            "length": length,
            "splits": splits,
            "n_window": call.n_window,
            "n_cmp": cmp_slots.shape[-1] - first_cmp,
            "first_cmp": first_cmp,
        }
        tasks = len(part) * splits * slabs * cdiv(heads, tiles.rows)
        # The sm90 kernel is persistent: a program on each SM takes task after task.
        programs = min(tasks, target.compute_units) if sm90 else tasks
        plan.launch(kernels.attend, programs, scalars, named)
    if splits > 1:
        plan.launch(kernels.merge, queries * heads * kernels.merge_slabs, scalars, named)
    return plan


class _Fp8Range(NamedTuple):
    """The fields of an `Fp8Format` that `write_pages_kernel` needs."""

    bias: int
    largest: float


class _WriteVariant(NamedTuple):
    target: Target
    form: PoolForm
    fp8: _Fp8Range
    assumptions: Hashable


def _write_launch(variant: _WriteVariant) -> Launch:
    constants = {"POOL": variant.form, "FP8": variant.fp8}
    return Launch(write_pages_kernel, variant.target, constants, warps=1)


def _add_flat(plan: Plan, given: Buffer, example: Tensor, *shape: int) -> tuple[Buffer, Tensor]:
    """Reshape an input, by a copy if no view can do it. Also returns an example of the result."""
    flat = example.reshape(shape)
    if flat.data_ptr() == example.data_ptr():
        return given._replace(shape=shape, strides=flat.stride()), flat
    copy = plan.scratch(example.dtype, *example.shape)
    plan.call(Tensor.copy_, copy, given)
    return copy._replace(shape=shape), flat


def plan_write_pages(call: WritePagesCall, target: Target) -> Plan:
    plan, count = Plan(call.op, call.tensors(), target), call.slots.numel()
    rows, flat_rows = _add_flat(plan, plan.inputs[1], call.rows, count, DIM)
    slots, flat_slots = _add_flat(plan, plan.inputs[2], call.slots, count)
    form, page_strides = describe_pool(call.pages, call.fp8_format, call.interleaved)
    strides: dict[str, Any] = {
        "page_strides": page_strides,
        "row_stride": flat_rows.stride(0),
        "channel_stride": flat_rows.stride(1),
        "slot_stride": flat_slots.stride(0),
    }
    sizes = {"size": slot_count(call.pages), "page_size": call.pages.shape[1]}
    in_64_bits = tuple([size >= 2**31 for size in (*sizes.values(), count)])
    assumed = assumptions((call.pages, flat_rows, flat_slots), strides.values()), in_64_bits
    fp8 = FP8_FORMATS[call.fp8_format]
    variant = _WriteVariant(target, form, _Fp8Range(fp8.bias, fp8.largest), assumed)
    launch = built(_write_launch, variant)
    for part in even_parts(count, limits.programs):
        scalars = {**strides, **sizes, "first_row": part.start}
        buffers = {"pages": plan.inputs[0], "rows": rows, "slots": slots}
        plan.launch(launch, len(part), scalars, buffers)
    return plan
