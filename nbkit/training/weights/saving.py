"""Writing a model's weights as one file of whole tensors."""

import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from nbkit import storage
from nbkit.distributed import all_gather, get_rank
from nbkit.distributed.collectives import group_size
from nbkit.errors import CheckpointError
from nbkit.parallel import ModelState, as_module
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.dtypes import to_full
from nbkit.tensors.shards import holders
from nbkit.training.agreement import require_all_ranks, together
from nbkit.training.weights.files import write_state
from nbkit.training.weights.folders import note_newest

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def save_weights(model: nn.Module, path: storage.PathLike, *, trainable_only: bool = False) -> None:
    """Write a model's whole weights to one file, atomically, under keys that the plain model loads.

    All ranks must call it, and the file is there when it returns. Only rank 0 holds the whole model
    meanwhile.

    Args:
        model: The model, which may be wrapped or sharded.
        path: The file. Its suffix chooses the format: ".safetensors", or ".pt", ".pth", ".bin" or ".ckpt" for
            ``torch.save``.
        trainable_only: Leave out frozen parameters, but keep the buffers that training may have changed.

    Raises:
        ValueError: The path has another suffix.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> model.weight.requires_grad = False
        >>> save_weights(model, "memory://docs/bias.pt", trainable_only=True)
        >>> list(torch.load(storage.open_file("memory://docs/bias.pt")))
        ['bias']
    """
    state = ModelState(model).read()
    storage.resolve(path)
    if not os.fspath(path).lower().endswith(_SUFFIXES):
        raise ValueError(f"The name {os.fspath(path)!r} gives no format. End it in {', '.join(_SUFFIXES)}.")
    if trainable_only:
        state = _trained(model, state)
    require_all_ranks("save_weights", None)
    action = f"save {path}"
    plans = together(all_gather, action, lambda: _plan(state, path))
    owners = _owners(plans, trainable_only)
    kept, checksums = _gather(state, {key for key in state if owners[key] == get_rank()})
    _check_alike(all_gather(checksums))
    if any(owners.values()):
        parts: list[Any] | None = [None] * group_size() if get_rank() == 0 else None
        dist.gather_object(kept if get_rank() else {}, parts, dst=0)
        for part in parts or ():
            kept |= part

    def write() -> None:
        write_state(kept, path, "Use a name that ends in .pt")
        if not trainable_only:
            note_newest(path)

    together(all_gather, action, lambda: None if get_rank() else write())


def _trained(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """The trainable parameters and the buffers. Only a batch norm can tell that it has never changed."""
    norms = [each for each in as_module(model).modules() if isinstance(each, _BATCH_NORMS)]
    counts = {norm: norm.num_batches_tracked for norm in norms}
    unused = [norm for norm, count in counts.items() if count is not None and not (count.is_meta or count)]
    unchanged = {id(buffer) for norm in unused for buffer in norm.buffers(recurse=False)}
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
        and (value.requires_grad if isinstance(value, nn.Parameter) else id(value) not in unchanged)
    }


class _SavePlan(NamedTuple):
    """What a rank was asked to save."""

    path: str
    keys: list[str]
    has_parameters: bool


def _plan(state: dict[str, Any], path: storage.PathLike) -> _SavePlan:
    if empty := [key for key, value in state.items() if isinstance(value, torch.Tensor) and value.is_meta]:
        raise CheckpointError(f"{empty[0]} is on the meta device, so it has no values to save.")
    return _SavePlan(os.fspath(path), list(state), any(isinstance(v, nn.Parameter) for v in state.values()))


def _owners(plans: list[_SavePlan], trainable_only: bool) -> dict[str, int]:
    """The first rank that has each key. A pipeline's stages have different ones."""
    for rank, plan in enumerate(plans):
        if plan.path != plans[0].path:
            raise CheckpointError(
                f"Rank 0 would save to {plans[0].path} and rank {rank} to {plan.path}. Give all one path."
            )
    owners = {key: rank for rank, plan in reversed(list(enumerate(plans))) for key in plan.keys}
    if trainable_only and not any(plan.has_parameters for plan in plans):
        raise CheckpointError("All of the model's parameters are frozen, so trainable_only leaves nothing.")
    return owners


def _gather(state: dict[str, Any], wanted: set[str]) -> tuple[dict[str, Any], dict[str, object]]:
    """The wanted entries, whole and on the CPU, and checksums of the parameters that may differ by rank."""
    kept = {key: value for key, value in state.items() if key in wanted}
    checksums: dict[str, object] = {}
    names: dict[torch.Tensor, list[str]] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            names.setdefault(value, []).append(key)
    for tensor, keys in names.items():
        whole = to_full(tensor.detach())
        if isinstance(tensor, nn.Parameter) and max(len(holders(tensor)), 1) < group_size():
            checksums |= dict.fromkeys(keys, fingerprint(whole))
        if own := [key for key in keys if key in wanted]:
            # torch.save writes all of the memory behind a view, such as the padding of a gather.
            is_view = whole.layout == torch.strided and whole.untyped_storage().nbytes() != whole.nbytes
            kept |= dict.fromkeys(own, whole.to("cpu", copy=is_view))
    return kept, checksums


def _check_alike(by_rank: list[dict[str, object]]) -> None:
    first: dict[str, int] = {}
    for rank, checksums in enumerate(by_rank):
        for key, checksum in checksums.items():
            if by_rank[first.setdefault(key, rank)][key] != checksum:
                raise CheckpointError(
                    f"{key} differs between ranks {first[key]} and {rank}, and a file can hold only one. Use "
                    "save_checkpoint, or give each rank's layers names of their own."
                )
