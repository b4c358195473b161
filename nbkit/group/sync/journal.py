"""Keeping the notebook's edits from a paused run: a visit sees them, and the run goes on without them.

What a visit's delta writes is recorded. It is undone when the run goes on, and done again before the next
job, so the kernel can count on the rank having it.
"""

from collections.abc import Callable
from typing import Any, Protocol

ABSENT = object()


class Edit(Protocol):
    """One write. Each method returns False if the edit has been overtaken, and is to be forgotten."""

    def undo(self) -> bool: ...
    def redo(self) -> bool: ...


class Write:
    """A write to one place. ``put`` is given ``ABSENT`` to empty it."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object], new: Any) -> None:
        self._get, self._put, self._old, self._new = get, put, get(), new

    def undo(self) -> bool:
        if self._get() is self._new:
            self._put(self._old)
        return self._get() is self._old  # or else the visit has put a value of its own there

    def redo(self) -> bool:
        self._old = self._get()
        self._put(self._new)
        return True


class Journal:
    """The edits that visits have brought since the running call began."""

    def __init__(self) -> None:
        self.is_recording = False
        self._edits: list[Edit] = []
        self._is_undone = False

    def record(self, edit: Edit) -> None:
        if self.is_recording:
            self._edits.append(edit)

    def set_item(self, container: Any, key: Any, new: Any) -> None:
        """Set an item of a dict or a list, or with ``ABSENT`` delete it."""

        def put(value: Any) -> None:
            if type(container) is list and key == len(container):
                container.extend([] if value is ABSENT else [value])
            elif value is not ABSENT:
                container[key] = value
            elif get() is not ABSENT:
                del container[key]

        def get() -> Any:
            has_key = key < len(container) if type(container) is list else key in container
            return container[key] if has_key else ABSENT

        self._write(Write(get, put, new))

    def set_attribute(self, owner: Any, name: str, new: Any) -> None:
        """Set an attribute, or with ``ABSENT`` delete it."""

        def put(value: Any) -> None:
            if value is not ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)

        self._write(Write(lambda: getattr(owner, name, ABSENT), put, new))

    def _write(self, write: Write) -> None:
        write.redo()
        self.record(write)

    def undo(self) -> None:
        if not self._is_undone:
            self._edits, self._is_undone = [each for each in reversed(self._edits) if each.undo()][::-1], True

    def redo(self) -> None:
        """Do the edits again. Outside a pause, that is for good."""
        if self._is_undone:
            self._edits, self._is_undone = [each for each in self._edits if each.redo()], False
        if not self.is_recording:
            self.clear()

    def clear(self) -> None:
        self._edits, self._is_undone = [], False
