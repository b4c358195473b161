"""Finding the layer in which the first NaN or inf arose, and not one that it passed through."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nbkit._torch.autograd import is_transformed, unseen, version_of
from nbkit.monitor.models.watching import probes
from nbkit.monitor.models.watching.layers import WatchedLayer
from nbkit.monitor.models.watching.probes import Extremes, Flaw

FORWARD, BACKWARD, UNKNOWN = "forward", "backward", "unknown"
_WORDS = {Flaw.MINUS_INF: "-inf", Flaw.INF: "inf", Flaw.NAN: "NaN"}


class NonFinite(NamedTuple):
    """Where a rank's first NaN or inf arose. ``layer`` is empty for the model itself."""

    rank: int
    step: int
    layer: str
    kind: str
    phase: str
    value: str
    where: str
    """The place in words."""
    order: int
    """How many checks came before it in its step. The rank with the fewest is the source."""


@dataclass(eq=False)
class TensorEdge:
    """A tensor that passes between layers, until it is changed in place, and the layers at its ends."""

    tensor: "weakref.ref[torch.Tensor]"
    version: int
    producer: WatchedLayer | None = None
    """The outermost layer that returned the tensor."""
    consumers: list[WatchedLayer] = field(default_factory=list)
    checked: bool = False
    extremes: Extremes = None


class _PendingCheck(NamedTuple):
    """A check whose tensor is not known to be finite: it is not, or its result is still on a GPU."""

    step: int
    order: int
    phase: str
    source: WatchedLayer | TensorEdge
    extremes: Extremes
    inputs: Extremes = None
    weights: Extremes = None


_LOSS = WatchedLayer("", "loss", None)
"""The source of a check on the tensor that a backward pass begins with."""


