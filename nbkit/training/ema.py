"""A running average of a model's weights."""

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from nbkit._stored import Storable
from nbkit._torch.load_hooks import after_load
from nbkit._torch.optimizers import is_in_backward
from nbkit._torch.tensors import lerp_all
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.parallel import abandon_pass, as_module, named_parameters
from nbkit.parallel.optimizers import parameters_in
from nbkit.tensors.dtypes import is_distributed, is_dtensor, to_local

_unstarted: "weakref.WeakValueDictionary[int, EMA]" = weakref.WeakValueDictionary()
"""By id, the EMAs that have been neither updated nor loaded."""
_untrained: "weakref.WeakValueDictionary[int, EMA]" = weakref.WeakValueDictionary()
"""By id, the new EMAs whose models have not been stepped since."""
_in_use: "dict[int, tuple[EMA, float]]" = {}
"""By id, each EMA that is within ``applied``, with the decay. The innermost is last."""


class EMA(Storable):
    """An exponential moving average of a model's parameters, for one decay or several side by side.

    Make it after ``wrap_fsdp``: it is then sharded like the model, and updates need no communication. It is
    kept in at least float32, since a 16-bit average at 0.999 never moves. Buffers are not averaged.

    Args:
        model: The model whose parameters are averaged. The averages start as copies of them, and start again
            if weights are loaded before the first update, or set before the first optimizer step.
        decay: The share of the average that each update keeps, from 0 to 1. A sequence gives one average for
            each.
        trainable_only: Leave out the parameters that are frozen now, to save their memory.

    Raises:
        ValueError: A decay is outside 0 to 1, or the model has no weights to average.

    Examples:
        >>> from torch import nn
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema = EMA(model, decay=0.75)
        >>> _ = nn.init.ones_(model.weight)
        >>> ema.update()
        >>> with ema.applied():
        ...     model.weight.item()
        0.25
    """

    __module__ = "nbkit.training"
    _STORED_AS = "EMA"
    _INTERNAL = ("_parameter_names", "_averages", "_is_applied", "_own_weights")

    def __init__(
        self, model: nn.Module, decay: float | Sequence[float] = 0.999, *, trainable_only: bool = False
    ) -> None:
        self.decays = tuple(map(float, decay if isinstance(decay, Sequence) else [decay]))
        if (
            not self.decays
            or not all(0 <= d <= 1 for d in self.decays)
            or len({*self.decays}) < len(self.decays)
        ):
            raise ValueError(f"decay={decay!r} must be a number from 0 to 1, or several different ones.")
        self.model: nn.Module = as_module(model)
        self.updates = 0
        self._is_applied = False
        #: A copy of the model's weights, while the model has the averaged ones.
        self._own_weights: Sequence[torch.Tensor] = ()
        tracked = {
            name: parameter.detach()
            for name, parameter in named_parameters(self.model).items()
            if (parameter.is_floating_point() or parameter.is_complex())
            and (parameter.requires_grad or not trainable_only)
        }
        if not tracked or any(parameter.is_meta for parameter in tracked.values()):
            raise ValueError(
                f"{type(model).__name__} has no weights to average. Make the EMA after wrap_fsdp."
            )
        self._parameter_names = list(tracked)
        self._averages = {
            d: [p.to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in tracked.values()]
            for d in self.decays
        }
        _follow_loads(self)
        _untrained[id(self)] = self

    def _weights(self) -> list[torch.Tensor]:
        """Return this rank's part of each parameter, looked up anew in case the model was changed."""
        parameters = named_parameters(self.model)
        weights = []
        for name, average in zip(self._parameter_names, self._averages[self.decays[0]], strict=True):
            now = parameters.get(name)
            if now is None or _layout(now) != _layout(average):
                raise RuntimeError(
                    f"The model's {name} was moved, sharded or replaced after this EMA was made. "
                    "Make the EMA after wrap_fsdp and .to(device)."
                )
            weights.append(to_local(now))
        return weights

    def _check_not_applied(self, action: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"Cannot {action} inside `with ema.applied()`. Leave that block first.")

    @torch.no_grad()
    def update(self) -> None:
        """Move each average toward the model's weights. Call it after ``optimizer.step()``."""
        self._check_not_applied("update the average")
        weights = self._weights()
        for decay, averages in self._averages.items():
            lerp_all([to_local(average) for average in averages], weights, 1 - decay)
        self.updates += 1
        _unstarted.pop(id(self), None)

    @contextmanager
    def applied(self, decay: float | None = None) -> Iterator[nn.Module]:
        """Give the model the averaged weights within a block, and its own back afterwards, whatever happens.

        Args:
            decay: Which of several averages to apply. By default, the first.

        Returns:
            A context manager that yields the model.

        Raises:
            ValueError: There is no average with that decay.
        """
        if decay is not None and decay not in self._averages:
            raise ValueError(f"There is no average with decay={decay!r}. The decays are {self.decays}.")
        self._check_not_applied("apply an average")
        decay = self.decays[0] if decay is None else decay
        try:
            _in_use[id(self)] = self, decay
            self._apply(decay)
            yield self.model
        except BaseException:
            # A forward pass that was cut short still holds whole copies of the averaged weights.
            abandon_pass(self.model)
            raise
        finally:
            try:
                self._restore_weights()
            except KeyboardInterrupt:  # Finish the copy, or half of the weights would stay averaged for good.
                self._restore_weights()
                raise
            finally:
                _in_use.pop(id(self), None)

    @torch.no_grad()
    def _apply(self, decay: float) -> None:
        weights = self._weights()
        self._own_weights, self._is_applied = [weight.clone() for weight in weights], True
        _copy_all(weights, self._averages[decay])

    def _restore_weights(self) -> None:
        if self._own_weights:
            # FSDP may have moved a shard to new storage during its first forward pass.
            parameters = named_parameters(self.model)
            _copy_all([parameters[name] for name in self._parameter_names], self._own_weights)
            self._own_weights, self._is_applied = (), False

    def _after_restore(self) -> None:
        """Give the model its own weights back, if the restored snapshot was taken within ``applied``."""
        self._restore_weights()

    def state_dict(self) -> dict[str, Any]:
        """Return the number of updates and, under each decay, the averages by parameter name."""
        averages = {
            str(d): dict(zip(self._parameter_names, a, strict=True)) for d, a in self._averages.items()
        }
        return {"updates": self.updates, "averages": averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over saved averages.

        Args:
            state: What ``state_dict`` returned. It must have this EMA's decays, names and shapes.

        Raises:
            ValueError: The state does not fit. Nothing was changed.
        """
        own, saved = self.state_dict()["averages"], state["averages"]
        if own.keys() != saved.keys():
            raise ValueError(f"The saved decays are {', '.join(saved)}, but this EMA has {', '.join(own)}.")
        for decay, averages in own.items():
            if odd := sorted(averages.keys() ^ saved[decay].keys()):
                raise ValueError(f"Only one of the saved EMA and this one has {odd[0]}.")
            for key, average in averages.items():
                if _layout(saved[decay][key])[:2] != _layout(average)[:2]:
                    raise ValueError(
                        f"The saved average of {key}, of shape {tuple(saved[decay][key].shape)}, is not "
                        f"shaped and sharded like this one, of shape {tuple(average.shape)}."
                    )
        for decay, averages in own.items():
            _copy_all(list(averages.values()), [saved[decay][key] for key in averages])
        self.updates = state["updates"]
        _unstarted.pop(id(self), None)

    def _plain_state(self) -> dict[str, Any]:
        return {
            "names": self._parameter_names,
            "averages": self._averages,
            "is_applied": self._is_applied,
            "own_weights": self._own_weights,
        }

    def _load_plain_state(self, state: dict[str, Any]) -> None:
        self._parameter_names, self._averages = state["names"], state["averages"]
        self._is_applied, self._own_weights = state["is_applied"], state["own_weights"]
        if not self.updates:
            _follow_loads(self)

    def __repr__(self) -> str:
        return f"EMA({type(self.model).__name__}, decays={self.decays}, updates={self.updates})"


def applied_averages() -> list[EMA]:
    """Return the EMAs whose averages are in their models now."""
    return [ema for ema, _ in _in_use.values() if ema._is_applied]


@contextmanager
def averages_set_aside() -> Iterator[None]:
    """Give the models that are within ``applied`` their own weights for a block, to be saved or loaded."""
    with ExitStack() as afterwards:
        for ema in reversed(applied_averages()):
            ema._restore_weights()
            afterwards.callback(ema._apply, _in_use[id(ema)][1])
        yield


def _follow_loads(ema: EMA) -> None:
    _watch_loads()
    _unstarted[id(ema)] = ema


@functools.cache
def _watch_loads() -> None:
    after_load(_after_load)
    on_step(Stage.BEFORE_UPDATE, _before_first_step)


def _after_load(loaded: nn.Module) -> None:
    for ema in list(_unstarted.values()):
        if set(map(id, loaded.modules())) & set(map(id, ema.model.modules())):
            _start_again(ema)


def _before_first_step(step: Step) -> None:
    """Take up weights that were set in any other way, such as by DDP's broadcast or by ``copy_``."""
    for ema in list(_untrained.values()) if _untrained else ():
        if id(ema) not in _unstarted:
            del _untrained[id(ema)]
        elif set(map(id, parameters_in(step.optimizer))) & set(map(id, ema.model.parameters())):
            del _untrained[id(ema)]
            if not is_in_backward():  # A sharded model must not be resharded then.
                _start_again(ema)


@torch.no_grad()
def _start_again(ema: EMA) -> None:
    with suppress(RuntimeError):  # The model was moved or sharded, which ``update`` reports.
        for averages in () if ema._is_applied else ema._averages.values():
            _copy_all(averages, ema._weights())


def _layout(tensor: Any) -> tuple[object, ...]:
    """Return a tensor's shape, sharding and device, in which a parameter and its average must agree."""
    if is_dtensor(tensor):
        return tensor.shape, tensor.placements, tensor.device
    return tensor.shape, to_local(tensor).shape if is_distributed(tensor) else None, tensor.device


@torch.no_grad()
def _copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        to_local(target).copy_(to_local(source))
    torch.clear_autocast_cache()  # or its casts of the old weights would answer for the new ones
