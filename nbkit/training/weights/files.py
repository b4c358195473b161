"""Reading and writing files of weights: safetensors, torch's own, and folders of either with an index.

``open_weights`` finds the files and maps them into memory, so that a rank reads only the parts that it
touches. It runs no code from a file. ``write_state`` writes one file.
"""

import os
import pickle
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nbkit import storage
from nbkit.errors import CheckpointError
from nbkit.training.weights.folders import choose_file, read_index

Source = Mapping[str, Any] | storage.PathLike


def _find_files(path: storage.PathLike) -> dict[str, list[str] | None]:
    """Return the files that a path stands for, each with the keys that an index puts in it, or with None."""
    path = os.fspath(path)
    if not storage.exists(path):
        raise CheckpointError(f"There are no weights at {path}: the path does not exist.")
    if storage.is_dir(path):
        path = storage.join(path, choose_file(path))
    return dict(read_index(path)) if path.endswith(".json") else {path: None}


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read. ``view()`` returns all of it, but only the parts used are read."""

    shape: torch.Size
    dtype: torch.dtype
    view: Callable[[], torch.Tensor]


def open_weights(source: Source, stack: ExitStack) -> dict[str, Any]:
    """Return a source's entries. Each dense tensor is a ``Stored``, valid until ``stack`` closes."""
    if isinstance(source, Mapping):
        return _entries(source, source.__getitem__)
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(
            f"The source must be a state dict, a file or a folder, not a {type(source).__name__}."
        )
    reader = _MappedFiles()
    stack.callback(reader.unmap)
    entries: dict[str, Any] = {}
    for path, keys in _find_files(source).items():
        found = reader.add(path, _local_copy(path, stack))
        if absent := [key for key in keys or () if key not in found]:
            raise CheckpointError(f"{path} lacks {absent[0]}, which its index puts there. Copy both again.")
        entries |= found if keys is None else {key: found[key] for key in keys}
    return entries


def _entries(state: Mapping[str, Any], view: Callable[[str], torch.Tensor]) -> dict[str, Any]:
    return {
        key: Stored(value.shape, value.dtype, partial(view, key)) if _has_dense_values(value) else value
        for key, value in state.items()
    }


def _has_dense_values(value: object) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and not (value.is_meta or value.is_quantized)  # type: ignore[attr-defined]


def _local_copy(path: str, stack: ExitStack) -> str:
    filesystem, inner = storage.resolve(path)
    if filesystem is None:
        return inner
    copy = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="nbkit-")), "weights")
    filesystem.get_file(inner, copy)
    return copy


class _MappedFiles:
    """Maps one file at a time, and remaps often, since pages stay in memory while they are mapped."""

    def __init__(self) -> None:
        self._mapped: tuple[str, Callable[[str], torch.Tensor]] | None = None
        self._touched = self._largest = 0
        self._sizes: dict[tuple[str, str], int] = {}

    def add(self, name: str, path: str) -> dict[str, Any]:
        """Check a file, and return its entries."""
        version = _version(path)
        try:
            keys, get = _map(name, path)
            state = {key: get(key) for key in keys}
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{name} is damaged, or holds objects other than weights, and loading those could run code. "
                "If you trust it, pass the state dict from torch.load(path, weights_only=False)."
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"{name} is damaged, or not a file of weights ({type(error).__name__}: {error})."
            ) from error
        if not _is_mappable(name, path):
            return _entries(state, state.__getitem__)
        sizes = {(path, key): value.nbytes for key, value in state.items() if _has_dense_values(value)}
        self._sizes |= sizes
        self._largest = max([self._largest, *sizes.values()])
        return _entries(state, partial(self._view, name, path, version))

    def unmap(self) -> None:
        self._mapped, self._touched = None, 0

    def _view(self, name: str, path: str, version: object, key: str) -> torch.Tensor:
        size = self._sizes[path, key]
        if self._mapped is None or self._mapped[0] != path or self._touched + size > self._largest:
            self.unmap()
            if _version(path) != version:
                raise OSError(f"{name} changed while it was being read")
            self._mapped = path, _map(name, path)[1]
        self._touched += size
        return self._mapped[1](key)


def _version(path: str) -> object:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _holds_safetensors(name: str, path: str) -> bool:
    with open(path, "rb") as file:  # The format begins with a length of eight bytes, and then JSON.
        return _is_safetensors(name) or file.read(9).endswith(b"{")


def _is_mappable(name: str, path: str) -> bool:
    """Whether a file can be memory-mapped. Only those that torch wrote before version 1.6 cannot."""
    return _holds_safetensors(name, path) or zipfile.is_zipfile(path)


def _map(name: str, path: str) -> tuple[list[str], Callable[[str], Any]]:
    """A file's keys, and a function that gives the value of each."""
    if _holds_safetensors(name, path):
        from safetensors import safe_open

        file: Any = safe_open(path, "pt")
        return file.keys(), file.get_tensor
    state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, Mapping):
        raise TypeError(f"it holds a {type(state).__name__}")
    return list(state), state.__getitem__


def _is_safetensors(path: storage.PathLike) -> bool:
    return os.fspath(path).lower().endswith(".safetensors")


def write_state(state: Any, path: storage.PathLike, advice: str) -> None:
    """Write a state dict atomically, in the format that the path's suffix names.

    ``advice`` ends the error that is raised if a safetensors file cannot hold this state.
    """
    if not _is_safetensors(path):
        with storage.atomic_write(path) as file:
            torch.save(state, file)
        return
    from safetensors.torch import save_file

    tensors = _unshared_tensors(state, advice)
    with storage.atomic_write(path) as file:
        mode = os.stat(file.name).st_mode
        save_file(tensors, file.name, metadata={"format": "pt"})  # the mark that transformers looks for
        os.chmod(file.name, mode)  # the library makes a new file, which only its owner could read


def _unshared_tensors(state: Any, advice: str) -> dict[str, torch.Tensor]:
    """Return tensors that share no memory, as safetensors requires. A tied weight is copied for each name."""
    tensors, seen = {}, set()
    for key, value in state.items() if isinstance(state, Mapping) else [("this state", state)]:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not is_dense or value is state:
            kind = (
                "sparse tensor" if isinstance(value, torch.Tensor) and not is_dense else type(value).__name__
            )
            raise CheckpointError(
                f"A safetensors file holds only dense tensors by name, but {key} is a {kind}. {advice}."
            )
        address = value.untyped_storage().data_ptr()
        tensors[str(key)] = (value.clone() if address in seen else value).contiguous()
        seen.add(address)
    return tensors
