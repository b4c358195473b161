"""Libraries' settings in which ranks follow the kernel: how output looks, and OmegaConf's resolvers."""

import contextlib
import functools
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from nbkit._torch.late_import import when_imported

LibrarySettings = dict[str, dict[str, bytes]]
"""Pickled settings, by library and name."""

# A rank draws inline, whatever the kernel does.
_NOT_FOLLOWED = ("backend", "backend_fallback", "interactive")


class _Library(NamedTuple):
    """How to read and set one library's settings. ``current`` runs before every call, and must be quick."""

    current: Callable[[Any], dict[str, Any]]
    initial: Callable[[Any], dict[str, Any]]
    apply: Callable[[Any, str, Any], object]


def _resolvers(omegaconf: Any) -> dict[str, Any]:
    return omegaconf.basecontainer.BaseContainer._resolvers  # type: ignore[no-any-return]


_LIBRARIES = {
    "omegaconf": _Library(
        _resolvers,
        lambda module: {name: each for name, each in _resolvers(module).items() if name.startswith("oc.")},
        lambda module, name, value: _resolvers(module).update({name: value}),
    ),
    "matplotlib": _Library(
        lambda module: module.rcParams,
        lambda module: module.rcParamsOrig,
        lambda module, name, value: module.rcParams.update({name: value}),
    ),
    "pandas": _Library(
        lambda module: module._config.config._global_config,
        lambda module: {
            name: each.defval for name, each in module._config.config._registered_options.items()
        },
        lambda module, name, value: module.set_option(name, value),
    ),
    "numpy": _Library(
        lambda module: module.get_printoptions(),
        lambda _: {},
        lambda module, name, value: module.set_printoptions(**{name: value}),
    ),
}


class SettingsWatcher:
    """Notices changed settings in the kernel. It imports no library that the notebook has not."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, Any]] = {}

    def changes(self) -> LibrarySettings:
        by_library: LibrarySettings = {}
        for name, library in _LIBRARIES.items():
            if (module := sys.modules.get(name)) is not None:
                # Neither a library that is half imported nor one with other internals may cost the call.
                with contextlib.suppress(AttributeError, ValueError):
                    if changed := self._changed(name, library, module):
                        by_library[name] = changed
        return by_library

    def _changed(self, name: str, library: _Library, module: Any) -> dict[str, bytes]:
        now, seen = library.current(module), self._seen.get(name)
        if seen is not None and dict.__eq__(now, seen) is True:
            return {}
        before = _flat(library.initial(module) if seen is None else seen)
        self._seen[name], changed = _copied(now), {}
        for key, value in _flat(now).items():
            if key not in _NOT_FOLLOWED and (key not in before or before[key] != value):
                try:
                    changed[key] = cloudpickle.dumps(value)
                except Exception as error:
                    warnings.warn(f"The ranks cannot follow {name}'s setting {key!r}: {error}", stacklevel=1)
        return changed


def _copied(settings: dict[str, Any]) -> dict[str, Any]:
    """Copy settings without ``RcParams``' own methods, which would choose a backend."""
    return {
        key: _copied(value) if type(value) is dict else list(value) if type(value) is list else value
        for key, value in dict.items(settings)
    }


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in dict.items(settings):
        nested = type(value) is dict and key != "formatter"  # numpy's is one setting
        flat |= _flat(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


_waiting: LibrarySettings = {}


def follow_settings(by_library: LibrarySettings) -> None:
    """Apply changed settings on a rank. A library that it has not imported gets them when it is."""
    for name, settings in by_library.items():
        if name not in _waiting and name not in sys.modules:
            when_imported(name, functools.partial(_apply, name))
        _waiting.setdefault(name, {}).update(settings)
        if name in sys.modules:
            _apply(name)


def _apply(name: str) -> None:
    for key, pickled in _waiting.pop(name, {}).items():
        try:
            _LIBRARIES[name].apply(sys.modules[name], key, pickle.loads(pickled))
        except Exception as error:
            print(
                f"nbkit: the notebook's {name} setting {key!r} cannot be used here: {error}", file=sys.stderr
            )
