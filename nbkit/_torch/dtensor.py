"""The insides of tensor parallelism, and of the functional collectives that it is built on."""

import sys
from typing import Any

from nbkit._torch.instances import loaded_class
from nbkit._torch.internals import needs

needs(
    "torch.distributed._functional_collectives",
    "AsyncCollectiveTensor.wait",
    lost="the result of a functional collective must be waited for before it is sent to the notebook",
)

MARKS = ("_distribute_module_applied",)


def finished_tensor(value: Any) -> Any:
    """Wait for a functional collective's placeholder and return its result. Other values pass through."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    placeholder: Any = getattr(module, "AsyncCollectiveTensor", ())
    return value.wait() if isinstance(value, placeholder) else value


def is_mask_buffer(cls: type) -> bool:
    """Whether ``cls`` is where a row-wise embedding keeps its mask until its output is reduced."""
    return cls.__name__ == "MaskBuffer" and str(cls.__module__).startswith("torch.distributed.tensor")


def release_mask(buffer: Any) -> None:
    while buffer.refcount:
        buffer.release_mask()


def sharded_tensor_class() -> Any:
    """The ``ShardedTensor`` that came before DTensor, or ``()`` if it has not been imported."""
    return loaded_class("torch.distributed._shard.sharded_tensor", "ShardedTensorBase")
