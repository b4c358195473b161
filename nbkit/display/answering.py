"""Answering the page while a cell runs.

A kernel reads no message until its cell has ended, so buttons are dead, and a page that is reloaded finds no
widgets. A cell that waits or draws takes those messages from the kernel's queue here. All others, such as the
next cells, go on to the kernel in their order. ipykernel has no public way to do this.
"""

import asyncio
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from time import monotonic
from typing import Any

from nbkit.display.sinks import notebook_shell

_CONNECTING = ("kernel_info_request", "comm_info_request", "comm_open")
_AT_ONCE = (*_CONNECTING, "comm_msg", "comm_close")
_MOST_AT_A_TIME = 50
_handed_on: "set[asyncio.Future[Any]]" = set()

connections = 0
"""Grows whenever a page connects while a cell runs."""
is_answering = False
_last_poll = 0.0
own_controls: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""nbkit's own controls by their id. They are answered even within another widget's callback."""


def is_overdue() -> bool:
    """For code that comes by thousands of times a second."""
    return monotonic() > _last_poll + 0.2


def answer(around: Callable[[], AbstractContextManager[object]]) -> None:
    """Handle what the page has sent, each message within ``around()``. Cheap if there is nothing."""
    global is_answering, _last_poll
    if is_answering or threading.current_thread() is not threading.main_thread():
        return
    shell, _last_poll = notebook_shell(), monotonic()
    if shell is None:
        return
    try:
        stream, replies = _queues(shell.kernel)
        hand_on = stream._recv_callback
    except AttributeError:  # another kind of kernel, whose page has to wait as it always does
        return
    if not stream.socket.poll(0):
        return
    is_answering = True
    try:
        for _ in range(_MOST_AT_A_TIME):
            if not stream.socket.poll(0):
                return
            frames = stream.socket.recv_multipart(copy=False)
            if _is_urgent(shell.kernel, frames):
                with around():
                    _handle(shell.kernel, replies, frames)
            elif inspect.isawaitable(turn := hand_on(frames)):
                _handed_on.add(task := asyncio.ensure_future(turn, loop=stream.io_loop.asyncio_loop))
                task.add_done_callback(_handed_on.discard)
    finally:
        is_answering = False
        if stream.socket.poll(0):  # a socket signals only what is new, so the kernel would not wake for these
            stream.io_loop.add_callback(stream.flush)


def _queues(kernel: Any) -> tuple[Any, Any]:
    """The stream that feeds the main thread, and the socket for replies. Version 7 puts a thread between."""
    if thread := getattr(kernel, "shell_channel_thread", None):
        pair = thread.manager.get_shell_channel_to_subshell_pair(None)
        return pair.to_stream, thread.manager.get_subshell_to_shell_channel_socket(None)
    return kernel.shell_stream, kernel.shell_stream.socket


def _is_urgent(kernel: Any, frames: list[Any]) -> bool:
    with suppress(Exception):  # the kernel knows what to do with anything else
        session = kernel.session
        # Without its content, a message is not noted as seen, and so the kernel can still read it.
        message = session.deserialize(session.feed_identities(frames, copy=False)[1], False, False)
        if message["msg_type"] == "comm_msg" and kernel.get_parent("shell")["msg_type"] != "execute_request":
            # A slider's callback that runs code on the ranks must end before it is called again.
            return session.unpack(message["content"])["comm_id"] in own_controls
        return message["msg_type"] in _AT_ONCE
    return False


def _handle(kernel: Any, replies: Any, frames: list[Any]) -> None:
    global connections
    identities, parts = kernel.session.feed_identities(frames, copy=False)
    message = kernel.session.deserialize(parts, copy=False)
    connections += message["msg_type"] in _CONNECTING
    cell = kernel._parent_ident["shell"], kernel.get_parent("shell")
    _flush_streams()
    kernel.set_parent(identities, message, "shell")
    try:
        kernel._publish_status("busy", "shell")
        if inspect.iscoroutine(
            work := kernel.shell_handlers[message["msg_type"]](replies, identities, message)
        ):
            with suppress(StopIteration):  # these are coroutines only in form
                work.send(None)
    except Exception:
        kernel.log.exception("Exception in message handler:")
    finally:
        _flush_streams()
        kernel._publish_status("idle", "shell")  # a slider sends its next value only after this
        kernel.set_parent(*cell, "shell")
        kernel._publish_status("busy", "shell")


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
