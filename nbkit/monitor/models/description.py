"""``describe``: any nested batch as a tree of shapes and statistics."""

import dataclasses
import itertools
import math
import reprlib
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from nbkit.display import Block, Cell, Layout, Table, format_number
from nbkit.display.table import branches
from nbkit.tensors import to_local
from nbkit.tensors.dtypes import is_dtensor

_MAX_ROWS = 200
_CHUNK = 2**20
Array = torch.Tensor | np.ndarray[Any, Any]


@dataclass
class Item:
    """One row of a description. ``low``, ``high`` and ``mean`` cover the finite values."""

    name: str
    depth: int
    kind: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    device: str = ""
    low: float | None = None
    high: float | None = None
    mean: float | None = None
    nan: int = 0
    inf: int = 0
    note: str = ""


@dataclass(repr=False)
class Description(Layout):
    """What ``describe`` found. ``rows`` has an ``Item`` for each line of the tree."""

    rows: list[Item]

    def blocks(self) -> Sequence[Block]:
        cells: list[list[str | Cell]] = [
            [
                branch + row.name,
                Cell(row.kind, "muted"),
                Cell("" if row.shape is None else str(list(row.shape)), "strong"),
                row.dtype,
                row.device,
                "" if row.low is None else f"{format_number(row.low)} … {format_number(row.high)}",
                "" if row.mean is None else format_number(row.mean),
                Cell(
                    ", ".join(f"{n:,} {what}" for n, what in ((row.nan, "NaN"), (row.inf, "inf")) if n),
                    "alert",
                ),
                Cell(row.note, "muted"),
            ]
            for row, branch in zip(self.rows, branches([row.depth for row in self.rows]), strict=True)
        ]
        columns = ["name", "type", "shape", "dtype", "device", "range", "mean", "not finite", ""]
        return [Table(columns, cells, "<<<<<>><<")]


def describe(data: Any, *, depth: int = 6, max_items: int = 20) -> Description:
    """Describe nested data as a tree, with each array's shape, dtype, device, range, mean, NaN and inf.

    Args:
        data: A tensor or an array, or any nesting of mappings, sequences, sets, dataclasses and namespaces.
            No iterator is consumed.
        depth: How many levels to open.
        max_items: How many items of each container to list.

    Returns:
        A view whose ``rows`` has the figures.

    Raises:
        ValueError: ``depth`` is negative, or ``max_items`` is less than 1.

    Examples:
        >>> describe({"x": torch.tensor([1.0, 2.0, float("nan")]), "label": "cat"})
        name      type    shape  dtype    device  range   mean  not finite
        data      dict                                                      2 items
        ├─ x      Tensor  [3]    float32  cpu     1 … 2  1.500  1 NaN
        └─ label  str                                                       'cat'
    """
    if depth < 0 or max_items < 1:
        raise ValueError(f"depth={depth!r} must be 0 or more, and max_items={max_items!r} 1 or more.")
    rows: list[Item] = []
    ancestors: dict[int, str] = {}

    def visit(name: str, value: Any, level: int) -> None:
        row = Item(name, level, type(value).__name__)
        rows.append(row)
        if isinstance(value, (torch.Tensor, np.ndarray)):
            _describe_array(row, value)
        elif id(value) in ancestors:
            row.note = f"cycle back to {ancestors[id(value)]}"
        elif (contents := _contents(value)) is None:
            row.note = _brief(value)
            if isinstance(value, (float, np.floating)):
                row.nan, row.inf = int(math.isnan(value)), int(math.isinf(value))
        elif _is_numbers(value):
            row.shape = (len(value),)
            _measure(row, (np.array(value[i : i + _CHUNK], float) for i in range(0, len(value), _CHUNK)))
        else:
            size, items = contents
            row.note = f"{size:,} item{'s' * (size != 1)}"
            if level >= depth:
                return
            ancestors[id(value)], shown = name, 0
            for key, item in itertools.islice(items, max_items):
                if len(rows) >= max(_MAX_ROWS, max_items + 1):
                    break
                visit(key[:60] if isinstance(key, str) else _brief(key), item, level + 1)
                shown += 1
            if shown < size:
                rows.append(Item("…", level + 1, note=f"{size - shown:,} more"))
            del ancestors[id(value)]

    visit("data", data, 0)
    return Description(rows)


