"""Which files a path to weights stands for."""

import json
import os
import posixpath

from nbkit import storage
from nbkit.errors import CheckpointError

# What to look for in a folder, best first. Libraries put other pickles beside a model, so names count there.
_ENDINGS = (".safetensors.index.json", ".safetensors", ".bin.index.json", "model.bin", ".pt", ".pth")


def find_files(path: storage.PathLike) -> dict[str, list[str] | None]:
    """Each file, with the keys that an index expects in it, or None if there is no index."""
    path = os.fspath(path)
    if not storage.exists(path):
        raise CheckpointError(f"There are no weights at {path}: the path does not exist.")
    if storage.is_dir(path):
        path = storage.join(path, _choose(path))
    return dict(_read_index(path)) if path.endswith(".json") else {path: None}


def _choose(folder: str) -> str:
    names = storage.listdir(folder)
    if "nbkit-checkpoint.json" in names:
        raise CheckpointError(f"{folder} is a checkpoint. Use nbkit.load_checkpoint(path, model=model).")
    for ending in _ENDINGS:
        if len(found := [name for name in names if name.endswith(ending)]) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} has {', '.join(found[:3])}{' and more' * bool(found[3:])}, and no one index that "
                "says which belong together. Pass the path of one of them."
            )
    raise CheckpointError(f"There are no weights at {folder}: it has no safetensors file, and no index.")


def _read_index(path: str) -> dict[str, list[str]]:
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
