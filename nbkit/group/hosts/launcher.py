"""The user's launcher command, as a child process."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence

from nbkit.errors import GroupError
from nbkit.group.hosts.placement import clean_environment

# Runs beside the launcher, and ends it if the kernel is killed while the job still waits in a queue.
_GUARD = 'read -r over || kill -TERM "$1"'
_EXIT_GRACE_S = 3.0


class Launcher:
    """A running launcher, whose output is kept for error messages."""

    def __init__(self, command: Sequence[str]) -> None:
        self.name = shlex.quote(command[0])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed by finish)
        environment = clean_environment()
        # Finds a torchrun or mpirun that is installed beside the kernel's Python.
        environment["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # out of reach of Jupyter's interrupt, which would cancel the job
            )
        except OSError as error:
            self._log.close()
            raise GroupError(
                f"The launcher {self.name} cannot be run: {error.strerror}. Check PATH."
            ) from None
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "nbkit-guard", str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._ended = threading.Event()
        threading.Thread(target=self._watch, name="nbkit-launcher", daemon=True).start()

    @property
    def status(self) -> int | None:
        return self._process.returncode

    def output(self, lines: int = 40) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), 20_000, max(0, size - 20_000)).decode(errors="replace")
        return "\n".join(text.strip().splitlines()[-lines:])

    def finish(self, *, patient: bool) -> None:
        """End the launcher: wait for it if ``patient``, then send SIGTERM, then SIGKILL."""
        if not (patient and self._ended.wait(_EXIT_GRACE_S)):
            for number in (signal.SIGTERM, signal.SIGKILL):
                if self.status is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(self._process.pid, number)
                self._ended.wait(_EXIT_GRACE_S)
        self._log.close()

    def _watch(self) -> None:
        self._process.wait()
        self._guard.communicate(b"over\n")  # the id may now go to another process
        self._ended.set()
