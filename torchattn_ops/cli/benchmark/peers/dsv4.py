"""DSV4's peers."""

from __future__ import annotations

from types import ModuleType

import torch

from torchattn_ops.cli.benchmark.cases import DSV4_DIM, DSV4_WINDOW, Case, Variant
from torchattn_ops.cli.benchmark.contenders import DSV4_ARGUMENTS, Attend, CannotServe, Inputs
from torchattn_ops.ops.dsv4.pages import is_fp8


def freetoken(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    if case.inputs == "fp8":
        raise CannotServe("it does not read FP8 pages")
    return lambda: module.sparse_attn_paged(*inputs, *DSV4_ARGUMENTS)


def flash_mla(module: ModuleType, case: Case, inputs: Inputs, variant: Variant) -> Attend:
    """Joining the pools, splitting the slots and scheduling are left out of its time."""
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
        q, window_pool[:, :, None], None, None, DSV4_DIM, schedule, is_fp8_kvcache=True,
        indices=window, attn_sink=sink, extra_k_cache=cmp_pool[:, :, None],
        extra_indices_in_kvcache=compressed,
    )[0]  # fmt: skip
