"""Loading a checkpoint, and exporting it as one file."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from nbkit import storage
from nbkit.distributed import all_gather, get_rank
from nbkit.distributed.collectives import group_size
from nbkit.errors import CheckpointError
from nbkit.runtime.seeds import set_random_state
from nbkit.tensors import parse_dtype
from nbkit.tensors.nested import leaves
from nbkit.tensors.shards import shard_groups
from nbkit.training.checkpoint import objects
from nbkit.training.checkpoint.agreement import alone, roll_call, together
from nbkit.training.checkpoint.folder import Folder
from nbkit.training.checkpoint.save import RANDOM_STATE, finish_background_save
from nbkit.training.checkpoint.values import decode
from nbkit.training.weight_files import write_state


def load_checkpoint(
    path: storage.PathLike, *, restore_rng: bool = True, timeout: float | None = None, **state: Any
) -> dict[str, Any]:
    """Load the named objects in place, and return all the checkpoint's plain values.

    It loads at any world size and under any strategy, or into a plain model, and warns of what could not be
    restored. At the saved world size each rank also gets its random state back, unless ``restore_rng`` is
    false. A ``CheckpointError`` means that nothing was changed. If any of the state is sharded, all ranks
    must call it, within ``timeout`` as for ``save_checkpoint``. Loading runs no code from the checkpoint.

    >>> from nbkit.training import save_checkpoint
    >>> save_checkpoint("memory://docs/saved", model=torch.nn.Linear(2, 2), step=10)
    >>> load_checkpoint("memory://docs/saved", model=torch.nn.Linear(2, 2))
    {'step': 10}
    """
    if path is None:
        raise CheckpointError(
            "The path is None. latest_checkpoint gives that before a first save, so test for it."
        )
    finish_background_save()
    # Only then must the ranks agree. Otherwise one rank may load by itself, as into a model for evaluation.
    is_sharded = any(shard_groups(leaf) for value in state.values() for _, leaf in leaves(_live_state(value)))
    if is_sharded:
        roll_call("load_checkpoint", timeout)
    load = _Load(path, state, restore_rng)
    together(all_gather if is_sharded else alone, f"load {path}", load.read)
    try:
        values = load.apply()
    except KeyboardInterrupt:  # Finish, or the objects would be half of one state and half of another.
        load.apply()
        raise
    if load.note:
        warnings.warn(load.note, stacklevel=2)
    return values


def _live_state(value: Any) -> Any:
    return value.param_groups if isinstance(value, torch.optim.Optimizer) else objects.state_of(value)


class _Load:
    def __init__(self, path: storage.PathLike, state: Mapping[str, Any], restore_rng: bool) -> None:
        self.path, self.state, self.restore_rng = path, state, restore_rng
        self.note = ""

    def mismatch(self, problems: list[str]) -> CheckpointError:
        lines = "".join(f"\n  {problem}." for problem in problems)
        return CheckpointError(f"The checkpoint {self.path} does not fit, so nothing was changed:{lines}")

    def apply(self) -> dict[str, Any]:
        """Change the objects, and return the plain values. It can be repeated."""
        try:
            self.restoration.apply()
        except objects.Mismatch as error:
            raise self.mismatch([str(error)]) from error.__cause__
        values = dict(self.restoration.values)
        if RANDOM_STATE in values:
            set_random_state(values.pop(RANDOM_STATE))
        return values

    def read(self) -> None:
        """Check and read all, and change nothing."""
        from nbkit.training.checkpoint.reader import read_tensors

        folder = Folder(self.path)
        saved_size, size = folder.manifest.world_size, group_size()
        entries = folder.read_json(f"rank-{get_rank() if saved_size == size > 1 else 0}.json")
        if saved_size != size or not self.restore_rng:
            del entries[RANDOM_STATE]
        index = folder.read_json("index.json")
        self.restoration = objects.Restoration(index, objects.parameter_names(self.state))

        held = ", ".join(name for name in entries if name != RANDOM_STATE)
        problems = [
            f"{name}: it was not saved. The checkpoint has {held}"
            for name in self.state
            if name not in entries
        ]
        wanted = [name for name, entry in entries.items() if name in self.state or entry["kind"] == "value"]
        for name in wanted:
            try:
                self.restoration.add(name, self.state.get(name), entries[name])
            except objects.Mismatch as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise self.mismatch(problems)
        read_tensors(folder, index, self.restoration.tensors)
        try:
            self.restoration.check_ties()
        except objects.Mismatch as error:
            raise self.mismatch([str(error)]) from None

        if saved_size != size:
            lost = ["the random state was not restored"] * self.restore_rng
            if differing := [name for name in wanted if name in folder.manifest.by_rank]:
                lost.append(f"what differed by rank in {', '.join(differing)} is now rank 0's")
            if lost:
                self.note = (
                    f"Saved at world size {saved_size} and loaded at {size}, so {', and '.join(lost)}."
                )


def export_checkpoint(path: storage.PathLike, file: storage.PathLike, *, name: str | None = None) -> None:
    """Write a checkpoint as one file that a default ``torch.load`` reads, with whole tensors.

    The file holds a dict of all the names, or just the state called ``name``. It needs no ranks and no
    model, and on ranks only rank 0 writes. Where state differed by rank, it is rank 0's.
    A ``file`` that ends in ".safetensors" gets that format, and needs ``name`` to be a model's.

    >>> from nbkit.training import save_checkpoint
    >>> save_checkpoint("memory://docs/exported", model=torch.nn.Linear(2, 2))
    >>> export_checkpoint("memory://docs/exported", "memory://docs/model.pt", name="model")
    >>> list(torch.load(storage.open_file("memory://docs/model.pt")))
    ['weight', 'bias']
    """
    from nbkit.training.checkpoint.reader import read_tensors

    finish_background_save()
    folder = Folder(path)
    entries, index = folder.read_json("rank-0.json"), folder.read_json("index.json")
    del entries[RANDOM_STATE]
    if name is not None and name not in entries:
        raise CheckpointError(f"The checkpoint {folder.path} has no {name!r}. It has {', '.join(entries)}.")
    if get_rank() != 0:
        return
    nodes = {key: entry["state"] for key, entry in entries.items() if name in (None, key)}
    tensors: dict[str, torch.Tensor] = {}

    def room(key: str) -> torch.Tensor:
        tensors[key] = torch.zeros(index[key]["shape"], dtype=parse_dtype(index[key]["dtype"]), device="cpu")
        return tensors[key]

    decode(list(nodes.values()), room)
    read_tensors(folder, index, tensors)
    state = {key: decode(node, tensors.__getitem__, portable=True) for key, node in nodes.items()}
    write_state(state if name is None else state[name], file, "Pass a model's name=, or use a .pt file")
