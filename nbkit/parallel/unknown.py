"""Recognizing an object that is spread over ranks in a way for which there is no adapter."""

import torch
import torch.distributed as dist
from torch import nn

from nbkit._torch.dtensor import sharded_tensor_class
from nbkit._torch.instances import living
from nbkit._torch.modules import children_of, tree
from nbkit.parallel.adapter import claimants

_LIBRARIES = ("colossalai", "deepspeed", "fairscale", "horovod", "megatron", "torch.distributed.optim")
_HARMLESS = ("deepspeed.ops",)  # fused kernels


def lacks_adapter(value: object) -> bool:
    """Whether it is from a library that spreads models or holds a process group, and no adapter claims it."""
    if issubclass(type(value), sharded_tensor_class()):
        return True
    if not issubclass(type(value), nn.Module | torch.optim.Optimizer) or isinstance(value, nn.SyncBatchNorm):
        return False
    packages = [f"{cls.__module__}." for cls in type(value).__mro__]
    suspect = any(
        package.startswith(tuple(f"{name}." for name in _LIBRARIES)) and not package.startswith(_HARMLESS)
        for package in packages
    ) or any(issubclass(type(each), dist.ProcessGroup) for each in vars(value).values())
    return suspect and not claimants(value)


def without_adapter(value: object) -> list[str]:
    """The names of the classes that lack an adapter, in an object or among a model's modules."""
    if lacks_adapter(value):
        return [type(value).__name__]
    children = children_of(value).values() if isinstance(value, nn.Module) else ()
    return sorted({name for child in children for name in without_adapter(child)})


def outermost_without_adapter() -> list[object]:
    """All objects that lack an adapter, but for modules within another such."""
    suspects = nn.Module, torch.optim.Optimizer, sharded_tensor_class()
    strangers = [each for cls in suspects for each in living(cls) if lacks_adapter(each)]
    modules = [each for each in strangers if isinstance(each, nn.Module)]
    inside = {id(inner) for module in modules for inner in tree(module) if inner is not module}
    return [each for each in strangers if id(each) not in inside]
