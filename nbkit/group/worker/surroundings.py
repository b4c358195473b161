"""Keeping a rank's working directory, import path, local modules and a few settings like the kernel's."""

import contextlib
import importlib
import logging
import os
import sys
from typing import Any

import torch

from nbkit.group.protocol.shipment import Changes
from nbkit.group.serialization.surroundings import installed_folders


def follow(changes: Changes) -> None:
    for name, value in changes.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if changes.dtype:
        torch.set_default_dtype(changes.dtype)
    if changes.log_format:
        logging.root.setLevel(changes.log_format[0])
        if changes.log_format[1]:
            logging.basicConfig(format=changes.log_format[1])
    if changes.directory:
        # Another host may not have the folder; relative paths there fail with their own errors.
        with contextlib.suppress(OSError):
            os.chdir(changes.directory)
    if changes.path:
        sys.path[:] = changes.path + [entry for entry in sys.path if entry.startswith(installed_folders())]
        sys.path[:] = dict.fromkeys(sys.path)
    importlib.invalidate_caches()
    with contextlib.ExitStack() as reloads:  # runs them all, even if one raises
        for name, in_place in reversed(changes.reloads):
            if name in sys.modules:
                reloads.callback(_reload_in_place if in_place else importlib.reload, sys.modules[name])


def _reload_in_place(module: Any) -> Any:
    from IPython.extensions.autoreload import superreload

    return superreload(module)
