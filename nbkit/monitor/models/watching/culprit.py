"""Finding the layer in which the first NaN or inf arose, and not one that it passed through."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nbkit._torch.autograd import is_transformed, unseen, version_of
from nbkit.monitor.models.watching import probes
from nbkit.monitor.models.watching.layers import Layer
from nbkit.monitor.models.watching.probes import Flaw, Verdict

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
    """How many checks came before it in its step. Among ranks, it tells the cause from its echoes."""


@dataclass(eq=False)
class Edge:
    """One version of a tensor that passes between layers."""

    tensor: "weakref.ref[torch.Tensor]"
    version: int
    maker: Layer | None = None
    """The outermost layer that returned it."""
    takers: list[Layer] = field(default_factory=list)
    checked: bool = False
    verdict: Verdict = None


class _Suspect(NamedTuple):
    """A check that was not seen at once to be clean."""

    step: int
    order: int
    phase: str
    source: Layer | Edge
    verdict: Verdict
    inputs: Verdict = None
    weights: Verdict = None


class Detective:
    """Checks each layer's output and each gradient, in every step. ``found`` is its first finding."""

    def __init__(self, root: Layer, rank: int, is_scaled: Callable[[], bool]) -> None:
        self.found: NonFinite | None = None
        self.masks: dict[Layer, None] = {}
        """The layers that have returned -inf without harm."""
        self.overflows = 0
        """The steps in which a GradScaler's scale was too large."""
        self.is_on = True
        self._root, self._rank, self._is_scaled = root, rank, is_scaled
        self._step = self._order = 0
        self._edges: dict[int, Edge] = {}
        self._suspects: list[_Suspect] = []

    @property
    def backlog(self) -> int:
        return len(self._suspects)

    @property
    def has_news(self) -> bool:
        """Whether there is something to conclude that takes no wait for a device."""
        return bool(self._suspects) and all(
            each.verdict is not None and probes.is_at_hand(each.verdict) for each in self._suspects
        )

    def begin_step(self, step: int) -> None:
        self._step, self._order = step, 0
        self._edges.clear()

    def renumber(self) -> None:
        """All so far was part of step 0."""
        self._step = 0
        self._suspects = [each._replace(step=0) for each in self._suspects]
        self.found = self.found and self.found._replace(step=0)

    def passed(
        self, layer: Layer, inputs: list[torch.Tensor], outputs: list[torch.Tensor], *, again: bool
    ) -> None:
        """Take a layer's forward pass. ``again`` is for a checkpoint's second one."""
        in_place, returned = False, set(map(id, outputs))
        for tensor in inputs:
            if id(tensor) not in returned:
                if tensor.requires_grad:
                    self._edge(tensor).takers.append(layer)
            elif (edge := self._known(tensor)) and edge.version != version_of(tensor):
                edge.takers.append(layer)
                in_place = True
        edges = [self._edge(tensor) for tensor in outputs]
        for edge in edges:
            edge.maker = layer
        if again:
            return
        self._order += 1
        for edge, tensor in zip(edges, outputs, strict=True):
            if (verdict := self._verdict(edge, tensor)) is not None:
                weights = probes.tensors_in(list(layer.modules[0].parameters(recurse=False)))
                self._suspects.append(
                    _Suspect(
                        self._step,
                        self._order,
                        FORWARD,
                        layer,
                        verdict,
                        # What it was given is gone. An activation makes no NaN of its own.
                        (verdict if layer.is_gate else None) if in_place else self._joint(inputs),
                        probes.check(weights) if probes.is_at_hand(verdict) else None,
                    )
                )

    def gradient(self, source: Layer | Edge, gradient: torch.Tensor | None) -> None:
        """The hook of a tensor between layers, or of a layer's weight. It runs before ranks share it."""
        if self.is_on and gradient is not None:
            self._order += 1
            if not is_transformed(gradient):
                with unseen():
                    verdict = probes.check([gradient])
                if verdict is not None:
                    self._suspects.append(_Suspect(self._step, self._order, BACKWARD, source, verdict))

    def _known(self, tensor: torch.Tensor) -> Edge | None:
        edge = self._edges.get(id(tensor))
        return edge if edge and edge.tensor() is tensor else None

    def _edge(self, tensor: torch.Tensor) -> Edge:
        edge, version = self._known(tensor), version_of(tensor)
        if edge is None or edge.version != version or version < 0:
            edge = self._edges[id(tensor)] = Edge(weakref.ref(tensor), version)
            if tensor.grad_fn is not None:  # the hook goes with the graph, whereas a leaf would keep it
                tensor.register_hook(GradientHook(self.gradient, edge))
        return edge

    def _verdict(self, edge: Edge, tensor: torch.Tensor) -> Verdict:
        if not edge.checked:
            edge.checked, edge.verdict = True, probes.check([tensor])
        return edge.verdict

    def _joint(self, tensors: list[torch.Tensor]) -> Verdict:
        verdicts = [v for tensor in tensors if (v := self._verdict(self._edge(tensor), tensor)) is not None]
        if len(verdicts) < 2:
            return verdicts[0] if verdicts else None
        return torch.cat([each.to(verdicts[0].device, torch.float64) for each in verdicts])

    def conclude(self) -> None:
        """Read the checks so far. It is for the end of a step."""
        suspects, self._suspects = self._suspects, []
        flaws = iter(probes.flaws([verdict for each in suspects for verdict in each[-3:]]))
        steps: dict[int, list[tuple[_Suspect, Flaw, Flaw, Flaw]]] = {}
        for suspect, flaw, inputs, weights in zip(suspects, flaws, flaws, flaws, strict=False):
            if flaw:
                steps.setdefault(suspect.step, []).append((suspect, flaw, inputs, weights))
        for flawed in steps.values():
            if self.found is None:
                self.found = self._blame(flawed)
        self.is_on &= self.found is None

    def blame_weights(self, layer: Layer, flaw: Flaw, step: int) -> None:
        """Unless something was found before."""
        where = f"in the weights of {_named(layer)}, by an update or in code that ran unseen"
        unseen_fault = NonFinite(self._rank, step, layer.name, layer.kind, UNKNOWN, _WORDS[flaw], where, 0)
        self.found = self.found or unseen_fault

    def _blame(self, flawed: list[tuple[_Suspect, Flaw, Flaw, Flaw]]) -> NonFinite | None:
        minus = [s.source for s, flaw, *_ in flawed if s.phase == FORWARD and flaw == Flaw.MINUS_INF]
        if len(minus) == len(flawed):
            self.masks |= dict.fromkeys(layer for layer in minus if isinstance(layer, Layer))
            return None
        if all(s.phase == BACKWARD or flaw == Flaw.MINUS_INF for s, flaw, *_ in flawed) and self._is_scaled():
            self.overflows += 1
            return None
        flawed = [each for each in flawed if each[1] != Flaw.MINUS_INF or each[0].source not in self.masks]
        first, flaw, inputs, weights = flawed[0]
        phase, source = first.phase, first.source
        if isinstance(source, Edge):
            layer, where = self._behind(source)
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
            # It arose in the code of the innermost layer around this one that was given sound values.
            around = (
                s.source
                for s, flaw, given, _ in flawed
                if isinstance(s.source, Layer) and source.is_within(s.source) and given < min(flaw, Flaw.INF)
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
        if layer.is_compiled:
            where += ", which ran compiled"
        value = "inf" if phase != FORWARD and flaw == Flaw.MINUS_INF else _WORDS[flaw]
        return NonFinite(self._rank, first.step, layer.name, layer.kind, phase, value, where, first.order)

    def _behind(self, edge: Edge) -> tuple[Layer, str]:
        """A tensor's gradient comes from whatever took the tensor."""
        takers = [a for a in edge.takers if not any(b is not a and b.is_within(a) for b in edge.takers)]
        if not takers:
            if edge.maker is None or edge.maker.parent is None:
                return self._root, "in the backward pass of the loss, before it reached the model"
            layer = edge.maker.parent
            return (
                layer,
                f"in the backward pass of {_named(layer)}, in its own code after {_named(edge.maker)}",
            )
        layer = takers[0]
        while layer.parent and not all(taker.is_within(layer) for taker in takers):
            layer = layer.parent
        return layer, f"in the backward pass of {_named(layer)}"


class GradientHook:
    """Hands a gradient on with its source, and changes nothing."""

    __torch_unserializable__ = True  # or saving its tensor would warn that the hook is left out

    def __init__(
        self, take: Callable[[Any, torch.Tensor | None], None] | None, source: Layer | Edge | None
    ) -> None:
        self._take, self._source = take, source

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if not torch.compiler.is_compiling() and self._take is not None:
            self._take(self._source, gradient)

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientHook, (None, None)  # a snapshot's copy is not watched


def _named(layer: Layer) -> str:
    return f"layer {layer.name} ({layer.kind})" if layer.name else f"the model ({layer.kind})"
