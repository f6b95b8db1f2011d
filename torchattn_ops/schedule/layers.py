"""Layer numbers, and values that differ by layer. A negative number counts from the last layer."""

from __future__ import annotations

from typing import Any

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once

# (first layer, last layer, value), both inclusive. One for `EVERY_LAYER` may come last.
ByLayer = tuple[tuple[int, int, Any], ...]
EVERY_LAYER = (0, -1)
DEFAULT = "default"  # how a setting spells that


def from_start(number: int, num_layers: int | None, needed_by: str) -> int:
    if number >= 0:
        return number
    if num_layers is None:
        raise ArgumentError(
            f"num_layers is missing; layer {number} in {needed_by} needs it, so pass num_layers= "
            "in the call or in the setting"
        )
    if num_layers + number < 0:
        raise ArgumentError(
            f"{needed_by} has layer {number}, but there are only {num_layers} layers; "
            f"use -{num_layers} for the first"
        )
    return num_layers + number


def warn_if_absent(name: str, number: int, num_layers: int | None) -> None:
    if type(num_layers) is int and number >= num_layers:
        warn_once(
            f"{name} has layer {number}, but the model's {num_layers} layers are numbered 0 to "
            f"{num_layers - 1}, so that entry has no effect; -1 is the last layer"
        )


def value_at(name: str, ranges: ByLayer, layer: int, num_layers: int | None, other: Any) -> Any:
    """The value of the range that holds the layer, or else the default one, or else `other`."""
    found = []
    for first, last, value in ranges:
        warn_if_absent(name, first, num_layers)
        if (first, last) == EVERY_LAYER:
            other = value
        elif (from_start(first, num_layers, name) <= layer) & (
            layer <= from_start(last, num_layers, name)
        ):
            found.append(value)
    if len(found) > 1:
        raise ArgumentError(f"{name} has two ranges that hold layer {layer}; keep them apart")
    return found[0] if found else other


def spelled(ranges: ByLayer) -> dict[str, Any]:
    """As a setting has it."""
    names = {EVERY_LAYER: DEFAULT}
    return {
        names.get((first, last), f"{first}" if first == last else f"{first}-{last}"): value
        for first, last, value in ranges
    }
