"""Filling a model from a state dict or from files, each rank reading only its own part."""

import functools
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from nbkit._torch.boxes import local_boxes
from nbkit._torch.instances import living
from nbkit._torch.load_hooks import report_load
from nbkit._torch.modules import COMPILED_CHILD, RECOMPUTED_CHILD
from nbkit.distributed import get_device
from nbkit.parallel import ModelState, as_module, clean_name, is_spread, unwrap
from nbkit.parallel.optimizers import parameters_in
from nbkit.tensors.dtypes import is_distributed, is_dtensor, to_full
from nbkit.training.agreement import Load, listed
from nbkit.training.ema import EMA
from nbkit.training.meta import allocate, first_values
from nbkit.training.overflow import may_overflow, overflow
from nbkit.training.resizing import load_resized, may_resize, takes_shapes
from nbkit.training.weights.files import Source, Stored, open_weights
from nbkit.training.weights.pretrained import as_from_pretrained, is_pretrained, may_be_missing
from nbkit.training.weights.scales import with_scales_applied
from nbkit.training.weights.state_dicts import rename_keys

_EXTRA_STATE = "_extra_state"


class UnmatchedKeys(NamedTuple):
    """The model's keys that the source lacks, and the source's that the model lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(model: nn.Module, source: Source, *, strict: bool = True) -> UnmatchedKeys:
    """Load weights into a model in place. Each rank reads only its own part.

    A model from transformers reads them as ``from_pretrained`` does, and float8 weights get their scales. A
    tied weight need be there under one name only. What is on the meta device and not in the source is
    initialised by its module. All ranks of a sharded or replicated model must call it.

    Args:
        model: The model, which may be plain, sharded or on the meta device.
        source: A state dict, a safetensors or torch file, or a folder of those as transformers saves it.
        strict: If False, allow keys that only the model or only the source has.

    Returns:
        A named tuple of those ``missing_keys`` and ``unexpected_keys``.

    Raises:
        CheckpointError: The source is damaged or does not fit. Nothing was changed.

    Examples:
        >>> with torch.device("meta"):
        ...     model = nn.Linear(2, 1)
        >>> load_weights(model, {"weight": torch.ones(1, 2)}, strict=False)
        UnmatchedKeys(missing_keys=['bias'], unexpected_keys=[])
        >>> model.weight.tolist(), model.bias.is_meta
        ([[1.0, 1.0]], False)
    """
    with ExitStack() as open_files:
        load = _WeightsLoad(as_module(model), lambda: open_weights(source, open_files), strict)
        load.run()
    return load.unmatched


class _Report(NamedTuple):
    """What a rank is about to do."""

    loaded: list[str]
    missing: list[str]
    seed: int


class _WeightsLoad(Load[_Report]):
    """One rank's part in ``load_weights``."""

    function, source, misfit_text = "load_weights", "the weights", "The weights do not fit the model"

    def __init__(self, model: nn.Module, open_source: Callable[[], dict[str, Any]], strict: bool) -> None:
        self._model, self._open_source, self._strict = model, open_source, strict
        state = self._state = ModelState(model).read()
        self.is_joint = any(map(is_distributed, state.values())) or any(map(is_spread, model.modules()))
        self._names: dict[int, list[str]] = {}  # a tied weight has several
        for key, value in state.items():
            if key.rpartition(".")[2] != _EXTRA_STATE:
                self._names.setdefault(id(value), []).append(key)
        self._fills: list[tuple[torch.Tensor, list[str]]] = []
        self._untied: dict[str, tuple[nn.Module, str, torch.Tensor]] = {}
        self._is_pretrained = is_pretrained(model)

    def match(self) -> _Report:
        entries = self._entries = self._translated(self._open_source())
        self._check_model()
        problems: list[str] = []
        self._extra = [key for key in self._state if key.rpartition(".")[2] == _EXTRA_STATE]
        covered = {key for key in self._extra if key in entries}
        for names in self._names.values():
            if found := [name for name in names if name in entries]:
                self._fills.append((self._state[names[0]], found))
                covered.update(names)
                problems += filter(None, (_problem(key, self._state[key], entries[key]) for key in found))
        missing = [key for key in self._state if key not in covered and not self._may_be_missing(key)]
        self.unmatched = UnmatchedKeys(missing, [key for key in entries if key not in self._state])
        if any(self.unmatched) and (self._strict or not covered):
            problems += self._unmatched_problems(nothing_matches=not covered)
        if problems:
            raise self.misfit(*problems)
        needs_seed = any(tensor.is_meta for tensor in self._left_over())
        return _Report(
            sorted(covered), missing, int(torch.randint(2**31, (), device="cpu")) if needs_seed else 0
        )

    def agree(self, reports: list[_Report]) -> None:
        loaded = {key: rank for rank, report in enumerate(reports) for key in report.loaded}
        for rank, report in enumerate(reports):
            if odd := [key for key in report.missing if key in loaded]:
                raise self.misfit(
                    f"Rank {loaded[odd[0]]} has {odd[0]} and rank {rank} does not. Give all the same"
                )
        self._seed = reports[0].seed

    def _translated(self, entries: dict[str, Any]) -> dict[str, Any]:
        """A source's entries under the model's keys, and with the values that they stand for."""
        try:
            entries = with_scales_applied(rename_keys(entries, self._own_key), self._state)
            return as_from_pretrained(self._model, entries, self._state) if self._is_pretrained else entries
        except ValueError as error:
            raise self.misfit(str(error).rstrip(".")) from None

    def _own_key(self, key: Any) -> Any:
        """A source's key without the parts that wrappers put in, and with weight norm's present names."""
        if not isinstance(key, str) or key in self._state:
            return key
        key = ".".join(part for part in key.split(".") if part not in (COMPILED_CHILD, RECOMPUTED_CHILD))
        newer = re.sub(r"(\w+)_([gv])$", lambda m: f"parametrizations.{m[1]}.original{'gv'.index(m[2])}", key)
        return newer if newer in self._state else key

    def _may_be_missing(self, key: str) -> bool:
        if self._is_pretrained and may_be_missing(self._model, key):
            return True
        # Many published weights lack batch norm's counter, and ``load_state_dict`` takes them too.
        norm = key.removesuffix("num_batches_tracked")
        return norm != key and f"{norm}running_mean" in self._entries

    def _check_model(self) -> None:
        buffers = set(map(id, self._model.buffers()))
        for key, *_ in self._names.values():
            value = self._state[key]
            if not isinstance(value, nn.Parameter) and id(value) not in buffers:
                raise self.misfit(
                    f"{key} is neither a parameter nor a buffer. Use the model's load_state_dict"
                )

    def _unmatched_problems(self, nothing_matches: bool) -> list[str]:
        missing, unexpected = self.unmatched
        problems = [f"The source lacks {listed(missing)}"] * bool(missing)
        problems += [f"The model has no {listed(unexpected)}"] * bool(unexpected)
        nested = [key for key in unexpected if isinstance(self._entries[key], Mapping)]
        if nothing_matches and nested:
            return [*problems, f"Pass the state dict within, as in torch.load(path)[{nested[0]!r}]"]
        if nothing_matches:
            return [*problems, "Pass the submodule that has these keys, or change them with rename_keys"]
        if not missing:
            return [*problems, "If the model does not need those, pass strict=False to pass over them"]
        by_shape = {getattr(self._entries[key], "shape", None): key for key in reversed(unexpected)}
        for key in missing:
            if (shape := getattr(self._state[key], "shape", ())) in by_shape:
                return [
                    *problems,
                    f"If {by_shape[shape]} is the model's {key}, pass a state dict from rename_keys",
                    "That can also drop the keys that the model does not need",
                ]
        return [
            *problems,
            "Only if the keys that the source lacks are new or already loaded, pass strict=False. That "
            "leaves them as they are, which is random in a new model",
        ]

    def _left_over(self) -> list[torch.Tensor]:
        filled = {id(tensor) for tensor, _ in self._fills}
        return [t for t in (*self._model.parameters(), *self._model.buffers()) if id(t) not in filled]

    @torch.no_grad()
    def prepare(self) -> None:
        for tensor, (first, *others) in self._fills:
            for other in others:
                if not self._are_equal(tensor, first, other):
                    self._plan_to_untie(tensor, first, other)
        if too_large := [
            text for each, keys in self._fills for key in keys if (text := self._overflow(each, key))
        ]:
            raise self.misfit(*too_large)
        self._resized = {
            key: self._entries[key].view().clone()
            for tensor, (key, *_) in self._fills
            if self._entries[key].shape != tensor.shape
        }
        if self._resized and not takes_shapes(self._model, self._resized):
            raise self.misfit(*(_shapes(key, self._state[key], new) for key, new in self._resized.items()))
        unset = [tensor for tensor in self._left_over() if tensor.is_meta]
        try:
            self._initial = [
                (tensor, [whole[box].clone() for box, _ in local_boxes(tensor)])
                for tensor, whole in first_values(self._model, unset, self._seed)
            ]
        except LookupError as error:
            raise self.misfit(str(error)) from None

    def _overflow(self, tensor: torch.Tensor, key: str) -> str | None:
        stored = self._entries[key]
        if not may_overflow(stored.dtype, tensor.dtype):
            return None
        whole = to_full(stored.view().detach())
        parts = [whole[box] for box, _ in local_boxes(tensor)] if whole.shape == tensor.shape else [whole]
        return next(filter(None, (overflow(key, part, tensor) for part in parts)), None)

    def _plan_to_untie(self, tensor: torch.Tensor, first: str, other: str) -> None:
        """Give a weight a parameter of its own, as ``from_pretrained`` does, where that can break nothing."""
        holders = [*map(parameters_in, living(Optimizer))]
        holders += [list(ema.model.parameters()) for ema in living(EMA) if hasattr(ema, "model")]
        is_held = any(parameter is tensor for parameters in holders for parameter in parameters)
        if self._is_pretrained and not self.is_joint and not is_held:
            owner, name = _place(self._model, other)
            if owner is not _place(self._model, first)[0]:
                self._untied[other] = owner, name, tensor
                return
        path = re.sub(r"\.(\d+)(?=\.)", r"[\1]", f"model.{other}")
        raise self.misfit(
            f"{first} and {other} are tied in the model, but differ in the source",
            "To load both, untie them in a new model, before you wrap it or make an optimizer or EMA: "
            f"`{path} = torch.nn.Parameter({path}.clone())`",
        )

    def _are_equal(self, tensor: torch.Tensor, *keys: str) -> bool:
        first, second = (to_full(self._entries[key].view().detach()) for key in keys)
        pairs = ((first[box], second[box].to(first)) for box, _ in local_boxes(tensor))
        return all(torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)

    @torch.no_grad()
    def apply(self) -> None:
        for tensor, (key, *_) in self._fills:
            if key not in self._resized:
                _fill(tensor, self._entries[key])
        for key, (owner, name, tied) in self._untied.items():
            setattr(owner, name, nn.Parameter(torch.empty_like(tied), tied.requires_grad))
            _fill(getattr(owner, name), self._entries[key])
            getattr(unwrap(self._model), "all_tied_weights_keys", {}).pop(key, None)
        for tensor, parts in self._initial:
            _make_real(tensor)
            for (_, local), part in zip(local_boxes(tensor), parts, strict=True):
                local.copy_(part)
        if self._resized:
            for key in self._resized:
                _make_real(self._state[key])
            load_resized(self._model, self._resized)
        for path, module in self._model.named_modules() if self._extra else ():
            key = clean_name(self._model, f"{path}.{_EXTRA_STATE}".lstrip("."))
            if key in self._entries and type(module).set_extra_state is not nn.Module.set_extra_state:
                value = self._entries[key]
                module.set_extra_state(value.view().clone() if isinstance(value, Stored) else value)
        report_load(self._model)


