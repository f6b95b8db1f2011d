"""What `enable_diffusers` returns."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import nn

from torchattn_ops.core.checks import plain
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.integrations.diffusers.progress import OpenBar, owners_of_bars
from torchattn_ops.integrations.diffusers.runs import Runs
from torchattn_ops.integrations.diffusers.sites import runs_of
from torchattn_ops.integrations.diffusers.structure import denoisers_of
from torchattn_ops.integrations.handle import Handle
from torchattn_ops.schedule import SolAttention


class DiffusersHandle(Handle):
    """Print it for a table of the attention calls, by route and reason."""

    def __init__(self, attention: SolAttention, use_sol: bool) -> None:
        super().__init__()
        self.attention = attention
        self.use_sol = use_sol
        self.layers: list[str] = []  # the blocks that `dense_layers` numbers, in the first model
        self.notes: list[str] = []  # what was assumed of models that are not in the table
        self.runs = Runs(attention, wants_sol=use_sol and attention.method != "sage")

    @property
    def step(self) -> int:
        """The step of the latest call. Outside a pipeline, only dense steps make us count."""
        return self.runs.counter.step

    @property
    def calls(self) -> Counter[tuple[str, str]]:
        """How many calls, outside compiled graphs, there were of each (route, reason)."""
        return self.runs.tally.calls.copy()

    def reset(self, num_steps: int | None = None) -> None:
        """Make the next call step 0, of `num_steps`. A pipeline does this as each run starts."""
        num_steps = plain(num_steps)
        if num_steps is not None and (type(num_steps) is not int or num_steps < 1):
            raise ArgumentError(f"num_steps must be an int, 1 or more, got {num_steps!r}")
        self.runs.begin(num_steps)

    def follow(self, pipeline: Any) -> None:
        """Take runs and steps from a further pipeline with the same model, as `from_pipe` makes."""
        models = [] if isinstance(pipeline, nn.Module) else denoisers_of(pipeline)
        if not any(runs_of(model) is self.runs for model in models):
            raise ArgumentError(
                "pipeline must be one whose transformer or unet this handle has enabled; "
                "for any other, call enable_diffusers"
            )
        for owner in owners_of_bars(pipeline):
            self.set_item(vars(owner), "progress_bar", OpenBar(owner, pipeline, self.runs))

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is not None:
            self.runs.end(is_whole=False)
        super().__exit__(*exception)

    def __repr__(self) -> str:
        return "\n".join([*self.notes, str(self.runs.tally)])
