"""A rank's ``__main__``: its own names, over copies of the notebook's."""

import ast
import contextlib
import linecache
import sys
import types
import weakref
from collections.abc import Collection, Container, Iterator, MutableMapping
from importlib import import_module
from typing import Any, NamedTuple

from nbkit.group.codec import definitions
from nbkit.group.protocol import stack_frames
from nbkit.group.protocol.deltas import PREDEFINED, Contents, NamespaceDelta, Receipt, Stamp
from nbkit.group.protocol.jobs import Restore
from nbkit.group.sync import class_edits, merging, outbound
from nbkit.group.sync.environment import Reloader, follow
from nbkit.group.sync.journal import ABSENT
from nbkit.group.sync.merger import MOST_OBJECTS, StateMerger, holds_units, is_too_large_to_merge
from nbkit.group.sync.merging import Marks
from nbkit.group.sync.module_edits import ModuleEditor


class Namespace:
    """Loads deltas, runs cells, and tracks which names are the notebook's and which are the rank's own."""

    def __init__(self, **predefined: Any) -> None:
        self.module = sys.modules["__main__"] = types.ModuleType("__main__")
        self.names = vars(self.module)
        self.names.update(predefined, __builtins__=sys.modules["builtins"])
        self._borrowed: dict[str, Any] = {}  # what the notebook sent, under the names that still hold it
        self.merger = StateMerger()
        self._marks: dict[str, Marks | None] = {}  # of borrowed values, as they arrived
        self._stamps: dict[str, Stamp] = {}  # of borrowed values, which notebook object each came from
        self._needs_full_report = False  # after a restore or a change of notebook, a receipt lists all
        self.submodules: set[str] = set()
        """The modules that cells have imported by a dotted name, which no variable holds."""
        self.set_aside: dict[str, Any] = {}
        """The rank's variables while a script has ``__main__``."""
        self._owned: set[str] = set()
        self._taken_again: list[str] = []
        self._links: dict[int, weakref.ref[Any]] = {}
        self._too_large: set[str] = set()  # the names that a line has been printed about
        self._unloaded: list[NamespaceDelta] = []
        self._last_loss = self._notebook = 0
        self._inherited: dict[str, tuple[int, int]] = {}  # by name, the notebook that sent it, and its id
        self._reloader, self._module_edits = Reloader(), ModuleEditor()
        self._editions: dict[str, int] = {}  # of the classes that cells have defined here
        self._edited: dict[str, int] = {}  # classes whose instances have yet to be looked for

    def prepare(self, deltas: list[NamespaceDelta]) -> None:
        """Apply the part of each delta that is never sent again. This must not be interrupted."""
        if deltas:
            self.merger.journal.redo()
        self._unloaded = list(deltas)
        news = [changes for delta in deltas for changes in delta.changes]
        for delta in deltas:
            if delta.notebook != self._notebook:
                self._change_notebook(delta.notebook)
            for filename, (label, lines) in delta.sources.items():
                self.register(filename, label, lines)
            self.merger.retire(delta.retired)
            self._take_over(delta.pulled)
            self._forget(delta)
        for changes in news:
            self._edited |= changes.editions
            follow(changes)
            self._module_edits.receive(changes.module_edits)
        if deltas:
            self._reloader.update(news)
        for changes in news:
            self._module_edits.apply(changes.module_edits, self.merger.journal)

    def load(self) -> None:
        """Bring the notebook's names up to date."""
        while self._unloaded:
            delta = self._unloaded[0]
            if self._last_loss > delta.last_loss:
                raise RuntimeError(
                    "This call builds on notebook values that an earlier one failed to bring, so nothing "
                    "ran. Run it again."
                )
            self._forget(delta)  # the one before may just have brought them
            for module in delta.submodules:
                import_module(module)
            if delta.variables:
                try:
                    _, values, parts = delta.variables.load()
                finally:
                    overruled = self.merger.settle()
                self._borrow(delta, values, parts, overruled)
            del self._unloaded[0]
        outbound.linked.clear()
        if conflicts := self.merger.conflicts:
            self.merger.conflicts = []
            name = max(name for name, _ in conflicts) or "NAME"
            fields = ", ".join(sorted(f"`{field}`" for _, field in conflicts)[:4])
            raise RuntimeError(
                f"Both the notebook and this rank have changed {fields}, in ways that cannot be merged, so "
                "the call did not run here. To go on with the rank's, run it again. To replace it with the "
                f"notebook's, run group.push({name}={name}) first."
            )

    def _take_over(self, names: list[str]) -> None:
        """Make these names the rank's own, since the notebook now has only a copy of what the rank holds."""
        for name in self._borrowed.keys() & names if names else ():
            del self._borrowed[name]
            self._owned.add(name)
            self._taken_again.append(name)

    def _forget(self, delta: NamespaceDelta) -> None:
        for name in self._borrowed.keys() & delta.forget if delta.forget else ():
            self.merger.pin(self._borrowed.pop(name))
            self.names.pop(name, None)

    def _borrow(
        self, delta: NamespaceDelta, values: dict[str, Any], parts: dict[int, Any], overruled: set[int]
    ) -> None:
        for name in sorted(values.keys() - self._owned):
            before = self._as_borrowed(name) if name in self._borrowed else None
            ours, fresh, self._stamps[name] = self._borrowed.get(name), values[name], delta.stamps[name]
            then, self._marks[name] = self._marks.get(name), self.merger.marks(fresh)
            fresh = self.merger.merged(name, ours, fresh, then, self._marks[name], name in delta.edited)
            if fresh is ABSENT:
                del self._borrowed[name]  # it is the rank's own from now on
            else:
                if ours is not None and ours is not fresh:
                    self.merger.pin(ours, fresh)
                    self._note_if_too_large(name, ours)
                self.names[name] = self._borrowed[name] = fresh
                if before and ours is not fresh and self.merger.journal.is_recording:
                    self.merger.journal.record(_Replacement(self, name, before, name in delta.edited))
                if not self.merger.holds_any(fresh, overruled):
                    continue
            print(
                f"nbkit: `{name}` changed in the notebook, but the ranks have trained their copy, "
                f"and keep the tensors that they changed. To replace those, run group.push({name}={name}).",
                file=sys.stderr,
            )
        outbound.linked.update(parts)
        self._links |= {token: weakref.ref(part) for token, part in parts.items()}

    def _as_borrowed(self, name: str) -> "_Borrowed":
        return _Borrowed(self._borrowed[name], self._stamps.get(name), self._marks.get(name))

    def _note_if_too_large(self, name: str, replaced: Any) -> None:
        if name not in self._too_large and is_too_large_to_merge(replaced):
            self._too_large.add(name)
            print(
                f"nbkit: `{name}` holds more than {MOST_OBJECTS:,} objects. Only that many are searched for "
                "tensors that the ranks have changed, and the notebook's edit replaces the rest.",
                file=sys.stderr,
            )

    def assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._borrowed.pop(name, None)
            self.names[name] = value
            self._taken_again.append(name)

    def bookkeeping(self, kept: Container[int]) -> tuple[Any, ...]:
        """What tells the notebook's values from the rank's, for a snapshot of the objects with these ids."""
        borrowed = [name for name, value in self._borrowed.items() if self.names.get(name, self) is value]
        links = {token: link for token, link in self._links.items() if id(link()) in kept}
        about = {name: (self._stamps.get(name), self._marks.get(name)) for name in borrowed}
        return about, links, self.merger.records(kept)

    def clear(self, sparing: Collection[str]) -> None:
        for name in [n for n in self.names if not (n.startswith("__") or n in PREDEFINED or n in sparing)]:
            del self.names[name]
        self._borrowed, self._stamps, self._marks, self._links, self._needs_full_report = {}, {}, {}, {}, True
        outbound.linked.clear()
        self.merger.journal.clear()

    def replace(
        self, values: dict[str, Any], sparing: Collection[str], bookkeeping: Any, job: Restore
    ) -> None:
        """Take on a snapshot's variables. Those that it left out stay as they are."""
        self.clear(sparing)
        self.names.update(values)
        about, self._links, records = bookkeeping
        self.merger.take_records(records)
        definitions.serve(job.notebook)
        for name in about.keys() & values.keys():
            stamp, self._marks[name] = about[name]
            if stamp and stamp.notebook == job.notebook and stamp.number in job.origins:
                self._stamps[name] = stamp
            elif self.merger.has_changed(values[name]):
                continue  # the notebook has another object by now, which must not undo the rewind
            self._borrowed[name] = values[name]

    def add_restored(self, values: dict[str, Any], bookkeeping: Any) -> list[str]:
        """Assign some of a snapshot's variables beside the present ones, and return their names.

        One that was only a copy of the notebook's value is left for the notebook to send.
        """
        about = bookkeeping[0]
        own = {
            name: value
            for name, value in values.items()
            if self.names.get(name, ABSENT) is not value
            and (name not in about or holds_units(value) or self.merger.marks(value) != about[name][1])
        }
        self.assign(own)
        return list(own)

    def adopt(self, notebook: int) -> list[str]:
        """Switch to another notebook, or to none, and return the names that are the rank's own."""
        definitions.serve(notebook)
        lent = {name for name, value in list(self._borrowed.items()) if not holds_units(value)}
        return sorted({name for name in list(self.names) if not name.startswith("__")} - lent - PREDEFINED)

    def _change_notebook(self, notebook: int) -> None:
        """Start taking deltas from another notebook. The last one's tensors become the rank's own.

        Its other values stay until the new one sends a value of that name. If calls of an earlier notebook
        were overtaken by a visit, they find things as they left them.
        """
        last, self._notebook = self._notebook, notebook
        if not last:
            return
        self._stamps, self._last_loss, self._needs_full_report = {}, 0, True
        for name in [name for name, value in self._borrowed.items() if holds_units(value)]:
            self._inherited[name] = last, id(self._borrowed.pop(name))
            self._owned.add(name)
        for name, origin in list(self._inherited.items()):
            if origin == (notebook, id(self.names.get(name))):
                self._borrowed[name] = self.names[name]
                self._owned.discard(name)

    def execute(self, source: str, filename: str, label: str) -> Any:
        """Run a cell, and return the value of its last expression."""
        self.register(filename, label, source.splitlines(keepends=True))
        tree = ast.parse(source, filename)
        stores = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self.submodules.update(
            each.name
            for n in ast.walk(tree)
            if isinstance(n, ast.Import)
            for each in n.names
            if "." in each.name
        )
        classes = {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
        self.note_edited_classes(sparing=stores)
        # Identity cannot tell `n = 5` from a borrowed 5, so such cells have their assignments watched.
        scope = _Watched(self.names, self._borrowed) if self._borrowed.keys() & stores else self.names
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        value = None
        with clean_exit():
            exec(compile(tree, filename, "exec", dont_inherit=True), self.names, scope)
            if isinstance(last, ast.Expr):
                code = compile(ast.Expression(last.value), filename, "eval", dont_inherit=True)
                value = eval(code, self.names, scope)
        for name in classes:
            cls = self.names.get(name)
            if isinstance(cls, type) and (edition := class_edits.edition(cls)) != self._editions.get(name):
                self._editions[name] = self._edited[name] = edition
        rest = last and source.splitlines()[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
        return None if rest and rest.lstrip().startswith(b";") else value

    @contextlib.contextmanager
    def as_script(self, attributes: dict[str, Any], *, fresh: bool) -> Iterator[None]:
        """Lend ``__main__`` to a script, emptied if ``fresh``. What the script assigns is kept."""
        before = dict(self.names)
        special = {name: value for name, value in before.items() if name.startswith("__")}
        outer = dict(self.set_aside)
        if fresh:
            self.set_aside.update(before)
            self.names.clear()
        self.names.update(special | attributes)
        try:
            yield
        finally:
            made = {name: value for name, value in self.names.items() if not name.startswith("__")}
            self.set_aside.clear()
            self.set_aside.update(outer)
            for name in attributes:
                self.names.pop(name, None)
            self.names.update(before if fresh else special)
            if fresh:
                self.assign(made)

    def note_edited_classes(self, sparing: Collection[str] = ()) -> None:
        """Name the variables that keep an edited class's old code, once for each edit.

        The names in ``sparing`` are about to be assigned, and are checked again afterwards.
        """
        for name, current in list(self._edited.items()):
            holders = class_edits.outdated(self.names, name, current)
            if kept := [holder for holder in holders if holder not in sparing]:
                print(
                    f"nbkit: the class {name} was edited, but existing instances keep the old code: see "
                    f"`{'`, `'.join(kept[:4])}`. Build them again. A model keeps its weights with "
                    "new.load_state_dict(old.state_dict()), and then needs a new optimizer.",
                    file=sys.stderr,
                )
            if kept or not holders:
                del self._edited[name]

    def receipt(self) -> Receipt | None:
        """Report the names that the call assigned or dropped, or return None if there are none."""
        if self._is_as_last_reported():
            return None
        dropped = [name for name in self._borrowed if name not in self.names]
        self._borrowed = {
            name: value for name, value in list(self._borrowed.items()) if self.names.get(name, self) is value
        }
        owned = self.names.keys() - self._borrowed.keys() - PREDEFINED
        taken = [name for name in owned - self._owned if not name.startswith("__")] + self._taken_again
        dropped += self._owned - owned
        self._owned, self._taken_again = owned, []
        # Hold these strongly between calls, since the kernel assumes that any not reported dead exist.
        outbound.linked.update({t: part for t, ref in self._links.items() if (part := ref()) is not None})
        dead = list(self._links.keys() - outbound.linked.keys())
        for token in dead:
            del self._links[token]
        receipt = Receipt(sorted(taken), sorted(dropped), dead)
        if self._needs_full_report:
            receipt.taken = sorted(name for name in owned if not name.startswith("__"))
            stamps = {name: stamp for name, stamp in self._stamps.items() if name in self._borrowed}
            receipt.anew, self._needs_full_report = Contents(stamps, sorted(self._links)), False
        for lost in filter(None, (delta.if_lost for delta in self._unloaded)):
            receipt.dropped += set(lost.dropped) - owned
            receipt.dead_links += lost.dead_links
            receipt.lost_definitions += lost.lost_definitions
            receipt.last_loss = self._last_loss = lost.last_loss
        self._unloaded = []
        return receipt if any(vars(receipt).values()) else None

    def _is_as_last_reported(self) -> bool:
        """Whether the call has bound no name and was sent nothing, which is the commonest case."""
        if self._links or self._unloaded or self._taken_again or self._needs_full_report:
            return False
        names, borrowed = self.names, self._borrowed
        return (
            len(names) == len(self._owned) + len(borrowed) + len(PREDEFINED)
            and self._owned | PREDEFINED <= names.keys()
            and all(names.get(name, self) is value for name, value in borrowed.items())
        )

    def register(self, filename: str, label: str, lines: list[str]) -> None:
        stack_frames.labels[filename] = label
        linecache.cache[filename] = sum(map(len, lines)), None, lines, filename


class _Borrowed(NamedTuple):
    """A value from the notebook, with the rank's notes on it."""

    value: Any
    stamp: Stamp | None
    marks: Marks | None


class _Replacement:
    """An edit for the journal: a visit has brought a newer value for a name that the run had borrowed.

    What either side writes into its value meanwhile is carried over to the other's.
    """

    def __init__(self, namespace: Namespace, name: str, old: _Borrowed, edited: bool) -> None:
        self._namespace, self._name = namespace, name
        self._merges = edited or holds_units(old.value)  # new plain data replaces the old as a whole
        self._present, self._other = namespace._as_borrowed(name), old
        self._marks = namespace.merger.all_marks(self._present.value)

    def undo(self) -> bool:
        return self._swap(carries=True)

    def redo(self) -> bool:
        return self._swap(carries=self._merges)

    def _swap(self, *, carries: bool) -> bool:
        namespace, name, leaving, coming = self._namespace, self._name, self._present, self._other
        if not namespace.names.get(name, ABSENT) is namespace._borrowed.get(name, None) is leaving.value:
            return False  # it was assigned or deleted
        now = namespace.merger.all_marks(leaving.value)
        if carries and () not in (paths := merging.changed(self._marks, now)):
            merging.carry_over(leaving.value, coming.value, paths, now)
        namespace.names[name] = namespace._borrowed[name] = coming.value
        namespace._marks[name] = coming.marks
        namespace._stamps.pop(name, None)
        namespace._stamps |= {name: coming.stamp} if coming.stamp else {}
        self._present, self._other, self._marks = coming, leaving, namespace.merger.all_marks(coming.value)
        return True


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """``sys.exit(0)`` ends a script or a cell, and is no error."""
    try:
        yield
    except SystemExit as error:
        if error.code not in (None, 0):
            raise


class _Watched(MutableMapping[str, Any]):
    """The namespace itself, except that an assignment ends the borrowing of its name."""

    def __init__(self, names: dict[str, Any], borrowed: dict[str, Any]) -> None:
        self._names, self._borrowed = names, borrowed

    def __getitem__(self, name: str) -> Any:
        return self._names[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._names[name] = value
        self._borrowed.pop(name, None)

    def __delitem__(self, name: str) -> None:
        del self._names[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
