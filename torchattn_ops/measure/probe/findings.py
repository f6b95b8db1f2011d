"""The figures that `probe` has measured on one model. No tensor is kept."""

from __future__ import annotations

import dataclasses
from statistics import mean
from typing import NamedTuple

from torchattn_ops.measure.probe.candidates import Candidate, Figures

ByLayer = dict[int, dict[Candidate, Figures]]


class Sample(NamedTuple):
    """The figures of one measured call."""

    layer: int
    visit: int  # how many calls the layer had had before
    shape: tuple[int, ...]
    figures: dict[Candidate, Figures]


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
        """Give each candidate's worst error, mean share and mean time, after that much of a run."""
        # The work of most candidates is fixed by the shape, so their quickest time is the truest.
        quickest: dict[tuple[Candidate, tuple[int, ...]], float] = {}
        for sample in self.samples:
            for candidate, figures in sample.figures.items():
                key = candidate, sample.shape
                quickest[key] = min(quickest.get(key, figures.ms), figures.ms)
        found: ByLayer = {}
        for layer in sorted({sample.layer for sample in self.samples}):
            own = [sample for sample in self.samples if sample.layer == layer]
            first = skipped_share * self.visits[layer]
            own = [sample for sample in own if sample.visit >= first] or own[-1:]
            found[layer] = {
                candidate: Figures(
                    error=max(sample.figures[candidate].error for sample in own),
                    share=mean(sample.figures[candidate].share for sample in own),
                    ms=mean(
                        sample.figures[candidate].ms
                        if candidate.kind == "position"
                        else quickest[candidate, sample.shape]
                        for sample in own
                    ),
                )
                for candidate in own[0].figures
                if all(candidate in sample.figures for sample in own)
            }
        return found
