"""Count denoising steps from the timesteps that a model is called with."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_FALLING, _UNKNOWN = -1.0, 0.0


# The state is a tensor and the update an op, so that a compiled model counts when it runs.
@torch.library.custom_op(
    "rocmattn::_count_step", mutates_args=("state",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _count_step(timestep: Tensor, state: Tensor) -> Tensor:
    now = float(timestep.max())  # frames that are given, not generated, have timestep 0
    last, step, direction = state.tolist()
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


def count_steps(timesteps: Tensor) -> int | None:
    """The steps that a `StepCounter` finds in a run. None if it would take it for several."""
    changes = timesteps.cpu().double().diff().sign()
    return None if (changes > 0).any() and (changes < 0).any() else int(changes.abs().sum()) + 1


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
        self._state[0], self._state[1], self._state[2] = math.nan, 0, _UNKNOWN

    @property
    def step(self) -> int:
        """The step of the latest timestep."""
        return int(self._state[1])
