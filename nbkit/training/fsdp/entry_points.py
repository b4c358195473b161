"""Making methods such as ``generate``, and submodules, gather weights as ``forward`` does."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from nbkit._torch.fsdp_units import Unit
from nbkit.training.fsdp.runtime import FSDPRuntime, alive
from nbkit.training.fsdp.ungathered import explain_mixed_tensors

COMMON_ENTRY_POINTS = (
    *("encode", "decode", "encoder", "decoder", "generate", "sample", "forward_features", "forward_head"),
    *("encode_image", "encode_text", "get_image_features", "get_text_features"),
)


def as_names(methods: str | Iterable[str]) -> tuple[str, ...]:
    names = list(methods) if isinstance(methods, Iterable) and not isinstance(methods, str) else [methods]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"methods takes names, such as methods=['encode'], not {name!r:.80}.")
    return tuple(sorted(set(names)))


def check_names(model: nn.Module, units: list[nn.Module], names: tuple[str, ...]) -> None:
    """Refuse a name that is neither a submodule, nor a method of the model or of a block."""
    for name in names:
        if _submodule(model, name) is None and not any(_method(each, name) for each in [model, *units]):
            raise ValueError(
                f"methods={name!r} is neither a submodule of this {type(model).__name__}, nor a method that "
                "its class or a block's class defines. Check the spelling, or add a method that calls it."
            )


def add_entry_points(runtime: FSDPRuntime, names: tuple[str, ...]) -> None:
    """Wrap the named methods and submodules, and the common ones, so that they gather weights."""
    root = runtime.units[0]
    wanted = dict.fromkeys([*COMMON_ENTRY_POINTS, *names])
    for unit in runtime.units:
        own = [*wanted, "forward"] if unit is root else wanted
        members = {name: _entry(runtime, unit, name) for name in own if _method(unit.module, name)}
        if unit is root:
            members = {name: _explaining(runtime, name) for name in _own_methods(root.module)} | members
            members["zero_grad"] = _zero_grad(runtime, root.module)
        if members:
            # FSDP gave the module a class that it shares with others, so the wrappers go on a copy of that
            # class. Unlike attributes, they are then left behind when the model is pickled. They hold the
            # model weakly, since caches such as the compiler's keep classes for good.
            shared = type(unit.module)
            unit.module.__class__ = type(shared.__name__, shared.__bases__, {**vars(shared), **members})
    for name in wanted:
        if (part := _submodule(root.module, name)) is not None:
            owner = runtime.owner_of(part)
            if owner.module is not part:
                _hook_submodule(runtime, owner, part)


def _submodule(model: nn.Module, path: str) -> nn.Module | None:
    found: object = model
    for name in path.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, nn.Module) and found in set(model.modules()) else None


def _method(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """Return a module's bound method, or None. It may be delegated to an inner model, as peft does."""
    found = getattr(module, name, None)
    is_method = inspect.ismethod(found) and isinstance(found.__self__, nn.Module)
    return found if is_method and (name == "forward" or name not in vars(module)) else None


def _own_methods(model: nn.Module) -> list[str]:
    """The public methods that a model's class has beyond torch's."""
    ours = (cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
    names = {name for cls in ours for name in vars(cls) if name[0] != "_" and not hasattr(nn.Module, name)}
    return [name for name in names if inspect.isfunction(inspect.getattr_static(type(model), name))]


def _explaining(runtime: FSDPRuntime, name: str) -> Callable[..., Any]:
    """Wrap a method that is no entry point, so that it raises a clear error if it uses sharded weights."""
    shared, model = type(runtime.units[0].module), weakref.ref(runtime)

    @functools.wraps(getattr(shared, name))
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(shared, name)(module, *args, **kwargs)
        except RuntimeError as error:
            explain_mixed_tensors(alive(model), error)
            raise

    return method


def _entry(runtime: FSDPRuntime, unit: Unit, name: str) -> Callable[..., Any]:
    """Wrap a unit's method, so that a call from outside the unit enters and leaves it as ``forward`` does."""
    shared, model, own_unit = type(unit.module), weakref.ref(runtime), weakref.ref(unit)

    def original(module: nn.Module) -> Any:
        # The method is looked up at each call, so that an edited class takes effect.
        method = getattr(shared, name, None)
        return method.__get__(module) if method else shared.__getattr__(module, name)

    def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            return original(module)(*args, **kwargs)
        except RuntimeError as error:
            explain_mixed_tensors(alive(model), error)
            raise

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def as_a_pass(module: nn.Module, args: Any, kwargs: Any) -> Any:
        output, runtime = None, alive(model)
        try:
            args, kwargs = runtime.enter(alive(own_unit), args, kwargs, name)
            output = run(module, args, kwargs)
        finally:
            output = runtime.leave(output, name)
        return output

    @functools.wraps(original(unit.module).__func__)
    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        unit = own_unit()
        if unit is None or unit.running or module is not unit.module:
            return run(module, args, kwargs)
        return as_a_pass(module, args, kwargs)

    return entry


def _hook_submodule(runtime: FSDPRuntime, unit: Unit, part: nn.Module) -> None:
    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return None if unit.running else runtime.enter(unit, args, kwargs, part)

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        return runtime.leave(output, part) if runtime.entered_by(part) else None

    part.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
    part.register_forward_hook(leave, always_call=True)


def _zero_grad(runtime: FSDPRuntime, model: nn.Module) -> Callable[..., None]:
    shared, reference = type(model), weakref.ref(runtime)

    @functools.wraps(shared.zero_grad)
    def zero_grad(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        shared.zero_grad(module, *args, **kwargs)
        # Between forward and backward the module holds the whole weights, but the gradients are on the
        # shards.
        hidden = [
            shard for weights in alive(reference).weights if weights.is_whole for shard in weights.shards
        ]
        nn.ParameterList(hidden).zero_grad(*args, **kwargs)

    return zero_grad
