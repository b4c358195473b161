"""A checkpoint's folder. The manifest names one data folder, and replacing the manifest is the commit.

::

    nbkit-checkpoint.json       the version, the data folder, and the size of each file in it
    data-<id>/
        __<rank>_0.distcp       tensors, written by torch.distributed.checkpoint
        .metadata               its index, for torch's tools; a pickle, which nbkit never reads
        index.json              where each piece of each tensor is
        rank-<rank>.json        all else that this rank saved
"""

import json
import os
import re
import time
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from nbkit import storage
from nbkit.errors import CheckpointError

VERSION = 1
MANIFEST = "nbkit-checkpoint.json"
COUNTER_WORDS = ("epoch", "step", "iter")
COUNTER = re.compile(rf"({'|'.join(COUNTER_WORDS)})[a-z]*[=_-]?(\d+)", re.IGNORECASE)
"""Matches a counter in a checkpoint's name, such as ``step-100``. The groups are the word and the number."""
_DATA = re.compile(r"data-[0-9a-f]{12}")


class NewerFormatError(CheckpointError):
    """The checkpoint may well be sound, but a later nbkit wrote it."""


@dataclass(frozen=True)
class Manifest:
    """The file that names the data folder, and has the sizes and checksums that reveal damage."""

    version: int
    data: str
    world_size: int
    saved_at: float
    sizes: dict[str, int]
    checksums: dict[str, int]
    by_rank: list[str]
    """The names whose state was not the same on all ranks."""


def normalized(path: storage.PathLike) -> str:
    """Make a local path absolute, so that a change of directory cannot redirect a background save."""
    filesystem, inner = storage.resolve(path)
    return os.path.abspath(inner) if filesystem is None else os.fspath(path).rstrip("/")


def new_data_name() -> str:
    return f"data-{uuid.uuid4().hex[:12]}"


def file_size(path: str) -> int:
    filesystem, inner = storage.resolve(path)
    return os.path.getsize(inner) if filesystem is None else int(filesystem.size(inner))


def write_json(path: str, value: Any) -> int:
    """Write a file, and return its checksum."""
    content = json.dumps(value, separators=(",", ":")).encode()
    with storage.atomic_write(path) as file:
        file.write(content)
    return zlib.crc32(content)


def commit(
    path: str,
    data: str,
    world_size: int,
    files: set[str],
    checksums: dict[str, int],
    by_rank: list[str],
    saved_at: float,
) -> None:
    """Make ``data`` the checkpoint at ``path``, and delete what earlier saves left there."""
    sizes = {name: file_size(storage.join(path, data, name)) for name in sorted({*files, *checksums})}
    manifest = Manifest(VERSION, data, world_size, saved_at, sizes, checksums, by_rank)
    with storage.atomic_write(storage.join(path, MANIFEST), "w") as file:
        json.dump(asdict(manifest), file, indent=1)
    _sweep(path, but=data)


def _sweep(path: str, but: str | None = None) -> None:
    # What cannot be deleted now costs only space, and the next save tries again.
    with suppress(OSError):
        for name in storage.listdir(path):
            if name != but and (_DATA.fullmatch(name) or name.startswith(f".{MANIFEST}.")):
                storage.remove(storage.join(path, name))


def discard(path: str, data: str) -> None:
    """Delete the data of a save that failed, unless it got as far as the commit."""
    with suppress(OSError):
        if storage.exists(storage.join(path, MANIFEST)):
            with storage.open_file(storage.join(path, MANIFEST)) as file:
                if data.encode() in file.read():
                    return
        storage.remove(storage.join(path, data))
        if not storage.listdir(path):
            storage.remove(path)


def series_pattern(path: str) -> re.Pattern[str]:
    """Return a pattern for the names of the same run's checkpoints, which differ only in their counters."""
    name = path.rpartition("/")[2]
    if not re.search(r"\d", name):
        raise ValueError(f"keep= needs a numbered name, such as 'step-100', not {name!r}.")
    # Numbers before the counter, as in seed1-step-100 or run1-100, tell apart runs that share a folder.
    counter = COUNTER.search(name)
    start = (counter or list(re.finditer(r"\d+", name))[-1]).start()
    return re.compile(re.escape(name[:start]) + r"\d+".join(map(re.escape, re.split(r"\d+", name[start:]))))


