"""A rank's side of taking a snapshot, and of restoring one.

To take one, the rank pickles its variables, checks with the other ranks that all fits in memory, and hands a
sealed image to its parent. To restore one, it loads that image beside its old variables, and swaps them in
only when every rank has loaded its own.
"""

import contextlib
import gc
import io
import linecache
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim import Optimizer

from nbkit._torch import exact_copies, remade_groups
from nbkit.display import format_bytes
from nbkit.distributed.rendezvous import Rendezvous
from nbkit.group.protocol import jobs, messages, sealed, stack_frames
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.protocol.image import Image, ImageDraft
from nbkit.group.snapshot import unpicklable
from nbkit.group.snapshot.loading import UnpickleContext
from nbkit.group.snapshot.pickler import SnapshotPickler
from nbkit.group.sync.namespace import Namespace
from nbkit.group.sync.units import parameters_of
from nbkit.parallel.state import OptimizerState
from nbkit.parallel.unknown import lacks_adapter
from nbkit.runtime.flag_table import adopt_flags, flags
from nbkit.runtime.headroom import host_headroom
from nbkit.runtime.seeds import get_random_state, set_random_state

_MOST_SOURCE_FILES = 64
_USABLE_MEMORY_SHARE = 0.9  # of the free memory, the share that a snapshot may take
_RECURSION_DEPTH = 5000


@dataclass
class _SnapshotHeader:
    """What must be in place before the variables can load, and what a new process would lack."""

    pid: int
    groups: list[remade_groups.GroupRecipe]
    path: list[str]
    submodules: list[str]
    sources: dict[str, tuple[str, list[str]]]
    flags: dict[str, Any]
    hooks_made: int
    random: dict[str, Any]
    left_out: list[str]


class KeptLocals(Protocol):
    """The locals of calls that a snapshot holds beside the variables: see ``worker/attempts.py``."""

    def for_snapshot(self) -> tuple[dict[str, Any], Any]: ...
    def from_snapshot(self, layout: Any) -> None: ...
    def note_unsaved(self, left_out: Mapping[str, Any], saved_ids: Container[int]) -> None: ...
    def clear(self) -> None: ...


