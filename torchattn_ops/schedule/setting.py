"""Which steps and layers a Sol setting makes dense, and each other layer's `tau` and `keep`."""

from __future__ import annotations

import dataclasses
import json
import operator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.schedule.config import (
    KEYS,
    SOL_DEFAULTS,
    Config,
    SettingKeys,
    parse_setting,
    read_setting,
)
from torchattn_ops.schedule.values import DEFAULT, EVERY_LAYER, ByLayer

_S = TypeVar("_S", bound="Setting")
SLA_KEEP = 0.15
_PARTS = 10**6  # shares of a run are compared in millionths


def _from_start(number: int, num_layers: int | None, needed_by: str) -> int:
    """Turn a negative layer number, which counts from the last layer, into one from 0."""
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


def _warn_if_absent(name: str, number: int, num_layers: int | None) -> None:
    if type(num_layers) is int and number >= num_layers:
        warn_once(
            f"{name} has layer {number}, but the model's {num_layers} layers are numbered 0 to "
            f"{num_layers - 1}, so that entry has no effect; -1 is the last layer"
        )


def _value_at(name: str, ranges: ByLayer, layer: int, num_layers: int | None, other: Any) -> Any:
    """Look up a layer's value: its range's, or else the "default" entry's, or else `other`."""
    found = []
    for first, last, value in ranges:
        _warn_if_absent(name, first, num_layers)
        if (first, last) == EVERY_LAYER:
            other = value
        elif (_from_start(first, num_layers, name) <= layer) & (
            layer <= _from_start(last, num_layers, name)
        ):
            found.append(value)
    if len(found) > 1:
        raise ArgumentError(f"{name} has two ranges that hold layer {layer}; keep them apart")
    return found[0] if found else other


def _as_mapping(ranges: ByLayer) -> dict[str, Any]:
    """Write values by layer as a setting file has them, such as `{"0-3": 0.3}`."""
    names = {EVERY_LAYER: DEFAULT}
    return {
        names.get((first, last), f"{first}" if first == last else f"{first}-{last}"): value
        for first, last, value in ranges
    }


def _is_among_first(step: int, count: Any, steps: int) -> bool:
    """Whether `step` is among the first `count`: a number, or a share of `steps` rounded up."""
    if type(count) is float:  # in whole numbers, so that 0.1 of 30 is 3
        return step * _PARTS < max(int(count * _PARTS + 1e-3), 1) * steps
    return step < count


def _index(name: str, value: Any, needed_by: str) -> int:
    """Check a step or layer number, or a count of them, which the key `needed_by` requires."""
    if value is None:
        raise ArgumentError(f"{name} is missing; {needed_by} needs it, so pass {name}=")
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise ArgumentError(f"{name} must be an int, counted from 0, got {value!r}")
        value = operator.index(value)
    if value < 0:
        raise ArgumentError(f"{name} must be 0 or more, got {value}")
    return value


