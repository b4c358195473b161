"""``summarize``: a model as a tree of counts, sizes and shapes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import nn

from nbkit._torch.modules import contents, packed_weights
from nbkit.display import Block, Cell, Layout, Line, Table, bar, format_bytes
from nbkit.display.table import branches
from nbkit.distributed import get_world_size
from nbkit.monitor.models import footprint, weight_sizes
from nbkit.monitor.models.dry_run import DryRun, dry_run
from nbkit.parallel import all_stages, as_module, own_class, readable, stages_in, unwrap, without_adapter

Models = nn.Module | Mapping[str, nn.Module] | Sequence[nn.Module]
_ZEROS = "The inputs ran with zeros for weights, so a shape that depends on their values may differ."


@dataclass(frozen=True)
class SummaryRow:
    """One row of a summary: a module, or ``repeats`` alike ones that follow each other.

    ``parameters``, ``trainable`` and ``nbytes`` leave out what the rows below show, so that each column adds
    up to the summary's figure. ``subtotal`` includes the rows below. All figures cover every repeat.
    """

    name: str
    path: str
    kind: str
    depth: int
    repeats: int
    parameters: int
    trainable: int
    nbytes: int
    local_parameters: int
    subtotal: int
    dtypes: tuple[str, ...]
    output: str
    note: str


@dataclass(repr=False)
class Summary(Layout):
    """What ``summarize`` found. It displays as a table.

    Attributes:
        rows: A ``SummaryRow`` for each line of the table.
        total: The number of parameter values in the whole model.
        trainable: How many of those require gradients.
        nbytes: The size of the parameters and buffers.
        buffer_nbytes: The size of the buffers alone.
        local_total: The part of ``total`` that this rank holds.
        local_nbytes: The part of ``nbytes`` that this rank holds.
    """

    rows: list[SummaryRow]
    total: int
    trainable: int
    nbytes: int
    buffer_nbytes: int
    local_total: int
    local_nbytes: int
    _trainable_nbytes: int
    _block_nbytes: list[int]
    _activation_nbytes: int
    _caveats: Sequence[str] = field(default=(), init=False)

    def estimate_memory(
        self, world_size: int | None = None, *, optimizer: str = "adamw"
    ) -> footprint.MemoryEstimate:
        """Estimate training memory per rank under DDP and FSDP, with the example inputs as one rank's batch.

        Args:
            world_size: The number of ranks. By default, the present number.
            optimizer: "sgd", "momentum", "rmsprop", "adagrad", "adam" or "adamw".

        Returns:
            A view whose ``ddp`` and ``fsdp`` each have the bytes of every part, and their ``total``.
        """
        parameter_nbytes = self.nbytes - self.buffer_nbytes
        return footprint.estimate(
            weights=parameter_nbytes,
            trainable=self._trainable_nbytes,
            buffers=self.buffer_nbytes,
            largest_block=max(self._block_nbytes, default=0),
            outside_blocks=parameter_nbytes - sum(self._block_nbytes),
            activations=self._activation_nbytes,
            world_size=get_world_size() if world_size is None else world_size,
            optimizer=optimizer,
        )

    def blocks(self) -> Sequence[Block]:
        sharded, frozen = self.local_total != self.total, self.trainable != self.total
        cells: list[list[str | Cell]] = [
            [
                Cell(branch + row.name, "plain" if row.depth else "strong"),
                Cell(row.kind + (f" x{row.repeats}" if row.repeats > 1 else ""), "muted"),
                row.output,
                f"{row.parameters:,}" if row.parameters else "",
                Cell(f"{row.subtotal:,}" if row.subtotal != row.parameters else "", "muted"),
                f"{row.local_parameters:,}" if sharded and row.parameters else "",
                bar(row.parameters / self.total, pixels=60) if row.parameters else "",
                _percent(row.trainable, row.parameters) if frozen and row.parameters else "",
                Cell(", ".join(row.dtypes), "muted"),
                format_bytes(row.nbytes) if row.nbytes else "",
                Cell(row.note, "muted"),
            ]
            for row, branch in zip(self.rows, branches([row.depth for row in self.rows]), strict=True)
        ]
        columns = ["module", "type", "output", "parameters", "subtotal", "on this rank", "share"]
        totals: list[str | Cell] = [
            Cell(f"{self.total:,} parameters", "strong"),
            f"{self.trainable:,} trainable ({_percent(self.trainable, self.total)})" if self.total else "",
            format_bytes(self.nbytes),
            Cell(
                f"of which buffers {format_bytes(self.buffer_nbytes)}" if self.buffer_nbytes else "", "muted"
            ),
            f"on this rank {self.local_total:,} ({format_bytes(self.local_nbytes)})" if sharded else "",
        ]
        table = Table([*columns, "trainable", "dtype", "size", ""], cells, "<<<>>><><><")
        return [table, Line(*totals), *(Line(Cell(caveat, "muted")) for caveat in self._caveats)]


def summarize(
    model: Models, *example_inputs: Any, depth: int | None = 3, kwargs: Mapping[str, Any] | None = None
) -> Summary:
    """Summarize a model as a tree of parameter counts, sizes and output shapes, with repeated blocks folded.

    Args:
        model: A module, or a dict or list of modules. What they share counts once.
        *example_inputs: Inputs for forward, which add output shapes. They run through a copy, so neither the
            model nor the random state changes. A lone dict of forward's arguments is passed as keywords.
        depth: How many levels to open. None opens all.
        kwargs: Keyword inputs for forward.

    Returns:
        A ``Summary``, which displays as a table.

    Raises:
        ValueError: ``depth`` is negative.

    Examples:
        >>> import torch
        >>> summarize(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), torch.ones(2, 4))
        module  type        output  parameters  subtotal  share       dtype     size
        model   Sequential  [2, 8]                    40
        ├─ 0    Linear      [2, 8]          40            ██████████  float32  160 B
        └─ 1    ReLU        [2, 8]
        40 parameters  40 trainable (100%)  160 B
    """
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth={depth!r} is not a number of levels. Pass 0 or more, or None for all.")
    model = as_module(model)
    walker, roots, rows, activation_nbytes = _ModuleWalker(), [], [], 0
    originals, caveats = _named(model), list[str]()
    # All readable copies are made first and kept alive, since the walker knows what it has seen by its id.
    for name, module in {name: readable(module) for name, module in originals.items()}.items():
        if example_inputs or kwargs:
            is_built = not any(weight.is_meta for weight in originals[name].parameters())
            walker.dry_run = dry_run(module, example_inputs, kwargs or {}, is_built=is_built)
            caveats = [_ZEROS] if walker.dry_run.had_zeros else caveats
            activation_nbytes += walker.dry_run.saved_bytes
        prefix = "" if isinstance(model, nn.Module) else f"{name}."
        roots.append(walker.visit(module, prefix))
        rows += list(_rows(roots[-1], [name], prefix, 0, depth, 1))
    whole = _add([root.whole for root in roots])
    summary = Summary(
        rows=rows,
        total=whole[_VALUES],
        trainable=whole[_TRAINABLE],
        nbytes=whole[_BYTES],
        buffer_nbytes=whole[_BUFFER_BYTES],
        local_total=whole[_LOCAL_VALUES],
        local_nbytes=whole[_LOCAL_BYTES],
        _trainable_nbytes=whole[_TRAINABLE_BYTES],
        _block_nbytes=[nbytes for root in roots for nbytes in _block_sizes(root)],
        _activation_nbytes=activation_nbytes,
    )
    summary._caveats = caveats + (_caveats(list(originals.values())) if get_world_size() > 1 else [])
    return summary


def _caveats(models: list[nn.Module]) -> list[str]:
    """Return notes on what the counts leave out, because other ranks hold it."""
    caveats, stages = [], all_stages()
    if places := sorted({place for model in models for place in stages_in(model, stages).values()}):
        caveats.append(
            f"This rank runs pipeline stage {' and '.join(map(str, places))}, and counts only what it holds."
        )
    if kinds := sorted({kind for model in models for kind in without_adapter(model)}):
        caveats.append(
            f"nbkit has no adapter for {' or '.join(kinds)}, so the counts may be this rank's only."
        )
    return caveats


def _named(model: Models) -> dict[str, nn.Module]:
    named: dict[str, Any]
    if isinstance(model, Mapping):
        named = {str(name): module for name, module in model.items()}
    elif isinstance(model, (list, tuple)):
        named = {f"model {index}": module for index, module in enumerate(model)}
    else:
        named = {"model": model}
    named = {name: as_module(module) for name, module in named.items()}
    for name, module in (named or {"model": model}).items():
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"{name} is a {type(module).__name__}, not a torch module. Pass a module, or a dict or list "
                "of them. For tensors and batches, use nbkit.describe."
            )
    return named


_Counts = tuple[int, ...]
_VALUES, _TRAINABLE, _BYTES, _LOCAL_VALUES, _LOCAL_BYTES, _TRAINABLE_BYTES, _BUFFER_BYTES = range(7)
_NOTHING: _Counts = (0,) * 7


def _add(parts: list[_Counts]) -> _Counts:
    return parts[0] if len(parts) == 1 else tuple(map(sum, zip(_NOTHING, *parts, strict=True)))


class _Subtree:
    """The figures of a module and those under it. Alike modules share one, so it is added up only once."""

    def __init__(
        self, kind: str, held: tuple["_Held", ...], output: str, note: str, below: tuple["_Child", ...]
    ) -> None:
        self.kind, self.output, self.note, self.children = kind, output, note, below
        self.dtypes = [size[-1] for size, learns in held if learns is not None]
        self.own = _add([_counts_of(*one) for one in held])
        self.whole: _Counts = _add([self.own, *(child.whole for _, child in below)])

    def all_dtypes(self) -> list[str]:
        subtrees = dict.fromkeys(child for _, child in self.children)
        return [*self.dtypes, *(dtype for child in subtrees for dtype in child.all_dtypes())]


# A tensor's size, and whether it is trained. For a buffer, the second is None.
_Held = tuple[weight_sizes.Size, bool | None]
_Child = tuple[str, _Subtree]


def _counts_of(size: weight_sizes.Size, learns: bool | None) -> _Counts:
    values, nbytes, local_values, local_nbytes, _ = size
    if learns is None:
        return (0, 0, nbytes, 0, local_nbytes, 0, nbytes)
    return (values, values * learns, nbytes, local_values, local_nbytes, nbytes * learns, 0)


class _ModuleWalker:
    """Visits modules in order, and counts each weight under the first module that holds it."""

    def __init__(self) -> None:
        self.dry_run: DryRun | None = None
        self._owners: dict[object, str] = {}
        self._modules: dict[int, str] = {}
        self._kinds: dict[type, str] = {}
        self._may_pack: Callable[[type], bool] = functools.cache(_may_hold_packed_weights)
        self._subtree = functools.cache(_Subtree)

    def visit(self, module: nn.Module, prefix: str) -> _Subtree:
        parameters, buffers, children = contents(module)
        if children and (inner := unwrap(module)) is not module:
            return self.visit(inner, prefix)
        kind = self._kinds.get(type(module)) or self._kinds.setdefault(
            type(module), own_class(module).__name__
        )
        if (first := self._modules.setdefault(id(module), prefix)) != prefix:
            return self._subtree(kind, (), "", f"same as {first[:-1] or 'model'}", ())
        held: list[_Held] = []
        output, notes = "", []
        if self.dry_run and (calls := self.dry_run.outputs.get(id(module))):
            output, notes = calls[0], [f"called {len(calls)} times"] if len(calls) > 1 else []
        for label, tensor in (*parameters.items(), *buffers.items()) if buffers else parameters.items():
            if tensor is None:
                continue
            path, is_parameter = prefix + label, label in parameters
            if (owner := self._owners.setdefault(weight_sizes.identity(tensor), path)) != path:
                notes += [f"{label} tied to {owner}"] if is_parameter else []
                continue
            if self.dry_run and nn.parameter.is_lazy(tensor):
                tensor = self.dry_run.copies[id(tensor)]
            packed = weight_sizes.measure_qweight(module, tensor) if label == "qweight" else None
            held.append(
                (
                    packed or weight_sizes.measure(tensor),
                    tensor.requires_grad if is_parameter or packed else None,
                )
            )
        if self._may_pack(type(module)):
            held += [(weight_sizes.measure_unpacked(*found), False) for found in packed_weights(module)]
        below = (
            [
                (name, self.visit(child, f"{prefix}{name}."))
                for name, child in children.items()
                if child is not None
            ]
            if children
            else []
        )
        return self._subtree(kind, tuple(held), output, "; ".join(notes), tuple(below))


def _may_hold_packed_weights(cls: type) -> bool:
    return any(base.__module__.startswith(("torch.ao.", "torch.jit.")) for base in cls.__mro__)


def _runs(children: tuple[_Child, ...]) -> Iterator[tuple[list[str], _Subtree]]:
    """Group neighbouring children that are alike, and whose names differ only by a number."""
    for (subtree, _), run in groupby(children, lambda child: (child[1], child[0].rstrip("0123456789"))):
        yield [name for name, _ in run], subtree


def _rows(
    subtree: _Subtree, names: list[str], prefix: str, level: int, depth: int | None, copies: int
) -> Iterator[SummaryRow]:
    opened = depth is None or level < depth
    counts, dtypes = (subtree.own, subtree.dtypes) if opened else (subtree.whole, subtree.all_dtypes())
    yield SummaryRow(
        name=names[0] if len(names) == 1 else f"{names[0]}-{names[-1]}",
        path=prefix[:-1],
        kind=subtree.kind,
        depth=level,
        repeats=len(names),
        parameters=counts[_VALUES] * copies,
        trainable=counts[_TRAINABLE] * copies,
        nbytes=counts[_BYTES] * copies,
        local_parameters=counts[_LOCAL_VALUES] * copies,
        subtotal=subtree.whole[_VALUES] * copies,
        dtypes=tuple(dict.fromkeys(dtypes)),
        output=subtree.output,
        note=subtree.note,
    )
    for run, child in _runs(subtree.children) if opened else []:
        yield from _rows(child, run, f"{prefix}{run[0]}.", level + 1, depth, copies * len(run))


def _block_sizes(subtree: _Subtree) -> list[int]:
    """Return the parameter bytes of the outermost repeated modules, which FSDP would gather one at a time."""
    weighted = [(name, child) for name, child in subtree.children if child.whole[_VALUES]]
    kinds = Counter(child.kind for name, child in weighted if name.isdigit())
    sizes = []
    for name, child in weighted:
        if name.isdigit() and kinds[child.kind] > 1:
            sizes.append(child.whole[_BYTES] - child.whole[_BUFFER_BYTES])
        else:
            sizes.extend(_block_sizes(child))
    return sizes


def _percent(part: int, whole: int) -> str:
    """Format a share, so that only all reads as 100% and only nothing as 0%."""
    return f"{part / whole:.0%}" if part in (0, whole) else f"{min(max(part / whole, 1e-4), 0.9999):.2%}"
