"""Which of the files in a folder are its weights.

Times do not survive a copy. So a save beside other weights leaves a note with their checksums, and a load
passes over those for as long as they are unchanged. The checksums are of samples, and can miss a change to
one layer. So the note has times too, which count for as long as the saved file's own time is the noted one.
"""

import json
import os
import posixpath
import zlib
from contextlib import suppress

from nbkit import storage
from nbkit.errors import CheckpointError

NOTE = "nbkit-replaced-weights.json"
# These are the file endings to look for, best first. A .bin file must be named like a model, since libraries
# put other pickles beside one.
_ENDINGS = (".safetensors.index.json", ".safetensors", ".bin.index.json", "model.bin", ".pt", ".pth")
_INDEX = ".index.json"
_SAMPLES, _SAMPLE_BYTES = 8, 4096


def choose_file(folder: str) -> str:
    """Return the name of the file or index that a folder stands for."""
    names = storage.listdir(folder)
    if "nbkit-checkpoint.json" in names:
        raise CheckpointError(f"{folder} is a checkpoint. Use nbkit.load_checkpoint(path, model=model).")
    saved = None
    if NOTE in names:
        saved, names = _not_replaced(folder, names)
    for ending in _ENDINGS:
        if saved and ending == ".pt" and not saved.endswith(_ENDINGS):
            return saved  # such as a .ckpt, which is not looked for without a note
        if len(found := [name for name in names if name.endswith(ending)]) == 1:
            # transformers can leave either of these two behind when it writes the other.
            twins = [name for name in (found[0].removesuffix(_INDEX), found[0]) if name in names]
            return (
                max(twins, key=lambda name: storage.modified_at(storage.join(folder, name)))
                if twins[1:]
                else found[0]
            )
        if found:
            raise CheckpointError(
                f"{folder} has {', '.join(found[:3])}{' and more' * bool(found[3:])}, and no one index that "
                "says which belong together. Pass the path of one of them."
            )
    raise CheckpointError(f"There are no weights at {folder}: it has no safetensors file, and no index.")


def read_index(path: str) -> dict[str, list[str]]:
    """Return the keys that an index puts in each file, by the file's path."""
    by_file: dict[str, list[str]] = {}
    try:
        with storage.open_file(path) as file:
            for key, name in json.load(file)["weight_map"].items():
                if posixpath.isabs(name) or ".." in name.split("/") or "://" in name:
                    raise ValueError(f"{name!r} is outside its folder")
                by_file.setdefault(storage.join(posixpath.dirname(path), name), []).append(key)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{path} is not an index of weights ({type(error).__name__}: {error}). Copy it again."
        ) from error
    for name in by_file:
        if not storage.exists(name):
            raise CheckpointError(f"{path} names {name}, which is missing. Copy the folder again.")
    return by_file


def note_newest(path: storage.PathLike) -> None:
    """Have the folder of a file that was just saved stand for that file, and not for others in it."""
    folder, name = posixpath.split(os.fspath(path))
    try:
        names = storage.listdir(folder := folder or ".")
    except PermissionError:  # A folder that cannot be listed cannot be loaded from either.
        return
    others = [other for other in names if other != name and other.endswith(_ENDINGS)]
    if others or NOTE in names:
        note = {
            "saved": name,
            "replaced": {other: _checksum(folder, other) for other in others},
            "times": {each: _time(folder, each) for each in (name, *others)},
        }
        with storage.atomic_write(storage.join(folder, NOTE), "w") as file:
            json.dump(note, file, indent=1)


def _not_replaced(folder: str, names: list[str]) -> tuple[str | None, list[str]]:
    """Return the file that the folder's note was written for, and the names that it has not replaced."""
    try:
        with storage.open_file(path := storage.join(folder, NOTE)) as file:
            note = json.load(file)
        saved, replaced = note["saved"], dict(note["replaced"])
        times = {name: float(time) for name, time in dict(note.get("times", {})).items() if time}
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged. Pass the path of the file that you want.") from error
    if saved not in names:
        return None, names
    if times.get(saved) == _time(folder, saved):
        for name in times.keys() & replaced.keys():
            if _time(folder, name) > times[name]:
                del replaced[name]
    return saved, [
        name for name in names if name not in replaced or replaced[name] != _checksum(folder, name)
    ]


def _time(folder: str, name: str) -> float:
    """Return when a file was written, or 0 if that is not known."""
    with suppress(OSError):
        return storage.modified_at(storage.join(folder, name))
    return 0.0


def _checksum(folder: str, name: str) -> int:
    """Return a checksum of samples from a file, and from the files that it names if it is an index."""
    paths, checksum = [storage.join(folder, name)], 0
    with suppress(OSError, CheckpointError):  # it may be damaged, a folder, or deleted just now
        for path in [*paths, *(read_index(paths[0]) if name.endswith(_INDEX) else ())]:
            checksum = zlib.crc32(b"".join(_samples(path)), checksum)
    return checksum


def _samples(path: str) -> list[bytes]:
    filesystem, inner = storage.resolve(path)
    size = os.path.getsize(inner) if filesystem is None else filesystem.size(inner)
    starts = [max(size - _SAMPLE_BYTES, 0) * sample // _SAMPLES for sample in range(_SAMPLES + 1)]
    if filesystem is not None:  # An open file would read far ahead from each sample.
        ends = [min(start + _SAMPLE_BYTES, size) for start in starts]
        return list(filesystem.cat_ranges([inner] * len(starts), starts, ends, on_error="raise"))
    with open(inner, "rb") as file:
        return [os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts]
