"""Writing a snapshot as an ordinary checkpoint, from its images alone."""

from typing import Any

import torch

from nbkit import storage
from nbkit.errors import CheckpointError
from nbkit.group.protocol.image import Image, MappedImage
from nbkit.group.snapshot.header import SnapshotHeader, read_header
from nbkit.group.snapshot.states import SavedTensor
from nbkit.tensors import parse_dtype
from nbkit.tensors.checksum import fingerprint
from nbkit.training.checkpoint import folder
from nbkit.training.checkpoint.assembly import joined_shares, outline_of
from nbkit.training.checkpoint.save import RANDOM_STATE
from nbkit.training.checkpoint.values import encode, rename_tensors


def write_checkpoint(path: storage.PathLike, images: list[Image]) -> list[str]:
    """Write what ``save_checkpoint`` would have on all ranks. Returns what it had to leave out."""
    from nbkit.training.checkpoint.tensor_io import TensorWriter

    path, data = folder.normalized(path), folder.new_data_name()
    if storage.exists(path) and not storage.is_dir(path):
        raise CheckpointError(f"{path} is a file, but a checkpoint is a folder. Choose another path.")
    headers = [read_header(each)[0] for each in images]
    tensors, entries = _Merger(headers, list(map(MappedImage, images))).merged()
    try:
        with storage.explaining_no_room(path):
            checksums = {
                (name := f"rank-{rank}.json"): folder.write_json(storage.join(path, data, name), own)
                for rank, own in enumerate(entries)
            }
            writer = TensorWriter(storage.join(path, data), tensors, rank=0)
            index = writer.finish([writer.write(writer.divide([writer.propose()])[0])])
            checksums["index.json"] = folder.write_json(storage.join(path, data, "index.json"), index)
            files = {piece["file"] for entry in index.values() for piece in entry["pieces"]}
            by_rank = [
                name for name, first in entries[0].items() if any(own[name] != first for own in entries)
            ]
            saved_at = folder.time_of_save(path, after_series=False)
            folder.commit(path, data, len(images), files, checksums, by_rank, saved_at)
    except BaseException:
        folder.discard(path, data)
        raise
    wanted = (each for header in headers for each in header.objects if each.entries or each.problem)
    return sorted({each.label for each in wanted if each.names[0] not in entries[0]})


class _Merger:
    """Puts shards together, and gives a tensor that differs by rank a key of its own."""

    def __init__(self, headers: list[SnapshotHeader], images: list[MappedImage]) -> None:
        self._headers, self._images = headers, images
        self._saved = [
            {k: t for each in header.objects for k, t in each.tensors.items()} for header in headers
        ]
        self._tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[Any, str] = {}

    def merged(self) -> tuple[dict[str, torch.Tensor], list[dict[str, Any]]]:
        """All tensors by key, and each rank's entries. Only the names that all ranks have are kept."""
        entries = [self._entries_of(rank) for rank in range(len(self._headers))]
        names = [name for name in entries[0] if all(name in own for own in entries)]
        shares = [{name: entry["state"] for name, entry in own.items()} for own in entries]
        for own, header in zip(entries, self._headers, strict=True):
            for name, peers in (item for each in header.objects for item in each.peers.items()):
                if name in names:
                    own[name]["state"] = joined_shares([shares[peer][name] for peer in peers])
        for name in names:
            if "weights" in entries[0][name] and len({repr(outline_of(own[name])) for own in entries}) > 1:
                for own in entries:
                    own[name]["parts"] = True
        return self._tensors, [{name: own[name] for name in names} for own in entries]

    def _entries_of(self, rank: int) -> dict[str, Any]:
        header, plain = self._headers[rank], dict[str, torch.Tensor]()
        values = header.scalars | {RANDOM_STATE: header.random}
        entries = {
            name: {"kind": "value", "state": encode(each, name, plain)} for name, each in values.items()
        }
        entries |= {name: entry for each in header.objects for name, entry in each.entries.items()}
        keys = {key: self._stored(key, tensor, rank) for key, tensor in plain.items()}
        for key, saved in self._saved[rank].items():
            holders = saved.holders or (rank,)
            if (key, holders) not in self._keys:
                self._keys[key, holders] = self._stored(key, self._whole(key, saved, holders), rank)
            keys[key] = self._keys[key, holders]
        return {name: each | {"state": rename_tensors(each["state"], keys)} for name, each in entries.items()}

    def _stored(self, key: str, tensor: torch.Tensor, rank: int) -> str:
        free = f"{key}@rank{rank}" if key in self._tensors else key
        chosen = self._keys.setdefault((key, fingerprint(tensor, threads=True)), free)
        self._tensors.setdefault(chosen, tensor)
        return chosen

    def _whole(self, key: str, saved: SavedTensor, holders: tuple[int, ...]) -> torch.Tensor:
        if len(holders) == len(saved.pieces) == 1:
            return saved.view(saved.pieces[0], self._images[holders[0]])
        whole = torch.zeros(saved.shape, dtype=parse_dtype(saved.dtype), device="cpu")
        for holder in holders:
            if key in self._saved[holder]:
                self._saved[holder][key].read_into(whole, self._images[holder])
        return whole
