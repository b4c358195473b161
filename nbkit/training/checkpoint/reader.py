"""Filling tensors from a checkpoint, however either is sharded. It takes no collective and no pickle."""

import io
import zipfile
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from nbkit import storage
from nbkit.tensors import parse_dtype
from nbkit.training.checkpoint.folder import Folder


def read_tensors(folder: Folder, index: dict[str, Any], targets: dict[str, torch.Tensor]) -> None:
    """Read into each target the pieces that overlap this rank's part of it."""
    targets = {key: target for key, target in targets.items() if target.numel()}
    pieces = {(key, tuple(piece["at"])): piece for key in targets for piece in index[key]["pieces"]}
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(targets), Metadata({key: _describe(index[key]) for key in targets}))
    by_file = defaultdict(list)
    for request in planner.create_local_plan().items:
        piece = pieces[request.storage_index.fqn, tuple(request.storage_index.offset or ())]
        by_file[piece["file"]].append((piece, request))

    for name, wanted in by_file.items():
        with storage.open_file(folder.file(name)) as file:
            for piece, request in sorted(wanted, key=lambda pair: pair[0]["start"]):
                file.seek(piece["start"])
                try:
                    saved = _verified(file.read(piece["length"]))
                except Exception as error:
                    raise folder.damaged(
                        f"{request.storage_index.fqn} in {name} is corrupt ({error})"
                    ) from error
                for dim, (start, length) in enumerate(
                    zip(request.storage_offsets, request.lengths, strict=True)
                ):
                    saved = saved.narrow(dim, start, length)
                planner.resolve_tensor(request).detach().copy_(saved)


def _describe(entry: dict[str, Any]) -> TensorStorageMetadata:
    chunks = [
        ChunkStorageMetadata(torch.Size(piece["at"]), torch.Size(piece["shape"])) for piece in entry["pieces"]
    ]
    return TensorStorageMetadata(
        TensorProperties(parse_dtype(entry["dtype"])), torch.Size(entry["shape"]), chunks
    )


def _verified(content: bytes) -> torch.Tensor:
    # Each piece is a zip archive with checksums, which torch.load does not look at.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())
        if has_checksums and archive.testzip() is not None:
            raise ValueError("it fails its checksum")
    tensor: torch.Tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    return tensor
