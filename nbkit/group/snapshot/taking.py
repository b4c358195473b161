"""A rank's side of taking a snapshot.

It reads the state of its training objects, pickles its variables, copies their memory into an image together
with the host's other ranks, and hands that image to its parent.
"""

import linecache
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim import Optimizer

from nbkit._torch import exact_copies, remade_groups
from nbkit._torch.loaders import batches_taken
from nbkit.distributed.loader import RankLoader
from nbkit.distributed.rendezvous import Rendezvous
from nbkit.errors import NoRoomForSnapshot
from nbkit.group.codec.pickler import SCALARS
from nbkit.group.protocol import jobs, messages, sealed, stack_frames
from nbkit.group.protocol.deltas import PREDEFINED
from nbkit.group.protocol.image import Image
from nbkit.group.snapshot import unpicklable
from nbkit.group.snapshot.draft import ImageDraft
from nbkit.group.snapshot.header import SnapshotHeader
from nbkit.group.snapshot.identities import identities
from nbkit.group.snapshot.naming import Named, named_objects
from nbkit.group.snapshot.pickler import SnapshotPickler, deep_and_quiet
from nbkit.group.snapshot.record import TRIALS_MODEL
from nbkit.group.snapshot.states import SavedObject, StateCapture
from nbkit.group.sync.namespace import Namespace
from nbkit.parallel.optimizers import parameters_in
from nbkit.parallel.state import OptimizerState, spread_objects
from nbkit.parallel.unknown import lacks_adapter
from nbkit.runtime.flag_table import flags
from nbkit.runtime.seeds import get_random_state
from nbkit.tensors.dtypes import to_local
from nbkit.training.ema import averages_set_aside

_MOST_SOURCE_FILES = 64
_USERS_SHARE, _AUTOMATIC_SHARE = 0.9, 0.5  # of a host's free memory, what one snapshot may take


class KeptLocals(Protocol):
    """The locals of calls that a snapshot holds beside the variables: see ``worker/attempts.py``."""

    def by_name(self, variables: Mapping[str, Any]) -> list[tuple[str, Any]]: ...
    def for_snapshot(self) -> tuple[dict[str, Any], Any]: ...
    def from_snapshot(self, layout: Any) -> None: ...
    def note_unsaved(self, left_out: Mapping[str, Any], saved_ids: Container[int]) -> None: ...
    def is_essential(self, value: Any) -> bool: ...
    def clear(self) -> None: ...


def variables_of(namespace: Namespace) -> dict[str, Any]:
    """The rank's variables, with those that a paused script has set aside."""
    names = namespace.set_aside | namespace.names
    return {name: value for name, value in names.items() if not (name.startswith("__") or name in PREDEFINED)}


