"""Removing files when this process ends, even by SIGKILL."""

import contextlib
import functools
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nbkit.group.protocol.wire import close_in_forks


@contextlib.contextmanager
def removing(path: Path) -> Iterator[None]:
    """Remove a file or folder when the block or the process ends, whichever is first.

    A shell waits for the end of a pipe that only this process holds. The path is an argument, not code.
    """
    ours, theirs = socket.socketpair()
    close_in_forks(ours)
    with theirs:
        sweeper = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; rm -rf -- "$1"', "nbkit-cleanup", str(path)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    try:
        yield
    finally:
        ours.close()
        sweeper.wait()  # in a forked child this returns at once, as the sweeper is not its own


_until_exit = contextlib.ExitStack()  # never closed: the sweepers act when the process is gone


@functools.cache
def remove_at_exit(path: Path) -> None:
    _until_exit.enter_context(removing(path))


@functools.cache
def scratch_folder() -> Path:
    """A private folder that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="nbkit-"))
    remove_at_exit(folder)
    return folder
