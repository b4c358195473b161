"""What a rank needs from the notebook before it runs a call, and what it says of its names afterwards."""

from collections.abc import Hashable
from dataclasses import field
from typing import NamedTuple

import torch

from nbkit.group.protocol.payload import Payload
from nbkit.group.protocol.records import Record

PREDEFINED = frozenset({"rank", "world_size", "device"})


class ModuleEdit(NamedTuple):
    """A field that the notebook has set in one of the user's modules, or in the class ``owner`` there."""

    number: int
    module: str
    owner: str
    path: tuple[Hashable, ...]
    """Empty if the module is new or was reloaded, which undoes earlier edits."""
    pickled: bytes | None
    """None if the field was deleted."""


class EnvironmentChanges(Record):
    """What has changed in the kernel's environment. None stands for no change."""

    directory: str | None
    path: list[str] | None
    reloads: list[tuple[str, bool]]
    """Module names, each with whether ``%autoreload`` did it, which also updates existing objects."""
    variables: dict[str, str | None]
    """Environment variables that were set, or with None removed."""
    dtype: torch.dtype | None
    log_format: tuple[int, str | None] | None
    """The root logger's level and format."""
    autoreload: tuple[bool, list[str]] | None
    """Whether ``%autoreload`` watches all modules, and the names that it skips."""
    editions: dict[str, int]
    """The classes that were edited, with a hash of their new code."""
    library_settings: dict[str, dict[str, bytes]]
    """Pickled settings of matplotlib, pandas, numpy and OmegaConf, by library and name."""
    module_edits: list[ModuleEdit]


class Stamp(NamedTuple):
    """Identifies the notebook object that a rank's copy was made from, and its digest at that time."""

    notebook: int
    number: int
    digest: bytes


class Contents(Record):
    """All that a rank has of the notebook, once it has gone back to a snapshot."""

    stamps: dict[str, Stamp]
    links: list[int]


class Receipt(Record):
    """A rank's report of the names that a call assigned or dropped, and of deltas that it did not load."""

    taken: list[str]
    dropped: list[str]
    dead_links: list[int]
    lost_definitions: list[int] = field(default_factory=list)
    last_loss: int = 0
    anew: Contents | None = None


class NamespaceDelta(Record):
    """What one rank lacks of the notebook. It builds on earlier deltas, up to the ``last_loss`` reported."""

    notebook: int
    last_loss: int
    changes: list[EnvironmentChanges]
    sources: dict[str, tuple[str, list[str]]]
    """File name -> the label and lines of a notebook cell."""
    submodules: list[str]
    forget: list[str]
    edited: list[str]
    """Names that are sent again because their object changed in place."""
    variables: Payload | None = None
    """Changed definitions, values by name, and the linkable objects within them by token."""
    if_lost: Receipt | None = None
    """What to report if ``variables`` is not loaded."""
    retired: list[int] = field(default_factory=list)
    """The tokens of the tensors, modules and optimizers that have died in the notebook."""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """A stamp for each of the ``variables``."""
    pulled: list[str] = field(default_factory=list)
    """Names that the notebook has bound to a copy that it pulled. The rank's value becomes its own."""
