"""The undo that every integration returns."""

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
        """Set `mapping[key]` until `undo`, which leaves a later value from someone else alone."""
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
        """`set_item` for a class, whose attributes are no mapping that can be written."""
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

    @property
    def active(self) -> bool:
        """Whether the changes are still in force."""
        return bool(self._undo_steps)

    def undo(self) -> None:
        """Take the changes back. A second call does nothing."""
        while self._undo_steps:
            self._undo_steps.pop()()

    def __enter__(self: _H) -> _H:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
