"""Telling torchrun why a rank failed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def _recording() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
        if not clean_exit and os.environ.get("TORCHELASTIC_ERROR_FILE"):
            from torch.distributed.elastic.multiprocessing.errors.error_handler import ErrorHandler

            ErrorHandler().record_exception(error)
        raise


@overload
def record_errors(function: F, /) -> F: ...
@overload
def record_errors() -> Any: ...
def record_errors(function: Callable[..., Any] | None = None, /) -> Any:
    """Write an exception to torchrun's error file and raise it again, so that torchrun's summary shows it.

    It is a decorator, with or without parentheses, and a context manager. Without torchrun it does nothing.

    Args:
        function: The function to decorate, if it is used without parentheses.

    Returns:
        The decorated function, or else the decorator and context manager.

    Raises:
        TypeError: ``function`` cannot be called.

    Examples:
        >>> with record_errors():
        ...     print("training")
        training
    """
    if function is not None and not callable(function):
        raise TypeError(f"record_errors decorates a function, not {function!r}.")
    return _recording() if function is None else _recording()(function)
