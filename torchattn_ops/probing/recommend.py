"""The cheapest setting that keeps every layer within an error budget."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torchattn_ops.probing.findings import ByLayer
from torchattn_ops.probing.measure import SDPA, Trial

Choice = dict[int, Trial]  # for each layer


def _spans(values: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Runs of layers with one value, as a setting spells them."""
    runs = itertools.groupby(enumerate(sorted(values)), lambda at: (at[1] - at[0], values[at[1]]))
    for (_, value), run in runs:
        first, *others = (layer for _, layer in run)
        yield f"{first}-{others[-1]}" if others else f"{first}", value


def _setting(choice: Choice, dense: Trial, num_layers: int, precision: str) -> dict[str, Any]:
    sparse = {layer: trial for layer, trial in choice.items() if trial != dense}
    setting: dict[str, Any] = {}
    if sparse:
        grouping = next(iter(sparse.values())).kind
        values = {layer: trial.value for layer, trial in sparse.items()}
        safest = (min if grouping == "position" else max)(values.values())
        others = dict(_spans({layer: each for layer, each in values.items() if each != safest}))
        setting["grouping"] = grouping
        setting["tau" if grouping == "position" else "keep"] = (
            others | {"default": safest} if others else safest
        )
        layers = range(max(num_layers, max(choice) + 1))  # one that was not measured stays dense
        if spans := [span for span, _ in _spans({n: 0 for n in layers if n not in sparse})]:
            setting["dense_layers"] = ",".join(spans)
    else:
        setting["method"], precision = "sage", dense.value or "auto"
    if precision != "auto":
        setting["precision"] = precision
    return setting | ({"dense_backend": "torch_sdpa"} if dense == SDPA else {})


def _families(
    trials: list[Trial], beside_sol: Trial, grouping: str | None, is_uniform: bool
) -> Iterator[tuple[Trial, list[Trial]]]:
    """What one setting can mix: a dense trial, and sparse ones of one grouping."""
    yield from ((trial, []) for trial in trials if trial.kind in ("sdpa", "sage"))
    for kind in [grouping] if grouping else ["position", "content"]:
        sparse = [trial for trial in trials if trial.kind == kind]
        for dense in (beside_sol, SDPA):
            for together in [[trial] for trial in sparse] if is_uniform else [sparse]:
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
    """None if some layer is beyond the budget whatever is chosen."""

    def price(layer: int, trial: Trial) -> tuple[float, float]:
        figures = layers[layer][trial]
        return figures.share if cost == "share" else 0.0, figures.ms

    trials = list(dict.fromkeys(trial for own in layers.values() for trial in own))
    offers = []
    for dense, sparse in _families(trials, Trial("sage", dense_precision), grouping, is_uniform):
        choice: Choice = {}
        for layer, own in layers.items():
            fit = [each for each in (dense, *sparse) if each in own and own[each].error <= budget]
            if fit:
                choice[layer] = min(fit, key=lambda trial, layer=layer: price(layer, trial))  # type: ignore[misc]
        if len(choice) == len(layers):
            prices = [price(layer, trial) for layer, trial in choice.items()]
            offers.append((tuple(map(sum, zip(*prices, strict=True))), choice, dense))
    if not offers:
        return None
    _, choice, dense = min(offers, key=lambda offer: offer[0])
    return _setting(choice, dense, num_layers, precision)
