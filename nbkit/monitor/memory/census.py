"""Following variables to the memory that they keep alive. It reads no value and makes no collective."""

import gc
import itertools
import types
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from nbkit._torch.autograd import inner_tensors, packed_in, saved_by
from nbkit._torch.instances import living
from nbkit._torch.modules import children_of, own_parameters, tree
from nbkit._torch.tensors import base_of
from nbkit.object_graph import ATOMS, Walk
from nbkit.runtime.headroom import untouched_pages

PARAMETERS, GRADIENTS, BUFFERS, STATE = "parameters", "gradients", "buffers", "optimizer state"
TENSORS, ARRAYS, GRAPH, RESULT, FAILED = "tensors", "arrays", "graph", "old cell result", "last error"
UNNAMED, NODES = "unnamed", "graph nodes"
# Memory that several reach goes to the first of these.
_ORDER = (PARAMETERS, GRADIENTS, BUFFERS, STATE, TENSORS, ARRAYS, GRAPH, RESULT, FAILED, UNNAMED)
_DEEPEST_NAME, _MOST_KEYS = 4, 12
_SHARED = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
# Through these, everything is reached from everything.
_MACHINERY = ("IPython", "ipykernel", "logging", "threading", "asyncio", "zmq", "_pytest", "nbkit.group")


class Allocation(NamedTuple):
    """One piece of memory on a device."""

    device: str
    address: int
    nbytes: int


class Trail(NamedTuple):
    """How something was reached. Once ``depth`` is used up, all that lies further has the same name."""

    name: str
    kind: str = TENSORS
    depth: int = _DEEPEST_NAME
    weight: int = 0
    """For a model: its number of modules, so that a whole is preferred to its part."""

    def to(self, step: str) -> "Trail":
        return Trail(self.name + step, self.kind, self.depth - 1) if self.depth and step else self.ended()

    def ended(self, kind: str | None = None) -> "Trail":
        """This trail, with no further steps in its name. It takes ``kind``, unless it leads to a leftover."""
        keep = kind is None or self.kind in (RESULT, FAILED, UNNAMED)
        return self._replace(depth=0, kind=self.kind if keep or kind is None else kind)


class KeptGraphs(NamedTuple):
    """The nodes of the autograd graphs that one name keeps alive. They outlast a backward pass."""

    nodes: int
    results: int
    """How many of its tensors have a graph."""
    uses: int
    """How often the graphs use the weight that they use most."""


