"""Loading a checkpoint, and exporting it as one file."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from nbkit import storage
from nbkit.distributed import get_rank
from nbkit.distributed.collectives import group_size
from nbkit.errors import CheckpointError
from nbkit.parallel import view_of
from nbkit.parallel.open_steps import watch_steps
from nbkit.runtime.seeds import set_random_state
from nbkit.tensors import parse_dtype
from nbkit.tensors.nested import leaves
from nbkit.tensors.shards import shard_groups
from nbkit.training.agreement import Load, listed
from nbkit.training.checkpoint import objects
from nbkit.training.checkpoint.assembly import Assembly, Entry, outline_of
from nbkit.training.checkpoint.folder import Folder
from nbkit.training.checkpoint.gradients import KIND, Gradients, entry_name
from nbkit.training.checkpoint.save import RANDOM_STATE, finish_background_save
from nbkit.training.checkpoint.schedules import ScheduleArguments, schedule_in
from nbkit.training.checkpoint.values import decode, unshared
from nbkit.training.weights.files import write_state
from nbkit.training.weights.folders import note_newest


def load_checkpoint(
    path: storage.PathLike, *, restore_rng: bool = True, timeout: float | None = None, **state: Any
) -> dict[str, Any]:
    """Load a checkpoint into the named objects, in place.

    It loads at any world size and under any strategy, or into a plain model, and warns of what it could not
    restore. If any of the state is sharded, or is one rank's part of a model, all ranks must call it. It runs
    no code from the checkpoint. A schedule takes the saved position, and keeps its own arguments.

    Args:
        path: The checkpoint's folder or URL.
        restore_rng: At the saved world size, give each rank its random state back.
        timeout: The seconds to wait for the other ranks to call, as for ``save_checkpoint``.
        **state: The objects, under the names that they were saved with. You may leave some out.

    Returns:
        All of the checkpoint's plain values, such as a step, by name.

    Raises:
        CheckpointError: The checkpoint is missing, is damaged or does not fit. Nothing was changed.

    Examples:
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
    watch_steps()
    load = _CheckpointLoad(path, state, restore_rng, timeout)
    load.run()
    for note in load.notes:
        warnings.warn(note, stacklevel=2)
    return load.values


def _is_sharded(value: Any) -> bool:
    if objects.kind_of(value) == "optimizer":
        view = view_of(value)
        return len(view.peers) > 1 or any(shard_groups(p) for group in view.groups for p in group)
    return any(shard_groups(leaf) for _, leaf in leaves(objects.to_save(value)))


