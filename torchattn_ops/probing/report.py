"""A model's findings as text and as a picture."""

from __future__ import annotations

import math
import os
from statistics import mean

from torchattn_ops.core.reports import table
from torchattn_ops.probing.findings import ByLayer
from torchattn_ops.probing.measure import SDPA, Figures, Trial

_KINDS = {
    "sdpa": "torch",
    "sage": "Sage",
    "position": "Sol by position",
    "content": "Sol by content",
}
FORMATS = {"error": "{:.3f}", "share": "{:.2f}", "ms": "{:.3g}"}


def _by_trial(layers: ByLayer) -> dict[Trial, list[Figures]]:
    trials = dict.fromkeys(trial for own in layers.values() for trial in own)
    return {trial: [own[trial] for own in layers.values() if trial in own] for trial in trials}


def summary(layers: ByLayer) -> str:
    rows = [("", "setting", "mean error", "worst error", "exact share", "ms a call", "vs SDPA")]
    for trial, figures in _by_trial(layers).items():
        both = [own for own in layers.values() if trial in own and SDPA in own]
        gain = both and sum(own[SDPA].ms for own in both) / sum(own[trial].ms for own in both)
        error, share, ms = map(mean, zip(*figures, strict=True))
        worst = max(each.error for each in figures)
        rows.append((
            _KINDS[trial.kind], str(trial), f"{error:.3f}", f"{worst:.3f}", f"{share:.2f}",
            f"{ms:.2f}", f"{gain:.2f}x" if gain else "",
        ))  # fmt: skip
    return table(rows, "<<>>>>>")


def layer_table(layers: ByLayer, figure: str) -> str:
    trials, form = list(_by_trial(layers)), FORMATS[figure]
    rows = [["layer", *map(str, trials)]]
    for layer, own in layers.items():
        cells = (form.format(getattr(own[t], figure)) if t in own else "-" for t in trials)
        rows.append([str(layer), *cells])
    return table(rows, ">" * len(rows[0]))


def plot(layers: ByLayer, title: str, path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error

    by_trial = _by_trial(layers)
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    errors = [
        [min(max(own[t].error, 1e-3), 1.0) if t in own else math.nan for own in layers.values()]
        for t in by_trial
    ]
    image = left.imshow(errors, aspect="auto", norm=LogNorm(1e-3, 1), cmap="magma_r")
    left.set_yticks(range(len(by_trial)), [f"{_KINDS[t.kind]}, {t}" for t in by_trial])
    every = math.ceil(len(layers) / 20)
    left.set_xticks(range(0, len(layers), every), list(map(str, layers))[::every])
    left.set(xlabel="layer", title="Each layer's error")
    figure.colorbar(image, ax=left, label="relative L2 error")
    for kind, name in _KINDS.items():
        points = {
            trial: (mean(each.ms for each in figures), mean(each.error for each in figures))
            for trial, figures in by_trial.items()
            if trial.kind == kind
        }
        if points:
            style = "o" if kind in ("sdpa", "sage") else "o-"
            right.plot(*zip(*points.values(), strict=True), style, label=name)
        for trial, point in points.items():
            shift, side = ((-5, -9), "right") if kind == "content" else ((5, 4), "left")
            right.annotate(str(trial), point, shift, textcoords="offset points", size=8, ha=side)
    right.set(xlabel="ms a call", ylabel="mean error", title="Error against time")
    right.margins(x=0.15)
    right.set_xlim(left=0)
    right.grid(alpha=0.3)
    right.legend()
    figure.savefig(os.path.expanduser(path), dpi=120)