class SnapshotTaker:
    """``steps_taken`` is the rank's count of each optimizer's steps, and ``ask`` reaches its parent."""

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
        self.trial_weights: list[weakref.ref[Any]] = []
        """If the last call was a trial of a sweep, one weight of each optimizer that it stepped."""
        self._node = os.environ["GROUP_RANK"]
        self._among = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        sealed.remember_sources(_MOST_SOURCE_FILES)

    def take(
        self, job: jobs.TakeSnapshot, stepped: list[Any], items: int, steps_by_hand: int
    ) -> messages.SnapshotPart:
        """Write this rank's part, and hand it to the parent.

        The last call that trained has ``stepped`` these optimizers, and the last call has passed ``items``.
        """
        for internal in exact_copies.NEEDED:
            internal.require()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        identities.refresh()
        variables = variables_of(self._namespace)
        header = self._header(variables)
        header.steps_by_hand = steps_by_hand
        with deep_and_quiet(), averages_set_aside():
            named = named_objects(self._kept.by_name(variables), stepped)
            states = StateCapture(named, self._steps_taken)
            identities.refresh()
            pickler, skipped = self._pickle(variables, named, header, is_lean=job.is_lean)
            optimizers = [each for each in pickler.met.values() if issubclass(type(each), Optimizer)]
            payload = pickler.unsealed()
            draft = ImageDraft(payload.regions, pickler.on_device)
            weights = [p for each in optimizers for p in parameters_in(each) if _is_trained(p)]
            states.locate(draft, [*weights, *(p.grad for p in weights if p.grad is not None)])
            for each, saved in zip(named, states.saved, strict=True):
                key = id(each.value)
                saved.is_pickled = key in pickler.met and key not in (*pickler.omitted, *pickler.refusing)
            header.objects, header.views = states.saved, payload.views
            header.regions, header.on_device = len(payload.regions), len(pickler.on_device)
            for storage in (*pickler.writable, *pickler.on_device):
                if storage.nbytes() and (found := draft.find(storage)) and not found[1]:
                    header.storage_keys[found[0]] = identities.key_of_storage(storage)
            image = draft.write(
                pickle.dumps(header) + payload.data,
                Rendezvous(f"snapshot/{self._node}", among=self._among),
                job.earlier,
                job.spare,
                _AUTOMATIC_SHARE if job.is_automatic else _USERS_SHARE,
            )
            leading = stepped or optimizers
            is_finite = _are_finite([p for each in leading for p in parameters_in(each) if _is_trained(p)])
        self._ask(messages.StoreSnapshot(job.number, image))
        counts = [OptimizerState(each).own_step_count() or self._steps_taken.get(each, 0) for each in leading]
        return messages.SnapshotPart(
            files=self._files_of(image),
            headroom=draft.headroom,
            skipped=skipped,
            step=max(counts, default=steps_by_hand),
            items=items,
            run=hash(min((identities.key_of(each) or 0 for each in leading), default=0)),
            is_finite=is_finite,
            is_split=any(
                (adapter.splits or adapter.view(value)) and id(value) in pickler.met
                for adapter, value in spread_objects()
                if adapter.splits or isinstance(value, Optimizer)
            ),
            device=str(self._device),
            names=sorted({re.split(r"\W", name)[0] for each in named for name in (each.label, *each.names)}),
            loaders=list(filter(None, map(_loader_note, named, states.saved))),
            missed=_missed(named, states.saved, stepped),
            classes_without_adapter=sorted(
                {type(e).__name__ for e in pickler.met.values() if _is_doubtful(e)}
            ),
        )

    def _files_of(self, image: Image) -> dict[tuple[str, int], int]:
        return {
            (self._node, os.fstat(file.descriptor).st_ino): file.size
            for at, file in enumerate(image.files)
            if at not in image.lent and file.descriptor is not None
        }

    def _header(self, variables: Mapping[str, Any]) -> SnapshotHeader:
        return SnapshotHeader(
            os.getpid(),
            remade_groups.recipes(),
            list(sys.path),
            sorted(self._namespace.submodules),
            {name: (label, linecache.getlines(name)) for name, label in stack_frames.labels.items()},
            flags().values,
            exact_copies.hooks_made(),
            get_random_state(),
            {
                n: v
                for n, v in self._kept.by_name(variables)[::-1]
                if type(v) in SCALARS and sys.getsizeof(v) < 1000
            },
        )

    def _pickle(
        self, variables: dict[str, Any], named: list[Named], header: SnapshotHeader, *, is_lean: bool
    ) -> tuple[SnapshotPickler, dict[str, str]]:
        """Pickle the variables, and then what refers to them. Also return why anything was skipped."""
        kept, layout = self._kept.for_snapshot()
        values = variables | kept
        too_large = {n: "too large" for n, v in values.items() if is_lean and not self._kept.is_essential(v)}
        pickler, skipped = self._pickle_variables(values, too_large)
        header.left_out = sorted(values.keys() & skipped.keys())
        self._kept.note_unsaved({name: values[name] for name in header.left_out}, pickler.met)
        skipped |= _writable_maps(variables, pickler.met.values())
        alive = [weight for each in self.trial_weights if (weight := each()) is not None]
        if self.trial_weights and not any(id(weight) in pickler.met for weight in alive):
            skipped[TRIALS_MODEL] = "no variable holds it"
        unheld = {e.names[0]: e.value for e in named if e.kind != "loader" and id(e.value) not in pickler.met}
        try:
            SnapshotPickler(pickler.omitted).dump(unheld)
        except Exception:
            unheld = {}
        pickler.dump(unheld)
        taken = [(each, count) for each, count in self._steps_taken.items() if id(each) in pickler.met]
        pickler.dump((self._namespace.bookkeeping(pickler.met), taken, layout))
        return pickler, skipped

    def _pickle_variables(
        self, variables: dict[str, Any], skipped: dict[str, str]
    ) -> tuple[SnapshotPickler, dict[str, str]]:
        omitted: dict[int, Any] = {}
        while True:
            variables = {name: value for name, value in variables.items() if name not in skipped}
            pickler = SnapshotPickler(omitted)
            try:
                pickler.dump((variables, self._namespace.merger.pinned))
            except NoRoomForSnapshot:
                raise
            except Exception:
                if not (failures := _failures(variables, omitted)):
                    raise
                skipped |= failures
            else:
                if not pickler.refusing:
                    return pickler, skipped
                blamed = unpicklable.blame(variables, pickler.refusing.keys(), omitted.keys())
                for path, value in blamed.items():
                    omitted[id(value)] = value
                    skipped[path] = pickler.refusing.get(id(value), unpicklable.described(value))
                if not blamed:  # they are made anew by each pickling, or held where no path leads
                    skipped["(inside another variable)"] = ", ".join(sorted(set(pickler.refusing.values())))
                    return pickler, skipped
                skipped |= {n: unpicklable.described(v) for n, v in variables.items() if id(v) in omitted}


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