class _CheckpointLoad(Load[dict[str, set[str]]]):
    """One rank's part in ``load_checkpoint``. Its report has the saved keys that it leaves to other ranks."""

    function = "load_checkpoint"

    def __init__(
        self, path: storage.PathLike, state: Mapping[str, Any], restore_rng: bool, timeout: float | None
    ) -> None:
        self.path, self.restore_rng, self.timeout = path, restore_rng, timeout
        self._wrapped = {name: objects.wrapped_optimizers(name, value) for name, value in state.items()}
        self._gradients: list[Gradients] = []
        self._passed = state
        self.state = state = {
            key: each
            for name, value in state.items()
            for key, each in (self._wrapped[name] | {name: value}).items()
        }
        optimizers = [value for value in state.values() if isinstance(value, torch.optim.Optimizer)]
        self._schedules = {
            name: ScheduleArguments(schedule, optimizers)
            for name, value in state.items()
            if (schedule := schedule_in(value)) is not None
        }
        self.notes: list[str] = []
        self._names = objects.parameter_names(state)
        self._given = {name: objects.describe(value, self._names) for name, value in state.items()}
        self.source, self.misfit_text = str(path), f"The checkpoint {path} does not fit"
        self.is_joint = any(_is_sharded(state[name]) or "stages" in self._given[name] for name in state)

    def match(self) -> dict[str, set[str]]:
        self._folder = Folder(self.path)
        saved_size, size = self._folder.manifest.world_size, group_size()
        assembly = Assembly(self._folder, (get_rank() if size > 1 else 0) if saved_size == size else None)
        entries = dict(assembly.entries)
        if saved_size != size or not self.restore_rng:
            del entries[RANDOM_STATE]
        self._index = self._folder.read_json("index.json")
        self.restoration = objects.Restoration(self._index, self._names)

        held = ", ".join(name for name in entries if name != RANDOM_STATE and entries[name]["kind"] != KIND)
        problems = [
            f"{name}: it was not saved. The checkpoint has {held}"
            for name in self._passed
            if name not in entries
        ]
        wanted = [name for name, entry in entries.items() if name in self.state or entry["kind"] == "value"]
        thawed = []
        # Optimizers come after their models, and a wrapper after the optimizers within it.
        for name in sorted(wanted, key=lambda name: objects.is_optimizer(self.state.get(name))):
            try:
                entry = self._fitted(assembly, name)
                self.restoration.add(name, self.state.get(name), entry)
            except objects.Mismatch as error:
                problems.append(f"{name}: {error}")
            else:
                if change := objects.frozen_otherwise(entry, self._given.get(name, {})):
                    thawed.append(f"{name} has other frozen parameters: {change}")
        self.is_joint |= any(keys and "parts" in entries[n] for n, keys in assembly.left_over.items())
        if problems:
            raise self.misfit(*problems, *thawed)

        for name, value in self._passed.items():
            if objects.is_optimizer(value):
                self._plan_gradients(assembly, name, is_same_size=saved_size == size)
            absent = [inner for inner in self._wrapped[name] if inner not in entries]
            if absent and type(value).state_dict is torch.optim.Optimizer.state_dict:
                self.notes.append(
                    f"The checkpoint lacks the state of {listed(absent)}, so that was not loaded."
                )
        self.notes += [f"{text}. Loading leaves requires_grad as it is." for text in thawed]
        lost = ["the random state was not restored"] * (self.restore_rng and saved_size != size)
        if differing := [name for name in wanted if name in assembly.differing]:
            owner = (
                "the first rank's that had it"
                if any("parts" in entries[n] for n in differing)
                else "rank 0's"
            )
            lost.append(f"what differed by rank in {', '.join(differing)} is now {owner}")
        if lost:
            self.notes.append(
                f"Saved at world size {saved_size} and loaded at {size}, so {', and '.join(lost)}."
            )
        return assembly.left_over

    def _plan_gradients(self, assembly: Assembly, name: str, *, is_same_size: bool) -> None:
        self._gradients.append(gradients := Gradients(self.state[name], self._names))
        if (saved := entry_name(name)) in assembly.entries and not gradients.plan(
            lambda: [entry["state"] for entry in assembly.by_rank(saved)],
            assembly.entries[saved]["state"] if is_same_size else None,
            can_merge=not any("parts" in entry for entry in assembly.entries.values()),
        ):
            self.notes.append(
                f"{name} was saved with the gradients of an open step, which fit only the layout that saved "
                "them. They were not loaded, so the next step lacks those batches."
            )

    def agree(self, reports: list[dict[str, set[str]]]) -> None:
        problems = []
        for name in reports[0]:
            if lost := set.intersection(*(report.get(name, set()) for report in reports)):
                lack = "the model lacks" if len(reports) == 1 else "no rank's model has"
                problems.append(f"{name}: {lack} {listed(sorted(lost))}")
        if problems:
            raise self.misfit(*problems)

    def _fitted(self, assembly: Assembly, name: str) -> Entry:
        entry, given = assembly.entries[name], self._given.get(name, {})
        if given.get("kind") == entry["kind"] == "optimizer":
            return assembly.optimizer(name, [[label for label, _ in group] for group in given["parameters"]])
        if given.get("kind") == entry["kind"] and (keys := objects.weights_of(self.state[name])) is not None:
            return assembly.weights(name, outline_of(given, keys))
        return entry

    def prepare(self) -> None:
        from nbkit.training.checkpoint.tensor_io import read_tensors

        read_tensors(self._folder, self._index, self.restoration.tensors)
        for gradients in self._gradients:
            gradients.read(self._index, partial(read_tensors, self._folder, self._index))
        try:
            self.restoration.check()
        except objects.Mismatch as error:
            raise self.misfit(str(error)) from None

    def apply(self) -> None:
        try:
            self.restoration.apply()
        except objects.Mismatch as error:
            raise self.misfit(str(error)) from error.__cause__
        for gradients in self._gradients:  # all first, since optimizers may share parameters
            gradients.clear()
        for gradients in self._gradients:
            gradients.apply()
        for name, arguments in self._schedules.items():
            if changed := arguments.put_back():
                self.notes.append(
                    f"{name} goes on from the saved position, with its own {listed(changed)}."
                    + " The optimizer's rate follows them from the schedule's next step."
                    * arguments.rate_waits
                )
        self.values = dict(self.restoration.values)
        if RANDOM_STATE in self.values:
            set_random_state(self.values.pop(RANDOM_STATE))


