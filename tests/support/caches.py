"""KV caches for `paged_attention`, with NaN wherever no sequence has a key."""

import torch

from support import DEVICE, bounds, randn


def paged_inputs(
    lengths, queries=1, heads=(4, 2), dim=64, dim_v=None, page_size=None, dtype=torch.bfloat16
):
    """The op's first five arguments. Pages are shuffled, and the table ends in -1."""
    count, capacity = len(lengths), max(lengths) + 5
    columns = -(-capacity // page_size) if page_size else 1
    size = page_size or capacity
    table = (torch.randperm if page_size else torch.arange)(count * columns).view(count, columns)
    is_used = torch.arange(columns * size) < torch.tensor(lengths)[:, None]
    caches = []
    for channels in (dim, dim_v or dim):
        rows = torch.randn(count, columns * size, heads[1], channels)
        rows[~is_used] = torch.nan
        cache = torch.empty(count * columns, size, heads[1], channels)
        cache[table.flatten()] = rows.view(cache.shape)
        caches.append(cache.to(DEVICE, dtype))
    table = table.where(is_used[:, ::size], -1).int().to(DEVICE) if page_size else None
    return [randn(count, queries, heads[0], dim, dtype=dtype), *caches, bounds(*lengths), table]
