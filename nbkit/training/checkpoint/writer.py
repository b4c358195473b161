"""The steps of ``torch.distributed.checkpoint.save``, apart, so that writing needs no collective."""

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from nbkit import storage
from nbkit._torch.tensors import url_writer
from nbkit.distributed import get_rank


class TensorWriter:
    """One rank's side of a save. Each plain tensor, and each shard, is written by one rank that has it."""

    def __init__(self, folder: str, tensors: dict[str, torch.Tensor]) -> None:
        self._rank = get_rank()
        is_local = storage.resolve(folder)[0] is None
        # Copying ahead would use CUDA streams from whichever thread writes.
        self._writer = FileSystemWriter(folder, per_thread_copy_ahead=0) if is_local else url_writer(folder)
        self._planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._planner.set_up_planner(dict(tensors), is_coordinator=self._rank == 0)
        self._writer.set_up_storage_writer(self._rank == 0)

    def propose(self) -> Any:
        """What this rank could write."""
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def divide(self, proposals: list[Any]) -> list[Any]:
        """On rank 0: what each rank shall write."""
        plans, self._metadata = self._planner.create_global_plan(proposals)
        return list(self._writer.prepare_global_plan(plans))

    def write(self, plan: Any) -> Any:
        """Write this rank's file, and return where each piece went."""
        return self._writer.write_data(self._planner.finish_plan(plan), self._planner).wait()

    def finish(self, results: list[Any]) -> dict[str, Any]:
        """On rank 0: write torch's index, and return the same as JSON."""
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
