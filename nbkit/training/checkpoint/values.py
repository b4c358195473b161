"""Encoding nested state as JSON and a flat dict of tensors, so that loading never has to unpickle."""

import argparse
import base64
import enum
import pathlib
import types
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from nbkit.parallel import without_adapter
from nbkit.tensors import parse_dtype
from nbkit.tensors.json_values import config_fields

_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_NAMESPACES: dict[str, Any] = {"namespace": argparse.Namespace, "simple_namespace": types.SimpleNamespace}


def encode(value: Any, key: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Encode ``value`` as JSON, where each dict is ``{tag: content}``. Its tensors go into ``tensors``."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUMm":
        content = [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]
        return {"array" if isinstance(value, np.ndarray) else "scalar": content}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            raise TypeError(f"{key} is on the meta device, so it has no values to save.")
        if without_adapter(value):
            raise TypeError(
                f"{key} is a {type(value).__name__}, for which nbkit has no adapter. Use a DTensor."
            )
        while key in tensors:  # {"a.b": x} and {"a": {"b": y}} lead to the same key.
            key += "'"
        tensors[key] = value if value.layout == torch.strided else value.detach().to_dense()
        return {"tensor" if value.layout == torch.strided else "sparse": key}
    for tag, kind in _NAMESPACES.items():
        if isinstance(value, kind):
            return {tag: encode(vars(value), key, tensors)}
    value = config_fields(value)
    if isinstance(value, Mapping):
        pairs = [[encode(k, key, tensors), encode(v, f"{key}.{k}", tensors)] for k, v in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set | frozenset | deque):
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [encode(item, f"{key}.{index}", tensors) for index, item in enumerate(ordered)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    for tag, kind in ("path", pathlib.PurePath), ("dtype", torch.dtype), ("device", torch.device):
        if isinstance(value, kind):
            return {tag: str(value)}
    advice = "Pass it under a name of its own." if hasattr(value, "state_dict") else ""
    raise TypeError(
        f"{key} is a {type(value).__name__}, which a checkpoint cannot hold without pickling code. "
        + (advice or "Save plain values, or give its class state_dict and load_state_dict methods.")
    )


def decode(node: Any, tensor: Callable[[str], Any], *, portable: bool = False) -> Any:
    """Rebuild an encoded value, calling ``tensor(key)`` for each of its tensors.

    With ``portable``, the result has only types that a default ``torch.load`` reads.
    """

    def inner(child: Any) -> Any:
        return decode(child, tensor, portable=portable)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "tensor":
            return tensor(content)
        case "sparse":
            return tensor(content).to_sparse()
        case "dict" | "counter":
            items = {inner(key): inner(value) for key, value in content}
            return Counter(items) if tag == "counter" else items
        case "frozenset" if portable:
            return tuple(inner(content))
        case "size" | "tuple" | "set" | "frozenset":
            return _COLLECTIONS[tag](inner(content))
        case "namespace" | "simple_namespace":
            return inner(content) if portable else _NAMESPACES[tag](**inner(content))
        case "deque":
            return inner(content[0]) if portable else deque(inner(content[0]), content[1])
        case "array" | "scalar":
            array = np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1]).copy()
            if not portable:
                return array[()] if tag == "scalar" else array
            if array.dtype.kind not in "biufc":
                return array.astype(str).tolist()
            return array.item() if tag == "scalar" else torch.from_numpy(array)
        case "bytes":
            return base64.b64decode(content)
        case "complex":
            return complex(*content)
        case "range":
            return list(range(*content)) if portable else range(*content)
        case "path":
            return content if portable else pathlib.Path(content)
        case "dtype":
            return parse_dtype(content)
        case "device":
            return torch.device(content)
    raise ValueError(f"unknown kind of value {tag!r}")


def rename_tensors(node: Any, names: Mapping[str, str]) -> Any:
    """Return encoded state in which the tensor keys in ``names`` are replaced."""
    if isinstance(node, list):
        return [rename_tensors(item, names) for item in node]
    if isinstance(node, dict):
        return {
            tag: names.get(content, content)
            if tag in ("tensor", "sparse")
            else rename_tensors(content, names)
            for tag, content in node.items()
        }
    return node


def fields_of(node: Any) -> dict[Any, Any]:
    """The items of an encoded dict whose keys are strings or numbers. Its values stay encoded."""
    return dict(node["dict"])


def as_node(fields: Mapping[Any, Any]) -> Any:
    """Build an encoded dict from items whose values are already encoded. It reverses ``fields_of``."""
    return {"dict": [list(item) for item in fields.items()]}


def unshared(tensor: Callable[[str], torch.Tensor]) -> Callable[[str], torch.Tensor]:
    """Wrap a ``tensor`` function for ``decode``, so that a key that is asked for again gives a copy.

    Equal tensors may be saved under one key, but two parameters must not share a step count.
    """
    seen: set[str] = set()

    def own(key: str) -> torch.Tensor:
        was_seen = key in seen
        seen.add(key)
        return tensor(key).clone() if was_seen else tensor(key)

    return own
