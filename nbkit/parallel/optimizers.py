"""An optimizer as one process would have it, whichever way its state is spread."""

from collections.abc import Hashable, Mapping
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
        self.groups: list[list[torch.Tensor]] = [group["params"] for group in optimizer.param_groups]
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
        self.optimizer.load_state_dict(state)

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
    optimizer.load_state_dict(pack(groups, list(map(settings_of, state["param_groups"])), states))


def parameters_in(optimizer: Any) -> list[Any]:
    """The tensors that an optimizer steps. A half-made one has none, nor has a wrapper around another."""
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]
