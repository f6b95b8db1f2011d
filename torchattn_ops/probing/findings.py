"""What was measured of one model. It holds numbers only."""

from __future__ import annotations

import dataclasses
from statistics import mean
from typing import NamedTuple

from torchattn_ops.probing.measure import Figures, Trial

ByLayer = dict[int, dict[Trial, Figures]]


class Sample(NamedTuple):
    layer: int
    visit: int  # how many calls the layer had had before
    shape: tuple[int, ...]
    figures: dict[Trial, Figures]


@dataclasses.dataclass
class Findings:
    name: str
    num_layers: int = 0
    work: int = 0  # of all its attention calls, measured or not
    dense_precision: str = ""
    visits: dict[int, int] = dataclasses.field(default_factory=dict)
    samples: list[Sample] = dataclasses.field(default_factory=list)

    def reaches(self, share: float) -> bool:
        """Whether every layer was measured after that share of the run."""
        late = {
            each.layer for each in self.samples if each.visit >= share * self.visits[each.layer]
        }
        return late == {each.layer for each in self.samples}

    def by_layer(self, skipped_share: float = 0.0) -> ByLayer:
        """Each trial's worst error, mean share and mean time, after that share of the run."""
        # The work of most trials is fixed by the shape, so their quickest time is the truest.
        quickest: dict[tuple[Trial, tuple[int, ...]], float] = {}
        for sample in self.samples:
            for trial, figures in sample.figures.items():
                key = trial, sample.shape
                quickest[key] = min(quickest.get(key, figures.ms), figures.ms)
        found: ByLayer = {}
        for layer in sorted({sample.layer for sample in self.samples}):
            own = [sample for sample in self.samples if sample.layer == layer]
            first = skipped_share * self.visits[layer]
            own = [sample for sample in own if sample.visit >= first] or own[-1:]
            found[layer] = {
                trial: Figures(
                    error=max(sample.figures[trial].error for sample in own),
                    share=mean(sample.figures[trial].share for sample in own),
                    ms=mean(
                        sample.figures[trial].ms
                        if trial.kind == "position"
                        else quickest[trial, sample.shape]
                        for sample in own
                    ),
                )
                for trial in own[0].figures
                if all(trial in sample.figures for sample in own)
            }
        return found
