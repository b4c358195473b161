"""What is saved of each kind of object, and how it is checked and put back."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from nbkit._torch.load_hooks import report_load
from nbkit.errors import CheckpointError
from nbkit.parallel import (
    ModelState,
    OwnStages,
    State,
    all_stages,
    as_module,
    has_state,
    identity,
    is_spread,
    stages_in,
    state_of,
    view_of,
)
from nbkit.parallel.adapter import claimants
from nbkit.parallel.optimizers import inner_optimizers, is_torchs_format, keeping_containers
from nbkit.tensors import parse_dtype, to_local
from nbkit.tensors.checksum import fingerprint
from nbkit.tensors.dtypes import is_distributed, is_dtensor
from nbkit.tensors.nested import is_dataclass_instance, leaves, map_tensors
from nbkit.training.agreement import listed
from nbkit.training.checkpoint import gradients
from nbkit.training.checkpoint.adapted import (
    NumberedState,
    PlainSchedulerState,
    counters_of,
)
from nbkit.training.checkpoint.attributes import assigned_after_construction
from nbkit.training.checkpoint.gradients import SavedGradients
from nbkit.training.checkpoint.values import as_node, decode, fields_of, unshared
from nbkit.training.ema import EMA
from nbkit.training.overflow import overflow
from nbkit.training.resizing import may_resize, takes_shapes


class Mismatch(Exception):
    """Saved state does not fit the object given for it."""


def kind_of(value: Any) -> str:
    """What the checkpoint's format calls a value: "model", "optimizer", "generator", "object" or "value".

    An optimizer's open step is of the kind "gradients".
    """
    if isinstance(state := state_of(value), ModelState):
        return "model"
    if isinstance(value, SavedGradients):
        return gradients.KIND
    if state.kind == "generator" or (state.kind == "optimizer" and _has_torchs_format(value)):
        return state.kind
    return "object" if has_state(value) else "value"


def _has_torchs_format(optimizer: Optimizer) -> bool:
    if not hasattr(optimizer, "state") and not claimants(optimizer):  # a wrapper that passes its calls on
        return False
    return type(optimizer).state_dict is Optimizer.state_dict or is_torchs_format(state_of(optimizer).read())


def is_optimizer(value: Any) -> bool:
    """Whether a value is an optimizer, or an object with a state that wraps some."""
    return isinstance(value, Optimizer) or (has_state(value) and bool(inner_optimizers(value)))


def wrapped_optimizers(name: str, value: Any) -> dict[str, Optimizer]:
    """The optimizers within a wrapper, by the names that they are saved under, such as "sam.base_optimizer".

    One is left out if the wrapper only stands for it, as Accelerate's does, or has an adapter, as ZeRO has.
    """
    if not is_optimizer(value) or claimants(value):
        return {}
    inner = inner_optimizers(value)
    hidden = tuple(f"{path}." for path, each in inner.items() if claimants(each))
    is_full = kind_of(value) == "optimizer"
    return {
        f"{name}.{path}": each
        for path, each in inner.items()
        if not path.startswith(hidden)
        and not (
            is_full and all(getattr(each, a, 0) is getattr(value, a, 1) for a in ("state", "param_groups"))
        )
    }


def to_save(value: Any) -> Any:
    """An object's state, or a plain value itself."""
    if isinstance(value, DataLoader) and not getattr(value, "use_stateful_dataloader", True):
        raise CheckpointError(
            "This loader from accelerator.prepare does not keep its place. Leave it out, or make the "
            "Accelerator with dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)."
        )
    return _state_of(value).read() if has_state(value) else value


def _state_of(value: Any) -> State:
    if isinstance(value, LRScheduler):
        return PlainSchedulerState(value)
    return NumberedState(value) if is_optimizer(value) and kind_of(value) == "object" else state_of(value)


def parameter_names(state: Mapping[str, Any]) -> dict[Hashable, str]:
    """A name for each parameter of the models in ``state``, by its ``identity``."""
    names: dict[Hashable, str] = {}
    for name in sorted(state):
        if isinstance(model := as_module(state[name]), nn.Module):
            for key, tensor in ModelState(model).read().items():
                names.setdefault(identity(tensor), f"{name}.{key}")
    return names


def _class_name(value: Any) -> str:
    return view_of(value).class_name if kind_of(value) == "optimizer" else type(value).__name__


def weights_of(value: Any) -> Mapping[str, Any] | None:
    """A model's or an EMA's tensors by key. Other objects have none."""
    if kind_of(value) == "model":
        return ModelState(value).read()
    if getattr(type(value), "state_dict", None) is EMA.state_dict:
        return dict(next(iter(value.state_dict()["averages"].values())))
    return None


