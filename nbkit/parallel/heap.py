"""Finding objects wherever they are held: in a variable, a trainer, a closure."""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any


class Heap:
    """All objects of this process, at one moment. Making one takes tens of milliseconds."""

    def __init__(self) -> None:
        everything = gc.get_objects()
        self._by_class: defaultdict[type, list[Any]] = defaultdict(list)
        for each in everything:
            self._by_class[type(each)].append(each)
        del self._by_class[type(self)]  # or a cycle would keep everything alive until the next collection

    def where(self, wanted: Callable[[type], bool]) -> list[Any]:
        """The objects whose class is wanted."""
        return [each for cls, found in self._by_class.items() if wanted(cls) for each in found]

    def instances(self, *classes: Any) -> list[Any]:
        """Unlike ``isinstance``, this runs no code of a proxy or a mock."""
        return self.where(lambda cls: issubclass(cls, classes))


def loaded_class(module: str, name: str) -> Any:
    """A class for ``isinstance``, without importing its module: none of its instances can exist before."""
    return getattr(sys.modules.get(module), name, ())
