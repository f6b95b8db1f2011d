"""Read, check and write Sol settings, which extend LightX2V's `sol_attn_setting`."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchattn_ops.core.checks import BACKEND_CHOICES, PRECISIONS
from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.op import SOL
from torchattn_ops.ops.sparse.spec import GROUPINGS, KEEP_ROUNDINGS, KV_SPLITS, THRESH_TYPES
from torchattn_ops.schedule import lightx2v, values
from torchattn_ops.schedule.values import DEFAULT, ByLayer

Config = Mapping[str, Any] | str | os.PathLike[str]
_Tau = float | Mapping[str, float] | ByLayer
_Keep = float | Mapping[str, float | None] | ByLayer | None

SOL_DEFAULTS = {name: x.default for name, x in SOL.parameters.items() if x.kind is x.KEYWORD_ONLY}
VERSION = 2  # written to setting files. A file without a version is 1, which has fewer keys.
# What `enable_diffusers(sol=True)` and a new ComfyUI node mean; docs/sparse.md has the figures.
RECOMMENDED: dict[str, Any] = {"grouping": "content", "keep": 0.2, "dense_steps": 0.2}
SAGE_DENSE_BACKENDS = ("sage_attn2", "aiter_sage_attn")
EXACT_DENSE_BACKENDS = ("flash_attn3", "torch_sdpa")


def _key(default: Any, parse: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse})


def _sol_key(name: str, parse: Callable[[Any], Any]) -> Any:
    return _key(SOL_DEFAULTS[name], parse)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SettingKeys:
    """The keys of a setting, each with its default and its parser. `SolAttention` explains them.

    A key that is named after an option of `sol` is passed on to that op.
    """

    tau: _Tau = _sol_key("tau", values.by_layer(values.number_of))  # noqa: RUF009
    thresh_type: str = _sol_key("thresh_type", values.one_of(*THRESH_TYPES))
    kv_splits: int | str = _key("auto", values.one_of("auto", *KV_SPLITS))
    sink_tokens: int = _sol_key("sink_tokens", values.count_of)
    sink_start: int | None = _sol_key("sink_start", values.optional_count)
    exact_sink_queries: bool = _sol_key("exact_sink_queries", values.flag_of)
    dense_steps: int | float | str = _key(0, values.steps_of)
    dense_layers: Sequence[int] | str = _key((), values.layers_of)
    dense_backend: str = _key(
        "sage_attn2", values.one_of(*SAGE_DENSE_BACKENDS, *EXACT_DENSE_BACKENDS)
    )
    reorder: str = _key("none", values.one_of("none", "morton3d", null="none"))
    strict: bool = _key(False, values.flag_of)
    compile_mode: str = _key(
        "default", values.one_of("default", "sm120_compile_once", null="default")
    )
    precision: str = _sol_key("precision", values.one_of(*PRECISIONS))
    backend: str = _sol_key("backend", values.one_of(*BACKEND_CHOICES))
    method: str = _key("sol", values.one_of("sol", "sla", "sage"))
    keep: _Keep = _sol_key("keep", values.by_layer(values.share_of))  # noqa: RUF009
    grouping: str = _sol_key("grouping", values.one_of(*GROUPINGS))
    dense_last_steps: int | float | str = _key(0, values.steps_of)
    num_steps: int | None = _key(None, values.optional_positive)
    num_layers: int | None = _key(None, values.optional_positive)
    exact_text: bool = _key(True, values.flag_of)
    block_size: Sequence[int] | str = _sol_key("block_size", values.block_size_of)
    keep_rounding: str = _sol_key("keep_rounding", values.one_of(*KEEP_ROUNDINGS))


_PARSERS = {key.name: key.metadata["parse"] for key in dataclasses.fields(SettingKeys)}
KEYS = tuple(_PARSERS)


def parse_setting(setting: Mapping[str, Any]) -> dict[str, Any]:
    """Check each key and value, and give the values in their canonical types."""
    parsed = {}
    for key, value in setting.items():
        if key not in _PARSERS:
            close = difflib.get_close_matches(
                str(key).lower(), [*_PARSERS, *lightx2v.SECTIONS], n=1
            )
            raise ArgumentError(
                f"unknown key {key!r}{f' (did you mean {close[0]!r}?)' if close else ''}. "
                f"A Sol setting has the keys {', '.join(_PARSERS)}; a whole LightX2V config "
                f"must hold it under {lightx2v.SOL_SECTION!r}, or have a setting for SLA."
            )
        parsed[key] = values.parsed(key, value, _PARSERS[key])
    return parsed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a key of a setting that has two different values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        is_ours = key in (DEFAULT, *KEYS, *lightx2v.KEYS) or re.fullmatch(r"[-\d, ]+", key)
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
    if not isinstance(config, Mapping):
        raise ArgumentError(
            'a config must be a dict or JSON object such as {"tau": 1.5}, '
            f"got {type(config).__name__}"
        )
    if (inner := lightx2v.setting_in(config)) is not None:
        whole, config = config, inner
    config = dict(config)
    if values.spelt(version := config.pop("version", 1)) not in range(1, VERSION + 1):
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
