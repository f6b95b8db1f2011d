"""Show a model's findings as text and as a picture."""

from __future__ import annotations

import math
import os
from statistics import mean

from torchattn_ops.core.reports import table
from torchattn_ops.measure.probe.candidates import SDPA, Candidate, Figures
from torchattn_ops.measure.probe.findings import ByLayer

_KINDS = {
    "sdpa": "torch",
    "sage": "Sage",
    "position": "Sol by position",
    "content": "Sol by content",
}
FORMATS = {"error": "{:.3f}", "share": "{:.2f}", "ms": "{:.3g}"}


def _by_candidate(layers: ByLayer) -> dict[Candidate, list[Figures]]:
    candidates = dict.fromkeys(candidate for own in layers.values() for candidate in own)
    return {
        candidate: [own[candidate] for own in layers.values() if candidate in own]
        for candidate in candidates
    }


def summary(layers: ByLayer) -> str:
    rows = [("", "setting", "mean error", "worst error", "exact share", "ms a call", "vs SDPA")]
    for candidate, figures in _by_candidate(layers).items():
        both = [own for own in layers.values() if candidate in own and SDPA in own]
        gain = both and sum(own[SDPA].ms for own in both) / sum(own[candidate].ms for own in both)
        error, share, ms = map(mean, zip(*figures, strict=True))
        worst = max(each.error for each in figures)
        cells = f"{error:.3f}", f"{worst:.3f}", f"{share:.2f}", f"{ms:.2f}"
        rows.append(
            (_KINDS[candidate.kind], str(candidate), *cells, f"{gain:.2f}x" if gain else "")
        )
    return table(rows, "<<>>>>>")


def layer_table(layers: ByLayer, figure: str) -> str:
    candidates, form = list(_by_candidate(layers)), FORMATS[figure]
    rows = [["layer", *map(str, candidates)]]
    for layer, own in layers.items():
        cells = (form.format(getattr(own[t], figure)) if t in own else "-" for t in candidates)
        rows.append([str(layer), *cells])
    return table(rows, ">" * len(rows[0]))


def plot(layers: ByLayer, title: str, path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error

    by_candidate = _by_candidate(layers)
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    errors = [
        [min(max(own[t].error, 1e-3), 1.0) if t in own else math.nan for own in layers.values()]
        for t in by_candidate
    ]
    image = left.imshow(errors, aspect="auto", norm=LogNorm(1e-3, 1), cmap="magma_r")
    left.set_yticks(range(len(by_candidate)), [f"{_KINDS[t.kind]}, {t}" for t in by_candidate])
    every = math.ceil(len(layers) / 20)
    left.set_xticks(range(0, len(layers), every), list(map(str, layers))[::every])
    left.set(xlabel="layer", title="Each layer's error")
    figure.colorbar(image, ax=left, label="relative L2 error")
    for kind, name in _KINDS.items():
        points = {
            candidate: (mean(each.ms for each in figures), mean(each.error for each in figures))
            for candidate, figures in by_candidate.items()
            if candidate.kind == kind
        }
        if points:
            style = "o" if kind in ("sdpa", "sage") else "o-"
            right.plot(*zip(*points.values(), strict=True), style, label=name)
        for candidate, point in points.items():
            shift, side = ((-5, -9), "right") if kind == "content" else ((5, 4), "left")
            right.annotate(
                str(candidate), point, shift, textcoords="offset points", size=8, ha=side
            )
    right.set(xlabel="ms a call", ylabel="mean error", title="Error against time")
    right.margins(x=0.15)
    right.set_xlim(left=0)
    right.grid(alpha=0.3)
    right.legend()
    figure.savefig(os.path.expanduser(path), dpi=120)
