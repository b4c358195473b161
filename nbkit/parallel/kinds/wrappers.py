"""Wrappers that spread nothing over ranks, but hide a model and lengthen its keys."""

from typing import Any

from torch import nn

from nbkit._torch.modules import COMPILED_CHILD, RECOMPUTED_CHILD, children_of
from nbkit.parallel.adapter import Adapter


class Wrappers(Adapter):
    """``torch.compile``, ``checkpoint_wrapper`` and ``DataParallel``."""

    def covers(self, cls: type) -> bool:
        return issubclass(cls, nn.Module)

    def wrapped_child(self, module: Any) -> str | None:
        if isinstance(module, nn.DataParallel):
            return "module"
        children = children_of(module)
        if COMPILED_CHILD in children:
            return COMPILED_CHILD
        return RECOMPUTED_CHILD if RECOMPUTED_CHILD in children else None
