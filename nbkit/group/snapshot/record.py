"""``Snapshot``, the handle that users hold."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from nbkit.display import format_bytes

SnapshotKey = tuple[int, int]
"""The identity of the index that a snapshot was taken for, and a number that counts up."""

TRIALS_MODEL = "(the trial's model)"
"""In ``Snapshot.skipped``, it stands for weights that a sweep's function trained and no variable holds."""


class SnapshotFacts(NamedTuple):
    """What nbkit knows of a snapshot. Most of it is from the ranks' ``SnapshotPart`` messages."""

    is_users: bool
    files: Mapping[tuple[str, int], int]
    run: int
    is_finite: bool
    is_split: bool
    devices: list[str]
    names: frozenset[str]
    loaders: list[str]
    left_apart: frozenset[tuple[str, str]] | None
    """If a fault had left the ranks apart, the counters and flags that differed."""


@dataclass(frozen=True, repr=False)
class Snapshot:
    """Every rank's variables and random states at one moment. ``Group.snapshot`` makes one."""

    name: str = field(compare=False)
    nbytes: int
    """The host memory that it holds, over all ranks. Snapshots share what has not changed between them."""
    skipped: Mapping[str, str] = field(compare=False)
    """What could not be kept, by its name or path, with the reason."""
    step: int
    """The steps that the optimizer in training had taken. Without one, backward passes or a loop's items."""
    _key: SnapshotKey
    _facts: SnapshotFacts = field(compare=False)
    _saver: ClassVar[Callable[["Snapshot", str | os.PathLike[str]], None]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a checkpoint, for ``load_checkpoint``. The ranks play no part, and may be busy or dead.

        The checkpoint has the training objects under their variables' names, and the variables that hold a
        number, a flag or a string. In a name such as ``trainer.model``, the dot becomes an underscore.

        Args:
            path: The checkpoint's folder or URL.

        Raises:
            GroupError: The snapshot was deleted, or its group was closed.
        """
        Snapshot._saver(self, path)

    def __repr__(self) -> str:
        skipped = f", without {', '.join(self.skipped)}" if self.skipped else ""
        return f"<Snapshot {self.name!r} at step {self.step}, {format_bytes(self.nbytes)}{skipped}>"

    def __deepcopy__(self, _: object) -> Self:
        return self  # it never changes, and a daemon copies its state for each call
