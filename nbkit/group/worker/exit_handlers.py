"""A script's exit handlers, which run when its job is over although the rank's process goes on."""

import atexit
import contextlib
import functools
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from nbkit.distributed.uninterruptible import Interruptible, is_uninterruptible
from nbkit.distributed.user_code import is_foundation, is_users

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2


class ExitHandlers:
    """Takes over ``atexit``. A handler is the script's if it is registered while ``is_script_running()``."""

    def __init__(self, is_script_running: Callable[[], bool]) -> None:
        self._is_script_running = is_script_running
        self._handlers: list[tuple[Any, Callable[[], object]]] = []
        self._register, self._unregister = atexit.register, atexit.unregister
        self._register(self.run)
        vars(atexit).update(register=self._register_handler, unregister=self._unregister_handler)

    def _register_handler(self, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_script_running() or _serves_the_process(handler, sys._getframe(1)):
            return self._register(handler, *args, **kwargs)
        self._handlers.append((handler, functools.partial(handler, *args, **kwargs)))
        return handler

    def _unregister_handler(self, handler: Any) -> None:
        self._handlers = [each for each in self._handlers if each[0] != handler]
        self._unregister(handler)

    @contextlib.contextmanager
    def ending_trackers(self) -> Iterator[None]:
        """Span a script, and add handlers that end the runs that it opens in W&B and MLflow.

        Their own handlers are written for a process that ends, and would leave them unable to start again.
        """
        wandb_run, mlflow_run, exit_code = _wandb_run(), _mlflow_run(), 1
        try:
            yield
            exit_code = 0
        finally:
            if "wandb" in sys.modules and (wandb_run is None or wandb_run is not _wandb_run()):
                self._handlers.insert(0, (None, functools.partial(_end_wandb, exit_code)))
            if _mlflow_run() not in (None, mlflow_run):
                self._handlers.insert(0, (None, sys.modules["mlflow"].end_run))

    def run(self) -> None:
        """Run the handlers, newest first. As in Python, their errors are only printed."""
        with signals_restored():  # Lightning's handler would leave an interrupt fatal
            while self._handlers:
                try:
                    with Interruptible() if is_uninterruptible() else contextlib.nullcontext():
                        self._handlers.pop()[1]()
                except (Exception, SystemExit):
                    print(f"An exit handler of the script failed:\n{traceback.format_exc()}", file=sys.stderr)


def _serves_the_process(handler: Any, caller: Any) -> bool:
    """Whether a library registers this once for all jobs, as to remove a temporary folder that it reuses."""
    if is_users(caller.f_code.co_filename):
        return False
    is_tracker = caller.f_globals["__name__"].partition(".")[0] in ("wandb", "mlflow")
    is_cleanup = getattr(handler, "__module__", None) in ("shutil", "tempfile")
    return is_tracker or is_cleanup or is_foundation(caller.f_code.co_filename)


def _wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _end_wandb(exit_code: int) -> None:
    wandb = sys.modules["wandb"]
    if _wandb_run():
        wandb.finish(exit_code)
    if hasattr(wandb, "teardown"):  # a folder of W&B's logs also imports under that name
        wandb.teardown(exit_code)


def _mlflow_run() -> str | None:
    run = fluent.active_run() if (fluent := sys.modules.get("mlflow.tracking.fluent")) else None
    return run.info.run_id if run else None


@contextlib.contextmanager
def signals_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