def check_step_tensor(step: Tensor) -> None:
    if step.numel() != 1 or step.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(
            "step must be the step's number, counted from 0, as an int or a one-element int32 or "
            f"int64 tensor; got {step.dtype} of shape {tuple(step.shape)}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting(SettingKeys):
    """A checked setting, which says whether each step and layer is dense, and how sparse if not."""

    # The setting as an op's argument. Dynamo cannot trace `json.dumps`, so it is made beforehand.
    _json: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name, value in parse_setting(self._fields()).items():
            object.__setattr__(self, name, value)
        if self.grouping == "content" and self.reorder != "none":
            raise ArgumentError("grouping='content' makes its own order; set reorder='none'")
        has_large_blocks = self.block_size != SOL_DEFAULTS["block_size"]
        if has_large_blocks and (self.method == "sol" or self.grouping == "content"):
            raise ArgumentError(
                f"block_size={self.block_size} needs method='sla' and grouping='position'; "
                "otherwise set block_size=(64, 64)"
            )
        object.__setattr__(self, "_json", json.dumps(self.to_config()))

    def _fields(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in KEYS}

    @classmethod
    def from_config(cls: type[_S], config: Config, **overrides: Any) -> _S:
        """Read a dict or JSON file: a setting, or a whole LightX2V config for Sol or SLA."""
        return cls(**read_setting(config, overrides))

    def to_config(self) -> dict[str, Any]:
        """The setting, as `from_config` takes it."""
        config = self._fields()
        for name in ("tau", "keep"):
            config[name] = (
                _as_mapping(config[name]) if type(config[name]) is tuple else config[name]
            )
        return config

    @property
    def follows_steps(self) -> bool:
        """Whether some steps are dense, so that calls must say which step they are in."""
        return self.method != "sage" and bool(self.dense_steps or self.dense_last_steps)

    @property
    def needs_num_steps(self) -> bool:
        """Whether the dense steps depend on the length of the run."""
        return self.follows_steps and bool(self.dense_last_steps or type(self.dense_steps) is float)

    @property
    def keeps_text_exact(self) -> bool:
        """Whether a call's `text` becomes Sol's sink. An explicit `sink_tokens` prevents that."""
        return self.exact_text and not self.sink_tokens

    def for_layer(self: _S, layer: int, num_layers: int | None = None) -> _S | None:
        """Return the setting for one layer, to be called without `layer`; None if it is dense."""
        if self._is_dense_layer(layer, num_layers):
            return None
        tau, keep = self._sparsity(layer, num_layers)
        return dataclasses.replace(self, tau=tau, keep=keep, dense_layers=())

    def is_dense(
        self,
        step: int | Tensor | None = None,
        layer: int | None = None,
        *,
        num_steps: int | None = None,
        num_layers: int | None = None,
    ) -> bool:
        """Whether the schedule asks for dense attention at this step and layer."""
        # `|` rather than `or`: torch.compile then guards on the answer, not on how it came about.
        early, late = self._is_early_or_late(step, num_steps)
        return early | late | self._is_dense_layer(layer, num_layers)

    def why_step_is_dense(self, step: int | Tensor | None, num_steps: int | None) -> str | None:
        """Name the key that makes this step dense, or return None for a sparse step."""
        early, late = self._is_early_or_late(step, num_steps)
        return "dense_steps" if early else "dense_last_steps" if late else None

    def _is_early_or_late(self, step: Any, num_steps: int | None) -> tuple[bool, bool]:
        if not self.follows_steps:
            return False, False
        if isinstance(step, Tensor):
            check_step_tensor(step)
        step = _index("step", step, "dense_steps" if self.dense_steps else "dense_last_steps")
        steps = self._steps(num_steps) if self.needs_num_steps else 0
        early = _is_among_first(step, self.dense_steps, steps)
        if not self.dense_last_steps:
            return early, False
        return early, _is_among_first(steps - 1 - step, self.dense_last_steps, steps)

    def _steps(self, given: int | None) -> int:
        needed_by = "dense_last_steps" if self.dense_last_steps else "dense_steps as a share"
        steps = _index("num_steps", self.num_steps if given is None else given, needed_by)
        if steps < 1:
            raise ArgumentError(f"num_steps must be 1 or more, got {steps}")
        return steps

    def _layers(self, given: int | None) -> int | None:
        return self.num_layers if given is None else _index("num_layers", given, "")

    def _is_dense_layer(self, layer: int | None, num_layers: int | None) -> bool:
        dense = self.method == "sage"
        if self.dense_layers and not dense:
            layer, count = _index("layer", layer, "dense_layers"), self._layers(num_layers)
            _warn_if_absent("dense_layers", int(self.dense_layers[-1]), count)
            for dense_layer in self.dense_layers:
                dense = dense | (layer == _from_start(int(dense_layer), count, "dense_layers"))
        return dense

    def _sparsity(self, layer: int | None, num_layers: int | None) -> tuple[Any, Any]:
        """Return a layer's `tau` and `keep`."""
        found = []
        for name, value in (("tau", self.tau), ("keep", self.keep)):
            if isinstance(value, tuple):
                number = _index("layer", layer, f"a {name} for each range of layers")
                value = _value_at(name, value, number, self._layers(num_layers), SOL_DEFAULTS[name])
            found.append(value)
        return found[0], SLA_KEEP if self.method == "sla" and found[1] is None else found[1]
