"""Write only some rows to a cache in torch, with no wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor


def live_sources(live: Tensor) -> Tensor:
    """Return, for each row, the row whose write it makes: its own if it is `live`.

    Dropping the others would wait for the device. So each repeats a live row's write. If no row is
    live, the caller must rewrite some place with what it already holds.
    """
    return torch.where(live, torch.arange(len(live), device=live.device), live.int().argmax())
