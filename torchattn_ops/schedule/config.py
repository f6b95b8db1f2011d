"""Read, check and write Sol settings, which extend LightX2V's `sol_attn_setting`."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchattn_ops.core.checks import BACKEND_CHOICES, PRECISIONS
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.op import SOL
from torchattn_ops.ops.sparse.spec import GROUPINGS, KV_SPLITS, THRESH_TYPES

Config = Mapping[str, Any] | str | os.PathLike[str]
# Values by layer, as (first layer, last layer, value). A negative layer counts from the end.
ByLayer = tuple[tuple[int, int, Any], ...]
_Tau = float | Mapping[str, float] | ByLayer
_Keep = float | Mapping[str, float | None] | ByLayer | None

EVERY_LAYER = (0, -1)  # the range of the fallback value, which comes last in a `ByLayer`
DEFAULT = "default"  # that range's key in a setting
SOL_DEFAULTS = {name: x.default for name, x in SOL.parameters.items() if x.kind is x.KEYWORD_ONLY}
SECTION = "sol_attn_setting"
VERSION = 2  # written to setting files. A file without a version is 1, which has fewer keys.
SAGE_DENSE_BACKENDS = ("sage_attn2", "aiter_sage_attn")
EXACT_DENSE_BACKENDS = ("flash_attn3", "torch_sdpa")
_MAX_LAYER = 9999
_RANGE = re.compile(r"(-?[^-]+)(?:-\s*(-?[^-]+))?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")


class _Expected(Exception):
    """Raised by a parser for a bad value. Its text says what a good one looks like."""


def _plain(value: Any) -> Any:
    """Strip and lower a string, and convert it to the number, boolean or None that it spells."""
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


def _steps(value: Any) -> int | float:
    expected = 'a whole number, 0 or more, or a share of the run below 1, such as 0.2 or "20%"'
    if isinstance(value, str) and value.strip().endswith("%"):
        if (share := _number(value.strip()[:-1], expected) / 100) >= 1:
            raise _Expected(expected)
        return share or 0
    number = _number(value, expected)
    return number if 0 < number < 1 else _count(value, expected)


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


def _optional_positive(value: Any) -> int | None:
    expected = "null or a whole number, 1 or more"
    if _plain(value) in (None, "none", ""):
        return None
    if count := _count(value, expected):
        return count
    raise _Expected(expected)


def _share(value: Any) -> float | None:
    expected = "null, or a share above 0 and at most 1, such as 0.2"
    if _plain(value) in (None, "none", ""):
        return None
    if 0 < (share := _number(value, expected)) <= 1:
        return share
    raise _Expected(expected)


def _layer(value: Any, expected: str) -> int:
    number = _plain(value)
    is_negative = isinstance(number, numbers.Real) and number < 0
    size = _count(-number if is_negative else value, expected)
    if size > _MAX_LAYER or (isinstance(value, str) and not size and "-" in value):
        raise _Expected(expected)
    return -size if is_negative else size


def _ranges(value: Any, expected: str) -> list[tuple[int, int]]:
    """Parse a layer number, or a text such as "0-1,38,-3--1", into (first, last) pairs."""
    if not isinstance(value, str):
        return [(_layer(value, expected),) * 2]
    ranges = []
    for part in filter(str.strip, value.strip().removeprefix("[").removesuffix("]").split(",")):
        match = _RANGE.fullmatch(part.strip())
        if match is None:
            raise _Expected(expected)
        first, last = _layer(match[1], expected), _layer(match[2] or match[1], expected)
        if (last < 0, last) < (first < 0, first):
            raise _Expected(expected)
        ranges.append((first, last))
    return ranges


def _layers(value: Any) -> tuple[int, ...]:
    expected = (
        f"layer numbers up to {_MAX_LAYER}, or negative ones that count from the end, as a list "
        'or as rising ranges of one sign such as "0-1,38,-3--1"'
    )
    if isinstance(value, (str, type(None))) and _plain(value) in (None, "none"):
        return ()
    if isinstance(value, (Mapping, bytes)):
        raise _Expected(expected)
    layers: set[int] = set()
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        for first, last in _ranges(item, expected):
            if last < 0 <= first:
                raise _Expected(expected)
            layers.update(range(first, last + 1))
    return tuple(sorted(layers))


def _by_layer(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Extend a parser of one value to a mapping from ranges of layers to such values."""
    expected = (
        "one value, or one for each of some ranges of layers that do not overlap, such as "
        f'{{"0-3": 0.3, "-2--1": 0.3, "{DEFAULT}": 0.1}}'
    )

    def ranges_of(value: Any) -> ByLayer:
        if isinstance(value, tuple):  # already parsed, as `dataclasses.replace` passes it
            value = {f"{first}-{last}": each for first, last, each in value}
        ranges = [
            (*pair, parse(each))
            for key, each in value.items()
            for pair in ([EVERY_LAYER] if _plain(key) == DEFAULT else _ranges(key, expected))
        ]
        if not ranges or not all(str(key).strip("[], ") for key in value):
            raise _Expected(expected)
        # Negative ranges sort last. Whether they overlap the others depends on the model's depth.
        ranges.sort(key=lambda each: (each[:2] == EVERY_LAYER, each[0] < 0, each[0]))
        for before, after in itertools.pairwise(ranges):
            meets = (before[1] < 0) == (after[0] < 0) and after[0] <= before[1]
            meets = meets or before[0] == after[0]
            if before[:2] == after[:2] or (meets and after[:2] != EVERY_LAYER):
                raise _Expected(expected)
        return tuple(ranges)

    def either(value: Any) -> Any:
        is_parsed = isinstance(value, tuple) and all(
            isinstance(each, tuple) and len(each) == 3 for each in value
        )
        return ranges_of(value) if is_parsed or isinstance(value, Mapping) else parse(value)

    return either


