"""Edits that the notebook makes to the user's own modules and their classes, such as ``config.lr = 0.1``.

Ranks import a module for themselves, so only what was edited is sent: the rest may differ by rank on purpose.
A module is watched from the first call at which the notebook holds it, or anything that it defines. What was
edited before then is told from the notebook's assignments, and from the constants in the module's source.
"""

import argparse
import ast
import contextlib
import functools
import linecache
import pickle
import sys
import types
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from nbkit._torch.late_import import at_each_import
from nbkit.display import notebook_shell
from nbkit.group.codec.pickler import SCALARS
from nbkit.group.protocol.deltas import ModuleEdit
from nbkit.group.sync import merging
from nbkit.group.sync.journal import ABSENT, Journal

_DATA = (*SCALARS, dict, list, set, tuple, argparse.Namespace, types.SimpleNamespace)


@dataclass
class _WatchedModule:
    """One module. A reload gives it a new ``spec``."""

    spec: Any
    marks: dict[str, merging.Marks] = field(default_factory=dict)
    edits: dict[tuple[str, merging.Path], ModuleEdit] = field(default_factory=dict)


class ModuleWatcher:
    """The kernel's record of edits. There is one for the process, since fresh ranks need them all."""

    def __init__(self) -> None:
        self.count = 0
        self._watched: dict[str, _WatchedModule] = {}
        self._local: Mapping[str, Any] = {}
        self._cells_read = 0
        self._assigned: set[tuple[str, ...]] = set()

    def since(self, count: int, local: Mapping[str, Any]) -> list[ModuleEdit]:
        """The edits after the first ``count``, among the modules whose names are in ``local``."""
        if not local:
            return []
        self._local, namespace = local, vars(sys.modules["__main__"])
        for name in self._held(namespace) | self._watched.keys():
            if (module := sys.modules.get(name)) is not None:
                self._look_at(name, module, namespace)
        edits = (each for watched in self._watched.values() for each in watched.edits.values())
        return sorted((each for each in edits if each.number > count), key=lambda each: each.number)

    def _held(self, namespace: dict[str, Any]) -> set[str]:
        names = set()
        for value in list(namespace.values()):
            kind = type(value)
            if kind is types.ModuleType:
                names.add(vars(value).get("__name__"))
            else:
                names.add(
                    (value if kind is types.FunctionType or issubclass(kind, type) else kind).__module__
                )
        if not (held := self._local.keys() & names):
            return held
        self._read_cells()
        modules = (each for chain in self._assigned for each in _follow(chain, namespace))
        return held | (
            self._local.keys() & {each.__name__ for each in modules if type(each) is types.ModuleType}
        )

    def _read_cells(self) -> None:
        shell, file = notebook_shell(), getattr(sys.modules["__main__"], "__file__", "")
        cells = shell.history_manager.input_hist_parsed if shell else ["".join(linecache.getlines(file))]
        for source in cells[self._cells_read :]:
            with contextlib.suppress(SyntaxError, ValueError):
                self._assigned.update(_written_chains(ast.parse(source)))
        self._cells_read = len(cells)

    def _look_at(self, name: str, module: Any, namespace: dict[str, Any]) -> None:
        watched = self._watched.get(name)
        if watched is None or watched.spec is not module.__spec__:
            watched = self._watched[name] = _WatchedModule(module.__spec__)
            self._record(name, "", (), ABSENT)
        for owner_name, owner in _owners(module):
            fields = {key: value for key, value in vars(owner).items() if _is_setting(key, value, name)}
            before, marks = (
                watched.marks.get(owner_name),
                {
                    (key, *path): mark
                    for key, value in fields.items()
                    for path, mark in merging.marks_of(value, self._identity).items()
                },
            )
            if before is None:
                paths: set[merging.Path] = {
                    (key,) for key in self._edited_earlier(module, owner_name, fields, namespace)
                }
            else:
                paths = merging.outermost(merging.changed(before, marks)) if marks != before else set()
            for path in sorted(paths, key=str):
                value = merging.at(fields, path) if path in marks else ABSENT
                if value is not ABSENT or path[1:] or path[0] not in vars(owner):
                    self._record(name, owner_name, path, value)
            watched.marks[owner_name] = marks

    def _record(self, module: str, owner: str, path: merging.Path, value: Any) -> None:
        self.count += 1
        try:
            edit = ModuleEdit(
                self.count, module, owner, path, None if value is ABSENT else cloudpickle.dumps(value)
            )
        except Exception as error:
            advice = "Set it in a %%ranks cell."
            warnings.warn(
                f"The ranks cannot follow {owner or module}.{path[0]}: {error}. {advice}", stacklevel=1
            )
        else:
            self._watched[module].edits[owner, path] = edit

    def _identity(self, value: Any) -> Hashable:
        """Plain data and the user's own objects are compared field by field. Any other counts by identity."""
        kind = type(value)
        is_own = kind.__module__ in self._local and not issubclass(kind, torch.nn.Module | type)
        return None if is_own or issubclass(kind, _DATA) else f"object {id(value)}"

    def _edited_earlier(
        self, module: Any, owner_name: str, fields: dict[str, Any], namespace: dict[str, Any]
    ) -> Iterator[str]:
        owner = vars(module)[owner_name] if owner_name else module
        for key, constant in _constants(module.__spec__.origin, owner_name).items():
            if key in fields and (
                type(fields[key]) is not type(constant) or repr(fields[key]) != repr(constant)
            ):
                yield key
        for chain in self._assigned:
            found = _follow(chain, namespace)
            for each, key in zip(found, chain[1:], strict=False):
                if each is owner and key in fields and (key == chain[-1] or not self._identity(fields[key])):
                    yield key
            if found and type(found[0]) not in SCALARS and not self._identity(found[0]):
                yield from (key for key, value in fields.items() if value is found[0])