def describe(value: Any, names: Mapping[Hashable, str]) -> dict[str, Any]:
    """What a later load needs, besides the state, to tell whether it fits."""
    header: dict[str, Any] = {"kind": kind_of(value)}
    if isinstance(value, Optimizer | LRScheduler):
        header["class"] = _class_name(value)
    if header["kind"] == "optimizer":
        groups = view_of(value).groups
        header["parameters"] = [[[names.get(identity(p)), _shape(p)] for p in group] for group in groups]
    if is_optimizer(value) and (counters := counters_of(value)):
        header["counters"] = counters
    if (tensors := weights_of(value)) is None:
        return header
    if is_ema := isinstance(value, EMA):
        model, weights = value.model, tensors
    else:
        model, weights = as_module(value), {k: t for k, t in tensors.items() if isinstance(t, nn.Parameter)}
    # For these, no rank's value may stand in for another's. The replicas within a spread model can drift.
    may_drift = any(map(is_spread, model.modules()))
    header["weights"] = [key for key, tensor in weights.items() if is_distributed(tensor) or not may_drift]
    if not is_ema:
        header["frozen"] = [key for key, tensor in weights.items() if not tensor.requires_grad]
    if stages := stages_in(model, all_stages()):
        header |= {"stages": stages, "numbered": isinstance(model, OwnStages)}
    return header


def _shape(tensor: torch.Tensor) -> list[int] | None:
    """A tensor's shape, or None for one of a lazy module, which takes any."""
    return None if nn.parameter.is_lazy(tensor) else list(tensor.shape)


