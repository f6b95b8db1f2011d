"""Step aside for a whole call of a denoiser in which no attention gains.

Such a model is small and waits for the CPU, so that even a look-up for each attention call would
cost it 5%. Its first call at a size shows that all are left to torch, and later ones repeat that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torchattn_ops.core import cache
from torchattn_ops.core._compat.sdpa import fused_settings
from torchattn_ops.integrations.diffusers.modules import thread
from torchattn_ops.integrations.tally import NATIVE, Tally


def _sizes(value: Any) -> Hashable:
    if isinstance(value, Tensor):  # a subclass may have symbolic sizes, so it equals nothing
        return (value.shape, value.dtype, value.is_cpu) if type(value) is Tensor else object()
    if isinstance(value, (list, tuple, dict)):
        return tuple(map(_sizes, value.values() if isinstance(value, dict) else value))
    return value is None


class Idle:
    """Watches the eager calls of one model."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        # How many such modules it has. A call in which a cache skips some proves nothing.
        self.self_attentions = 0

    def begin(self, arguments: dict[str, Any]) -> bool:
        """Start a call of the model, and return whether its attention is all left to torch."""
        running = thread.running
        if running.is_training or torch.is_grad_enabled():  # training is decided otherwise
            running.idle = running.trial = None
            return False
        key = self, _sizes(arguments), torch.is_autocast_enabled(), fused_settings()
        if calls := cache.find(key):
            self._tally.calls.update(calls)
            running.idle, running.trial = self, None
        else:
            running.idle, running.trial = None, (key, [])
        return bool(calls)

    def end(self, has_failed: bool) -> None:
        """End the call, and remember its size if every attention was left to torch."""
        running = thread.running
        trial, running.idle, running.trial = running.trial, None, None
        if trial is None or has_failed or None in trial[1]:
            return
        calls = Counter((NATIVE, reason) for reason in trial[1] if reason)
        if calls.total() >= self.self_attentions:
            cache.keep(trial[0], calls)
