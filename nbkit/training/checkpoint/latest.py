"""Finding the checkpoint to resume from."""

import itertools
import os
import re
import zipfile
from collections.abc import Mapping

from nbkit import storage
from nbkit.errors import CheckpointError
from nbkit.parallel.open_steps import watch_steps
from nbkit.training.checkpoint.folder import (
    COUNTER,
    COUNTER_WORDS,
    MANIFEST,
    Folder,
    NewerFormatError,
    file_size,
)
from nbkit.training.checkpoint.save import finish_background_save

_PLAIN, _NUMBERED, _COUNTED, _LAST = range(4)  # the kinds of name
_SUFFIX = re.compile(r"\.(ckpt|pth|pt)(\.tar)?$")
# This matches hidden and temporary names. A word like "part" before a counter belongs to the run's name, as
# in shapenet-part-step-5.
_UNFINISHED = re.compile(rf"^\.|[._-](tmp|temp|part|partial|incomplete)\b(?!.*({'|'.join(COUNTER_WORDS)}))")
# So does one before the name's first number, as in clip-temp-0.07-100.
_RUNS_WORD = re.compile(r"^([^\d.]+)-(?:temp|part)(?=[-=]\d)")
_NUMBERED_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[=_-]?\d+$", re.IGNORECASE)


def latest_checkpoint(folder: storage.PathLike) -> str | None:
    """Find the newest complete checkpoint in a folder.

    That is the one saved last, by the time in its manifest. A name with a step or an epoch, one like
    "checkpoint-200", or "last" or "latest", goes before one with only some other number, and that before one
    such as "best".

    In a folder with none of nbkit's checkpoints, it looks at ``.ckpt``, ``.pth`` and ``.pt`` files. A copy
    changes their times, so their names decide: "last" or "latest" wins, and then the highest epoch, step or
    other number.

    Args:
        folder: A local path or an fsspec URL.

    Returns:
        The checkpoint's path, or None if there is none or the folder does not exist.

    Raises:
        NotADirectoryError: ``folder`` is a file.

    Examples:
        >>> from nbkit.training import save_checkpoint
        >>> for step in (9, 10):
        ...     save_checkpoint(f"memory://docs/series/step-{step}", step=step)
        >>> latest_checkpoint("memory://docs/series")
        'memory://docs/series/step-10'
    """
    finish_background_save()
    watch_steps()  # A run begins here, so its first save can then tell whether a step is open.
    if not storage.exists(folder):
        return None
    if not storage.is_dir(folder):
        raise NotADirectoryError(
            f"{os.fspath(folder)} is a file. Pass the folder that holds the checkpoints."
        )
    filesystem, inner = storage.resolve(folder)
    base = inner if filesystem is None else os.fspath(folder)
    names = storage.listdir(base)
    if MANIFEST in names:
        return None if _saved_at(base) is None else base
    names = [name for name in names if not _UNFINISHED.search(_RUNS_WORD.sub(r"\1", name))]
    paths = {storage.join(base, name): _progress(name) for name in names}
    folders = {path: progress for path, progress in paths.items() if storage.is_dir(path)}
    by_kind = {
        path: (_COUNTED if _NUMBERED_CHECKPOINT.search(path) else min(progress[0], _COUNTED),)
        for path, progress in folders.items()
    }
    return _newest(by_kind) or _newest({path: paths[path] for path in paths.keys() - folders.keys()})


def _newest(ranks: Mapping[str, tuple[int, ...]]) -> str | None:
    """Return the most recent of the complete checkpoints that have the highest rank."""
    for _, paths in itertools.groupby(sorted(ranks, key=ranks.__getitem__, reverse=True), ranks.__getitem__):
        if complete := [(when, path) for path in paths if (when := _saved_at(path)) is not None]:
            return max(complete)[1]
    return None


def _progress(name: str) -> tuple[int, ...]:
    """Return a sort key for a checkpoint's name, which is greater the further training had come."""
    # Lightning adds -v1 to a name that is taken.
    stem = re.sub(r"-v\d+$", "", _SUFFIX.sub("", name).lower())
    if re.search(r"(^|[._-])(last|latest)$", stem):
        return (_LAST,)
    # Lightning names metrics like loss_epoch=2.31, which is no epoch.
    if counters := dict(COUNTER.findall(re.sub(r"\d+\.\d+", " ", stem)) or COUNTER.findall(stem)):
        return (_COUNTED, *(int(counters[word]) for word in COUNTER_WORDS if word in counters))
    # Neither a loss of 0.25 nor the 50 of resnet50_best counts progress.
    numbers = re.findall(r"(?<![a-z\d])\d+|\d+$", re.sub(r"\d+\.\d+", "", stem))
    return (_NUMBERED, *map(int, numbers)) if numbers else (_PLAIN,)


def _saved_at(path: str) -> float | None:
    """When a checkpoint was saved, or None if this is not a complete one."""
    try:
        if storage.is_dir(path):
            return Folder(path).manifest.saved_at
        if not _SUFFIX.search(path) or file_size(path) == 0:
            return None
        with storage.open_file(path) as file:
            # torch.save writes a zip archive, whose index comes last.
            if file.read(2) == b"PK" and not zipfile.is_zipfile(file):
                return None
        return storage.modified_at(path)
    except NewerFormatError:
        # Passing over it would restart a run from an older step without a word.
        raise
    except (CheckpointError, FileNotFoundError):
        return None
