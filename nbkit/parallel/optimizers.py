"""An optimizer as one process would have it, whichever way its state is spread."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from nbkit._torch.flat_shard import FlatShard

_LISTS = ("params", "param_names")


class OptimizerView:
    """An optimizer's state in torch's format.

    Adapters subclass it where ``state_dict`` does not give that.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.class_name: str = type(optimizer).__name__
        groups = getattr(optimizer, "param_groups", ())
        self.groups: list[list[torch.Tensor]] = [group["params"] for group in groups]
        """The model's own parameters, in their whole shapes. States are numbered in this order."""
        self.peers: tuple[int, ...] = ()
        """The ranks whose ``state_dict`` results make up the whole, if this rank's lacks some entries."""

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether this rank keeps any state for one of ``groups``."""
        return True

    def state_dict(self) -> Any:
        """This rank's part, in torch's format. It makes no collective."""
        return self.optimizer.state_dict()

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise a ``ValueError`` if ``load_state_dict`` could not take this."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a state in torch's format. It makes no collective."""
        _load_exactly(self.optimizer, state)

    def packed(self, states: Mapping[Hashable, Any]) -> dict[str, Any]:
        """torch's format, from each parameter's state by its ``identity``."""
        settings = map(settings_of, self.optimizer.param_groups)
        return pack(self.groups, list(settings), states)

    def unpacked(self, state: Mapping[str, Any]) -> dict[Hashable, Any]:
        """The reverse of ``packed``."""
        return {
            identity(parameter): state["state"][number]
            for group, saved in zip(self.groups, state["param_groups"], strict=True)
            for parameter, number in zip(group, saved["params"], strict=True)
            if number in state["state"]
        }


def identity(parameter: torch.Tensor) -> Hashable:
    """A key that tells parameters apart. A flat shard is a new object each time that it is asked for."""
    return parameter.origin if isinstance(parameter, FlatShard) else id(parameter)


def stepped_parameters(parameters: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """For each of a readable model's parameters, the tensor to give to an optimizer."""
    held = {p: p.original if isinstance(p, FlatShard) else p for p in parameters}
    if any(tensor is None for tensor in held.values()):
        raise ValueError(
            "This model's parameters were joined into flat ones, so an optimizer cannot treat them apart. "
            "Wrap it with use_orig_params=True."
        )
    return {parameter: tensor for parameter, tensor in held.items() if tensor is not None}


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in _LISTS}


def pack(
    groups: list[list[torch.Tensor]], settings: list[dict[str, Any]], states: Mapping[Hashable, Any]
) -> dict[str, Any]:
    """An optimizer's ``state_dict``, from its parameters and their states by ``identity``."""
    numbers = {identity(p): number for number, p in enumerate(p for group in groups for p in group)}
    return {
        "state": {number: states[key] for key, number in numbers.items() if states.get(key)},
        "param_groups": [
            own | {"params": [numbers[identity(parameter)] for parameter in group]}
            for group, own in zip(groups, settings, strict=True)
        ],
    }


def load_into(optimizer: Any, state: Mapping[str, Any], states: Mapping[Hashable, Any]) -> None:
    """Give an optimizer the settings in ``state``, and these states for its own parameters."""
    groups = [group["params"] for group in optimizer.param_groups]
    _load_exactly(optimizer, pack(groups, list(map(settings_of, state["param_groups"])), states))


def parameters_in(optimizer: Any) -> list[Any]:
    """The tensors that an optimizer steps. A half-made one has none, nor has a wrapper around another."""
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


def inner_optimizers(wrapper: Any, within: tuple[int, ...] = ()) -> dict[str, torch.optim.Optimizer]:
    """The optimizers that an optimizer holds, as SAM does, by their paths. The innermost come first.

    Anything with ``step`` and ``zero_grad`` counts as an optimizer, but a model does not.
    """
    steps = all(hasattr(type(wrapper), name) for name in ("step", "zero_grad"))
    if not steps or isinstance(wrapper, torch.nn.Module):
        return {}
    found: dict[str, torch.optim.Optimizer] = {}
    within = (*within, id(wrapper))
    for name, value in getattr(wrapper, "__dict__", {}).items():
        members: Any = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        for key, member in value.items() if isinstance(value, dict) else members:
            if id(member) not in within and isinstance(key, int | str | None):
                path = name if key is None else f"{name}.{key}"
                found |= {f"{path}.{rest}": each for rest, each in inner_optimizers(member, within).items()}
                found |= {path: member} if isinstance(member, torch.optim.Optimizer) else {}
    return dict({id(each): (path, each) for path, each in found.items()}.values())


def behind_proxy(optimizer: Any) -> Any:
    """The optimizer that another only looks like, as Lightning's does. A load into that would miss it."""
    if "param_groups" not in getattr(optimizer, "__dict__", ("param_groups",)):
        for inner in inner_optimizers(optimizer).values():
            if getattr(type(optimizer), "load_state_dict", None) is type(inner).load_state_dict:
                return inner
    return optimizer


def all_parameters(optimizer: Any) -> list[torch.Tensor]:
    """The tensors that an optimizer steps, by itself or through those within it."""
    family = optimizer, *inner_optimizers(optimizer).values()
    groups = [group for each in family for group in getattr(each, "param_groups", ())]
    return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())


@contextmanager
def keeping_containers(optimizer: Any) -> Iterator[None]:
    """Move what a block loads into the groups and the state table that an optimizer had before.

    torch's load makes new ones, and so parts a wrapper from the optimizer that it shares them with. The
    wrapper's rate would no longer reach that one.
    """
    family = [getattr(each, "__dict__", {}) for each in (optimizer, *inner_optimizers(optimizer).values())]
    lists = [(own, own["param_groups"], list(own["param_groups"])) for own in family if "param_groups" in own]
    tables = [(own, own["state"]) for own in family if isinstance(own.get("state"), dict)]
    try:
        yield
    finally:
        for attributes, kept, groups in lists:
            if len(groups) == len(attributes["param_groups"]):
                kept[:] = map(_refilled, groups, list(attributes["param_groups"]))
                attributes["param_groups"] = kept
        for attributes, table in tables:
            attributes["state"] = _refilled(table, attributes["state"])


def _refilled(old: dict[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    if old is not new:
        old.clear()
        old.update(new)
    return old


def _load_exactly(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Load a state with its own dtypes. torch would round float32 moments to a 16-bit parameter's dtype."""
    with keeping_containers(optimizer := behind_proxy(optimizer)):
        optimizer.load_state_dict(state)
    if not is_torchs_format(state):
        return
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved["params"], strict=False):
            if number in state["state"] and parameter in optimizer.state:
                _uncast(optimizer.state[parameter], state["state"][number])


def _uncast(loaded: Any, saved: Any) -> None:
    if isinstance(loaded, dict) and isinstance(saved, dict):
        keys: Any = loaded.keys() & saved.keys() - {"step"}  # torch has rules of its own for that one
    elif isinstance(loaded, list) and isinstance(saved, list):
        keys = range(min(len(loaded), len(saved)))
    else:
        return
    for key in keys:
        now, then = loaded[key], saved[key]
        if isinstance(now, torch.Tensor) and isinstance(then, torch.Tensor) and now.dtype != then.dtype:
            loaded[key] = then.to(now.device)
        else:
            _uncast(now, then)


def is_torchs_format(state: Any) -> bool:
    """Whether an optimizer's ``state_dict`` is laid out as torch's own are. A wrapper's may not be."""
    return isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()
