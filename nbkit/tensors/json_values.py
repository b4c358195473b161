"""Turning nested data into values that any JSON parser accepts."""

import argparse
import contextlib
import dataclasses
import datetime
import enum
import json
import math
import os
import sys
import types
from collections import deque
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch

from nbkit.tensors.dtypes import to_full
from nbkit.tensors.nested import is_dataclass_instance


def config_fields(value: Any) -> Any:
    """Convert a dataclass, Namespace or OmegaConf config to a dict or list, and leave other values alone."""
    if is_dataclass_instance(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return dict(vars(value))
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return _resolved(value, omegaconf)
    return value


def _resolved(config: Any, omegaconf: Any) -> Any:
    """Convert an OmegaConf config. An entry that cannot be resolved keeps its text, such as "${now:%H}"."""
    library, failure = omegaconf.OmegaConf, omegaconf.errors.OmegaConfBaseException
    with contextlib.suppress(failure, RecursionError):
        return library.to_container(config, resolve=True)
    entries = library.to_container(config)
    for key in entries if isinstance(entries, dict) else range(len(entries)):
        with contextlib.suppress(failure, RecursionError):
            entry = config[key]
            entries[key] = _resolved(entry, omegaconf) if library.is_config(entry) else entry
    return entries


def serialize(data: Any) -> Any:
    """Convert nested data to values that strict JSON can hold.

    Args:
        data: Containers, dataclasses, configs, tensors, arrays and anything else.

    Returns:
        Dicts, lists, strings and numbers. NaN and the infinities become the strings that ``float`` reads
        back, and keys become strings. A container that is met again inside itself becomes "<cycle>". Classes
        and functions give their names, and anything else its ``str``.

    Examples:
        >>> serialize({(0, 1): np.float32(0.5), "loss": torch.tensor([1.0, math.nan])})
        {'[0, 1]': 0.5, 'loss': [1.0, 'NaN']}
    """
    return _serialize(data, ())


def _serialize(value: Any, within: tuple[int, ...]) -> Any:
    if id(value) in within:
        return "<cycle>"
    within = (*within, id(value))
    if isinstance(value, enum.Enum):
        return _serialize(value.value, within)
    if isinstance(value, np.floating):
        value = float(value)
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = (to_full(value.detach()) if isinstance(value, torch.Tensor) else value).tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    value = config_fields(value)
    if isinstance(value, Mapping):
        result = {}
        for key, item in value.items():
            name = _serialize(key, within)
            name = name if isinstance(name, str) else json.dumps(name)
            if name in result:
                raise ValueError(f"Two keys both become {name!r} in JSON, one of them {key!r}. Rename one.")
            result[name] = _serialize(item, within)
        return result
    if isinstance(value, list | tuple | deque | range | Set):
        items = [_serialize(item, within) for item in value]
        # A set's order changes from one process to the next.
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
