"""Find the setting in a LightX2V config: Sol's as it stands, or SLA's translated into our keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.core.reports import warn_once
from torchattn_ops.schedule.values import one_of, parsed, sparsity_of, spelt

# LightX2V's sage2 kernel has (64, 128) on Hopper alone. A setting means the same on every GPU.
_SMALL, _SAGE2, _LARGE = (64, 64), (128, 64), (128, 128)
_DYNAMIC, _GENERAL = "dynamic_sparse_attn", "general_sparse_attn"
# The attention types that can be SLA, with the block size of each operator. If a type has no choice
# of operator, its one entry is under None.
_BLOCK_SIZES: dict[str, dict[str | None, tuple[int, int]]] = {
    _DYNAMIC: {
        "triton": _SMALL,
        "sage2": _SAGE2,
        **dict.fromkeys(("triton_ar", "sage3", "fa4", "magi"), _LARGE),
    },
    "sla_attn": {  # the former name of the type above
        **dict.fromkeys(("sage", "sage2"), _SAGE2),
        **dict.fromkeys(("triton", "triton_ar", "sage3", "fa4", "magi"), _LARGE),
    },
    _GENERAL: {
        "spas_sage2_operator": _SAGE2,
        **{
            f"{name}_operator": _LARGE
            for name in ("sla_triton", "spas_sage3", "spas_fa4", "magi", "flex_block", "flashinfer")
        },
    },
    "spas_sage_attn2": {None: _SAGE2},
    "spas_sage_attn3": {None: _LARGE},
    "spas_flash_attn4": {None: _LARGE},
}
_TYPE_KEYS = ("self_attn_1_type", "attn_type")  # Wan's, and the other models'
_GENERAL_KEYS = ("sparse_mask_generator", "sparse_operator", "sparse_setting", "operator_setting")
_RATIO, _DEFAULT_RATIO = "sparsity_ratio", 0.8

SOL_SECTION = "sol_attn_setting"
SECTIONS = (SOL_SECTION, *(f"{kind}_setting" for kind in _BLOCK_SIZES))
KEYS = (*SECTIONS, *_TYPE_KEYS, *_GENERAL_KEYS, _RATIO, "operator", "sparse_mode")  # all we read


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = {} if config.get(name) is None else config[name]
    if not isinstance(section, Mapping):
        raise ArgumentError(f"{name} must be a dict or JSON object, got {section!r}")
    return section


def _check_keys(section: Mapping[str, Any], *known: str) -> None:
    for key in section:
        if key not in known:
            raise ArgumentError(
                f"unknown key {key!r} in LightX2V's SLA setting, which has {', '.join(known)}. "
                "Pass our own keys to from_config as keywords."
            )


def _sla_setting(kind: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the section of one of the `_BLOCK_SIZES` types, so as to choose the same blocks."""
    sizes, operator = _BLOCK_SIZES[kind], None

    def choice(key: str, default: str | None, *choices: str | None) -> str:
        return parsed(key, section.get(key, default), one_of(*choices))

    if kind == _GENERAL:
        _check_keys(section, *_GENERAL_KEYS)
        choice("sparse_mask_generator", None, "sla_mask_generator")
        operator = choice("sparse_operator", None, *sizes)
        section = _section(section, "sparse_setting")
        _check_keys(section, _RATIO)
    elif None in sizes:
        _check_keys(section, _RATIO, "sparse_mode", "per_block_mean")  # the last is for quantising
        choice("sparse_mode", "sla_mode", "sla_mode")
    else:
        _check_keys(section, _RATIO, "operator", "per_block_mean")
        operator = choice("operator", "triton", *sizes)
    return {
        "method": "sla",
        # Not tidied: 1 - 0.8 is just under 0.2, and often gives LightX2V one block fewer.
        "keep": 1 - parsed(_RATIO, section.get(_RATIO, _DEFAULT_RATIO), sparsity_of),
        "keep_rounding": "down",
        "block_size": sizes[operator],
        "exact_text": False,
    }


def setting_in(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the setting in a whole config or an SLA section; None if `config` is neither."""
    type_key = next((key for key in _TYPE_KEYS if key in config), None)
    kind = str(spelt(config[type_key])) if type_key else None
    if SOL_SECTION in config:
        if kind in _BLOCK_SIZES:
            warn_once(
                f"{type_key} is {kind!r}, but the config's {SOL_SECTION} is read instead; "
                "remove that to use SLA"
            )
        return _section(config, SOL_SECTION)
    if kind is None:
        kinds = [kind for kind in _BLOCK_SIZES if f"{kind}_setting" in config]
        if not kinds:
            return _sla_setting(_DYNAMIC, config) if _RATIO in config else None
        if len(kinds) > 1:
            raise ArgumentError(f"the config has settings for {kinds}; choose one with attn_type")
        kind = kinds[0]
    if kind not in _BLOCK_SIZES:
        raise ArgumentError(
            f"this LightX2V config has no {SOL_SECTION}, and its {type_key} is {kind!r}, which is "
            f"not SLA. Add that section, or use one of {', '.join(_BLOCK_SIZES)}."
        )
    return _sla_setting(kind, _section(config, f"{kind}_setting"))
