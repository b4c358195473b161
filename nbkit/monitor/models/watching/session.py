"""The hooks of one ``watch_layers`` block, and its count of steps."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from nbkit import parallel
from nbkit._torch.autograd import has_fused_path, unseen
from nbkit._torch.backward_calls import BackwardPatch
from nbkit._torch.flat_shard import FlatShard
from nbkit._torch.modules import drop_forward_hook, own_parameters
from nbkit._torch.optimizers import is_in_backward
from nbkit.display import Live
from nbkit.display.live import cell_state
from nbkit.distributed import get_rank, get_world_size
from nbkit.distributed.step_hooks import Stage, Step, on_step
from nbkit.monitor.models.watching import probes
from nbkit.monitor.models.watching.layers import WatchedLayer, layers_of
from nbkit.monitor.models.watching.nonfinite import GradientHook, NonFiniteTracer
from nbkit.monitor.models.watching.report import LayerReport, RankLayerStats
from nbkit.monitor.models.watching.scalers import Scalers
from nbkit.monitor.models.watching.step_stats import StepStats, StepStatsCollector

_MOST_RECORDED_STEPS = 32
_MOST_UNREAD = 20_000


class _Callback:
    """A forward hook that compiled code skips.

    In a copy of the model, it removes itself at the first pass.
    """

    def __init__(self, call: Callable[..., None] | None = None) -> None:
        self.call = call

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self.call is None:
            drop_forward_hook(args[0], self)
        else:
            self.call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Callback, ()


class Session:
    """Watches one block. A step ends with an optimizer's step, or with each pass until there has been one."""

    def __init__(self, model: nn.Module, every: int) -> None:
        self._model, self._every = model, every
        self._layers = layers_of(model)
        self._root = self._layers[""]
        self._parameters = parallel.named_parameters(model)
        self._own = {id(each) for each in (*self._parameters.values(), *model.parameters())}
        owners = self._owners = {self._owner(name) for name in self._parameters}
        shown = [each for each in self._layers.values() if each.is_leaf or each in owners or each.modules[1:]]
        self._rows = {layer: index for index, layer in enumerate(shown)}
        self._tracer = NonFiniteTracer(self._root, get_rank(), lambda: self._scalers.may_overflow())
        self._stepped_since_update = self._is_evaluating = self._is_in_pass = False
        self._step, self._steps, self._is_over, self._has_optimizer = 0, 0, False, False
        self._stepped: set[int] = set()
        self._collector: StepStatsCollector | None = StepStatsCollector(0)
        self._history: list[StepStats] = []
        self._stride = every
        self._hooks: dict[WatchedLayer | None, list[RemovableHandle | BackwardPatch]] = {}
        self._weight_hooks: dict[int, tuple[weakref.ref[torch.Tensor], RemovableHandle]] = {}
        self._fused = [each for each in self._layers.values() if has_fused_path(each.modules[0])]
        self._final: LayerReport | None = None
        number = cell_state()["watch_layers"] = cell_state().get("watch_layers", 0) + 1
        self.live = Live(f"watch_layers:{number}", lambda: self._final or self.report())
        try:
            self._attach()
        except BaseException:
            self._detach()
            raise

    @functools.cached_property
    def _scalers(self) -> Scalers:
        """The GradScalers, which are looked for at the first pass, since one may be made within the block."""
        return Scalers()

    def _attach(self) -> None:
        self._hooks[None] = [
            on_step(Stage.BEFORE_UPDATE, self._before_step),
            on_step(Stage.AFTER_UPDATE, self._after_step),
            BackwardPatch(self._tracer.backward_from),
        ]
        for layer in self._layers.values():
            self._hook(layer)
            if layer is self._root or parallel.is_sharded(layer.modules[0]):
                self._hook_start(layer)
            self._hook_weights(layer)
        self._spare_fused()

    def _hook(self, layer: WatchedLayer) -> None:
        self._hooks[layer] = [
            module.register_forward_hook(_Callback(functools.partial(self._after, layer)), with_kwargs=True)
            for module in layer.modules
            if not isinstance(module, torch.jit.ScriptModule)
        ]

    def _hook_start(self, layer: WatchedLayer) -> None:
        module = layer.modules[0]
        if not (isinstance(module, torch.jit.ScriptModule) or has_fused_path(module)):
            hook = _Callback(functools.partial(self._before, layer))
            self._hooks[None].append(module.register_forward_pre_hook(hook))

    def _hook_weights(self, layer: WatchedLayer) -> None:
        """Hook the gradients of a layer's weights. A sharded model has other tensors in each pass."""
        for weight in own_parameters(layer.modules[0]).values():
            if weight is None or not weight.requires_grad or nn.parameter.is_lazy(weight):
                continue
            known = self._weight_hooks.get(id(weight))
            if known is None or known[0]() is not weight:
                hook = GradientHook(self._gradient, layer)
                # An entry outlives its tensor, whose id another may take.
                self._weight_hooks[id(weight)] = weakref.ref(weight), weight.register_hook(hook)

    def _spare_fused(self) -> None:
        for fused in self._fused:
            is_fused = not fused.modules[0].training and (fused is self._root or not torch.is_grad_enabled())
            if is_fused == (fused in self._hooks):
                for layer in (each for each in self._layers.values() if each.is_within(fused)):
                    for handle in self._hooks.pop(layer, ()):
                        handle.remove()
                    if not is_fused:
                        self._hook(layer)

    def _detach(self) -> None:
        self._tracer.is_on = False
        self._hooks.setdefault(None, []).extend(handle for _, handle in self._weight_hooks.values())
        for handles in self._hooks.values():
            for handle in handles:
                handle.remove()
        self._hooks, self._weight_hooks = {}, {}

    def _owner(self, parameter: str) -> WatchedLayer:
        return self._layers.get(parameter.rpartition(".")[0], self._root)

    def _before(self, layer: WatchedLayer, *_: Any) -> None:
        self._hook_weights(layer)
        if layer is self._root:
            self._spare_fused()
            self._note_mode()

    def _note_mode(self) -> None:
        self._is_evaluating = not (torch.is_grad_enabled() or self._root.modules[0].training)

    def _after(self, layer: WatchedLayer, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        is_own = module is layer.modules[0]
        if layer.ran and not is_own:
            return
        layer.ran |= is_own
        again = is_in_backward()
        if layer is self._root:  # if it is compiled, this is its only hook
            self._note_mode()
        if not (again or self._is_in_pass):
            self._note_skipped_step()
        if self._is_over and not again:
            self._next_step()
        # An evaluation between steps is checked, but is no step and has no part in the figures.
        counts = not (again or (self._has_optimizer and self._is_evaluating))
        self._steps = self._step + 1 if counts else self._steps
        with unseen():
            outputs = probes.tensors_in(output)
            if self._collector and outputs and counts and layer in self._rows:
                self._collector.output(layer, outputs[0])
            if self._tracer.is_on:
                if layer in self._owners:
                    self._hook_weights(layer)
                inputs = probes.tensors_in((args, kwargs) if kwargs else args)
                self._tracer.passed(layer, inputs, outputs, again=again)
        self._is_in_pass = not again and layer is not self._root
        if layer is self._root and not again:
            self._is_over = not self._has_optimizer
            if self._collector:
                self._collector.end_pass()
            if self._tracer.backlog > _MOST_UNREAD:  # a long evaluation between two steps
                self._tracer.conclude()

    def _gradient(self, layer: WatchedLayer, gradient: torch.Tensor | None) -> None:
        self._is_in_pass = False  # the model may be entered by another method than forward
        self._tracer.gradient(layer, gradient)
        if self._collector and not self._has_optimizer and gradient is not None and layer in self._rows:
            with unseen():
                self._collector.gradient(layer, gradient)

    def _held_by(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if any(isinstance(each, FlatShard) for each in self._parameters.values()):
            self._parameters = parallel.named_parameters(self._model)  # stand-ins, with their gradients
        for name, parameter in self._parameters.items():
            is_flat = isinstance(parameter, FlatShard)
            if held.intersection(
                (id(parameter.original), parameter.origin[0]) if is_flat else [id(parameter)]
            ):
                yield name, parameter

    def _is_ours(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(id(each) in self._own for group in optimizer.param_groups for each in group["params"])

    def _count_by_optimizer(self) -> None:
        if not self._has_optimizer:  # the passes so far were all for the first step
            self._has_optimizer, self._is_over = True, False
            self._step, self._history, self._stride = 0, [], self._every
            self._tracer.renumber()
            self._collector = self._collector or StepStatsCollector(0)
            self._collector.step = 0
            self._collector.forget_gradients()

    def _note_skipped_step(self) -> None:
        """Count a step that a GradScaler has skipped, as the user's loop does."""
        if self._scalers.have_updated():
            if not self._stepped_since_update:
                self._count_by_optimizer()
                self._steps, self._is_over = self._step + 1, True
            self._stepped_since_update = False

    def _before_step(self, step: Step) -> None:
        if not self._is_ours(optimizer := step.optimizer):
            return
        self._count_by_optimizer()
        self._stepped_since_update = True
        if id(optimizer) in self._stepped or (self._is_over and step.has_closure):
            self._next_step()  # no hook has run, as in compiled code
        if self._collector:
            with unseen():
                for name, parameter in self._held_by(optimizer):
                    is_ours = self._collector.before_update(name, parameter, optimizer)
                    if is_ours and not step.has_closure:
                        self._note_gradient(self._collector, name, parameter, optimizer)

    def _note_gradient(
        self, collector: StepStatsCollector, name: str, parameter: Any, optimizer: Any
    ) -> None:
        if parameter.grad is not None:  # a fused optimizer is handed gradients that are still scaled
            collector.gradient(self._owner(name), parameter.grad, getattr(optimizer, "grad_scale", None))

    def _after_step(self, step: Step) -> None:
        if not self._is_ours(optimizer := step.optimizer):
            return
        if self._collector:
            with unseen():
                for name, parameter in self._held_by(optimizer):
                    is_ours = self._collector.after_update(self._owner(name), name, parameter, optimizer)
                    if is_ours and step.has_closure:
                        self._note_gradient(self._collector, name, parameter, optimizer)
        self._stepped.add(id(optimizer))
        self._steps, self._is_over = self._step + 1, True
        if self._tracer.has_news:
            self._conclude()

    def _conclude(self) -> None:
        before = self._tracer.found
        with unseen():
            self._tracer.conclude()
        if self._tracer.found is not before:
            self.live.refresh()

    def _end_step(self) -> None:
        if self._collector and self._steps:
            with unseen():
                self._history.append(self._collector.close(self._rows))
            # The latest is always kept, and older ones thin out evenly.
            if len(self._history) > _MOST_RECORDED_STEPS:
                self._stride *= 2
            self._history[:-1] = [each for each in self._history[:-1] if each.step % self._stride == 0]
        if self._collector or self._tracer.has_news or self._tracer.backlog > _MOST_UNREAD:
            self._conclude()

    def _next_step(self) -> None:
        self._end_step()
        if self._collector:
            self.live.tick()
        self._step, self._is_over = self._step + 1, False
        self._stepped.clear()
        self._tracer.begin_step(self._step)
        self._collector = StepStatsCollector(self._step) if self._step % self._every == 0 else None

    def close(self) -> None:
        self._detach()
        if self._steps:
            self._note_skipped_step()
        if not self._is_over:  # a step that was cut short has only some of its figures
            self._collector = None if self._history else self._collector
        self._end_step()
        self._conclude()
        self._collector = None
        self._check_weights()

    def _check_weights(self) -> None:
        """Check the weights at the end of the block.

        The last update has been followed by no pass, and compiled code may have run without any hook.
        """
        weights = {name: each for name, each in self._parameters.items() if _is_readable(each)}
        with unseen():
            flaws = probes.flaws([probes.check([each]) for each in weights.values()])
        for name, flaw in zip(weights, flaws, strict=True):
            if flaw >= probes.Flaw.INF:  # -inf may be a mask
                self._tracer.blame_weights(self._owner(name), flaw, max(self._steps - 1, 0))

    def finish(self, report: LayerReport | None) -> None:
        self._final = report
        if report is not None:
            self.live.finish()

    def report(self) -> LayerReport:
        layers = [(layer.name, layer.kind) for layer in self._rows]
        notes = RankLayerStats(
            get_rank(),
            get_world_size(),
            layers,
            list(self._history),
            self._steps,
            self._every,
            self._tracer.found,
            tuple(self._remarked()),
        )
        return LayerReport([notes])

    def _remarked(self) -> Iterator[str]:
        detective, layers = self._tracer, self._layers.values()
        if any(each.is_compiled for each in layers) or not any(each.ran for each in layers):
            yield (
                "Within compiled code only weights and their gradients are seen. To see its layers, use "
                'torch.compiler.set_stance("force_eager").'
            )
        if detective.masks:
            name = next(iter(detective.masks)).name or "(model)"
            yield f"Layer {name} returned -inf without harm, which was taken for a mask."
        if detective.overflows:
            yield "Gradients overflowed under a GradScaler, which skips such steps. That is not counted."
        if self._steps > 1 and not self._has_optimizer:
            yield "No optimizer has stepped, so a step is one pass, and gradients are each rank's own."


def _is_readable(weight: Any) -> bool:
    return not nn.parameter.is_lazy(weight) and bool(probes.tensors_in(weight))
