"""Noticing a notebook edit that the ranks will not see, because the name is their own."""

import argparse
import dataclasses
import reprlib
import types
from collections.abc import Iterable, Mapping
from typing import Any

_CONFIGS = (dict, list, set, argparse.Namespace, types.SimpleNamespace)
_glance = reprlib.Repr()
_glance.maxlevel, _glance.maxdict, _glance.maxlist, _glance.maxset = 3, 50, 10, 10
_glance.maxstring = _glance.maxother = 2000


def _looks(value: Any) -> str:
    """A short repr of a config, enough to see an edit. Other values may be huge, and count by identity."""
    return _glance.repr(value) if isinstance(value, _CONFIGS) or dataclasses.is_dataclass(value) else ""


class ShadowedEdits:
    """Remembers a glance at the notebook's value of each name that the ranks own."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Any, str]] = {}

    def watch(self, names: Iterable[str], namespace: Mapping[str, Any]) -> None:
        """Remember what the notebook holds under names that the ranks have just taken."""
        for name in names:
            if name in namespace:
                self._seen[name] = namespace[name], _looks(namespace[name])
            else:
                self._seen.pop(name, None)
        for name in self._seen.keys() - namespace.keys():
            del self._seen[name]  # so that `del` in the notebook frees the value

    def notes(self, names: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
        """A line for each of these names that has changed since it was last watched."""
        changed = [
            name for name in sorted(names) if name in namespace and self._changed(name, namespace[name])
        ]
        self.watch(changed, namespace)
        return [
            f"nbkit: `{name}` changed in the notebook, but the ranks keep the `{name}` that they assigned. "
            f"To replace theirs, run group.push({name}={name})."
            for name in changed
        ]

    def _changed(self, name: str, value: Any) -> bool:
        if name not in self._seen:
            return not isinstance(value, types.ModuleType)
        return self._seen[name][0] is not value or self._seen[name][1] != _looks(value)