def _others_in_series(path: str) -> list[tuple[float, str]]:
    """Return the time and path of each other complete checkpoint of this one's series."""
    parent, _, own = path.rpartition("/")
    pattern = series_pattern(path)
    others = []
    for name in storage.listdir(parent or "/"):
        if name != own and pattern.fullmatch(name) and not os.path.islink(sibling := f"{parent}/{name}"):
            with suppress(CheckpointError):
                others.append((Folder(sibling).manifest.saved_at, sibling))
    return others


def time_of_save(path: str, *, after_series: bool) -> float:
    """Return the time for a manifest. ``after_series`` keeps it the latest, even if this clock is behind."""
    with suppress(OSError):
        if after_series:
            return max([time.time(), *(when + 0.001 for when, _ in _others_in_series(path))])
    return time.time()


def keep_last(path: str, count: int) -> None:
    """Delete all but the ``count`` newest checkpoints of this one's series, and no other file."""
    for _, sibling in sorted(_others_in_series(path), reverse=True)[count - 1 :]:
        storage.remove(storage.join(sibling, MANIFEST))
        _sweep(sibling)
        if storage.exists(sibling) and not storage.listdir(sibling):
            storage.remove(sibling)


class Folder:
    """A checkpoint that has a manifest, and all of whose files have their full size."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = os.fspath(path)
        self.manifest = self._read_manifest()
        for name, expected in self.manifest.sizes.items():
            try:
                size = file_size(self.file(name))
            except OSError as error:
                raise self.damaged(f"{self.manifest.data}/{name} is missing") from error
            if size != expected:
                how = "truncated" if size < expected else "too long"
                raise self.damaged(
                    f"{self.manifest.data}/{name} is {how}: it has {size} bytes, not {expected}"
                )

    def file(self, name: str) -> str:
        if "/" in name:
            raise self.damaged(f"it names a file outside its folder, {name!r}")
        return storage.join(self.path, self.manifest.data, name)

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint {self.path} is damaged: {cause}. Copy it again, or load an earlier one."
        )

    def read_json(self, name: str) -> Any:
        if name not in self.manifest.checksums:
            raise self.damaged(f"its manifest does not list {name}")
        with storage.open_file(self.file(name)) as file:
            content = file.read()
        if zlib.crc32(content) != self.manifest.checksums[name]:
            raise self.damaged(f"{name} fails its checksum")
        return json.loads(content)

    def _read_manifest(self) -> Manifest:
        if not storage.exists(self.path):
            raise CheckpointError(f"There is no checkpoint at {self.path}: the path does not exist.")
        if not storage.is_dir(self.path):
            raise CheckpointError(f"{self.path} is a file, not a checkpoint folder. Use torch.load.")
        if not storage.exists(storage.join(self.path, MANIFEST)):
            raise CheckpointError(
                f"There is no checkpoint at {self.path}: it has no {MANIFEST}, so no save there was "
                "completed. If it holds a run's checkpoints, pass nbkit.training.latest_checkpoint(folder)."
            )
        try:
            with storage.open_file(storage.join(self.path, MANIFEST)) as file:
                fields = json.loads(file.read())
            if not isinstance(fields["version"], int | float):
                raise ValueError(f"version is {fields['version']!r}")
            if fields["version"] != VERSION:
                raise NewerFormatError(
                    f"The checkpoint {self.path} has format version {fields['version']!r}, but this nbkit "
                    f"reads version {VERSION}. Upgrade nbkit."
                )
            kinds = {
                "data": str,
                "world_size": int,
                "saved_at": int | float,
                "sizes": dict,
                "checksums": dict,
            }
            for name, kind in (kinds | {"by_rank": list}).items():
                if not isinstance(fields[name], kind):
                    raise ValueError(f"{name} is {fields[name]!r}")
            if not _DATA.fullmatch(fields["data"]):
                raise ValueError(f"data is {fields['data']!r}")
            return Manifest(**{name: fields[name] for name in Manifest.__annotations__})
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(f"{MANIFEST} cannot be read ({type(error).__name__}: {error})") from error
