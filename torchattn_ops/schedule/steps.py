"""Count denoising steps from the timesteps that a model is called with."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

# The direction of time. With `_TOLD`, the steps are not counted but given.
_FALLING, _UNKNOWN, _TOLD = -1.0, 0.0, 2.0
_PARTS = 10**6


def is_among_first(step: int, count: Any, steps: int) -> bool:
    """`count` is a number of steps, or a share of `steps` that is rounded up."""
    if type(count) is float:  # in whole numbers, so that 0.1 of 30 is 3
        return step * _PARTS < max(int(count * _PARTS + 1e-3), 1) * steps
    return step < count


# The state is a tensor and the update an op, so that a compiled model counts when it runs.
@torch.library.custom_op(
    "rocmattn::_count_step", mutates_args=("state",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _count_step(timestep: Tensor, state: Tensor) -> Tensor:
    last, step, direction = state.tolist()
    if direction == _TOLD:
        return torch.tensor(int(step), device="cpu")
    now = float(timestep.max())  # frames that are given, not generated, have timestep 0
    if math.isnan(last):
        step = 0
    elif now != last:
        change = math.copysign(1.0, now - last)
        direction = direction or change
        step = step + 1 if change == direction else 0
    state.copy_(torch.tensor([now, step, direction], dtype=state.dtype, device="cpu"))
    return torch.tensor(int(step), device="cpu")


@_count_step.register_fake
def _(timestep: Tensor, state: Tensor) -> Tensor:
    return state.new_empty((), dtype=torch.int64)


class StepCounter:
    """The same timestep again is the same step, as in classifier-free guidance.

    A timestep that moves on is the next step, and one that moves back starts a new run.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._state = torch.tensor([math.nan, 0, _FALLING], dtype=torch.float64, device="cpu")

    def count(self, timestep: Tensor | float) -> Tensor:
        """The number of the step that `timestep` belongs to, as a CPU tensor."""
        if not isinstance(timestep, Tensor):
            timestep = torch.tensor(timestep, device="cpu")
        return torch.ops.rocmattn._count_step(timestep.detach(), self._state)

    def reset(self) -> None:
        """Start a run. Its first two timesteps tell whether they fall or rise."""
        self._set(0, _UNKNOWN)

    def tell(self, step: int) -> None:
        """Until `reset` or `release`, every timestep belongs to this step."""
        self._set(step, _TOLD)

    def release(self) -> None:
        """Have the next timestep start a run in which they fall."""
        self._set(self.step, _FALLING)

    def _set(self, step: int, direction: float) -> None:
        self._state[0], self._state[1], self._state[2] = math.nan, step, direction

    @property
    def step(self) -> int:
        """The step of the latest timestep."""
        return int(self._state[1])

    @property
    def time(self) -> float:
        """The latest timestep that was counted in this run; NaN if there is none."""
        return float(self._state[0])
