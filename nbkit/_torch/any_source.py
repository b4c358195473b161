"""A receive from any rank that can be interrupted."""

import threading
from concurrent.futures import Future
from typing import Any


class AnySourceWork:
    """gloo ties such a receive to no connection, so breaking them all does not release its ``wait``.

    A helper thread does the waiting instead, and is abandoned if the rank is interrupted.
    """

    def __init__(self, work: Any) -> None:
        self._work = work

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        done: Future[bool] = Future()

        def wait_there() -> None:
            try:
                done.set_result(self._work.wait(*args, **kwargs))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=wait_there, name="nbkit-recv", daemon=True).start()
        return done.result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
