"""A schedule's values, and what they make of each step and layer."""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.schedule.config import Config, parse_setting, read_setting
from torchattn_ops.schedule.layers import ByLayer, from_start, spelled, value_at, warn_if_absent
from torchattn_ops.schedule.steps import is_among_first

_S = TypeVar("_S", bound="Setting")
SLA_KEEP = 0.15


def _index(name: str, value: Any, needed_by: str) -> int:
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
class Setting:
    """`SolAttention` describes the fields."""

    tau: float | Mapping[str, float] | ByLayer = 1.0
    thresh_type: str = "diag"
    kv_splits: int | str = "auto"
    sink_tokens: int = 0
    sink_start: int | None = None
    exact_sink_queries: bool = False
    dense_steps: int | float | str = 0
    dense_layers: Sequence[int] | str = ()
    dense_backend: str = "sage_attn2"
    reorder: str = "none"
    strict: bool = False
    compile_mode: str = "default"
    precision: str = "auto"
    backend: str = "auto"
    method: str = "sol"
    keep: float | Mapping[str, float | None] | ByLayer | None = None
    grouping: str = "position"
    dense_last_steps: int | float | str = 0
    num_steps: int | None = None
    num_layers: int | None = None
    exact_text: bool = True
    _json: str = dataclasses.field(init=False, repr=False, compare=False, default="")

    def __post_init__(self) -> None:
        for name, value in parse_setting(self._fields()).items():
            object.__setattr__(self, name, value)
        if self.grouping == "content" and self.reorder != "none":
            raise ArgumentError("grouping='content' makes its own order; set reorder='none'")
        object.__setattr__(self, "_json", json.dumps(self.to_config()))

    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    @classmethod
    def from_config(cls: type[_S], config: Config, **overrides: Any) -> _S:
        """Read a dict or JSON file: a `sol_attn_setting`, or a whole LightX2V config."""
        return cls(**read_setting(config, overrides))

    def to_config(self) -> dict[str, Any]:
        """The setting, as `from_config` takes it."""
        config = self._fields()
        for name in ("tau", "keep"):
            config[name] = spelled(config[name]) if type(config[name]) is tuple else config[name]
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
    def takes_text_for_sink(self) -> bool:
        """Whether a call's text stays exact. A sink of the setting's own wins."""
        return self.exact_text and not self.sink_tokens

    def for_layer(self: _S, layer: int, num_layers: int | None = None) -> _S | None:
        """The setting of one layer, whose calls then need no `layer`. None if it is dense."""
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
        """The key that makes this step dense, if one does."""
        early, late = self._is_early_or_late(step, num_steps)
        return "dense_steps" if early else "dense_last_steps" if late else None

    def _is_early_or_late(self, step: Any, num_steps: int | None) -> tuple[bool, bool]:
        if not self.follows_steps:
            return False, False
        if isinstance(step, Tensor):
            check_step_tensor(step)
        step = _index("step", step, "dense_steps" if self.dense_steps else "dense_last_steps")
        steps = self._steps(num_steps) if self.needs_num_steps else 0
        early = is_among_first(step, self.dense_steps, steps)
        if not self.dense_last_steps:
            return early, False
        return early, is_among_first(steps - 1 - step, self.dense_last_steps, steps)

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
            warn_if_absent("dense_layers", int(self.dense_layers[-1]), count)
            for dense_layer in self.dense_layers:
                dense = dense | (layer == from_start(int(dense_layer), count, "dense_layers"))
        return dense

    def _sparsity(self, layer: int | None, num_layers: int | None) -> tuple[Any, Any]:
        """A layer's tau and keep."""
        found = []
        for name, value, other in (("tau", self.tau, 1.0), ("keep", self.keep, None)):
            if isinstance(value, tuple):
                number = _index("layer", layer, f"a {name} for each range of layers")
                value = value_at(name, value, number, self._layers(num_layers), other)
            found.append(value)
        return found[0], SLA_KEEP if self.method == "sla" and found[1] is None else found[1]
