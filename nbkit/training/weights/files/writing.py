"""Writing a state dict as one file, in the format that its name asks for."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from nbkit import storage
from nbkit.errors import CheckpointError


def is_safetensors(path: storage.PathLike) -> bool:
    return os.fspath(path).lower().endswith(".safetensors")


def write_state(state: Any, path: storage.PathLike, advice: str) -> None:
    """Replace the file atomically. ``advice`` is the next step if the format cannot hold this state."""
    if not is_safetensors(path):
        with storage.atomic_write(path) as file:
            torch.save(state, file)
        return
    from safetensors.torch import save_file

    tensors = _apart(state, advice)
    with storage.atomic_write(path) as file:
        mode = os.stat(file.name).st_mode
        save_file(tensors, file.name, metadata={"format": "pt"})  # the mark that transformers looks for
        os.chmod(file.name, mode)  # the library makes a new file, which only its owner could read


def _apart(state: Any, advice: str) -> dict[str, torch.Tensor]:
    """The tensors, each in memory of its own. A tied weight is thus written under each of its names."""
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
