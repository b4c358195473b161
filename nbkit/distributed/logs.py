"""Copying what a rank prints to files."""

import re
import sys
import threading
from datetime import datetime
from typing import IO, Any, Self

from nbkit import storage
from nbkit.distributed.identity import get_rank

_current: "LogFiles | None" = None


class _Tee:
    """Replaces a standard stream, and copies writes to a file. Other attributes are the stream's."""

    def __init__(self, stream: IO[str], file: IO[str], timestamps: bool, quiet: bool) -> None:
        self.stream, self.file, self.timestamps, self.quiet = stream, file, timestamps, quiet
        self._line_is_new = True
        self._lock = threading.RLock()

    def write(self, text: str, *, force: bool = False) -> int:
        with self._lock:
            # A logging handler may keep this object after the files are closed.
            if not self.file.closed:
                self.file.write(self._stamp(text) if self.timestamps else text)
                self.file.flush()
        if force or not self.quiet or self.file.closed:
            self.stream.write(text)
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def _stamp(self, text: str) -> str:
        stamped = ""
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            stamped += f"[{datetime.now():%Y-%m-%d %H:%M:%S}] {line}" if self._line_is_new else line
            self._line_is_new = line.endswith("\n")
        return stamped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class LogFiles:
    """What ``log_to_files`` returns. It has ``stdout_path``, ``stderr_path``, ``print`` and ``close``."""

    def __init__(self, stem: str, timestamps: bool, quiet: bool) -> None:
        self.stdout_path, self.stderr_path = f"{stem}.out", f"{stem}.err"
        out = storage.open_file(self.stdout_path, "w", errors="backslashreplace")
        err = storage.open_file(self.stderr_path, "w", errors="backslashreplace")
        # Errors are never quieted: the rank that fails is seldom rank 0.
        self._tees = {
            "stdout": _Tee(sys.stdout, out, timestamps, quiet),
            "stderr": _Tee(sys.stderr, err, timestamps, quiet=False),
        }
        for name, tee in self._tees.items():
            setattr(sys, name, tee)

    def print(self, *values: object, sep: str = " ", end: str = "\n") -> None:
        """Print a line that is shown even if this rank is quiet."""
        self._tees["stdout"].write(sep.join(map(str, values)) + end, force=True)

    def close(self) -> None:
        """Close the files, and restore ``sys.stdout`` and ``sys.stderr``."""
        for name, tee in self._tees.items():
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
            tee.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LogFiles({self.stdout_path!r}, {self.stderr_path!r})"


def log_to_files(
    folder: storage.PathLike, *, timestamps: bool = False, quiet_others: bool = False
) -> LogFiles:
    r"""Copy ``sys.stdout`` and ``sys.stderr`` to the next numbered pair, like ``000-rank1.out`` and ``.err``.

    Copying lasts until ``close()``, the end of a ``with`` block or the next call. Writes from C code are not
    copied.

    Args:
        folder: A local path or an fsspec URL. It is made if it is missing.
        timestamps: Start each line of the files with the time.
        quiet_others: On ranks other than 0, send stdout to the file only. The result's ``print`` still shows.

    Returns:
        An object whose ``close`` ends the copying. It is a context manager too.

    Examples:
        >>> with log_to_files("memory://docs/logs") as logs:
        ...     print("step 1")
        step 1
        >>> storage.open_file(logs.stdout_path, "r").read()
        'step 1\n'
    """
    global _current
    storage.makedirs(folder)
    rank = get_rank()
    names = storage.listdir(folder) if storage.exists(folder) else []
    used = [int(found[1]) for name in names if (found := re.fullmatch(rf"(\d+)-rank{rank}\.(out|err)", name))]
    if _current is not None:
        _current.close()
    stem = storage.join(folder, f"{max(used, default=-1) + 1:03d}-rank{rank}")
    _current = LogFiles(stem, timestamps, quiet_others and rank != 0)
    return _current
