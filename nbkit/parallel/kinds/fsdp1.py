"""``FullyShardedDataParallel``."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nbkit._torch import fsdp1, fsdp2
from nbkit._torch.instances import living, loaded_class
from nbkit._torch.modules import children_of, own_parameters, with_contents
from nbkit.parallel.adapter import Adapter, GradientSlot, Pool, Reduction
from nbkit.parallel.gathering import same
from nbkit.parallel.optimizers import OptimizerView, identity, load_into, parameters_in

# torch's optimizers keep these once for a parameter. Only for one without dimensions must the name tell.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def _wrapper_class() -> Any:
    return loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")


class FSDP1(Adapter):
    """A wrapper joins its parameters into one flat tensor, and each rank holds a run of that."""

    label = "FSDP"
    splits = gathers = True

    def covers(self, cls: type) -> bool:
        return issubclass(cls, nn.Module | torch.optim.Optimizer | torch.Tensor)

    def claims(self, value: Any) -> bool:
        return isinstance(value, _wrapper_class())

    def find(self) -> list[Any]:
        return living(_wrapper_class())

    def reset(self, value: Any) -> None:
        fsdp1.drop_gradients(value)
        fsdp1.abandon_pass(value)

    def abandon_pass(self, module: Any) -> None:
        if self.claims(module):
            fsdp1.abandon_pass(module)

    def wrapped_child(self, module: Any) -> str | None:
        return fsdp1.WRAPPED_CHILD if fsdp1.WRAPPED_CHILD in children_of(module) else None

    def reshard(self, module: Any) -> None:
        if self.claims(module):
            fsdp1.reshard(module)

    def readable(self, model: nn.Module) -> nn.Module:
        return _unflatten(model, writable=True) if _wrapper_class() else model

    def is_piece(self, tensor: torch.Tensor) -> bool:
        return fsdp1.is_flattened(tensor)

    def view(self, optimizer: Any) -> OptimizerView | None:
        return _FlatView(optimizer) if _holds_flattened(optimizer) else None

    def kept_state(self, value: Any, state: dict[str, Any]) -> dict[str, Any]:
        return fsdp1.without_pending_pass(state)

    def gradient_slots(self, module: Any) -> list[GradientSlot]:
        return (
            [GradientSlot(*each) for each in fsdp1.waiting_gradients(module)] if self.claims(module) else []
        )

    def between_steps(self, module: Any) -> list[tuple[Any, str]]:
        return fsdp1.saved_gradients(module) if self.claims(module) else []

    def gather(self, value: Any, pool: Pool) -> Reduction | None:
        if not _wrapper_class():
            return None
        if isinstance(value, torch.optim.Optimizer):
            if _holds_flattened(value):
                raise TypeError("its state is in flat shards, which only save_checkpoint puts together")
            return None
        if not (self.claims(value) or fsdp1.is_flattened(value)):
            return None
        if isinstance(value, nn.Module):
            return same, (_unflatten(value, writable=False),)
        if (shard := _shard_behind(value)) is None:
            raise TypeError("it is a piece of a flat parameter, which holds parts of several weights")
        return same, (shard,)


def _shard_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    for each in _flattened(living(_wrapper_class())):
        if tensor is each.original or any(getattr(*place, None) is tensor for place in each.places):
            return each.shard
    return None


def _flattened(wrappers: Iterable[Any]) -> list[fsdp1.Flattened]:
    return [each for wrapper in wrappers for each in fsdp1.flattened(wrapper)]


def _holds_flattened(optimizer: Any) -> bool:
    return any(map(fsdp1.is_flattened, parameters_in(optimizer)))


def _is_inside_a_wrapper(module: nn.Module) -> bool:
    """Whether some of its parameters are held by a wrapper further out."""
    if isinstance(module, _wrapper_class()):
        return False
    return fsdp1.is_flattened(module) or any(map(_is_inside_a_wrapper, module.children()))


def _unflatten(model: nn.Module, *, writable: bool) -> nn.Module:
    """A copy of the module tree without wrappers, with flat shards for parameters."""
    wrapper = _wrapper_class()
    if fsdp1.is_untouched(model, wrapper):
        return model
    if _is_inside_a_wrapper(model):
        wrappers = living(wrapper)
    else:
        wrappers = [module for module in model.modules() if isinstance(module, wrapper)]
    shards: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for each in _flattened(wrappers):
        for module, name in each.places:
            shards[id(module)][name] = each.shard
    copies: dict[int, nn.Module] = {}

    def copy(module: nn.Module) -> nn.Module:
        if isinstance(module, wrapper):
            return copy(children_of(module)[fsdp1.WRAPPED_CHILD])
        if id(module) not in copies:
            kept = {name: p for name, p in own_parameters(module).items() if name != fsdp1.FLAT_PARAMETER}
            children = {name: None if c is None else copy(c) for name, c in children_of(module).items()}
            marks = (*fsdp2.MARKS, fsdp1.FLAT_PARAMETER)
            made = copies[id(module)] = with_contents(module, kept | shards[id(module)], children, marks)
            if writable and type(module).set_extra_state is not nn.Module.set_extra_state:
                vars(made)["set_extra_state"] = module.set_extra_state
        return copies[id(module)]

    return copy(model)


class _FlatView(OptimizerView):
    """An optimizer over flat parameters, or over the runs of them that ``use_orig_params`` shows."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        wrappers = living(_wrapper_class())
        self._within: defaultdict[int, list[fsdp1.Flattened]] = defaultdict(list)
        """By the id of a tensor that the optimizer may hold: the model's parameters that it stands for."""
        for each in _flattened(wrappers):
            self._within[id(each.flat if each.original is None else each.original)].append(each)
        self._held = [tensor for group in self.groups for tensor in group]
        inside = [each for tensor in self._held for each in self._within[id(tensor)]]
        self.groups = [self._own_parameters(group, wrappers) for group in self.groups]
        groups = {each.shard.cut.group for each in inside} - {None}
        self.peers = tuple(sorted({rank for group in groups for rank in dist.get_process_group_ranks(group)}))

    def _own_parameters(self, held: list[torch.Tensor], wrappers: list[Any]) -> list[torch.Tensor]:
        """The model's parameters behind these flat ones, in the plain model's order."""
        inside = [each for tensor in held for each in self._within[id(tensor)]]
        parameters: list[torch.Tensor] = []
        for tensor in held:
            parameters += [each.shard for each in self._within[id(tensor)]] or [tensor]
        if all(each.original is not None for each in inside):
            return parameters
        wrappers = [wrapper for wrapper in wrappers if fsdp1.WRAPPED_CHILD in children_of(wrapper)]
        nested = {id(module) for wrapper in wrappers for module in list(wrapper.modules())[1:]}
        order = {identity(parameter): (place, 0) for place, parameter in enumerate(parameters)}
        for root in (wrapper for wrapper in wrappers if id(wrapper) not in nested):
            keys = [
                key for p in _unflatten(root, writable=False).parameters() if (key := identity(p)) in order
            ]
            start = min((order[key][0] for key in keys), default=0)
            order |= {key: (start, place) for place, key in enumerate(keys)}
        return sorted(parameters, key=lambda parameter: order[identity(parameter)])

    def state_dict(self) -> dict[str, Any]:
        states: dict[Hashable, Any] = {}
        for tensor in self._held:
            own = states[id(tensor)] = self.optimizer.state.get(tensor, {})
            for each in self._within[id(tensor)]:
                states[identity(each.shard)] = {key: _part(each, tensor, key, own[key]) for key in own}
        return self.packed(states)

    def check(self, state: Mapping[str, Any]) -> None:
        states = self.unpacked(state)
        for tensor in self._held:
            forms = {
                repr(sorted(_form(each, states.get(identity(each.shard), {}))))
                for each in self._within[id(tensor)]
            }
            if len(forms) > 1:
                raise ValueError(
                    "parameters that share a flat one were not all stepped alike. Pass use_orig_params=True"
                )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        states = self.unpacked(state)
        for tensor in self._held:
            for each in self._within[id(tensor)] if tensor.numel() else ():
                own = states.setdefault(id(tensor), {})
                for key, value in states.get(identity(each.shard), {}).items():
                    if not _is_elementwise(each, key, value):
                        own[key] = value
                        continue
                    if key not in own:
                        own[key] = torch.zeros(tensor.shape, dtype=value.dtype, device=value.device)
                    if own[key].ndim == 1:
                        own[key][each.span if each.original is None else ...] = each.shard.own_part(value)
                    else:  # under NO_SHARD, parameters keep their shapes
                        own[key].copy_(value.whole() if isinstance(value, type(each.shard)) else value)
        load_into(self.optimizer, state, states)


def _part(each: fsdp1.Flattened, held: torch.Tensor, key: str, value: Any) -> Any:
    """One parameter's share of an entry in the state of the tensor that the optimizer holds."""
    if isinstance(value, torch.Tensor) and value.shape == held.shape and key not in _COUNTERS:
        if each.original is None:
            return each.shard.like(value[each.span])
        return each.shard.like(value) if value.ndim == 1 else value
    if isinstance(value, int | float | None) or (isinstance(value, torch.Tensor) and value.ndim == 0):
        return value
    raise TypeError(f"The optimizer's {key!r} is not kept element by element, so it cannot be unflattened.")


def _is_elementwise(each: fsdp1.Flattened, key: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == each.shard.shape and key not in _COUNTERS


def _form(each: fsdp1.Flattened, state: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    """What must be equal among the states of parameters that share a flat one."""
    for key, value in state.items():
        if _is_elementwise(each, key, value):
            yield key, ""
        elif isinstance(value, torch.Tensor) and value.ndim:
            raise ValueError(f"its {key!r} is not kept element by element, so it cannot be flattened")
        else:
            yield key, repr(value.item() if isinstance(value, torch.Tensor) else value)
