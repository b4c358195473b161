"""A hook after every module's ``load_state_dict``. torch's own hooks would be pickled with the module."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_callbacks: OrderedDict[int, Callable[[nn.Module], object]] = OrderedDict()


def after_load(callback: Callable[[nn.Module], object]) -> RemovableHandle:
    """Call back with each module that has been given weights."""
    _install()
    handle = RemovableHandle(_callbacks)
    _callbacks[handle.id] = callback
    return handle


def report_load(module: nn.Module) -> None:
    """Run the callbacks. Code that loads weights without ``load_state_dict`` calls this itself."""
    for callback in list(_callbacks.values()):
        callback(module)


@functools.cache
def _install() -> None:
    load = nn.Module.load_state_dict

    @functools.wraps(load)
    def reporting(module: nn.Module, *args: Any, **options: Any) -> Any:
        result = load(module, *args, **options)
        report_load(module)
        return result

    nn.Module.load_state_dict = reporting  # type: ignore[method-assign, assignment]