class NonFiniteTracer:
    """Checks each layer's output and each gradient in every step. ``found`` is the first NaN's source."""

    def __init__(self, root: WatchedLayer, rank: int, is_scaled: Callable[[], bool]) -> None:
        self.found: NonFinite | None = None
        self.masks: dict[WatchedLayer, None] = {}
        """The layers that have returned -inf without harm."""
        self.overflows = 0
        """The number of steps in which a GradScaler's scale was too large."""
        self.is_on = True
        self._root, self._rank, self._is_scaled = root, rank, is_scaled
        self._step = self._order = 0
        self._edges: dict[int, TensorEdge] = {}
        self._pending: list[_PendingCheck] = []
        self._losses: list[torch.Tensor] = []

    @property
    def backlog(self) -> int:
        return len(self._pending)

    @property
    def has_news(self) -> bool:
        """Whether there are pending checks, and ``conclude`` can read them without waiting for a device."""
        return bool(self._pending) and all(
            each.extremes is not None and probes.is_at_hand(each.extremes) for each in self._pending
        )

    def begin_step(self, step: int) -> None:
        self._step, self._order = step, 0
        self._edges.clear()

    def renumber(self) -> None:
        """Count everything so far as step 0, since those passes all led up to the optimizer's first step."""
        self._step = 0
        self._pending = [each._replace(step=0) for each in self._pending]
        self.found = self.found and self.found._replace(step=0)

    def passed(
        self, layer: WatchedLayer, inputs: list[torch.Tensor], outputs: list[torch.Tensor], *, again: bool
    ) -> None:
        """Check a layer's forward pass. ``again`` marks the recomputation of a checkpointed layer."""
        in_place, returned = False, set(map(id, outputs))
        for tensor in inputs:
            if id(tensor) not in returned:
                if tensor.requires_grad:
                    self._edge(tensor).consumers.append(layer)
            elif (edge := self._known(tensor)) and edge.version != version_of(tensor):
                edge.consumers.append(layer)
                in_place = True
        edges = [self._edge(tensor) for tensor in outputs]
        for edge in edges:
            edge.producer = layer
        if again:
            return
        self._order += 1
        for edge, tensor in zip(edges, outputs, strict=True):
            if (extremes := self._extremes(edge, tensor)) is not None:
                weights = probes.tensors_in(list(layer.modules[0].parameters(recurse=False)))
                self._pending.append(
                    _PendingCheck(
                        self._step,
                        self._order,
                        FORWARD,
                        layer,
                        extremes,
                        # An in-place layer has overwritten its input. An activation makes no NaN of its own,
                        # so its output stands for its input.
                        (extremes if layer.is_activation else None)
                        if in_place
                        else self._joint_extremes(inputs),
                        probes.check(weights) if probes.is_at_hand(extremes) else None,
                    )
                )

    @contextlib.contextmanager
    def backward_from(self, tensors: Any) -> Iterator[None]:
        """Span a backward pass. Its loss is checked if the pass reaches the model."""
        self._losses = [each for each in probes.tensors_in(tensors) if each.numel() == 1]
        try:
            yield
        finally:
            self._losses = []

    def gradient(self, source: WatchedLayer | TensorEdge, gradient: torch.Tensor | None) -> None:
        """Check the gradient of a tensor between layers, or of a layer's weight, before ranks average it."""
        if self.is_on and self._losses:
            losses, self._losses = self._losses, []
            self._order += 1
            with unseen():
                extremes = probes.check(losses)
            if extremes is not None:
                self._pending.append(_PendingCheck(self._step, self._order, FORWARD, _LOSS, extremes))
        if self.is_on and gradient is not None:
            self._order += 1
            if not is_transformed(gradient):
                with unseen():
                    extremes = probes.check([gradient])
                if extremes is not None:
                    self._pending.append(_PendingCheck(self._step, self._order, BACKWARD, source, extremes))

    def _known(self, tensor: torch.Tensor) -> TensorEdge | None:
        edge = self._edges.get(id(tensor))
        return edge if edge and edge.tensor() is tensor else None

    def _edge(self, tensor: torch.Tensor) -> TensorEdge:
        edge, version = self._known(tensor), version_of(tensor)
        if edge is None or edge.version != version or version < 0:
            edge = self._edges[id(tensor)] = TensorEdge(weakref.ref(tensor), version)
            if tensor.grad_fn is not None:  # this hook is freed with the graph, whereas a leaf would keep it
                tensor.register_hook(GradientHook(self.gradient, edge))
        return edge

    def _extremes(self, edge: TensorEdge, tensor: torch.Tensor) -> Extremes:
        if not edge.checked:
            edge.checked, edge.extremes = True, probes.check([tensor])
        return edge.extremes

    def _joint_extremes(self, tensors: list[torch.Tensor]) -> Extremes:
        checks = [v for tensor in tensors if (v := self._extremes(self._edge(tensor), tensor)) is not None]
        if len(checks) < 2:
            return checks[0] if checks else None
        return torch.cat([each.to(checks[0].device, torch.float64) for each in checks])

    def conclude(self) -> None:
        """Read the pending checks, and set ``found`` if one shows a NaN or inf. Call it when a step ends."""
        pending, self._pending = self._pending, []
        flaws = iter(probes.flaws([extremes for each in pending for extremes in each[-3:]]))
        steps: dict[int, list[tuple[_PendingCheck, Flaw, Flaw, Flaw]]] = {}
        for check, flaw, inputs, weights in zip(pending, flaws, flaws, flaws, strict=False):
            if flaw:
                steps.setdefault(check.step, []).append((check, flaw, inputs, weights))
        for flawed in steps.values():
            if self.found is None:
                self.found = self._blame(flawed)
        self.is_on &= self.found is None

    def blame_weights(self, layer: WatchedLayer, flaw: Flaw, step: int) -> None:
        """Name a layer's weights as the source, unless a source was found before."""
        where = f"in the weights of {_named(layer)}, by an update or in code that ran unseen"
        unseen_fault = NonFinite(self._rank, step, layer.name, layer.kind, UNKNOWN, _WORDS[flaw], where, 0)
        self.found = self.found or unseen_fault

    def _blame(self, flawed: list[tuple[_PendingCheck, Flaw, Flaw, Flaw]]) -> NonFinite | None:
        """Find the source among one step's failed checks. Return None for a mask or a scaler's overflow.

        Each entry has a check, and the flaws of its tensor, of its layer's inputs and of its layer's weights.
        """
        minus = [s.source for s, flaw, *_ in flawed if s.phase == FORWARD and flaw == Flaw.MINUS_INF]
        if len(minus) == len(flawed) and _LOSS not in minus:
            self.masks |= dict.fromkeys(layer for layer in minus if isinstance(layer, WatchedLayer))
            return None
        may_be_overflows = (
            s.phase == BACKWARD or flaw == Flaw.MINUS_INF or (s.source is _LOSS and flaw == Flaw.INF)
            for s, flaw, *_ in flawed
        )
        if all(may_be_overflows) and self._is_scaled():
            self.overflows += 1
            return None
        flawed = [each for each in flawed if each[1] != Flaw.MINUS_INF or each[0].source not in self.masks]
        first, flaw, inputs, weights = flawed[0]
        phase, source = first.phase, first.source
        if isinstance(source, TensorEdge):
            layer, where = self._source_of_gradient(source)
        elif source is _LOSS:
            layer, where = self._root, "in the loss, after the model's forward pass"
        elif phase == BACKWARD:
            layer = source
            while not (layer.ran or layer.is_compiled) and layer.parent:
                layer = layer.parent
            where = f"in the backward pass of {_named(layer)}"
            if not (layer.ran or layer.is_compiled):
                layer, phase = source, UNKNOWN
                where = (
                    f"in the gradient of {_named(source)}, which ran compiled, so it may come from elsewhere"
                )
        elif inputs >= min(flaw, Flaw.INF):
            # The layer's input was bad already. The source is the innermost layer around it that had finite
            # inputs.
            around = (
                s.source
                for s, flaw, given, _ in flawed
                if isinstance(s.source, WatchedLayer)
                and source.is_within(s.source)
                and given < min(flaw, Flaw.INF)
                if s.phase == FORWARD
            )
            flaw, layer = inputs, next(around, self._root)
            where = f"in the forward pass of {_named(layer)}, in its own code before {_named(source)}"
            if (
                any(
                    s.source is layer and s.phase == FORWARD and given >= Flaw.INF
                    for s, _, given, _ in flawed
                )
                or source is layer
            ):
                where = "in the input of the model's forward pass"
        else:
            layer = source
            where = f"in the forward pass of {_named(layer)}"
            where += ", whose weights are not finite" if weights else ""
        if layer.is_compiled and source is not _LOSS:
            where += ", which ran compiled"
        value = "inf" if phase != FORWARD and flaw == Flaw.MINUS_INF else _WORDS[flaw]
        return NonFinite(self._rank, first.step, layer.name, layer.kind, phase, value, where, first.order)

    def _source_of_gradient(self, edge: TensorEdge) -> tuple[WatchedLayer, str]:
        """Return the layer that made a tensor's bad gradient, and the place in words."""
        consumers = [
            a for a in edge.consumers if not any(b is not a and b.is_within(a) for b in edge.consumers)
        ]
        if not consumers:
            if edge.producer is None or edge.producer.parent is None:
                return self._root, "in the backward pass of the loss, before it reached the model"
            layer = edge.producer.parent
            return (
                layer,
                f"in the backward pass of {_named(layer)}, in its own code after {_named(edge.producer)}",
            )
        layer = consumers[0]
        while layer.parent and not all(consumer.is_within(layer) for consumer in consumers):
            layer = layer.parent
        return layer, f"in the backward pass of {_named(layer)}"


class GradientHook:
    """A tensor hook that passes each gradient and its source to ``take``, and changes nothing."""

    __torch_unserializable__ = True  # without this, saving the tensor warns that its hook is left out

    def __init__(
        self,
        take: Callable[[Any, torch.Tensor | None], None] | None,
        source: WatchedLayer | TensorEdge | None,
    ) -> None:
        self._take, self._source = take, source

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if not torch.compiler.is_compiling() and self._take is not None:
            self._take(self._source, gradient)

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientHook, (None, None)  # a snapshot's copy is not watched


def _named(layer: WatchedLayer) -> str:
    return f"layer {layer.name} ({layer.kind})" if layer.name else f"the model ({layer.kind})"