module_watcher = ModuleWatcher()


class ModuleEditor:
    """A rank's side. It keeps the edits, to make them again whenever their module is imported."""

    def __init__(self) -> None:
        self._edits: dict[str, list[ModuleEdit]] = {}

    def receive(self, edits: list[ModuleEdit]) -> None:
        for edit in edits:
            if edit.module not in self._edits:
                at_each_import(edit.module, functools.partial(self._after_import, edit.module))
            earlier = self._edits.get(edit.module, []) if edit.path else []
            others = [each for each in earlier if (each.owner, each.path) != (edit.owner, edit.path)]
            self._edits[edit.module] = [*others, edit]

    def _after_import(self, module: str) -> None:
        self.apply(self._edits[module], Journal())

    def apply(self, edits: list[ModuleEdit], journal: Journal) -> None:
        """Make the edits to those modules that have been imported."""
        for _, module, class_name, path, pickled in edits:
            if not path or (owner := sys.modules.get(module)) is None:
                continue
            try:
                owner = getattr(owner, class_name) if class_name else owner
                value = ABSENT if pickled is None else pickle.loads(pickled)
                if path[1:]:
                    holder = merging.at(getattr(owner, str(path[0])), path[1:-1])
                    journal.set_item(merging.fields_of(holder), path[-1], value)
                else:
                    journal.set_attribute(owner, str(path[0]), value)
            except Exception as error:
                label = f"{class_name or module}.{path[0]}"
                print(
                    f"nbkit: the notebook's edit of {label} cannot be made here: {error!r}", file=sys.stderr
                )


def _owners(module: Any) -> list[tuple[str, Any]]:
    classes = [
        (key, value)
        for key, value in list(vars(module).items())
        if issubclass(type(value), type) and (value.__module__, value.__name__) == (module.__name__, key)
    ]
    return [("", module), *classes]


def _is_setting(key: str, value: Any, module: str) -> bool:
    """Whether an attribute is public, and is data or the notebook's own code."""
    if key.startswith("_") or type(value) is types.ModuleType:
        return False
    if type(value) is types.FunctionType or issubclass(type(value), type):
        return bool(value.__module__ != module)
    return not hasattr(type(value), "__get__")


def _written_chains(tree: ast.AST) -> Iterator[tuple[str, ...]]:
    """The dotted names that code assigns to or updates. "" stands for an index, or for ``update``."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                target: ast.expr = node
            case ast.Call(ast.Attribute(value, "update" | "append" | "extend")):
                target = ast.Subscript(value, value)
            case _:
                continue
        keys = []
        while isinstance(target, ast.Attribute | ast.Subscript):
            keys.append(getattr(target, "attr", ""))
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id, *reversed(keys)


def _follow(chain: tuple[str, ...], namespace: dict[str, Any]) -> list[Any]:
    """The objects along a dotted name, for as long as it leads through modules and classes."""
    found, fields = [], namespace
    for key in chain[:-1]:
        if key not in fields:
            break
        found.append(each := fields[key])
        fields = vars(each) if issubclass(type(each), type | types.ModuleType) else {}
    return found


def _constants(file: str, class_name: str) -> dict[str, Any]:
    """The names that a module or one of its classes sets to a literal, and that its file never sets again."""
    try:
        linecache.checkcache(file)
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    classes = (each.body for each in tree.body if isinstance(each, ast.ClassDef) and each.name == class_name)
    names = [
        each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    ]
    names += [name for chain in _written_chains(tree) for name in chain]
    constants = {}
    for statement in next(classes, []) if class_name else tree.body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                pairs = [(target, value)]
            case _:
                continue
        for target, value in pairs:
            if isinstance(target, ast.Name) and names.count(target.id) == 1:
                with contextlib.suppress(ValueError, TypeError):
                    if type(constant := ast.literal_eval(value)) in (*SCALARS, tuple):
                        constants[target.id] = constant
    return constants