def _key(default: Any, parse: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


def _sol_key(name: str, parse: Callable[[Any], Any]) -> Any:
    return _key(SOL_DEFAULTS[name], parse)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SettingKeys:
    """The keys of a setting, each with its default and its parser. `SolAttention` explains them.

    A key that is named after an option of `sol` is passed on to that op.
    """

    tau: _Tau = _sol_key("tau", _by_layer(_number))  # noqa: RUF009
    thresh_type: str = _sol_key("thresh_type", _one_of(*THRESH_TYPES))
    kv_splits: int | str = _key("auto", _one_of("auto", *KV_SPLITS))
    sink_tokens: int = _sol_key("sink_tokens", _count)
    sink_start: int | None = _sol_key("sink_start", _optional_count)
    exact_sink_queries: bool = _sol_key("exact_sink_queries", _flag)
    dense_steps: int | float | str = _key(0, _steps)
    dense_layers: Sequence[int] | str = _key((), _layers)
    dense_backend: str = _key("sage_attn2", _one_of(*SAGE_DENSE_BACKENDS, *EXACT_DENSE_BACKENDS))
    reorder: str = _key("none", _one_of("none", "morton3d", null="none"))
    strict: bool = _key(False, _flag)
    compile_mode: str = _key("default", _one_of("default", "sm120_compile_once", null="default"))
    precision: str = _sol_key("precision", _one_of(*PRECISIONS))
    backend: str = _sol_key("backend", _one_of(*BACKEND_CHOICES))
    method: str = _key("sol", _one_of("sol", "sla", "sage"))
    keep: _Keep = _sol_key("keep", _by_layer(_share))  # noqa: RUF009
    grouping: str = _sol_key("grouping", _one_of(*GROUPINGS))
    dense_last_steps: int | float | str = _key(0, _steps)
    num_steps: int | None = _key(None, _optional_positive)
    num_layers: int | None = _key(None, _optional_positive)
    exact_text: bool = _key(True, _flag)


_PARSERS = {key.name: key.metadata["parse"] for key in dataclasses.fields(SettingKeys)}
KEYS = tuple(_PARSERS)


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
    """Build a JSON object, refusing a key of a setting that has two different values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        is_ours = key in (SECTION, DEFAULT) or re.fullmatch(r"[-\d, ]+", key) or key in _PARSERS
        if key in found and found[key] != value and is_ours:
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


def _extract(config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Parse the setting in `config`, which is either that setting or a whole LightX2V config."""
    whole: Mapping[str, Any] = {}
    if isinstance(config, Mapping) and SECTION in config:
        whole = config
        config = {} if config[SECTION] is None else config[SECTION]
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f'a config and its {SECTION} must be a dict or JSON object such as {{"tau": 1.5}}, '
            f"got {type(config).__name__}"
        )
    config = dict(config)
    if _plain(version := config.pop("version", 1)) not in range(1, VERSION + 1):
        raise ArgumentError(
            f"version is {version!r}, and this release reads 1 to {VERSION}; upgrade torchattn-ops"
        )
    setting = parse_setting(config) | overrides
    needs_length = setting.get("dense_last_steps") or type(setting.get("dense_steps")) is float
    if needs_length and "infer_steps" in whole:
        setting = parse_setting({"num_steps": whole["infer_steps"]}) | setting
    return setting


def read_setting(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Read and check the setting in a dict, a JSON text or a JSON file, and apply `overrides`."""
    changes = parse_setting(overrides)
    if not isinstance(config, (str, os.PathLike)):
        return _extract(config, changes)
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return _extract(_decode(config.encode()), changes)
    try:
        return _extract(_decode(Path(config).expanduser().read_bytes()), changes)
    except ArgumentError as error:
        raise ArgumentError(f"{os.fspath(config)}: {error}") from None


def write_setting(setting: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write the JSON file that `read_setting` reads."""
    text = json.dumps({"version": VERSION, **setting}, indent=2)
    Path(path).expanduser().write_text(f"{text}\n", encoding="utf-8")
