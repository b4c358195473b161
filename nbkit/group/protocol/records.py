"""The base of messages, events and instructions."""

import dataclasses
from typing import Any, dataclass_transform


@dataclass_transform()
class Record:
    """A dataclass that pickles quickly, and whose repr is fit for a log: it leaves out the user's data.

    >>> class Greeting(Record):
    ...     rank: int
    ...     text: str
    >>> Greeting(1, "private")
    Greeting(rank=1)
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(vars(self).values())

    def __repr__(self) -> str:
        shown = [
            f"{name}={type(value).__name__ if isinstance(value, BaseException) else repr(value)}"
            for name, value in vars(self).items()
            if name != "value"
            and (name in ("ranks", "request") or isinstance(value, int | Record | BaseException))
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
