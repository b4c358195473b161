"""A rank's side of restoring a snapshot. It changes nothing until every rank is ready.

- Between calls, the variables are unpickled. An object that is still alive gets its saved contents, and only
  the others are built.
- If a model has been rebuilt under its name, it stays, and the saved state is written into it.
- In a paused run only training state is written, so the run's own variables go on.
- On other ranks than those that took it, only what cannot depend on the rank is restored.
"""

import contextlib
import gc
import io
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch

from nbkit._torch import exact_copies, remade_groups
from nbkit._torch.loaders import is_iterated_elsewhere
from nbkit.distributed import get_rank, get_world_size
from nbkit.distributed.loader import RankLoader
from nbkit.errors import GroupError
from nbkit.group.codec.pickler import SCALARS
from nbkit.group.protocol import jobs, stack_frames
from nbkit.group.protocol.image import MappedImage
from nbkit.group.snapshot.header import SnapshotHeader, read_header
from nbkit.group.snapshot.identities import identities
from nbkit.group.snapshot.in_place import Pairs, StateWrite, is_rebuilt, pair_up, plan_writes
from nbkit.group.snapshot.loading import UnpickleContext
from nbkit.group.snapshot.naming import Named, named_objects
from nbkit.group.snapshot.pickler import deep_and_quiet
from nbkit.group.snapshot.states import parts_by_name
from nbkit.group.snapshot.taking import KeptLocals, variables_of
from nbkit.group.snapshot.unpicklable import MissingObject
from nbkit.group.sync.merging import fields_of, marks_of
from nbkit.group.sync.namespace import Namespace
from nbkit.parallel import has_state
from nbkit.parallel.optimizers import inner_optimizers, parameters_in
from nbkit.runtime.flag_table import adopt_flags
from nbkit.runtime.seeds import set_random_state
from nbkit.training import load_checkpoint
from nbkit.training.ema import averages_set_aside

_USABLE_DEVICE_SHARE = 0.9
_PLAIN_DATA = (*SCALARS, list, dict, tuple, set, torch.Tensor, torch.nn.Parameter, np.ndarray)
_CODE = type, types.FunctionType, types.ModuleType


