"""Running torch's profiler and reading its raw events, which saves the seconds that torch's parsing takes."""

import os
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile
from torch.profiler import ProfilerActivity

from nbkit._torch.internals import members, needs

_LOST = "nothing can be profiled"
_NEEDED = (
    needs(
        "torch.autograd.profiler",
        "profile.kineto_results profile.toggle_collection_dynamic _is_profiler_enabled",
        lost=_LOST,
    ),
    needs(
        "torch._C._autograd",
        "DeviceType "
        + members(
            "_KinetoEvent",
            "name start_ns duration_ns device_type device_resource_id is_user_annotation correlation_id "
            "linked_correlation_id",
        ),
        lost=_LOST,
    ),
)
# All of these are switched, whichever are recorded. With fewer, torch prints a warning at each switch.
_SWITCHED = [ProfilerActivity.CPU, ProfilerActivity.CUDA, ProfilerActivity.XPU]

# How torch names its events.
LOADING = "enumerate(DataLoader)"
GLOO = "gloo:"
NCCL = "nccl"
ISSUING = ("c10d::", "_c10d_functional::", "record_param_comms")
COMPILED = "Torch-Compiled"
WRAPPING = ("autograd::engine::evaluate_function", "PythonSubclass", "PythonDispatchMode", COMPILED)


class Event(NamedTuple):
    """One profiled operation, range or kernel. Its times are in ``time.time_ns`` units."""

    start: int
    end: int
    name: str
    track: int
    """The thread's id, or on a GPU, the stream's."""
    on_gpu: bool = False
    is_range: bool = False
    """Whether the event comes from ``record_function``."""
    launched: int = 0
    """When the host operation that launched this GPU event began, or 0 if that is not known."""
    launcher: int = 0
    """The thread of the host operation that launched this GPU event."""


class Kineto:
    """One run of the profiler. Every method must be called on one thread, and outside a backward pass."""

    def __init__(self, *, gpu: bool) -> None:
        for internal in _NEEDED:
            internal.require()
        self._profile: Any = profile(use_kineto=True, use_device="cuda" if gpu else None)

    @staticmethod
    def is_running() -> bool:
        return bool(torch.autograd.profiler._is_profiler_enabled)

    def start(self) -> None:
        # Kineto reads this variable at its first start. Without it, each profile prints two lines on stderr.
        quieted = "KINETO_LOG_LEVEL" not in os.environ
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        try:
            self._profile.__enter__()
        finally:
            if quieted:
                del os.environ["KINETO_LOG_LEVEL"]

    def switch(self, on: bool) -> None:
        """Pause or resume recording. A stop would free events that an open range or collective needs."""
        self._profile.toggle_collection_dynamic(on, _SWITCHED)

    def stop(self) -> list[Event]:
        self._profile.__exit__(None, None, None)
        recorded, self._profile = self._profile.kineto_results.events(), None
        cpu, events, kernels = torch._C._autograd.DeviceType.CPU, [], []
        operations: dict[int, Event] = {}
        for each in recorded:
            start, link = each.start_ns(), each.linked_correlation_id()
            on_gpu = each.device_type() != cpu
            event = Event(
                start,
                start + max(each.duration_ns(), 0),
                each.name(),
                each.device_resource_id(),
                on_gpu,
                each.is_user_annotation(),
            )
            if on_gpu:
                kernels.append((event, link))
            elif not link:  # the others are calls into CUDA's runtime
                events.append(event)
                operations[each.correlation_id()] = event
        for event, link in kernels:
            origin = operations.get(link) if link else None
            events.append(event._replace(launched=origin.start, launcher=origin.track) if origin else event)
        return events


def is_profiling() -> bool:
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", False))
