"""The insides of modules: what they hold, and how to copy one without its weights."""

import collections
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from nbkit._torch.instances import new_instance
from nbkit._torch.internals import members, needs

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Each of these tables holds a flag for some hooks of the table that it maps to.
_FLAGS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}
_TABLES = needs(
    "torch.nn",
    members("Module", " ".join(("_parameters _buffers _modules", *_FLAGS, *_HOOKS))),
    lost="models cannot be summarized, or taken out of their wrappers",
)
_LAZY = needs(
    "torch.nn.modules.lazy",
    members("LazyModuleMixin", "_initialize_hook _lazy_load_hook _infer_parameters"),
    lost="summarize cannot find the shapes of lazy modules",
)
_SCRIPTED = needs(
    "torch._C", "_jit_debug_module_iterators", lost="summarize leaves out quantised TorchScript weights"
)
_PARAMETRIZE = needs(
    "torch.nn.utils.parametrize",
    "_inject_new_class _inject_property",
    lost="a parametrized module cannot travel between the notebook and the ranks",
)
needs(
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "ActivationWrapper._checkpoint_wrapped_module",
    lost="the keys of a model inside checkpoint_wrapper may keep that wrapper's prefix",
)

CHILDREN = "_modules"
"""The attribute in which a module keeps its children."""
COMPILED_CHILD, RECOMPUTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
"""The attributes in which ``torch.compile`` and ``checkpoint_wrapper`` keep the module that they wrap."""


def packed_weights(module: nn.Module) -> Iterator[tuple[torch.Tensor, bool]]:
    """The tensors that a ``torch.ao`` quantised layer hides in C++ objects, and whether each is a bias."""
    values: Iterable[Any] = vars(module).values()
    if isinstance(module, torch.jit.ScriptModule) and _SCRIPTED.check():
        listing = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        values = [value for _, value in listing["named_attributes"]]
    for value in values:
        if isinstance(value, torch.ScriptObject) and not isinstance(value, torch.ScriptModule):
            yield from _unpack(value)


def _unpack(packed: Any) -> Iterator[tuple[torch.Tensor, bool]]:
    if packed._has_method("unpack"):
        found = packed.unpack()
        for index, tensor in enumerate(found[:2] if isinstance(found, tuple) else [found]):
            if isinstance(tensor, torch.Tensor):
                yield tensor, index == 1
    elif packed._type().name() == "CellParamsBase":
        # A recurrent layer's state ends with its two packed linear layers.
        for linear in packed.__getstate__()[0][-1]:
            yield from _unpack(linear)