class SnapshotRestorer:
    """One restore. ``commit`` returns once every rank has called it. ``run`` returns notes for the user."""

    def __init__(
        self,
        job: jobs.Restore,
        namespace: Namespace,
        kept: KeptLocals,
        steps_taken: Any,
        device: torch.device,
        commit: Callable[[], None],
    ) -> None:
        self._job, self._namespace, self._kept, self._steps_taken = job, namespace, kept, steps_taken
        self._device, self._commit = device, commit
        image = job.images[get_rank() % len(job.images)] if job.images else job.image
        if image is None:
            raise LookupError(
                "This rank's part of the snapshot is gone. A newer one has displaced it, or it ended with "
                "its host. Choose one from group.snapshots."
            )
        self._image = MappedImage(image)
        self._header: SnapshotHeader
        self._file: io.BytesIO
        self._header, self._file = read_header(image)
        self._notes: list[str] = []
        self.steps_by_hand = self._header.steps_by_hand

    def run(self, call: int, stepped: Callable[[], list[Any]], *, is_paused: bool) -> list[str]:
        """``stepped`` lists the optimizers of the paused run, or of the last call that trained."""
        identities.refresh()
        with deep_and_quiet():
            present = named_objects(self._kept.by_name(variables_of(self._namespace)), stepped())
            pairs = pair_up(self._header.objects, present)
            if is_paused:
                pairs = [(saved, each) for saved, each in pairs if each.kind != "loader"]
                self._check_covered(present, pairs, stepped())
            if self._job.checkpoint:
                self._load_checkpoint(pairs)
            elif is_paused:
                self._rewind(pairs)
                if self.steps_by_hand and not stepped():
                    self._notes.append("A tensor outside any module goes back only when nothing is running.")
            else:
                del present
                self._replace_variables(pairs, call)
        if len(self._job.images) in (0, get_world_size()) and not self._job.checkpoint:
            set_random_state(self._header.random)
        torch.clear_autocast_cache()
        return self._notes

    def _check_covered(self, present: list[Named], pairs: Pairs, stepped: list[Any]) -> None:
        weights = {id(each) for optimizer in stepped for each in parameters_in(optimizer)}
        paired = {id(each) for _, each in pairs}
        absent = [e for e in present if id(e) not in paired and e.kind != "loader"]
        for each in absent:
            own = each.value.parameters() if each.kind == "model" else [each.value]
            if not weights.isdisjoint(map(id, own)):
                raise GroupError(
                    f"The snapshot has no model called `{each.label}`, so nothing was restored. It has "
                    f"{_listed([saved.label for saved in self._header.objects]) or 'no training state'}. To "
                    "get those back, stop the run with group.interrupt(), and restore again."
                )
        if absent:
            self._notes.append(
                f"The snapshot lacks {_listed([e.label for e in absent])}, which did not go back."
            )

    def _rewind(self, pairs: Pairs) -> None:
        with averages_set_aside():
            writes, misfits = plan_writes(
                [(saved, each) for saved, each in pairs if saved.entries or saved.problem]
            )
            if misfits:
                raise GroupError(
                    f"The snapshot does not fit the paused run, so nothing was restored. {_reasons(misfits)} "
                    "To get its own objects back, stop the run with group.interrupt(), and restore again."
                )
            self._commit()
            self._write(writes)
            for each in writes:
                each.rewind_buffers(self._image)

    def _write(self, writes: list[StateWrite]) -> None:
        for each in writes:
            each.write(self._image)
            if each.saved.kind == "optimizer":
                for optimizer in (each.target, *inner_optimizers(each.target).values()):
                    self._steps_taken[optimizer] = each.saved.steps

    def _load_checkpoint(self, pairs: Pairs) -> None:
        """Reshard, through the checkpoint that the kernel has written."""
        state = {saved.names[0]: each.value for saved, each in pairs if saved.entries}
        absent = [each for each in self._header.objects if each.entries and each.names[0] not in state]
        if models := [each.label for each in absent if each.kind == "model"]:
            raise GroupError(
                f"The snapshot was taken on other ranks or devices, so nothing was restored. Build "
                f"{_listed(models)} here first, under that name and with an optimizer. Then run "
                "group.restore(), since group.recover() would drop them."
            )
        with warnings.catch_warnings(action="ignore"):  # of the random state, as is said below
            load_checkpoint(str(self._job.checkpoint), restore_rng=False, **state)
        for saved, each in pairs:
            if saved.kind == "optimizer":
                self._steps_taken[each.value] = saved.steps
        labels = [each.label for _, each in pairs]
        self._notes.append(f"It was taken on other ranks or devices, so only {_listed(labels)} went back.")
        self._note_other_numbers()

    def _note_other_numbers(self) -> None:
        """A number that is set here may depend on the world size, so it stays. But it may be a counter."""
        present = dict(self._kept.by_name(variables_of(self._namespace))[::-1])
        differing = [
            f"`{name}` was {value!r:.20}"
            for name, value in self._header.scalars.items()
            if type(present.get(name)) is type(value) and present[name] != value
        ]
        if differing:
            self._notes.append(f"These keep their present values: {', '.join(differing[:8])}.")

    def _replace_variables(self, pairs: Pairs, call: int) -> None:
        header, is_resized = self._header, len(self._job.images) not in (0, get_world_size())
        self._prepare()
        writes = self._writes_into_rebuilt(pairs)
        loaders = [(s, e) for s, e in pairs if e.kind == "loader" and not isinstance(e.value, RankLoader)]
        in_use = {s.key: e for s, e in loaders if s.entries and is_iterated_elsewhere(e.value)}
        del pairs[:], loaders
        groups = (
            remade_groups.whole_groups_for(header.groups, len(self._job.images))
            if is_resized
            else remade_groups.groups_for(header.groups, call)
        )
        loading = UnpickleContext(groups, self._image, header)
        for each in writes:
            loading.substitute(each.saved.parts, parts_by_name(each.target), each.storages())
        for key, named in in_use.items():
            loading.substitute({"": key}, {"": named.value}, {})
            self._notes.append(f"`{named.label}` has an open iterator, and goes on from where that is.")
        cleared = not writes and self._make_room(loading)
        try:
            with loading:
                reader = pickle.Unpickler(self._file, buffers=loading.buffers())
                (variables, _), unheld, (bookkeeping, taken, layout) = (
                    reader.load(),
                    reader.load(),
                    reader.load(),
                )
            self._commit()
        except BaseException:
            if cleared:
                print(
                    "nbkit: the variables were dropped to make room on the GPU, so restore again.",
                    file=sys.stderr,
                )
            raise
        del reader
        living = [identities.find(each.key) for each in header.objects if each.key and not each.is_pickled]
        built = {
            name: value
            for name, value in unheld.items()
            if not (
                loading.was_alive(value)
                or type(value) is MissingObject
                or any(value is each for each in living)
            )
        }
        if built:
            self._notes.append(f"No variable held what is now {_listed(list(built))}.")
        has_dropped = not (writes or is_resized) and self._drop_later_variables(variables)
        with loading:
            loading.write()
        self._write(writes)
        self._steps_taken.update(taken)
        before = variables_of(self._namespace)
        if is_resized:
            self._take_portable(variables | built, writes)
        else:
            if writes:
                self._put_beside_rebuilt(variables | built, before, bookkeeping)
            else:
                self._namespace.replace(variables | built, header.left_out, bookkeeping, self._job)
            self._kept.from_snapshot(layout)
            self._write_what_no_pickle_holds({*in_use, *(each.saved.key for each in writes)})
        if header.pid != os.getpid():
            adopt_flags(header.flags)
        if loading.failures:
            self._notes.append(
                f"These could not be rebuilt, so make them again: {'; '.join(loading.failures[:4])}."
            )
        if loading.has_built or has_dropped:
            del before, loading
            gc.collect()  # models hold cycles, and the old ones hold as much memory as the new

    def _drop_later_variables(self, variables: dict[str, Any]) -> bool:
        """They go before anything is rebuilt, since they may be what fills the card."""
        later = variables_of(self._namespace).keys() - variables.keys() - set(self._header.left_out)
        for name in later:
            del self._namespace.names[name]
        return bool(later)

    def _writes_into_rebuilt(self, pairs: Pairs) -> list[StateWrite]:
        """Plan to write into the objects that are new under their names, if a model is among them."""
        new = [(saved, each) for saved, each in pairs if is_rebuilt(saved, each)]
        if not any(each.kind in ("model", "weight") for _, each in new):
            return []
        writes, misfits = plan_writes(
            [(saved, each) for saved, each in new if saved.entries or saved.problem]
        )
        unfit = {id(each.value) for _, each in new if each.label in misfits}
        writes = [each for each in writes if id(getattr(each.target, "optimizer", None)) not in unfit]
        if misfits:
            self._notes.append(f"What did not fit was replaced by the snapshot's own. {_reasons(misfits)}")
        if not all(
            any(each.value is write.target for write in writes) for _, each in new if each.kind == "model"
        ):
            return []
        self._notes.append(
            f"The saved state was written into the new {_listed([w.saved.label for w in writes])}."
        )
        return writes

    def _put_beside_rebuilt(self, saved: dict[str, Any], before: dict[str, Any], bookkeeping: Any) -> None:
        """Definitions and objects stay. Plain data goes back, also in their attributes, and is named."""
        values, changed = {}, []
        for name, value in saved.items():
            if name not in before or type(before[name]) in _PLAIN_DATA or has_state(before[name]):
                values[name] = value
            elif before[name] is not value and type(before[name]).__name__ == type(value).__name__:
                own, then = (fields_of(each) or {} for each in (before[name], value))
                for key in (own.keys() & then.keys()) if isinstance(own, dict) else ():
                    if type(own[key]) in SCALARS and type(then[key]) in SCALARS and own[key] != then[key]:
                        own[key] = then[key]
                        changed.append(f"{name}.{key}")
        for name in self._namespace.add_restored(values, bookkeeping):
            if name in before and not has_state(values[name]) and _differs(before[name], values[name]):
                changed.append(name)
        if changed:
            self._notes.append(f"These went back too: {_listed(sorted(changed))}.")

    def _take_portable(self, variables: dict[str, Any], writes: list[StateWrite]) -> None:
        """Assign what is the same on any rank. Data and samplers may have been made for the old size."""
        scalars = [read_header(each)[0].scalars for each in self._job.images]
        values = {
            name: value
            for name, value in variables.items()
            if name.isidentifier()
            and name not in self._namespace.names
            and (
                issubclass(type(value), _CODE)
                or (type(value) in SCALARS and all(each.get(name, ()) == value for each in scalars))
            )
        }
        values |= {
            each.label if each.label.isidentifier() else each.names[0]: value
            for each in self._header.objects
            if each.kind != "loader" and each.key and (value := identities.find(each.key)) is not None
            if all(each is not write.saved for write in writes)
        }
        self._note_other_numbers()
        self._namespace.assign(values)
        if left := sorted(
            name for name in variables.keys() - self._namespace.names.keys() if name.isidentifier()
        ):
            self._notes.append(f"It was taken on {len(scalars)} ranks, so make these again: {_listed(left)}.")

    def _write_what_no_pickle_holds(self, apart_from: set[Any]) -> None:
        """That is a loader's place, which lies in an iterator, and the state of what cannot be pickled."""
        for saved in self._header.objects:
            target = identities.find(saved.key) if saved.key and saved.key not in apart_from else None
            is_wanted = saved.kind == "loader" or not saved.is_pickled
            if is_wanted and saved.entries and not isinstance(target, RankLoader | None):
                try:
                    self._write([StateWrite(saved, target, {})])
                except Exception as error:
                    self._notes.append(f"`{saved.label}` could not go back: {error!r:.200}.")

    def _prepare(self) -> None:
        header = self._header
        sys.path += [entry for entry in header.path if entry not in sys.path]
        for name in header.submodules:
            with contextlib.suppress(ImportError):  # the cell that asked for it may have failed likewise
                import_module(name)
        for filename in header.sources.keys() - stack_frames.labels.keys():
            self._namespace.register(filename, *header.sources[filename])
        exact_copies.skip_hook_ids(header.hooks_made)

    def _make_room(self, loading: UnpickleContext) -> bool:
        """Drop the old variables if the GPU has no room for what must be built, and say whether it did.

        Normally that is built beside them, so that a failure costs nothing.
        """
        if not (needed := loading.new_device_bytes()):
            return False
        torch.cuda.empty_cache()
        # DDP's buckets are as large as its weights, and are in no snapshot.
        if 2 * needed < _USABLE_DEVICE_SHARE * torch.cuda.mem_get_info(self._device)[0]:
            return False
        self._kept.clear()
        self._namespace.clear(sparing=self._header.left_out)
        gc.collect()
        return True


def _differs(first: Any, second: Any) -> bool:
    """Whether plain data differs, apart from its tensors."""

    def marks(value: Any) -> Any:
        return marks_of(value, lambda part: "tensor" if isinstance(part, torch.Tensor | np.ndarray) else None)

    return bool(marks(first) != marks(second))


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:8]) + (" and more" if names[8:] else "")


def _reasons(misfits: dict[str, str]) -> str:
    return " ".join(f"`{label}`: {reason}." for label, reason in list(misfits.items())[:4])