def frozen_otherwise(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    """How two descriptions of a model differ in what is frozen. Older checkpoints do not tell."""
    if "frozen" not in saved or "frozen" not in given:
        return ""
    then, now = set(saved["frozen"]), set(given["frozen"])
    changes = [
        f"{listed(keys)} {'was' if len(keys) == 1 else 'were'} {before} when saved, and not here"
        for before, keys in (("frozen", sorted(then - now)), ("trained", sorted(now - then)))
        if keys
    ]
    return "; ".join(changes)


class _UnreadTensor(NamedTuple):
    """Stands for a tensor that has not been read."""

    key: str
    shape: tuple[int, ...]

    def to_sparse(self) -> "_UnreadTensor":
        return self


class Restoration:
    """Checks objects against saved state, makes room for its tensors, and applies it once they are read.

    Tensors are read into copies, so that a file found corrupt halfway has changed nothing.
    """

    def __init__(self, index: Mapping[str, Any], names: Mapping[Hashable, str]) -> None:
        self._index, self._names = index, names
        self.tensors: dict[str, torch.Tensor] = {}
        self.values: dict[str, Any] = {}
        self._keys: dict[Any, torch.Tensor] = {}  # the parameters by which the latest object keys its state
        self._ties: list[tuple[str, str]] = []
        self._objects: list[tuple[str, State, Any]] = []
        self._checks: list[Callable[[], object]] = []
        self._certain: list[Callable[[], object]] = []

    def add(self, name: str, target: Any, entry: Mapping[str, Any]) -> None:
        """Plan to restore one name, or raise ``Mismatch``."""
        if (kind := kind_of(target)) != entry["kind"]:
            raise Mismatch(f"it was saved as a {entry['kind']}, but a {type(target).__name__} was given")
        if entry.get("class", given := _class_name(target)) != given:
            raise Mismatch(f"it was saved from {entry['class']}, but {given} was given")
        outline = decode(entry["state"], lambda key: _UnreadTensor(key, tuple(self._index[key]["shape"])))
        if kind == "model":
            self._add_model(name, as_module(target), outline, entry["state"])
        elif kind == "optimizer":
            self._add_optimizer(target, outline, entry)
        elif kind == "generator":
            self._objects.append((name, state_of(target), decode(entry["state"], self._room)))
        elif kind == "object":
            state = _state_of(target)
            self._keys = state.parameters() if isinstance(state, NumberedState) else {}
            self._match_shards(outline, state.read())
            self._objects.append((name, state, decode(entry["state"], self._room)))
        elif isinstance(target, torch.Tensor):
            if not isinstance(outline, _UnreadTensor) or outline.shape != tuple(target.shape):
                raise Mismatch(f"it was not saved as a tensor of shape {tuple(target.shape)}")
            self._certain.append(partial(target.detach().copy_, self._room(outline.key, target)))
            self.values[name] = target
        else:
            self._match_shards(outline, target)
            self._certain.append(partial(self._give, name, entry["state"], target))
            decode(entry["state"], self._room)
            _as_type_of(target, outline)  # A dataclass that does not fit must be refused now.
        if counters := _counters_for(target, entry):
            self._certain.append(partial(vars(target).update, counters))

    def _give(self, name: str, node: Any, template: Any) -> None:
        self.values[name] = _as_type_of(template, decode(node, self._room))

    def _room(self, key: str, like: Any = None) -> torch.Tensor:
        """The tensor that ``key`` is read into: sharded as ``like`` is, or else whole on the CPU."""
        if key not in self.tensors:
            shape, dtype = self._index[key]["shape"], parse_dtype(self._index[key]["dtype"])
            if is_distributed(like):
                self.tensors[key] = torch.zeros_like(like.detach(), dtype=dtype)
            else:
                self.tensors[key] = torch.zeros(shape, dtype=dtype, device="cpu")
        return self.tensors[key]

    def _match_shards(self, outline: Any, template: Any) -> None:
        if isinstance(outline, _UnreadTensor):
            if is_distributed(template) and outline.shape != tuple(template.shape):
                raise Mismatch(f"{outline.key} has shape {outline.shape}, not {tuple(template.shape)}")
            self._room(outline.key, template)
        elif isinstance(outline, Mapping) and isinstance(template, Mapping):
            for key in outline:
                if key in self._keys:
                    self._shard_like(self._keys[key], outline[key])
                self._match_shards(outline[key], template.get(key))
        elif isinstance(outline, list | tuple) and isinstance(template, list | tuple):
            for saved, own in zip(outline, template, strict=False):
                self._match_shards(saved, own)

    def _shard_like(self, parameter: torch.Tensor, state: Any) -> None:
        """Make room for what an optimizer keeps for one parameter."""
        for item in state.values() if isinstance(state, Mapping) else [state]:
            if isinstance(item, _UnreadTensor) and item.shape and is_distributed(parameter):
                self._room(item.key, _like_parameter(parameter, item.shape))

    def _add_model(self, name: str, model: nn.Module, outline: dict[str, Any], node: Any) -> None:
        own = ModelState(model).read()
        problems = []
        if missing := [key for key in own if key not in outline]:
            problems.append(f"the checkpoint lacks {listed(missing)}")
        if extra := [key for key in outline if key not in own]:
            problems.append(f"the model lacks {listed(extra)}")
        tensors = {key: t for key, t in own.items() if isinstance(t, torch.Tensor) and key in outline}
        if any(tensor.is_meta for tensor in tensors.values()):
            raise Mismatch("the model is on the meta device. Wrap it first, to give it memory")
        reshaped = {
            key: f"{key} (saved {shape}, here {tuple(tensor.shape)})"
            for key, tensor in tensors.items()
            if _shape(tensor) is not None
            and (shape := getattr(outline[key], "shape", None)) != tuple(tensor.shape)
        }
        differing = f"shapes differ for {listed(reshaped.values())}"
        if not all(may_resize(own[key]) and isinstance(outline[key], _UnreadTensor) for key in reshaped):
            problems.append(differing)
        if problems:
            raise Mismatch("; ".join(problems))

        def check_shapes() -> None:
            if reshaped and not takes_shapes(model, {key: self._room(outline[key].key) for key in reshaped}):
                raise Mismatch(f"{name}: {differing}")

        def check_ranges() -> None:
            for key, tensor in tensors.items():
                if problem := overflow(key, to_local(self._room(outline[key].key)), tensor):
                    raise Mismatch(f"{name}: {problem}")

        self._checks += [check_shapes, check_ranges]
        first_use: dict[int, str] = {}
        for key, tensor in tensors.items():
            self._room(saved := outline[key].key, tensor)
            if first_use.setdefault(id(tensor), saved) != saved:
                self._ties.append((first_use[id(tensor)], saved))
        decode(node, self._room)
        self._certain.append(lambda: ModelState(model).write(decode(node, self._room)))
        self._certain.append(partial(report_load, model))  # FSDP1's weights are written through a copy of it

    def _add_optimizer(self, optimizer: Optimizer, outline: dict[str, Any], entry: Mapping[str, Any]) -> None:
        view = view_of(optimizer)
        sizes = [len(group) for group in view.groups]
        if (saved_sizes := [len(group) for group in entry["parameters"]]) != sizes:
            is_start = saved_sizes[: len(sizes)] == sizes
            advice = ". If the run called add_param_group, do the same before loading" * is_start
            raise Mismatch(f"its groups held {saved_sizes} parameters, but these hold {sizes}" + advice)
        orders, foreign, dtypes = [], set(), {}
        for group, saved_group, saved in zip(
            view.groups, outline["param_groups"], entry["parameters"], strict=True
        ):
            names, saved_names = (
                [self._names.get(identity(p)) for p in group],
                [name for name, _ in saved],
            )
            # By name if the models were passed both times, and otherwise by position, as torch does.
            order = list(range(len(names)))
            if None not in names and None not in saved_names:
                position = {name: i for i, name in enumerate(saved_names)}
                if unknown := [str(name) for name in names if name not in position]:
                    raise Mismatch(f"the saved group did not hold {listed(unknown)}")
                order = [position[name] for name in names]
            orders.append(order)
            for parameter, i in zip(group, order, strict=True):
                if _shape(parameter) not in (None, saved[i][1]):
                    label = saved_names[i] or f"parameter {i}"
                    raise Mismatch(f"{label} had shape {tuple(saved[i][1])}, not {tuple(parameter.shape)}")
                # Only if the weight has another dtype now is its state cast too, as torch would do.
                if parse_dtype(self._index.get(saved_names[i], {}).get("dtype", "bool")) != parameter.dtype:
                    dtypes[saved_group["params"][i]] = parameter.dtype
                if not view.holds(parameter):
                    foreign.add(saved_group["params"][i])
                    continue
                self._shard_like(parameter, outline["state"].get(saved_group["params"][i], {}))
        fields = fields_of(entry["state"])
        if foreign:
            own = {
                number: state for number, state in fields_of(fields["state"]).items() if number not in foreign
            }
            fields["state"] = as_node(own)

        def ordered() -> Any:
            state = decode(as_node(fields), unshared(self._room))
            for group, order in zip(state["param_groups"], orders, strict=True):
                for field in {"params", "param_names"} & group.keys():
                    group[field] = [group[field][i] for i in order]
            for number in dtypes.keys() & state["state"].keys():
                state["state"][number] = _cast(state["state"][number], dtypes[number])
            return state

        ordered()  # makes room
        self._checks.append(lambda: view.check(ordered()))
        self._certain.append(lambda: view.load_state_dict(ordered()))

    def check(self) -> None:
        """Once tensors are read: weights that are tied here must have been saved equal, and so on."""
        try:
            for check in self._checks:
                check()
        except ValueError as error:
            raise Mismatch(str(error)) from None
        for first, second in self._ties:
            if fingerprint(self.tensors[first]) != fingerprint(self.tensors[second]):
                raise Mismatch(f"{first} and {second} are tied in this model, but differ in the checkpoint")

    def apply(self) -> None:
        """Change the objects. Those that check their own state go first, and are undone if one refuses."""
        self._objects.sort(key=lambda item: isinstance(item[1].value, EMA))
        with ExitStack() as links, ExitStack() as undo:
            for _, target, _ in self._objects:
                links.enter_context(keeping_containers(target.value))
            for position, (name, target, state) in enumerate(self._objects, 1):
                # An EMA checks before it changes anything, and is too large to copy needlessly.
                if not (isinstance(target.value, EMA) and position == len(self._objects)):
                    undo.callback(target.write, _cloned(target.read()))
                try:
                    target.write(state)
                except Exception as error:
                    raise Mismatch(f"{name}: {str(error).rstrip('.') or type(error).__name__}") from error
            undo.pop_all()
        for step in self._certain:
            step()


def _cloned(state: Any) -> Any:
    clones = {id(leaf): leaf.detach().clone() for _, leaf in leaves(state) if isinstance(leaf, torch.Tensor)}
    return copy.deepcopy(state, clones)


def _counters_for(optimizer: Any, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The saved counters that this optimizer's class keeps. A checkpoint can set no other attribute."""
    saved = entry.get("counters", {}) if is_optimizer(optimizer) else {}
    kept = assigned_after_construction(type(optimizer)) if saved else set()
    return {name: value for name, value in saved.items() if name in kept}


def _cast(state: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and dtype.is_floating_point else tensor

    return {key: value if key == "step" else map_tensors(cast, value) for key, value in state.items()}


def _like_parameter(parameter: Any, shape: tuple[int, ...]) -> Any:
    if shape == tuple(parameter.shape):
        return parameter
    if not is_dtensor(parameter):
        return None
    from torch.distributed.tensor import DTensor

    # Factored state, such as Adafactor's, is whole on every rank.
    return DTensor.from_local(to_local(parameter.detach()).new_zeros(shape), parameter.device_mesh)


def _as_type_of(template: Any, value: Any) -> Any:
    """Saved fields as the dataclass, or a saved value as the enum, that the caller passed for them."""
    if isinstance(template, enum.Enum):
        return type(template)(value)
    if not (is_dataclass_instance(template) and isinstance(value, dict)):
        return value
    if unknown := sorted(value.keys() - {field.name for field in dataclasses.fields(template)}):
        raise Mismatch(f"{type(template).__name__} has no field {listed(unknown)}")
    result = copy.copy(template)
    for field, saved in value.items():
        object.__setattr__(result, field, _as_type_of(getattr(template, field, None), saved))
    return result