def _whole_states(folder: Folder, names: list[str]) -> dict[str, Any]:
    """The encoded state of all ranks put together."""
    assembly = Assembly(folder, None)
    entries = dict(assembly.entries)
    optimizers = [name for name in names if entries[name]["kind"] == "optimizer"]
    labels = [label for name in optimizers for group in entries[name]["parameters"] for label, _ in group]
    models = {label.partition(".")[0] for label in labels if label}
    try:
        for name in dict.fromkeys([*names, *sorted(models)]):
            entries[name] = assembly.weights(name, None)
        for name in optimizers:
            entries[name] = assembly.optimizer(name, None)
    except objects.Mismatch as error:
        raise CheckpointError(f"The checkpoint {folder.path} has no one whole {name}: {error}.") from None
    if differing := [name for name in names if name in assembly.differing]:
        warnings.warn(
            f"Of what differed by rank in {', '.join(differing)}, the file holds the first rank's.",
            stacklevel=3,
        )
    return {name: entries[name]["state"] for name in names}


def export_checkpoint(path: storage.PathLike, file: storage.PathLike, *, name: str | None = None) -> None:
    """Write a checkpoint as one file with whole tensors, which ``torch.load`` reads.

    It needs neither ranks nor the model, and on ranks only rank 0 writes. A model's stages or parts are put
    together.

    Args:
        path: The checkpoint's folder or URL.
        file: The file to write. If it ends in ".safetensors" it gets that format, and ``name`` must be a
            model's.
        name: Write only the state that was saved under this name. By default, the file holds a dict of all.

    Raises:
        CheckpointError: The checkpoint is damaged, or has no such name.

    Examples:
        >>> from nbkit.training import save_checkpoint
        >>> save_checkpoint("memory://docs/exported", model=torch.nn.Linear(2, 2))
        >>> export_checkpoint("memory://docs/exported", "memory://docs/model.pt", name="model")
        >>> list(torch.load(storage.open_file("memory://docs/model.pt")))
        ['weight', 'bias']
    """
    from nbkit.training.checkpoint.tensor_io import read_tensors

    finish_background_save()
    folder = Folder(path)
    entries, index = folder.read_json("rank-0.json"), folder.read_json("index.json")
    entries = {key: entry for key, entry in entries.items() if key != RANDOM_STATE and entry["kind"] != KIND}
    if name is not None and name not in entries:
        raise CheckpointError(f"The checkpoint {folder.path} has no {name!r}. It has {', '.join(entries)}.")
    nodes = _whole_states(folder, [key for key in entries if name in (None, key)])
    if get_rank() != 0:
        return
    tensors: dict[str, torch.Tensor] = {}

    def room(key: str) -> torch.Tensor:
        tensors[key] = torch.zeros(index[key]["shape"], dtype=parse_dtype(index[key]["dtype"]), device="cpu")
        return tensors[key]

    decode(list(nodes.values()), room)
    read_tensors(folder, index, tensors)
    state = {key: decode(node, unshared(tensors.__getitem__), portable=True) for key, node in nodes.items()}
    write_state(state if name is None else state[name], file, "Pass a model's name=, or use a .pt file")
    if name is not None and entries[name]["kind"] == "model":
        note_newest(file)