def _place(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    *path, name = key.split(".")
    return functools.reduce(lambda module, part: unwrap(getattr(module, part)), path, unwrap(model)), name


def _shapes(key: str, tensor: torch.Tensor, stored: Stored | torch.Tensor) -> str:
    return f"{key} has shape {list(tensor.shape)} in the model, but {list(stored.shape)} in the source"


def _problem(key: str, tensor: torch.Tensor, stored: object) -> str | None:
    if isinstance(stored, torch.Tensor):
        return f"{key} is sparse, quantized or on the meta device in the source"
    if not isinstance(stored, Stored):
        return f"{key} is a {type(stored).__name__} in the source, not a tensor"
    if nn.parameter.is_lazy(tensor):
        return f"{key} is lazy, and has no shape yet. Run the model once first"
    if stored.shape != tensor.shape and not may_resize(tensor):
        return _shapes(key, tensor, stored)
    # Integers in the place of a weight are quantized, and mean nothing without their scales.
    changes_kind = stored.dtype.is_floating_point != tensor.dtype.is_floating_point
    if stored.dtype.is_complex != tensor.is_complex() or (changes_kind and isinstance(tensor, nn.Parameter)):
        return f"{key} is {tensor.dtype} in the model, but {stored.dtype} in the source"
    return None


def _make_real(tensor: Any) -> None:
    if tensor.is_meta:
        allocate(tensor, torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else get_device())


def _fill(tensor: torch.Tensor, stored: Stored) -> None:
    whole = to_full(stored.view().detach())
    _make_real(tensor)
    for box, local in local_boxes(tensor):
        local.copy_(whole[box])
