"""A model's modules under the names that the plain model gives them."""

from dataclasses import dataclass, field

from torch import nn

from nbkit import parallel
from nbkit._torch.modules import COMPILED_CHILD, children_of, own_parameters

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Threshold)
_ACTIVATION_NAMES = ("relu", "gelu", "silu", "swish")


@dataclass(eq=False)
class WatchedLayer:
    """One module of a watched model, with any wrappers around it."""

    name: str
    kind: str
    parent: "WatchedLayer | None"
    modules: list[nn.Module] = field(default_factory=list)
    """The modules that get hooks: the module itself, and any wrapper that ``torch.compile`` put around it."""
    is_leaf: bool = True
    is_activation: bool = False
    """Whether the module is an activation function that can shut a unit off, such as ReLU."""
    ran: bool = False
    """Whether the module's own hook has been called. In compiled code, no hook is."""

    def is_within(self, other: "WatchedLayer") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))

    @property
    def is_compiled(self) -> bool:
        return len(self.modules) > 1 and not self.ran


def layers_of(model: nn.Module) -> dict[str, WatchedLayer]:
    """Return a model's layers by name, each before its children. The model itself has the empty name."""
    layers: dict[str, WatchedLayer] = {}
    for path, module in model.named_modules():
        name = parallel.clean_name(model, path)
        if name not in layers:
            parent = layers.get(name.rpartition(".")[0]) if name else None
            layers[name] = WatchedLayer(name, "", parent)
            if parent:
                parent.is_leaf = False
        layer = layers[name]
        if COMPILED_CHILD in children_of(module):
            layer.modules.append(module)
        elif parallel.unwrap(module) is module:
            layer.modules.insert(0, module)
            layer.kind = getattr(module, "original_name", None) or parallel.own_class(module).__name__
            named_so = any(word in layer.kind.lower() for word in _ACTIVATION_NAMES)
            layer.is_activation = isinstance(module, _ACTIVATIONS) or (
                named_so and not own_parameters(module)
            )
    return layers
