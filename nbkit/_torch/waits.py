"""Waits for gloo that a repair can end without gloo's help: a helper thread waits, and is left behind.

On Linux a repair breaks gloo's connections, which ends every wait but that of a receive from any rank. On
other systems gloo runs on libuv, where nothing ends a wait, not even a peer's death. So there all come here.
"""

import contextlib
import functools
import platform
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import torch
import torch.distributed as dist

from nbkit._torch.internals import needs

RELEASED = "nbkit released this rank from waiting for the others"
CAN_BREAK_GLOO = platform.system() == "Linux"

_OPERATIONS = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ barrier gather_ scatter_ alltoall_
    alltoall_base_ allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"""
_KERNELS = needs(
    "torch",
    " ".join(f"ops.c10d.{name}" for name in _OPERATIONS.split()),
    lost="except on Linux, a rank that waits for a failed one cannot be released",
)
_SETTLING_S, _SLOWEST_BYTES_PER_S = 0.1, 50e6


class _Era:
    """The time from one connecting of the process groups to the next."""

    def __init__(self) -> None:
        self.released: Future[None] = Future()
        self.abandoned: list[Future[Any]] = []
        self.largest_bytes = 0

    def refuse_if_released(self) -> None:
        if self.released.done():
            raise RuntimeError(RELEASED)

    def start(self, function: Callable[[], Any]) -> Future[Any]:
        done: Future[Any] = Future()

        def run() -> None:
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=run, name="nbkit-wait", daemon=True).start()
        return done

    def run(self, function: Callable[[], Any]) -> Any:
        return self.result_of(self.start(function))

    def result_of(self, done: Future[Any]) -> Any:
        wait([done, self.released], return_when=FIRST_COMPLETED)
        if not done.done():
            self.abandoned.append(done)
            raise RuntimeError(RELEASED)
        return done.result()


class _Caller(threading.local):
    """Whether this thread's collective comes from Python, whose waits can be replaced."""

    is_python = False


_era, _caller = _Era(), _Caller()
_eras: "weakref.WeakKeyDictionary[Any, _Era]" = weakref.WeakKeyDictionary()
"""For each ``Work`` whose wait is releasable, when it began."""
_for_good: list[Any] = []


def issue(method: Callable[..., Any], group: Any, /, *args: Any, **options: Any) -> Any:
    """Call one of ``ProcessGroup``'s methods, and make the waits for its ``Work`` releasable."""
    _replace_waits()
    (era := _era).refuse_if_released()
    _caller.is_python = True
    try:
        work = method(group, *args, **options)
    finally:
        _caller.is_python = False
    if work is not None:
        _eras[work] = era
    return work


def call(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call something that waits for other ranks by itself."""
    _era.refuse_if_released()
    return _era.run(functools.partial(function, *args, **options))


@functools.cache
def _replace_waits() -> None:
    kind: Any = dist.Work
    wait_for, future_of = kind.wait, kind.get_future

    def wait(work: Any, *args: Any, **options: Any) -> Any:
        if (era := _eras.get(work)) is None or work.is_completed():
            return wait_for(work, *args, **options)
        return era.run(functools.partial(wait_for, work, *args, **options))

    def get_future(work: Any) -> Any:
        future = future_of(work)
        if (era := _eras.get(work)) is None:
            return future
        either: torch.futures.Future[Any] = torch.futures.Future()
        arrival = era.start(future.wait)
        era.start(lambda: era.result_of(arrival)).add_done_callback(either.set_result)
        return either.then(lambda ended: ended.value().result())

    kind.wait, kind.get_future = wait, get_future


def end_collectives_in_place() -> None:
    """Have collectives that come from C++, such as DDP's, end before they return. Their waits are hidden."""
    _KERNELS.require()
    _for_good.append(library := torch.library.Library("c10d", "IMPL"))
    # Every call passes this key on its way to the device's kernel. To replace that kernel and call it would
    # hold the GIL, which gloo's threads need.
    for name in _OPERATIONS.split():
        kernel = functools.partial(_run_to_the_end, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def _run_to_the_end(operation: Any, keys: Any, *args: Any, **options: Any) -> Any:
    (era := _era).refuse_if_released()
    era.largest_bytes = max(era.largest_bytes, _bytes_in(args))
    result = operation.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **options)
    if not (_caller.is_python or keys.has(torch.DispatchKey.Meta)):
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        era.run(work.wait)
    return result


def _bytes_in(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0


def release() -> None:
    """End all of these waits with an error, and refuse new ones. Safe from a side thread."""
    if not _era.released.done():
        _era.released.set_result(None)


def is_released() -> bool:
    """Whether this rank's connections have been broken, and not yet made again."""
    return _era.released.done()


def refuse_if_released() -> None:
    _era.refuse_if_released()


def abandon(backend: Any) -> None:
    """Keep a backend alive for good. Its threads may be stuck, and its destructor would wait for them."""
    _for_good.append(backend)


@contextlib.contextmanager
def reconnecting() -> Iterator[None]:
    """Spans the making of new connections, after which no rank adds anything to the old ones.

    A collective that all had begun still ends there, and must not write to its tensors during a later call.
    """
    global _era
    old, _era = _era, _Era()
    yield
    if not CAN_BREAK_GLOO:
        wait(old.abandoned, _SETTLING_S + old.largest_bytes / _SLOWEST_BYTES_PER_S)
