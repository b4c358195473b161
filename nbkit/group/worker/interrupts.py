"""Raising KeyboardInterrupt in a rank's main thread, at a moment when it leaves state whole."""

import _signal  # type: ignore[import-not-found, unused-ignore]  # its getsignal is 50 times faster
import functools
import os
import signal
import sys
import threading
import time
import traceback
import types
from typing import Any, NoReturn

import torch

from nbkit._torch.stacks import DELICATE, TORCH
from nbkit.distributed.uninterruptible import is_uninterruptible

_NBKIT_DELICATE = (
    "group/protocol/wire.py",
    "group/protocol/tls.py",
    "group/worker/steps.py",
    "distributed/step_hooks.py",
    "distributed/unanimity.py",
    "distributed/uninterruptible.py",
    "_torch/traffic.py",
    "_torch/waits.py",
)
_IMPORT_PATIENCE_S = 20.0
_RETRY_S = 0.003


class Interrupts:
    """Owns SIGINT on a rank."""

    def __init__(self) -> None:
        self.armed = False
        """True while user code runs. At other times a request has no effect."""
        self._requested_at: float | None = None
        self._main_thread = threading.get_ident()
        self._handlers: dict[int, Any] = {signal.SIGINT: self._handle}
        self.guard_signals()
        sys.unraisablehook = self._unraisable

    def reset(self) -> None:
        """Forget the last call's requests. One for the next call may come before that call has begun."""
        self._requested_at = None

    def guard_signals(self) -> None:
        """Take SIGINT back from user code, and keep its other handlers from raising between calls.

        torch's own handler raises when a DataLoader worker dies, which would end an idle rank.
        """
        if _signal.getsignal(signal.SIGINT) is not self._handlers[signal.SIGINT]:
            signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])
        for number in (signal.SIGCHLD, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2):
            if callable(handler := _signal.getsignal(number)) and handler is not self._handlers.get(number):
                self._handlers[number] = functools.partial(self._call_guarded, handler)
                signal.signal(number, self._handlers[number])

    def _call_guarded(self, handler: Any, *args: Any) -> None:
        try:
            handler(*args)
        except Exception as error:
            if self.armed:
                raise
            os.write(2, f"Between calls: {error!r}\n".encode())

    def arm(self) -> None:
        """Allow interrupts. One that came early waits for ``check``, so that the notebook's values arrive."""
        self.armed = True
        if self._requested_at is not None:
            self._retry(after_s=1.0)

    def is_requested(self) -> bool:
        return self._requested_at is not None

    def check(self) -> None:
        """Raise the interrupt that has been requested, if there is one."""
        if self._requested_at is not None:
            self.raise_now()

    def raise_now(self) -> NoReturn:
        self._requested_at = None
        raise KeyboardInterrupt

    def request(self) -> None:
        """From the control thread: interrupt the main thread as soon as that is safe."""
        self._requested_at = time.monotonic()
        self._send_signal()

    def _send_signal(self) -> None:
        signal.pthread_kill(self._main_thread, signal.SIGINT)

    def _retry(self, after_s: float = _RETRY_S) -> None:
        timer = threading.Timer(after_s, self._send_signal)
        timer.daemon = True
        timer.start()

    def _handle(self, _: int, frame: types.FrameType | None) -> None:
        if self._requested_at is None or not self.armed:
            return
        # A retry may come while its signal is still being handled. The stack's top then proves nothing.
        depth = sum(each.f_code is Interrupts._handle.__code__ for each, _ in traceback.walk_stack(frame))
        if depth or _is_delicate(frame, time.monotonic() - self._requested_at):
            self._retry(_RETRY_S * 4**depth)
            return
        self.raise_now()

    def _unraisable(self, report: Any) -> None:
        if report.exc_type is KeyboardInterrupt:  # it landed in a __del__, where Python drops it
            self._requested_at = time.monotonic()
            self._retry()
        else:
            sys.__unraisablehook__(report)


def _is_delicate(frame: types.FrameType | None, waited_s: float) -> bool:
    """Whether stopping here would leave half an optimizer step, load, message, FSDP transition or import."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    if waited_s < _IMPORT_PATIENCE_S and any(name.startswith("<frozen importlib") for name in files):
        return True
    if is_uninterruptible() or _is_updating([each for each, _ in traceback.walk_stack(frame)]):
        return True
    for name in files:
        if name.startswith(DELICATE) or name.endswith(_NBKIT_DELICATE):
            return True
        if not name.startswith((TORCH, sys.base_prefix, "<")) or name.startswith("<ranks"):
            break  # user code, such as an optimizer's closure
    return False


def _is_updating(frames: list[types.FrameType]) -> bool:
    """Whether the stack is in an optimizer's update, as opposed to its closure.

    A closure runs before the update, and so can be interrupted, unless the optimizer is LBFGS.
    """
    for depth, frame in enumerate(frames):
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(owner, torch.optim.Optimizer):
            closure = frame.f_locals.get("closure")
            while isinstance(closure, functools.partial):
                closure = closure.func
            code = getattr(closure, "__code__", None) or getattr(type(closure).__call__, "__code__", None)
            return isinstance(owner, torch.optim.LBFGS) or not any(
                each.f_code is code for each in frames[:depth]
            )
    return False
