"""Read and check a Sol setting, as LightX2V's `sol_attn_setting` spells it."""

from __future__ import annotations

import contextlib
import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..ops.checks import BACKEND_CHOICES, PRECISIONS
from ..ops.sol import KV_SPLITS, THRESH_TYPES

Config = Mapping[str, Any] | str | os.PathLike[str]

SECTION = "sol_attn_setting"
SAGE_DENSE_BACKENDS = ("sage_attn2", "aiter_sage_attn")
EXACT_DENSE_BACKENDS = ("flash_attn3", "torch_sdpa")
_MAX_LAYER = 9999
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")


class _Expected(Exception):
    """A value is not of the kind that this exception's text describes."""


def _plain(value: Any) -> Any:
    """Text without case or padding, and as a number, boolean or null if it spells one."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if _NUMBER.fullmatch(text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text, text)


def _number(value: Any, expected: str = "a finite number, 0 or more, such as 1.5") -> float:
    value = _plain(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise _Expected(expected)


def _count(value: Any, expected: str = "a whole number, 0 or more") -> int:
    number = _number(value, expected)
    # "1.000" is a thousand in much of the world.
    grouped = isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", value)
    if not number.is_integer() or number >= 2**53 or grouped:
        raise _Expected(expected)
    return int(number)


def _optional_count(value: Any) -> int | None:
    if _plain(value) in (None, "none", ""):
        return None
    return _count(value, "null or a whole number, 0 or more")


def _flag(value: Any) -> bool:
    value = _plain(value)
    if value not in (0, 1, "yes", "no", "on", "off"):
        raise _Expected("true or false")
    return value in (1, "yes", "on")


def _one_of(*choices: Any, null: Any = None) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        value = null if _plain(value) is None else _plain(value)
        if isinstance(value, bool) or value not in choices:
            raise _Expected(f"one of {choices}")
        return choices[choices.index(value)]

    return parse


def _layers(value: Any) -> tuple[int, ...]:
    expected = (
        f'layer numbers from 0 to {_MAX_LAYER}, as a list or as rising ranges such as "0-1,38"'
    )
    if isinstance(value, str | None) and _plain(value) in (None, "none"):
        return ()
    if isinstance(value, Mapping | bytes):
        raise _Expected(expected)
    layers: set[int] = set()
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        if isinstance(item, str):
            parts = item.strip().removeprefix("[").removesuffix("]").split(",")
            spans = [part.split("-", 1) for part in parts if part.strip()]
        else:
            spans = [[item]]
        for span in spans:
            first, last = _count(span[0], expected), _count(span[-1], expected)
            if not first <= last <= _MAX_LAYER:
                raise _Expected(expected)
            layers.update(range(first, last + 1))
    return tuple(sorted(layers))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "tau": _number,
    "thresh_type": _one_of(*THRESH_TYPES),
    "kv_splits": _one_of("auto", *KV_SPLITS),
    "sink_tokens": _count,
    "sink_start": _optional_count,
    "exact_sink_queries": _flag,
    "dense_steps": _count,
    "dense_layers": _layers,
    "dense_backend": _one_of(*SAGE_DENSE_BACKENDS, *EXACT_DENSE_BACKENDS),
    "reorder": _one_of("none", "morton3d", null="none"),
    "compile_mode": _one_of("default", "sm120_compile_once", null="default"),
    "strict": _flag,
    "precision": _one_of(*PRECISIONS),
    "backend": _one_of(*BACKEND_CHOICES),
}


def parse_setting(setting: Mapping[str, Any]) -> dict[str, Any]:
    """Check each key and value, and give the values in their canonical types."""
    parsed = {}
    for key, value in setting.items():
        if key not in _PARSERS:
            close = difflib.get_close_matches(str(key).lower(), [*_PARSERS, SECTION], n=1)
            raise ArgumentError(
                f"unknown key {key!r}{f' (did you mean {close[0]!r}?)' if close else ''}. "
                f"A Sol setting has the keys {', '.join(_PARSERS)}; "
                f"a whole LightX2V config must hold it under {SECTION!r}."
            )
        try:
            parsed[key] = _PARSERS[key](value)
        except _Expected as expected:
            raise ArgumentError(f"{key} must be {expected}, got {value!r}") from None
    return parsed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value and (key in _PARSERS or key == SECTION):
            raise ArgumentError(f"{key} is given twice, as {found[key]!r} and {value!r}; keep one")
        found[key] = value
    return found


def _decode(data: bytes) -> Any:
    # Every key and value that we use is ASCII, so a stray byte in some other key is harmless.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff")
    if not text.strip():
        raise ArgumentError("the file is empty; it must hold a JSON object")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 30) : error.pos + 30]
        raise ArgumentError(
            f"invalid JSON at line {error.lineno}, column {error.colno}, near {near!r}: "
            f"{error.msg}. JSON takes straight double quotes, and no comments or trailing commas."
        ) from None


def _extract(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping) and SECTION in config:
        config = {} if config[SECTION] is None else config[SECTION]
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f'a config and its {SECTION} must be a dict or JSON object such as {{"tau": 1.5}}, '
            f"got {type(config).__name__}"
        )
    return parse_setting(config)


def read_setting(config: Config) -> dict[str, Any]:
    """The checked setting in a dict or JSON file, which may be a whole LightX2V config."""
    if not isinstance(config, str | os.PathLike):
        return _extract(config)
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return _extract(_decode(config.encode()))
    try:
        return _extract(_decode(Path(config).expanduser().read_bytes()))
    except ArgumentError as error:
        raise ArgumentError(f"{os.fspath(config)}: {error}") from None
