"""How the objects that users store are pickled: loggers, meters, histories, EMAs and schedules.

Such a pickle names the object's class by its public path, and no other part of nbkit. Its state is a dict::

    {"delimiter": "  ", "team": "vision", "_nbkit": {"version": 4, "step": 120, ...}}

Public attributes, and those that a user or a subclass added, are stored as they are. The class's private
attributes are replaced by the plain values under ``"_nbkit"``, so the code behind them can change freely.

To change those plain values, raise ``VERSION``, convert the previous version in ``_migration``, and add
fixtures with ``tests/stored_objects.py``.
"""

from types import MemberDescriptorType
from typing import Any, ClassVar

from nbkit import _migration
from nbkit._version import __version__

VERSION = 4
"""Versions 1 and 2 pickled their attributes directly, and carry no number."""
STATE_KEY = "_nbkit"


class Storable:
    """The base of classes whose pickles must open in every later release.

    A subclass sets ``__module__`` to the package that exports it, because pickle stores that path.
    """

    #: The public class's name. Users' subclasses inherit it.
    _STORED_AS: ClassVar[str]
    #: The private attributes that ``_plain_state`` replaces.
    _INTERNAL: ClassVar[tuple[str, ...]] = ()

    def _plain_state(self) -> dict[str, Any]:
        """Return the internal attributes as built-in values, arrays, tensors and the user's own objects."""
        return {}

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        """Create the internal attributes from what ``_plain_state`` returned. The others are already set."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Convert the state also for a subclass that pickles by copying and updating ``__dict__``."""
        super().__init_subclass__(**options)
        get_state, set_state = vars(cls).get("__getstate__"), vars(cls).get("__setstate__")

        def __getstate__(self: Storable) -> Any:
            state = get_state(self)  # type: ignore[misc]
            is_raw = isinstance(state, dict) and STATE_KEY not in state and state.keys() & self._INTERNAL
            return self._with_plain_state(state) if is_raw else state

        def __setstate__(self: Storable, stored: Any) -> None:
            set_state(self, stored)  # type: ignore[misc]
            if STATE_KEY in vars(self):
                Storable.__setstate__(self, {STATE_KEY: vars(self).pop(STATE_KEY)})

        for own, converting in ((get_state, __getstate__), (set_state, __setstate__)):
            if own:
                setattr(cls, converting.__name__, converting)

    def __getstate__(self) -> dict[str, Any]:
        return self._with_plain_state(_with_slots(object.__getstate__(self)))

    def _with_plain_state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        public = {name: attributes[name] for name in attributes if name not in self._INTERNAL}
        return public | {STATE_KEY: {"version": VERSION} | self._plain_state()}

    def __setstate__(self, stored: Any) -> None:
        attributes = _with_slots(stored)
        state = attributes.pop(STATE_KEY, None)
        if state is None:
            state = _migration.upgrade_pickle(self._STORED_AS, attributes)
        elif state["version"] > VERSION:
            raise ValueError(
                f"This {type(self).__name__} was stored by a newer nbkit, in format {state['version']}. "
                f"nbkit {__version__} reads formats up to {VERSION}. Upgrade nbkit to load it."
            )
        for name, value in attributes.items():
            if isinstance(getattr(type(self), name, None), MemberDescriptorType):
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value
        if state is not None:
            self._load_plain_state(_migration.upgrade_plain_state(self._STORED_AS, state))


def _with_slots(state: Any) -> dict[str, Any]:
    """Return Python's default state as one new dict. It is a pair if a subclass has ``__slots__``."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}