class RankSnapshots:
    """Takes and restores this rank's part of each snapshot.

    ``steps_taken`` is the rank's count of each optimizer's steps, and ``ask`` reaches its parent.
    """

    def __init__(
        self,
        namespace: Namespace,
        kept: KeptLocals,
        steps_taken: Any,
        ask: Callable[[Any], Any],
        device: torch.device,
    ) -> None:
        self._namespace, self._steps_taken, self._ask, self._device = namespace, steps_taken, ask, device
        self._kept = kept
        sealed.remember_sources(_MOST_SOURCE_FILES)

    def take(self, job: jobs.TakeSnapshot, stepped: list[Any], items: int) -> messages.SnapshotPart:
        """Write this rank's part, and hand it to the parent.

        The call that is parked, or has just ended, has ``stepped`` these optimizers and passed ``items``.
        """
        for internal in exact_copies.NEEDED:
            internal.require()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        header = self._header()
        with _deep_and_quiet():
            kept, layout = self._kept.for_snapshot()
            pickler, skipped, header.left_out = self._pickled_variables(kept)
            values = self._namespace.names | kept
            self._kept.note_unsaved({name: values.get(name) for name in header.left_out}, pickler.met)
            skipped |= _writable_maps(self._namespace.names, pickler.met.values())
            optimizers = [each for each in pickler.met.values() if issubclass(type(each), Optimizer)]
            taken = [(each, self._steps_taken.get(each, 0)) for each in optimizers]
            has_unreachable_model = any(
                id(p) not in pickler.met for each in stepped for p in parameters_of(each)[:1]
            )
            classes_without_adapter = sorted(
                {type(each).__name__ for each in pickler.met.values() if _is_doubtful(each)}
            )
            pickler.dump((self._namespace.bookkeeping(pickler.met), taken, layout))
        payload = pickler.unsealed()
        payload.data = pickle.dumps(header) + payload.data
        draft = ImageDraft(payload, pickler.on_device)
        node = os.environ.get("GROUP_RANK")
        everyone = Rendezvous("snapshot").meet((node, draft.nbytes, host_headroom())) or []
        for host in {each[0] for each in everyone}:
            _check_fit([each[1:] for each in everyone if each[0] == host])
        self._ask(messages.StoreSnapshot(job.number, draft.seal()))
        step = max((OptimizerState(each).own_step_count() or count for each, count in taken), default=0)
        return messages.SnapshotPart(
            draft.nbytes, skipped, step, items, has_unreachable_model, classes_without_adapter
        )

    def restore(self, job: jobs.Restore, call: int, commit: Callable[[], None]) -> None:
        """Load beside the old variables, and swap them in once ``commit`` says that all ranks have loaded."""
        image = job.image
        if image is None:
            raise LookupError("This rank's part of the snapshot ended with its host.")
        header: _SnapshotHeader = pickle.load(file := io.BytesIO(image.pickled()))
        self._prepare(header)
        groups = remade_groups.groups_for(header.groups, call)
        cleared = self._make_room(image, header)
        try:
            with UnpickleContext(groups, self._device, image.device_bytes) as loading, _deep_and_quiet():
                reader = pickle.Unpickler(file, buffers=image.buffers())
                (variables, _), (bookkeeping, taken, layout) = reader.load(), reader.load()
                loading.rebuild()
            commit()
        except BaseException:
            if cleared:
                _say("the variables were dropped to make room on the GPU, so run group.restore() again.")
            raise
        self._namespace.replace(variables, header.left_out, bookkeeping, job)
        self._kept.from_snapshot(layout)
        self._steps_taken.update(taken)
        if header.pid != os.getpid():
            adopt_flags(header.flags)
        set_random_state(header.random)
        if loading.failures:
            _say(f"these could not be rebuilt, so make them again: {'; '.join(loading.failures[:4])}.")
        gc.collect()  # models hold cycles, and the old ones hold as much memory as the new

    def _header(self) -> _SnapshotHeader:
        return _SnapshotHeader(
            os.getpid(),
            remade_groups.recipes(),
            list(sys.path),
            sorted(self._namespace.submodules),
            {name: (label, linecache.getlines(name)) for name, label in stack_frames.labels.items()},
            flags().values,
            exact_copies.hooks_made(),
            get_random_state(),
            [],
        )

    def _prepare(self, header: _SnapshotHeader) -> None:
        sys.path += [entry for entry in header.path if entry not in sys.path]
        for name in header.submodules:
            with contextlib.suppress(ImportError):  # the cell that asked for it may have failed likewise
                import_module(name)
        for filename in header.sources.keys() - stack_frames.labels.keys():
            self._namespace.register(filename, *header.sources[filename])
        exact_copies.skip_hook_ids(header.hooks_made)

    def _make_room(self, image: Image, header: _SnapshotHeader) -> bool:
        """Drop the old variables if the GPU has no room for both, and return whether that was done.

        Normally the new are loaded beside the old, so that a failure costs nothing.
        """
        needed = sum(extent.size for extent in image.on_device)
        if not needed:
            return False
        torch.cuda.empty_cache()
        if needed < _USABLE_MEMORY_SHARE * torch.cuda.mem_get_info(self._device)[0]:
            return False
        self._kept.clear()
        self._namespace.clear(sparing=header.left_out)
        gc.collect()
        return True

    def _pickled_variables(self, kept: dict[str, Any]) -> tuple[SnapshotPickler, dict[str, str], list[str]]:
        """Pickle the variables. Also return why anything was skipped, and which were left out altogether."""
        names = self._namespace.names
        variables = {n: v for n, v in list(names.items()) if not (n.startswith("__") or n in PREDEFINED)}
        variables |= kept
        everything, omitted, skipped = set(variables), dict[int, Any](), dict[str, str]()
        while True:
            pickler = SnapshotPickler(omitted)
            try:
                pickler.dump((variables, self._namespace.merger.pinned))
            except Exception:
                if not (failures := _failures(variables, omitted)):
                    raise
                skipped |= failures
            else:
                if not pickler.refusing:
                    return pickler, skipped, sorted(everything - variables.keys())
                blamed = unpicklable.blame(variables, pickler.refusing.keys(), omitted.keys())
                for path, value in blamed.items():
                    omitted[id(value)] = value
                    skipped[path] = pickler.refusing.get(id(value), unpicklable.described(value))
                if not blamed:  # they are made anew by each pickling, or held where no path leads
                    reasons = sorted(set(pickler.refusing.values()))
                    skipped["(inside another variable)"] = ", ".join(reasons)
                    return pickler, skipped, sorted(everything - variables.keys())
                skipped |= {n: unpicklable.described(v) for n, v in variables.items() if id(v) in omitted}
            variables = {name: value for name, value in variables.items() if name not in skipped}


def _failures(variables: Mapping[str, Any], omitted: Mapping[int, Any]) -> dict[str, str]:
    found = {}
    for name, value in variables.items():
        try:
            SnapshotPickler(omitted).dump(value)
        except RecursionError:
            found[name] = "it is nested too deeply"
        except Exception as error:
            found[name] = str(error)[:200]
    return found


def _writable_maps(names: Mapping[str, Any], met: Iterable[Any]) -> dict[str, str]:
    maps = [each for each in met if type(each) is np.memmap and each.mode in ("r+", "w+") and each.filename]
    known_as = {id(value): name for name, value in list(names.items())} if maps else {}
    reason = "a writable memory map, whose file is not rewound"
    return {known_as.get(id(each), f"(a map of {each.filename})"): reason for each in maps}


def _is_doubtful(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module | Optimizer) and lacks_adapter(value)


def _check_fit(ranks: list[tuple[int, int]]) -> None:
    """Raise unless a host can hold the snapshot, given each of its ranks' needed and free bytes."""
    needed, free = sum(size for size, _ in ranks), min(free for _, free in ranks)
    if needed > _USABLE_MEMORY_SHARE * free:
        raise MemoryError(
            f"It needs {format_bytes(needed)} of a host's memory, where {format_bytes(free)} is free. "
            "Free some with `del group.snapshots[name]`, delete large variables, or use save_checkpoint."
        )


@contextlib.contextmanager
def _deep_and_quiet() -> Iterator[None]:
    """Raise the recursion limit, and silence warnings, while a snapshot is pickled or loaded.

    Sharded blocks point at each other, so the pickler goes deeper with each.

    And a copy of a deprecated object warns as its making did, of which the user can do nothing.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _RECURSION_DEPTH))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)


def _say(text: str) -> None:
    print(f"nbkit: {text}", file=sys.stderr)
