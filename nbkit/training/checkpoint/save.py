"""Saving a checkpoint."""

import json
import logging
import threading
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, overload

import torch

from nbkit import storage
from nbkit.distributed import all_gather, get_rank, get_world_size
from nbkit.distributed.collectives import group_size
from nbkit.distributed.paused_run import runs_state
from nbkit.errors import CheckpointError
from nbkit.parallel import as_module, view_of, without_adapter
from nbkit.parallel.open_steps import watch_steps
from nbkit.runtime.seeds import get_random_state
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.shards import holders, reduced
from nbkit.training.agreement import Gather, background_gather, require_all_ranks, together
from nbkit.training.checkpoint import folder, gradients, objects
from nbkit.training.checkpoint.assembly import joined_shares, outline_of
from nbkit.training.checkpoint.gradients import SavedGradients
from nbkit.training.checkpoint.values import encode, rename_tensors
from nbkit.training.ema import EMA, applied_averages, averages_set_aside

# Not an identifier, so that no keyword argument has this name.
RANDOM_STATE = "random state"

_in_background: list[Future[str]] = []


@overload
def save_checkpoint(
    path: storage.PathLike,
    *,
    background: Literal[True],
    keep: int | None = ...,
    timeout: float | None = ...,
    **state: Any,
) -> Future[str]: ...
@overload
def save_checkpoint(
    path: storage.PathLike,
    *,
    background: Literal[False] = ...,
    keep: int | None = ...,
    timeout: float | None = ...,
    **state: Any,
) -> None: ...
def save_checkpoint(
    path: storage.PathLike,
    *,
    background: bool = False,
    keep: int | None = None,
    timeout: float | None = None,
    **state: Any,
) -> Future[str] | None:
    """Save the named state, and each rank's random state. All ranks must call it.

    Whenever a rank is killed, ``path`` holds either the old checkpoint or the new one, complete.

    Args:
        path: A folder that all ranks can see, or an fsspec URL.
        background: Copy the state to the CPU, and write it while training goes on. The next save or load
            waits for that.
        keep: Afterwards, delete all but this many of the newest checkpoints beside this one whose names
            differ only in their numbers. Numbers before "epoch", "step" or "iter", as in "seed1-step-100",
            name the run and must be equal.
        timeout: The seconds to wait for the other ranks to call. By default it is 30 in a script, and on
            nbkit's ranks it is as long as they are busy.
        **state: Models, optimizers, anything else with ``state_dict`` and ``load_state_dict``, and plain
            values or configs. An optimizer brings the gradients of a step that is open.

    Returns:
        With ``background``, a future of the path. Otherwise None.

    Raises:
        CheckpointError: The save failed on a rank. An earlier checkpoint at that path is still whole.
        ValueError: No state was named, or ``keep`` or ``timeout`` is not positive.

    Examples:
        >>> save_checkpoint("memory://docs/run/step-10", model=torch.nn.Linear(2, 2), step=10, keep=3)
        >>> storage.listdir("memory://docs/run")
        ['step-10']
    """
    path = folder.normalized(path)
    if not state:
        raise ValueError(f"There is nothing to save to {path}. Name the state, as in model=model.")
    if keep is not None:
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep={keep!r} must be a whole number, 1 or more.")
        folder.series_pattern(path)
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout={timeout!r} must be a positive number of seconds.")
    if get_world_size() > group_size():
        raise CheckpointError(
            f"This process is one of {get_world_size()}, but has not joined them. "
            "Call nbkit.init_distributed() first."
        )
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) and (kinds := without_adapter(as_module(value))):
            warnings.warn(
                f"nbkit has no adapter for {' or '.join(kinds)}, so it cannot vouch for {name} in {path}. "
                "It writes what state_dict() gives on each rank, which may not be all of it.",
                stacklevel=2,
            )
    finish_background_save()
    watch_steps()
    require_all_ranks("save_checkpoint", timeout)
    with runs_state(), _weights_to_save(state):
        save = _Save(path, state, keep, copy=background)
        if not background:
            save.write(all_gather)
            return None

    gather = background_gather(save.data)
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()

    def write() -> None:
        try:
            save.write(gather)
        except Exception as error:
            # Nobody may ever look at the future.
            logging.getLogger("nbkit").error("The background save to %s failed: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(path)

    # Not a daemon, so that a script which ends now still completes its checkpoint.
    threading.Thread(target=write, name="nbkit-checkpoint", daemon=False).start()
    _in_background.append(future)
    return future


def finish_background_save() -> None:
    """Wait until this process is writing no checkpoint."""
    wait(_in_background)
    _in_background.clear()


def _weights_to_save(state: dict[str, Any]) -> AbstractContextManager[None]:
    """Within ``ema.applied()``, bring back the trained weights, unless a model is saved to be evaluated.

    That is one without an optimizer or an EMA.
    """
    if not applied_averages():
        return nullcontext()
    is_for_resuming = any(isinstance(value, EMA) or objects.is_optimizer(value) for value in state.values())
    is_for_resuming |= all(objects.kind_of(value) != "model" for value in state.values())
    models = [model for value in state.values() if isinstance(model := as_module(value), torch.nn.Module)]
    modules = {id(module) for model in models for module in model.modules()}
    for ema in applied_averages():
        is_saved = any(value is ema for value in state.values())
        if not is_saved and not modules.isdisjoint(map(id, ema.model.modules())):
            weights = "trained weights, and not the average" if is_for_resuming else "average alone"
            warnings.warn(
                f"Inside `with ema.applied()`, this checkpoint holds the {weights}. Pass ema= to keep both.",
                stacklevel=3,
            )
    return averages_set_aside() if is_for_resuming else nullcontext()


def _digest(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


class _Save:
    """One save. The constructor does what needs collectives or live state, and ``write`` the rest."""

    def __init__(self, path: str, state: dict[str, Any], keep: int | None, copy: bool) -> None:
        self.path, self.keep, self.rank, self.size = path, keep, get_rank(), group_size()
        self.tensors: dict[str, torch.Tensor] = {}
        self.entries: dict[str, Any] = {}
        self.peers: dict[str, tuple[int, ...]] = {}

        state = state | self._open_steps(state)
        surveys = self._step(all_gather, lambda: self._capture(state, copy))
        first = surveys[0]
        for rank, theirs in enumerate(surveys):
            if (theirs["path"], theirs["names"]) != (first["path"], first["names"]):
                raise CheckpointError(
                    f"Rank 0 saves {first['names']} to {first['path']}, but rank {rank} saves "
                    f"{theirs['names']} to {theirs['path']}. All ranks must pass the same path and names."
                )
        self.data: str = first["data"]
        self._name_tensors(surveys)
        self._join_entries(surveys)

        try:
            digests = self._step(all_gather, self._make_folder)
            self.by_rank = [name for name in first["names"] if len({each[name] for each in digests}) > 1]
            proposals = self._step(all_gather, self._propose)
            plans = self._step(all_gather, lambda: self.writer.divide(proposals) if self.rank == 0 else [])[0]
            self.plan = plans[self.rank]
        except CheckpointError:
            self._discard()
            raise

    def _step(self, gather: Gather, step: Callable[[], Any]) -> list[Any]:
        return together(gather, f"save {self.path}", storage.explaining_no_room(self.path)(step))

    def _file(self, *names: str) -> str:
        return storage.join(self.path, self.data, *names)

    def _open_steps(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the gradients to save beside the optimizers."""
        found: dict[str, gradients.Gradients] = {}

        def survey() -> dict[str, int]:
            self._names = objects.parameter_names(state)
            for name, value in state.items():
                if objects.is_optimizer(value):
                    found[name] = gradients.Gradients(value, self._names)
            return {name: each.status() for name, each in found.items()}

        statuses = self._step(all_gather, survey)
        return {
            gradients.entry_name(name): found[name].records(status) if name in found else SavedGradients()
            for name in state
            if (status := max(theirs.get(name, gradients.NONE) for theirs in statuses))
        }

    def _capture(self, state: dict[str, Any], copy: bool) -> dict[str, Any]:
        for name, value in state.items():
            self._add(objects.wrapped_optimizers(name, value) | {name: value})
        names = sorted(self.entries)
        self._add({RANDOM_STATE: get_random_state()})
        self.tensors = {key: reduced(tensor.detach()) for key, tensor in self.tensors.items()}
        held_by = {key: holders(tensor) or (self.rank,) for key, tensor in self.tensors.items()}
        # One that is spread over all ranks is the same tensor on each, and is spared the checksum.
        fingerprints = {
            key: fingerprint(tensor) if len(held_by[key]) < self.size else None
            for key, tensor in self.tensors.items()
        }
        if copy:
            self.tensors = {key: tensor.to("cpu", copy=True) for key, tensor in self.tensors.items()}
        return {
            "path": self.path,
            "names": names,
            "data": folder.new_data_name(),
            "fingerprints": fingerprints,
            "holders": {key: ranks for key, ranks in held_by.items() if 1 < len(ranks) < self.size},
            "outlines": {n: _digest(outline_of(e)) for n, e in self.entries.items() if "weights" in e},
            "has_shares": bool(self.peers),
        }

    def _add(self, values: dict[str, Any]) -> None:
        """Encode a value, after any optimizers within it. A tensor that it has from those is stored once."""
        first_keys: dict[int, str] = {}
        for name, value in values.items():
            count = len(self.tensors)
            node = encode(objects.to_save(value), name, self.tensors)
            new = {key: id(self.tensors[key]) for key in list(self.tensors)[count:]}
            repeats = {key: first_keys[tensor] for key, tensor in new.items() if tensor in first_keys}
            for key in repeats:
                del self.tensors[key]
            first_keys = {tensor: key for key, tensor in new.items()} | first_keys
            self.entries[name] = objects.describe(value, self._names) | {
                "state": rename_tensors(node, repeats)
            }
            if self.entries[name]["kind"] == "optimizer" and (peers := view_of(value).peers):
                self.peers[name] = peers

    def _name_tensors(self, surveys: list[dict[str, Any]]) -> None:
        """Give each tensor a key of its own.

        torch keeps one tensor for each key, so each other tensor that has that key needs another.
        """

        def version(key: str, rank: int) -> object:
            ranks = surveys[rank]["holders"].get(key, (rank,))
            return tuple(surveys[holder]["fingerprints"].get(key) for holder in ranks)

        renamed = {}
        for key in self.tensors:
            having = [rank for rank, theirs in enumerate(surveys) if key in theirs["fingerprints"]]
            own = version(key, self.rank)
            if (lowest := next(rank for rank in having if version(key, rank) == own)) != having[0]:
                renamed[key] = f"{key}@rank{lowest}"
        self.tensors = {renamed.get(key, key): tensor for key, tensor in self.tensors.items()}
        for entry in self.entries.values():
            entry["state"] = rename_tensors(entry["state"], renamed)

    def _join_entries(self, surveys: list[dict[str, Any]]) -> None:
        """Mark the models that are in parts, and complete the optimizers of which this rank has a share."""
        for name, own in surveys[self.rank]["outlines"].items():
            if any(theirs["outlines"].get(name) != own for theirs in surveys):
                self.entries[name]["parts"] = True
        if any(theirs["has_shares"] for theirs in surveys):
            shares = all_gather({name: self.entries[name]["state"] for name in self.peers})
            for name, peers in self.peers.items():
                self.entries[name]["state"] = joined_shares([shares[peer][name] for peer in peers])

    def _make_folder(self) -> dict[str, int]:
        """Make the checkpoint's folder, and return a checksum of each entry."""
        if self.rank == 0:
            if storage.exists(self.path) and not storage.is_dir(self.path):
                raise CheckpointError(
                    f"{self.path} is a file, but a checkpoint is a folder. Choose another path."
                )
            self.checksum = folder.write_json(self._file("rank-0.json"), self.entries)
        return {name: _digest(entry) for name, entry in self.entries.items()}

    def _propose(self) -> Any:
        from nbkit.training.checkpoint.tensor_io import TensorWriter

        if not storage.exists(self._file("rank-0.json")):
            raise CheckpointError(
                f"Not all ranks see the same {self.path}. Save to storage that all hosts share."
            )
        self.writer = TensorWriter(self._file(), self.tensors)
        return self.writer.propose()

    def write(self, gather: Gather) -> None:
        try:
            written = self._step(gather, self._write_own)
            self._step(gather, lambda: self._commit(written) if self.rank == 0 else None)
        except CheckpointError:
            self._discard()
            raise
        finally:
            del self.tensors, self.writer

    def _write_own(self) -> tuple[Any, int]:
        if self.rank != 0:
            self.checksum = folder.write_json(self._file(f"rank-{self.rank}.json"), self.entries)
        return self.writer.write(self.plan), self.checksum

    def _commit(self, written: list[tuple[Any, int]]) -> None:
        index = self.writer.finish([results for results, _ in written])
        checksums = {f"rank-{rank}.json": checksum for rank, (_, checksum) in enumerate(written)}
        checksums["index.json"] = folder.write_json(self._file("index.json"), index)
        files = {piece["file"] for entry in index.values() for piece in entry["pieces"]}
        saved_at = folder.time_of_save(self.path, after_series=self.keep is not None)
        folder.commit(self.path, self.data, self.size, files, checksums, self.by_rank, saved_at)
        if self.keep is not None:
            try:
                folder.keep_last(self.path, self.keep)
            except OSError as error:
                logging.getLogger("nbkit").warning(
                    "Saved %s, but could not delete older ones: %s", self.path, error
                )

    def _discard(self) -> None:
        if self.rank == 0:
            folder.discard(self.path, self.data)
