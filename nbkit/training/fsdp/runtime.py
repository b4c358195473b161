"""Running a sharded model's forward and backward passes, in place of FSDP's own hooks.

::

    forward:   _enter (gather) -> the unit runs -> _leave (hook its output) ... -> _end_forward
    backward:  _reach (gather again) -> autograd -> _reduce (its gradients) ... -> _end_backward

A forward pass lasts from entering any unit, by any entry point, until that call returns. A backward pass
lasts from the first gradient that reaches the model until autograd is done. Each gather and reduction first
waits for its place in the ``CollectiveOrder``.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from nbkit._torch import fsdp_units
from nbkit._torch.autograd import autograd_clock, unseen
from nbkit._torch.fsdp2 import abandon_pass, on_reset
from nbkit._torch.fsdp_units import Unit, base_or_self, made_since
from nbkit.tensors.nested import map_tensors
from nbkit.training.fsdp.collective_order import CollectiveOrder, UnitCollective
from nbkit.training.fsdp.meshes import groups_of
from nbkit.training.fsdp.outputs import map_result, tensors_within
from nbkit.training.fsdp.write_detector import WriteDetector

T = TypeVar("T")


class _UnitCall(NamedTuple):
    """A running call of a unit, with the autograd clock and the exception being handled at its start."""

    unit: Unit
    entry_point: object
    nested: bool
    clock: int
    handling: BaseException | None


class FSDPRuntime:
    """Enters and leaves one model's units, and keeps their collectives in the same order on all ranks."""

    def __init__(self, modules: list[nn.Module], mesh: Any) -> None:
        self.units = [Unit(module) for module in modules]
        self.weights = [unit.weights for unit in self.units if unit.weights is not None]
        self._owners = self._find_owners()
        self.when_restored: list[Callable[[], object]] = []
        """Callbacks that register the model again after a restore, since a snapshot holds no registries."""
        self.ranks: int = mesh.size()
        self.has_inner_dtensors = any(s.device_mesh.ndim > mesh.ndim for w in self.weights for s in w.shards)  # type: ignore[attr-defined]
        self.enter, self.leave, self.reach, reduce, self._finish_backward = map(
            torch.compiler.disable, (self._enter, self._leave, self._reach, self._reduce, self._end_backward)
        )
        self._shards: int = mesh.size(mesh.ndim - 1)
        sizes = [len(weights) for weights in self.weights]
        # Only shards are gathered, so a replica may run forward by itself.
        shard_groups = [mesh.get_group(mesh.ndim - 1)] if self._shards > 1 else []
        self._forward = CollectiveOrder(shard_groups, sizes, self._serve, backward=False)
        self._backward = CollectiveOrder(groups_of(mesh), sizes, self._serve, backward=True)
        self._calls: list[_UnitCall] = []
        self._write_detector = WriteDetector()
        self._whole_ids: set[int] = set()
        self._started = self._in_backward = self._builds_graph = False
        # Both sets hold parameters as (unit, position). This rank's backward reached those in _used. Those in
        # _padded got their first gradient from a reduction to which this rank added only zeros.
        self._used: set[tuple[int, int]] = set()
        self._padded: set[tuple[int, int]] = set()

        for index, weights in enumerate(self.weights):
            weights.intercept(partial(self._before_gather, index), partial(reduce, index))
        for unit in self.units:
            self._hook(unit)
        on_reset(modules[0], self._reset)

    @property
    def running(self) -> bool:
        return bool(self._calls)

    @property
    def entered_at(self) -> int:
        """What ``autograd_clock`` read when the innermost unit that is running was entered."""
        return self._calls[-1].clock

    def owner_of(self, part: nn.Module) -> Unit:
        """The innermost unit around a part of the model."""
        return self._owners.get(id(part), self.units[0])

    def entered_by(self, entry_point: object) -> bool:
        """Whether the innermost running unit was entered through this entry point."""
        return bool(self._calls) and self._calls[-1].entry_point is entry_point

    def _find_owners(self) -> dict[int, Unit]:
        """Map each module's id to its innermost unit. Inner units come later, and so win."""
        return {id(part): unit for unit in self.units for part in unit.module.modules()}

    def _after_restore(self) -> None:
        self._owners = self._find_owners()
        self._whole_ids = {id(whole) for weights in self.weights for whole in weights.wholes}
        for register in self.when_restored:
            register()

    def _hook(self, unit: Unit) -> None:
        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            return self.enter(unit, args, kwargs, unit)

        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            return self.leave(output, unit)

        unit.module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        unit.module.register_forward_hook(leave, always_call=True)

    def _enter(self, unit: Unit, args: Any, kwargs: Any, entry_point: object) -> Any:
        """Gather a unit's weights, and return the arguments to run it with."""
        if not self._calls and not (self._in_backward and fsdp_units.in_backward()):
            self._begin_forward()
        self._calls.append(_UnitCall(unit, entry_point, unit.running, autograd_clock(), sys.exception()))
        if not unit.running:
            unit.running = True
            return unit.enter(args, kwargs)
        if unit.compute_dtype is None:
            return args, kwargs
        return map_tensors(partial(_cast, unit.compute_dtype), (args, kwargs))

    def _leave(self, output: Any, entry_point: object) -> Any:
        """Finish the call that ``enter`` began, even if the unit raised, and return the output to use."""
        if not self.entered_by(entry_point) or (call := self._calls.pop()).nested:
            return output
        unit = call.unit
        unit.running = False
        outermost = not self._calls and not self._in_backward
        if outermost and sys.exception() is not call.handling:
            self._abandon()
            return output
        self._write_detector.inspect(unit.weights)
        output, awaits_backward = self._watch_output(call, output)
        output = unit.leave(output)
        if unit.output_dtype is not None:
            output = map_result(partial(_cast, unit.output_dtype), output)
        if outermost:
            self._end_forward(awaits_backward)
            self._write_detector.end()
        return output

    def _begin_forward(self) -> None:
        if self._in_backward:  # the last backward pass raised, and so never ended
            self._abandon()
        if not self._started:
            self._start()
        for weights in self.weights:
            weights.sync_requires_grad()
        self._forward.begin()
        self._write_detector.begin()

    def _start(self) -> None:
        """Make the whole weights and hook their gradients, once, before the first forward pass."""
        # The hook holds the runtime weakly, since the garbage collector cannot follow a cycle through it.
        on_gradient = partial(_begin_backward_of, weakref.ref(self))
        # What is made here is used in training too, even if the first pass is for inference.
        with torch.inference_mode(False), torch.no_grad(), unseen():
            self.units[0].start()
            for weights in self.weights:
                weights.make_wholes(self._shards)
                for whole in weights.wholes:
                    self._whole_ids.add(id(whole))
                    if whole.is_floating_point() or whole.is_complex():
                        # A loss can reach a weight without passing through any output.
                        trainable, whole.requires_grad = whole.requires_grad, True
                        whole.register_post_accumulate_grad_hook(on_gradient)
                        whole.requires_grad = trainable
        self._started = True

    def _watch_output(self, call: _UnitCall, output: Any) -> tuple[Any, bool]:
        """Hook a unit's output, so that backward gathers the unit again when it gets there.

        If backward could arrive by a tensor that was not found, the weights are pinned instead. Returns the
        output to use, and whether a backward pass may follow.
        """
        tensors, complete = tensors_within(output)
        if holds_weights := any(id(base_or_self(tensor)) in self._whole_ids for tensor in tensors):
            output = map_result(self._copy_if_weight, output)
            tensors, complete = tensors_within(output)
            holds_weights = any(id(tensor) in self._whole_ids for tensor in tensors)
        # Writing into a view, as `out += x` does, drops the view's hooks but not those of its base.
        new = {
            id(t): t
            for tensor in tensors
            for t in (tensor, base_or_self(tensor))
            if made_since(t, call.clock)
        }
        # The garbage collector cannot follow a cycle through a graph, and a layer may keep a loss. So only
        # the outermost output keeps the model alive, and only until backward has freed its graph.
        hook = partial(
            _reach_output, weakref.ref(self), weakref.ref(call.unit), [] if self._calls else [self]
        )
        for tensor in new.values():
            tensor.register_hook(hook)
        hidden = torch.is_grad_enabled() and autograd_clock() > call.clock and not (new and complete)
        if call.unit.weights is not None and (hidden or holds_weights):
            call.unit.weights.pinned = True
        return output, torch.is_grad_enabled() and (bool(new) or hidden)

    def _copy_if_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """Clone an output that is a whole weight or a view of one, since that memory will be freed."""
        # A parameter that is returned under no_grad can still be trained by what is done with it later.
        with torch.set_grad_enabled(torch.is_grad_enabled() or id(tensor) in self._whole_ids):
            return tensor.clone() if id(base_or_self(tensor)) in self._whole_ids else tensor

    def _end_forward(self, awaits_backward: bool) -> None:
        if self._shards > 1:
            self._forward.finish()
        for weights in self.weights:
            if weights.is_whole and (awaits_backward or weights.pinned):
                weights.note_requires_grad()
            elif weights.is_whole:
                weights.release()

    def _reach(self, unit: Unit) -> None:
        """Gather a unit's weights again, because backward has reached it."""
        self._begin_backward()
        unit.enter_backward()

    def _begin_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        # With create_graph, as for a gradient penalty, a later backward reads the weights and passes no hook.
        self._builds_graph = torch.is_grad_enabled()
        for weights in self.weights:
            weights.pinned |= self._builds_graph
        self._backward.begin(tuple(weights.syncing for weights in self.weights))
        self.units[0].finish_after_backward()
        fsdp_units.after_backward(self._finish_backward)

    def _before_gather(self, index: int) -> None:
        if self._shards > 1 and (self._in_backward or self._calls):
            (self._backward if self._in_backward else self._forward).wait_for(UnitCollective(index))

    def _reduce(self, index: int) -> None:
        """Reduce a unit's gradients, with zeros for any that other ranks have and this one lacks."""
        self._begin_backward()
        weights = self.weights[index]
        reduces, across_replicas = weights.syncing
        own = wanted = weights.with_gradients() if reduces else ()
        if reduces and (weights.half_reduced or not across_replicas):
            # Gradients that wait for the reduction across replicas are summed in one flat buffer, so every
            # reduction must hold the same ones.
            wanted = tuple(position for position, shard in enumerate(weights.shards) if shard.requires_grad)
        if wanted:
            wanted = self._backward.wait_for(UnitCollective(index, wanted)).gradients
            self._used.update((index, position) for position in own)
            if wanted != own:
                self._note_padding(index, wanted)
        weights.end_backward(wanted)

    def _serve(self, op: UnitCollective) -> None:
        if op.gradients:
            self._note_padding(op.unit, op.gradients)
            self.weights[op.unit].serve_reduction(op.gradients)
        else:
            self.weights[op.unit].serve_gather()

    def _note_padding(self, index: int, positions: tuple[int, ...]) -> None:
        shards = self.weights[index].shards
        self._padded.update((index, position) for position in positions if shards[position].grad is None)
        self._backward.mark_uneven()

    def _end_backward(self) -> None:
        late = [
            i for i, weights in enumerate(self.weights) if weights.syncing[0] and weights.with_gradients()
        ]
        for index in late:
            self._reduce(index)
        uneven = self._backward.finish()
        for weights in self.weights:
            if late or uneven:
                weights.wait_for_reductions()
            if weights.pinned and not self._builds_graph:
                weights.release()
        if not any(weights.half_reduced for weights in self.weights):
            if uneven:
                self._drop_padding()
            self._used.clear()
            self._padded.clear()
        self._in_backward = False
        # If this backward ran inside a forward, that forward goes on and needs the weights that FSDP just
        # freed.
        for unit in dict.fromkeys(call.unit for call in self._calls):
            unit.enter((), {})

    def _drop_padding(self) -> None:
        """Reset to None the gradients that no rank computed. Zeros would let decay and momentum act."""
        everything = [(i, position) for i, unit in enumerate(self.weights) for position in range(len(unit))]
        own = sum(1 << bit for bit, each in enumerate(everything) if each in self._used)
        used = self._backward.on_any_rank(own)
        for bit, (index, position) in enumerate(everything):
            if not used >> bit & 1 and (index, position) in self._padded:
                self.weights[index].shards[position].grad = None

    def _abandon(self) -> None:
        for unit in self.units:
            abandon_pass(unit.module)

    def _reset(self, on_all_ranks: bool) -> None:
        self._calls.clear()
        for unit in self.units:
            unit.running = False
        self._used.clear()
        self._padded.clear()
        self._in_backward = False
        for weights in self.weights:
            weights.pinned = False
        if on_all_ranks:
            self._forward.forget()
            self._backward.forget()


def alive(reference: "weakref.ref[T]") -> T:
    """Dereference a weak reference to a part of the model, or raise if the model has been deleted."""
    if (part := reference()) is None:
        raise RuntimeError(
            "The sharded model that made this tensor has been deleted, so backward cannot gather its "
            "weights. Keep the model in a variable until after backward."
        )
    return part


def _reach_output(
    runtime: "weakref.ref[FSDPRuntime]", unit: "weakref.ref[Unit]", kept: list[FSDPRuntime], _: object
) -> None:
    alive(runtime).reach(alive(unit))
    if not fsdp_units.keeps_graph():
        kept.clear()


def _begin_backward_of(reference: "weakref.ref[FSDPRuntime]", _: object) -> None:
    if (runtime := reference()) and not runtime._in_backward:
        runtime._begin_backward()


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
