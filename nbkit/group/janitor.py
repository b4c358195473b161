"""Removing files when this process ends, even by SIGKILL."""

import atexit
import functools
import os
import subprocess
import tempfile
from pathlib import Path

_owner = os.getpid()


@functools.cache
def remove_at_exit(path: Path) -> None:
    """A shell waits for the end of a pipe that only this process holds. The path is an argument, not code."""
    sweeper = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; rm -rf -- "$1"', "nbkit-janitor", str(path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert sweeper.stdin is not None
    os.register_at_fork(after_in_child=sweeper.stdin.close)
    atexit.register(_sweep, sweeper)


def _sweep(sweeper: "subprocess.Popen[bytes]") -> None:
    if os.getpid() == _owner:
        sweeper.communicate()


@functools.cache
def scratch_folder() -> Path:
    """A private folder that lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="nbkit-"))
    remove_at_exit(folder)
    return folder
