"""Changing ``torch.compile``'s private settings, and intercepting operations at the dispatcher."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import torch

from nbkit._torch.internals import needs

DYNAMO = "torch._dynamo"
"""The compiler's module, which takes seconds to import. The first optimizer's constructor imports it."""

_CONFIGS = {
    area: needs(module, "patch", lost=f"compile_options cannot change the {area} settings")
    for area, module in (
        ("dynamo", "torch._dynamo.config"),
        ("inductor", "torch._inductor.config"),
        ("shapes", "torch.fx.experimental._config"),
    )
}
_DISPATCH = needs(
    "torch.utils._python_dispatch",
    "TorchDispatchMode",
    lost="check_determinism cannot watch operations, and summarize cannot run a large model with its values",
)
_SCHEMA = needs("torch._ops", "OpOverload._schema", lost="summarize cannot run a large model with its values")


def is_compiled_function(value: object) -> bool:
    return "_torchdynamo_orig_callable" in getattr(value, "__dict__", ())


def compiler_patch(area: Literal["dynamo", "inductor", "shapes"], settings: dict[str, Any]) -> Any:
    """A context manager that changes some of the compiler's settings, which have no public names."""
    _CONFIGS[area].require()
    config = import_module(_CONFIGS[area].module)
    if unknown := [name for name in settings if not hasattr(config, name)]:
        raise ValueError(f"torch {torch.__version__} has no {area} setting {unknown[0]!r}. Leave it out.")
    return config.patch(settings)


def watching_operations(call: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context manager in which each tensor operation, forward or backward, is run by ``call``."""
    _DISPATCH.require()
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        """Hands every operation to ``call``."""

        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a watched operation is about to change in place."""
    _SCHEMA.require()
    declared = operation._schema.arguments if hasattr(operation, "_schema") else []
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    values = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, torch.Tensor)]
