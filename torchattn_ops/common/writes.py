"""Write to some rows of a tensor in torch, with no wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor


def live_sources(live: Tensor) -> Tensor:
    """Return, for each row, the row whose write it makes: its own if it is `live`.

    Dropping the others would wait for the device. So each repeats a live row's write. If no row is
    live, the caller must rewrite some place with what it already holds.
    """
    return torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())


def add_to_rows(total: Tensor, rows: Tensor, terms: Tensor) -> None:
    """Add each term to its row of `total`. Terms that share a row are added in a fixed order."""
    if total.is_cpu:  # each of the two is deterministic only on its device
        total.index_add_(0, rows, terms)
    else:
        total.index_put_((rows,), terms, accumulate=True)
