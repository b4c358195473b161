"""Handling the page's widget messages while a cell runs.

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

_AT_ONCE = ("kernel_info_request", "comm_info_request", "comm_open", "comm_msg", "comm_close")
_MOST_AT_A_TIME = 50
_handed_on: "set[asyncio.Future[Any]]" = set()

is_answering = False
_last_poll = 0.0
own_controls: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""nbkit's own controls by their id. They are answered even within another widget's callback."""


def is_overdue() -> bool:
    """Whether 0.2 s have passed since the last ``answer``. A tight loop asks this first, as it is cheaper."""
    return monotonic() > _last_poll + 0.2


def answer(around: Callable[[], AbstractContextManager[object]]) -> None:
    """Handle what the page has sent, each message within ``around()``. It is cheap if nothing has come."""
    global is_answering, _last_poll
    if is_answering or threading.current_thread() is not threading.main_thread():
        return
    shell, _last_poll = notebook_shell(), monotonic()
    if shell is None:
        return
    try:
        stream, replies = _queues(shell.kernel)
        hand_on = stream._recv_callback
    except AttributeError:  # this is not ipykernel, so the page has to wait for the cell to end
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
        # A socket signals only new messages, so the kernel must be woken for those that are left.
        if stream.socket.poll(0):
            stream.io_loop.add_callback(stream.flush)


def _queues(kernel: Any) -> tuple[Any, Any]:
    """Return the stream that feeds the main thread, and the socket for replies.

    In ipykernel 7, a thread stands between those and the shell channel.
    """
    if thread := getattr(kernel, "shell_channel_thread", None):
        pair = thread.manager.get_shell_channel_to_subshell_pair(None)
        return pair.to_stream, thread.manager.get_subshell_to_shell_channel_socket(None)
    return kernel.shell_stream, kernel.shell_stream.socket


def _is_urgent(kernel: Any, frames: list[Any]) -> bool:
    """Whether a message is to be handled now, and not after the cell."""
    with suppress(Exception):  # a message that cannot be read is left to the kernel
        session = kernel.session
        # Deserializing without the content does not mark the message as seen, so the kernel can still read
        # it.
        message = session.deserialize(session.feed_identities(frames, copy=False)[1], False, False)
        if message["msg_type"] == "comm_msg" and kernel.get_parent("shell")["msg_type"] != "execute_request":
            # A slider's callback that runs code on the ranks must end before it is called again.
            return session.unpack(message["content"])["comm_id"] in own_controls
        return message["msg_type"] in _AT_ONCE
    return False


def _handle(kernel: Any, replies: Any, frames: list[Any]) -> None:
    """Run the kernel's handler for one message, and then make the cell the parent of new output again."""
    identities, parts = kernel.session.feed_identities(frames, copy=False)
    message = kernel.session.deserialize(parts, copy=False)
    cell = kernel._parent_ident["shell"], kernel.get_parent("shell")
    _flush_streams()
    kernel.set_parent(identities, message, "shell")
    try:
        kernel._publish_status("busy", "shell")
        if inspect.iscoroutine(
            work := kernel.shell_handlers[message["msg_type"]](replies, identities, message)
        ):
            with suppress(StopIteration):  # these handlers never await, so one send runs them to the end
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
