"""Choose the cheapest setting that keeps every layer within an error budget."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torchattn_ops.measure.probe.candidates import SDPA, Candidate
from torchattn_ops.measure.probe.findings import ByLayer

Choice = dict[int, Candidate]  # for each layer


def _ranges(values: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each run of layers that have one value, spelt as in a setting: "3" or "0-2"."""
    runs = itertools.groupby(enumerate(sorted(values)), lambda at: (at[1] - at[0], values[at[1]]))
    for (_, value), run in runs:
        first, *others = (layer for _, layer in run)
        yield f"{first}-{others[-1]}" if others else f"{first}", value


def _setting(choice: Choice, dense: Candidate, num_layers: int, precision: str) -> dict[str, Any]:
    sparse = {layer: candidate for layer, candidate in choice.items() if candidate != dense}
    setting: dict[str, Any] = {}
    if sparse:
        grouping = next(iter(sparse.values())).kind
        values = {layer: candidate.value for layer, candidate in sparse.items()}
        safest = (min if grouping == "position" else max)(values.values())
        others = dict(_ranges({layer: each for layer, each in values.items() if each != safest}))
        setting["grouping"] = grouping
        setting["tau" if grouping == "position" else "keep"] = (
            others | {"default": safest} if others else safest
        )
        layers = range(max(num_layers, max(choice) + 1))  # one that was not measured stays dense
        if ranges := [text for text, _ in _ranges({n: 0 for n in layers if n not in sparse})]:
            setting["dense_layers"] = ",".join(ranges)
    else:
        setting["method"], precision = "sage", dense.value or "auto"
    if precision != "auto":
        setting["precision"] = precision
    return setting | ({"dense_backend": "torch_sdpa"} if dense == SDPA else {})


def _families(
    candidates: list[Candidate], beside_sol: Candidate, grouping: str | None, is_uniform: bool
) -> Iterator[tuple[Candidate, list[Candidate]]]:
    """Yield what one setting can mix: a dense candidate, and sparse ones of one grouping."""
    yield from ((candidate, []) for candidate in candidates if candidate.kind in ("sdpa", "sage"))
    for kind in [grouping] if grouping else ["position", "content"]:
        sparse = [candidate for candidate in candidates if candidate.kind == kind]
        for dense in (beside_sol, SDPA):
            for together in [[candidate] for candidate in sparse] if is_uniform else [sparse]:
                yield dense, together


def cheapest(
    layers: ByLayer,
    budget: float,
    *,
    cost: str,
    grouping: str | None,
    is_uniform: bool,
    num_layers: int,
    precision: str,
    dense_precision: str,
) -> dict[str, Any] | None:
    """Return the cheapest setting, or None if some layer is beyond the budget in every one."""

    def price(layer: int, candidate: Candidate) -> tuple[float, float]:
        figures = layers[layer][candidate]
        return figures.share if cost == "share" else 0.0, figures.ms

    candidates = list(dict.fromkeys(candidate for own in layers.values() for candidate in own))
    offers = []
    for dense, sparse in _families(
        candidates, Candidate("sage", dense_precision), grouping, is_uniform
    ):
        choice: Choice = {}
        for layer, own in layers.items():
            fit = [each for each in (dense, *sparse) if each in own and own[each].error <= budget]
            if fit:
                choice[layer] = min(fit, key=lambda candidate, layer=layer: price(layer, candidate))  # type: ignore[misc]
        if len(choice) == len(layers):
            prices = [price(layer, candidate) for layer, candidate in choice.items()]
            offers.append((tuple(map(sum, zip(*prices, strict=True))), choice, dense))
    if not offers:
        return None
    _, choice, dense = min(offers, key=lambda offer: offer[0])
    return _setting(choice, dense, num_layers, precision)