def contents(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """A module's own parameters, buffers and children. Unlike ``named_children``, it lists repeats."""
    state = vars(module)
    if "_parameters" not in state:  # torch.jit.trace returns a shell that forwards to another module
        _TABLES.require()
        return module._parameters, module._buffers, module._modules
    return state["_parameters"], state["_buffers"], state["_modules"]


def children_of(module: nn.Module) -> Mapping[str, Any]:
    """Return a module's children by name, with repeats. A module whose constructor failed has none."""
    children: Mapping[str, Any] = vars(module).get(CHILDREN, {})
    return children


def tree(root: nn.Module) -> Iterator[nn.Module]:
    """Yield a module and all below it. Unlike ``modules()``, this accepts one whose constructor failed."""
    seen, waiting = set(), [root]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            waiting.extend(children_of(module).values())
            yield module


def drop_forward_hook(module: nn.Module, hook: object) -> None:
    """Remove a forward hook or pre-hook without its handle, which a copy of the module lacks."""
    for table in (module._forward_hooks, module._forward_pre_hooks):
        for key in [key for key, each in table.items() if each is hook]:
            del table[key]


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """A module's own parameters, some of which may be None."""
    parameters: Mapping[str, Any] = vars(module).get("_parameters", {})
    return parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return a module's own table of buffers. Assigning to the table changes the module."""
    buffers: dict[str, Any] = vars(module).get("_buffers", {})
    return buffers if isinstance(buffers, dict) else {}


def with_contents(
    module: nn.Module, parameters: Mapping[str, Any], children: Mapping[str, Any], dropped: tuple[str, ...]
) -> nn.Module:
    """Copy a module shallowly with other parameters and children. ``dropped`` has prefixes to omit."""
    copy = object.__new__(type(module))
    state = {key: value for key, value in vars(module).items() if not key.startswith(dropped)}
    vars(copy).update({key: value for key, value in state.items() if key not in parameters})
    vars(copy).update(_parameters=dict(parameters), _modules=dict(children))
    return copy


def has_hook(module: nn.Module, packages: tuple[str, ...]) -> bool:
    """Whether code from one of these packages runs before or after the module's forward."""
    state = vars(module)
    return any(_is_from(hook, packages) for name in _HOOKS[:2] for hook in state.get(name, {}).values())


def without_traces(
    state: dict[str, Any], packages: tuple[str, ...], marks: tuple[str, ...]
) -> dict[str, Any]:
    """A module's state without these packages' hooks, and without the attributes that begin with a mark."""
    _TABLES.require()
    state = {key: value for key, value in state.items() if not key.startswith(marks)}
    for key, hooks in state.items():
        if key.endswith("_hooks") and isinstance(hooks, dict):
            state[key] = type(hooks)((n, hook) for n, hook in hooks.items() if not _is_from(hook, packages))
    for flags, table in _FLAGS.items():
        state[flags] = type(state[flags])((n, flag) for n, flag in state[flags].items() if n in state[table])
    return state


def _is_from(hook: Any, packages: tuple[str, ...]) -> bool:
    hook = getattr(hook, "hook", hook)
    return str(getattr(hook, "__module__", "")).startswith(packages)


def is_parametrized_class(cls: type) -> bool:
    """Whether ``register_parametrization`` made this class for one module. Such a module refuses pickling."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == parametrize.__name__


def new_parametrized(cls: type[nn.Module], names: list[str]) -> nn.Module:
    """Create a module without calling ``__init__``, in a new subclass that parametrizes ``names``."""
    _PARAMETRIZE.require()
    module: nn.Module = new_instance(cls)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def stand_in(
    model: nn.Module,
    replace: Callable[[torch.Tensor], torch.Tensor],
    unwrap: Callable[[nn.Module], nn.Module],
    own_class: Callable[[nn.Module], type[nn.Module]],
) -> dict[int, Any]:
    """Copy a module tree with other tensors, and without its hooks, sharding or compiled code.

    Returns each copy by the ``id`` of its original. ``copy.deepcopy`` would refuse a sharded model.
    """
    copies: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, torch.Tensor):
            return copies.setdefault(id(value), replace(value))
        if isinstance(value, nn.Module):
            return copies.setdefault(id(value), convert_module(value))
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, convert(value.__self__))
        if type(value) in (dict, collections.OrderedDict):
            copy = copies[id(value)] = type(value)()
            copy.update((key, convert(item)) for key, item in value.items())
            return copy
        if type(value) is list:
            copy = copies[id(value)] = []
            copy.extend(map(convert, value))
            return copy
        return type(value)(map(convert, value)) if type(value) in (tuple, set) else value

    def convert_module(module: nn.Module) -> Any:
        inner = unwrap(module)
        if inner is not module and not hasattr(module, RECOMPUTED_CHILD):
            return convert(inner)
        copy = copies[id(module)] = object.__new__(own_class(module))
        state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
        for name in _HOOKS:
            # weight_norm, spectral_norm and pruning compute their weights in hooks, which must stay.
            hooks = state.get(name, {}).items()
            needed = [
                (key, hook) for key, hook in hooks if type(hook).__module__.startswith("torch.nn.utils")
            ]
            state[name] = collections.OrderedDict(needed)
        vars(copy).update({name: convert(value) for name, value in state.items()})
        copies[id(state)] = state  # keeps the temporaries alive, so that no id is used twice
        if isinstance(copy, LazyModuleMixin) and "_initialize_hook" in state:
            _LAZY.require()
            copy._load_hook = copy._register_load_state_dict_pre_hook(copy._lazy_load_hook)  # type: ignore[no-untyped-call]
            copy._initialize_hook = copy.register_forward_pre_hook(copy._infer_parameters, with_kwargs=True)
        return copy

    convert(model)
    return copies


def transient_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers that were registered with ``persistent=False``."""
    names = vars(module).get("_non_persistent_buffers_set", ())
    return {name: each for name, each in own_buffers(module).items() if name in names}
