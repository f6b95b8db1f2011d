"""Replace functions of a real package, which otherwise stays as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torchattn_ops.adapters.optional import ORIGINALS
from torchattn_ops.integrations.handle import Handle

_replacements: list[Handle] = []


def replace(module: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Or add them. A module that has been through this is left alone."""
    names = vars(module)
    if ORIGINALS in names:
        return
    handle = Handle()
    handle.set_item(names, ORIGINALS, {name: names.get(name) for name in functions})
    for name, function in functions.items():
        handle.set_item(names, name, function)
    _replacements.append(handle)


def undo_point() -> Callable[[], None]:
    """A function that takes back the replacements from now on."""
    earlier = len(_replacements)

    def undo() -> None:
        while len(_replacements) > earlier:
            _replacements.pop().undo()

    return undo
