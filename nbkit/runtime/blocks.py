"""Finding the repeated blocks of a model: the units that are sharded, recomputed or compiled."""

from collections import Counter
from collections.abc import Iterable

from torch import nn

BlockClasses = type[nn.Module] | Iterable[type[nn.Module]]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, classes: BlockClasses | None = None) -> list[nn.Module]:
    """Return the submodules of the given classes, or else the repeated ones. Inner blocks come first."""
    if classes is None:
        return list(dict.fromkeys(_repeated(model) or _repeated_layers(model)))
    wanted = tuple(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else (classes,)
    inner = children_first(model)[:-1]
    for kind in wanted:
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise TypeError(f"blocks must be module classes, such as blocks=Block, not {kind!r:.80}.")
        if not any(isinstance(module, kind) for module in inner):
            present = sorted({type(module).__name__ for module in inner})
            advice = "The class was redefined: build the model again." if kind.__name__ in present else ""
            raise ValueError(
                f"The model has no block of class {kind.__name__}. {advice or f'It has {present}.'}"
            )
    return [module for module in inner if isinstance(module, wanted)]


def children_first(model: nn.Module) -> list[nn.Module]:
    """List each module once, with children before their parent, as ``Module.apply`` visits them."""
    below = (module for child in model.children() for module in children_first(child))
    return [*dict.fromkeys(below), model]


def _can_be_called_and_has_weights(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None


def _repeated(parent: nn.Module) -> list[nn.Module]:
    """Find the composite modules whose class repeats among their siblings."""
    counts = Counter(map(type, parent.children()))
    found: list[nn.Module] = []
    for child in parent.children():
        is_block = counts[type(child)] > 1 and _can_be_called_and_has_weights(child)
        is_block = is_block and next(child.children(), None) is not None
        if is_block and isinstance(parent, _CONTAINERS) and not isinstance(child, nn.Sequential):
            found.append(child)
        else:
            # Two stages of a ResNet, or an encoder and a decoder, are better split into their own blocks.
            found += _repeated(child) or [child] * is_block
    return found


def _repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Find the layers whose class repeats in a ``Sequential``, for a model that has no composite blocks."""
    # An in-place activation on a layer's output would remove the hook that FSDP leaves there.
    if any(getattr(module, "inplace", False) for module in model.modules()):
        return []
    found = []
    for parent in model.modules():
        # Only a Sequential is sure to call its layers, rather than read their weights.
        if isinstance(parent, nn.Sequential):
            counts = Counter(map(type, parent))
            found += [
                layer for layer in parent if counts[type(layer)] > 1 and _can_be_called_and_has_weights(layer)
            ]
    return found