def _missed(named: list[Named], saved: list[SavedObject], stepped: list[Any]) -> dict[str, bool]:
    """The models and optimizers in training that the pickle lacks, each with whether its state was saved."""
    weights = {id(each) for optimizer in stepped for each in parameters_in(optimizer)}
    return {
        each.label: bool(own.entries)
        for each, own in zip(named, saved, strict=True)
        if not own.is_pickled
        if any(each.value is optimizer for optimizer in stepped)
        or (each.kind == "model" and not weights.isdisjoint(map(id, each.value.parameters())))
    }


def _loader_note(named: Named, saved: SavedObject) -> str:
    """What a loader that is in the middle of a pass does after a restore."""
    loader, label = named.value, named.label
    if named.kind != "loader":
        return ""
    if isinstance(loader, RankLoader):
        taken, goes_on = loader._batches_taken(), loader.batch_sampler.shuffle
    else:
        taken, goes_on = batches_taken(loader), bool(saved.entries)
    if taken is None:
        return (
            f"`{label}` goes on from its saved place." if goes_on and not hasattr(loader, "dataset") else ""
        )
    if goes_on:
        return f"`{label}` goes on after batch {taken:,}."
    return f"`{label}` had given {taken:,} batches of a pass, and starts that again."


def _is_trained(parameter: torch.Tensor) -> bool:
    is_plain = exact_copies.is_leaf(parameter) and not torch.nn.parameter.is_lazy(parameter)
    return is_plain and parameter.requires_grad


@torch.no_grad()
def _are_finite(weights: list[torch.Tensor]) -> bool:
    own = [each for each in map(to_local, weights) if exact_copies.has_numbers(each) and each.numel()]
    try:
        ends = [end.isfinite() for each in own for end in torch.aminmax(each.real)]
        return not ends or bool(torch.stack([each.to(ends[0].device) for each in ends]).all())
    except RuntimeError:  # the card is full, or torch cannot compare this dtype
        return False


def _writable_maps(names: Mapping[str, Any], met: Iterable[Any]) -> dict[str, str]:
    maps = [each for each in met if type(each) is np.memmap and each.mode in ("r+", "w+") and each.filename]
    known_as = {id(value): name for name, value in list(names.items())} if maps else {}
    reason = "a writable memory map, whose file is not rewound"
    return {known_as.get(id(each), f"(a map of {each.filename})"): reason for each in maps}


def _is_doubtful(value: Any) -> bool:
    return issubclass(type(value), torch.nn.Module | Optimizer) and lacks_adapter(value)
