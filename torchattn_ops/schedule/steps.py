"""Count denoising steps from the timesteps that a model is called with."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# A counter's state is (last timestep, step, direction of time). With the direction `_TOLD`, the
# step is given by the caller and not counted.
_FALLING, _UNKNOWN, _TOLD = -1.0, 0.0, 2.0


def _advance(timestep: Tensor, state: Tensor) -> Tensor:
    """Advance `state` to this timestep, and return the number of its step."""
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


# The state is a tensor and the update an op, so that a compiled model counts when it runs.
_count_step = torch.library.custom_op(
    "rocmattn::_count_step", _advance, mutates_args=("state",), tags=(torch.Tag.cudagraph_unsafe,)
)


@_count_step.register_fake
def _(timestep: Tensor, state: Tensor) -> Tensor:
    return state.new_empty((), dtype=torch.int64)


class StepCounter:
    """Numbers the steps of a denoising run from its timesteps.

    The same timestep again is the same step, as in classifier-free guidance. A timestep that moves
    on is the next step, and one that moves back starts a new run.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._state = torch.tensor([math.nan, 0, _FALLING], dtype=torch.float64, device="cpu")

    def count(self, timestep: Tensor | float) -> Tensor:
        """The number of the step that `timestep` belongs to, as a CPU tensor."""
        if not isinstance(timestep, Tensor):
            timestep = torch.tensor(timestep, device="cpu")
        if type(timestep) is Tensor and not torch.compiler.is_compiling():
            return _advance(timestep.detach(), self._state)  # the op would take 0.1 ms more
        return torch.ops.rocmattn._count_step(timestep.detach(), self._state)

    def reset(self) -> None:
        """Start a run. Its first two timesteps tell whether they fall or rise."""
        self._set(0, _UNKNOWN)

    def tell(self, step: int) -> None:
        """Assign every timestep to this step, until `reset` or `release`."""
        self._set(step, _TOLD)

    def release(self) -> None:
        """End `tell`: the next timestep starts a run with falling timesteps."""
        self._set(self.step, _FALLING)

    def _set(self, step: int, direction: float) -> None:
        self._state[0], self._state[1], self._state[2] = math.nan, step, direction

    @property
    def step(self) -> int:
        """The step of the latest timestep."""
        return int(self._state.tolist()[1])

    @property
    def time(self) -> float:
        """The latest timestep that was counted in this run; NaN if there is none."""
        return self._state.tolist()[0]