class Census:
    """Who holds each allocation. Walk from the variables first, and from leftovers afterwards."""

    def __init__(self, spare_bytes: int = 0) -> None:
        """A walk raises ``MemoryError`` once the process's limits leave less than ``spare_bytes``."""
        self._spare_bytes, self._visits = spare_bytes, itertools.count()
        self._claims: dict[Allocation, list[Trail]] = {}
        self._walk = Walk[Trail]()
        self._graphs: deque[tuple[Any, Trail]] = deque()  # these wait until all else has been walked
        self._nodes: Counter[str] = Counter()
        self._results: dict[str, set[int]] = defaultdict(set)
        self._uses: dict[str, Counter[int]] = defaultdict(Counter)  # by the id of a weight's node

    def kept_graphs(self) -> dict[str, KeptGraphs]:
        """By name, the graphs that the walks reached through it first."""
        return {
            name: KeptGraphs(nodes, len(self._results[name]), max(self._uses[name].values(), default=0))
            for name, nodes in self._nodes.items()
        }

    def avoid(self, namespace: Mapping[str, Any]) -> None:
        self._walk.enter(namespace)

    def walk(self, roots: Iterable[tuple[Any, Trail]]) -> None:
        self._walk.add(roots)
        with warnings.catch_warnings(action="ignore"):
            while True:
                for value, trail in self._walk:
                    self._check_memory()
                    self._visit(value, trail)
                if not self._graphs:
                    return
                self._walk.add([self._graphs.popleft()])

    def unmet_tensors(self) -> list[torch.Tensor]:
        """The tensors that Python knows of, but that no walk has met."""
        return [each for each in living(torch.Tensor) if not self._walk.has_seen(each)]

    def walk_the_rest(self, name: str) -> None:
        self.walk((each, Trail(name, UNNAMED, 0)) for each in self.unmet_tensors())

    def claims(self) -> dict[Allocation, list[Trail]]:
        """Each allocation's holders, the main one first. An allocation within another counts as that."""
        merged: dict[Allocation, list[Trail]] = {}
        outer = Allocation("", 0, 0)
        for allocation in sorted(self._claims, key=lambda each: (each.device, each.address, -each.nbytes)):
            if (
                allocation.device != outer.device
                or allocation.address + allocation.nbytes > outer.address + outer.nbytes
            ):
                outer = allocation
            merged.setdefault(outer, []).extend(self._claims[allocation])
        for trails in merged.values():
            trails.sort(key=lambda trail: (_ORDER.index(trail.kind), -trail.weight))
        return merged

    def _check_memory(self) -> None:
        if self._spare_bytes and not next(self._visits) % 1024 and not untouched_pages(self._spare_bytes):
            raise MemoryError

    def _visit(self, value: Any, trail: Trail) -> None:
        cls = type(value)  # not isinstance, which would run the code of a proxy or a mock
        # These three may be met again, under a name with a better right to them.
        if issubclass(cls, torch.Tensor):
            self._tensor(value, trail)
        elif issubclass(cls, np.ndarray):
            self._array(value, trail)
        elif issubclass(cls, nn.Module) and trail.depth:
            self._model(value, trail)
        if issubclass(cls, _SHARED) or str(cls.__module__).startswith(_MACHINERY):
            return
        if not self._walk.enter(value):
            return
        if issubclass(cls, torch.optim.Optimizer):
            trail = trail.ended(STATE)
        if hasattr(cls, "next_functions"):
            following = [node for node, _ in value.next_functions if node is not None]
            self._nodes[trail.name] += 1
            self._uses[trail.name].update(id(node) for node in following if hasattr(node, "variable"))
            held = [*saved_by(value), getattr(value, "variable", None), getattr(value, "__dict__", None)]
            self._graphs.extend((each, trail) for each in (*following, *held) if each is not None)
        else:
            self._walk.add((part, trail.to(step)) for step, part in _parts(value))

    def _model(self, model: nn.Module, trail: Trail) -> None:
        modules = list(tree(model))
        whole = trail._replace(weight=len(modules))
        for module in modules:
            for kind, tensors in (
                (PARAMETERS, own_parameters(module)),
                (BUFFERS, vars(module).get("_buffers", {})),
            ):
                for tensor in tensors.values():
                    if tensor is not None:
                        self._tensor(tensor, whole.ended(kind))

    def _tensor(self, tensor: torch.Tensor, trail: Trail) -> None:
        if trail.kind in (TENSORS, BUFFERS) and isinstance(tensor, nn.Parameter):
            trail = trail.ended(PARAMETERS)
        with torch.no_grad():
            for allocation in _allocations(tensor):
                self._claims.setdefault(allocation, []).append(trail)
        if (node := _node_of(tensor)) is not None:
            self._graphs.append((node, trail.ended(GRAPH)))
            if trail.kind != GRAPH:
                self._results[trail.name].add(id(tensor))
        if (base := base_of(tensor)) is not None and (behind := _node_of(base)) is not None:
            self._graphs.append((behind, trail.ended(GRAPH)))
        if (node is None or tensor.retains_grad) and (gradient := tensor.grad) is not None:
            late = trail.kind in (STATE, GRAPH)  # these come after the model, if it has a name
            for allocation in _allocations(gradient):
                self._claims.setdefault(allocation, []).append(trail if late else trail.ended(GRADIENTS))

    def _array(self, array: np.ndarray[Any, Any], trail: Trail) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if isinstance(array.base, torch.Tensor):
            self._tensor(array.base, trail)
        elif not isinstance(array, np.memmap) and array.nbytes and (array.flags.forc or array.flags.owndata):
            allocation = Allocation("cpu", array.__array_interface__["data"][0], array.nbytes)
            self._claims.setdefault(allocation, []).append(
                trail.ended(ARRAYS) if trail.kind == TENSORS else trail
            )


def _node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view, such as one of a split's, whose base has been written to
        return None


def _allocations(tensor: torch.Tensor) -> Iterator[Allocation]:
    try:
        if (inner := inner_tensors(tensor)) is None:
            storage = tensor.untyped_storage()
            if storage.device.type != "meta" and storage.nbytes() and storage.data_ptr():
                yield Allocation(str(storage.device), storage.data_ptr(), storage.nbytes())
    except (RuntimeError, ValueError, AttributeError):  # it has no memory of its own, as a lazy parameter
        return
    for part in inner or ():
        yield from _allocations(part)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the step that leads there, or with none if that is not worth a name."""
    cls = type(value)
    if cls is types.FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]  # not its globals
    elif cls is types.FrameType:
        is_function = value.f_locals is not value.f_globals
        parts = list(value.f_locals.values()) if is_function and not _is_machinery(value) else []
    elif issubclass(cls, torch.Tensor):
        parts = list(vars(value).values())
    else:
        named = _named_parts(value)
        yield from ((step, part) for step, part in named.items() if type(part) not in ATOMS)
        parts = gc.get_referents(value) or packed_in(value)
    yield from (("", part) for part in parts if type(part) not in ATOMS)


def _is_machinery(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_MACHINERY)


def _named_parts(value: Any) -> dict[str, Any]:
    if issubclass(type(value), dict):
        few = dict.__len__(value) <= _MOST_KEYS and all(type(key) is str for key in dict.keys(value))
        return {f"[{key!r}]": part for key, part in dict.items(value)} if few else {}
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    if issubclass(type(value), nn.Module):
        attributes |= children_of(value)
    return {
        f"[{name}]" if name.isdecimal() else f".{name}": part
        for name, part in attributes.items()
        if type(name) is str and not name.startswith("_")
    }
