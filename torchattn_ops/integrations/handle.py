"""`Handle`, which every integration returns so that its changes can be undone."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

_H = TypeVar("_H", bound="Handle")
_ABSENT = object()


class Handle:
    """Changes that stay in force until `undo`, or until a `with` block on the handle ends."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        """Have `undo` call `step`, before the steps that were added earlier."""
        self._undo_steps.append(step)

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        """Set `mapping[key]` until `undo`. A value that other code sets later survives the undo."""
        before = mapping.get(key, _ABSENT)

        def restore() -> None:
            if mapping.get(key, _ABSENT) != value:
                return
            if before is _ABSENT:
                del mapping[key]
            else:
                mapping[key] = before

        mapping[key] = value
        self.on_undo(restore)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class until `undo`, as `set_item` does for a mapping."""
        before = vars(owner).get(name, _ABSENT)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_undo(restore)

    def undo(self) -> None:
        """Take the changes back. A second call does nothing."""
        while self._undo_steps:
            self._undo_steps.pop()()

    def __enter__(self: _H) -> _H:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
