"""Writing and reading a checkpoint's tensors, in the format of ``torch.distributed.checkpoint``.

Saving is split into the steps of torch's ``save``, so that the writing itself needs no collective. Reading
needs no collective either, and does not unpickle torch's index. Import this module only when it is needed,
since torch's package is slow to import.
"""

import io
import zipfile
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)

from nbkit import storage
from nbkit._torch.tensors import url_writer
from nbkit.distributed import get_rank
from nbkit.tensors import parse_dtype
from nbkit.training.checkpoint.folder import Folder


class TensorWriter:
    """One rank's side of a save. Each plain tensor, and each shard, is written by one rank that has it."""

    def __init__(self, folder: str, tensors: dict[str, torch.Tensor], rank: int | None = None) -> None:
        self._rank = get_rank() if rank is None else rank
        is_local = storage.resolve(folder)[0] is None
        # Copying ahead would use CUDA streams from whichever thread writes.
        self._writer = FileSystemWriter(folder, per_thread_copy_ahead=0) if is_local else url_writer(folder)
        self._planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._planner.set_up_planner(dict(tensors), is_coordinator=self._rank == 0)
        self._writer.set_up_storage_writer(self._rank == 0)

    def propose(self) -> Any:
        """Return a plan of all that this rank could write."""
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, proposals: list[Any]) -> list[Any]:
        """On rank 0, turn all ranks' proposals into a plan for each rank, without duplicates."""
        plans, self._metadata = self._planner.create_global_plan(proposals)
        return list(self._writer.prepare_global_plan(plans))

    def write(self, plan: Any) -> Any:
        """Write this rank's file, and return where each piece went."""
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def finish(self, results: list[Any]) -> dict[str, Any]:
        """On rank 0, write torch's index, and return the same information as JSON values."""
        self._writer.finish(self._metadata, results)
        places = {(r.index.fqn, tuple(r.index.offset)): r.storage_data for theirs in results for r in theirs}
        entries: dict[str, Any] = self._metadata.state_dict_metadata
        return {
            key: {
                "shape": list(entry.size),
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "pieces": [
                    {
                        "at": list(chunk.offsets),
                        "shape": list(chunk.sizes),
                        "file": (place := places[key, tuple(chunk.offsets)]).relative_path,
                        "start": place.offset,
                        "length": place.length,
                    }
                    for chunk in entry.chunks
                    if all(chunk.sizes)
                ],
            }
            for key, entry in entries.items()
        }


def read_tensors(folder: Folder, index: dict[str, Any], targets: dict[str, torch.Tensor]) -> None:
    """Fill this rank's part of each target from the saved pieces that overlap it, under any sharding."""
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
