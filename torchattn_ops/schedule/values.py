"""Parse the values of a setting, as people type them and programs save them."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchattn_ops.core.errors import ArgumentError
from torchattn_ops.ops.sparse.spec import BLOCK_SIDES

# Values by layer, as (first layer, last layer, value). A negative layer counts from the end.
ByLayer = tuple[tuple[int, int, Any], ...]

EVERY_LAYER = (0, -1)  # the range of the fallback value, which comes last in a `ByLayer`
DEFAULT = "default"  # that range's key in a setting
_MAX_LAYER = 9999
_RANGE = re.compile(r"(-?[^-]+)(?:-\s*(-?[^-]+))?")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")


class _Expected(Exception):
    """Raised by a parser for a bad value. Its text says what a good one looks like."""


def parsed(key: str, value: Any, parse: Callable[[Any], Any]) -> Any:
    """Parse a key's value. For a bad one, the error names both."""
    try:
        return parse(value)
    except _Expected as expected:
        raise ArgumentError(f"{key} must be {expected}, got {value!r}") from None


def spelt(value: Any) -> Any:
    """Strip and lower a string, and convert it to the number, boolean or None that it spells."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if _NUMBER.fullmatch(text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text, text)


def number_of(value: Any, expected: str = "a finite number, 0 or more, such as 1.5") -> float:
    value = spelt(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise _Expected(expected)


def count_of(value: Any, expected: str = "a whole number, 0 or more") -> int:
    number = number_of(value, expected)
    # "1.000" is a thousand in much of the world.
    grouped = isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.\d{3}\s*", value)
    if not number.is_integer() or number >= 2**53 or grouped:
        raise _Expected(expected)
    return int(number)


def steps_of(value: Any) -> int | float:
    expected = 'a whole number, 0 or more, or a share of the run below 1, such as 0.2 or "20%"'
    if isinstance(value, str) and value.strip().endswith("%"):
        if (share := number_of(value.strip()[:-1], expected) / 100) >= 1:
            raise _Expected(expected)
        return share or 0
    number = number_of(value, expected)
    return number if 0 < number < 1 else count_of(value, expected)


def optional_count(value: Any) -> int | None:
    if spelt(value) in (None, "none", ""):
        return None
    return count_of(value, "null or a whole number, 0 or more")


def flag_of(value: Any) -> bool:
    value = spelt(value)
    if value not in (0, 1, "yes", "no", "on", "off"):
        raise _Expected("true or false")
    return value in (1, "yes", "on")


def one_of(*choices: Any, null: Any = None) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        value = null if spelt(value) is None else spelt(value)
        if isinstance(value, bool) or value not in choices:
            raise _Expected(f"one of {choices}")
        return choices[choices.index(value)]

    return parse


def optional_positive(value: Any) -> int | None:
    expected = "null or a whole number, 1 or more"
    if spelt(value) in (None, "none", ""):
        return None
    if count := count_of(value, expected):
        return count
    raise _Expected(expected)


def share_of(value: Any) -> float | None:
    expected = "null, or a share above 0 and at most 1, such as 0.2"
    if spelt(value) in (None, "none", ""):
        return None
    if 0 < (share := number_of(value, expected)) <= 1:
        return share
    raise _Expected(expected)


def sparsity_of(value: Any) -> float:
    expected = "a share from 0 to below 1, such as 0.85"
    if (share := number_of(value, expected)) < 1:
        return share
    raise _Expected(expected)


def block_size_of(value: Any) -> tuple[int, ...]:
    sides = re.split("[,x]", value.lower().strip("[]() ")) if isinstance(value, str) else value
    if isinstance(sides, (list, tuple)) and len(sides) == 2:
        with contextlib.suppress(_Expected):
            return tuple(map(one_of(*BLOCK_SIDES), sides))
    raise _Expected("[queries, keys], each 64 or 128")


def _layer(value: Any, expected: str) -> int:
    number = spelt(value)
    is_negative = isinstance(number, numbers.Real) and number < 0
    size = count_of(-number if is_negative else value, expected)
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


def layers_of(value: Any) -> tuple[int, ...]:
    expected = (
        f"layer numbers up to {_MAX_LAYER}, or negative ones that count from the end, as a list "
        'or as rising ranges of one sign such as "0-1,38,-3--1"'
    )
    if isinstance(value, (str, type(None))) and spelt(value) in (None, "none"):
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


def by_layer(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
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
            for pair in ([EVERY_LAYER] if spelt(key) == DEFAULT else _ranges(key, expected))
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