def _contents(value: Any) -> tuple[int, Iterable[tuple[Any, Any]]] | None:
    """Return a container's length and its named items, or None if the value is not a container."""
    if isinstance(value, Mapping):
        return len(value), value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return len(value), zip(value._fields, value, strict=True)
    if isinstance(value, (list, tuple, deque, Set)):
        return len(value), enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return len(names), ((name, getattr(value, name)) for name in names)
    return _contents(vars(value)) if isinstance(value, SimpleNamespace | Namespace) else None


def _is_numbers(value: Any) -> bool:
    """Whether a value is a list of plain numbers, long enough to be better summed up than listed."""
    if type(value) not in (list, tuple) or not 4 < len(value) <= 4 * _CHUNK:
        return False
    return all(isinstance(item, float) or (type(item) is int and item.bit_length() < 64) for item in value)


def _brief(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    try:
        return shortener.repr(value[:80] if isinstance(value, (bytes, bytearray)) else value)
    except ValueError:  # an int with too many digits to print
        return ""


def _describe_array(row: Item, array: Array) -> None:
    row.dtype = str(array.dtype).removeprefix("torch.")
    if isinstance(array, np.ndarray):
        row.shape = array.shape
        if array.dtype.kind in "biufc":
            row.note = "magnitudes" if array.dtype.kind == "c" else ""
            _measure(row, _chunks(np.asarray(array)))
        return
    row.device = str(array.device)
    if torch.nn.parameter.is_lazy(array):
        row.note = "not yet initialised"
        return
    notes = ["requires grad"] if array.requires_grad else []
    tensor = array.detach()
    if tensor.is_nested:
        parts = list(tensor.unbind())
        notes.append(f"nested, {len(parts)} tensors")
    else:
        row.shape, parts = tuple(tensor.shape), [to_local(tensor)]
        if is_dtensor(tensor):
            notes.append(_placements(tensor))
        if type(parts[0]) is not type(tensor):
            notes.append(f"figures are of this rank's {list(parts[0].shape)}")
        if tensor.layout is not torch.strided:
            parts = [tensor.to_sparse_coo().coalesce().values()]
            notes.append(f"sparse, figures are of {parts[0].numel():,} stored values")
    if tensor.is_complex():
        notes.append("magnitudes")
    if not tensor.is_meta:
        try:
            _measure(row, (chunk for part in parts for chunk in _chunks(part)))
        except (RuntimeError, TypeError):
            notes.append("its values cannot be read as numbers")
    row.note = "; ".join(notes)


def _placements(tensor: Any) -> str:
    """Say how a DTensor lies along each dimension of its mesh, as in ``Shard(dim=0) over dp=2``."""
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    return ", ".join(
        f"{placement!r} over " + (f"{name}={size}" if name else f"{size} rank{'s' * (size != 1)}")
        for placement, name, size in zip(tensor.placements, names, mesh.shape, strict=True)
    )


def _chunks(array: Array) -> Iterator[Array]:
    """Yield views of bounded size, so that a huge or expanded array is never copied whole."""
    size = math.prod(array.shape)
    if size <= _CHUNK:
        yield array
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        stride = max(_CHUNK // (size // len(array)), 1)
        for start in range(0, len(array), stride):
            yield from _chunks(array[start : start + stride])


def _measure(row: Item, chunks: Iterable[Array]) -> None:
    count, mean, low, high = 0, 0.0, math.inf, -math.inf
    for chunk in chunks:
        if isinstance(chunk, np.ndarray):
            chunk = torch.from_numpy(
                np.array(np.abs(chunk) if chunk.dtype.kind == "c" else chunk, np.float64, order="C")
            )
        chunk = chunk.dequantize() if chunk.is_quantized else chunk.abs() if chunk.is_complex() else chunk
        values = chunk.to(torch.float32 if chunk.is_mps else torch.float64).flatten()
        if not (finite := values.isfinite()).all():
            row.nan += int(values.isnan().sum())
            row.inf += int(values.isinf().sum())
            values = values[finite]
        if len(values):
            count += len(values)
            mean += (float(values.mean()) - mean) * len(values) / count
            low, high = min(low, float(values.min())), max(high, float(values.max()))
    if count:
        row.low, row.high, row.mean = low, high, mean
