"""Buffers whose module resizes them when it loads, as the observers of quantization-aware training do."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import nn

from nbkit._torch.modules import own_buffers
from nbkit.parallel import ModelState
from nbkit.tensors.dtypes import is_distributed


def may_resize(tensor: torch.Tensor) -> bool:
    """Whether this is state of which a module could take another shape."""
    return not isinstance(tensor, nn.Parameter) and not is_distributed(tensor)


def load_resized(model: nn.Module, values: Mapping[str, torch.Tensor]) -> None:
    """Load some of a model's entries through its own ``load_state_dict``."""
    ModelState(model).write(ModelState(model).read() | dict(values))


def takes_shapes(model: nn.Module, values: Mapping[str, torch.Tensor]) -> bool:
    """Whether ``load_resized`` takes these entries. It tries, and then puts the model's own back."""
    state = ModelState(model).read()
    own = {key: state[key].detach().clone() for key in values}
    tables = [(own_buffers(module), dict(own_buffers(module))) for module in model.modules()]
    try:
        load_resized(model, values)
    except RuntimeError:
        return False
    finally:
        with suppress(RuntimeError):  # A module may only grow its buffers, and then the lines below serve.
            load_resized(model, own)
        for table, before in tables:
            table.update(before)
        for key, tensor in own.items():
            state[key].data = tensor
    return True
