"""The values of `op=`. In xformers they only choose a kernel, so here they have no effect."""

from __future__ import annotations

import torch

__all__ = ["AttentionOp", "AttentionOpBase", "BwOp", "FwOp"]


class AttentionOpBase:
    NAME = "torchattn-ops"
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})

    @classmethod
    def is_available(cls) -> bool:
        return True


class FwOp(AttentionOpBase):
    """Stands for every forward kernel."""


class BwOp(AttentionOpBase):
    """Stands for every backward kernel."""


AttentionOp = tuple[type[FwOp] | None, type[BwOp] | None]
